//! A listener, destructor or predicate that blocks delays nobody's expiry or freeing. A closure or
//! a view that blocks delays only its own cache's.

use std::thread;
use std::time::Duration;

use herdless::{Item, MockClock};

use crate::support::*;

type Cache = herdless::Cache<u32, Value>;

const KEY: u32 = u32::MAX;
const TTL: Duration = Duration::from_secs(60);

/// A cache of 100 with a value for `KEY`, whose user code is to block at `gate`.
struct Scene {
    cache: Cache,
    census: Census,
    clock: MockClock,
    gate: Gate,
}

impl Scene {
    fn new(has_blocking_listener: bool) -> Self {
        let (census, clock, gate) = (Census::default(), MockClock::new(), Gate::default());
        let mut builder = Cache::builder(100).ttl(TTL).clock(clock.clone());
        if has_blocking_listener {
            let gate = gate.clone();
            builder = builder.removal_listener(move |_, _, _| gate.pass());
        }
        let cache = builder.build().unwrap();
        cache.insert(KEY, census.value());
        Self { cache, census, clock, gate }
    }

    fn blocking_value(&self) -> Value {
        let gate = self.gate.clone();
        self.census.value_that_runs(move || gate.pass())
    }

    fn flood(&self) {
        (0..1_000).for_each(|key| self.cache.insert(key, self.census.value()));
    }

    /// Blocks, and then uses the value, which must still be there.
    fn blocking_predicate(&self, value: &Value) -> bool {
        self.gate.pass();
        Value::strong_count(value) > 0
    }
}

type Route = (&'static str, fn(&Scene));

fn assert_holds_up_nobody(has_blocking_listener: bool, routes: &[Route]) {
    let _turn = turn();
    for (name, route) in routes {
        // The blocked thread has one value in its hands, and so has this one.
        assert_peak(name, 152, || {
            let (blocked, other) = (Scene::new(has_blocking_listener), Scene::new(false));
            thread::scope(|scope| {
                let _opener = blocked.gate.opener();
                scope.spawn(|| route(&blocked));
                until("the user code to block", || blocked.gate.has_caught());
                other.flood();
                blocked.flood();
                other.census.peak().max(blocked.census.peak())
            })
        });
    }
}

#[test]
fn a_blocked_listener() {
    let routes: [Route; 9] = [
        ("overwrite", |s| s.cache.insert(KEY, s.census.value())),
        ("eviction", Scene::flood),
        ("invalidate", |s| _ = s.cache.invalidate(&KEY)),
        ("invalidate_if", |s| _ = s.cache.invalidate_if(&KEY, |_| true)),
        ("invalidate_all", |s| s.cache.invalidate_all()),
        ("retain", |s| s.cache.retain(|key, _| *key != KEY)),
        ("update", |s| drop(s.cache.update(KEY, |_| herdless::Update::Remove))),
        ("maintain", |s| {
            s.clock.advance(TTL);
            s.cache.maintain();
        }),
        ("reload", |s| {
            s.cache.mark_stale(&KEY);
            s.cache.get_or_load(&KEY, || Ok::<_, ()>(s.census.value())).unwrap();
        }),
    ];
    assert_holds_up_nobody(true, &routes);
}

#[test]
fn a_blocked_predicate() {
    let routes: [Route; 2] = [
        ("retain", |s| s.cache.retain(|_, value| s.blocking_predicate(value))),
        ("invalidate_if", |s| _ = s.cache.invalidate_if(&KEY, |value| s.blocking_predicate(value))),
    ];
    assert_holds_up_nobody(false, &routes);
}

#[test]
fn a_blocked_destructor() {
    let routes: [Route; 5] = [
        ("on a writer", |s| {
            s.cache.insert(KEY, s.blocking_value());
            (0..100).for_each(|_| s.cache.insert(KEY, s.census.value()));
        }),
        ("in maintain", |s| {
            s.cache.insert(KEY, s.blocking_value());
            s.cache.invalidate(&KEY);
            s.cache.maintain();
        }),
        ("of a transient item", |s| {
            s.cache.insert_item(KEY, Item::new(s.blocking_value()).transient())
        }),
        ("of a value that was not needed", |s| {
            drop(s.cache.insert_if_absent(KEY, s.blocking_value()))
        }),
        ("of a superseded load", |s| {
            let herdless::Claim::Lease(lease) = s.cache.claim(&(KEY - 1)) else { panic!() };
            s.cache.invalidate(&(KEY - 1));
            lease.publish(s.blocking_value());
        }),
    ];
    assert_holds_up_nobody(false, &routes);
}

#[test]
fn a_blocked_reader_holds_back_only_its_own_cache() {
    let routes: [Route; 7] = [
        ("read", |s| _ = s.cache.read(&KEY, |_| s.gate.pass())),
        ("an entry's read", |s| _ = s.cache.entry(KEY).read(|_| s.gate.pass())),
        ("update", |s| drop(s.cache.update(KEY, |_| (s.gate.pass(), herdless::Update::Keep).1))),
        ("get_many", |s| drop(s.cache.get_many([&KEY].into_iter().inspect(|_| s.gate.pass())))),
        ("a view", |s| (s.cache.pin(), s.gate.pass()).1),
        ("a view within read", |s| _ = s.cache.read(&KEY, |_| (s.cache.pin(), s.gate.pass()).1)),
        ("read within another cache's", |s| {
            let outer = herdless::Cache::new(1);
            outer.insert(0, 0);
            outer.read(&0, |_| s.cache.read(&KEY, |_| s.gate.pass()));
        }),
    ];
    for (name, route) in routes {
        let (blocked, other) = (Scene::new(false), Scene::new(false));
        thread::scope(|scope| {
            let _opener = blocked.gate.opener();
            scope.spawn(|| route(&blocked));
            until("the reader to block", || blocked.gate.has_caught());
            assert_peak(name, 151, || {
                let other = Scene::new(false);
                (0..20_000).for_each(|key| other.cache.insert(key, other.census.value()));
                other.census.peak()
            });
            for scene in [&blocked, &other] {
                scene.cache.invalidate(&KEY);
                scene.cache.maintain();
            }
            assert_eq!([blocked.census.alive(), other.census.alive()], [1, 0], "{name}");
        });
    }
}

#[test]
fn a_reader_that_fills_another_cache_does_not_swell_it() {
    let outer = Scene::new(false);
    assert_peak("inside a view and a closure", 151, || {
        let (_view, inner) = (outer.cache.pin(), Scene::new(false));
        outer.cache.read(&KEY, |_| inner.flood());
        inner.census.peak()
    });
}

#[test]
fn a_value_outlives_its_listener_call_and_no_more() {
    let _turn = turn();
    let (scene, kept) = (Scene::new(true), Census::default());
    scene.cache.insert(0, kept.value());
    thread::scope(|scope| {
        let _opener = scene.gate.opener();
        scope.spawn(|| scene.cache.invalidate(&0));
        until("the listener to block", || scene.gate.has_caught());
        scene.flood();
        scene.cache.maintain();
        assert_eq!((kept.alive(), scene.census.alive()), (1, 100));
    });
    scene.cache.maintain();
    assert_eq!(kept.alive(), 0);
}

/// With no traffic, so this waits for the real upkeep, which comes once a second.
#[test]
fn caches_that_block_their_upkeep_do_not_stop_another_from_expiring() {
    let _turn = turn();
    let blocked: Vec<_> = (0..20).map(|number| Scene::new(number % 2 == 0)).collect();
    let other = Scene::new(false);
    let _openers: Vec<_> = blocked.iter().map(|scene| scene.gate.opener()).collect();
    for scene in &blocked {
        scene.cache.insert(0, scene.blocking_value());
        scene.clock.advance(TTL);
    }
    until("every upkeep to block", || blocked.iter().all(|scene| scene.gate.has_caught()));
    other.clock.advance(TTL);
    until("the other cache to expire its value", || other.census.alive() == 0);
}
