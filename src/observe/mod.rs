//! What a cache tells the `metrics` and `tracing` crates, or standard error. No hit comes here.
//!
//! Each feature's module has a twin that does nothing, so that callers need no `cfg`.

#[cfg(feature = "metrics")]
mod metrics;
#[cfg(not(feature = "metrics"))]
mod no_metrics;
#[cfg(not(feature = "tracing"))]
mod no_tracing;
mod notice;
#[cfg(feature = "tracing")]
mod tracing;

#[cfg(feature = "metrics")]
pub(crate) use self::metrics::Meter;
#[cfg(not(feature = "metrics"))]
pub(crate) use self::no_metrics::Meter;
#[cfg(not(feature = "tracing"))]
pub(crate) use self::no_tracing::{LoadSpan, Tracer};
pub(crate) use self::notice::RefreshWarning;
#[cfg(feature = "tracing")]
pub(crate) use self::tracing::{LoadSpan, Tracer};
use crate::value::stats::Stats;

/// A cache's counts and size at one moment.
#[derive(Default)]
#[cfg_attr(not(feature = "metrics"), expect(dead_code))]
pub(crate) struct Snapshot {
    pub stats: Stats,
    pub entries: u64,
    pub weight: u64,
    pub capacity: u64,
}
