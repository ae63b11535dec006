//! A snapshot of a cache's counts.

use std::time::Duration;

use super::backend::BackendState;

/// What a cache has done since it was built. From [`Cache::stats`](crate::Cache::stats).
///
/// The counts are read one after another, so while the cache is in use they need not add up
/// exactly.
///
/// `hits`, `stale_hits` and `misses` stay zero unless [`count_hits`](crate::Builder::count_hits) is
/// set. Then each key that a read or a loading call asks for counts as one of the three. `peek`,
/// `contains_key` and iteration are not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Reads answered at once with a fresh value.
    pub hits: u64,
    /// Reads answered at once with a stale value.
    pub stale_hits: u64,
    /// Reads that found nothing, ran a loader or waited for one.
    pub misses: u64,
    /// Stale values that were served [in place of an error](crate::Served::is_fallback), at once or
    /// after a wait. It is counted whether or not `count_hits` is set.
    pub fallbacks: u64,
    /// What the cache thinks of its backend now.
    pub backend: BackendState,
    /// How many loaders may run now: the [load cap](crate::Builder::max_concurrent_loads), or fewer
    /// while the backend is congested or stuck. `None` if there is no limit.
    pub load_limit: Option<u64>,
    /// Loaders that are running, but are so overdue that they no longer count towards that limit.
    pub loads_written_off: u64,
    /// Loads begun. A load of many keys counts once for each key. A lease from
    /// [`claim`](crate::Cache::claim) counts as a load.
    pub loads: u64,
    /// Loads that are running now.
    pub loads_in_flight: u64,
    /// Loads that are waiting to begin: for the [load cap](crate::Builder::max_concurrent_loads),
    /// for their key's earlier loaders, or for its backoff to end. A load of many keys counts once.
    pub loads_queued: u64,
    /// The total time of the loads that have ended. With the default clock, each is measured
    /// to about a millisecond.
    pub load_time: Duration,
    /// Loads that ended in an error, a panic or their timeout.
    pub load_failures: u64,
    /// Those of `load_failures` whose key had an old value. Their callers may have got that value,
    /// and never seen the error.
    pub refresh_failures: u64,
    /// Calls that waited for another caller's load.
    pub coalesced: u64,
    /// Loading calls that timed out, including those that then returned a stale value.
    pub timeouts: u64,
    /// Loads that were refused because [too many](crate::Builder::max_queued_loads) were waiting to
    /// begin.
    pub overloads: u64,
    /// Loads that outlasted their [lease](crate::Builder::lease), so that another caller loaded the
    /// key instead.
    pub takeovers: u64,
    /// Loads that their caller gave up while they ran, by dropping a future or a
    /// [`Lease`](crate::Lease).
    pub abandoned_loads: u64,
    /// Background loads that never ran or were cut short, because their [`Task`](crate::Task) was
    /// dropped or the cache was [shut down](crate::Cache::shut_down).
    pub dropped_loads: u64,
    /// Loaded values that were not stored, because their key was written or invalidated during the
    /// load, or a later load's result came first.
    pub fenced: u64,
    /// Values that were removed for lack of room, or were too heavy to store.
    pub evictions: u64,
    /// Values that were removed or replaced after their TTL and stale windows, or their time to
    /// idle, had ended.
    pub expiries: u64,
}
