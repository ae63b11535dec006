//! The settings for running loads and waiting for them.

use std::time::Duration;

use super::Builder;
use crate::engine::Backoff;
use crate::runtime::time::nanos;

impl<K, V, S> Builder<K, V, S> {
    /// How long a load may run before one other caller may load the key in its place. That caller
    /// gets twice as long. Set it above your slowest good load. Default 5 s, and 1 ms at the least.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.plan.settings.lease = nanos(lease.max(Duration::from_millis(1)));
        self
    }

    /// How long a call waits for other callers' loads and for the load cap. Default 30 s.
    pub fn wait_timeout(mut self, timeout: Duration) -> Self {
        self.plan.settings.wait_timeout = nanos(timeout);
        self
    }

    /// How long a key waits before its next load, once two in a row have failed or been cancelled.
    /// The pause starts at `first` and doubles up to `longest`, less up to a quarter at random.
    ///
    /// Meanwhile callers get the stale value. With none, they get the last error, or wait if the
    /// loads were cancelled.
    ///
    /// A `first` of zero turns backoff off. Default 50 ms and 5 s.
    pub fn backoff(mut self, first: Duration, longest: Duration) -> Self {
        self.plan.settings.backoff = Backoff { first: nanos(first), longest: nanos(longest) };
        self
    }

    /// How many loaders may run at once, 1 at the least. Beyond that a caller
    /// takes the stale value, or queues in order. A load that a loader starts
    /// and waits for is not counted. This limit is called the *load cap*.
    ///
    /// Default: no cap, or 32 with a [blocking loader](crate::Loader::blocking).
    pub fn max_concurrent_loads(mut self, loads: usize) -> Self {
        self.plan.max_concurrent_loads = Some(loads);
        self
    }

    /// How many loads may queue behind the cap before callers get
    /// [`Overloaded`](crate::LoadError::Overloaded). Default 65,536.
    pub fn max_queued_loads(mut self, loads: usize) -> Self {
        self.plan.max_queued_loads = loads;
        self
    }
}
