//! Spawned loads, absent keys, and the end of a runtime.

use std::future::pending;

use futures::FutureExt;
use futures::channel::oneshot;
use herdless::{Cache, Item, LoadError, LoadOptions, Loader, MockClock, Source, Task};
use parking_lot::Mutex;

use crate::support::*;

#[test]
fn a_spawned_load_outlives_its_caller() {
    let ((cache, _clock), tasks) = (mocked(|cache| cache), Tasks::default());
    let (answer, row) = oneshot::channel::<u32>();
    let row = row.shared();
    let load = move |_| row.map(|row| ok(Item::new(row.unwrap())));
    for _ in 0..3 {
        let call = cache.get_or_spawn(&KEY, LoadOptions::new(), tasks.spawner(), load.clone());
        assert!(call.now_or_never().is_none());
        tasks.run();
    }
    answer.send(1).unwrap();
    tasks.run();
    let stats = cache.stats();
    assert_eq!((cache.get(&KEY), stats.loads, stats.abandoned_loads), (Some(1), 1, 0));
}

#[test]
fn a_spawned_refresh_runs_behind_its_caller() {
    let ((cache, clock), tasks) = (mocked(serving_stale), Tasks::default());
    cache.insert(KEY, 1);
    clock.advance(TTL);
    let load =
        |old: Option<herdless::Previous<u32>>| async { ok((old.unwrap().value() + 1).into()) };
    let call = cache.get_or_spawn(&KEY, LoadOptions::new(), tasks.spawner(), load);
    let served = call.now_or_never().unwrap().unwrap();
    assert_eq!((served.value, served.source), (1, Source::Stale));
    tasks.run();
    assert_eq!(cache.get(&KEY), Some(2));
}

#[test]
fn a_spawned_load_that_hangs_is_cancelled() {
    let ((cache, clock), tasks) = (mocked(|cache| cache), Tasks::default());
    let load = |_| pending::<Result<Item<u32>, Down>>();
    assert!(
        cache
            .get_or_spawn(&KEY, LoadOptions::new(), tasks.spawner(), load)
            .now_or_never()
            .is_none()
    );
    tasks.run();
    clock.advance(secs(30));
    tasks.run();
    assert_eq!((cache.stats().loads_in_flight, cache.stats().load_failures), (0, 1));
}

#[test]
fn a_load_begins_though_its_executor_lags_by_more_than_a_lease() {
    let (clock, spawned) = (MockClock::new(), std::sync::Arc::new(Mutex::new(Vec::<Task>::new())));
    let backlog = spawned.clone();
    let loader =
        Loader::spawned(move |task| backlog.lock().push(task), |_, _| async { ok(1.into()) });
    let builder = Cache::<u32, u32>::builder(10).clock(clock.clone()).lease(millis(100));
    let cache = builder.build_loading(loader).unwrap();
    let mut call = Box::pin(cache.get_async(&KEY));
    // Each task is first polled three leases after it was spawned.
    let mut lagging = std::collections::VecDeque::from([vec![], vec![]]);
    let value = (0..20).find_map(|_| {
        let value = (&mut call).now_or_never();
        lagging.push_back(std::mem::take(&mut *spawned.lock()));
        clock.advance(millis(100));
        lagging.pop_front().unwrap().into_iter().for_each(|task| _ = task.now_or_never());
        value
    });
    assert_eq!(value, Some(Ok(1)));
}

#[test]
fn a_dead_runtime_is_named_and_counted() {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let (handle, clock) = (runtime.handle().clone(), MockClock::new());
    let loader =
        Loader::spawned(move |task| drop(handle.spawn(task)), |_, _| async { ok(2.into()) });
    let cache =
        serving_stale(Cache::builder(10)).clock(clock.clone()).build_loading(loader).unwrap();
    drop(runtime);
    cache.cache().insert(KEY, 1);
    clock.advance(TTL);
    assert_eq!(cache.get(&1), Err(LoadError::ShutDown));
    assert_eq!(cache.get_async(&1).now_or_never(), Some(Err(LoadError::ShutDown)));
    assert_eq!(cache.get_many(&[1, KEY]), [Err(LoadError::ShutDown), Ok(Some(1))]);
    let stats = cache.cache().stats();
    assert_eq!((stats.dropped_loads, stats.overloads, stats.loads_in_flight), (4, 0, 0));
}

with_owned_loader! {
    fn a_shutdown_waits_for_running_loads_and_turns_the_queue_away(mode) {
        let rig = mode.rig(|cache| cache.max_concurrent_loads(1));
        let (running, query) = rig.lead(1);
        let queued = rig.queueing(|| rig.call(2));
        let mut shutdown = Box::pin(rig.cache.shut_down_async());
        assert_eq!((&mut shutdown).now_or_never(), None);
        assert_eq!(queued.join(), Err(LoadError::ShutDown));
        rig.expect_all(3, 1, Err(LoadError::ShutDown));
        assert_eq!(shutdown.now_or_never(), None);

        let [cache, twin] = [(); 2].map(|()| rig.cache.clone());
        let shutdown = mode.executor.start(move || cache.shut_down(), async move { twin.shut_down_async().await });
        query.answer(10);
        shutdown.join();
        assert_eq!((rig.cache.get(&1), running.join(), rig.queries()), (Some(10), Ok(10), 1));
        assert_eq!(rig.cache.get_or_load(&2, || ok(20)), Ok(20));
    }

    fn after_a_shutdown_stale_values_are_served_without_a_refresh(mode) {
        let rig = mode.rig(serving_stale);
        rig.expire_a_value();
        rig.cache.shut_down();
        rig.expect_all(KEY, 3, Ok(1));
        assert_eq!((rig.queries(), rig.cache.stats().dropped_loads), (0, 0));
    }
}

with_every_call! {
    fn an_absent_key_reaches_the_waiters_and_removes_the_old_value(mode) {
        let rig = mode.rig(|cache| cache.ttl(TTL).stale_if_error(WINDOW));
        rig.expire_a_value();
        let call = || rig.call_with(KEY, LoadOptions::new());
        let (leader, query) = (call(), rig.query());
        let follower = rig.joining(1, call);
        query.reply(Reply::Item(Item::absent()));
        assert_eq!([leader.join(), follower.join()], [(); 2].map(|()| Err(LoadError::NotFound)));
        assert_eq!((rig.cache.len(), rig.cache.stats().load_failures), (0, 0));

        rig.always(Reply::Item(Item::absent()));
        (0..3).for_each(|_| assert_eq!(call().join(), Err(LoadError::NotFound)));
        assert_eq!(rig.queries(), 4, "absence causes no backoff");
    }
}

with_callers_loader! {
    fn a_caller_whose_loader_must_give_a_value_does_not_take_anothers_absence(mode) {
        let rig = mode.rig(|cache| cache);
        let (lease, calls) = (lease(&rig.cache, KEY), rig.follow(KEY, 1));
        lease.publish(Item::absent());
        rig.query().answer(1);
        Rig::expect(calls, Ok(1));
    }
}

#[test]
fn a_spawned_loader_may_own_a_request_and_its_caller_always_gets_an_answer() {
    let ((cache, clock), tasks) = (mocked(|cache| cache), Tasks::default());
    let (answer, request) = futures::channel::oneshot::channel::<u32>();
    let (twin, spawner) = (cache.clone(), tasks.spawner());
    let mut value = tasks.start(async move {
        let load = |_| async { request.await.map(herdless::Item::new) };
        Ok(twin.get_or_spawn(&KEY, herdless::LoadOptions::new(), spawner, load).await?.value)
    });
    tasks.run();
    // Each of these would have the call start another load.
    clock.advance(DEFAULT_LEASE);
    tasks.run();
    cache.insert(KEY, 0);
    cache.invalidate(&KEY);
    tasks.run();
    answer.send(1).unwrap();
    tasks.run();
    assert_eq!(value.take(), Some(Ok::<_, herdless::LoadError<_>>(1)));
    assert_eq!((cache.get(&KEY), cache.stats().loads), (None, 1));
}
