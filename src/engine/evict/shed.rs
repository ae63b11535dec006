//! Evicting what a write or a lower capacity has left the cache too full by.

use super::residents::{AnyEntries, is_pinned};
use crate::engine::{Engine, RemovalCause, Writer};
use crate::policy::Turn;
use crate::raw::entry::EntryRef;
use crate::raw::lock::LockMode;
use crate::raw::table::Found;

impl<K, V> Engine<K, V> {
    /// Whether a write that caused this much `excess` has to evict.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(in crate::engine) fn must_evict(&self, excess: i64) -> bool {
        // An overwrite that drops a pin adds no weight, yet may leave a value with no room.
        excess > 0 || (self.budget.pinned_weight() > 0 && self.budget.excess_with(0) > 0)
    }

    /// Evicts `excess` weight, or less if that is enough for the cache to fit. The entry just
    /// `written` goes last, unless it cannot fit beside the pinned ones anyway.
    #[inline(never)]
    pub(in crate::engine) fn evict_excess<'g>(
        &self,
        writer: Writer<'g, K, V>,
        turn: &mut Turn<'_>,
        written: EntryRef<'g, K, V>,
        excess: i64,
    ) {
        if !is_pinned(written)
            && !self.fits_beside_pins(writer, written.weight().into(), turn.mode())
            && self.budget.excess_with(0) > 0
            && self.evict_written(writer, written)
        {
            return;
        }
        if !self.shed(writer, turn, Some(written), excess) {
            self.budget.note_leftover_excess();
        }
    }

    /// False if another write has replaced or removed it.
    fn evict_written<'g>(&self, writer: Writer<'g, K, V>, written: EntryRef<'g, K, V>) -> bool {
        while let Some(found) =
            writer.find(written.hash(), |live| live.entry().cell() == written.cell())
        {
            if self.remove_victim(writer, found).is_ok() {
                self.charge_eviction(writer, found);
                return true;
            }
        }
        false
    }

    fn fits_beside_pins(&self, writer: Writer<'_, K, V>, weight: i64, mode: LockMode) -> bool {
        // Some of the pinned entries may have expired.
        while weight > self.budget.unpinned_room() {
            if self.remove_expired(writer, mode) == 0 {
                return false;
            }
        }
        true
    }

    pub fn set_capacity(&self, capacity: u64) {
        let is_lower = capacity < self.capacity();
        self.record_capacity(capacity);
        self.shrink_to_capacity();
        // A writer may still be going by the old capacity.
        self.budget.note_leftover_excess();
        if is_lower {
            self.shrink_table();
        }
    }

    /// The upkeep's part. It leaves alone an excess that a writer is about to evict, since only
    /// that writer knows which value to spare.
    pub(in crate::engine) fn shed_excess(&self) {
        if self.budget.take_leftover_excess() {
            self.shrink_to_capacity();
            if self.budget.excess_with(0) > 0 {
                self.budget.note_leftover_excess();
            }
        }
    }

    /// Unpins after each eviction, so that evicted entries can be freed meanwhile.
    fn shrink_to_capacity(&self) {
        let shed_one = |writer: Writer<'_, K, V>| {
            // Two threads that saw the same excess would both evict it.
            let _alone = self.budget.shrinking.lock();
            self.shed(writer, &mut self.turn(), None, 1)
        };
        for _ in 0..self.budget.entries() {
            if self.budget.excess_with(0) <= 0 || !self.table.write(shed_one) {
                return;
            }
        }
    }

    /// Evicts up to `limit` weight while the cache is too full. False if it found no victim.
    fn shed<'g>(
        &self,
        writer: Writer<'g, K, V>,
        turn: &mut Turn<'_>,
        written: Option<EntryRef<'g, K, V>>,
        mut limit: i64,
    ) -> bool {
        while limit > 0 && self.budget.excess_with(0) > 0 {
            let expired = self.remove_expired(writer, turn.mode());
            // Another writer may have removed expired entries while we waited for the search.
            if expired > 0 || self.budget.excess_with(0) <= 0 {
                limit -= expired;
                continue;
            }
            let Some(victim) = self.evict_any(writer, turn, written) else { return false };
            limit -= i64::from(victim.entry().weight());
            self.charge_eviction(writer, victim);
        }
        true
    }

    fn evict_any<'g>(
        &self,
        writer: Writer<'g, K, V>,
        turn: &mut Turn<'_>,
        written: Option<EntryRef<'g, K, V>>,
    ) -> Option<Found<'g, K, V>> {
        if self.budget.is_full_of_pins() {
            return None;
        }
        let mut spared = written;
        loop {
            if let Some(victim) = self.evict::<false>(writer, turn, spared) {
                return Some(victim);
            }
            // An overwrite may have taken the pin from an entry that the policy has set aside.
            // Failing that the write is undone, but not for a lock that was busy.
            if !turn.restore_unpinned(&mut AnyEntries::new(self, *writer)) {
                spared.take().filter(|_| turn.mode() == LockMode::Wait)?;
            }
        }
    }

    fn charge_eviction<'g>(&self, writer: Writer<'g, K, V>, victim: Found<'g, K, V>) {
        self.budget.charge(-i64::from(victim.entry().weight()), -1);
        self.announce_removal(writer, victim, RemovalCause::Evicted);
    }
}
