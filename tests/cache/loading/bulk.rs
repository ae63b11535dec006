//! Loading many keys with one loader call.

use std::collections::HashMap;

use futures::executor::block_on;
use herdless::{Cache, LoadError};
use parking_lot::Mutex;

use crate::support::*;

/// Answers so many queries with ten times their key, and returns the keys.
fn answer(rig: &Rig, queries: usize) -> Vec<u32> {
    let answer = |query: Query| {
        let key = query.key;
        query.answer(key * 10);
        key
    };
    (0..queries).map(|_| answer(rig.query())).collect()
}

with_callers_loader! {
    fn a_batch_loads_what_it_claimed_and_joins_the_rest(mode) {
        let rig = mode.rig(|cache| cache);
        rig.cache.insert(1, 11);
        let (single, in_flight) = rig.lead(2);
        let batch = rig.call_many(&[4, 1, 2, 3, 4]);
        assert_eq!(answer(&rig, 2), [4, 3]);
        in_flight.answer(22);
        assert_eq!(batch.join(), [40, 11, 22, 30, 40].map(|value| Ok(Some(value))));
        assert_eq!((single.join(), rig.queries(), rig.cache.len()), (Ok(22), 3, 4));
    }

    fn single_callers_join_a_batch_and_share_its_error(mode) {
        let rig = mode.rig(|cache| cache.ttl(TTL).stale_if_error(WINDOW));
        rig.expire_a_value();
        let batch = rig.call_many(&[0, KEY]);
        let (first, _second) = (rig.query(), rig.query());
        let (cold, stale) = (rig.follow(0, 4), rig.follow(KEY, 4));
        first.fail();
        assert_eq!(batch.join(), [failed(), Ok(Some(1))]);
        Rig::expect(cold, failed());
        Rig::expect(stale, Ok(1));
    }

    fn a_batch_that_panics_tells_the_waiters_of_every_key(mode) {
        let rig = mode.rig(|cache| cache);
        let batch = rig.call_many(&[1, 2]);
        let (first, _second) = (rig.query(), rig.query());
        let waiters = rig.follow(2, 4);
        first.reply(Reply::Panic);
        assert!(batch.panics());
        Rig::expect(waiters, Err(LoadError::Panicked));
    }

    fn a_batch_takes_over_the_keys_of_a_hung_load(mode) {
        let rig = mode.rig(|cache| cache);
        let _hung = [lease(&rig.cache, 1), lease(&rig.cache, 2)];
        let batch = rig.joining(2, || rig.call_many(&[1, 2]));
        rig.clock.advance(DEFAULT_LEASE);
        assert_eq!(answer(&rig, 2), [1, 2]);
        assert_eq!(batch.join(), [Ok(Some(10)), Ok(Some(20))]);
    }

    fn a_batch_takes_over_a_dropped_lease_while_another_key_is_slow(mode) {
        let rig = mode.rig(|cache| cache);
        let [first, dropped, last] = [0, 1, 2].map(|key| lease(&rig.cache, key));
        let batch = rig.joining(3, || rig.call_many(&[0, 1, 2]));
        drop(dropped);
        assert_eq!(answer(&rig, 1), [1]);
        assert!(first.publish(5) && last.publish(22));
        assert_eq!(batch.join(), [5, 10, 22].map(|value| Ok(Some(value))));
    }

    fn a_batch_has_one_deadline_and_keeps_what_arrived(mode) {
        let rig = mode.rig(|cache| cache.wait_timeout(secs(1)));
        let [_first, _second, third] = [1, 2, 3].map(|key| lease(&rig.cache, key));
        let batch = rig.joining(3, || rig.call_many(&[1, 2, 3]));
        third.publish(33);
        rig.clock.advance(secs(1));
        assert_eq!(batch.join(), [Err(LoadError::Timeout), Err(LoadError::Timeout), Ok(Some(33))]);
    }

    fn a_batch_takes_one_permit(mode) {
        let rig = mode.rig(|cache| cache.max_concurrent_loads(1).max_queued_loads(1));
        let (_running, query) = rig.lead(0);
        let batch = rig.queueing(|| rig.call_many(&[1, 2, 3]));
        assert_eq!(rig.call_many(&[4, 5]).join(), [(); 2].map(|()| Err(LoadError::Overloaded)));
        query.answer(0);
        assert_eq!(answer(&rig, 3), [1, 2, 3]);
        assert!(batch.join().iter().all(Result::is_ok));
    }

    fn an_invalidation_supersedes_one_key_of_a_batch(mode) {
        let rig = mode.rig(|cache| cache);
        let batch = rig.call_many(&[1, 2]);
        let queries = [rig.query(), rig.query()];
        rig.cache.invalidate(&1);
        queries.into_iter().for_each(|query| query.answer(9));
        assert_eq!(batch.join(), [Ok(Some(9)), Ok(Some(9))]);
        assert_eq!(rig.cache.get_many(&[1, 2]), [None, Some(9)]);
    }

    fn a_single_caller_loads_a_key_that_a_batch_left_out(mode) {
        let rig = mode.rig(|cache| cache);
        let mut joined = None;
        let results = rig.cache.get_or_load_many(&[KEY], |_| {
            joined = Some((rig.follow(KEY, 1), rig.joining(1, || rig.call_many(&[KEY]))));
            ok([])
        });
        let (single, batch) = joined.unwrap();
        assert_eq!((results, batch.join()), (vec![Ok(None)], vec![Ok(None)]));
        rig.query().answer(1);
        Rig::expect(single, Ok(1));
    }
}

#[test]
fn a_partial_answer_is_handled_key_by_key() {
    let (cache, clock) = mocked(serving_stale);
    cache.insert(2, 2);
    clock.advance(TTL);
    let mut calls = Vec::new();
    let results = cache.get_or_load_many(&[1, 2, 3], |claimed| {
        calls.push(claimed);
        ok(HashMap::from([(1, 10), (99, 990)]))
    });
    assert_eq!((results, calls), (vec![Ok(Some(10)), Ok(None), Ok(None)], vec![vec![1, 2, 3]]));
    assert_eq!((cache.iter().collect::<Vec<_>>(), cache.len()), (vec![(1, 10)], 1));
}

#[test]
fn a_batch_with_nothing_to_load_calls_no_loader() {
    let (cache, _) = mocked(|cache| cache);
    cache.insert(1, 10);
    (0..2).for_each(|_| lease(&cache, 2).fail(Down));
    let never = |_| no_load().map(|_| []);
    assert_eq!(cache.get_or_load_many(&[1, 2], never), [Ok(Some(10)), failed()]);
    assert_eq!(cache.get_or_load_many(&[], never), []);
}

#[test]
fn a_bulk_loader_that_asks_for_one_of_its_keys_is_told_so() {
    let (cache, _) = mocked(|cache| cache);
    cache.get_or_load_many(&[1, 2], |_| {
        let inner = cache.get_or_load_many(&[2, 3], |keys| ok(keys.into_iter().map(|k| (k, k))));
        assert_eq!(inner, [Err(LoadError::Recursive), Ok(Some(3))]);
        ok([])
    });
    assert_eq!(cache.get(&3), Some(3));
}

#[test]
fn overlapping_batches_never_deadlock_and_load_each_key_once() {
    for cap in [1, 100] {
        let clock = herdless::MockClock::new();
        let cache = Cache::builder(10_000).max_concurrent_loads(cap).clock(clock).build().unwrap();
        let loaded = Mutex::new(Vec::new());
        let load = |keys: Vec<u32>| {
            loaded.lock().extend_from_slice(&keys);
            std::thread::yield_now();
            ok(keys.into_iter().map(|key| (key, key)))
        };
        race(4, |me| {
            let mut random = fastrand::Rng::with_seed(me.into());
            for first in (0..2_000).step_by(10) {
                let mut keys: Vec<u32> = (first..first + 20).collect();
                random.shuffle(&mut keys);
                let results = if me % 2 == 0 {
                    cache.get_or_load_many(&keys, load)
                } else {
                    block_on(cache.get_or_load_many_async(&keys, |keys| async { load(keys) }))
                };
                assert!(results.into_iter().eq(keys.into_iter().map(|key| Ok(Some(key)))));
            }
        });
        let mut loaded = loaded.into_inner();
        loaded.sort();
        assert!(loaded.into_iter().eq(0..2_010));
    }
}
