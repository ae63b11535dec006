//! Faults that the cache once had, each in its smallest form.

use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::Poll;
use std::time::Duration;

use futures::FutureExt;
use herdless::{Cache, LoadError, LoadOptions, Loader, LoadingCache, MockClock};

const LEASE: Duration = Duration::from_secs(5);

fn ok<T>(value: T) -> Result<T, ()> {
    Ok(value)
}

/// A cache with room for one load and no queue.
fn narrow() -> (Cache<u32, u32>, MockClock) {
    let clock = MockClock::new();
    let builder = Cache::builder(10).lease(LEASE).max_concurrent_loads(1).max_queued_loads(0);
    (builder.clock(clock.clone()).build().unwrap(), clock)
}

/// Runs a load that outlasts one lease. Returns what a second caller gets at once as that ends.
fn slow_load(cache: &Cache<u32, u32>, clock: &MockClock) -> Option<Result<u32, LoadError<()>>> {
    let is_done = AtomicBool::new(false);
    let backend = poll_fn(|_| if is_done.load(Relaxed) { ok(1).into() } else { Poll::Pending });
    let mut leader = Box::pin(cache.get_or_load_async(&7, || backend));
    assert_eq!((&mut leader).now_or_never(), None);
    clock.advance(LEASE);
    let second = cache.get_or_load_async(&7, || async { ok(2) }).now_or_never();
    is_done.store(true, Relaxed);
    assert_eq!(leader.now_or_never(), Some(Ok(1)));
    second
}

#[test]
fn a_takeover_that_the_cap_turns_away_still_doubles_the_lease() {
    let (cache, clock) = narrow();
    assert_eq!(slow_load(&cache, &clock), Some(Err(LoadError::Overloaded)));
    cache.maintain();
    assert_eq!(slow_load(&cache, &clock), None, "the second caller waits");
    assert_eq!(cache.get(&7), Some(1));
}

#[test]
fn a_doubled_lease_that_nobody_uses_is_forgotten() {
    let (cache, clock) = narrow();
    slow_load(&cache, &clock);
    clock.advance(LEASE * 2);
    assert_eq!(slow_load(&cache, &clock), Some(Err(LoadError::Overloaded)));
}

#[test]
fn a_loader_that_reloads_its_own_key_is_recursive_and_not_fenced() {
    let cache = Cache::new(10);
    let outer = cache.get_or_load(&7, || {
        let inner = cache.get_or_load_with(&7, LoadOptions::new().reload(), |_| ok(2.into()));
        assert_eq!(inner, Err(LoadError::Recursive));
        ok(1)
    });
    assert_eq!((outer, cache.get(&7)), (Ok(1), Some(1)));
}

#[test]
fn an_owned_loader_that_reloads_its_own_key_is_recursive() {
    let handle = Arc::new(OnceLock::<LoadingCache<u32, bool, ()>>::new());
    let (own, has_asked) = (Arc::downgrade(&handle), AtomicBool::new(false));
    let loader = Loader::blocking(move |key, _| {
        // Asking every time would turn a failure of this test into a stack overflow.
        let inner = (!has_asked.swap(true, Relaxed)).then(|| {
            own.upgrade().unwrap().get().unwrap().get_with(key, LoadOptions::new().reload())
        });
        ok((inner == Some(Err(LoadError::Recursive))).into())
    });
    let cache = handle.get_or_init(|| Cache::builder(10).build_loading(loader).unwrap());
    assert_eq!(cache.get(&7), Ok(true));
}
