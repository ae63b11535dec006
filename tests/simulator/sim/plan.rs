//! What a run is made of: the cache's settings, the clients, the traffic and the backend.

use std::ops::Range;

use super::executor::PollOrder;
use super::{Key, Millis};

/// The key that skewed traffic asks for most.
pub const HOT_KEY: Key = 0;

const FIRST_OUTSIDER: Key = 3 << 32;

/// Keys fall into this many groups, and a value carries the tag of its key's group.
const GROUPS: u64 = 4;

pub fn group_of(key: Key) -> u64 {
    key % GROUPS
}

#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// Seeds the traffic, the cache's hasher and the cache's jitter.
    pub seed: u64,
    pub settings: Settings,
    pub clients: Clients,
    pub streams: Vec<Stream>,
    pub backend: BackendPlan,
    pub poll_order: PollOrder,
    /// How often the run calls `maintain`, if at all.
    pub upkeep_every: Option<Millis>,
}

impl Plan {
    /// The same plan, with every request taking `route`.
    pub fn by(mut self, route: Route) -> Self {
        self.clients.routes = vec![route];
        self
    }

    /// When the last stream ends.
    pub fn duration(&self) -> Millis {
        self.streams.iter().map(|stream| stream.during.end).max().unwrap_or(0)
    }
}

/// The cache's settings. Where the cache has a default, it is the default here.
#[derive(Clone, Debug)]
pub struct Settings {
    pub capacity: u64,
    pub ttl: Option<Millis>,
    pub jitter: f64,
    pub refresh_ahead: f64,
    pub stale_while_revalidate: Millis,
    pub stale_if_error: Millis,
    pub lease: Option<Millis>,
    pub longest_backoff: Millis,
    pub max_concurrent_loads: Option<usize>,
    pub max_queued_loads: usize,
    pub loader_timeout: Millis,
    pub largest_batch: usize,
    pub batch_delay: Millis,
    /// Whether values carry their group's tag. Values with no tag take a shorter path.
    pub has_tags: bool,
}

impl Settings {
    /// The settings that the manual recommends.
    pub fn recommended() -> Self {
        Self {
            ttl: Some(60_000),
            jitter: 0.1,
            stale_while_revalidate: 10_000,
            stale_if_error: 600_000,
            max_concurrent_loads: Some(32),
            ..Self::default()
        }
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            capacity: 100_000,
            ttl: None,
            jitter: 0.0,
            refresh_ahead: 0.0,
            stale_while_revalidate: 0,
            stale_if_error: 0,
            lease: None,
            longest_backoff: 5_000,
            max_concurrent_loads: None,
            max_queued_loads: 65_536,
            loader_timeout: 30_000,
            largest_batch: 100,
            batch_delay: 2,
            has_tags: true,
        }
    }
}

/// The call through which a request reaches the cache.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    /// `Cache::get_or_load_with_async`.
    Closure,
    /// `Cache::get_or_load_many_with_async`.
    Bulk,
    /// `Cache::get_or_spawn`.
    Spawn,
    /// `LoadingCache::get_with_async`.
    Loading,
    /// `LoadingCache::get_many_async`.
    LoadingBulk,
    /// As `Loading`, and the cache's own loader is then a batch loader.
    Batch,
}

impl Route {
    pub const ALL: [Self; 6] =
        [Self::Closure, Self::Bulk, Self::Spawn, Self::Loading, Self::LoadingBulk, Self::Batch];

    pub fn is_bulk(self) -> bool {
        matches!(self, Self::Bulk | Self::LoadingBulk)
    }

    /// Whether the load runs in the caller's own future, and so ends with it.
    pub fn loads_in_caller(self) -> bool {
        matches!(self, Self::Closure | Self::Bulk)
    }
}

/// How a client gives up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GiveUp {
    /// It drops the future, so the cache does not know its deadline.
    Drop,
    /// It passes `LoadOptions::timeout`. A call that takes no options is dropped instead.
    Timeout,
}

/// Each request draws from the lists and the range.
#[derive(Clone, Debug)]
pub struct Clients {
    pub routes: Vec<Route>,
    pub give_up: Vec<GiveUp>,
    /// How long one call may take.
    pub timeout: Range<Millis>,
    pub retries: u32,
    pub retry_pause: Millis,
    /// The most keys in a bulk request.
    pub bulk_keys: usize,
    /// The share of requests that take no stale value.
    pub fresh_only: f64,
    /// Whether every second request brings a loader with another error type.
    pub two_error_types: bool,
}

impl Default for Clients {
    fn default() -> Self {
        Self {
            routes: vec![Route::Closure],
            give_up: vec![GiveUp::Drop],
            timeout: 20_000..20_001,
            retries: 0,
            retry_pause: 0,
            bulk_keys: 1,
            fresh_only: 0.0,
            two_error_types: false,
        }
    }
}

/// Requests or writes that arrive on their own schedule, whatever became of earlier ones.
#[derive(Clone, Debug)]
pub struct Stream {
    /// `None` for requests.
    pub write: Option<WriteKind>,
    pub during: Range<Millis>,
    pub arrivals: Arrivals,
    pub keys: Keys,
}

impl Stream {
    pub fn requests(during: Range<Millis>, arrivals: Arrivals, keys: Keys) -> Self {
        Self { write: None, during, arrivals, keys }
    }

    pub fn writes(kind: WriteKind, during: Range<Millis>, arrivals: Arrivals, keys: Keys) -> Self {
        Self { write: Some(kind), during, arrivals, keys }
    }

    /// Inserts the first `keys` keys before anything else happens.
    pub fn warm_up(keys: u64) -> Self {
        Self::writes(WriteKind::Insert, 0..1, Arrivals::AtOnce(keys), Keys::InTurn(0..keys))
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Arrivals {
    Every(Millis),
    /// At random, so many a second on average.
    Poisson(f64),
    /// So many as the stream begins.
    AtOnce(u64),
}

#[derive(Clone, Debug)]
pub enum Keys {
    One(Key),
    /// A Zipf distribution over the first `count` keys.
    Skewed {
        count: u64,
        exponent: f64,
    },
    InTurn(Range<Key>),
}

impl Keys {
    /// Keys that nobody asks for twice.
    pub const ONE_OFF: Self = Self::InTurn(1 << 32..2 << 32);
    /// As `ONE_OFF`, and none of those.
    pub const OTHER_ONE_OFF: Self = Self::InTurn(2 << 32..3 << 32);
    /// As `ONE_OFF`, for keys that are [`Victims::Outsiders`].
    pub const OUTSIDERS: Self = Self::InTurn(FIRST_OUTSIDER..Key::MAX);
}

/// How a writer tells the cache that a key, its group or everything has changed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WriteKind {
    Insert,
    Invalidate,
    Remove,
    InvalidateIf,
    MarkStale,
    Refresh,
    /// `invalidate_tag` of the key's group.
    InvalidateTag,
    /// `invalidate_keys_if` of the key's group.
    InvalidateKeys,
    /// `retain` of the other groups.
    Retain,
    InvalidateAll,
    /// `invalidate_tag` of a tag that nothing has.
    UnusedTag,
    /// `invalidate` of a key that nobody asks for.
    UnusedKey,
    /// `invalidate_keys_if` with a predicate that matches nothing.
    UnusedPredicate,
}

impl WriteKind {
    pub const RELATED: [Self; 10] = [
        Self::Insert,
        Self::Invalidate,
        Self::Remove,
        Self::InvalidateIf,
        Self::MarkStale,
        Self::Refresh,
        Self::InvalidateTag,
        Self::InvalidateKeys,
        Self::Retain,
        Self::InvalidateAll,
    ];
    pub const UNRELATED: [Self; 3] = [Self::UnusedTag, Self::UnusedKey, Self::UnusedPredicate];

    /// Whether the write concerns `other`, when it is made for `key`.
    pub fn covers(self, key: Key, other: Key) -> bool {
        match self {
            _ if self.is_unrelated() => false,
            Self::InvalidateAll => true,
            Self::InvalidateTag | Self::InvalidateKeys | Self::Retain => {
                group_of(key) == group_of(other)
            }
            _ => key == other,
        }
    }

    /// Whether it concerns more keys than one.
    pub fn is_wide(self) -> bool {
        self.covers(0, GROUPS)
    }

    pub fn is_unrelated(self) -> bool {
        Self::UNRELATED.contains(&self)
    }
}

#[derive(Clone, Debug)]
pub struct BackendPlan {
    /// How many queries can run at once at full speed.
    pub workers: usize,
    pub excess: Excess,
    /// The same for one key as for many.
    pub query_time: Millis,
    /// Each query's time is up to this share shorter or longer, at random.
    pub spread: f64,
    pub faults: Vec<Fault>,
    /// After its query, the loader of each first key asks the cache for the second.
    pub dependencies: Vec<(Key, Key)>,
}

impl BackendPlan {
    /// Whether it does less the more it is sent.
    #[allow(dead_code, reason = "only the tests ask")]
    pub fn thrashes(&self) -> bool {
        matches!(self.excess, Excess::Slows(power) if power > 1.0)
    }
}

impl Default for BackendPlan {
    fn default() -> Self {
        Self {
            workers: usize::MAX,
            excess: Excess::Queues,
            query_time: 100,
            spread: 0.0,
            faults: Vec::new(),
            dependencies: Vec::new(),
        }
    }
}

/// What happens to a query that finds every worker busy.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Excess {
    /// It queues in order, without limit.
    Queues,
    /// It runs, slowed by the number of queries for each worker, to this power. Above 1, the more
    /// the backend is sent the less it gets done.
    Slows(f64),
}

/// What happens to the queries that reach a worker in a stretch of time.
#[derive(Clone, Debug)]
pub struct Fault {
    pub effect: Effect,
    pub during: Range<Millis>,
    pub victims: Victims,
}

/// The queries that a fault strikes. One key is enough to spoil a query of many.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Victims {
    All,
    Key(Key),
    /// The keys of a tenant of their own, or that do not exist.
    Outsiders,
    /// This share of all queries, at random.
    Share(f64),
}

impl Victims {
    /// `draw` is random, from 0 to 1.
    pub fn include(self, keys: &[Key], draw: f64) -> bool {
        match self {
            Self::All => true,
            Self::Key(key) => keys.contains(&key),
            Self::Outsiders => keys.iter().any(|key| *key >= FIRST_OUTSIDER),
            Self::Share(share) => draw < share,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    /// They take this long.
    Slow(Millis),
    /// They fail after this long.
    Fail(Millis),
    /// They are lost: they take no worker and are never answered.
    Hang,
}
