//! How much of a cache waits to be freed, and how much may.
//!
//! Retired entries get half of the capacity: 6/16 for the backlog, 1/16 for all open batches,
//! and 1/16 for those that are sealed just as the backlog reaches its limit.
//!
//! Relaxed throughout: these figures decide when to try to free, never whether that is safe.

use std::mem::needs_drop;

use crate::raw::entry::Entry;
use crate::runtime::sync::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use crate::runtime::util::Padded;

/// The most entries and records in a batch, if a write retires one at a time.
pub(super) const BATCH: usize = 128;
/// Entries with no destructor own nothing but their cell, so this much is never worth a wait.
const PLAIN_DATA_BYTES: usize = 1 << 20;
/// Up to this cost nobody sleeps, or a tiny cache's every write would wait for any stalled thread.
const NEVER_WORTH_A_WAIT: u64 = 32;
/// As `tolerated`: nobody waits until something has been freed.
const STALLED: u64 = u64::MAX;

/// What an entry of `weight` adds to the backlog.
#[inline]
pub(super) fn cost<K, V>(weight: u32) -> u64 {
    let most = if needs_drop::<(K, V)>() { u64::MAX } else { size_of::<Entry<K, V>>() as u64 };
    u64::from(weight).clamp(1, most)
}

pub(super) struct Backlog {
    limit: AtomicU64,
    /// An open batch is full at this many entries and records, or at this cost.
    batch_len: AtomicUsize,
    batch_cost: AtomicU64,
    /// How many stripes share the room for open batches.
    busy_stripes: AtomicU64,
    /// Whether the calls that add a value are to wait. It lies apart from the totals, since
    /// every such call reads it.
    is_over_limit: AtomicBool,
    totals: Padded<Totals>,
}

#[derive(Default)]
struct Totals {
    sealed: AtomicU64,
    freed: AtomicU64,
    /// The excess that waiting failed to free. It raises the limit, and only shrinks.
    tolerated: AtomicU64,
    /// How often a waiting writer has tried to free.
    attempts: AtomicU64,
}

impl Backlog {
    pub fn new() -> Self {
        Self {
            limit: AtomicU64::new(u64::MAX),
            batch_len: AtomicUsize::new(BATCH),
            batch_cost: AtomicU64::new(u64::MAX),
            busy_stripes: AtomicU64::new(0),
            is_over_limit: AtomicBool::new(false),
            totals: Padded::default(),
        }
    }

    pub fn set_capacity<K, V>(&self, capacity: u64) {
        let plain_data = if needs_drop::<(K, V)>() { 0 } else { PLAIN_DATA_BYTES };
        let least = (plain_data / size_of::<Entry<K, V>>()) as u64;
        let limit = (u128::from(capacity) * 6 / 16) as u64;
        self.limit.store(limit.max(least), Relaxed);
        self.size_batches();
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn batch_len(&self) -> usize {
        self.batch_len.load(Relaxed)
    }

    #[inline]
    pub fn batch_cost(&self) -> u64 {
        self.batch_cost.load(Relaxed)
    }

    /// Shares the room for open batches among the busy stripes.
    fn size_batches(&self) {
        let cost =
            || (self.limit.load(Relaxed) / 6 / self.busy_stripes.load(Relaxed).max(1)).max(1);
        let len = |cost: u64| cost.min(BATCH as u64) as usize;
        // Again after a change, which may have undone another thread's later one.
        while let cost = cost()
            && (self.batch_cost(), self.batch_len()) != (cost, len(cost))
        {
            self.batch_cost.store(cost, Relaxed);
            self.batch_len.store(len(cost), Relaxed);
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn is_over_limit(&self) -> bool {
        self.is_over_limit.load(Relaxed)
    }

    /// True if that is a change.
    pub fn set_over_limit(&self, is_over: bool) -> bool {
        self.is_over_limit() != is_over && self.is_over_limit.swap(is_over, Relaxed) != is_over
    }

    pub fn add_busy_stripe(&self) {
        self.busy_stripes.fetch_add(1, Relaxed);
        self.size_batches();
    }

    pub fn remove_busy_stripe(&self) {
        self.busy_stripes.fetch_sub(1, Relaxed);
        self.size_batches();
    }

    pub fn add_sealed(&self, cost: u64) {
        self.totals.sealed.fetch_add(cost, Relaxed);
    }

    pub fn add_freed(&self, cost: u64) {
        if cost > 0 {
            self.totals.freed.fetch_add(cost, Relaxed);
            if self.totals.tolerated.load(Relaxed) > 0 {
                let over = self.cost_up_to(self.sealed()).saturating_sub(self.limit.load(Relaxed));
                self.totals.tolerated.fetch_min(over, Relaxed);
            }
        }
    }

    /// Changes whenever something is freed.
    pub fn freed(&self) -> u64 {
        self.totals.freed.load(Relaxed)
    }

    /// The cost of everything that was ever sealed. It wraps.
    pub fn sealed(&self) -> u64 {
        self.totals.sealed.load(Relaxed)
    }

    /// The backlog, had nothing been sealed since the total was `sealed`.
    fn cost_up_to(&self, sealed: u64) -> u64 {
        (sealed.wrapping_sub(self.freed()) as i64).max(0) as u64
    }

    /// By how much the backlog would be over its limit, had nothing been sealed since the total
    /// was `sealed`.
    pub fn excess(&self, sealed: u64) -> u64 {
        let tolerated = self.totals.tolerated.load(Relaxed);
        self.cost_up_to(sealed).saturating_sub(self.limit.load(Relaxed).saturating_add(tolerated))
    }

    pub fn is_worth_a_wait(&self, sealed: u64) -> bool {
        self.cost_up_to(sealed) > NEVER_WORTH_A_WAIT
    }

    /// Whether the caller should try to free: true unless another writer has tried since the
    /// caller last asked. Many that try at once only get in each other's way.
    pub fn takes_turn(&self, seen: &mut u64) -> bool {
        let turn = self.totals.attempts.compare_exchange(*seen, *seen + 1, Relaxed, Relaxed);
        *seen = turn.map_or_else(|attempts| attempts, |before| before + 1);
        turn.is_ok()
    }

    /// Records that waiting has freed nothing, so that later writes do not try.
    pub fn give_up(&self) {
        self.totals.tolerated.store(STALLED, Relaxed);
    }
}
