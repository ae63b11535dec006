//! What the shared tier tells `fleet_stats`, the `metrics` recorder and the `tracing` subscriber.
#![cfg_attr(not(all(feature = "metrics", feature = "tracing")), allow(unused_variables, dead_code))]

use std::time::Duration;

use parking_lot::Mutex;

use super::Error;
use super::background::Throttle;

/// One cause can fail 10,000 keys at once, and one warning is enough for them all.
const WARNING_INTERVAL: Duration = Duration::from_secs(1);

macro_rules! trace {
    ($level:ident, $($fields:tt)+) => {
        #[cfg(feature = "tracing")]
        tracing::$level!(target: "herdless", $($fields)+);
    };
}

/// Counts of one cache's use of the shared store. See
/// [`Cache::fleet_stats`](crate::Cache::fleet_stats).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct FleetStats {
    /// Values taken from the store, fresh or stale.
    pub hits: u64,
    /// Shared leases won for a load.
    pub leases: u64,
    /// Times that this process wanted to load a key, and found its shared lease held by another.
    pub contended: u64,
    /// Loads that ran with no shared lease, because the store or the key's codec failed.
    pub fallbacks: u64,
    /// Values in the store that were ignored because they could not be decoded.
    pub unreadable: u64,
    /// Loaded values that the codec or the store did not take, and that stayed in this process.
    pub unshared: u64,
    /// Loads whose shared lease had run out, or been evicted or invalidated, when they ended.
    pub lost_leases: u64,
    /// Loads that began beside another process's, which had outlasted the cache's lease.
    pub takeovers: u64,
    /// Invalidations and writes that the store refused for good, and that are not retried any more.
    pub refused: u64,
    /// Invalidations and writes that are being sent or retried in the background. Unlike the other
    /// counts, this one falls, as the store confirms them.
    pub unconfirmed: u64,
}

/// Something that happened to one key.
#[derive(Clone, Copy)]
pub(super) enum Counted {
    Hit,
    Lease,
    Contended,
    Fallback,
    Unreadable,
    Unshared,
    LostLease,
    Takeover,
    Refused,
}

/// The metric and the description of each `Counted`, in order.
const COUNTERS: [(&str, &str); 9] = [
    ("herdless_fleet_hits_total", "value taken from the shared store"),
    ("herdless_fleet_leases_total", "shared lease won"),
    ("herdless_fleet_contended_total", "shared lease held by another process"),
    ("herdless_fleet_fallbacks_total", "loading without the shared store"),
    ("herdless_fleet_unreadable_total", "shared value unreadable"),
    ("herdless_fleet_unshared_total", "value not shared"),
    ("herdless_fleet_lost_leases_total", "shared lease lost"),
    ("herdless_fleet_takeovers_total", "loading beside another process"),
    ("herdless_fleet_refused_total", "change refused for good"),
];

/// A gauge that is sent only changes, so that all who share its labels add up.
struct SummedGauge {
    level: Mutex<u64>,
    #[cfg(feature = "metrics")]
    gauge: metrics::Gauge,
}

impl SummedGauge {
    fn new(name: &'static str, description: &'static str, label: &Label) -> Self {
        #[cfg(feature = "metrics")]
        metrics::describe_gauge!(name, description);
        Self {
            level: Mutex::new(0),
            #[cfg(feature = "metrics")]
            gauge: metrics::gauge!(name, label),
        }
    }

    fn set(&self, level: u64) {
        let before = std::mem::replace(&mut *self.level.lock(), level);
        #[cfg(feature = "metrics")]
        self.gauge.increment(level as f64 - before as f64);
    }
}

impl Drop for SummedGauge {
    fn drop(&mut self) {
        self.set(0);
    }
}

type Label = [(&'static str, String); 1];

pub(super) struct CacheTelemetry {
    namespace: String,
    counts: Mutex<[u64; COUNTERS.len()]>,
    warnings: [Throttle; COUNTERS.len()],
    #[cfg(feature = "metrics")]
    counters: [metrics::Counter; COUNTERS.len()],
    unconfirmed: SummedGauge,
    unconfirmed_warning: Throttle,
    subscribed: SummedGauge,
}

impl CacheTelemetry {
    pub fn new(namespace: &str) -> Self {
        let label = &[("namespace", namespace.to_owned())];
        Self {
            namespace: namespace.to_owned(),
            counts: Mutex::default(),
            warnings: Default::default(),
            #[cfg(feature = "metrics")]
            counters: COUNTERS.map(|(name, description)| {
                metrics::describe_counter!(name, metrics::Unit::Count, description);
                metrics::counter!(name, label)
            }),
            unconfirmed: SummedGauge::new(
                "herdless_fleet_unconfirmed",
                "invalidations to retry",
                label,
            ),
            unconfirmed_warning: Throttle::default(),
            subscribed: SummedGauge::new(
                "herdless_fleet_subscribed",
                "1 while notices arrive",
                label,
            ),
        }
    }

    pub fn count(&self, event: Counted) {
        self.counts.lock()[event as usize] += 1;
        #[cfg(feature = "metrics")]
        self.counters[event as usize].increment(1);
        trace!(trace, namespace = self.namespace, "{}", COUNTERS[event as usize].1);
    }

    pub fn warn(&self, event: Counted, cause: &Error) {
        self.count(event);
        if cfg!(feature = "tracing") && self.warnings[event as usize].allows(WARNING_INTERVAL) {
            trace!(warn, namespace = self.namespace, %cause, "{}", COUNTERS[event as usize].1);
        }
    }

    pub fn set_unconfirmed(&self, count: usize) {
        self.unconfirmed.set(count as u64);
    }

    pub fn not_confirmed(&self, cause: &Error) {
        if cfg!(feature = "tracing") && self.unconfirmed_warning.allows(WARNING_INTERVAL) {
            trace!(warn, namespace = self.namespace, %cause, "invalidation not confirmed");
        }
    }

    pub fn subscribed(&self) {
        self.subscribed.set(1);
        trace!(info, namespace = self.namespace, "subscribed to notices");
    }

    pub fn unsubscribed(&self, cause: Option<&Error>) {
        self.subscribed.set(0);
        if let Some(cause) = cause {
            trace!(warn, namespace = self.namespace, %cause, "not subscribed to notices");
        }
    }

    pub fn stats(&self) -> FleetStats {
        let [
            hits,
            leases,
            contended,
            fallbacks,
            unreadable,
            unshared,
            lost_leases,
            takeovers,
            refused,
        ] = *self.counts.lock();
        let unconfirmed = *self.unconfirmed.level.lock();
        FleetStats {
            hits,
            leases,
            contended,
            fallbacks,
            unreadable,
            unshared,
            lost_leases,
            takeovers,
            refused,
            unconfirmed,
        }
    }
}

pub(super) struct ServerTelemetry {
    server: String,
    breaker_open: SummedGauge,
    warning: Throttle,
    #[cfg(feature = "metrics")]
    latency: metrics::Histogram,
    #[cfg(feature = "metrics")]
    errors: metrics::Counter,
}

impl ServerTelemetry {
    pub fn new(server: String) -> Self {
        const LATENCY: &str = "herdless_fleet_request_duration_seconds";
        const ERRORS: &str = "herdless_fleet_request_errors_total";
        let label = &[("server", server.clone())];
        #[cfg(feature = "metrics")]
        {
            use metrics::Unit::{Count, Seconds};
            metrics::describe_histogram!(LATENCY, Seconds, "requests' time, queueing included");
            metrics::describe_counter!(ERRORS, Count, "requests refused or not answered");
        }
        let breaker_open =
            SummedGauge::new("herdless_fleet_breaker_open", "1 while it is open", label);
        Self {
            server,
            breaker_open,
            warning: Throttle::default(),
            #[cfg(feature = "metrics")]
            latency: metrics::histogram!(LATENCY, label),
            #[cfg(feature = "metrics")]
            errors: metrics::counter!(ERRORS, label),
        }
    }

    pub fn request_ended(&self, took: Duration, is_ok: bool) {
        #[cfg(feature = "metrics")]
        {
            self.latency.record(took);
            self.errors.increment((!is_ok).into());
        }
        trace!(trace, server = self.server, ?took, is_ok, "request ended");
    }

    pub fn request_failed(&self, cause: &Error) {
        if cfg!(feature = "tracing") && self.warning.allows(WARNING_INTERVAL) {
            trace!(warn, server = self.server, %cause, "request failed");
        }
    }

    pub fn set_breaker(&self, is_open: bool) {
        self.breaker_open.set(is_open.into());
    }

    pub fn breaker_opened(&self, cause: &Error) {
        trace!(warn, server = self.server, %cause, "circuit breaker opened");
    }

    pub fn breaker_closed(&self) {
        trace!(info, server = self.server, "circuit breaker closed");
    }
}
