//! Handing a new entry to its policy, and making room for it under the same lock.

use super::LockMode;
use super::residents::{AnyEntries, PlainEntries, handle};
use crate::engine::counters::Count;
use crate::engine::{Engine, Locked, Reader, RemovalCause, Writer};
use crate::policy::{Access, Handle, Policy, Residents};
use crate::raw::entry::EntryRef;
use crate::raw::table::Found;
use crate::runtime::time::Nanos;

/// A newcomer of more than this many times the mean weight takes its room from the whole cache.
const HEAVY: i128 = 8;

/// Asks for the lines that an admission writes all at once. Each atomic step
/// would otherwise wait for one of them.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(in crate::engine) fn prefetch_for_admission<'g, K, V>(
    reader: Reader<'g, K, V>,
    locked: &mut Locked<'g, K, V>,
    hash: u32,
) {
    if let Some(victim) = locked.extra().policy.prefetch_for(hash) {
        reader.prefetch_bucket_to_write(victim.hash);
    }
}

impl<K, V> Engine<K, V> {
    /// Hands a new entry to the policy and makes room for it. `locked` is the entry's shard.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(in crate::engine) fn add_to_policy<'g>(
        &self,
        writer: Writer<'g, K, V>,
        mut locked: Locked<'g, K, V>,
        entry: EntryRef<'g, K, V>,
        weight: u32,
        lock_mode: LockMode,
    ) {
        self.charge_pins(None, Some(entry));
        let (eviction, now) = (locked.extra(), self.clock.tick());
        if !eviction.is_plain {
            return self.add_to_any_policy(writer, locked, entry, weight, lock_mode);
        }
        let (policy, residents) = (&mut eviction.policy, &mut PlainEntries::new(self, *writer));
        let is_usual = self.budget.excess_with(1) > 0
            && has_its_share(
                policy.candidates(true),
                self.table.shard_count(),
                self.budget.weight(),
            )
            && !self.budget.expired.is_due(now);
        let Some(victim) = (if is_usual { policy.usual_victim(residents) } else { None }) else {
            return self.add_to_plain_policy(writer, locked, entry, lock_mode);
        };
        if writer.remove(victim).is_err() {
            policy.restore(handle(victim.entry()), 1);
            return self.add_to_plain_policy(writer, locked, entry, lock_mode);
        }
        if policy.admit(handle(entry), 1, residents) {
            self.begin_era(writer, &mut locked, entry);
        }
        drop(locked);
        self.announce_eviction(writer, victim, now);
    }

    /// As `add_to_policy`, in a shard that has a policy of its own and no weights.
    #[inline(never)]
    fn add_to_plain_policy<'g>(
        &self,
        writer: Writer<'g, K, V>,
        mut locked: Locked<'g, K, V>,
        entry: EntryRef<'g, K, V>,
        lock_mode: LockMode,
    ) {
        let (policy, shards) = (&mut locked.extra().policy, self.table.shard_count());
        let evicts_here = self.budget.excess_with(1) > 0
            && has_its_share(policy.candidates(true), shards, self.budget.unpinned_entries())
            && !self.may_hold_expired();
        let victim = if evicts_here { self.evict::<true>(writer, policy, None) } else { None };
        if policy.admit(handle(entry), 1, &mut PlainEntries::new(self, *writer)) {
            self.begin_era(writer, &mut locked, entry);
        }
        let excess = if victim.is_none() { self.budget.charge(1, 1) } else { 0 };
        drop(locked);
        match victim {
            Some(victim) => self.announce_eviction(writer, victim, self.clock.tick()),
            None => self.evict_excess(writer, entry.hash(), excess, lock_mode),
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn announce_eviction<'g>(&self, writer: Writer<'g, K, V>, victim: Found<'g, K, V>, now: Nanos) {
        if !self.has_listener() && victim.live().word().is_fresh_at(now) {
            self.counters.bump(Count::Evictions);
        } else {
            self.announce_removal(writer, victim, RemovalCause::Evicted);
        }
    }

    /// As `add_to_policy`, with any weight, order and grouping.
    #[inline(never)]
    fn add_to_any_policy<'g>(
        &self,
        writer: Writer<'g, K, V>,
        mut own: Locked<'g, K, V>,
        entry: EntryRef<'g, K, V>,
        weight: u32,
        lock_mode: LockMode,
    ) {
        let (hash, groups) = (entry.hash(), self.groups());
        let Some(mut locked) = self.lock_leader(writer, &mut own, hash, lock_mode) else {
            // The next admission to this shard takes it to the leader.
            own.extra().policy.set_aside(handle(entry));
            let excess = self.budget.charge(weight.into(), 1);
            drop(own);
            return self.evict_excess(writer, hash, excess, lock_mode);
        };
        let leader = locked.as_mut().unwrap_or(&mut own);

        let needed = self.budget.excess_with(weight.into()).min(weight.into());
        // One victim is the rule, and needs no allocation.
        let (mut first, mut others) = (None, Vec::new());
        let (mut freed, mut victims) = (0, 0);
        if needed > 0 && self.may_evict_nearby(weight, groups) {
            let policy = &mut leader.extra().policy;
            let entries = self.budget.unpinned_entries();
            while freed < needed
                && (groups == 1
                    || has_its_share(policy.candidates(false), groups, entries - victims))
                && let Some(victim) = self.evict::<false>(writer, policy, None)
            {
                freed += i64::from(victim.entry().weight());
                victims += 1;
                match first {
                    None => first = Some(victim),
                    Some(_) => others.push(victim),
                }
            }
        }

        let policy = &mut leader.extra().policy;
        let is_new_era = policy.admit(handle(entry), weight, &mut AnyEntries::new(self, *writer));
        entry.set_access(Access::new(policy.era()).0);
        self.show_surplus(hash, policy);
        if is_new_era {
            self.begin_era(writer, leader, entry);
        }
        let excess = self.budget.charge(i64::from(weight) - freed, 1 - victims);
        drop((locked, own));

        for victim in first.into_iter().chain(others) {
            self.announce_eviction(writer, victim, self.clock.tick());
        }
        self.evict_excess(writer, hash, excess, lock_mode);
        if (is_new_era || excess > 0) && lock_mode == LockMode::Wait && self.should_regroup() {
            self.regroup(writer);
        }
    }

    /// Locks the shard that leads the group of `hash`, unless that is the shard's `own`.
    /// `None` if that would mean waiting, and there is no patience.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn lock_leader<'g>(
        &self,
        writer: Writer<'g, K, V>,
        own: &mut Locked<'g, K, V>,
        hash: u32,
        lock_mode: LockMode,
    ) -> Option<Option<Locked<'g, K, V>>> {
        let leader = self.leader(hash);
        if leader == hash & (self.table.shard_count() as u32 - 1) {
            return Some(None);
        }
        let mut locked = lock_mode.lock(writer, leader)?;
        while let Some(stray) = own.extra().policy.take_set_aside() {
            adopt(&mut locked.extra().policy, stray, &mut AnyEntries::new(self, *writer));
        }
        Some(Some(locked))
    }

    /// Whether the newcomer's own policy is a fair place to find its room.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn may_evict_nearby(&self, weight: u32, groups: usize) -> bool {
        let (entries, total) = (self.budget.entries(), self.budget.weight());
        (groups == 1 || i128::from(weight) * i128::from(entries) <= HEAVY * i128::from(total))
            && i64::from(weight) <= self.budget.unpinned_room()
            && !self.may_hold_expired()
    }

    /// Shows readers the era that the admission of `entry` began.
    #[cold]
    fn begin_era<'g>(
        &self,
        writer: Writer<'g, K, V>,
        leader: &mut Locked<'g, K, V>,
        entry: EntryRef<'g, K, V>,
    ) {
        let era = leader.extra().policy.era();
        entry.set_access(Access::new(era).0);
        self.members(entry.hash()).for_each(|shard| writer.show_era(shard, era.0));
        self.purge_if_due(writer, leader);
    }
}

/// Whether one of so many `groups` holds at least three quarters of an even share of `entries`.
#[cfg_attr(not(debug_assertions), inline(always))]
fn has_its_share(held: usize, groups: usize, entries: i64) -> bool {
    (held * groups) as i64 * 4 >= entries * 3
}

#[cold]
fn adopt(policy: &mut Policy, stray: Handle, residents: &mut impl Residents) {
    if let Some(entry) = residents.find(stray) {
        residents.set_access(entry, Access::new(policy.era()));
        policy.restore(stray, residents.weight(entry));
    }
}
