//! What has been retired together.

use std::sync::Arc;

use super::slab::CellPtr;
use crate::raw::entry::SIZES;
use crate::runtime::util::contain_panic;
use crate::value::flight::Flight;

/// One count of an `Arc`, which readers may still be using.
pub(in crate::raw) struct RetiredRecord {
    record: *const (),
    release: unsafe fn(*const ()),
}

impl RetiredRecord {
    /// # Safety
    /// `record` may be dropped on any thread that uses the arena, until the arena drops.
    pub unsafe fn new<T>(record: Arc<T>) -> Self {
        /// # Safety
        /// `record` carries one count from `Arc::<T>::into_raw`.
        unsafe fn release<T>(record: *const ()) {
            // SAFETY: the caller's.
            drop(unsafe { Arc::from_raw(record.cast::<T>()) });
        }
        Self { record: Arc::into_raw(record).cast(), release: release::<T> }
    }
}

impl Drop for RetiredRecord {
    fn drop(&mut self) {
        // SAFETY: the promise made to `new`; `release` is for the record's type.
        contain_panic(|| unsafe { (self.release)(self.record) });
    }
}

pub(super) struct RetiredBatch<V> {
    /// Entries, by size.
    pub cells: [Vec<CellPtr>; SIZES],
    /// What those entries cost beyond 1 each, and what the flights cost.
    pub extra_cost: u64,
    pub records: Vec<RetiredRecord>,
    pub flights: Vec<Arc<Flight<V>>>,
}

impl<V> Default for RetiredBatch<V> {
    fn default() -> Self {
        Self { cells: Default::default(), extra_cost: 0, records: Vec::new(), flights: Vec::new() }
    }
}

impl<V> RetiredBatch<V> {
    pub fn is_empty(&self) -> bool {
        self.cost() == 0 && self.flights.is_empty()
    }

    /// What it adds to the backlog.
    pub fn cost(&self) -> u64 {
        let entries: usize = self.cells.iter().map(Vec::len).sum();
        (entries + self.records.len()) as u64 + self.extra_cost
    }
}
