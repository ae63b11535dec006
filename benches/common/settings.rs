//! The settings that docs/settings.md recommends for a service over a database.

use std::hash::Hash;
use std::time::Duration;

use herdless::{Builder, Cache};

pub fn recommended<K, V>(capacity: u64) -> Builder<K, V>
where
    K: Hash + Eq + Send + Sync + 'static,
    V: Send + Sync + 'static,
{
    Cache::builder(capacity)
        .ttl(Duration::from_secs(60))
        .jitter(0.1)
        .stale_while_revalidate(Duration::from_secs(10))
        .stale_if_error(Duration::from_secs(600))
        .max_concurrent_loads(32)
}
