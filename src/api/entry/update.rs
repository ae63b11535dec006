//! An update whose closure is async, and runs once.

use std::fmt;
use std::hash::BuildHasher;

use super::{CacheEntry, ToKey};
use crate::engine::{Update, UpdateClaim};
use crate::load::new_id;
use crate::runtime::park::Caller;

/// Why [`CacheEntry::update_async`] changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum UpdateError {
    /// The call timed out while it waited for the key's earlier updates or for its load. The
    /// closure did not run.
    Timeout,
    /// Another call changed the key while the closure ran, so the closure's answer was not applied.
    Superseded,
}

impl fmt::Display for UpdateError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Timeout => "timed out waiting to update a key",
            Self::Superseded => "the key was changed during its update",
        })
    }
}

impl std::error::Error for UpdateError {}

impl<Q: ToKey<K>, K: Eq, V: Clone, S: BuildHasher> CacheEntry<'_, Q, K, V, S> {
    /// As [`Cache::update`](crate::Cache::update), but `decide` is async and is called at most
    /// once, so it may have side effects. It gets a clone of the key's value, if that is fresh.
    ///
    /// The async updates of one key run one at a time, in the order in which they were first
    /// polled. An update also waits for a running load of the key, and a new load waits for the
    /// update. Reads go on getting the old value meanwhile. If the future is dropped or `decide`
    /// panics, the key does not change.
    ///
    /// ```
    /// # use herdless::{Cache, Update};
    /// # async fn write_to_disk(_: u32) {}
    /// # futures::executor::block_on(async {
    /// let counts = Cache::<String, u32>::new(10);
    /// let count = counts.entry("home").update_async(|count| async move {
    ///     let count = count.unwrap_or(0) + 1;
    ///     write_to_disk(count).await;
    ///     Update::Set(count)
    /// });
    /// assert_eq!(count.await, Ok(Some(1)));
    /// # });
    /// ```
    ///
    /// # Errors
    /// [`Timeout`](UpdateError::Timeout) if `decide` could not start within the entry's
    /// [timeout](crate::LoadOptions::timeout), or without one the cache's
    /// [`wait_timeout`](crate::Builder::wait_timeout). That is what happens if `decide` awaits
    /// another update of the same key. The timeout does not limit `decide` itself.
    ///
    /// [`Superseded`](UpdateError::Superseded) if the key changed while `decide` ran. Its side
    /// effects have then happened, but its answer is not applied. Only async updates and loads wait
    /// for `decide`, so these are the causes:
    ///
    /// - The key was written, invalidated, marked stale, reloaded by force or evicted.
    /// - [`retain`](crate::Cache::retain) was called, whichever keys it removed.
    /// - `decide` outlasted the cache's [`lease`](crate::Builder::lease), and a load took the key
    ///   over.
    ///
    /// [`Update::Keep`] has nothing to apply, so it never gives `Superseded`.
    pub async fn update_async<F: Future<Output = Update<V>>>(
        self,
        decide: impl FnOnce(Option<V>) -> F,
    ) -> Result<Option<V>, UpdateError> {
        // Boxed, so that the caller's future has no room to make for that of `decide`.
        Box::pin(self.update_in_turn(decide)).await
    }

    async fn update_in_turn<F: Future<Output = Update<V>>>(
        &self,
        decide: impl FnOnce(Option<V>) -> F,
    ) -> Result<Option<V>, UpdateError> {
        let Self { cache, key, options } = self;
        let (engine, hash) = (cache.engine(), cache.hash(key));
        let clock = &engine.clock;
        let deadline = clock.exact() + options.timeout.unwrap_or(engine.settings.wait_timeout);

        let queued = engine.update_queues.join(hash, key, key.0.make_owned_key());
        Caller::Task.wait(&queued.turn, clock, deadline).await.ok_or(UpdateError::Timeout)?;
        engine.wait_for_memory_async().await;
        let (lease, current) = loop {
            let load = match engine.claim_for_update(hash, key, new_id()) {
                UpdateClaim::Won(lease, current) => break (lease, current),
                UpdateClaim::Loading(load) => load,
            };
            if clock.exact() >= deadline {
                return Err(UpdateError::Timeout);
            }
            Caller::Task.wait(&load.outcome, clock, deadline.min(engine.next_look(&load))).await;
        };

        let update = decide(current.clone()).await;
        if matches!(update, Update::Keep) {
            return Ok(current);
        }
        cache.core().before_key_change(hash);
        lease.apply(key.0.make_owned_key(), update).map_err(|_| UpdateError::Superseded)
    }
}
