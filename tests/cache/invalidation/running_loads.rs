//! Writes and invalidations against the loads in flight.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use futures::executor::block_on;
use herdless::{Cache, Item, LoadOptions, Update};

use crate::support::*;

type Change = (&'static str, fn(&Numbers));

const WRITTEN: u32 = 5;

const WRITES: [Change; 6] = [
    ("insert", |cache| cache.insert(KEY, WRITTEN)),
    ("insert_with_ttl", |cache| cache.insert_with_ttl(KEY, WRITTEN, TTL)),
    ("insert_item", |cache| cache.insert_item(KEY, Item::new(WRITTEN).tag("new"))),
    ("try_insert", |cache| until("the lock", || cache.try_insert(KEY, WRITTEN).is_ok())),
    ("insert_if_absent", |cache| assert_eq!(cache.insert_if_absent(KEY, WRITTEN), None)),
    ("update", |cache| assert_eq!(cache.update(KEY, |_| Update::Set(WRITTEN)), Some(WRITTEN))),
];

const INVALIDATIONS: [Change; 8] = [
    ("invalidate", |cache| _ = cache.invalidate(&KEY)),
    ("remove", |cache| _ = cache.remove(&KEY)),
    ("update", |cache| _ = cache.update(KEY, |_| Update::Remove)),
    ("transient insert", |cache| cache.insert_item(KEY, Item::new(0).transient())),
    ("invalidate_all", |cache| cache.invalidate_all()),
    ("retain of nothing", |cache| cache.retain(|_, _| false)),
    // The value on its way may be one that these would reject.
    ("retain of all but the new value", |cache| cache.retain(|_, value| *value != 2)),
    ("invalidate_keys_if", |cache| cache.invalidate_keys_if(|key| *key == KEY)),
];

with_every_call! {
    fn a_write_supersedes_a_load_and_answers_its_waiters(mode) {
        for (name, write) in WRITES {
            let rig = mode.rig(|cache| cache);
            let (leader, query) = rig.lead(KEY);
            let waiters = rig.follow(KEY, 4);
            write(&rig.cache);
            Rig::expect(waiters, Ok(WRITTEN));
            query.answer(2);
            assert_eq!(leader.join(), Ok(if mode.owns_loader { WRITTEN } else { 2 }), "{name}");
            rig.settle();
            assert_eq!((rig.cache.get(&KEY), rig.cache.len()), (Some(WRITTEN), 1), "{name}");
        }
    }

    fn an_invalidation_supersedes_a_load_whose_waiters_still_get_it(mode) {
        for (name, invalidate) in INVALIDATIONS {
            let rig = mode.rig(|cache| cache);
            let (leader, old) = rig.lead(KEY);
            let waiters = rig.follow(KEY, 4);
            invalidate(&rig.cache);
            let (later, new) = rig.lead(KEY);
            old.answer(2);
            until("the old result", || rig.cache.stats().fenced == 1);
            assert_eq!(rig.cache.get(&KEY), None, "{name}");
            new.answer(3);
            assert_eq!((later.join(), rig.cache.get(&KEY)), (Ok(3), Some(3)), "{name}");

            // Like any write, this one sends the waiters to look again.
            let shared = if name == "transient insert" { 3 } else { 2 };
            let answer = leader.join();
            // A spawned loader's caller has no second load to start, and may join the new one.
            let may_take_own = !mode.owns_loader || mode.kind == Kind::Spawned && answer == Ok(2);
            assert_eq!(answer, Ok(if may_take_own { 2 } else { shared }), "{name}");
            Rig::expect(waiters, Ok(shared));
        }
    }

    fn every_change_supersedes_a_refresh(mode) {
        let conditional: Change = ("invalidate_if", |c| assert!(c.invalidate_if(&KEY, |v| *v == 1)));
        let writes = WRITES.map(|write| (write, Some(WRITTEN)));
        let removals = INVALIDATIONS.into_iter().chain([conditional]).map(|change| (change, None));
        for ((name, change), expected) in removals.chain(writes) {
            let rig = mode.rig(serving_stale);
            rig.expire_a_value();
            let (_leader, query) = rig.lead(KEY);
            change(&rig.cache);
            query.answer(2);
            rig.settle();
            assert_eq!((rig.cache.get(&KEY), rig.cache.stats().fenced), (expected, 1), "{name}");
        }
    }

    fn a_superseded_loads_error_reaches_its_waiters_and_is_not_remembered(mode) {
        let rig = mode.rig(|cache| cache);
        lease(&rig.cache, KEY).fail(Down);
        let (leader, query) = rig.lead(KEY);
        let waiters = rig.follow(KEY, 4);
        rig.cache.invalidate(&KEY);
        query.fail();
        Rig::expect(waiters.into_iter().chain([leader]), failed());
        drop(lease(&rig.cache, KEY));
    }

    fn the_waiters_of_a_superseded_load_that_hangs_move_on_after_its_lease(mode) {
        let rig = mode.rig(|cache| cache);
        let (_leader, _hung) = rig.lead(KEY);
        let waiters = rig.follow(KEY, 4);
        rig.cache.invalidate_all();
        rig.clock.advance(DEFAULT_LEASE);
        rig.query().answer(2);
        Rig::expect(waiters, Ok(2));
    }

    fn neither_of_two_loads_outlives_a_change(mode) {
        let writes = WRITES.map(|write| (write, Some(WRITTEN)));
        for ((name, change), expected) in INVALIDATIONS.map(|it| (it, None)).into_iter().chain(writes) {
            let rig = mode.rig(|cache| cache);
            let (_leader, older) = rig.lead(KEY);
            rig.clock.advance(DEFAULT_LEASE);
            let (_successor, newer) = rig.take_over(KEY);
            change(&rig.cache);
            older.answer(2);
            newer.answer(2);
            until("both results to be refused", || rig.cache.stats().fenced == 2);
            assert_eq!(rig.cache.get(&KEY), expected, "{name}");
        }
    }

    fn callers_that_reject_one_token_cause_one_reload(mode) {
        let rig = mode.rig(|cache| cache);
        let reject = || rig.cache.invalidate_if(&KEY, |token| *token == 1);
        rig.cache.insert(KEY, 1);
        assert!(reject());
        let (leader, query) = rig.lead(KEY);
        let waiters: Vec<_> = rig.joining(100, || {
            (0..100).inspect(|_| assert!(!reject())).map(|_| rig.call(KEY)).collect()
        });
        query.answer(2);
        Rig::expect(waiters.into_iter().chain([leader]), Ok(2));
        assert!(!reject());
        assert_eq!((rig.cache.get(&KEY), rig.queries()), (Some(2), 1));
    }
}

#[test]
fn calls_that_change_nothing_supersede_nothing() {
    let (cache, _) = mocked(|cache| cache.ttl(TTL));
    cache.insert(KEY, 1);
    cache.mark_stale(&KEY);
    let refresh = lease(&cache, KEY);
    cache.update(KEY, |_| Update::Keep);
    cache.invalidate_if(&KEY, |value| *value == 0);
    cache.invalidate(&0);
    cache.insert(0, 0);
    cache.maintain();
    assert!(refresh.publish(2));
}

/// Key `n` is computed from key `n + 1`, and the last from a row. All are loaded again whenever
/// one goes, so some loads read a value that the invalidation has yet to reach.
#[test]
fn nothing_that_is_computed_from_an_invalidated_value_outlives_the_invalidation() {
    // So many that an invalidation takes several steps.
    const KEYS: u32 = 80;
    fn compute(cache: &Numbers, key: u32, row: &AtomicU32) -> u32 {
        let next = || if key == KEYS { row.load(SeqCst) } else { compute(cache, key + 1, row) };
        let load = |_| ok(Item::new(next()).tag("all"));
        cache.get_or_load_with(&key, LoadOptions::new(), load).unwrap().value
    }
    let scans: [Change; 4] = [
        ("invalidate_all", |cache| cache.invalidate_all()),
        ("invalidate_keys_if", |cache| cache.invalidate_keys_if(|_| true)),
        ("retain", |cache| cache.retain(|_, value| *value != 1)),
        ("invalidate_tag", |cache| cache.invalidate_tag("all")),
    ];
    for (name, invalidate) in scans {
        let (row, own) = (Arc::new(AtomicU32::new(1)), Arc::new(OnceLock::<Numbers>::new()));
        let (source, handle) = (row.clone(), Arc::downgrade(&own));
        let reload = move |key: &u32, _: &u32, _| {
            if let Some(cache) = handle.upgrade().as_ref().and_then(|own| own.get()) {
                compute(cache, *key, &source);
            }
        };
        let cache = Cache::builder(10_000).removal_listener(reload).build().unwrap();
        own.set(cache.clone()).unwrap();
        (0..=KEYS).for_each(|key| cache.insert_item(key, Item::new(1).tag("all")));
        row.store(2, SeqCst);
        invalidate(&cache);
        assert!(cache.stats().loads > 0, "{name}: nothing was loaded meanwhile");
        assert!((0..=KEYS).all(|key| cache.get(&key) != Some(1)), "{name}");
    }
}

#[test]
fn a_load_of_another_key_during_an_invalidation_by_key_is_stored() {
    let (cache, _) = mocked(|cache| cache);
    cache.insert(KEY, 1);
    cache.invalidate_keys_if(|key| cache.get_or_load(&0, || ok(0)).is_ok() && *key == KEY);
    assert_eq!((cache.get(&0), cache.get(&KEY), cache.stats().loads), (Some(0), None, 1));
}

/// Each writer moves the source of truth on and then tells the cache. No call that
/// starts after that may return an older version.
#[test]
fn no_call_sees_a_version_from_before_a_finished_change() {
    let changes: [fn(&Numbers, u32); 6] = [
        |cache, version| cache.insert(KEY, version),
        |cache, _| _ = cache.invalidate(&KEY),
        |cache, _| _ = cache.mark_stale(&KEY),
        |cache, _| cache.invalidate_all(),
        |cache, version| cache.retain(|_, value| *value >= version),
        |cache, version| _ = cache.update(KEY, |_| Update::Set(version)),
    ];
    const VERSIONS: u32 = 3_000;
    let (cache, _) = mocked(|cache| cache);
    let (truth, announced) = (AtomicU32::new(0), AtomicU32::new(0));
    let load = || {
        let version = truth.load(SeqCst);
        std::thread::yield_now();
        ok(Item::new(version))
    };
    race(4, |me| {
        for version in 1..=VERSIONS {
            if me == 0 {
                truth.store(version, SeqCst);
                changes[version as usize % changes.len()](&cache, version);
                announced.store(version, SeqCst);
            }
            let (oldest, fresh) = (announced.load(SeqCst), LoadOptions::new().fresh_only());
            let served = if me % 2 == 0 {
                cache.get_or_load_with(&KEY, fresh, |_| load())
            } else {
                block_on(cache.get_or_load_with_async(&KEY, fresh, |_| async { load() }))
            };
            assert!(served.unwrap().value >= oldest);
        }
    });
    assert_eq!((cache.get(&KEY), cache.len()), (Some(VERSIONS), 1));
}
