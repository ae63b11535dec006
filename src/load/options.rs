//! What one call may ask for.

use std::time::Duration;

use crate::engine::Accept;
use crate::runtime::time::{Nanos, nanos};

/// Settings for one loading call, which override the cache's.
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
    pub(super) max_age: Option<Nanos>,
    /// In a fleet, how long before a reload another process's load may have begun and still do.
    pub(crate) reload_grace: Nanos,
}

impl LoadOptions {
    /// Uses the cache's settings.
    pub const fn new() -> Self {
        Self {
            accept: Accept::Stale,
            timeout: None,
            soft_timeout: None,
            max_age: None,
            reload_grace: 0,
        }
    }

    /// Gives up after `timeout`, in place of the cache's
    /// [`wait_timeout`](crate::Builder::wait_timeout). The call then returns a stale value if it
    /// may, and otherwise [`LoadError::Timeout`](crate::LoadError::Timeout).
    ///
    /// If the call is running its own async loader, that is cancelled, and a waiting caller runs
    /// its loader instead. A blocking call ignores this timeout while it runs its own loader. A
    /// background load goes on after the call has given up.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(nanos(timeout));
        self
    }

    /// Prefers a new value to a stale one, and waits up to `timeout` for it. After that the call
    /// returns the stale value, from either stale window. If there is none, it goes on waiting.
    ///
    /// A call ignores this timeout while it runs its own loader. With a
    /// [`LoadingCache`](crate::LoadingCache) or [`get_or_spawn`](crate::Cache::get_or_spawn) it
    /// always applies.
    pub fn soft_timeout(mut self, timeout: Duration) -> Self {
        self.soft_timeout = Some(nanos(timeout));
        self
    }

    /// Never returns a stale value. The call waits for the reload instead, and returns the error if
    /// that fails.
    pub fn fresh_only(mut self) -> Self {
        if self.accept == Accept::Stale {
            self.accept = Accept::Fresh;
        }
        self
    }

    /// Loads the key now, even if its value is fresh. The call returns only a value that was loaded
    /// or written after it began, and never the old one, even if the load fails.
    ///
    /// It ends any [backoff](crate::Builder::backoff). Other callers get the old value meanwhile,
    /// or the result of a load that was already running.
    pub fn reload(mut self) -> Self {
        self.accept = Accept::Reloaded;
        self
    }

    /// Reloads the key if its value is older than `age`, and never returns such a value, even if the
    /// load fails. Unlike with [`reload`](Self::reload), callers share that load, and a younger
    /// value needs none. Other callers get the old value meanwhile.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use herdless::{Cache, LoadOptions, Source};
    /// # let key_sets = Cache::new(10);
    /// # key_sets.insert("issuer", vec!["old key"]);
    /// // A token names an unknown key. Fetch the set again, but at most once a minute.
    /// let recent = LoadOptions::new().max_age(Duration::from_secs(60));
    /// let fetch = |_previous| Ok::<_, String>(vec!["new key"].into());
    /// assert_eq!(key_sets.get_or_load_with(&"issuer", recent, fetch)?.source, Source::Fresh);
    /// # Ok::<(), herdless::LoadError<String>>(())
    /// ```
    pub fn max_age(mut self, age: Duration) -> Self {
        self.max_age = Some(nanos(age));
        self
    }

    /// Whether any fresh value will do.
    pub(crate) fn takes_any_fresh(&self) -> bool {
        !self.reloads() && self.max_age.is_none()
    }

    pub(crate) fn reloads(&self) -> bool {
        self.accept == Accept::Reloaded
    }
}
