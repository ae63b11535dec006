//! A use is a call that gives the user the value or stores theirs. The cache's own work is none.

use std::future::ready;
use std::sync::mpsc::channel;
use std::time::Duration;

use futures::executor::block_on;
use herdless::{Cache, Loader, LoadingCache, MockClock, Update};

use crate::support::*;

const IDLE: Duration = secs(25);

/// Each expects `KEY` to have a fresh value.
const USES: [fn(&Numbers); 7] = [
    |cache| _ = block_on(cache.entry(KEY).update_async(|_| ready(Update::Keep))).unwrap().unwrap(),
    |cache| assert!(cache.insert_if_absent(KEY, 2).is_some()),
    |cache| assert!(cache.update(KEY, |_| Update::Keep).is_some()),
    |cache| _ = cache.update(KEY, |old| Update::Set(*old.unwrap())),
    |cache| _ = cache.update(KEY, |old| Update::SetKeepingDeadline(*old.unwrap())),
    |cache| assert!(matches!(cache.claim(&KEY), herdless::Claim::Fresh(_))),
    |cache| assert_eq!(cache.get_or_load_many(&[KEY], |_| ok([]))[0], Ok(Some(1))),
];

const NO_USES: [fn(&Numbers); 6] = [
    |cache| _ = cache.contains_key(&KEY),
    |cache| _ = cache.peek(&KEY),
    |cache| _ = cache.hottest_keys(1),
    |cache| _ = cache.invalidate_if(&KEY, |_| false),
    |cache| cache.retain(|_, _| true),
    |cache| cache.maintain(),
];

#[test]
fn each_use_postpones_idleness() {
    for (number, call) in USES.iter().enumerate() {
        let (cache, clock) = mocked(|cache| cache.time_to_idle(IDLE));
        cache.insert(KEY, 1);
        for _ in 0..6 {
            clock.advance(secs(10));
            cache.maintain();
            call(&cache);
        }
        clock.advance(IDLE - NANO);
        assert_eq!(cache.peek(&KEY), Some(1), "use {number}");
        clock.advance(NANO);
        assert_eq!(cache.peek(&KEY), None, "use {number}");
    }
}

#[test]
fn other_calls_do_not_postpone_idleness() {
    for (number, call) in NO_USES.iter().enumerate() {
        let (cache, clock) = mocked(|cache| cache.time_to_idle(IDLE));
        cache.insert(KEY, 1);
        clock.advance(IDLE - NANO);
        call(&cache);
        clock.advance(NANO);
        assert_eq!(cache.peek(&KEY), None, "call {number}");
    }
}

#[test]
fn each_use_counts_for_eviction() {
    for (number, call) in USES.iter().enumerate() {
        let (cache, _) = mocked(|cache| cache);
        (0..50).for_each(|key| cache.insert(key, 1));
        call(&cache);
        assert_eq!(cache.hottest_keys(1), [KEY], "use {number}");
    }
}

type OwnWork = fn(&LoadingCache<u32, u32, Down>, &dyn Fn());

/// Each has the cache load or look at `KEY` for itself.
const OWN_WORK: [OwnWork; 3] = [
    |cache, run_tasks| {
        cache.refresh(&KEY);
        run_tasks();
    },
    |cache, _| assert!(block_on(cache.warm_up([KEY]).run_async()).is_empty()),
    |cache, run_tasks| {
        let _schedule = cache.warm_up([KEY]).every(NANO);
        run_tasks();
    },
];

#[test]
fn the_caches_own_loads_neither_postpone_idleness_nor_count_for_eviction() {
    for (number, work) in OWN_WORK.iter().enumerate() {
        let (clock, (spawner, tasks)) = (MockClock::new(), channel());
        let loader =
            Loader::spawned(move |task| spawner.send(task).unwrap(), |_, _| ready(ok(2.into())));
        let builder = Cache::builder(100).time_to_idle(IDLE).clock(clock.clone());
        let loading = builder.build_loading(loader).unwrap();
        let (cache, step) = (loading.cache(), Duration::from_millis(100));
        cache.insert(KEY, 1);
        cache.insert(0, 1);
        cache.get(&0);
        let run_tasks = || {
            let mut running: Vec<Started<()>> = Vec::new();
            for _ in 0..10 {
                running.extend(tasks.try_iter().map(|task| Box::pin(task) as Started<()>));
                running.retain_mut(|task| poll(task).is_pending());
                clock.advance(step);
            }
        };
        clock.advance(secs(10));
        work(&loading, &run_tasks);
        let has_reloaded = number != 1;
        assert_eq!(cache.peek(&KEY), Some(1 + u32::from(has_reloaded)), "work {number}");
        assert_eq!(cache.hottest_keys(1), [0], "work {number}");
        clock.advance(secs(15));
        assert_eq!(cache.peek(&KEY), None, "work {number}");
    }
}
