//! Moving a shard to a generation of another size, one slot at a time and under its lock.

use std::sync::Arc;

use super::control::LANES;
use super::generation::{ENTRIES_IN_TEN_BUCKETS, Generation, SlotValue};
use super::{Locked, Writer};
use crate::raw::reclaim::{RetiredRecord, prefetch};
use crate::runtime::sync::Ordering;

impl<K, V, L> Locked<'_, K, V, L> {
    /// Makes the shard smaller, if it is mostly empty.
    pub fn shrink(&mut self) {
        let occupied = self.occupied();
        let buckets = self.writer.generation(self.hash).buckets().len();
        if buckets > 4 && occupied * 10 * 6 < buckets * ENTRIES_IN_TEN_BUCKETS {
            // SAFETY: we hold the lock.
            unsafe { self.writer.resize(self.hash, occupied * 2) };
        }
    }
}

impl<K, V, L> Writer<'_, K, V, L> {
    /// Grows by half: while most lookups hit, a dense table that stays in the
    /// processor's caches matters more than short probes. A full cache sees many
    /// misses, so the growth that reaches the expected size leaves half the slots free.
    ///
    /// # Safety
    /// As for `resize`.
    #[cold]
    pub(super) unsafe fn grow(self, hash: u32, occupied: usize) {
        let expected = self.table.expected.load(Ordering::Relaxed);
        // Shards fill unevenly, by about the square root of their size.
        let ample = expected.saturating_add((expected.isqrt() * 3).max(expected / 5 * 2));
        let entries = occupied + occupied / 2;
        let is_last = occupied < ample && entries >= expected - expected / 16;
        // SAFETY: the caller's.
        unsafe { self.resize(hash, if is_last { ample } else { entries }) };
    }

    /// `entries` is at least the number of occupied slots.
    ///
    /// # Safety
    /// The caller holds the lock of the shard of `hash`.
    unsafe fn resize(self, hash: u32, entries: usize) {
        let current = self.table.current(hash);
        // Relaxed: only the holder of the lock changes it.
        let old_owner = current.load(Ordering::Relaxed);
        let old = self.generation(hash);
        let buckets = (entries * 10).div_ceil(ENTRIES_IN_TEN_BUCKETS).max(1);
        // All groups start out due, and the next sweep works out their deadlines.
        let new_owner =
            Arc::into_raw(Arc::new(Generation::new(old.table, buckets, 0, self.era(hash))))
                .cast_mut();
        // SAFETY: the count is released only after a later resize and our pin.
        let new = unsafe { &*new_owner };
        // One with no room is shared by other shards, and has no slot that will move.
        if old.room > 0 {
            // Release: publishes the empty buckets.
            old.next.store(new_owner, Ordering::Release);
        }

        let mut ahead = old.all_slots().skip(2 * LANES);
        for from in old.all_slots() {
            // Each entry is read for its hash, and they lie all over memory.
            if let Some(cell) = ahead.next().and_then(|slot| slot.load().cell()) {
                prefetch(cell.as_ptr());
            }
            // Frozen in both generations while it is in both, an entry cannot be
            // retired through one while the other still links it.
            let frozen = loop {
                let (link, Some(entry)) = self.load(from) else { break None };
                // SAFETY: we are resizing.
                if unsafe { from.swing(link, link.frozen()) } {
                    break Some((entry, link));
                }
            };
            if let Some((entry, link)) = frozen {
                // SAFETY: we hold the lock, both slots are this table's, and the new link thaws
                // only after the old one has gone.
                unsafe {
                    let to = new.fill(entry.hash(), link.frozen());
                    from.swap(SlotValue::MOVED);
                    to.swap(link);
                    self.help_unlink(to);
                }
            }
        }

        // Release: publishes the filled buckets.
        current.store(new_owner, Ordering::Release);
        self.table.hint(hash).point_at(new);
        self.table.lower_earliest(0);
        // SAFETY: the shard's count, which we have just taken from it. A generation holds only
        // atomics, so any thread may drop it.
        let retired = unsafe { RetiredRecord::new(Arc::from_raw(old_owner)) };
        self.stripe.retire_record(retired, old.buckets().len());
    }
}
