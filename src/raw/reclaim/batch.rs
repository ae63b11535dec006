//! What has been retired together, and the queue in which it waits for its grace period.

use std::collections::VecDeque;
use std::sync::Arc;

use super::epoch::GracePeriod;
use super::slab::CellPtr;
use crate::raw::entry::SIZES;
use crate::runtime::util::contain_panic;
use crate::value::flight::Flight;

/// Each costs 2 KiB in every group of threads, and under a long pin none of them ends.
const MOST_GRACE_PERIODS: usize = 4;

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

/// Sealed batches, oldest first. They are numbered from 1 as they come.
pub(super) struct BatchQueue<V> {
    batches: VecDeque<RetiredBatch<V>>,
    newest: u64,
    /// Each began after the batch with its number was sealed. The numbers rise.
    grace_periods: VecDeque<(u64, GracePeriod)>,
    /// No reader can reach the batches up to this one.
    newest_safe: u64,
    /// How many groups of threads the last grace period waited for.
    groups: usize,
}

impl<V> Default for BatchQueue<V> {
    fn default() -> Self {
        let (batches, grace_periods) = Default::default();
        Self { batches, newest: 0, grace_periods, newest_safe: 0, groups: 0 }
    }
}

impl<V> BatchQueue<V> {
    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    pub fn push(&mut self, batch: RetiredBatch<V>) {
        self.batches.push_back(batch);
        self.newest += 1;
    }

    fn newest_covered(&self) -> u64 {
        self.grace_periods.back().map_or(self.newest_safe, |(batch, _)| *batch)
    }

    /// The newest batch, if it has no grace period yet and there is room for one.
    pub fn uncovered(&self) -> Option<u64> {
        let has_room = self.grace_periods.len() < MOST_GRACE_PERIODS;
        (has_room && self.newest > self.newest_covered()).then_some(self.newest)
    }

    /// One batch pays for one group's part in a grace period, so that sleeping threads do not
    /// make writes dearer.
    pub fn is_worth_a_grace_period(&self) -> bool {
        self.newest - self.newest_covered() >= self.groups as u64
    }

    /// # Safety
    /// `period` began after this queue's batch with the number `batch` was sealed.
    pub unsafe fn cover(&mut self, batch: u64, period: GracePeriod) {
        if batch > self.newest_covered() {
            self.groups = period.groups();
            self.grace_periods.push_back((batch, period));
        }
    }

    /// Helps the oldest grace period along.
    pub fn advance(&self) {
        if let Some((_, period)) = self.grace_periods.front() {
            period.advance();
        }
    }

    /// Takes note of the grace periods that are over. Returns how many batches are safe.
    pub fn count_safe(&mut self) -> usize {
        if let Some(last) = self.grace_periods.iter().rposition(|(_, period)| period.is_over()) {
            self.newest_safe = self.grace_periods[last].0;
            self.grace_periods.drain(..=last);
        }
        self.batches.len() - (self.newest - self.newest_safe) as usize
    }

    /// The oldest batch, whether or not it is safe.
    pub fn pop(&mut self) -> Option<RetiredBatch<V>> {
        self.batches.pop_front()
    }

    pub fn shrink_to_fit(&mut self) {
        self.batches.shrink_to_fit();
        self.grace_periods.shrink_to_fit();
    }
}
