//! A snapshot of a cache's counts.

use std::time::Duration;

/// What a cache has done since it was built. See [`Cache::stats`](crate::Cache::stats).
///
/// The counts are read one after another, so under traffic they need not add up exactly.
/// `hits`, `stale_hits` and `misses` stay zero without
/// [`count_hits`](crate::Builder::count_hits); with it, each read is one of the three.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Reads answered at once with a fresh value.
    pub hits: u64,
    /// Reads answered at once with a stale value.
    pub stale_hits: u64,
    /// Reads that found nothing, ran a loader or waited for one.
    pub misses: u64,
    /// Loads begun. A bulk load counts once for each key, and so does a lease from `claim`.
    pub loads: u64,
    /// Loads begun and not yet ended.
    pub loads_in_flight: u64,
    /// Loads now waiting to begin: for the [load cap](crate::Builder::max_concurrent_loads), for
    /// their key's earlier loaders, or for its backoff to end. A bulk load counts once.
    pub loads_queued: u64,
    /// The total time of the loads that have ended. With the default clock, each is measured
    /// to about a millisecond.
    pub load_time: Duration,
    /// Loads that ended in an error, a panic or their timeout.
    pub load_failures: u64,
    /// Those of `load_failures` whose key had an old value, which may have hidden the failure.
    pub refresh_failures: u64,
    /// Calls that waited for another caller's load.
    pub coalesced: u64,
    /// Calls that reached their deadline.
    pub timeouts: u64,
    /// Calls that found the queue of loads full.
    pub overloads: u64,
    /// Leases that ran out and passed to another caller.
    pub takeovers: u64,
    /// Loads that were given up while they ran: a cancelled future, or a dropped lease.
    pub abandoned_loads: u64,
    /// Background loads that did not run to their end, because their spawner dropped them or
    /// the cache was [shut down](crate::Cache::shut_down).
    pub dropped_loads: u64,
    /// Results that were not stored, because a write, an invalidation or a takeover came first.
    pub fenced: u64,
    /// Values removed for lack of room.
    pub evictions: u64,
    /// Values removed or replaced after their TTL and stale windows had ended.
    pub expiries: u64,
}
