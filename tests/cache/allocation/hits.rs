//! What is asked of the allocator.

use allocation_counter::measure;
use futures::FutureExt;
use herdless::{Cache, Clock, Item, LoadOptions, Loader, MockClock};

use crate::support::*;

/// Looks for one clean run: a thread's first read registers it with the epoch collector,
/// which also takes a block now and then while other tests' threads retire entries.
#[track_caller]
fn allocates_nothing(hit: impl Fn()) {
    assert!((0..20).any(|_| measure(|| (0..300).for_each(|_| hit())).bytes_total == 0));
}

type Named = herdless::Builder<String, u32>;

#[test]
fn a_hit_allocates_nothing() {
    let settings: [fn(Named) -> Named; 5] = [
        |cache| cache,
        |cache| cache.ttl(secs(3600)).jitter(0.1).refresh_ahead(0.2).early_refresh(1.0),
        |cache| cache.time_to_idle(secs(3600)).clock(Clock::precise()),
        |cache| cache.count_hits(true).weigher(|_, _| 2),
        |cache| cache.max_concurrent_loads(1),
    ];
    for settings in settings {
        let loader = Loader::blocking(|_, _| ok(Item::new(1)));
        let loading = settings(Cache::builder(10)).build_loading(loader).unwrap();
        let (cache, options) = (loading.cache(), LoadOptions::new().timeout(secs(1)));
        let hit = || {
            let values = [
                cache.get("key"),
                cache.peek("key"),
                cache.pin().get_many(["key"]).next().flatten().copied(),
                cache.get_or_load("key", no_load).ok(),
                cache.get_or_load_async("key", || async { no_load() }).now_or_never().unwrap().ok(),
                cache.get_or_load_with("key", options, |_| ok(0.into())).ok().map(|s| s.value),
                loading.get("key").ok(),
                loading.get_async("key").now_or_never().unwrap().ok(),
                loading
                    .get_with_async("key", options)
                    .now_or_never()
                    .unwrap()
                    .ok()
                    .map(|s| s.value),
            ];
            assert_eq!(values, [Some(1); 9]);
        };
        loading.get("key").unwrap();
        allocates_nothing(hit);
    }
}

#[test]
fn a_stale_hit_allocates_nothing() {
    let cache = Cache::<String, u32>::builder(10).clock(MockClock::new()).build().unwrap();
    cache.insert("key".into(), 1);
    cache.mark_stale("key");
    let _refresh = cache.claim("key");
    allocates_nothing(|| assert_eq!(cache.get_or_load("key", no_load), Ok(1)));
}

#[test]
fn memory_follows_use_and_not_the_capacity() {
    for capacity in [1_000_000, u64::MAX] {
        let bytes = measure(|| {
            let cache = Cache::new(capacity);
            (0..100u64).for_each(|key| cache.insert(key, key));
        })
        .bytes_total;
        assert!((1_600..1_000_000).contains(&bytes), "{bytes} bytes for {capacity}");
    }
}
