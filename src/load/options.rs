//! What one call may ask for.

use std::time::Duration;

use crate::engine::Accept;
use crate::runtime::time::{Nanos, nanos};

/// Settings for one call, which override the cache's.
///
/// ```
/// # use std::time::Duration;
/// # use herdless::{Cache, LoadOptions, Source};
/// # let cache = Cache::new(10);
/// let strict = LoadOptions::new().fresh_only().timeout(Duration::from_millis(200));
/// let balance = cache.get_or_load_with(&7, strict, |_| Ok::<_, String>(120.into()))?;
/// assert_eq!((balance.value, balance.source), (120, Source::Loaded));
/// # Ok::<(), herdless::LoadError<String>>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct LoadOptions {
    pub(super) accept: Accept,
    pub(crate) timeout: Option<Nanos>,
    pub(super) soft_timeout: Option<Nanos>,
    /// In a fleet, how long before a reload another process's load may have begun and still do.
    pub(crate) reload_grace: Nanos,
}

impl LoadOptions {
    /// Uses the cache's settings.
    pub const fn new() -> Self {
        Self { accept: Accept::Stale, timeout: None, soft_timeout: None, reload_grace: 0 }
    }

    /// Gives up after `timeout`, in place of the cache's `wait_timeout`.
    ///
    /// It also cancels this call's own async loader, and a waiter takes over.
    /// A blocking loader cannot be interrupted, and a background load goes on.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(nanos(timeout));
        self
    }

    /// Waits this long for a new value before it takes a stale one. With no
    /// stale value it goes on waiting.
    ///
    /// A call ignores this timeout while it runs its own loader. With a
    /// [`LoadingCache`](crate::LoadingCache) it always applies.
    pub fn soft_timeout(mut self, timeout: Duration) -> Self {
        self.soft_timeout = Some(nanos(timeout));
        self
    }

    /// Never takes a stale value, not even after an error.
    pub fn fresh_only(mut self) -> Self {
        if self.accept == Accept::Stale {
            self.accept = Accept::Fresh;
        }
        self
    }

    /// Refreshes the key now. It ends any backoff, keeps a running load from being stored, and
    /// takes only a value whose load begins after this call does. Other callers get the old value
    /// meanwhile.
    pub fn reload(mut self) -> Self {
        self.accept = Accept::Reloaded;
        self
    }

    pub(crate) fn reloads(&self) -> bool {
        self.accept == Accept::Reloaded
    }
}
