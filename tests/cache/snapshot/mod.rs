//! Saving a cache and restoring it.

mod contents;
mod faults;
mod races;

use std::time::Duration;

use herdless::{Builder, LoadOptions, MockClock, Restore, Source};

type Cache = herdless::Cache<u32, String>;

const SECOND: Duration = Duration::from_secs(1);
const TTL: Duration = Duration::from_secs(60);

fn builder(clock: &MockClock) -> Builder<u32, String> {
    Cache::builder(100_000).ttl(TTL).clock(clock.clone())
}

fn filled(builder: Builder<u32, String>, keys: u32) -> Cache {
    let cache = builder.build().unwrap();
    (0..keys).for_each(|key| cache.insert(key, key.to_string()));
    cache
}

fn saved(cache: &Cache) -> Vec<u8> {
    let mut snapshot = Vec::new();
    cache.save(&mut snapshot).unwrap();
    snapshot
}

fn restored(builder: Builder<u32, String>, snapshot: &[u8], how: Restore) -> Cache {
    let cache = builder.build().unwrap();
    assert_eq!(cache.restore(snapshot, how).unwrap(), cache.len());
    cache
}

/// What a loading call gets while the backend is down.
fn served(cache: &Cache, key: u32) -> Option<(Source, Duration)> {
    let served = cache.get_or_load_with(&key, LoadOptions::new(), |_| Err(())).ok()?;
    Some((served.source, served.age))
}
