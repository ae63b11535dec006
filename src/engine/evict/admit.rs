//! Handing a new entry to the policy, and making room for it in the same turn.

use std::hint::cold_path;

use super::residents::{Entries, PlainEntries, handle};
use crate::engine::budget::Budget;
use crate::engine::counters::Count;
use crate::engine::{Engine, RemovalCause, Writer};
use crate::policy::{Access, Residents, Turn};
use crate::raw::entry::EntryRef;
use crate::raw::table::{Added, Found, PlainEntry, QuickLookup};
use crate::runtime::time::Nanos;
use crate::runtime::util::unusual;

impl<K, V> Engine<K, V> {
    /// Hands an entry that has just got its first value to the policy, and makes room for it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(in crate::engine) fn add_to_policy<'g>(
        &self,
        writer: Writer<'g, K, V>,
        turn: Turn<'_>,
        entry: EntryRef<'g, K, V>,
        weight: u32,
    ) {
        self.charge_pins(None, Some(entry));
        match self.has_plain_policy {
            true => self.make_room_and_admit::<true>(writer, turn, entry, 1),
            false => self.make_room_and_admit::<false>(writer, turn, entry, weight),
        }
    }

    /// The same for an entry with no tail. In a full cache that usually takes the place of
    /// probation's first, and the budget does not change.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(in crate::engine) fn add_plain_to_policy<'g>(
        &self,
        writer: Writer<'g, K, V>,
        Added { entry, home }: Added<'g, K, V>,
        now: Nanos,
    ) {
        let mut turn = self.turn();
        let Some(victim) = self.evict_usual_victim(writer, &mut turn, now) else {
            return self.add_to_policy(writer, turn, entry, 1);
        };
        if !turn.admit_new_key(handle(entry), home.ghosts()) {
            admit(&mut turn, entry, 1, &mut PlainEntries::new(self, *writer));
        }
        drop(turn);
        if !self.has_listener() && victim.is_fresh_at(now) {
            self.counters.bump(Count::Evictions);
        } else {
            cold_path();
            self.announce_removal(writer, victim.found(), RemovalCause::Evicted);
        }
    }

    /// Removes probation's first entry, if that is the victim and is plain. Otherwise it changes nothing.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn evict_usual_victim<'g>(
        &self,
        writer: Writer<'g, K, V>,
        turn: &mut Turn<'_>,
        now: Nanos,
    ) -> Option<PlainEntry<'g, K, V>> {
        let Budget { expired, fallbacks, .. } = &self.budget;
        if self.has_plain_policy
            && !(expired.is_due(now) || fallbacks.is_due(now))
            && self.budget.is_full()
            && let Some(first) = turn.first_in_full_probation()
            && let QuickLookup::Candidate(victim) = writer.find_plain(first.handle().hash)
            && victim.entry().id() == first.handle().id
            && let access = Access(victim.entry().access())
            && !access.has_hits()
            && victim.remove().is_ok()
        {
            let ghosts = victim.home().ghosts_or_new();
            turn.note_evicted(first, access, ghosts, &PlainEntries::new(self, *writer));
            return Some(victim);
        }
        unusual()
    }

    /// `IS_PLAIN` is as [`Residents::IS_PLAIN`].
    #[inline(never)]
    fn make_room_and_admit<'g, const IS_PLAIN: bool>(
        &self,
        writer: Writer<'g, K, V>,
        mut turn: Turn<'_>,
        entry: EntryRef<'g, K, V>,
        weight: u32,
    ) {
        let added = if IS_PLAIN { 1 } else { i64::from(weight) };
        let (mut freed, mut victims) = (0, 0);
        // Anything else is left to `evict_excess`, which knows about pins and expired entries.
        if self.budget.excess_with(added) > 0
            && added <= self.budget.unpinned_room()
            && !self.may_hold_expired()
        {
            // Asked again, since a search for expired entries may have just ended.
            let needed = self.budget.excess_with(added).min(added);
            while freed < needed
                && let Some(victim) = self.evict::<IS_PLAIN>(writer, &mut turn, None)
            {
                freed += if IS_PLAIN { 1 } else { i64::from(victim.entry().weight()) };
                victims += 1;
                self.announce_eviction(writer, victim, self.clock.tick());
            }
        }
        admit(&mut turn, entry, weight, &mut Entries::<_, _, IS_PLAIN>::new(self, *writer));
        if IS_PLAIN && victims == 1 {
            return;
        }

        let excess = self.budget.charge(added - freed, 1 - victims);
        if self.must_evict(excess) {
            self.evict_excess(writer, &mut turn, entry, excess);
        }
        let (hash, mode, len) = (entry.hash(), turn.mode(), self.expected_len());
        // With weights, a full cache's length can change a thousandfold. The ghosts must follow it.
        let full_len = (victims > 0 && self.budget.is_weighted()).then(|| turn.future_size());
        drop(turn);
        self.popularity.follow_len(len);
        match full_len {
            Some(full_len) => writer.fit_full(hash, len.max(full_len as usize), mode),
            None => writer.reserve(hash, len, mode),
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn announce_eviction<'g>(&self, writer: Writer<'g, K, V>, victim: Found<'g, K, V>, now: Nanos) {
        if !self.has_listener() && victim.live().word().is_fresh_at(now) {
            self.counters.bump(Count::Evictions);
        } else {
            cold_path();
            self.announce_removal(writer, victim, RemovalCause::Evicted);
        }
    }
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn admit<K, V>(
    turn: &mut Turn<'_>,
    entry: EntryRef<'_, K, V>,
    weight: u32,
    residents: &mut impl Residents,
) {
    if let Some(era) = turn.admit(handle(entry), weight, residents) {
        entry.set_access(Access::new(era).0);
    }
}
