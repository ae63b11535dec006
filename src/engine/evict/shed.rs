//! Evicting from anywhere in the cache, one lock at a time.

use super::LockMode;
use super::residents::{AnyEntries, is_pinned};
use crate::engine::{Engine, RemovalCause, Writer};
use crate::raw::entry::EntryRef;
use crate::raw::table::Found;

/// Where to look for a victim. Each is tried in all shards before the next.
#[derive(Clone, Copy, PartialEq)]
enum VictimSource {
    InOrder,
    /// An entry that has lost its pin to an overwrite, which its policy has not seen yet.
    Unpinned,
    JustWritten,
}

enum Eviction<'g, K, V> {
    Done(Found<'g, K, V>),
    /// Another writer has made room.
    Needless,
}

impl<K, V> Engine<K, V> {
    /// Evicts `excess` weight, or less if that is enough for the cache to fit.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(in crate::engine) fn evict_excess(
        &self,
        writer: Writer<'_, K, V>,
        hash: u32,
        excess: i64,
        lock_mode: LockMode,
    ) {
        // An overwrite that drops a pin adds no weight, yet may leave a value with no room.
        if excess > 0 || (self.budget.pinned_weight() > 0 && self.budget.excess_with(0) > 0) {
            self.evict_until_fits(writer, hash, 0, excess, lock_mode);
        }
    }

    /// Evicts up to `limit` weight to make room for `more`. The key at `hash` is being written, and
    /// goes last. False if it found no victim.
    #[inline(never)]
    pub(in crate::engine) fn evict_until_fits(
        &self,
        writer: Writer<'_, K, V>,
        hash: u32,
        more: i64,
        limit: i64,
        lock_mode: LockMode,
    ) -> bool {
        let written = writer.find(hash, |live| !live.is_placeholder() && !is_pinned(live.entry()));
        // What cannot fit beside the pinned entries is not worth the others' room.
        if more > 0 && !self.fits_beside_pins(writer, more, lock_mode) {
            return false;
        }
        let (mut spared, mut limit) = (written.map(Found::entry), limit);
        if let Some(found) = written
            && self.budget.excess_with(0) > 0
            && !self.fits_beside_pins(writer, found.entry().weight().into(), lock_mode)
            && self.discard(writer, found, RemovalCause::Evicted).is_ok()
        {
            if more > 0 {
                return false;
            }
            // That is all that the write added, unless it was another key of the same hash.
            (spared, limit) = (None, limit - i64::from(found.entry().weight()));
        }
        let fits = self.shed(writer, spared, more, limit, lock_mode);
        if !fits && more == 0 {
            self.budget.note_leftover_excess();
        }
        fits
    }

    fn fits_beside_pins(&self, writer: Writer<'_, K, V>, weight: i64, lock_mode: LockMode) -> bool {
        // Some of the pinned entries may have expired.
        while weight > self.budget.unpinned_room() {
            if self.remove_expired(writer, lock_mode) == 0 {
                return false;
            }
        }
        true
    }

    pub fn set_capacity(&self, capacity: u64) {
        self.record_capacity(capacity);
        self.shrink_to_capacity();
        // A writer may still be going by the old capacity.
        self.budget.note_leftover_excess();
    }

    /// The upkeep's part. It leaves alone an excess that a writer is about to evict, since only
    /// that writer knows which value to spare.
    pub(in crate::engine) fn shed_excess(&self) {
        if self.budget.take_leftover_excess() {
            self.shrink_to_capacity();
            if self.budget.excess_with(0) > 0 {
                self.budget.note_leftover_excess();
            }
        } else if self.should_regroup() {
            self.table.write(|writer| self.regroup(writer));
        }
    }

    /// One entry to a pin, so that memory comes back along the way.
    fn shrink_to_capacity(&self) {
        let mut steps = self.budget.entries();
        loop {
            if self.should_regroup() {
                self.table.write(|writer| self.regroup(writer));
            }
            let shed_one = |writer: Writer<'_, K, V>| self.shed(writer, None, 0, 1, LockMode::Wait);
            if steps <= 0 || self.budget.excess_with(0) <= 0 || !self.table.write(shed_one) {
                return;
            }
            steps -= 1;
        }
    }

    fn shed<'g>(
        &self,
        writer: Writer<'g, K, V>,
        just_written: Option<EntryRef<'g, K, V>>,
        more: i64,
        mut limit: i64,
        lock_mode: LockMode,
    ) -> bool {
        while limit > 0 && self.budget.excess_with(more) > 0 {
            let expired = self.remove_expired(writer, lock_mode);
            if expired > 0 {
                limit -= expired;
                continue;
            }
            match self.evict_anywhere(writer, just_written, more, lock_mode) {
                Some(Eviction::Done(victim)) => {
                    limit -= i64::from(victim.entry().weight());
                    self.announce_removal(writer, victim, RemovalCause::Evicted);
                }
                Some(Eviction::Needless) => {}
                None => return false,
            }
        }
        true
    }

    /// Removes and charges one victim. `None` if there is none.
    fn evict_anywhere<'g>(
        &self,
        writer: Writer<'g, K, V>,
        just_written: Option<EntryRef<'g, K, V>>,
        more: i64,
        lock_mode: LockMode,
    ) -> Option<Eviction<'g, K, V>> {
        if self.budget.is_full_of_pins() {
            return None;
        }
        let (hash, weight) = just_written.map_or((0, 0), |entry| (entry.hash(), entry.weight()));
        let preferred = self.group_to_evict_from(hash, weight);
        let evict_from = |shard: u32, source: VictimSource| {
            let mut locked = lock_mode.lock(writer, shard)?;
            if self.budget.excess_with(more) <= 0 {
                return Some(Eviction::Needless);
            }
            let policy = &mut locked.extra().policy;
            if source == VictimSource::Unpinned
                && !policy.restore_unpinned(&mut AnyEntries::new(self, *writer))
            {
                return None;
            }
            let spared = just_written.filter(|entry| {
                source != VictimSource::JustWritten
                    && self.leader(entry.hash()) == self.leader(shard)
            });
            let victim = self.evict::<false>(writer, policy, spared);
            if shard == self.leader(shard) {
                self.show_surplus(shard, policy);
            }
            let victim = victim?;
            self.budget.charge(-i64::from(victim.entry().weight()), -1);
            Some(Eviction::Done(victim))
        };
        // A lock that was busy is no reason to undo a write.
        let may_undo = lock_mode == LockMode::Wait || more > 0;
        let last_source = may_undo.then_some(VictimSource::JustWritten);
        [VictimSource::InOrder, VictimSource::Unpinned].into_iter().chain(last_source).find_map(
            |source| {
                [preferred]
                    .into_iter()
                    .chain(self.shards())
                    .find_map(|shard| evict_from(shard, source))
            },
        )
    }
}
