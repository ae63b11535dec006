//! Faults that the cache once had, each in its smallest form.

use std::alloc::System;
use std::future::poll_fn;
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::Poll;
use std::thread;
use std::time::Duration;

use cap::Cap;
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
fn a_takeover_that_the_cap_turns_away_costs_the_slow_load_nothing() {
    let (cache, clock) = narrow();
    assert_eq!(slow_load(&cache, &clock), Some(Err(LoadError::Overloaded)));
    assert_eq!(cache.get(&7), Some(1));
}

#[test]
fn a_loader_that_reloads_its_own_key_is_recursive_and_not_superseded() {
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

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

/// The heap is the process's, so one test measures at a time.
fn measuring() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// `burst` must leave the cache empty. Eight bytes kept for each of its keys fail the test.
fn assert_memory_returns(burst: impl FnOnce(&Cache<u32, u32>, &MockClock, u32)) {
    const KEYS: u32 = 100_000;
    let (_turn, clock) = (measuring(), MockClock::new());
    let cache = Cache::builder(u64::MAX).clock(clock.clone()).build().unwrap();
    let before = HEAP.allocated();
    burst(&cache, &clock, KEYS);
    (0..4).for_each(|_| cache.maintain());
    let kept = HEAP.allocated().saturating_sub(before);
    assert!(kept < 6 * KEYS as usize, "{kept} bytes are still held");
}

#[test]
fn memory_returns_after_many_leases_are_dropped() {
    assert_memory_returns(|cache, _, keys| {
        let leases: Vec<_> = (0..keys).map(|key| cache.claim(&key)).collect();
        cache.maintain();
        drop(leases);
    });
}

#[test]
fn memory_returns_after_many_errors_expire() {
    assert_memory_returns(|cache, clock, keys| {
        (0..keys).for_each(|key| assert!(cache.get_or_load(&key, || Err(())).is_err()));
        clock.advance(Duration::from_secs(60));
    });
}

/// Makes every key take the first vacant slot of one run.
#[derive(Default)]
struct Constant;

impl Hasher for Constant {
    fn write(&mut self, _: &[u8]) {}

    fn finish(&self) -> u64 {
        0
    }
}

#[test]
fn a_key_that_leaves_and_returns_during_a_scan_is_listed_once() {
    const LAST: u32 = 100;
    let hasher = BuildHasherDefault::<Constant>::default();
    let cache = Cache::builder(1000).hasher(hasher).build().unwrap();
    (0..=LAST).for_each(|key| cache.insert(key, ()));
    thread::scope(|scope| {
        let swapper = scope.spawn(|| {
            for pair in [[LAST, 0], [0, LAST]].into_iter().cycle().take(5000) {
                pair.iter().for_each(|key| assert!(cache.invalidate(key)));
                pair.iter().for_each(|key| cache.insert(*key, ()));
            }
        });
        while !swapper.is_finished() {
            let movers: Vec<_> = cache.iter().filter(|(key, ())| key % LAST == 0).collect();
            assert!(movers.len() < 2 || movers[0] != movers[1], "{movers:?}");
        }
    });
}
