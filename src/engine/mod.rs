//! The table, the policy, the budget and the clock, working as one cache.
//!
//! Nothing here waits for a load or hashes a key. User code (`Eq`, `Clone`,
//! weighers, listeners, destructors) runs under no lock.

mod backend;
mod budget;
#[cfg(feature = "internals")]
mod check;
mod claim;
pub(crate) mod counters;
mod decide;
mod evict;
mod failed;
mod grant;
mod invalidate;
mod leased;
mod look;
mod memory;
mod overtaken;
mod plain;
mod popularity;
mod publish;
mod read;
mod release;
mod removal;
mod restores;
pub(crate) mod scan;
mod settings;
#[cfg(feature = "snapshot")]
pub(crate) mod snapshot;
mod stragglers;
mod striped;
mod tags;
mod update;
mod upkeep;
mod write;

use std::borrow::{Borrow, Cow};
use std::sync::Arc;

use equivalent::Equivalent;

use budget::Budget;
pub(crate) use claim::Verdict;
pub(crate) use decide::{Accept, Licence, Understands, Wish};
pub use evict::EvictionPolicy;
pub(crate) use grant::Won;
pub(crate) use look::Lookup;
pub(crate) use memory::MemoryWait;
pub(crate) use overtaken::Obstacle;
pub(crate) use publish::{Publication, Published};
pub(crate) use release::Release;
pub(crate) use removal::Removals;
pub(crate) use settings::{Backoff, Settings};
pub use update::Update;
pub(crate) use update::UpdateClaim;

use crate::policy::Policy;
use crate::raw::entry::{Live, State};
use crate::raw::table::{Found, Reader, Table, Writer};
use crate::runtime::time::{Clock, Nanos};
use crate::value::backend::BackendView;
use crate::value::history::{History, Load};
use crate::value::lifetime::{Lifetime, Plain};
pub use crate::value::removal::RemovalCause;
use counters::Counters;

/// A key in a form that a load can store.
pub(crate) trait LoadKey<K>: Equivalent<K> {
    fn to_key(&self) -> K;
}

impl<K: Borrow<Q>, Q: Eq + ToOwned<Owned = K> + ?Sized> LoadKey<K> for Q {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn to_key(&self) -> K {
        self.to_owned()
    }
}

pub(crate) struct Engine<K, V> {
    table: Table<K, V>,
    policy: Policy,
    /// Whether the order is adaptive and every weight is 1.
    has_plain_policy: bool,
    pub clock: Clock,
    /// `Some` if an entry with no overrides needs no tail.
    plain: Option<Plain>,
    /// Whether every such entry is plain, so that an insert needs only the time to stamp it.
    is_always_plain: bool,
    /// As `is_always_plain`, and no load's time has to be kept either.
    publishes_in_place: bool,
    /// Whether the tick is too coarse for leases and load times.
    times_loads_exactly: bool,
    pub settings: Settings<K, V>,
    budget: Budget,
    popularity: popularity::Popularity,
    failed: failed::FailedKeys,
    overtaken: overtaken::OvertakenLoaders,
    stragglers: stragglers::Stragglers,
    pub tags: tags::TagIndex,
    pub restores: restores::Restores,
    pub counters: Counters,
    pub backend: Arc<BackendView>,
    pub update_queues: update::UpdateQueues<K>,
    upkeep: upkeep::UpkeepLock,
}

impl<K, V> Engine<K, V> {
    pub fn new(
        capacity: u64,
        settings: Settings<K, V>,
        removals: Removals<K, V>,
        clock: Clock,
        cores: usize,
    ) -> Self
    where
        K: Eq,
    {
        let weighted = settings.eviction.weigher.is_some();
        let is_always_plain = !weighted && settings.ttl_of.is_none();
        let engine = Self {
            table: Table::new(cores).with_listener(removals.listener),
            policy: Policy::new(settings.eviction.order(), cores)
                .with_costs(settings.eviction.goes_by_cost()),
            has_plain_policy: settings.eviction.is_plain(),
            clock,
            plain: settings.expiry.plain(),
            is_always_plain,
            publishes_in_place: is_always_plain
                && !settings.eviction.goes_by_cost()
                && settings.expiry.early_refresh == 0.0,
            budget: Budget::new(&settings.eviction),
            times_loads_exactly: settings.times_loads_exactly(),
            popularity: Default::default(),
            failed: Default::default(),
            overtaken: Default::default(),
            stragglers: Default::default(),
            tags: Default::default(),
            restores: Default::default(),
            settings,
            counters: Counters::default(),
            backend: Arc::default(),
            update_queues: Default::default(),
            upkeep: upkeep::UpkeepLock::default(),
        };
        engine.record_capacity(capacity);
        let expiry = &engine.settings.expiry;
        engine.budget.fallbacks.note_windows(expiry.revalidate, expiry.if_error, expiry.kept);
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

    /// About how many slots of the table are taken, but for the keys that are loading.
    fn expected_len(&self) -> usize {
        self.len() + self.failed.len()
    }

    /// The key's history, whether or not its word names one.
    #[inline]
    fn history<'g>(&self, live: Live<'g, K, V>) -> Cow<'g, History<V>> {
        match live.state() {
            State::Fresh { .. } => Cow::Owned(History::of(self.stamped_life(live))),
            State::FirstLoad(_) => {
                Cow::Owned(History::of(None).with_loads(live.share_flight().map(Load::new)))
            }
            State::History(history) => Cow::Borrowed(history),
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn stamped_life(&self, live: Live<'_, K, V>) -> Option<Lifetime> {
        let (entry, expiry) = (live.entry(), &self.settings.expiry);
        match live.state() {
            State::Fresh { until } => match entry.detail() {
                Some(detail) => Some(expiry.lifetime(detail, entry.extras())),
                None => self.plain.map(|plain| plain.lifetime(expiry, until, entry.hash())),
            },
            State::FirstLoad(_) => None,
            State::History(history) => history.life,
        }
    }

    /// The deadlines of the entry's value if nobody uses it again.
    fn life(&self, live: Live<'_, K, V>) -> Option<Lifetime> {
        Some(self.unless_used(live, self.stamped_life(live)?))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn unless_used(&self, live: Live<'_, K, V>, stamped: Lifetime) -> Lifetime {
        match self.settings.expiry.idle {
            Some(idle) if let Some(used) = live.entry().last_used() => {
                stamped.ending_by(used + idle)
            }
            _ => stamped,
        }
    }

    fn is_gone(&self, live: Live<'_, K, V>) -> bool {
        self.life(live).is_none_or(|life| life.is_gone(self.clock.now()))
    }

    /// When the entry has nothing left to offer.
    pub(super) fn end_of(&self, live: Live<'_, K, V>) -> Nanos {
        let life = self.life(live).filter(|life| !life.is_withdrawn());
        let extras = live.entry().extras();
        let gone_at = life.map_or(0, |life| self.settings.expiry.kept_until(life.gone_at, extras));
        match live.state() {
            // However late, a load's result is still to be stored.
            _ if live.is_loading() => Nanos::MAX,
            State::History(History { retries: Some(retries), .. }) => {
                gone_at.max(retries.forgotten_at(self.settings.backoff.longest))
            }
            _ => gone_at,
        }
    }
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn find<'g, K, V, Q>(reader: Reader<'g, K, V>, hash: u32, key: &Q) -> Option<Found<'g, K, V>>
where
    Q: Equivalent<K> + ?Sized,
{
    reader.find(hash, |live| key.equivalent(live.entry().key()))
}
