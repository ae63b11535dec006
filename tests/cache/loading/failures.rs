//! Loaders that fail or panic.

use std::panic::catch_unwind;
use std::sync::Arc;
use std::time::Duration;

use herdless::{Cache, LoadError, MockClock};

use crate::support::*;

with_every_call! {
    fn a_window_that_ends_during_a_load_hides_no_error(mode) {
        let rig = mode.rig(|cache| cache.ttl(TTL).stale_if_error(secs(1)));
        rig.expire_a_value();
        let (leader, query) = rig.lead(KEY);
        let waiters = rig.follow(KEY, 4);
        rig.clock.advance(secs(1));
        query.fail();
        Rig::expect(waiters.into_iter().chain([leader]), failed());
    }
}

with_every_loader! {
    fn an_outage_of_a_second_causes_few_loads(mode) {
        let rig = mode.rig(|cache| cache);
        rig.always(Reply::Fail);
        for _ in 0..100 {
            rig.expect_all(KEY, 3, failed());
            rig.clock.advance(millis(10));
        }
        // Two at once, then after pauses of 50, 100, 200 and 400 ms, less their jitter.
        assert_eq!(rig.queries(), 6);
        rig.always(Reply::Value(1));
        rig.clock.advance(millis(800));
        assert_eq!(rig.call(KEY).join(), Ok(1));
    }

    fn a_failing_refresh_serves_the_old_value_with_backoff_until_its_window_ends(mode) {
        let rig = mode.rig(serving_stale);
        rig.expire_a_value();
        for _ in 0..2 {
            let (leader, query) = rig.lead(KEY);
            query.fail();
            assert_eq!(leader.join(), Ok(1));
            rig.settle();
        }
        rig.expect_all(KEY, 100, Ok(1));
        assert_eq!((rig.queries(), rig.cache.stats().refresh_failures), (2, 2));

        rig.clock.advance(WINDOW - NANO);
        let (leader, query) = rig.lead(KEY);
        query.fail();
        assert_eq!(leader.join(), Ok(1));
        rig.settle();
        rig.clock.advance(NANO);
        rig.expect_all(KEY, 8, failed());
        assert_eq!(rig.queries(), 3);
    }

    fn stale_if_error_waits_for_the_load_and_then_hides_its_error(mode) {
        let rig = mode.rig(|cache| cache.ttl(TTL).stale_if_error(WINDOW));
        rig.expire_a_value();
        for _ in 0..2 {
            let (leader, query) = rig.lead(KEY);
            let waiters = rig.follow(KEY, 8);
            query.fail();
            Rig::expect(waiters.into_iter().chain([leader]), Ok(1));
        }

        // In an outage, only the caller that retries waits.
        rig.clock.advance(secs(1));
        let (leader, query) = rig.lead(KEY);
        rig.expect_all(KEY, 8, Ok(1));
        query.answer(2);
        assert_eq!(leader.join(), Ok(2));
    }

    fn stale_if_error_hides_a_timeout_and_a_panic(mode) {
        let rig = mode.rig(|cache| cache.ttl(TTL).stale_if_error(WINDOW).wait_timeout(secs(1)));
        rig.expire_a_value();
        let (_leader, query) = rig.lead(KEY);
        let waiters = rig.follow(KEY, 4);
        rig.clock.advance(secs(1));
        Rig::expect(waiters, Ok(1));
        let waiters = rig.follow(KEY, 4);
        query.reply(Reply::Panic);
        Rig::expect(waiters, Ok(1));
    }

    fn waiters_are_told_of_a_panic_and_the_next_load_works(mode) {
        let rig = mode.rig(|cache| cache.max_concurrent_loads(1));
        let (leader, query) = rig.lead(KEY);
        let waiters = rig.follow(KEY, 20);
        query.reply(Reply::Panic);
        Rig::expect(waiters, Err(LoadError::Panicked));
        if mode.owns_loader {
            assert_eq!(leader.join(), Err(LoadError::Panicked));
        } else {
            assert!(leader.panics());
        }
        rig.always(Reply::Value(1));
        assert_eq!(rig.call(KEY).join(), Ok(1));
    }
}

with_either_loader! {
    fn five_hundred_waiters_share_one_error(mode) {
        let rig = mode.rig(|cache| cache);
        let (leader, query) = rig.lead(KEY);
        let waiters = rig.follow(KEY, 499);
        query.fail();
        let Err(LoadError::Failed(error)) = leader.join() else { panic!() };
        for waiter in waiters {
            assert!(matches!(waiter.join(), Err(LoadError::Failed(e)) if Arc::ptr_eq(&e, &error)));
        }
        assert_eq!((rig.queries(), rig.cache.len()), (1, 0));

        rig.always(Reply::Value(1));
        assert_eq!(rig.call(KEY).join(), Ok(1));
    }

    fn a_weigher_that_panics_on_a_loaded_value_counts_as_the_loads_panic(mode) {
        let rig = mode.rig(|cache| cache.weigher(|_, v| if *v == 13 { panic_quietly() } else { 1 }));
        let (leader, query) = rig.lead(KEY);
        let waiters = rig.follow(KEY, 4);
        rig.always(Reply::Value(13));
        query.answer(13);
        if mode.owns_loader {
            assert_eq!(leader.join(), Err(LoadError::Panicked));
        } else {
            assert!(leader.panics());
        }
        Rig::expect(waiters, Err(LoadError::Panicked));
        assert_eq!((rig.queries(), rig.cache.stats().load_failures), (1, 1));
        rig.always(Reply::Value(1));
        assert_eq!(rig.call(KEY).join(), Ok(1));
    }
}

#[test]
fn a_panic_while_the_loaders_future_is_built_is_a_loaders_panic() {
    for executor in [Executor::Tokio, Executor::Futures] {
        let cache = Cache::new(10);
        let (joined, waiters) = std::sync::mpsc::channel();
        let twin = cache.clone();
        let leader = executor.start(|| unreachable!(), async move {
            let build = || -> std::future::Ready<Result<u32, Down>> {
                let other = twin.clone();
                let wait = move || other.get_or_load(&KEY, no_load);
                joined.send(Executor::Threads.start(wait, std::future::pending())).unwrap();
                until("a waiter", || twin.stats().coalesced == 1);
                panic_quietly()
            };
            twin.get_or_load_async(&KEY, build).await
        });
        assert!(leader.panics());
        Rig::expect(waiters.recv(), Err(LoadError::Panicked));
        assert_eq!(cache.get_or_load(&KEY, || ok(1)), Ok(1));
    }
}

#[test]
fn a_panic_reaches_its_caller_with_its_payload() {
    let cache = Cache::<u32, u32>::new(10);
    let load = || -> Result<u32, Down> { std::panic::resume_unwind(Box::new(42u8)) };
    let payload = catch_unwind(|| cache.get_or_load(&KEY, load)).unwrap_err();
    assert_eq!(payload.downcast_ref(), Some(&42u8));
}

/// Fails `KEY` once more, and returns how long that had to wait, to the millisecond above.
fn pause_before_next_failure(cache: &Numbers, clock: &MockClock) -> Duration {
    let (loads, mut pause) = (cache.stats().loads, Duration::ZERO);
    loop {
        assert_eq!(cache.get_or_load(&KEY, || Err(Down)), failed());
        if cache.stats().loads > loads {
            return pause;
        }
        clock.advance(millis(1));
        pause += millis(1);
    }
}

#[test]
fn the_pause_doubles_from_50_ms_to_5_s_with_jitter() {
    fastrand::seed(1);
    let (cache, clock) = mocked(|cache| cache);
    let mut pauses = Vec::new();
    for most in [0, 0, 50, 100, 200, 400, 800, 1600, 3200, 5000, 5000].map(millis) {
        let pause = pause_before_next_failure(&cache, &clock);
        assert!((most * 3 / 4..=most).contains(&pause), "{pause:?} of {most:?}");
        pauses.push(pause);
        cache.maintain();
    }
    assert_ne!(pauses[9], pauses[10]);
}

#[test]
fn backoff_can_be_set_or_turned_off() {
    for (first, limits) in [(400, [0, 0, 400, 600, 600]), (0, [0; 5])] {
        let (cache, clock) = mocked(|cache| cache.backoff(millis(first), millis(600)));
        for most in limits.map(millis) {
            assert!((most * 3 / 4..=most).contains(&pause_before_next_failure(&cache, &clock)));
        }
    }
}

#[test]
fn a_success_a_write_or_an_invalidation_ends_a_run_of_failures() {
    let endings: [fn(&Numbers, &MockClock); 4] = [
        |cache, clock| {
            clock.advance(secs(1));
            cache.get_or_load(&KEY, || ok(1)).unwrap();
        },
        |cache, _| cache.insert(KEY, 1),
        |cache, _| assert!(!cache.invalidate(&KEY)),
        |cache, _| cache.invalidate_all(),
    ];
    for end in endings {
        let (cache, clock) = mocked(|cache| cache.ttl(Duration::ZERO));
        let pauses = || [(); 3].map(|()| pause_before_next_failure(&cache, &clock).is_zero());
        assert_eq!(pauses(), [true, true, false]);
        end(&cache, &clock);
        assert_eq!(pauses(), [true, true, false]);
    }
}

#[test]
fn one_keys_backoff_leaves_other_keys_alone() {
    let (cache, _) = mocked(|cache| cache);
    (0..2).for_each(|_| lease(&cache, KEY).fail(Down));
    assert_eq!(cache.get_or_load(&KEY, no_load), failed());
    assert_eq!(cache.get_or_load(&0, || ok(1)), Ok(1));
}

#[test]
fn an_outage_across_all_of_a_caches_keys_backs_off_too() {
    for capacity in [1_000, 50_000] {
        let cache = Cache::<u32, u32>::builder(capacity).clock(MockClock::new()).build().unwrap();
        for _round in 0..3 {
            for key in 0..capacity as u32 {
                assert_eq!(cache.get_or_load(&key, || Err(Down)), failed());
            }
        }
        assert_eq!(cache.stats().loads, 2 * capacity);
    }
}

with_callers_loader! {
    fn a_caller_with_another_error_type_loads_for_itself(mode) {
        let rig = mode.rig(|cache| cache);
        let held = lease(&rig.cache, KEY);
        let waiters = rig.follow(KEY, 4);
        held.fail("not a Down");
        rig.query().answer(1);
        Rig::expect(waiters, Ok(1));
    }
}
