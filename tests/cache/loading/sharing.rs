//! Many callers, one load.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use futures::executor::block_on;
use herdless::{Cache, Item, LoadError, LoadOptions, Loader};

use crate::support::*;

with_every_call! {
    fn five_hundred_callers_of_a_cold_key_share_one_load(mode) {
        let rig = mode.rig(|cache| cache);
        let calls: Vec<_> = rig.joining(499, || (0..500).map(|_| rig.call(KEY)).collect());
        rig.query().answer(1);
        Rig::expect(calls, Ok(1));
        assert_eq!((rig.queries(), rig.cache.get(&KEY)), (1, Some(1)));
    }

    fn a_slow_load_delays_no_other_key(mode) {
        let rig = mode.rig(|cache| cache);
        let (slow, hung) = rig.lead(KEY);
        let waiters = rig.follow(KEY, 8);
        rig.always(Reply::Value(2));
        for key in 100..200 {
            assert_eq!(rig.call(key).join(), Ok(2));
        }
        hung.answer(1);
        Rig::expect(waiters.into_iter().chain([slow]), Ok(1));
    }

    fn waiters_get_a_result_that_the_cache_does_not_keep(mode) {
        let settings: [fn(Builder) -> Builder; 2] =
            [|cache| cache.ttl(secs(0)), |cache| cache.weigher(|_, _| u32::MAX)];
        let rigs = settings.map(|settings| mode.rig(settings));
        let without_room = mode.rig(|cache| cache);
        without_room.cache.set_capacity(0);
        for rig in rigs.iter().chain([&without_room]) {
            let (leader, query) = rig.lead(KEY);
            let waiters = rig.follow(KEY, 8);
            query.answer(1);
            Rig::expect(waiters.into_iter().chain([leader]), Ok(1));
            assert_eq!((rig.queries(), rig.cache.get(&KEY)), (1, None));
        }
    }

    fn a_transient_value_reaches_the_waiters_and_removes_the_old_one(mode) {
        let rig = mode.rig(|cache| cache.ttl(TTL).stale_if_error(WINDOW));
        rig.expire_a_value();
        let (leader, query) = (rig.call_with(KEY, LoadOptions::new()), rig.query());
        let waiters = rig.follow(KEY, 4);
        query.reply(Reply::Item(Item::new(2).transient()));
        assert_eq!(leader.join().unwrap().value, 2);
        Rig::expect(waiters, Ok(2));
        assert!(rig.cache.is_empty());
    }

    fn a_plain_read_neither_waits_for_a_load_nor_sees_it(mode) {
        let rig = mode.rig(|cache| cache);
        let (leader, query) = rig.lead(KEY);
        let cache = &rig.cache;
        assert_eq!((cache.get(&KEY), cache.peek(&KEY)), (None, None));
        assert!(!cache.contains_key(&KEY) && cache.is_empty());
        assert_eq!((cache.iter().count(), cache.hottest_keys(9)), (0, vec![]));
        query.answer(1);
        assert_eq!(leader.join(), Ok(1));
    }

    fn threads_and_tasks_share_a_load_whoever_leads(mode) {
        let rig = mode.rig(|cache| cache);
        let (leader, query) = rig.lead(KEY);
        let others = rig.joining(3, || {
            [Executor::Threads, Executor::Tokio, Executor::Futures].map(|executor| {
                let (cache, twin) = (rig.cache.clone(), rig.cache.clone());
                let task = async move { twin.get_or_load_async(&KEY, || async { no_load() }).await };
                executor.start(move || cache.get_or_load(&KEY, no_load), task)
            })
        });
        query.answer(1);
        Rig::expect(others.into_iter().chain([leader]), Ok(1));
    }
}

#[test]
fn a_caller_that_arrives_as_a_load_ends_does_not_load_again() {
    let (cache, loads) = (Cache::new(10_000), AtomicU32::new(0));
    race(4, |_| {
        for key in 0..5_000u32 {
            let load = || {
                loads.fetch_add(1, SeqCst);
                ok(key)
            };
            assert_eq!(cache.get_or_load(&key, load), Ok(key));
        }
    });
    assert_eq!(loads.into_inner(), 5_000);
}

#[test]
fn a_loader_that_asks_for_its_own_key_is_told_so() {
    let (cache, clock) = mocked(serving_stale);
    for round in [1, 2] {
        let value = cache.get_or_load(&KEY, || {
            assert_eq!(cache.get_or_load(&KEY, no_load), Err(LoadError::Recursive));
            let through_another_key = cache.get_or_load(&0, || cache.get_or_load(&KEY, no_load));
            assert_eq!(through_another_key, Err(LoadError::Failed(LoadError::Recursive.into())));
            ok(round)
        });
        assert_eq!(value, Ok(round));
        // The second round refreshes a stale value.
        clock.advance(TTL);
    }
}

#[test]
fn an_async_loader_that_asks_for_its_own_key_is_told_so() {
    for executor in [Executor::Tokio, Executor::Futures] {
        let cache = Cache::<u32, u32>::new(10);
        let task = async move {
            let load = || async {
                tokio::task::yield_now().await;
                cache.get_or_load_async(&KEY, || async { no_load() }).await
            };
            cache.get_or_load_async(&KEY, load).await
        };
        let result = executor.start(|| unreachable!(), task).join();
        assert_eq!(result, Err(LoadError::Failed(LoadError::Recursive.into())));
    }
}

#[test]
fn two_calls_in_one_task_share_a_load_and_are_not_taken_for_recursion() {
    let cache = Cache::new(10);
    let slow = || async {
        tokio::task::yield_now().await;
        ok(1)
    };
    let both = futures::future::join(
        cache.get_or_load_async(&KEY, slow),
        cache.get_or_load_async(&KEY, || async { no_load() }),
    );
    assert_eq!(block_on(both), (Ok(1), Ok(1)));
}

#[test]
fn a_loader_may_load_other_keys_and_the_same_key_of_another_cache() {
    fn fibonacci(cache: &Cache<u64, u64>, n: u64) -> u64 {
        let sum = || if n < 2 { n } else { fibonacci(cache, n - 1) + fibonacci(cache, n - 2) };
        cache.get_or_load(&n, || ok(sum())).unwrap()
    }
    let (inner, outer) = (Cache::new(100), Cache::new(100));
    assert_eq!(outer.get_or_load(&50, || ok(fibonacci(&inner, 50))), Ok(12_586_269_025));
    assert_eq!(inner.stats().loads, 51);
}

#[test]
fn loaders_that_need_each_other_are_told_so_at_once() {
    for loaders in [2, 3] {
        let (cache, _) = mocked(|cache| cache);
        let all_loading = std::sync::Barrier::new(loaders as usize);
        let told = race(loaders, |me| {
            let mut inner = None;
            let load = || {
                all_loading.wait();
                inner = Some(cache.get_or_load(&((me + 1) % loaders), no_load));
                ok(me)
            };
            assert_eq!(cache.get_or_load(&me, load), Ok(me));
            inner == Some(Err(LoadError::Recursive))
        });
        assert_eq!(told.into_iter().filter(|told| *told).count(), 1);
    }
}

#[tokio::test]
async fn calls_with_borrowed_keys_and_borrowing_loaders_can_be_spawned() {
    let cache = Cache::<String, usize>::new(10);
    let loader = Loader::blocking(|key: &String, _| ok(key.len().into()));
    let loading = Cache::builder(10).build_loading(loader).unwrap();
    let task = tokio::spawn(async move {
        let (line, options) = (String::from("one three"), LoadOptions::new());
        let word = &line[..3];
        let plain = cache.get_or_load_async(word, || async { ok(word.len()) }).await;
        let full = cache.get_or_load_with_async(word, options, |_| async { ok(0.into()) }).await;
        let lengths = |keys: Vec<String>| async { ok(keys.into_iter().map(|key| (key, 5))) };
        let many = cache.get_or_load_many_async(line.split(' '), lengths).await;
        let failures = loading.warm_up([line.clone()]).run_async().await;
        (plain, full.unwrap().value, many, loading.get_async(word).await, failures.len())
    });
    assert_eq!(task.await.unwrap(), (Ok(3), 3, vec![Ok(Some(3)), Ok(Some(5))], Ok(3), 0));
}
