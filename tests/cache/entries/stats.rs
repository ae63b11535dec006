//! The counts.

use herdless::{Cache, LoadOptions, Stats};

use crate::support::*;

fn reads(stats: Stats) -> (u64, u64, u64) {
    (stats.hits, stats.stale_hits, stats.misses)
}

with_every_loader! {
    fn a_call_that_waits_twice_counts_once(mode) {
        let rig = mode.rig(|cache| cache.count_hits(true));
        let held = lease(&rig.cache, KEY);
        let waiters = rig.follow(KEY, 5);
        drop(held);
        rig.query().answer(1);
        Rig::expect(waiters, Ok(1));
        let stats = rig.cache.stats();
        assert_eq!((reads(stats), stats.coalesced), ((0, 0, 6), 5));
        assert_eq!((stats.loads, stats.loads_in_flight, stats.load_failures), (2, 0, 0));
    }
}

with_either_loader! {
    fn each_loading_call_counts_as_one_read(mode) {
        let rig = mode.rig(|cache| serving_stale(cache).count_hits(true));
        let (leader, query) = rig.lead(KEY);
        let waiters = rig.follow(KEY, 3);
        assert_eq!(rig.cache.stats().loads_in_flight, 1);
        rig.clock.advance(millis(40));
        query.answer(1);
        Rig::expect(waiters.into_iter().chain([leader]), Ok(1));
        rig.call(KEY).join().unwrap();
        rig.call_with(KEY, LoadOptions::new()).join().unwrap();
        assert_eq!(reads(rig.cache.stats()), (2, 0, 4));

        rig.clock.advance(TTL);
        let (leader, query) = rig.lead(KEY);
        rig.expect_all(KEY, 2, Ok(1));
        rig.clock.advance(millis(2));
        query.fail();
        leader.join().unwrap();
        rig.settle();
        let stats = rig.cache.stats();
        assert_eq!(reads(stats), if mode.owns_loader { (2, 3, 4) } else { (2, 2, 5) });
        assert_eq!((stats.loads, stats.load_time, stats.coalesced), (2, millis(42), 3));
        assert_eq!((stats.load_failures, stats.refresh_failures), (1, 1));
    }
}

#[test]
fn reads_are_counted_only_on_request_and_peeks_never() {
    for counts in [false, true] {
        let (cache, _) = mocked(|cache| cache.count_hits(counts));
        cache.insert(KEY, 1);
        for key in [KEY, 0] {
            cache.get(&key);
            cache.read(&key, |_| ());
            cache.pin().get(&key);
            cache.get_many(&[key, key]);
            cache.peek(&key);
            cache.contains_key(&key);
        }
        assert_eq!(reads(cache.stats()), if counts { (5, 0, 5) } else { (0, 0, 0) });
    }
    assert_eq!(Cache::<u32, u32>::new(1).stats(), Stats::default());
}

#[test]
fn no_count_is_lost_between_threads_or_when_they_exit() {
    let (cache, _) = mocked(|cache| cache.count_hits(true));
    cache.insert(KEY, 1);
    for _ in 0..3 {
        race(100, |_| (0..200).for_each(|n| _ = cache.get(&(KEY + n % 2))));
    }
    assert_eq!(reads(cache.stats()), (30_000, 0, 30_000));
}

#[test]
fn a_bulk_load_counts_once_for_each_key() {
    let (cache, _) = mocked(|cache| cache.count_hits(true));
    cache.insert(0, 0);
    cache.get_or_load_many(&[0, 1, 2], |_| ok([(1, 1)]));
    let stats = cache.stats();
    assert_eq!((reads(stats), stats.loads, stats.loads_in_flight), ((1, 0, 2), 2, 0));
}
