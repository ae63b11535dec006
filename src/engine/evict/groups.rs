//! Sharing one policy among several shards.
//!
//! A cache's shards are fixed when it is built, before anyone knows how many entries fill it. A
//! policy with a handful of entries has no choice of victim, so shards form *groups* of a thousand
//! entries or more. The first shard of a group leads it: its policy holds the whole group's handles.
//!
//! A thread that needs several shards' locks takes the one with the highest index first. The number
//! of groups changes only while all are held.

use super::residents::AnyEntries;
use super::settings::EvictionSettings;
use crate::engine::{Engine, Writer};
use crate::policy::{self, Policy};
use crate::raw::table::MAX_SHARDS;
use crate::runtime::sync::{AtomicU64, AtomicUsize, Ordering};

/// The entries that each group should have when the cache is full.
pub(super) const SMALLEST_GROUP: u64 = 1024;
/// Groups merge only below this size, so that they do not split again at once.
const TOO_SMALL_GROUP: u64 = 384;
/// Fewer entries than this say too little about the weights to come.
const SAMPLE: i64 = 64;

/// Relaxed throughout: the count is exact under any shard's lock, and a hint elsewhere.
pub(in crate::engine) struct Groups {
    /// A power of two. If it exceeds the number of shards, each is a group.
    count: AtomicUsize,
    /// Each group's [`Policy::surplus`]. Empty without a weigher.
    surplus: Box<[AtomicU64]>,
}

impl Groups {
    pub fn new<K, V>(settings: &EvictionSettings<K, V>) -> Self {
        // Without a weigher, the number of shards already suits the capacity.
        let (count, hints) =
            if settings.weigher.is_some() { (1, MAX_SHARDS) } else { (MAX_SHARDS, 0) };
        let surplus = (0..hints).map(|_| AtomicU64::new(0)).collect();
        Self { count: AtomicUsize::new(count), surplus }
    }
}

impl<K, V> Engine<K, V> {
    #[inline]
    pub(super) fn groups(&self) -> usize {
        self.budget.groups.count.load(Ordering::Relaxed).min(self.table.shard_count())
    }

    /// The shard that leads the group of `hash`.
    #[inline]
    pub(super) fn leader(&self, hash: u32) -> u32 {
        hash & (self.groups() as u32 - 1)
    }

    /// The shards in the group of `hash`.
    pub(super) fn members(&self, hash: u32) -> impl Iterator<Item = u32> {
        (self.leader(hash)..self.table.shard_count() as u32).step_by(self.groups())
    }

    /// Tells other writers how much unproven weight the group of `hash` could give up.
    #[inline]
    pub(super) fn show_surplus(&self, hash: u32, policy: &Policy) {
        if self.groups() > 1
            && let Some(shown) = self.budget.groups.surplus.get(self.leader(hash) as usize)
            && let surplus = policy.surplus()
            && shown.load(Ordering::Relaxed) != surplus
        {
            shown.store(surplus, Ordering::Relaxed);
        }
    }

    /// The leader of the group that can best spare an entry: the one with the most unproven weight,
    /// or else with the most entries. The weight `just_written` at `hash` is not to be had.
    pub(super) fn group_to_evict_from(&self, hash: u32, just_written: u32) -> u32 {
        let (groups, own) = (self.groups(), self.leader(hash));
        if groups == 1 {
            return 0;
        }
        let spare = |&leader: &u32| {
            let shown = self.budget.groups.surplus.get(leader as usize);
            let spared = if leader == own { just_written.into() } else { 0 };
            let surplus = shown.map_or(0, |shown| shown.load(Ordering::Relaxed));
            let entries: usize = self.members(leader).map(|shard| self.table.occupied(shard)).sum();
            // On a tie, spare the group that has just taken an entry.
            (surplus.saturating_sub(spared), entries, leader != own)
        };
        (0..groups as u32).max_by_key(spare).unwrap_or(0)
    }

    pub(super) fn should_regroup(&self) -> bool {
        self.table.shard_count() > 1 && self.better_grouping().is_some()
    }

    /// The number of groups that would suit the full cache, if the present one does not.
    fn better_grouping(&self) -> Option<usize> {
        let budget = &self.budget;
        let (entries, weight) = (budget.unpinned_entries(), budget.unpinned_weight());
        let room = budget.unpinned_room();
        let (when_full, may_split, may_merge) = if budget.is_weighted() {
            let growth = (room as f64 / weight.max(1) as f64).max(1.0);
            ((entries as f64 * growth) as u64, entries >= SAMPLE, weight >= room / 2)
        } else {
            (room.max(entries).max(0) as u64, true, true)
        };
        let (now, shards) = (self.groups(), self.table.shard_count() as u64);
        let best = 1 << (when_full / SMALLEST_GROUP).clamp(1, shards).ilog2();
        let is_too_small = when_full < now as u64 * TOO_SMALL_GROUP;
        ((best > now && may_split) || (best < now && is_too_small && may_merge)).then_some(best)
    }

    /// Splits or merges the groups. That looks up every entry while all shards are locked, but
    /// there are then at most a few thousand entries for each shard. No lock may be held.
    #[cold]
    pub(super) fn regroup(&self, writer: Writer<'_, K, V>) {
        let mut locks: Vec<_> = self.shards().rev().map(|shard| writer.lock(shard)).collect();
        let Some(groups) = self.better_grouping() else { return };
        let is_plain = self.settings.eviction.is_plain() && groups == locks.len();
        let mut policies = Vec::new();
        for locked in locks.iter_mut().rev() {
            let eviction = locked.extra();
            (eviction.is_plain, eviction.unpurged) = (is_plain, 0);
            policies.push(&mut eviction.policy);
        }
        policy::regroup(&mut policies, groups, &mut AnyEntries::new(self, *writer));
        self.budget.groups.count.store(groups, Ordering::Relaxed);
        self.shards().for_each(|shard| writer.show_era(shard, policies[0].era().0));
        for (leader, policy) in (0..).zip(&policies[..groups]) {
            self.show_surplus(leader, policy);
        }
    }
}
