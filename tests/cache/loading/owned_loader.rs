//! A cache that owns its loader.

use std::sync::mpsc::channel;
use std::sync::{Arc, OnceLock};

use futures::executor::block_on;
use herdless::{Cache, Item, LoadError, LoadOptions, Loader, LoadingCache, MockClock};

use crate::support::*;

with_owned_loader! {
    fn no_caller_pays_for_a_refresh(mode) {
        let rig = mode.rig(serving_stale);
        rig.expire_a_value();
        rig.expect_all(KEY, 100, Ok(1));
        rig.query().answer(2);
        rig.settle();
        assert_eq!((rig.call(KEY).join(), rig.queries()), (Ok(2), 1));
    }

    fn a_queued_refresh_runs_though_all_who_joined_it_have_left(mode) {
        let rig = mode.rig(|cache| cache.max_concurrent_loads(1));
        let (_running, query) = rig.lead(0);
        rig.queueing(|| rig.loading().refresh(&KEY));
        rig.loading().refresh(&KEY);
        let _behind = rig.queueing(|| rig.call(KEY + 1));
        rig.always(Reply::Value(2));
        query.answer(1);
        until("the refresh", || rig.cache.get(&KEY) == Some(2));
    }

    fn a_load_outlives_the_callers_that_give_up_on_it(mode) {
        let rig = mode.rig(|cache| cache);
        let hasty = || rig.call_with(KEY, LoadOptions::new().timeout(millis(60)));
        let (first, query) = (hasty(), rig.query());
        rig.clock.advance(millis(60));
        assert_eq!(first.join(), Err(LoadError::Timeout));
        let second = rig.joining(1, hasty);
        rig.clock.advance(millis(40));
        query.answer(1);
        assert_eq!((second.join().unwrap().value, rig.queries()), (1, 1));
    }

    fn a_load_has_its_own_timeout(mode) {
        let rig = mode.rig_with_loader(|cache| cache, |loader| loader.timeout(secs(1)));
        let (leader, query) = rig.lead(KEY);
        let waiters = rig.follow(KEY, 4);
        rig.clock.advance(secs(1));
        Rig::expect(waiters.into_iter().chain([leader]), Err(LoadError::Timeout));
        if mode.has_threads() {
            query.answer(1);
        } else {
            until("the load to be cancelled", || query.is_cancelled());
        }
        rig.settle();
        // A blocking loader's value is late, but as good as ever.
        let late = mode.has_threads().then_some(1);
        assert_eq!((rig.cache.get(&KEY), rig.cache.stats().load_failures), (late, 1));
        rig.always(Reply::Value(2));
        assert_eq!(rig.call(KEY).join(), Ok(late.unwrap_or(2)));
    }

    fn no_failure_of_a_background_refresh_is_silent(mode) {
        let (report, reports) = channel();
        let rig = mode.rig_with_loader(serving_stale, |loader| {
            loader.timeout(secs(1)).on_failure(move |key, e| _ = report.send((*key, e.clone())))
        });
        rig.expire_a_value();
        let refresh = || {
            rig.clock.advance(secs(1));
            assert_eq!(rig.call(KEY).join(), Ok(1));
            rig.query()
        };
        refresh().fail();
        assert_eq!(next(&reports), Some((KEY, LoadError::Failed(Down.into()))));
        refresh().reply(Reply::Panic);
        assert_eq!(next(&reports), Some((KEY, LoadError::Panicked)));
        let hung = refresh();
        rig.clock.advance(secs(1));
        assert_eq!(next(&reports), Some((KEY, LoadError::Timeout)));
        drop(hung);
        rig.settle();
        assert_eq!((rig.cache.stats().refresh_failures, reports.try_iter().count()), (3, 0));
    }

    fn a_loader_that_keeps_panicking_backs_off(mode) {
        let rig = mode.rig(|cache| cache);
        rig.always(Reply::Panic);
        for _ in 0..10 {
            assert_eq!(rig.call(KEY).join(), Err(LoadError::Panicked));
        }
        assert_eq!(rig.queries(), 2);
    }

    fn refresh_starts_a_load_and_does_not_wait(mode) {
        let rig = mode.rig(|cache| cache);
        rig.loading().refresh(&KEY);
        rig.query().answer(1);
        assert_eq!(rig.call(KEY).join(), Ok(1));

        rig.loading().refresh(&KEY);
        let overtaken = rig.query();
        rig.loading().refresh(&KEY);
        let latest = rig.query();
        assert_eq!((rig.call(KEY).join(), rig.cache.get(&KEY)), (Ok(1), Some(1)));
        latest.answer(3);
        overtaken.answer(2);
        rig.settle();
        assert_eq!(rig.cache.get(&KEY), Some(3));
    }

    fn a_refresh_asked_for_at_the_cap_is_not_lost(mode) {
        let rig = mode.rig(|cache| cache.max_concurrent_loads(1));
        rig.cache.insert(KEY, 1);
        let (other, query) = rig.lead(0);
        rig.loading().refresh(&KEY);
        query.answer(0);
        other.join().unwrap();
        assert_eq!(rig.call(KEY).join(), Ok(1));
        rig.query().answer(2);
        until("the new value", || rig.cache.get(&KEY) == Some(2));
    }
}

in_modes! {
    [tokio: Tokio Owned, futures: Futures Owned];

    fn cancelling_the_caller_does_not_cancel_the_load(mode) {
        let rig = mode.rig(|cache| cache);
        let (caller, query) = rig.lead(KEY);
        caller.cancel();
        query.answer(1);
        assert_eq!((rig.call(KEY).join(), rig.queries()), (Ok(1), 1));
    }
}

#[test]
fn a_blocking_loader_has_32_threads_unless_told_otherwise() {
    let rig = Mode::new(Executor::Threads, Kind::Owned).rig(|cache| cache);
    (0..100).for_each(|key| rig.loading().refresh(&key));
    let running: Vec<_> = (0..32).map(|_| rig.query()).collect();
    assert_eq!(rig.cache.stats().loads_queued, 68);
    rig.always(Reply::Value(1));
    running.into_iter().for_each(|query| query.answer(1));
    until("every load", || rig.cache.len() == 100);
    assert_eq!(rig.most_at_once(), 32);
}

#[test]
fn a_missing_row_is_cached_for_a_shorter_time() {
    let clock = MockClock::new();
    let loader = Loader::blocking(|key: &u32, _| {
        ok(if *key == 0 { Item::new(None).ttl(secs(1)) } else { Some(*key).into() })
    });
    let rows = Cache::builder(10).ttl(TTL).clock(clock.clone()).build_loading(loader).unwrap();
    let loads_after_asking = || {
        assert_eq!((rows.get(&0), rows.get(&1)), (Ok(None), Ok(Some(1))));
        rows.cache().stats().loads
    };
    assert_eq!((loads_after_asking(), loads_after_asking()), (2, 2));
    clock.advance(secs(1));
    assert_eq!(loads_after_asking(), 3);
}

type Chain = LoadingCache<u32, u32, String>;

/// Key `n` needs key `n - 1`, with one load at a time. Key 0 needs `last`, if there is one.
fn chain(executor: Executor, awaits: bool, last: Option<u32>) -> Chain {
    let itself = Arc::new(OnceLock::<Chain>::new());
    let load = {
        let itself = itself.clone();
        move |key: u32| {
            let cache = itself.get().unwrap().clone();
            async move {
                let Some(next) = key.checked_sub(1).or(last) else { return Ok(0.into()) };
                let below = if awaits { cache.get_async(&next).await } else { cache.get(&next) };
                below.map(|below| Item::new(below + 1)).map_err(|error| error.to_string())
            }
        }
    };
    let loader = match executor {
        Executor::Threads => Loader::blocking(move |key, _| complete(load(*key))),
        _ => Loader::spawned(move |task| executor.spawn(task), move |key, _| load(key)),
    };
    let builder = Cache::builder(100).max_concurrent_loads(1).clock(MockClock::new());
    itself.get_or_init(|| builder.build_loading(loader).unwrap()).clone()
}

/// Unlike `block_on`, it may be nested.
fn complete<F: Future>(future: F) -> F::Output {
    use futures::FutureExt;
    let mut future = std::pin::pin!(future);
    let mut output = None;
    until("a nested load", || {
        output = future.as_mut().now_or_never();
        output.is_some()
    });
    output.unwrap()
}

const CHAINS: [(Executor, bool); 4] = [
    (Executor::Threads, false),
    (Executor::Threads, true),
    (Executor::Tokio, true),
    (Executor::Futures, true),
];

fn ask(chain: Chain, key: u32) -> Result<u32, LoadError<String>> {
    Executor::Threads.start(move || chain.get(&key), std::future::pending()).join()
}

#[test]
fn a_loader_may_load_other_keys_even_at_a_cap_of_one() {
    for (executor, awaits) in CHAINS {
        assert_eq!(ask(chain(executor, awaits, None), 5), Ok(5), "{executor:?}");
    }
}

#[test]
fn a_loader_that_comes_back_to_its_own_key_is_told_so() {
    for (executor, awaits) in CHAINS {
        for length in [0, 3] {
            let error = ask(chain(executor, awaits, Some(length)), length).unwrap_err().to_string();
            assert!(error.ends_with("a loader asked for its own key"), "{executor:?}: {error}");
        }
    }
}

#[test]
fn a_panic_while_the_future_is_built_is_reported() {
    let build = |_, _| -> std::future::Ready<Result<Item<u32>, Down>> { panic_quietly() };
    let loader = Loader::spawned(|task| Executor::Tokio.spawn(task), build);
    let cache = Cache::builder(10).build_loading(loader).unwrap();
    assert_eq!(cache.get(&KEY), Err(LoadError::Panicked));
}

#[test]
fn a_spawner_that_drops_its_tasks_causes_errors_and_no_hang() {
    let loader = Loader::spawned(drop, |_: u32, _| async { ok(Item::new(1)) });
    let cache = Cache::builder(10).max_concurrent_loads(1).build_loading(loader).unwrap();
    assert_eq!(cache.get(&KEY), Err(LoadError::ShutDown));
    assert_eq!(block_on(cache.get_async(&KEY)), Err(LoadError::ShutDown));
    assert_eq!((cache.cache().stats().dropped_loads, cache.cache().stats().overloads), (2, 0));
    assert_eq!(cache.cache().get_or_load(&KEY, || ok(2)), Ok(2));
}

#[test]
fn a_load_in_flight_does_not_keep_the_cache_alive() {
    let (begun, has_begun) = channel();
    let loader = Loader::blocking(move |_: &u32, _| {
        let (finish, finished) = channel::<()>();
        begun.send(finish).unwrap();
        finished.recv().map(|()| Item::new(Arc::new(())))
    })
    .on_failure(|_, _| {});
    let (cache, value) = (Cache::builder(10).build_loading(loader).unwrap(), Arc::new(()));
    cache.cache().insert(0, value.clone());
    cache.refresh(&KEY);
    let _still_running = next(&has_begun).unwrap();
    drop(cache);
    assert_eq!(Arc::strong_count(&value), 1);
}

#[cfg(feature = "tokio")]
#[tokio::test]
async fn the_tokio_spawner_serves_callers_on_any_thread() {
    let load = |key: u32, _| async move {
        tokio::task::yield_now().await;
        ok(Item::new(key + u32::from(tokio::runtime::Handle::try_current().is_ok())))
    };
    let loader = Loader::spawned(herdless::tokio_spawner(), load);
    let cache = Cache::builder(10).build_loading(loader).unwrap();
    assert_eq!(cache.get_async(&1).await, Ok(2));
    let (sender, result) = futures::channel::oneshot::channel();
    std::thread::spawn(move || sender.send(cache.get(&2)));
    assert_eq!(result.await, Ok(Ok(3)));
}
