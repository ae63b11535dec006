//! A process's handle on the shared store, and its settings.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use super::link::Link;
use super::{Error, Store, stores};

pub(super) const LEASE_RANGE: RangeInclusive<Duration> =
    Duration::from_millis(10)..=Duration::from_hours(24);
pub(super) const TIMEOUT_RANGE: RangeInclusive<Duration> =
    Duration::from_millis(1)..=Duration::from_hours(1);

pub(super) fn check_range<T: PartialOrd + fmt::Debug>(
    setting: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<(), Error> {
    if range.contains(&value) {
        return Ok(());
    }
    let (least, most) = range.into_inner();
    Err(Error::config(format!("{setting} must be from {least:?} to {most:?}, not {value:?}")))
}

/// This process's connection to the store that a fleet shares. Clones are cheap.
///
/// Any number of caches and locks can use one `Fleet`. They share its threads, its connections
/// and its circuit breaker.
#[derive(Clone)]
pub struct Fleet {
    pub(super) link: Arc<Link>,
    pub(super) settings: FleetBuilder,
}

impl Fleet {
    /// A fleet with default settings on the server at `url`. See [`FleetBuilder::open`].
    pub fn open(url: &str) -> Result<Self, Error> {
        Self::builder().open(url)
    }

    /// Starts from the default settings.
    pub fn builder() -> FleetBuilder {
        FleetBuilder {
            timeout: Duration::from_millis(500),
            lease: Duration::from_secs(5),
            renewal_limit: Duration::from_secs(60),
            local_ttl: None,
            threads: 8,
        }
    }

    /// The latest failure of the store or a codec, however long ago.
    ///
    /// Loads hide such failures by falling back to their own loader. This is where a wrong
    /// password shows.
    pub fn last_error(&self) -> Option<Error> {
        self.link.last_error()
    }
}

impl fmt::Debug for Fleet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fleet").field("settings", &self.settings).finish_non_exhaustive()
    }
}

/// The settings of a [`Fleet`].
#[derive(Clone, Debug)]
#[must_use]
pub struct FleetBuilder {
    timeout: Duration,
    pub(super) lease: Duration,
    pub(super) renewal_limit: Duration,
    pub(super) local_ttl: Option<Duration>,
    threads: usize,
}

impl FleetBuilder {
    /// How long one request may take, connecting included: 1 ms to 1 hour. Default 500 ms.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// How long a shared lease outlives a holder that dies: 10 ms to 24 hours. Default 5 s.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.lease = lease;
        self
    }

    /// How long a running load keeps renewing its shared lease. Default 60 s.
    ///
    /// Set it above your slowest load: a result that outlasts its lease is not stored.
    pub fn renewal_limit(mut self, limit: Duration) -> Self {
        self.renewal_limit = limit;
        self
    }

    /// The longest that a local copy is fresh before the store is asked again, which bounds how
    /// long it can miss an invalidation.
    ///
    /// Default: no limit while notices of invalidations arrive, and 10 s where they do not, as
    /// on memcached.
    pub fn local_ttl(mut self, ttl: Duration) -> Self {
        self.local_ttl = Some(ttl);
        self
    }

    /// How many requests run at once, each with a thread and a connection: 1 to 1024. Default 8.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = threads;
        self
    }

    /// Builds a fleet on the server at `url`, in one of the forms that
    /// [`open_store`](super::open_store) lists.
    ///
    /// Nothing connects yet, so a process can start while the server is down.
    pub fn open(self, url: &str) -> Result<Fleet, Error> {
        let store = stores::open_store(url, self.timeout)?;
        self.with_store(store)
    }

    /// Builds a fleet on a store of your own.
    pub fn with_store(self, store: Arc<dyn Store>) -> Result<Fleet, Error> {
        check_range("timeout", self.timeout, TIMEOUT_RANGE)?;
        check_range("lease", self.lease, LEASE_RANGE)?;
        check_range("threads", self.threads, 1..=1024)?;
        Ok(Fleet { link: Arc::new(Link::new(store, self.timeout, self.threads)), settings: self })
    }
}
