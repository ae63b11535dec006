//! A cache's settings, and their checking.

use std::hash::{BuildHasher, Hash};
use std::sync::LazyLock;
use std::time::Duration;
use std::{fmt, thread};

use crate::api::cache::Cache;
use crate::api::hash::RandomState;
use crate::api::loading::{Loader, LoadingCache};
use crate::engine::{Backoff, Engine, RemovalCause, Settings};
use crate::load::{Core, Gate};
use crate::observe::{Meter, Tracer};
use crate::runtime::housekeeper;
use crate::runtime::owner::Owner;
use crate::runtime::time::{Clock, nanos};

/// The cap for a blocking [`Loader`], whose every load takes a thread.
const BLOCKING_LOADS: usize = 32;
const QUEUED_LOADS: usize = 65_536;

static CORES: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, Into::into));

/// The settings of a cache. From [`Cache::builder`].
///
/// Any `Duration` is valid; one beyond about 73 years means for ever.
#[must_use]
pub struct Builder<K, V, S = RandomState> {
    hasher: S,
    plan: Plan<K, V>,
}

struct Plan<K, V> {
    name: String,
    capacity: u64,
    settings: Settings<K, V>,
    clock: Option<Clock>,
    max_concurrent_loads: Option<usize>,
    max_queued_loads: usize,
}

impl<K, V> Builder<K, V> {
    pub(crate) fn new(capacity: u64) -> Self {
        let plan = Plan {
            name: "unnamed".into(),
            capacity,
            settings: Settings::default(),
            clock: None,
            max_concurrent_loads: None,
            max_queued_loads: QUEUED_LOADS,
        };
        Self { hasher: RandomState::default(), plan }
    }
}

impl<K, V, S> Builder<K, V, S>
where
    K: Hash + Eq + Send + Sync + 'static,
    V: Send + Sync + 'static,
    S: BuildHasher,
{
    /// How long a value is fresh after it is stored. Default: for ever.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.plan.settings.expiry.ttl = nanos(ttl);
        self
    }

    /// Computes a value's TTL as it is stored. `None` leaves it to [`ttl`](Self::ttl),
    /// and a TTL given with the value comes first. Jitter never lengthens the result.
    pub fn ttl_from(
        mut self,
        ttl_of: impl Fn(&K, &V) -> Option<Duration> + Send + Sync + 'static,
    ) -> Self {
        self.plan.settings.ttl_of = Some(Box::new(move |key, value| ttl_of(key, value).map(nanos)));
        self
    }

    /// Ends a value, stale windows and all, once nobody has read it for this long.
    ///
    /// Hits are then slower, and write to their entry once a clock tick.
    pub fn time_to_idle(mut self, idle: Duration) -> Self {
        self.plan.settings.expiry.idle = Some(nanos(idle));
        self
    }

    /// How long after its TTL a value is served while one caller reloads it. Default 0.
    pub fn stale_while_revalidate(mut self, window: Duration) -> Self {
        self.plan.settings.expiry.revalidate = nanos(window);
        self
    }

    /// How long after its TTL a value is served in place of an error. Default 0.
    pub fn stale_if_error(mut self, window: Duration) -> Self {
        self.plan.settings.expiry.if_error = nanos(window);
        self
    }

    /// Has one loading call reload a value once this share of its TTL is left:
    /// from 0 up to, but not including, 1. Default 0.
    pub fn refresh_ahead(mut self, share: f64) -> Self {
        self.plan.settings.expiry.refresh_ahead = share;
        self
    }

    /// Probabilistic early refresh (XFetch). A loading call reloads a fresh value with the chance
    /// `exp(-time left / (beta × its last load time))`, but never in the first half of its TTL.
    ///
    /// `beta` is finite and not negative; 1 is usual. Default 0, which is off.
    pub fn early_refresh(mut self, beta: f64) -> Self {
        self.plan.settings.expiry.early_refresh = beta;
        self
    }

    /// Varies each TTL uniformly by this share either way, so that values stored
    /// together do not expire together: from 0 up to, but not including, 1. Default 0.
    pub fn jitter(mut self, share: f64) -> Self {
        self.plan.settings.expiry.jitter = share;
        self
    }

    /// How long a claim is exclusive, 1 ms at the least. After that one caller may
    /// take the load over, with twice the lease. Default 5 s.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.plan.settings.lease = nanos(lease);
        self
    }

    /// How long a call waits for other callers' loads and for the load cap. Default 30 s.
    pub fn wait_timeout(mut self, timeout: Duration) -> Self {
        self.plan.settings.wait_timeout = nanos(timeout);
        self
    }

    /// How long a key pauses after its second failure in a row, doubling up to
    /// `longest`. Jitter takes up to a quarter off. Meanwhile callers get the
    /// stale value or the last error.
    ///
    /// A `first` of zero turns backoff off. Default 50 ms and 5 s.
    pub fn backoff(mut self, first: Duration, longest: Duration) -> Self {
        self.plan.settings.backoff = Backoff { first: nanos(first), longest: nanos(longest) };
        self
    }

    /// How many loaders may run at once, 1 at the least. Beyond that a caller
    /// takes the stale value, or queues in order. A load that a loader starts
    /// and waits for uses that loader's place.
    ///
    /// Default: no cap, or 32 with a [blocking loader](Loader::blocking).
    pub fn max_concurrent_loads(mut self, loads: usize) -> Self {
        self.plan.max_concurrent_loads = Some(loads);
        self
    }

    /// How many loads may queue behind the cap before callers get
    /// [`Overloaded`](crate::LoadError::Overloaded). Default 65,536.
    pub fn max_queued_loads(mut self, loads: usize) -> Self {
        self.plan.max_queued_loads = loads;
        self
    }

    /// Weighs each entry as it is stored, and makes the capacity a total weight.
    /// A weight of 0 counts as 1.
    pub fn weigher(mut self, weigh: impl Fn(&K, &V) -> u32 + Send + Sync + 'static) -> Self {
        self.plan.settings.weigher = Some(Box::new(weigh));
        self
    }

    /// Calls `listen` once for each value that leaves, except when the cache is dropped.
    ///
    /// It runs on the thread that removed the value, which for an expiry is the
    /// upkeep thread that all caches share, and as under a
    /// [pinned view](Cache::pin), so keep it short. It holds no lock that a read or write
    /// needs, but [`maintain`](Cache::maintain), the cache's drop and the waiters of the
    /// load that removed the value may wait for it. It may call the cache, and calls for
    /// one key may overlap. Its panic is caught.
    pub fn removal_listener(
        mut self,
        listen: impl Fn(&K, &V, RemovalCause) + Send + Sync + 'static,
    ) -> Self {
        self.plan.settings.listener = Some(Box::new(listen));
        self
    }

    /// Whether [`Stats`](crate::Stats) counts hits, stale hits and misses. Each
    /// thread counts on a cache line of its own. Default false.
    pub fn count_hits(mut self, count: bool) -> Self {
        self.plan.settings.counts_hits = count;
        self
    }

    /// The `cache` label of its metrics and field of its spans and events, with the
    /// `metrics` and `tracing` features, and its name in [a failure's line](Loader::on_failure) on
    /// standard error. Caches with one name add up. Default `unnamed`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.plan.name = name.into();
        self
    }

    /// Takes a [`Clock`] or a [`MockClock`](crate::MockClock). Default [`Clock::coarse`].
    pub fn clock(mut self, clock: impl Into<Clock>) -> Self {
        self.plan.clock = Some(clock.into());
        self
    }

    /// Replaces the default hasher, [`RandomState`].
    pub fn hasher<H: BuildHasher>(self, hasher: H) -> Builder<K, V, H> {
        Builder { hasher, plan: self.plan }
    }

    /// Builds the cache.
    ///
    /// # Errors
    /// If a setting is out of its range.
    pub fn build(self) -> Result<Cache<K, V, S>, BuildError> {
        let Self { hasher, plan } = self;
        plan.check()?;
        let clock = plan.clock.unwrap_or_else(Clock::coarse);
        let engine = Owner::new(Engine::new(plan.capacity, plan.settings, clock, *CORES));
        let gate = plan.max_concurrent_loads.map(|loads| Gate::new(loads, plan.max_queued_loads));
        let meter = Meter::new(&plan.name, &engine, gate.as_ref());
        let tracer = Tracer::new(&plan.name);
        let (visitor, upkeep_meter) = (engine.visitor(), meter.clone());
        let upkeep = housekeeper::register(move || {
            visitor.visit(|engine| {
                engine.maintain();
                upkeep_meter.export(engine);
            });
        });
        let core = Core {
            engine,
            gate,
            #[cfg(feature = "remote")]
            tier: Default::default(),
            meter,
            tracer,
        };
        Ok(Cache::from_parts(hasher, core, upkeep))
    }

    /// Builds a cache that owns its loader.
    ///
    /// # Errors
    /// If a setting is out of its range.
    pub fn build_loading<E>(
        mut self,
        loader: Loader<K, V, E>,
    ) -> Result<LoadingCache<K, V, E, S>, BuildError> {
        let cap = &mut self.plan.max_concurrent_loads;
        let threads = loader.is_blocking().then(|| *cap.get_or_insert(BLOCKING_LOADS));
        let name = self.plan.name.clone();
        Ok(LoadingCache::new(self.build()?, name, loader, threads))
    }
}

impl<K, V> Plan<K, V> {
    fn check(&self) -> Result<(), BuildError> {
        let Settings { expiry, backoff, .. } = &self.settings;
        for (setting, share) in [("refresh_ahead", expiry.refresh_ahead), ("jitter", expiry.jitter)]
        {
            require((0.0..1.0).contains(&share), setting, "at least 0 and less than 1", share)?;
        }
        let beta = expiry.early_refresh;
        require(beta.is_finite() && beta >= 0.0, "early_refresh", "finite and at least 0", beta)?;
        let pauses = [backoff.first, backoff.longest].map(Duration::from_nanos);
        require(pauses.is_sorted(), "backoff", "a first pause no longer than the longest", pauses)?;
        require(self.max_concurrent_loads != Some(0), "max_concurrent_loads", "at least 1", 0)
    }
}

fn require(
    holds: bool,
    setting: &'static str,
    range: &'static str,
    given: impl fmt::Debug,
) -> Result<(), BuildError> {
    if holds { Ok(()) } else { Err(BuildError { setting, range, given: format!("{given:?}") }) }
}

impl<K, V, S> fmt::Debug for Builder<K, V, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("capacity", &self.plan.capacity).finish_non_exhaustive()
    }
}

/// A setting that is out of its range. The message names both.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BuildError {
    setting: &'static str,
    range: &'static str,
    given: String,
}

impl fmt::Display for BuildError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} must be {}, not {}", self.setting, self.range, self.given)
    }
}

impl std::error::Error for BuildError {}
