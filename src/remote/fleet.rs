//! A process's handle on the shared store, and its settings.

use std::fmt;
use std::ops::RangeInclusive;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::time::Duration;

use super::lease::{LEASE_RANGE, Renewer};
use super::tier::SharedTypes;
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
    pub(super) types: Arc<SharedTypes>,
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
            unverified_ttl: Duration::from_hours(1),
            threads: None,
            credentials: None,
        }
    }

    /// The latest failure of the store or a codec. A later success does not clear it.
    ///
    /// A loading call never returns such a failure: it runs its own loader instead. So look here
    /// for the cause, such as a wrong password, when nothing is being shared.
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
    pub(super) unverified_ttl: Duration,
    threads: Option<usize>,
    credentials: Option<Credentials>,
}

/// Gives a user's name and password.
#[derive(Clone)]
#[cfg_attr(not(feature = "redis"), expect(dead_code))]
pub(super) struct Credentials(pub Arc<dyn Fn() -> Result<(String, String), Error> + Send + Sync>);

// As for a cache: a panic in the user's function leaves nothing of ours half changed.
impl UnwindSafe for Credentials {}
impl RefUnwindSafe for Credentials {}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}

impl FleetBuilder {
    /// How long to wait for a server to accept a connection, or to answer: 1 ms to 1 hour. Default
    /// 500 ms. The time that a request waits in this process before it is sent does not count.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// How long a shared lease lasts without renewal: 10 ms to 24 hours. Default 5 s.
    ///
    /// A shared lease is one process's right to load a key for the whole fleet, and a running load
    /// renews it. If that process dies, the others wait up to this long before one of them loads.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.lease = lease;
        self
    }

    /// How long a running load keeps renewing its shared lease. Default 60 s.
    ///
    /// Set it above your slowest load. A process that waits for the key starts a second load sooner,
    /// once it has waited for its cache's own [lease](crate::Builder::lease).
    pub fn renewal_limit(mut self, limit: Duration) -> Self {
        self.renewal_limit = limit;
        self
    }

    /// The longest that this process's copy of a shared value stays fresh. The next loading call
    /// then reads the store again, so this bounds how long a copy can outlive an invalidation.
    ///
    /// By default there is no limit while the process receives notices of invalidations, as on
    /// Redis. Where it does not, as on memcached, the default is 10 s. On a Cluster, and during an
    /// outage of Redis, it is [`unverified_ttl`](Self::unverified_ttl).
    pub fn local_ttl(mut self, ttl: Duration) -> Self {
        self.local_ttl = Some(ttl);
        self
    }

    /// How long this process takes to mark all its copies stale, after it may have missed notices
    /// of invalidations: up to 24 hours. Default 10 s.
    ///
    /// A longer window spreads the reloads after an outage over more time. With a shorter one, a
    /// copy that missed its invalidation is replaced sooner.
    pub fn recheck_window(mut self, window: Duration) -> Self {
        self.recheck_window = window;
        self
    }

    /// The longest that a value is fresh if an invalidation of it could be lost with no sign.
    /// Default 1 hour.
    ///
    /// A restored snapshot or a replica that lagged can bring an invalidated value back. Redis shows
    /// that if its user may run `INFO`, and memcached never does it. On a store of your own, this is
    /// the bound. Pass `Duration::MAX` if yours never goes back. It also bounds the values that
    /// versions 0.1 and 0.2 have stored, and is one default of [`local_ttl`](Self::local_ttl).
    pub fn unverified_ttl(mut self, ttl: Duration) -> Self {
        self.unverified_ttl = ttl;
        self
    }

    /// Calls `supply` for a Redis user's name and password before each new connection, in place of
    /// the URL's. So a rotated password or a short-lived token works without a restart.
    ///
    /// It runs on the fleet's own threads, and its time counts towards the
    /// [timeout](Self::timeout). If it fails, the server counts as unavailable, and the error's text
    /// goes to [`Fleet::last_error`].
    ///
    /// ```no_run
    /// let fleet = herdless::remote::Fleet::builder()
    ///     .credentials(|| std::fs::read_to_string("token").map(|token| ("app".into(), token)))
    ///     .open("redis://127.0.0.1")?;
    /// # Ok::<(), herdless::remote::Error>(())
    /// ```
    pub fn credentials<E: fmt::Display>(
        mut self,
        supply: impl Fn() -> Result<(String, String), E> + Send + Sync + 'static,
    ) -> Self {
        self.credentials =
            Some(Credentials(Arc::new(move || supply().map_err(Error::unavailable))));
        self
    }

    /// How many threads talk to each server at once, each on its own connection: 1 to 1024. Two
    /// more are kept in reserve for renewing leases, storing values and invalidating.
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
    ///
    /// # Errors
    /// If the URL is not valid or needs a feature that is off, or a setting is out of range.
    pub fn open(mut self, url: &str) -> Result<Fleet, Error> {
        let store = stores::open(url, self.timeout, self.credentials.take())?;
        self.with_store(store)
    }

    /// Builds a fleet on a store of your own.
    ///
    /// # Errors
    /// If a setting is out of range, or [`credentials`](Self::credentials) is set.
    pub fn with_store(self, store: Arc<dyn Store>) -> Result<Fleet, Error> {
        if self.credentials.is_some() {
            return Err(Error::config("credentials are for a fleet that is opened by a Redis URL"));
        }
        check_range("timeout", self.timeout, TIMEOUT_RANGE)?;
        check_range("lease", self.lease, LEASE_RANGE)?;
        check_range("threads", self.threads.unwrap_or(1), 1..=1024)?;
        check_range("recheck_window", self.recheck_window, Duration::ZERO..=*LEASE_RANGE.end())?;
        Ok(Fleet {
            transport: Transport::new(store, self.timeout, self.threads),
            renewer: Renewer::new(self.lease, self.renewal_limit),
            types: Arc::default(),
            settings: self,
        })
    }
}
