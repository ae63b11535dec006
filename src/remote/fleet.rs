//! A process's handle on the shared store, and its settings.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use super::lease::{LEASE_RANGE, Renewer};
use super::transport::Transport;
use super::{Error, Store, stores};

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
/// and each server's circuit breaker.
#[derive(Clone)]
pub struct Fleet {
    pub(super) transport: Arc<Transport>,
    pub(super) renewer: Arc<Renewer>,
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
            recheck_window: Duration::from_secs(10),
            threads: None,
        }
    }

    /// The latest failure of the store or a codec, however long ago.
    ///
    /// Loads hide such failures by falling back to their own loader. This is where a wrong
    /// password shows.
    pub fn last_error(&self) -> Option<Error> {
        self.transport.last_error()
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
    pub(super) recheck_window: Duration,
    threads: Option<usize>,
}

impl FleetBuilder {
    /// How long a server may take to accept a connection, or stay silent while it owes an
    /// answer: 1 ms to 1 hour. Default 500 ms. Time in this process's own queue does not count.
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
    /// Set it above your slowest load: once the lease has run out, another process loads too.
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

    /// The time over which local copies are marked stale when notices may have been missed: up
    /// to 24 hours. Default 10 s.
    ///
    /// A longer one spreads the reloads after an outage more thinly. A shorter one drops a copy
    /// that missed its invalidation sooner.
    pub fn recheck_window(mut self, window: Duration) -> Self {
        self.recheck_window = window;
        self
    }

    /// How many threads talk to each server at once, each on its own connection: 1 to 1024. Two
    /// more are kept in reserve for leases and invalidations.
    ///
    /// Default 4 on the built-in stores, where a thread sends hundreds of requests at a time,
    /// and 8 on a store of your own, where it makes one call at a time.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Some(threads);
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
        check_range("threads", self.threads.unwrap_or(1), 1..=1024)?;
        check_range("recheck_window", self.recheck_window, Duration::ZERO..=*LEASE_RANGE.end())?;
        Ok(Fleet {
            transport: Transport::new(store, self.timeout, self.threads),
            renewer: Renewer::new(self.lease, self.renewal_limit),
            settings: self,
        })
    }
}
