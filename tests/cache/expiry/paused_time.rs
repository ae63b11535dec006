//! Tests under `tokio::time::pause`, as a service would write them.

use std::future::pending;
use std::time::Duration;

use herdless::{Cache, Clock, Item, LoadError, LoadOptions, Loader, tokio_spawner};
use tokio::time::{Instant, advance, sleep};

use crate::support::*;

fn builder() -> Builder {
    Cache::builder(10).clock(Clock::tokio())
}

#[tokio::test(start_paused = true)]
async fn an_advance_expires_values_for_every_thread() {
    let cache = builder().ttl(TTL).build().unwrap();
    cache.insert(KEY, 1);
    advance(TTL - NANO).await;
    assert_eq!(cache.get(&KEY), Some(1));
    advance(NANO).await;
    std::thread::scope(|scope| drop(scope.spawn(|| cache.maintain())));
    assert!(cache.is_empty());
}

#[tokio::test]
async fn time_may_be_paused_after_the_cache_is_built() {
    let cache = builder().ttl(TTL).build().unwrap();
    cache.insert(KEY, 1);
    tokio::time::pause();
    advance(secs(3_600)).await;
    assert_eq!(cache.get(&KEY), None);
}

#[tokio::test(start_paused = true)]
async fn idle_time_skips_to_a_timeout_and_to_the_end_of_a_lease() {
    let cache = builder().lease(secs(3_600)).wait_timeout(Duration::MAX).build().unwrap();
    let (start, hung) = (Instant::now(), lease(&cache, KEY));
    let hurried = LoadOptions::new().timeout(secs(600));
    let result = cache.get_or_load_with_async(&KEY, hurried, |_| async { ok(1.into()) }).await;
    assert_eq!((result, start.elapsed()), (Err(LoadError::Timeout), secs(600)));

    let result = cache.get_or_load_async(&KEY, || async { ok(2) }).await;
    assert_eq!((result, start.elapsed()), (Ok(2), secs(3_600)));
    assert!(!hung.publish(3));
}

#[tokio::test(start_paused = true)]
async fn a_cache_owned_load_times_out() {
    let loader = Loader::spawned(tokio_spawner(), |_, _| pending::<Result<Item<u32>, ()>>());
    let cache = builder().build_loading(loader.timeout(secs(3))).unwrap();
    let start = Instant::now();
    assert_eq!((cache.get_async(&KEY).await, start.elapsed()), (Err(LoadError::Timeout), secs(3)));
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_has_ended_leaves_no_timer_to_skip_to() {
    let cache = builder().build().unwrap();
    let load = || async {
        sleep(secs(1)).await;
        ok(1)
    };
    let start = Instant::now();
    let both =
        tokio::join!(cache.get_or_load_async(&KEY, load), cache.get_or_load_async(&KEY, load));
    assert_eq!(both, (Ok(1), Ok(1)));
    // The runtime idles until the thread answers, and would skip to any timer meanwhile.
    let (sender, answer) = tokio::sync::oneshot::channel();
    std::thread::spawn(|| {
        std::thread::sleep(Duration::from_millis(20));
        sender.send(())
    });
    answer.await.unwrap();
    assert_eq!(start.elapsed(), secs(1));
}

#[test]
fn a_wait_ends_though_the_runtime_is_blocked_or_gone() {
    let times_out = |cache: &Numbers| {
        let _hung = lease(cache, KEY);
        let hurried = LoadOptions::new().timeout(Duration::from_millis(5));
        assert_eq!(
            cache.get_or_load_with(&KEY, hurried, |_| ok(1.into())),
            Err(LoadError::Timeout)
        );
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let cache = runtime.block_on(async { builder().lease(secs(3_600)).build().unwrap() });
    runtime.block_on(async { times_out(&cache) });
    drop(runtime);
    times_out(&cache);
}

#[test]
#[should_panic = "timers are disabled"]
fn a_runtime_without_a_timer_is_refused_at_once() {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(async { Clock::tokio() });
}
