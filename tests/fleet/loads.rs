//! Every kind of loading call shares its load, and frees the lease however it ends.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use std::{future, thread};

use futures::executor::block_on;
use herdless::{Cache, Claim, LoadError, LoadOptions, Loader, LoadingCache, MockClock};

use crate::replica::{Held, KEY, contend, item, join, offer, offer_at, offer_with, value_of};
use crate::servers::Backend;
use crate::{PATIENCE, eventually};

const PLAIN: LoadOptions = LoadOptions::new();
const HOUR: Duration = Duration::from_hours(1);

on_backends!([memory, redis, memcached, cluster, twemproxy]:
    threads_and_tasks_of_many_replicas_share_one_load,
    overlapping_bulk_loads_load_each_key_once,
);
on_backends!([memory, redis, memcached]:
    a_cancelled_task_frees_the_lease,
    a_background_load_that_times_out_frees_the_lease,
    a_hung_load_loses_the_lease_at_the_renewal_limit,
);
on_backends!([memory]:
    a_later_load_of_one_process_does_not_wait_for_its_earlier_one,
    a_wait_for_another_process_ends_at_the_deadline,
    a_failed_bulk_load_frees_every_lease,
    caches_that_own_their_loader_share_loads_and_refreshes,
    replicas_on_one_schedule_share_its_loads,
    a_loader_may_load_other_keys_at_the_cap_but_not_its_own,
    claim_and_insert_stay_local,
    a_panic_in_a_setting_is_the_loads_and_spares_the_executor,
);

fn threads_and_tasks_of_many_replicas_share_one_load(backend: Backend) {
    let replicas = backend.replicas::<4>();
    let loads = Arc::new(AtomicU32::new(0));
    let load = {
        let (replicas, loads) = (replicas.clone(), loads.clone());
        move || {
            let waiting =
                || replicas.iter().map(|cache| cache.fleet_stats().contended).sum::<u64>();
            eventually("the other replicas wait", || waiting() == 3);
            Ok::<_, String>(format!("load {}", loads.fetch_add(1, SeqCst)))
        }
    };
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let (mut threads, mut tasks) = (Vec::new(), Vec::new());
    for cache in replicas.iter().cycle().take(40) {
        let (own, own_load) = (cache.clone(), load.clone());
        threads.push(thread::spawn(move || own.get_or_load(KEY, own_load)));
        let (own, load) = (cache.clone(), load.clone());
        let load = || async { tokio::task::spawn_blocking(load).await.unwrap() };
        tasks.push(runtime.spawn(async move { own.get_or_load_async(KEY, load).await }));
    }
    for (thread, task) in threads.into_iter().zip(tasks) {
        assert_eq!(thread.join().unwrap().unwrap(), "load 0");
        assert_eq!(runtime.block_on(task).unwrap().unwrap(), "load 0");
    }
    assert_eq!(loads.load(SeqCst), 1);
    for cache in replicas {
        let stats = cache.fleet_stats();
        assert_eq!((stats.hits + stats.leases, cache.stats().loads), (1, stats.leases));
        assert_eq!(cache.get(KEY).unwrap(), "load 0");
    }
}

fn overlapping_bulk_loads_load_each_key_once(backend: Backend) {
    let loaded = Arc::new(Mutex::new(Vec::new()));
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let callers = backend.replicas::<3>().into_iter().enumerate().map(|(index, cache)| {
        let mut keys: Vec<_> = (100..160).map(|key| key.to_string()).collect();
        keys.rotate_left(index * 20);
        let loaded = loaded.clone();
        runtime.spawn(async move {
            let load = |keys: Vec<String>| {
                loaded.lock().unwrap().extend(keys.clone());
                future::ready(Ok::<_, String>(keys.into_iter().map(|key| (key.clone(), key))))
            };
            let values = cache.get_or_load_many_async(&keys, load).await;
            assert_eq!(values, keys.into_iter().map(|key| Ok(Some(key))).collect::<Vec<_>>());
        })
    });
    callers.collect::<Vec<_>>().into_iter().for_each(|caller| runtime.block_on(caller).unwrap());
    assert_eq!(loaded.lock().unwrap().len(), 60);
}

fn a_failed_bulk_load_frees_every_lease(backend: Backend) {
    let [here, there] = backend.replicas();
    let failed = here.get_or_load_many(["a", "b"], |_| Err::<Vec<_>, _>("down"));
    assert!(failed.iter().all(Result::is_err));
    let found = there.get_or_load_many(["a", "b"], |_| Ok::<_, ()>([("a".into(), "A".into())]));
    assert_eq!(found, [Ok(Some("A".into())), Ok(None)]);
    assert_eq!([offer_at(&here, "a", "mine"), offer_at(&here, "b", "mine")], ["A", "mine"]);
    assert_eq!(here.fleet_stats().contended + there.fleet_stats().contended, 0);
}

fn a_cancelled_task_frees_the_lease(backend: Backend) {
    let [here, there] = backend.replicas();
    let (runtime, own) = (tokio::runtime::Runtime::new().unwrap(), here.clone());
    let task = runtime.spawn(async move {
        own.get_or_load_async(KEY, future::pending::<Result<String, ()>>).await
    });
    eventually("the load runs", || here.stats().loads == 1);
    let next = contend(&there, PLAIN, "next");
    task.abort();
    assert_eq!(value_of(next), "next");
}

fn a_background_load_that_times_out_frees_the_lease(backend: Backend) {
    let (clock, (resume, stuck)) = (MockClock::new(), mpsc::channel::<()>());
    let (stuck, (started, start)) = (Mutex::new(stuck), mpsc::channel());
    let loader = Loader::blocking(move |_: &String, _| {
        started.send(()).unwrap();
        stuck.lock().unwrap().recv().map(|()| item("late"))
    });
    let loader = loader.timeout(HOUR).on_failure(|_, _| ());
    let here = Cache::builder(10).clock(clock.clone()).build_loading(loader).unwrap();
    backend.fleet().share(here.cache(), "test").unwrap();
    here.refresh(KEY);
    start.recv().unwrap();
    let [there, later] = backend.replicas();
    let next = contend(&there, PLAIN, "next");
    clock.advance(HOUR);
    assert_eq!(value_of(next), "next");
    resume.send(()).unwrap();
    eventually("the late load ends", || here.cache().stats().loads_in_flight == 0);
    assert_eq!(
        (here.cache().get(KEY), offer(&later, "mine")),
        (Some("late".into()), "next".into())
    );
}

fn a_hung_load_loses_the_lease_at_the_renewal_limit(backend: Backend) {
    let span = Duration::from_millis(300);
    let fleet = backend.fleet_with(|fleet| fleet.lease(span).renewal_limit(span));
    let here = join(&fleet, |cache| cache);
    let (hung, [there]) = (Held::start(&here), backend.replicas());
    assert_eq!(offer(&there, "next"), "next");
    hung.give("late");
    assert_eq!((here.stats().fenced, offer(&here, "mine")), (1, "next".into()));
    assert!(fleet.last_error().unwrap().to_string().contains("renewal_limit"));
}

fn a_later_load_of_one_process_does_not_wait_for_its_earlier_one(backend: Backend) {
    let clock = MockClock::new();
    let [here, there] = backend.replicas_with(|cache| cache.clock(clock.clone()));
    let earlier = Held::start(&here);
    assert_eq!(offer_with(&here, PLAIN.reload(), item("later")).unwrap().value, "later");
    earlier.give("earlier");
    assert_eq!([offer(&here, "mine"), offer(&there, "mine")], ["later"; 2]);
    assert_eq!((here.fleet_stats().contended, here.fleet_stats().lost_leases), (0, 0));
}

fn a_wait_for_another_process_ends_at_the_deadline(backend: Backend) {
    let clock = MockClock::new();
    let [here, there] = backend.replicas_with(|cache| cache.clock(clock.clone()));
    let held = Held::start(&here);
    for (options, wait) in [(PLAIN.timeout(PATIENCE / 10), PATIENCE / 10), (PLAIN, PATIENCE)] {
        let caller = contend(&there, options, "mine");
        clock.advance(wait);
        assert_eq!(caller.join().unwrap(), Err(LoadError::Timeout));
    }
    held.give("theirs");
    assert_eq!((there.stats().timeouts, offer(&there, "mine")), (2, "theirs".into()));
}

type Counting = LoadingCache<String, u32, ()>;

/// Replicas whose values count the loads of them all.
fn counting<const N: usize>(backend: &Backend, clock: &MockClock) -> [Counting; N] {
    let loads = Arc::new(AtomicU32::new(1));
    [(); N].map(|()| {
        let loads = loads.clone();
        let loader = Loader::blocking(move |_: &String, _| Ok(loads.fetch_add(1, SeqCst).into()));
        let settings = Cache::builder(10).ttl(HOUR * 9).clock(clock.clone());
        let cache = settings.build_loading(loader).unwrap();
        backend.fleet().share(cache.cache(), "test").unwrap();
        cache
    })
}

fn caches_that_own_their_loader_share_loads_and_refreshes(backend: Backend) {
    let [here, there] = counting(&backend, &MockClock::new());
    assert_eq!([here.get(KEY), there.get(KEY)], [Ok(1), Ok(1)]);
    there.cache().mark_stale(KEY);
    here.refresh(KEY);
    eventually("the refresh is stored", || here.get(KEY) == Ok(2));
    assert_eq!(there.get(KEY), Ok(1), "the refresh is in the background");
    eventually("the other has taken it", || there.get(KEY) == Ok(2));
    assert_eq!(there.cache().stats().loads, 0);
}

fn replicas_on_one_schedule_share_its_loads(backend: Backend) {
    let clock = MockClock::new();
    let replicas = counting::<3>(&backend, &clock);
    let rounds = |cache: &Counting| {
        let stats = cache.cache().fleet_stats();
        stats.hits + stats.leases
    };
    let _schedules: Vec<_> =
        replicas.iter().map(|cache| cache.warm_up([KEY.to_owned()]).every(HOUR)).collect();
    eventually("each has the value", || replicas.iter().all(|it| it.cache().get(KEY).is_some()));
    // By the wall clock the shared value is still new.
    eventually("each has reloaded", || {
        clock.advance(HOUR / 20);
        replicas.iter().all(|cache| rounds(cache) >= 2)
    });
    assert_eq!(replicas.iter().map(|cache| cache.cache().stats().loads).sum::<u64>(), 1);
}

fn a_loader_may_load_other_keys_at_the_cap_but_not_its_own(backend: Backend) {
    let [here, there] = backend.replicas_with(|cache| cache.max_concurrent_loads(1));
    let outer = here.get_or_load("outer", || {
        assert_eq!(here.get_or_load("outer", || Err(())), Err(LoadError::Recursive));
        Ok::<_, ()>(offer(&here, "inner"))
    });
    assert_eq!(outer.unwrap(), "inner");
    assert_eq!([offer_at(&there, "outer", "mine"), offer(&there, "mine")], ["inner"; 2]);
}

fn claim_and_insert_stay_local(backend: Backend) {
    let [here, there, later] = backend.replicas();
    let Claim::Lease(lease) = here.claim(KEY) else { panic!("the key is cold") };
    assert!(lease.publish("claimed".to_owned()));
    let held = Held::start(&there);
    there.insert(KEY.into(), "inserted".into());
    held.give("superseded");
    assert_eq!(offer_with(&later, PLAIN, item("loaded")).unwrap().value, "loaded");
    assert_eq!([offer(&here, "mine"), offer(&there, "mine")], ["claimed", "inserted"]);
}

fn a_panic_in_a_setting_is_the_loads_and_spares_the_executor(backend: Backend) {
    let [there] = backend.replicas();
    let timing = Cache::builder(10).ttl_from(|_, _| panic!("meant to"));
    let weighing = Cache::builder(10).weigher(|_, _| panic!("meant to"));
    for settings in [timing, weighing] {
        let (spawned, tasks) = mpsc::channel();
        let spawn = move |task| spawned.send(thread::spawn(|| block_on(task))).unwrap();
        let loader = Loader::spawned(spawn, |_, _| async { Ok::<_, ()>(item("mine")) });
        let here = settings.build_loading(loader.on_failure(|_, _| ())).unwrap();
        backend.fleet().share(here.cache(), "test").unwrap();
        assert_eq!(here.get(KEY), Err(LoadError::Panicked));
        assert!(tasks.recv().unwrap().join().is_ok());
        assert_eq!(offer(&there, "theirs"), "theirs");
    }
}
