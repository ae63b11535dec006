//! Loading a list of keys ahead of the traffic.

use std::sync::Arc;
use std::sync::mpsc::channel;

use herdless::{Cache, Item, LoadError, Loader, WarmUp};

use crate::support::*;

type Failures = Vec<(u32, LoadError<Down>)>;

fn start(mode: Mode, warm_up: WarmUp<u32, u32, Down>) -> Call<Failures> {
    if mode.has_threads() {
        mode.executor.start(|| warm_up.run(), std::future::pending())
    } else {
        mode.executor.start(|| unreachable!(), warm_up.run_async())
    }
}

with_owned_loader! {
    fn a_warm_up_keeps_to_its_concurrency_and_reports_every_key(mode) {
        let (rig, (report, reports)) = (mode.rig(|cache| cache), channel());
        let warm_up = rig.loading().warm_up(0..40).concurrency(4).on_progress(move |progress| {
            report.send((progress.done, progress.total, progress.error.map(|_| *progress.key))).unwrap();
        });
        let call = start(mode, warm_up);
        for _ in 0..10 {
            for query in [(); 4].map(|()| rig.query()) {
                if query.key == 13 { query.fail() } else { query.answer(1) }
            }
        }
        assert_eq!(call.join(), [(13, LoadError::Failed(Down.into()))]);
        assert_eq!((rig.most_at_once(), rig.cache.len()), (4, 39));
        let reports: Vec<_> = reports.try_iter().collect();
        assert!(reports.iter().map(|report| (report.0, report.1)).eq((1..=40).map(|n| (n, 40))));
        assert!(reports.iter().filter_map(|report| report.2).eq([13]));
    }

    fn a_warm_up_skips_fresh_keys_and_joins_loads_in_flight(mode) {
        let rig = mode.rig(|cache| serving_stale(cache).count_hits(true));
        rig.expire_a_value();
        rig.cache.insert(0, 0);
        let held = lease(&rig.cache, 1);
        let call = start(mode, rig.loading().warm_up([0, 1, KEY, KEY]));
        let query = rig.query();
        assert_eq!(query.key, KEY);
        query.answer(2);
        held.publish(1);
        assert_eq!((call.join(), rig.queries()), (vec![], 1));
        // The one miss is the claim's: a warm-up is no read.
        assert_eq!((rig.cache.stats().hits, rig.cache.stats().misses), (0, 1));
    }

    fn a_warm_up_stays_within_the_load_cap(mode) {
        let rig = mode.rig(|cache| cache.max_concurrent_loads(2));
        let call = start(mode, rig.loading().warm_up(0..10).concurrency(usize::MAX));
        for _ in 0..5 {
            [rig.query(), rig.query()].into_iter().for_each(|query| query.answer(1));
        }
        assert_eq!((call.join(), rig.most_at_once()), (vec![], 2));
        assert_eq!(start(mode, rig.loading().warm_up([]).concurrency(0)).join(), []);
    }

    fn a_schedule_reloads_every_period_until_it_is_dropped(mode) {
        let (rig, (report, reports)) = (mode.rig(|cache| cache), channel());
        let warm_up = rig.loading().warm_up([KEY]);
        let schedule = warm_up.on_progress(move |p| _ = report.send(p.error.is_none())).every(TTL);
        for (reply, succeeds, held) in
            [(Reply::Value(1), true, 1), (Reply::Fail, false, 1), (Reply::Value(3), true, 3)]
        {
            rig.query().reply(reply);
            assert_eq!((next(&reports), rig.cache.get(&KEY)), (Some(succeeds), Some(held)));
            rig.clock.advance(TTL);
        }
        let _under_way = rig.query();
        drop(schedule);
        assert_eq!(next(&reports), None);
        assert_eq!(rig.queries(), 4);
    }

    fn a_panic_in_a_progress_report_does_not_end_a_schedule(mode) {
        let (rig, (report, reports)) = (mode.rig(|cache| cache), channel());
        rig.always(Reply::Value(1));
        let warm_up = rig.loading().warm_up([KEY]).on_progress(move |_| {
            _ = report.send(());
            panic_quietly()
        });
        let _schedule = warm_up.every(TTL);
        for _ in 0..2 {
            next(&reports).unwrap();
            rig.clock.advance(TTL);
        }
    }
}

#[test]
fn a_dropped_schedule_lets_go_of_the_cache() {
    let value = Arc::new(());
    let weak = Arc::downgrade(&value);
    let loader = Loader::blocking(move |_: &u32, _| ok(Item::new(weak.upgrade())));
    let cache = Cache::builder(10).build_loading(loader).unwrap();
    let schedule = cache.warm_up(0..5).every(std::time::Duration::MAX);
    until("the first round", || cache.cache().len() == 5);
    drop((cache, schedule));
    until("the values to be dropped", || Arc::strong_count(&value) == 1);
}

#[test]
fn the_hottest_keys_of_one_cache_warm_the_next() {
    let (old, _) = mocked(|cache| cache);
    (0..100).for_each(|key| old.insert(key, key));
    for key in (0..3).flat_map(|_| 40..50) {
        old.get(&key);
    }
    let loader = Loader::blocking(|key: &u32, _| ok(Item::new(*key)));
    let new = Cache::builder(100).build_loading(loader).unwrap();
    assert_eq!(new.warm_up(old.hottest_keys(10)).run(), []);
    assert!((40..50).all(|key| new.cache().contains_key(&key)) && new.cache().len() == 10);
    assert_eq!((old.hottest_keys(0).len(), old.hottest_keys(usize::MAX).len()), (0, 100));
}
