//! Keeping to the budget.
//!
//! A writer evicts no more than it added. Expired entries go first, wherever they are. The next
//! victim comes from the writer's own policy if that has its share of the entries, and otherwise
//! from the one that can best spare it. In a full cache an admission and its eviction cancel out,
//! and the budget is not written at all.

mod admit;
mod expired;
mod groups;
mod residents;
mod settings;
mod shed;

pub(super) use admit::prefetch_for_admission;
pub(super) use expired::ExpiredSearch;
pub(super) use groups::Groups;
pub(super) use residents::handle;
use residents::{AnyEntries, Entries, is_pinned};
pub use settings::EvictionPolicy;
pub(crate) use settings::EvictionSettings;

use super::{Engine, Locked, Writer};
use crate::policy::Policy;
use crate::raw::entry::EntryRef;
use crate::raw::table::Found;

/// What a shard keeps under its lock.
#[repr(C)]
pub(crate) struct EvictionState {
    /// In use only if this shard leads its [group](groups).
    pub(super) policy: Policy,
    /// The shard is a group by itself, with the adaptive order and no weigher.
    is_plain: bool,
    /// Dead handles that the last purge could not tell from live ones.
    unpurged: usize,
    /// The part of the shard at which the search for expired entries goes on.
    search_from: usize,
}

impl EvictionState {
    pub(super) fn new<K, V>(settings: &EvictionSettings<K, V>) -> Self {
        let policy = match settings.policy {
            EvictionPolicy::Adaptive => Policy::adaptive(),
            EvictionPolicy::Recency => Policy::recency(),
        };
        Self { policy, is_plain: settings.is_plain(), unpurged: 0, search_from: 0 }
    }
}

/// Whether a write may wait for a shard's lock.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum LockMode {
    Wait,
    Try,
}

impl LockMode {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn lock<'g, K, V>(self, writer: Writer<'g, K, V>, hash: u32) -> Option<Locked<'g, K, V>> {
        match self {
            Self::Wait => Some(writer.lock(hash)),
            Self::Try => writer.try_lock(hash),
        }
    }
}

impl<K, V> Engine<K, V> {
    /// Removes the policy's next victim, other than the entry `just_written`. The caller charges and
    /// announces it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn evict<'g, const IS_PLAIN: bool>(
        &self,
        writer: Writer<'g, K, V>,
        policy: &mut Policy,
        just_written: Option<EntryRef<'g, K, V>>,
    ) -> Option<Found<'g, K, V>> {
        let spared_weight = just_written.map_or(0, EntryRef::weight);
        let mut spared = 0;
        let victim = 'search: loop {
            let mut victim =
                policy.victim(spared_weight, &mut Entries::<_, _, IS_PLAIN>::new(self, *writer));
            if victim.is_none() {
                break None;
            }
            // The policy has let go of the key, so an overwrite cannot save it unless it pins it.
            while let Some(found) = victim {
                if is_pinned(found.entry()) {
                    policy.set_aside(handle(found.entry()));
                    break;
                }
                if just_written.is_some_and(|entry| handle(entry) == handle(found.entry())) {
                    spared += 1;
                    break;
                }
                // No waker may run under the lock, so a load that this stops learns it at its turn.
                self.before_overtaking(found, None);
                if writer.remove(found).is_ok() {
                    break 'search Some(found);
                }
                victim = found.again();
            }
        };
        if let Some(entry) = just_written {
            // Handles need not be distinct.
            (0..spared).for_each(|_| policy.restore(handle(entry), spared_weight));
        }
        victim
    }

    /// Keeps the totals of pinned entries, as `old` leaves and `new` comes.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn charge_pins(
        &self,
        old: Option<EntryRef<'_, K, V>>,
        new: Option<EntryRef<'_, K, V>>,
    ) {
        if let Some(old) = old.filter(|&old| is_pinned(old)) {
            self.budget.charge_pinned(-i64::from(old.weight()), -1);
        }
        if let Some(new) = new.filter(|&new| is_pinned(new)) {
            self.budget.charge_pinned(new.weight().into(), 1);
        }
    }

    pub(super) fn record_capacity(&self, capacity: u64) {
        self.budget.set_capacity(capacity);
        if !self.budget.is_weighted() {
            self.table.set_expected_len(capacity.try_into().unwrap_or(usize::MAX));
        }
        self.table.limit_retired(capacity);
    }

    /// The handles that the policies hold for the entries of `shard`, among others.
    #[cfg(feature = "internals")]
    pub(super) fn policy_handles(&self, shard: u32) -> Vec<crate::policy::Handle> {
        let of =
            |shard| self.table.inspect(shard, |eviction| Vec::from_iter(eviction.policy.handles()));
        let leader = self.leader(shard);
        if leader == shard { of(shard) } else { [of(shard), of(leader)].concat() }
    }

    /// Invalidation and expiry leave their handles in the policy. Drops them
    /// once they are a quarter of the live ones.
    pub(super) fn purge_if_due<'g>(&self, writer: Writer<'g, K, V>, locked: &mut Locked<'g, K, V>) {
        let groups = self.groups();
        let live = if groups == self.table.shard_count() {
            locked.occupied()
        } else {
            self.len() / groups
        };
        let eviction = locked.extra();
        if eviction.policy.len() > live + live / 4 + eviction.unpurged + 32 {
            eviction.policy.purge(&mut AnyEntries::new(self, *writer));
            eviction.unpurged = eviction.policy.len().saturating_sub(live);
        }
    }
}
