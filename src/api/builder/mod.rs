//! A cache's settings, and their checking.

mod eviction;
mod expiry;
mod listener;
mod loads;

use std::hash::{BuildHasher, Hash};
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use std::{fmt, thread};

use crate::api::cache::Cache;
use crate::api::hash::RandomState;
use crate::api::loading::{Loader, LoadingCache};
use crate::engine::{Engine, Removals, Settings};
use crate::load::{Core, LoadSettings};
use crate::runtime::housekeeper;
use crate::runtime::time::Clock;

/// The cap for a blocking [`Loader`], whose every load takes a thread.
const BLOCKING_LOADS: usize = 32;
const QUEUED_LOADS: usize = 65_536;

static CORES: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, Into::into));

/// The settings of a cache. From [`Cache::builder`]. The guide [Choosing
/// settings](crate::manual::settings) says which to use.
///
/// Every `Duration` is valid, and one of more than about 73 years means for ever.
///
/// ```
/// use std::time::Duration;
///
/// let pages = herdless::Cache::<String, String>::builder(10_000)
///     .ttl(Duration::from_secs(60))
///     .jitter(0.1)
///     .stale_while_revalidate(Duration::from_secs(10))
///     .stale_if_error(Duration::from_secs(600))
///     .max_concurrent_loads(32)
///     .build()?;
/// assert_eq!(pages.capacity(), 10_000);
/// # Ok::<(), herdless::BuildError>(())
/// ```
#[must_use]
pub struct Builder<K, V, S = RandomState> {
    hasher: S,
    plan: Plan<K, V>,
}

struct Plan<K, V> {
    name: String,
    capacity: u64,
    settings: Settings<K, V>,
    removals: Removals<K, V>,
    /// Decides how many threads can write without sharing anything.
    cores: usize,
    clock: Option<Clock>,
    loads: LoadSettings,
}

impl<K, V> Builder<K, V> {
    pub(crate) fn new(capacity: u64) -> Self {
        let plan = Plan {
            name: "unnamed".into(),
            capacity,
            settings: Settings::default(),
            removals: Removals::default(),
            cores: *CORES,
            clock: None,
            loads: LoadSettings {
                cap: None,
                longest_queue: QUEUED_LOADS,
                controls_congestion: true,
                judges_backend: true,
                classifiers: Vec::new(),
            },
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
    /// Whether [`Stats`](crate::Stats) counts hits, stale hits and misses. It adds a little to each
    /// read, but each thread has counters of its own. Default false.
    pub fn count_hits(mut self, count: bool) -> Self {
        self.plan.settings.counts_hits = count;
        self
    }

    /// Names the cache in its metrics, its spans and events, and the
    /// [line that a failed refresh prints](Loader::on_failure). The metrics of caches that have
    /// the same name are added together. Default `unnamed`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.plan.name = name.into();
        self
    }

    /// Where the cache reads the time: a [`Clock`], or in a test a [`MockClock`](crate::MockClock).
    /// Default [`Clock::coarse`].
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
        crate::raw::fork::install_handlers();
        let clock = plan.clock.unwrap_or_else(Clock::coarse);
        let engine = Engine::new(plan.capacity, plan.settings, plan.removals, clock, plan.cores);
        let core = Core::new(plan.name, engine, plan.loads, plan.cores);
        // Weakly, since a shared tier's threads must end with the cache.
        let (visitor, services) = (core.visitor(), Arc::downgrade(&core.services));
        let upkeep = housekeeper::register(move || {
            visitor.visit(|engine| {
                engine.maintain();
                services.upgrade().inspect(|services| services.export(engine));
            });
        });
        Ok(Cache::from_parts(hasher, core, upkeep))
    }

    /// Builds a cache that loads every key with `loader`. See [`LoadingCache`] for an example.
    ///
    /// # Errors
    /// If a setting is out of its range, or the loader's largest batch is 0.
    pub fn build_loading<E>(
        mut self,
        loader: Loader<K, V, E>,
    ) -> Result<LoadingCache<K, V, E, S>, BuildError> {
        let cap = &mut self.plan.loads.cap;
        let threads = loader.is_blocking().then(|| *cap.get_or_insert(BLOCKING_LOADS));
        require(loader.largest_batch() != Some(0), "the largest batch", "at least 1", 0)?;
        Ok(LoadingCache::new(self.build()?, loader, threads))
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
        self.loads.cap.map_or(Ok(()), check_load_cap)
    }
}

pub(super) fn check_load_cap(loads: usize) -> Result<(), BuildError> {
    require(loads > 0, "max_concurrent_loads", "at least 1", loads)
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

/// A setting that is out of its range. The message names the setting and the range.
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
