//! Feeds the `metrics` recorder from a cache's own counts.
//!
//! Only changes are sent, to gauges too, so caches that share a name add up.

use std::time::Duration;

use metrics::{Counter, Gauge, Histogram, SharedString, Unit};
use parking_lot::Mutex;

use super::Snapshot;
use crate::runtime::time::Nanos;
use crate::value::backend::BackendState::{Congested, Down};
use crate::value::stats::Stats;

/// A metric's name, its description, and where its value is.
type Spec<T> = (&'static str, &'static str, fn(&T) -> u64);

const READS: &[Spec<Stats>] = &[
    ("herdless_hits_total", "Reads answered at once with a fresh value", |s| s.hits),
    ("herdless_stale_hits_total", "Reads answered at once with a stale value", |s| s.stale_hits),
    ("herdless_misses_total", "Reads that found nothing, loaded or waited", |s| s.misses),
];

const EVENTS: &[Spec<Stats>] = &[
    ("herdless_fallbacks_total", "Stale values served in place of an error", |s| s.fallbacks),
    ("herdless_loads_total", "Loads begun", |s| s.loads),
    ("herdless_load_failures_total", "Loads that failed or timed out", |s| s.load_failures),
    ("herdless_refresh_failures_total", "Failed loads of a held value", |s| s.refresh_failures),
    ("herdless_coalesced_total", "Calls that waited for another's load", |s| s.coalesced),
    ("herdless_timeouts_total", "Calls that reached their deadline", |s| s.timeouts),
    ("herdless_overloads_total", "Calls that found the queue of loads full", |s| s.overloads),
    ("herdless_takeovers_total", "Leases that ran out and were taken over", |s| s.takeovers),
    ("herdless_abandoned_loads_total", "Loads given up while they ran", |s| s.abandoned_loads),
    ("herdless_dropped_loads_total", "Background loads that could not run", |s| s.dropped_loads),
    ("herdless_fenced_total", "Results not stored for want of a valid lease", |s| s.fenced),
    ("herdless_evictions_total", "Values removed for lack of room", |s| s.evictions),
    ("herdless_expiries_total", "Values that outlived their last window", |s| s.expiries),
];

const LEVELS: &[Spec<Snapshot>] = &[
    ("herdless_entries", "Values held", |l| l.entries),
    ("herdless_weight", "Total weight of the values held", |l| l.weight),
    ("herdless_capacity", "Most entries, or most weight, kept", |l| l.capacity),
    ("herdless_loads_in_flight", "Loads begun and not yet ended", |l| l.stats.loads_in_flight),
    ("herdless_loads_queued", "Loads waiting at the load cap", |l| l.stats.loads_queued),
    ("herdless_loads_written_off", "Overdue loads with no permit", |l| l.stats.loads_written_off),
    ("herdless_load_limit", "Loads that may run, or 0", |l| l.stats.load_limit.unwrap_or(0)),
    ("herdless_backend_congested", "1 while congested", |l| (l.stats.backend == Congested).into()),
    ("herdless_backend_down", "1 while down", |l| (l.stats.backend == Down).into()),
];

const LOAD_DURATION: &str = "herdless_load_duration_seconds";

/// A gauge is an `f64`, whose sums would stop being exact after a capacity of `u64::MAX`.
const HIGHEST_LEVEL: u64 = 1 << 48;

struct Feed<H, T> {
    handle: H,
    read: fn(&T) -> u64,
    sent: u64,
}

struct Feeds {
    counters: Vec<Feed<Counter, Stats>>,
    gauges: Vec<Feed<Gauge, Snapshot>>,
}

impl Feeds {
    /// Sends a change of zero too, so that no recorder drops the metric as idle.
    fn send(&mut self, stats: &Stats, levels: &Snapshot) {
        for Feed { handle, read, sent } in &mut self.counters {
            let total = read(stats);
            handle.increment(total - *sent);
            *sent = total;
        }
        for Feed { handle, read, sent } in &mut self.gauges {
            let level = read(levels).min(HIGHEST_LEVEL);
            match level.checked_sub(*sent) {
                Some(rise) => handle.increment(rise as f64),
                None => handle.decrement((*sent - level) as f64),
            }
            *sent = level;
        }
    }
}

/// One cache's handles to the recorder.
pub(crate) struct Meter {
    load_duration: Histogram,
    /// `None` once the cache is dropped. Counts are read under this lock, so
    /// that none is older than the last one sent.
    feeds: Mutex<Option<Feeds>>,
}

impl Meter {
    /// Registers with the current recorder.
    pub fn new(cache: &str, counts_hits: bool) -> Self {
        let labels = [("cache", SharedString::from_shared(cache.into()))];
        // A series that is absent misleads less than one that stays at zero.
        let reads = if counts_hits { READS } else { &[] };
        let counters = reads.iter().chain(EVENTS).map(|&(name, description, read)| {
            metrics::describe_counter!(name, Unit::Count, description);
            Feed { handle: metrics::counter!(name, &labels), read, sent: 0 }
        });
        let gauges = LEVELS.iter().map(|&(name, description, read)| {
            metrics::describe_gauge!(name, description);
            Feed { handle: metrics::gauge!(name, &labels), read, sent: 0 }
        });
        metrics::describe_histogram!(LOAD_DURATION, Unit::Seconds, "How long loads took");
        let feeds = Feeds { counters: counters.collect(), gauges: gauges.collect() };
        Self {
            load_duration: metrics::histogram!(LOAD_DURATION, &labels),
            feeds: Mutex::new(Some(feeds)),
        }
    }

    pub fn export(&self, snapshot: impl FnOnce() -> Snapshot) {
        if let Some(feeds) = &mut *self.feeds.lock() {
            let snapshot = snapshot();
            feeds.send(&snapshot.stats, &snapshot);
        }
    }

    /// Sends the last counts, and takes this cache's share out of the gauges.
    pub fn close(&self, stats: impl FnOnce() -> Stats) {
        if let Some(mut feeds) = self.feeds.lock().take() {
            feeds.send(&stats(), &Snapshot::default());
        }
    }

    pub fn load_ended(&self, load_time: Nanos) {
        self.load_duration.record(Duration::from_nanos(load_time));
    }
}
