//! The table, the policy, the budget and the clock, working as one cache.
//!
//! Nothing here waits for a load or hashes a key. User code (`Eq`, `Clone`,
//! weighers, listeners, destructors) runs outside the shard locks.

mod budget;
#[cfg(feature = "internals")]
mod check;
mod claim;
pub(crate) mod counters;
mod evict;
mod invalidate;
mod plain;
mod read;
mod settings;
mod settle;
mod upkeep;
mod write;

use std::borrow::Borrow;

use budget::Budget;
pub(crate) use claim::{Accept, Request, Verdict, Won};
use evict::Ledger;
pub(crate) use invalidate::Mark;
pub use settings::RemovalCause;
pub(crate) use settings::{Backoff, Settings};
pub use write::Update;

use crate::engine::counters::{Count, Counters};
use crate::raw::entry::{Live, State};
use crate::raw::table::{self, Found, MAX_SHARDS, Table};
use crate::runtime::time::Clock;
use crate::runtime::util::contain_panic;
use crate::value::flight::History;
use crate::value::lifetime::{Lifetime, Plain};

type Reader<'g, K, V> = table::Reader<'g, K, V, Ledger>;
type Writer<'g, K, V> = table::Writer<'g, K, V, Ledger>;
type Locked<'g, K, V> = table::Locked<'g, K, V, Ledger>;

/// The policy loses accuracy in a smaller shard.
const SMALLEST_SHARD: u64 = 1024;
/// A larger shard makes growth a long pause for its admissions.
const LARGE_SHARD: u64 = 65_536;

pub(crate) struct Engine<K, V> {
    table: Table<K, V, Ledger>,
    pub clock: Clock,
    /// `Some` if an insert needs only the time to stamp its entry.
    plain: Option<Plain>,
    pub settings: Settings<K, V>,
    budget: Budget,
    pub counters: Counters,
    upkeep: upkeep::Turn,
    /// Set once the cache is shared with a fleet.
    #[cfg(feature = "remote")]
    pub cutoffs: std::sync::OnceLock<std::sync::Arc<crate::remote::Cutoffs>>,
}

impl<K, V> Engine<K, V> {
    pub fn new(capacity: u64, settings: Settings<K, V>, clock: Clock, cores: usize) -> Self {
        let weighted = settings.weigher.is_some();
        let for_cores = cores as u64 * 8;
        let shards = if weighted {
            // The number of entries is unknown, so assume heavy ones.
            for_cores.min(capacity / LARGE_SHARD)
        } else {
            for_cores.max(capacity / LARGE_SHARD).min(capacity / SMALLEST_SHARD)
        };
        let engine = Self {
            table: Table::new(1 << shards.clamp(1, MAX_SHARDS as u64).ilog2(), Ledger::new),
            clock,
            plain: settings.expiry.plain().filter(|_| !weighted && settings.ttl_of.is_none()),
            settings,
            budget: Budget::new(weighted),
            counters: Counters::default(),
            upkeep: upkeep::Turn::default(),
            #[cfg(feature = "remote")]
            cutoffs: Default::default(),
        };
        engine.record_capacity(capacity);
        engine
    }

    pub fn len(&self) -> usize {
        self.budget.entries().max(0) as usize
    }

    pub fn weight(&self) -> u64 {
        self.budget.weight().max(0) as u64
    }

    pub fn capacity(&self) -> u64 {
        self.budget.capacity()
    }

    /// One hash for each shard.
    pub fn shards(&self) -> std::ops::Range<u32> {
        0..self.table.shard_count() as u32
    }

    /// What the next state of this entry has to carry on.
    fn history(&self, live: Live<'_, K, V>) -> History {
        match live.state() {
            State::Fresh { .. } => History { life: self.stamped_life(live), ..History::default() },
            State::Stale(history) => history.clone(),
            State::Loading(flight) => flight.history.clone(),
        }
    }

    fn stamped_life(&self, live: Live<'_, K, V>) -> Option<Lifetime> {
        let (entry, expiry) = (live.entry(), &self.settings.expiry);
        match live.state() {
            State::Fresh { until } => Some(match entry.detail() {
                Some(detail) => expiry.lifetime(detail, entry.extras()),
                None => expiry.plain_lifetime(until),
            }),
            State::Stale(history) => history.life,
            State::Loading(flight) => flight.history.life,
        }
    }

    /// The deadlines of the entry's value if nobody uses it again.
    fn life(&self, live: Live<'_, K, V>) -> Option<Lifetime> {
        let life = self.stamped_life(live)?;
        Some(match (self.settings.expiry.idle, live.entry().last_used()) {
            (Some(idle), Some(last_used)) => life.ending_by(last_used + idle),
            _ => life,
        })
    }

    fn is_gone(&self, live: Live<'_, K, V>) -> bool {
        self.life(live).is_none_or(|life| life.is_gone(self.clock.now()))
    }

    /// Reports a value that has left. Whoever won its last CAS calls this, unlocked.
    #[inline(never)]
    fn announce(&self, live: Live<'_, K, V>, cause: RemovalCause) {
        let Some(value) = live.entry().value() else { return };
        let is_gone = !live.word().is_fresh_at(self.clock.now()) && self.is_gone(live);
        self.report(live.entry().key(), value, if is_gone { RemovalCause::Expired } else { cause });
    }

    fn report(&self, key: &K, value: &V, cause: RemovalCause) {
        match cause {
            RemovalCause::Evicted => self.counters.bump(Count::Evictions),
            RemovalCause::Expired => self.counters.bump(Count::Expiries),
            RemovalCause::Replaced | RemovalCause::Invalidated => {}
        }
        if let Some(listener) = &self.settings.listener {
            contain_panic(|| listener(key, value, cause));
        }
    }
}

#[inline(always)]
fn find<'g, K, V, Q>(reader: Reader<'g, K, V>, hash: u32, key: &Q) -> Option<Found<'g, K, V>>
where
    K: Borrow<Q>,
    Q: Eq + ?Sized,
{
    reader.find(hash, |live| live.entry().key().borrow() == key)
}
