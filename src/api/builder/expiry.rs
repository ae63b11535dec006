//! The settings for how long a value lasts.

use std::time::Duration;

use super::Builder;
use crate::runtime::time::nanos;

impl<K, V, S> Builder<K, V, S> {
    /// The time to live (TTL): how long a value is fresh after it is stored. Default: for ever.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.plan.settings.expiry.ttl = nanos(ttl);
        self
    }

    /// Computes each value's TTL when it is stored.
    ///
    /// The result is used in place of [`ttl`](Self::ttl), even if it is longer. If it is `None`,
    /// `ttl` applies. A TTL that is [given with the value](crate::Item::ttl) overrides both.
    /// [Jitter](Self::jitter) may shorten the result, but never lengthens it.
    pub fn ttl_from(
        mut self,
        ttl_of: impl Fn(&K, &V) -> Option<Duration> + Send + Sync + 'static,
    ) -> Self {
        self.plan.settings.ttl_of = Some(Box::new(move |key, value| ttl_of(key, value).map(nanos)));
        self
    }

    /// Removes a value once nobody has used it for this long, even if it is fresh or within a stale
    /// window. Default: never.
    ///
    /// A use is a call that returns the value or stores one. Warm-ups and background refreshes that
    /// nobody waits for are not uses, and nor are [`peek`](crate::Cache::peek),
    /// [`contains_key`](crate::Cache::contains_key) and iteration.
    ///
    /// This setting makes hits slower, because they record their time in the entry.
    pub fn time_to_idle(mut self, idle: Duration) -> Self {
        self.plan.settings.expiry.idle = Some(nanos(idle));
        self
    }

    /// For how long after its TTL a value is still served while it is being reloaded. Default 0.
    ///
    /// In this window one loading call reloads the value, and the others get the old one at once
    /// instead of waiting. [`Cache::get`](crate::Cache::get) never returns such a stale value.
    pub fn stale_while_revalidate(mut self, window: Duration) -> Self {
        self.plan.settings.expiry.revalidate = nanos(window);
        self
    }

    /// For how long after its TTL a value is still served if it cannot be reloaded. Default 0.
    ///
    /// In this window a loading call returns the old value instead of an error or a timeout. Like
    /// [`stale_while_revalidate`](Self::stale_while_revalidate), it counts from the end of the TTL,
    /// so the two windows overlap.
    pub fn stale_if_error(mut self, window: Duration) -> Self {
        self.plan.settings.expiry.if_error = nanos(window);
        self
    }

    /// For how long a value stays once its TTL and stale windows have ended. Default 0.
    ///
    /// No call returns it then. It is only shown to the key's next loader as its
    /// [`Previous`](crate::Previous), so that an ETag or a version can outlive the TTL. It still
    /// takes room, and may be evicted.
    pub fn keep_as_previous(mut self, span: Duration) -> Self {
        self.plan.settings.expiry.kept = nanos(span);
        self
    }

    /// Reloads values before they expire. Once only this share of a value's TTL is left, the next
    /// loading call reloads it, and the others go on getting it. With 0.2 and a TTL of 60 s, that
    /// is after 48 s.
    ///
    /// `share` must be at least 0 and less than 1. Default 0, which is off.
    pub fn refresh_ahead(mut self, share: f64) -> Self {
        self.plan.settings.expiry.refresh_ahead = share;
        self
    }

    /// Reloads values at a random time shortly before they expire, and slow ones earlier. This
    /// method is known as XFetch.
    ///
    /// Each loading call reloads a fresh value with the probability
    /// `exp(-time left / (beta × the time that its last load took))`, but never in the first half
    /// of its TTL. So a larger `beta` reloads earlier, and 1 is usual.
    ///
    /// `beta` must be finite and not negative. Default 0, which is off.
    pub fn early_refresh(mut self, beta: f64) -> Self {
        self.plan.settings.expiry.early_refresh = beta;
        self
    }

    /// Varies each TTL at random by up to this share either way, so that values which were stored
    /// together do not expire together. With 0.1, a TTL of 60 s becomes 54 to 66 s. A TTL that is
    /// given for one value is only ever shortened.
    ///
    /// `share` must be at least 0 and less than 1. Default 0.
    pub fn jitter(mut self, share: f64) -> Self {
        self.plan.settings.expiry.jitter = share;
        self
    }
}
