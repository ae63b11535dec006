//! The settings for who is told of removals.

use std::hash::{BuildHasher, Hash};

use super::Builder;
use crate::engine::RemovalCause;

impl<K, V, S> Builder<K, V, S>
where
    K: Hash + Eq + Send + Sync + 'static,
    V: Send + Sync + 'static,
    S: BuildHasher,
{
    /// Calls `listen` once for each value that leaves, except when the cache is dropped.
    ///
    /// It runs on the thread that removed the value, which for an expiry is the
    /// upkeep thread that all caches share, and as under a
    /// [pinned view](crate::Cache::pin), so keep it short. It holds no lock that a read or write
    /// needs, but [`maintain`](crate::Cache::maintain), the cache's drop and the waiters of the
    /// load that removed the value may wait for it. It may call the cache, and calls for
    /// one key may overlap. Its panic is caught.
    pub fn removal_listener(
        mut self,
        listen: impl Fn(&K, &V, RemovalCause) + Send + Sync + 'static,
    ) -> Self {
        self.plan.removals.listener = Some(Box::new(listen));
        self
    }
}
