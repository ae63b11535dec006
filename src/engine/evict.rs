//! Keeping to the budget.
//!
//! A writer evicts no more than it added, from its own shard if that has its
//! share of the entries and otherwise from the fullest. In a full cache an
//! admission and its eviction cancel out, and the budget is not written at all.

use super::{Engine, Locked, Reader, RemovalCause, Writer};
use crate::engine::counters::Count;
use crate::policy::{Access, Handle, Policy, Residents};
use crate::raw::entry::{EntryRef, Live, State};
use crate::raw::table::{Found, Glance, MAX_SHARDS};

/// A weighted cache frees retired entries in batches of at most 1/16 of its
/// capacity, counted in 128ths of a batch.
const RETIRED_SHARES: u64 = 16 * 128;

/// The policy loses accuracy in a smaller shard.
const SMALLEST_SHARD: u64 = 1024;
/// A larger shard makes growth a long pause for its admissions.
const LARGE_SHARD: u64 = 65_536;

type Weigher<K, V> = Box<dyn Fn(&K, &V) -> u32 + Send + Sync>;

/// How a full cache chooses what to evict. For
/// [`Builder::eviction_policy`](crate::Builder::eviction_policy).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EvictionPolicy {
    /// Weighs how often and how recently an entry was used against its weight, and adapts to
    /// the workload. Scans and loops do not flush the cache.
    #[default]
    Adaptive,
    /// Evicts the least recently used entry (LRU), whatever its weight or popularity.
    Recency,
}

/// The settings that decide what a full cache keeps.
pub(crate) struct EvictionSettings<K, V> {
    pub weigher: Option<Weigher<K, V>>,
    pub policy: EvictionPolicy,
}

impl<K, V> Default for EvictionSettings<K, V> {
    fn default() -> Self {
        Self { weigher: None, policy: EvictionPolicy::default() }
    }
}

impl<K, V> EvictionSettings<K, V> {
    pub(super) fn shards(&self, capacity: u64, cores: usize) -> usize {
        let for_cores = cores as u64 * 8;
        let shards = if self.weigher.is_some() {
            // The number of entries is unknown, so assume heavy ones.
            for_cores.min(capacity / LARGE_SHARD)
        } else {
            for_cores.max(capacity / LARGE_SHARD).min(capacity / SMALLEST_SHARD)
        };
        1 << shards.clamp(1, MAX_SHARDS as u64).ilog2()
    }
}

/// What a shard keeps under its lock.
#[repr(C)]
pub(crate) struct Ledger {
    pub(super) policy: Policy,
    /// Dead handles that the last purge could not tell from live ones.
    undead: usize,
}

impl Ledger {
    pub(super) fn new<K, V>(_settings: &EvictionSettings<K, V>) -> Self {
        Self { policy: Policy::new(), undead: 0 }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Patience {
    Wait,
    None,
}

impl Patience {
    #[inline(always)]
    pub fn lock<'g, K, V>(self, writer: Writer<'g, K, V>, hash: u32) -> Option<Locked<'g, K, V>> {
        match self {
            Self::Wait => Some(writer.lock(hash)),
            Self::None => writer.try_lock(hash),
        }
    }
}

#[inline(always)]
pub(super) fn handle<K, V>(entry: EntryRef<'_, K, V>) -> Handle {
    Handle { hash: entry.hash(), id: entry.id() }
}

#[inline(always)]
fn is_pinned<K, V>(entry: EntryRef<'_, K, V>) -> bool {
    entry.extras().is_some_and(|extras| extras.is_pinned)
}

/// The policy's view of a shard.
struct Shard<'g, K, V> {
    reader: Reader<'g, K, V>,
}

impl<'g, K, V> Residents for Shard<'g, K, V> {
    type Found = Found<'g, K, V>;

    #[inline(always)]
    fn find(&mut self, handle: Handle) -> Option<Self::Found> {
        match self.reader.glance(handle.hash) {
            Glance::Candidate(likely)
                if let Some(found) = likely.fresh_to_write()
                    && self::handle(found.entry()) == handle =>
            {
                Some(found)
            }
            _ => search(self.reader, handle),
        }
    }

    #[inline(always)]
    fn access(&self, found: Self::Found) -> Access {
        Access(found.entry().access())
    }

    #[inline(always)]
    fn set_access(&mut self, found: Self::Found, access: Access) {
        found.entry().set_access(access.0);
    }

    #[inline(always)]
    fn is_loading(&self, found: Self::Found) -> bool {
        matches!(found.state(), State::Loading(_))
    }

    #[inline(always)]
    fn prefetch(&self, handle: Handle) {
        self.reader.prefetch_bucket(handle.hash);
    }
}

#[inline(never)]
fn search<'g, K, V>(reader: Reader<'g, K, V>, handle: Handle) -> Option<Found<'g, K, V>> {
    reader.find(handle.hash, |live| live.entry().id() == handle.id && !live.is_placeholder())
}

/// Asks for the lines that an admission writes all at once. Each atomic step
/// would otherwise wait for one of them.
#[inline(always)]
pub(super) fn prefetch_for_admission<'g, K, V>(
    reader: Reader<'g, K, V>,
    locked: &mut Locked<'g, K, V>,
    hash: u32,
) {
    if let Some(victim) = locked.extra().policy.prefetch_for(hash) {
        reader.prefetch_bucket_to_write(victim.hash);
    }
}

impl<K, V> Engine<K, V> {
    /// Hands a new entry to the policy and makes room for it.
    #[inline(always)]
    pub(super) fn enrol<'g>(
        &self,
        writer: Writer<'g, K, V>,
        mut locked: Locked<'g, K, V>,
        entry: EntryRef<'g, K, V>,
        weight: u32,
        patience: Patience,
    ) {
        self.book_pins(None, Some(entry));
        let (hash, weight) = (entry.hash(), i64::from(weight));
        let needed = self.budget.excess_with(weight).min(weight);
        // One victim is the rule, and needs no allocation.
        let (mut first, mut others) = (None, Vec::new());
        let (mut freed, mut victims) = (0, 0);
        if needed > 0
            && self.has_its_share(&locked, 0)
            && let Some(victim) = self.evict(writer, &mut locked)
        {
            (first, freed, victims) = (Some(victim), i64::from(victim.entry().weight()), 1);
            // Every entry weighs 1 at least.
            while weight > 1
                && freed < needed
                && self.has_its_share(&locked, victims)
                && let Some(victim) = self.evict(writer, &mut locked)
            {
                freed += i64::from(victim.entry().weight());
                victims += 1;
                others.push(victim);
            }
        }

        let policy = &mut locked.extra().policy;
        policy.admit(handle(entry), &mut Shard { reader: *writer });
        let era = policy.era();
        if locked.set_era(era.0) {
            entry.set_access(Access::new(era).0);
        }
        self.purge_if_due(writer, &mut locked);
        let debt = self.budget.book(weight - freed, 1 - victims);
        drop(locked);

        self.pay(writer, hash, debt, patience);
        if let Some(first) = first {
            self.announce_eviction(first);
        }
        for victim in others {
            self.announce_eviction(victim);
        }
    }

    #[inline(always)]
    fn announce_eviction(&self, victim: Live<'_, K, V>) {
        if !self.has_listener() && victim.word().is_fresh_at(self.clock.tick()) {
            self.counters.bump(Count::Evictions);
        } else {
            self.announce(victim, RemovalCause::Evicted);
        }
    }

    /// Whether the shard holds at least three quarters of an even share.
    #[inline(always)]
    fn has_its_share(&self, locked: &Locked<'_, K, V>, unbooked_victims: i64) -> bool {
        let if_all_were_alike = locked.occupied() * self.table.shard_count();
        if_all_were_alike as i64 * 4 >= (self.budget.entries() - unbooked_victims) * 3
    }

    /// Removes the policy's next victim. The caller books and announces it.
    #[inline(always)]
    fn evict<'g>(
        &self,
        writer: Writer<'g, K, V>,
        locked: &mut Locked<'g, K, V>,
    ) -> Option<Live<'g, K, V>> {
        loop {
            let mut victim = Some(locked.extra().policy.victim(&mut Shard { reader: *writer })?);
            // The policy has let go of the key, so an overwrite cannot save it.
            while let Some(found) = victim {
                if writer.remove(found).is_ok() {
                    self.free_heavy_soon(writer, found.entry());
                    return Some(found.live);
                }
                victim = found.again();
            }
        }
    }

    /// Evicts `debt` weight, or less if that is enough for the cache to fit.
    #[inline(always)]
    pub(super) fn pay(&self, writer: Writer<'_, K, V>, hash: u32, debt: i64, patience: Patience) {
        if debt > 0 {
            self.evict_until_fits(writer, hash, 0, debt, patience);
        }
    }

    /// Evicts up to `limit` weight to make room for `more`. False if it found no victim.
    #[inline(never)]
    pub(super) fn evict_until_fits(
        &self,
        writer: Writer<'_, K, V>,
        hash: u32,
        more: i64,
        mut limit: i64,
        patience: Patience,
    ) -> bool {
        while limit > 0 && self.budget.excess_with(more) > 0 {
            let own = hash % self.table.shard_count() as u32;
            // On a tie, spare the shard that has just taken an entry.
            let fullest = self.shards().max_by_key(|&at| (self.table.occupied(at), at != own));
            let victim = fullest.into_iter().chain(self.shards()).find_map(|shard| {
                let mut locked = patience.lock(writer, shard)?;
                // Another writer may have made room while we waited.
                if self.budget.excess_with(more) <= 0 {
                    return Some(None);
                }
                let victim = self.evict(writer, &mut locked)?;
                self.budget.book(-i64::from(victim.entry().weight()), -1);
                Some(Some(victim))
            });
            let Some(victim) = victim else { return false };
            if let Some(victim) = victim {
                limit -= i64::from(victim.entry().weight());
                self.announce(victim, RemovalCause::Evicted);
            }
        }
        true
    }

    /// Keeps the totals of pinned entries, as `old` leaves and `new` comes.
    #[inline(always)]
    pub(super) fn book_pins(
        &self,
        old: Option<EntryRef<'_, K, V>>,
        new: Option<EntryRef<'_, K, V>>,
    ) {
        for (entry, sign) in [(old, -1), (new, 1)] {
            if let Some(entry) = entry.filter(|&entry| is_pinned(entry)) {
                self.budget.book_pinned(sign * i64::from(entry.weight()), sign);
            }
        }
    }

    pub(super) fn record_capacity(&self, capacity: u64) {
        self.budget.set_capacity(capacity);
        if !self.budget.is_weighted() {
            self.table.expect(capacity.try_into().unwrap_or(usize::MAX));
        }
    }

    pub fn set_capacity(&self, capacity: u64) {
        self.record_capacity(capacity);
        self.shed_excess();
    }

    /// One entry to a pin, so that memory comes back along the way.
    pub(super) fn shed_excess(&self) {
        let mut excess = self.budget.excess_with(0).min(self.budget.entries());
        while excess > 0
            && self.budget.excess_with(0) > 0
            && self.table.write(|writer| self.evict_until_fits(writer, 0, 0, 1, Patience::Wait))
        {
            excess -= 1;
        }
    }

    /// Keeps the weight that waits for readers small beside the capacity.
    #[inline(always)]
    pub(super) fn free_heavy_soon(&self, writer: Writer<'_, K, V>, retired: EntryRef<'_, K, V>) {
        if self.budget.is_weighted() {
            let shares = u64::from(retired.weight()) * RETIRED_SHARES / self.capacity().max(1);
            writer.hurry(shares.try_into().unwrap_or(usize::MAX));
        }
    }

    /// Invalidation and expiry leave their handles in the policy. Drops them
    /// once they are a quarter of the live ones.
    #[inline(always)]
    pub(super) fn purge_if_due<'g>(&self, writer: Writer<'g, K, V>, locked: &mut Locked<'g, K, V>) {
        let (occupied, ledger) = (locked.occupied(), locked.extra());
        if ledger.policy.len() > occupied + occupied / 4 + ledger.undead + 32 {
            ledger.policy.purge(&mut Shard { reader: *writer });
            ledger.undead = ledger.policy.len().saturating_sub(occupied);
        }
    }
}
