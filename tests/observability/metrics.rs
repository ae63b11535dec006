//! What the `metrics` feature tells a recorder.

#![cfg(feature = "metrics")]

use std::collections::{BTreeMap, BTreeSet};
use std::future::pending;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use futures::FutureExt;
use herdless::{Builder, Cache, Claim, Lease, LoadError, LoadOptions, MockClock};
use metrics::{
    Counter, Gauge, Histogram, HistogramFn, Key, KeyName, Metadata, Recorder, SharedString, Unit,
};

const SECOND: Duration = Duration::from_secs(1);

/// Keeps every series under its name and its `cache` label.
#[derive(Default)]
struct Board {
    cells: Mutex<BTreeMap<(String, String), Arc<AtomicU64>>>,
    described: Mutex<BTreeSet<String>>,
    load_times: Arc<Samples>,
}

#[derive(Default)]
struct Samples(Mutex<Vec<f64>>);

impl HistogramFn for Samples {
    fn record(&self, value: f64) {
        self.0.lock().unwrap().push(value);
    }
}

impl Board {
    fn build(&self, builder: Builder<u32, u32>) -> Cache<u32, u32> {
        metrics::with_local_recorder(self, || builder.build().unwrap())
    }

    fn register(&self, key: &Key) -> Arc<AtomicU64> {
        let [label] = key.labels().as_slice() else { panic!("{key} should have one label") };
        assert_eq!(label.key(), "cache");
        let series = (key.name().to_owned(), label.value().to_owned());
        self.cells.lock().unwrap().entry(series).or_default().clone()
    }

    fn describe(&self, name: KeyName) {
        self.described.lock().unwrap().insert(name.as_str().to_owned());
    }

    fn names(&self) -> BTreeSet<String> {
        self.cells.lock().unwrap().keys().map(|(name, _)| name.clone()).collect()
    }

    fn bits(&self, name: String, cache: &str) -> u64 {
        self.cells.lock().unwrap()[&(name, cache.to_owned())].load(Ordering::Relaxed)
    }

    fn counter(&self, name: &str, cache: &str) -> u64 {
        self.bits(format!("herdless_{name}_total"), cache)
    }

    fn gauge(&self, name: &str, cache: &str) -> f64 {
        f64::from_bits(self.bits(format!("herdless_{name}"), cache))
    }
}

impl Recorder for Board {
    fn describe_counter(&self, name: KeyName, _: Option<Unit>, _: SharedString) {
        self.describe(name);
    }

    fn describe_gauge(&self, name: KeyName, _: Option<Unit>, _: SharedString) {
        self.describe(name);
    }

    fn describe_histogram(&self, name: KeyName, unit: Option<Unit>, _: SharedString) {
        assert_eq!(unit, Some(Unit::Seconds));
        self.describe(name);
    }

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.register(key))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.register(key))
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        self.register(key);
        Histogram::from_arc(self.load_times.clone())
    }
}

fn load(cache: &Cache<u32, u32>, key: u32) {
    assert_eq!(cache.get_or_load(&key, || Ok::<_, ()>(key)), Ok(key));
}

fn lease(cache: &Cache<u32, u32>, key: u32) -> Lease<u32, u32> {
    let Claim::Lease(lease) = cache.claim(&key) else { panic!("{key} should need a load") };
    lease
}

#[test]
fn every_metric_is_described_and_in_the_manual() {
    let board = Board::default();
    let _cache = board.build(Cache::builder(10).count_hits(true));
    let words = include_str!("../../docs/observability.md").split('`');
    let documented = words.filter(|word| word.starts_with("herdless_")).map(String::from);
    assert_eq!(board.names(), documented.collect());
    assert_eq!(board.names(), *board.described.lock().unwrap());
}

#[test]
fn reads_have_no_series_unless_they_are_counted() {
    let board = Board::default();
    let _cache = board.build(Cache::builder(10));
    assert!(!board.names().contains("herdless_hits_total"));
    assert_eq!(board.gauge("capacity", "unnamed"), 10.0);
}

#[test]
fn an_outage_shows_with_the_old_values_that_hide_it() {
    let (board, clock) = (Board::default(), MockClock::new());
    let builder = Cache::builder(100).name("db").clock(clock.clone()).max_concurrent_loads(3);
    let cache = board.build(builder.ttl(SECOND).stale_if_error(60 * SECOND));
    let shown = || {
        cache.maintain();
        let gauges = ["backend_down", "backend_congested", "load_limit"];
        (gauges.map(|name| board.gauge(name, "db")), board.counter("fallbacks", "db"))
    };
    (0..8).for_each(|key| cache.insert(key, key));
    clock.advance(SECOND);
    for key in 0..8 {
        assert_eq!(cache.get_or_load(&key, || Err(())), Ok(key));
        clock.advance(SECOND / 10);
    }
    assert_eq!(shown(), ([1.0, 0.0, 3.0], 8));
    load(&cache, 9);
    assert_eq!(shown(), ([0.0, 0.0, 3.0], 8));
}

#[test]
fn each_counter_follows_its_statistic() {
    let (board, clock) = (Board::default(), MockClock::new());
    let builder = Cache::builder(100).name("all").count_hits(true).clock(clock.clone());
    let builder = builder.ttl(SECOND).stale_while_revalidate(60 * SECOND).lease(SECOND);
    let cache = board.build(builder.max_concurrent_loads(1).max_queued_loads(0));

    // Each thing happens a different number of times, so that no two can be swapped.
    (0..20).for_each(|key| cache.insert(key, key));
    (0..11).for_each(|key| load(&cache, key));
    let late: Vec<_> = (20..22).map(|key| lease(&cache, key)).collect();
    clock.advance(2 * SECOND);
    (20..22).for_each(|key| load(&cache, key));
    late.into_iter().for_each(|lease| assert!(!lease.publish(0)));
    let superseded = lease(&cache, 22);
    cache.invalidate(&22);
    superseded.publish(0);
    let (refreshing, loading) = (lease(&cache, 0), lease(&cache, 23));
    (0..7).for_each(|_| load(&cache, 0));
    for _ in 0..5 {
        let hurried = LoadOptions::new().timeout(Duration::ZERO);
        let answer = cache.get_or_load_with(&23, hurried, |_| Err(()));
        assert_eq!(answer, Err(LoadError::Timeout));
    }
    assert!(matches!(cache.claim(&23), Claim::Wait(_)));
    refreshing.fail(());
    loading.fail(());
    (24..26).for_each(|key| lease(&cache, key).fail(()));
    let crowd = || (30..38).for_each(|key| drop(cache.get_or_load(&key, || Err(()))));
    let crowded = cache
        .get_or_load(&26, || thread::scope(|s| s.spawn(crowd).join()).map(|()| 0).map_err(drop));
    assert_eq!(crowded, Ok(0));
    cache.set_capacity(9);
    clock.advance(600 * SECOND);
    cache.maintain();

    let stats = cache.stats();
    let expected = [
        ("hits", stats.hits),
        ("stale_hits", stats.stale_hits),
        ("misses", stats.misses),
        ("loads", stats.loads),
        ("load_failures", stats.load_failures),
        ("refresh_failures", stats.refresh_failures),
        ("coalesced", stats.coalesced),
        ("timeouts", stats.timeouts),
        ("overloads", stats.overloads),
        ("takeovers", stats.takeovers),
        ("fenced", stats.fenced),
        ("evictions", stats.evictions),
        ("expiries", stats.expiries),
    ];
    let distinct: BTreeSet<_> = expected.iter().map(|(_, count)| *count).collect();
    assert!(distinct.len() == expected.len() && !distinct.contains(&0), "{expected:?}");
    assert_eq!(expected.map(|(name, _)| (name, board.counter(name, "all"))), expected);
}

#[test]
fn abandoned_and_dropped_loads_are_counted_apart() {
    let board = Board::default();
    let cache = board.build(Cache::builder(10).name("lost"));
    drop(lease(&cache, 1));
    assert_eq!(cache.get_or_load_async(&2, pending::<Result<u32, ()>>).now_or_never(), None);
    for key in 3..6 {
        let call = cache.get_or_spawn(&key, LoadOptions::new(), drop, |_| async { Err(()) });
        assert_eq!(call.now_or_never(), Some(Err(LoadError::ShutDown)));
    }
    cache.maintain();
    let names = ["abandoned_loads", "dropped_loads", "load_failures", "overloads"];
    assert_eq!(names.map(|name| board.counter(name, "lost")), [2, 3, 0, 0]);
}

#[test]
fn a_load_that_waits_for_its_keys_earlier_loaders_is_queued() {
    let board = Board::default();
    let cache = board.build(Cache::builder(10).name("held").clock(MockClock::new()));
    let levels = || {
        cache.maintain();
        ["loads_in_flight", "loads_queued"].map(|name| board.gauge(name, "held"))
    };
    let calls = [(); 4].map(|()| {
        let mut call = Box::pin(cache.get_or_load_async(&1, pending::<Result<u32, ()>>));
        assert_eq!((&mut call).now_or_never(), None);
        cache.invalidate(&1);
        call
    });
    assert_eq!(levels(), [2.0, 1.0]);
    drop(calls);
    assert_eq!(levels(), [0.0, 0.0]);
}

#[test]
fn gauges_rise_and_fall() {
    let board = Board::default();
    let cache = board.build(Cache::builder(u64::MAX).name("levels").weigher(|_, value| *value));
    let levels = || {
        cache.maintain();
        ["entries", "weight", "capacity", "loads_in_flight"].map(|name| board.gauge(name, "levels"))
    };
    cache.insert(1, 30);
    cache.insert(2, 4);
    let loading = lease(&cache, 3);
    assert_eq!(levels(), [2.0, 34.0, 2f64.powi(48), 1.0]);
    drop(loading);
    cache.invalidate(&1);
    cache.set_capacity(101);
    assert_eq!(levels(), [1.0, 4.0, 101.0, 0.0]);
}

#[test]
fn the_queue_at_the_load_cap_is_a_gauge() {
    let board = Board::default();
    let cache = board.build(Cache::builder(10).name("capped").max_concurrent_loads(1));
    let levels = || {
        cache.maintain();
        ["loads_in_flight", "loads_queued"].map(|name| board.gauge(name, "capped"))
    };
    let mut calls =
        [&1, &2, &3].map(|key| Box::pin(cache.get_or_load_async(key, pending::<Result<u32, ()>>)));
    calls.iter_mut().for_each(|call| assert_eq!(call.now_or_never(), None));
    assert_eq!(levels(), [1.0, 2.0]);
    drop(calls);
    assert_eq!(levels(), [0.0, 0.0]);
}

#[test]
fn load_times_are_in_seconds() {
    let (board, clock) = (Board::default(), MockClock::new());
    let cache = board.build(Cache::builder(10).clock(clock.clone()));
    for (millis, result) in [(250, Err(())), (1500, Ok(1))] {
        let _ = cache.get_or_load(&1, || {
            clock.advance(Duration::from_millis(millis));
            result
        });
    }
    load(&cache, 1);
    assert_eq!(*board.load_times.0.lock().unwrap(), [0.25, 1.5]);
}

#[test]
fn caches_with_one_name_add_up_and_leave_their_counts_behind() {
    let board = Board::default();
    let [first, second, other] =
        ["twin", "twin", "other"].map(|name| board.build(Cache::builder(100).name(name)));
    (0..5).for_each(|key| load(&first, key));
    (0..2).for_each(|key| load(&second, key));
    load(&other, 0);
    [&first, &second, &other, &first].into_iter().for_each(Cache::maintain);
    let read = |cache| (board.counter("loads", cache), board.gauge("entries", cache));
    assert_eq!((read("twin"), read("other")), ((7, 7.0), (1, 1.0)));

    let _outlives_the_cache = lease(&first, 5);
    drop(first);
    assert_eq!(read("twin"), (8, 2.0));
    assert_eq!(board.gauge("capacity", "twin"), 100.0);
    assert_eq!(board.gauge("loads_in_flight", "twin"), 0.0);
}

#[test]
fn racing_exports_count_nothing_twice() {
    let board = Board::default();
    let cache = board.build(Cache::builder(10_000).name("race"));
    thread::scope(|scope| {
        for keys in [0..500, 500..1000, 1000..1500] {
            scope.spawn(|| {
                for key in keys {
                    load(&cache, key);
                    cache.maintain();
                }
            });
        }
    });
    assert_eq!((board.counter("loads", "race"), board.gauge("entries", "race")), (1500, 1500.0));
}

#[test]
fn the_upkeep_exports_unasked() {
    let board = Board::default();
    let cache = board.build(Cache::builder(10).name("idle"));
    load(&cache, 1);
    // The upkeep thread keeps real time.
    let deadline = Instant::now() + 60 * SECOND;
    while board.counter("loads", "idle") != 1 {
        assert!(Instant::now() < deadline, "the upkeep never came");
        thread::sleep(SECOND / 50);
    }
}
