//! The cap on running loads, and the queue behind it.

use std::collections::VecDeque;
use std::future::{pending, poll_fn};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::task::{Context, Poll, Wake};
use std::time::Duration;

use futures::FutureExt;
use herdless::{Cache, Item, LoadError, LoadOptions, MockClock, Source};

use crate::support::*;

fn one_at_a_time(builder: Builder) -> Builder {
    builder.max_concurrent_loads(1)
}

with_every_loader! {
    fn loads_start_in_the_order_that_they_queued(mode) {
        let rig = mode.rig(one_at_a_time);
        let (_first, mut query) = rig.lead(0);
        let _calls: Vec<_> = (1..10).map(|key| rig.queueing(|| rig.call(key))).collect();
        for key in 1..10 {
            query.answer(0);
            query = rig.query();
            assert_eq!(query.key, key);
        }
    }

    fn a_full_queue_turns_new_loads_away_but_not_their_followers(mode) {
        let rig = mode.rig(|cache| one_at_a_time(cache).max_queued_loads(1));
        let (first, query) = rig.lead(0);
        let queued = rig.queueing(|| rig.call(1));
        let followers = rig.follow(1, 8);
        rig.expect_all(2, 4, Err(LoadError::Overloaded));
        assert_eq!(rig.cache.stats().overloads, 4);

        rig.always(Reply::Value(1));
        query.answer(1);
        Rig::expect(followers.into_iter().chain([first, queued]), Ok(1));
        assert_eq!((rig.call(2).join(), rig.queries()), (Ok(1), 3));
    }

    fn stale_if_error_hides_an_overload(mode) {
        let rig = mode.rig(|c| one_at_a_time(c).max_queued_loads(0).ttl(TTL).stale_if_error(WINDOW));
        rig.expire_a_value();
        let _running = rig.lead(0);
        assert_eq!(rig.call(KEY).join(), Ok(1));
        assert_eq!(rig.call_with(KEY, LoadOptions::new().fresh_only()).join(), Err(LoadError::Overloaded));
    }

    fn a_soft_timeout_runs_while_its_load_queues(mode) {
        let rig = mode.rig(|cache| one_at_a_time(serving_stale(cache)));
        rig.expire_a_value();
        let _running = rig.lead(0);
        let call = rig.queueing(|| rig.call_with(KEY, LoadOptions::new().soft_timeout(secs(1))));
        rig.clock.advance(secs(1));
        assert_eq!(call.join().unwrap().source, Source::Stale);
    }

    fn a_load_written_over_while_it_queued_never_runs(mode) {
        let rig = mode.rig(one_at_a_time);
        let (_first, query) = rig.lead(0);
        let (overtaken, next) = (rig.queueing(|| rig.call(1)), rig.queueing(|| rig.call(2)));
        rig.cache.insert(1, 5);
        query.answer(0);
        rig.query().answer(2);
        assert_eq!((overtaken.join(), next.join(), rig.queries()), (Ok(5), Ok(2), 2));
    }
}

with_either_loader! {
    fn a_cold_start_on_ten_thousand_keys_stays_under_the_cap(mode) {
        const CALLERS: u32 = 100;
        // A thread for each call is the slow part, and proves no more after the first thousand.
        let keys = if mode.has_threads() { 1_000 } else { 10_000 };
        let rig = mode.rig(|cache| cache.max_concurrent_loads(32));
        let mut calls: Vec<_> = (0..CALLERS).map(|key| rig.call(key)).collect();
        let mut running: VecDeque<_> = (0..32).map(|_| rig.query()).collect();
        until("the rest to queue", || rig.cache.stats().loads_queued == 68);
        for next in CALLERS..keys + CALLERS {
            let query = running.pop_front().unwrap_or_else(|| rig.query());
            let key = query.key;
            query.answer(key);
            calls.extend((next < keys).then(|| rig.call(next)));
        }
        assert!(calls.into_iter().map(Call::join).eq((0..keys).map(Ok)));
        assert_eq!((rig.most_at_once(), rig.queries()), (32, keys as usize));
    }

    fn a_caller_times_out_in_the_queue_and_leaves_it(mode) {
        let rig = mode.rig(|cache| one_at_a_time(cache).wait_timeout(secs(2)));
        let (_first, query) = rig.lead(0);
        let queued = rig.queueing(|| rig.call(1));
        rig.clock.advance(secs(2));
        assert_eq!(queued.join(), Err(LoadError::Timeout));
        until("the queue to empty", || rig.cache.stats().loads_queued == 0);
        let next = rig.queueing(|| rig.call(2));
        query.answer(0);
        rig.query().answer(2);
        assert_eq!((next.join(), rig.queries()), (Ok(2), 2));
    }
}

with_either_loader! {
    + [, batch_threads: Threads Batch, batch_tokio: Tokio Batch]

    fn at_the_cap_a_refresh_yields_to_callers_with_nothing_to_serve(mode) {
        let rig = mode.rig(|cache| one_at_a_time(serving_stale(cache)));
        rig.expire_a_value();
        let (_first, query) = rig.lead(0);
        rig.expect_all(KEY, 8, Ok(1));
        let needy = rig.queueing(|| rig.call(1));
        query.answer(0);
        let query = rig.query();
        assert_eq!(query.key, 1);
        query.answer(0);
        assert_eq!(needy.join(), Ok(0));
        rig.lead(KEY).1.answer(2);
    }
}

with_callers_loader! {
    fn a_hung_loader_keeps_its_permit_after_it_is_taken_over(mode) {
        let rig = mode.rig(one_at_a_time);
        let (_leader, hung) = rig.lead(KEY);
        rig.clock.advance(DEFAULT_LEASE);
        let successor = rig.queueing(|| rig.call(KEY));
        hung.fail();
        rig.query().answer(2);
        assert_eq!((successor.join(), rig.most_at_once()), (Ok(2), 1));
    }

    fn a_loaders_own_loads_use_its_permit_even_for_a_key_that_is_queued(mode) {
        let rig = mode.rig(one_at_a_time);
        let mut queued = None;
        let sum = rig.cache.get_or_load(&0, || {
            queued = Some(rig.queueing(|| rig.call(1)));
            ok([1, 2].map(|key| rig.cache.get_or_load(&key, || ok(key)).unwrap()).iter().sum())
        });
        assert_eq!((sum, queued.unwrap().join(), rig.queries()), (Ok(3), Ok(1), 0));
    }
}

in_modes! {
    [tokio: Tokio Own, futures: Futures Own];

    fn cancelled_calls_give_up_their_places(mode) {
        let rig = mode.rig(one_at_a_time);
        let (running, _query) = rig.lead(0);
        let (cancelled, kept) = (rig.queueing(|| rig.call(1)), rig.queueing(|| rig.call(2)));
        cancelled.cancel();
        running.cancel();
        rig.query().answer(2);
        assert_eq!((kept.join(), rig.queries()), (Ok(2), 2));
    }
}

#[test]
fn threads_that_start_cold_on_ten_thousand_keys_stay_under_the_cap() {
    let (cache, _) = mocked(|cache| cache.max_concurrent_loads(4));
    let running = AtomicU32::new(0);
    race(20, |me| {
        for key in me * 500..(me + 1) * 500 {
            let load = || {
                let at_once = running.fetch_add(1, SeqCst) + 1;
                std::thread::yield_now();
                running.fetch_sub(1, SeqCst);
                ok(at_once)
            };
            assert!(cache.get_or_load(&key, load).unwrap() <= 4);
        }
    });
    assert_eq!(cache.stats().loads, 10_000);
}

#[test]
fn a_lease_starts_when_its_load_leaves_the_queue() {
    let (cache, clock) = mocked(one_at_a_time);
    let hang = |key| Box::pin(cache.get_or_load_async(key, pending::<Result<u32, Down>>));
    let (mut running, mut queued) = (hang(&0), hang(&1));
    assert!((&mut running).now_or_never().is_none() && (&mut queued).now_or_never().is_none());
    clock.advance(DEFAULT_LEASE * 4);
    waiter(&cache, 1);

    drop(running);
    assert!((&mut queued).now_or_never().is_none());
    clock.advance(DEFAULT_LEASE - NANO);
    waiter(&cache, 1);
    clock.advance(NANO);
    drop(lease(&cache, 1));
}

/// A cache with room for one load and no queue.
fn narrow() -> (Cache<u32, u32>, MockClock) {
    let clock = MockClock::new();
    let builder =
        Cache::builder(10).lease(DEFAULT_LEASE).max_concurrent_loads(1).max_queued_loads(0);
    (builder.clock(clock.clone()).build().unwrap(), clock)
}

/// Runs a load that outlasts one lease. Returns what a second caller gets at once as that ends.
fn slow_load(cache: &Cache<u32, u32>, clock: &MockClock) -> Option<Result<u32, LoadError<Down>>> {
    let is_done = AtomicBool::new(false);
    let backend = poll_fn(|_| if is_done.load(SeqCst) { ok(1).into() } else { Poll::Pending });
    let mut leader = Box::pin(cache.get_or_load_async(&7, || backend));
    assert_eq!((&mut leader).now_or_never(), None);
    clock.advance(DEFAULT_LEASE);
    let second = cache.get_or_load_async(&7, || async { ok(2) }).now_or_never();
    is_done.store(true, SeqCst);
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
fn a_bulk_call_that_names_a_key_again_does_not_hand_it_over_for_ever() {
    #[derive(Default)]
    struct Woken(AtomicBool);
    impl Wake for Woken {
        fn wake(self: Arc<Self>) {
            self.0.store(true, SeqCst);
        }
    }
    let clock = MockClock::new();
    let builder = Cache::<u32, u32>::builder(10).clock(clock.clone());
    let cache = builder.max_concurrent_loads(1).build().unwrap();
    let call = |key| cache.get_or_load_async(key, pending::<Result<u32, ()>>).map(drop).boxed();
    let rows = |_| pending::<Result<Vec<(u32, Item<u32>)>, ()>>();
    let hurried = LoadOptions::new().timeout(Duration::from_secs(1));
    let mut bulk = cache.get_or_load_many_with_async(&[1, 1, 1], hurried, rows).map(drop).boxed();
    let [mut running, mut dropped, mut patient] = [&0, &1, &1].map(call);
    for call in [&mut running, &mut dropped, &mut bulk] {
        assert_eq!(call.now_or_never(), None);
    }
    drop(dropped);
    clock.advance(Duration::from_millis(600));

    let woken = Arc::new(Woken::default());
    let waker = woken.clone().into();
    let comes_to_rest = (0..100).any(|_| {
        for call in [&mut bulk, &mut patient] {
            assert!(call.poll_unpin(&mut Context::from_waker(&waker)).is_pending());
        }
        !woken.0.swap(false, SeqCst)
    });
    assert!(comes_to_rest);
}
