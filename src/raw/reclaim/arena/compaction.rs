//! The arena's side of moving entries out of chunks that are mostly empty.

use std::mem::take;
use std::ptr::{self, NonNull};
use std::time::Duration;

use super::Arena;
use crate::raw::entry::{Entry, EntryRef, SIZES};
use crate::raw::reclaim::slab::{self, CellPtr};
use crate::runtime::sync::{CAN_SLEEP, MutexGuard, frees_memory, sleep};

/// A pinned thread that is running has left its pin by then.
const ADVANCES: usize = if cfg!(herdless_loom) { 1 } else { 4 };
/// Long enough, in all, for a pinned thread that has lost its core to get one again.
const PAUSES: usize = 25;
const PAUSE: Duration = Duration::from_millis(1);

/// The free cells that a compaction keeps out of use, so that entries move to new chunks.
#[derive(Default)]
pub(super) struct Withheld {
    cells: [Vec<CellPtr>; SIZES],
    /// Until this is safe, a thread may still be copying from a cell that an entry has left.
    stamp: u64,
}

/// The right to move an arena's entries, which one thread has at a time.
pub(in crate::raw) struct Compaction<'a, K, V> {
    arena: &'a Arena<K, V>,
    withheld: MutexGuard<'a, Withheld>,
}

impl<K, V> Arena<K, V> {
    /// `None` unless most cells of some size are free, and the last compaction is over.
    pub fn begin_compaction(&self) -> Option<Compaction<'_, K, V>> {
        if !frees_memory() || self.may_wait_for_this_thread() {
            return None;
        }
        let mut withheld = self.withheld.try_lock().filter(|it| it.is_empty())?;
        for (size, slab) in self.slabs.lock().iter_mut().enumerate() {
            if slab.is_sparse(Entry::<K, V>::LAYOUTS[size]) {
                withheld.cells[size] = take(&mut slab.free);
            }
        }
        (!withheld.is_empty()).then(|| Compaction { arena: self, withheld })
    }

    /// Frees the cells that the last compaction kept, unless it is too early.
    pub(super) fn end_compaction(&self) {
        if let Some(mut withheld) = self.withheld.try_lock()
            && !withheld.is_empty()
            && withheld.stamp < self.epochs.safe_below()
        {
            for (size, slab) in self.slabs.lock().iter_mut().enumerate() {
                let cells = take(&mut withheld.cells[size]);
                cells.iter().for_each(|&it| slab::poison(it, Entry::<K, V>::LAYOUTS[size].size()));
                slab.free.extend(cells);
            }
        }
    }

    /// Copies an entry's bytes to a new cell, and frees that again unless `link` takes it. Runs
    /// no user code and never waits, so a reader may call it.
    ///
    /// # Safety
    /// `old` holds an entry of this arena, which nobody writes or destroys during the call. If
    /// `link` returns true, the entry lives on in the new cell alone.
    pub unsafe fn copy_entry(
        &self,
        old: NonNull<Entry<K, V>>,
        link: impl FnOnce(NonNull<Entry<K, V>>) -> bool,
    ) {
        let mut stripe = self.epochs.pin(&self.stripes);
        // SAFETY: the caller's, and the new cell is an unshared one of the same size.
        unsafe {
            let (stripe, size) = (stripe.share(), Entry::size_of(old));
            let new = self.allocate(stripe, size);
            let bytes = Entry::<K, V>::LAYOUTS[size].size();
            ptr::copy_nonoverlapping(old.as_ptr().cast::<u8>(), new.as_ptr().cast(), bytes);
            if !link(new) {
                stripe.free(new, size);
            }
        }
    }
}

impl Withheld {
    fn is_empty(&self) -> bool {
        self.cells.iter().all(Vec::is_empty)
    }
}

impl<K, V> Compaction<'_, K, V> {
    pub fn should_move(&self, entry: EntryRef<'_, K, V>) -> bool {
        !self.withheld.cells[entry.size()].is_empty()
    }

    /// If the pins that exist now end soon: the addresses of the entries that are held, in order.
    pub fn held_once_pins_end(&self, may_sleep: bool) -> Option<Vec<usize>> {
        let (arena, stamp) = (self.arena, self.arena.epochs.stamp());
        for attempt in 0..ADVANCES + if may_sleep && CAN_SLEEP { PAUSES } else { 0 } {
            if attempt >= ADVANCES {
                sleep(PAUSE);
            }
            arena.advance();
            if stamp < arena.epochs.safe_below() {
                return arena.holds.addresses();
            }
        }
        None
    }

    /// # Safety
    /// The entry in `cell` was of this arena, and has moved. No later pin can reach
    /// `cell`, and this is called once for it.
    pub unsafe fn vacate(&mut self, cell: NonNull<Entry<K, V>>) {
        // SAFETY: its bytes are still there.
        let size = unsafe { Entry::size_of(cell) };
        self.withheld.cells[size].push(cell.cast());
    }
}

impl<K, V> Drop for Compaction<'_, K, V> {
    fn drop(&mut self) {
        self.withheld.stamp = self.arena.epochs.stamp();
    }
}
