//! What a cache thinks of its backend, and what a user can tell it about errors.

use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

/// A lease is never cut shorter than this, in nanoseconds.
pub(crate) const SHORTEST_LEASE: u64 = 100_000_000;

/// What a cache thinks of its backend, from how its loads have been going. See
/// [`Stats::backend`](crate::Stats::backend).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BackendState {
    /// Only the [load cap](crate::Builder::max_concurrent_loads) holds loads back.
    #[default]
    Healthy,
    /// Loads are slow because too many run at once, so the cache runs fewer.
    Congested,
    /// Loads of many keys fail or hang, and none succeeds. Callers that may take an old value get
    /// it at once, and a few of their loads go through to find out when the backend is back.
    Down,
}

/// What a loader's error means. See [`Builder::classify_errors`](crate::Builder::classify_errors).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorMeaning {
    /// Something went wrong. Callers get the old value if they may, the key
    /// [backs off](crate::Builder::backoff), and the backend may be blamed.
    #[default]
    Failure,
    /// The old value must not be served any more, as after "access revoked". It is removed, and
    /// callers get the error. If the error repeats, the key backs off. The backend is not blamed.
    Final,
    /// A usual answer, such as "no such row". Nothing backs off, so the next call loads again, and
    /// the backend is not blamed. Callers still get the old value if they may.
    Ordinary,
    /// As `Failure`, but the key is not loaded again for exactly this long, even after its first
    /// error or with backoff turned off.
    RetryAfter(Duration),
}

/// What the loading layer has concluded, for the engine below it. Relaxed: each is a hint.
#[derive(Default)]
pub(crate) struct BackendView {
    /// The backend is congested or down.
    pub is_ailing: AtomicBool,
    /// How much sooner than the setting says a first lease runs out.
    pub lease_cut: AtomicU64,
    /// When the backend last answered after a spell in which only failures came.
    pub recovered_at: AtomicU64,
    /// Unless zero, loads are so slow that one is not late until this age, whatever its lease.
    pub slow_load_time: AtomicU64,
    /// The running loaders that began before then have lost their permits.
    pub written_off_before: AtomicU64,
}
