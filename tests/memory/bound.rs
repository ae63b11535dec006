//! Live values stay within one and a half capacities, plus one for each writing thread.

use std::hash::{Hash, Hasher};
use std::sync::Barrier;
use std::thread;

use futures::executor::block_on;
use herdless::{Claim, Update};

use crate::support::*;

const ROOM: u32 = 100;
const MEGABYTE: u32 = 1_000_000;
const WRITES: u32 = 1_920;

/// Now and then gives up its core while it is compared, which is under a pin.
#[derive(Clone)]
struct Key(u32);

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        if fastrand::u8(..128) == 0 {
            thread::yield_now();
        }
        self.0 == other.0
    }
}

impl Eq for Key {}

impl Hash for Key {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.hash(hasher);
    }
}

type Builder = herdless::Builder<Key, Value>;
type Cache = herdless::Cache<Key, Value>;
type Write = fn(&Cache, u32, &Census);

fn by_count() -> Builder {
    Cache::builder(ROOM.into())
}

fn by_bytes() -> Builder {
    Cache::builder((ROOM * MEGABYTE).into()).weigher(|_, _| MEGABYTE)
}

fn peak(builder: Builder, threads: u32, write: Write) -> usize {
    let (cache, census) = (builder.build().unwrap(), Census::default());
    let start = Barrier::new(threads as usize);
    thread::scope(|scope| {
        for first in 0..threads {
            let (cache, census, start) = (&cache, &census, &start);
            scope.spawn(move || {
                start.wait();
                for number in (first..WRITES).step_by(threads as usize) {
                    write(cache, number, census);
                    cache.contains_key(&Key(number));
                }
            });
        }
    });
    assert!(census.peak() >= ROOM as usize / 2, "the cache was never filled");
    census.peak()
}

fn assert_bounded(what: &str, settings: fn(Builder) -> Builder, write: Write) {
    let _turn = turn();
    for (unit, builder) in [("entries", by_count as fn() -> _), ("bytes", by_bytes)] {
        for threads in [1, 8, 64] {
            let most = (ROOM + ROOM / 2 + threads) as usize;
            let what = format!("{what}, in {unit}, {threads} threads");
            assert_peak(&what, most, || peak(settings(builder()), threads, write));
        }
    }
}

const INSERT: Write = |cache, number, census| cache.insert(Key(number), census.value());

#[test]
fn when_inserts_evict() {
    assert_bounded("insert", |cache| cache, INSERT);
}

#[test]
fn when_inserts_evict_and_a_listener_is_told() {
    assert_bounded(
        "listener",
        |cache| cache.removal_listener(|_, _, _| thread::yield_now()),
        INSERT,
    );
}

#[test]
fn when_values_are_overwritten() {
    let overwrite: Write = |cache, number, census| match number % 2 {
        0 => cache.insert(Key(number % ROOM), census.value()),
        _ => drop(cache.update(Key(number % ROOM), |_| Update::Set(census.value()))),
    };
    assert_bounded("overwrite", |cache| cache, overwrite);
}

#[test]
fn when_values_are_invalidated() {
    let replace: Write = |cache, number, census| {
        cache.invalidate(&Key(number % ROOM));
        cache.insert(Key(number % ROOM), census.value());
    };
    assert_bounded("invalidate", |cache| cache, replace);
}

#[test]
fn when_threads_load() {
    let load: Write = |cache, number, census| {
        cache.get_or_load(&Key(number), || Ok::<_, ()>(census.value())).unwrap();
    };
    assert_bounded("load", |cache| cache, load);
}

#[test]
fn when_tasks_load() {
    let load: Write = |cache, number, census| {
        let loader = || async { Ok::<_, ()>(census.value()) };
        block_on(cache.get_or_load_async(&Key(number), loader)).unwrap();
    };
    assert_bounded("async load", |cache| cache, load);
}

/// A load's record keeps a copy for its waiters, though nothing is evicted.
#[test]
fn when_loads_have_waiters_and_values_are_copied() {
    struct Copied(Census, #[expect(dead_code)] Value);
    impl Clone for Copied {
        fn clone(&self) -> Self {
            Self(self.0.clone(), self.0.value())
        }
    }
    let _turn = turn();
    assert_peak("copies for waiters", 152, || {
        let builder = herdless::Cache::builder((ROOM * MEGABYTE).into());
        let (cache, census) =
            (builder.weigher(|_, _| MEGABYTE).build().unwrap(), Census::default());
        for key in 0..3 * ROOM {
            let (Claim::Lease(lease), _waiter) = (cache.claim(&key), cache.claim(&key)) else {
                panic!("the key is new");
            };
            lease.publish(Copied(census.clone(), census.value()));
        }
        census.peak()
    });
}

#[test]
fn after_the_capacity_has_shrunk() {
    let _turn = turn();
    assert_peak("shrunk", 151, || {
        let (cache, census) = (Cache::new(1_000_000), Census::default());
        cache.set_capacity(ROOM.into());
        (0..WRITES).for_each(|number| INSERT(&cache, number, &census));
        census.peak()
    });
}

#[test]
fn a_long_pin_stops_no_writer_and_the_bound_returns_after_it() {
    let _turn = turn();
    let (cache, census) = (by_count().build().unwrap(), Census::default());
    let fill = |from: u32| (from..from + WRITES).for_each(|number| INSERT(&cache, number, &census));
    let view = cache.pin();
    // Were each write to wait for the view, these would take a quarter of an hour.
    fill(0);
    thread::scope(|scope| _ = scope.spawn(|| fill(WRITES)));
    assert_eq!(census.alive(), 2 * WRITES as usize);
    drop(view);
    (2..8).for_each(|round| fill(round * WRITES));
    assert!(census.alive() <= 150, "writes alone left {} values", census.alive());
}
