//! The settings for how long a value lasts.

use std::time::Duration;

use super::Builder;
use crate::runtime::time::nanos;

impl<K, V, S> Builder<K, V, S> {
    /// How long a value is fresh after it is stored. Default: for ever.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.plan.settings.expiry.ttl = nanos(ttl);
        self
    }

    /// Computes a value's TTL as it is stored. The result overrides [`ttl`](Self::ttl), even if it
    /// is longer, and `None` falls back on it. A TTL given with the value overrides both.
    /// Jitter never lengthens the result.
    pub fn ttl_from(
        mut self,
        ttl_of: impl Fn(&K, &V) -> Option<Duration> + Send + Sync + 'static,
    ) -> Self {
        self.plan.settings.ttl_of = Some(Box::new(move |key, value| ttl_of(key, value).map(nanos)));
        self
    }

    /// Removes a value, even within its stale windows, once nobody has used it for this long.
    ///
    /// A use is a call that returns the value or stores one. The cache's own refreshes are not
    /// uses, and nor are [`peek`](crate::Cache::peek), `contains_key` and iteration.
    ///
    /// With this setting hits are slower, and write to their entry once a clock tick.
    pub fn time_to_idle(mut self, idle: Duration) -> Self {
        self.plan.settings.expiry.idle = Some(nanos(idle));
        self
    }

    /// How long after its TTL a value is served while one caller reloads it. Default 0.
    pub fn stale_while_revalidate(mut self, window: Duration) -> Self {
        self.plan.settings.expiry.revalidate = nanos(window);
        self
    }

    /// How long after its TTL a value is served in place of an error. Default 0.
    pub fn stale_if_error(mut self, window: Duration) -> Self {
        self.plan.settings.expiry.if_error = nanos(window);
        self
    }

    /// Once this share of a value's TTL is left, the next loading call reloads it. The share is
    /// from 0 up to, but not including, 1. Default 0.
    pub fn refresh_ahead(mut self, share: f64) -> Self {
        self.plan.settings.expiry.refresh_ahead = share;
        self
    }

    /// Probabilistic early refresh (XFetch). A loading call reloads a fresh value with the chance
    /// `exp(-time left / (beta × its last load time))`, but never in the first half of its TTL.
    ///
    /// `beta` is finite and not negative; 1 is usual. Default 0, which is off.
    pub fn early_refresh(mut self, beta: f64) -> Self {
        self.plan.settings.expiry.early_refresh = beta;
        self
    }

    /// Varies each TTL uniformly by this share either way, so that values stored
    /// together do not expire together: from 0 up to, but not including, 1. Default 0.
    pub fn jitter(mut self, share: f64) -> Self {
        self.plan.settings.expiry.jitter = share;
        self
    }
}
