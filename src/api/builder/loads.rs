//! The settings for running loads and waiting for them.

use std::time::Duration;

use super::Builder;
use crate::engine::Backoff;
use crate::runtime::time::nanos;
use crate::value::backend::ErrorMeaning;

impl<K, V, S> Builder<K, V, S> {
    /// How long a load may run before it is presumed to hang. Set it above your slowest good load.
    /// Less than 1 ms counts as 1 ms. The default is 5 s, but is cut short while callers are giving
    /// up on loads that take many times as long as the others. A lease that you set never is.
    ///
    /// After this time one other caller may *take over*: it runs its own loader, with twice the
    /// time. That does not cancel the first load, whose result is stored unless the second's is.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.plan.settings.lease = nanos(lease.max(Duration::from_millis(1)));
        self.plan.settings.is_lease_fixed = true;
        self
    }

    /// How long a loading call waits before it gives up with
    /// [`Timeout`](crate::LoadError::Timeout). Default 30 s.
    ///
    /// This covers waiting for another caller's load, for a background load, and for the [load
    /// cap](Self::max_concurrent_loads). It does not limit a loader that the call runs itself.
    pub fn wait_timeout(mut self, timeout: Duration) -> Self {
        self.plan.settings.wait_timeout = nanos(timeout);
        self
    }

    /// The pause between the loads of a key that keeps failing. Default 50 ms for `first`, and 5 s
    /// for `longest`.
    ///
    /// After one failure a key may be loaded again at once. After the second in a row it pauses for
    /// `first`, and each further failure doubles the pause, up to `longest`. Each pause is
    /// shortened at random by up to a quarter. During it, callers get a stale value if they may,
    /// and otherwise the last error.
    ///
    /// A key whose loads are cancelled twice in a row pauses in the same way. There is no error
    /// then, so callers that have no stale value to take wait.
    ///
    /// A `first` of zero turns backoff off. It must not be longer than `longest`.
    pub fn backoff(mut self, first: Duration, longest: Duration) -> Self {
        self.plan.settings.backoff = Backoff { first: nanos(first), longest: nanos(longest) };
        self
    }

    /// Says what the errors of type `E` mean. Without it, each is an [`ErrorMeaning::Failure`].
    ///
    /// `E` must be exactly the loader's error type. If the cache's loaders have several, call this
    /// once for each. `classify` should be quick, and may be called more than once for one error.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use herdless::{Cache, ErrorMeaning};
    /// #[derive(Debug, PartialEq)]
    /// struct Status(u16);
    ///
    /// let tokens = Cache::builder(100)
    ///     .ttl(Duration::ZERO)
    ///     .stale_if_error(Duration::from_secs(600))
    ///     .classify_errors(|error: &Status| match error.0 {
    ///         403 => ErrorMeaning::Final,
    ///         404 => ErrorMeaning::Ordinary,
    ///         429 => ErrorMeaning::RetryAfter(Duration::from_secs(30)),
    ///         _ => ErrorMeaning::Failure,
    ///     })
    ///     .build()?;
    /// tokens.insert("ann", "old");
    /// assert_eq!(tokens.get_or_load(&"ann", || Err(Status(503))), Ok("old"));
    /// assert!(tokens.get_or_load(&"ann", || Err(Status(403))).is_err());
    /// # Ok::<(), herdless::BuildError>(())
    /// ```
    pub fn classify_errors<E: 'static>(
        mut self,
        classify: impl Fn(&E) -> ErrorMeaning + Send + Sync + 'static,
    ) -> Self {
        self.plan
            .loads
            .classifiers
            .push(Box::new(move |error| error.downcast_ref().map(&classify)));
        self
    }

    /// The *load cap*: how many loaders may run at once. It must be at least 1. Default: no cap, or
    /// 32 with a [blocking loader](crate::Loader::blocking).
    ///
    /// While the cap is reached, a caller that may take the key's old value does so, and any other
    /// caller's load waits in a queue. A loader that is past its [lease](Self::lease) may lose its
    /// place to one of those. With or without a cap, the cache runs fewer loads while the backend
    /// is [congested](crate::BackendState::Congested).
    /// [`Cache::set_max_concurrent_loads`](crate::Cache::set_max_concurrent_loads) changes the cap.
    ///
    /// If a loader asks this cache for another key and waits for
    /// it, that load does not count towards the cap.
    pub fn max_concurrent_loads(mut self, loads: usize) -> Self {
        self.plan.loads.cap = Some(loads);
        self
    }

    /// Whether the cache runs fewer loads than the [load cap](Self::max_concurrent_loads) while the
    /// backend is [congested](crate::BackendState::Congested) or its loads hang. Default true.
    ///
    /// Turn it off if the keys come from unrelated backends, as the URLs of a proxy may. While only
    /// one of those is asked, its trouble looks like that of all.
    pub fn congestion_control(mut self, is_on: bool) -> Self {
        self.plan.loads.controls_congestion = is_on;
        self
    }

    /// Leaves only the rules for single keys, for this project's fuzzer. No part of the API.
    #[cfg(feature = "internals")]
    #[doc(hidden)]
    pub fn without_backend_model(mut self) -> Self {
        self.plan.loads.judges_backend = false;
        self
    }

    /// How many loads may wait for the [load cap](Self::max_concurrent_loads). Calls that would add
    /// another get [`Overloaded`](crate::LoadError::Overloaded). Default 65,536.
    pub fn max_queued_loads(mut self, loads: usize) -> Self {
        self.plan.loads.longest_queue = loads;
        self
    }
}
