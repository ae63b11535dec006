//! When values end.

use std::time::Duration;

use herdless::{Cache, Item, MockClock, Update};

use crate::support::*;

#[test]
fn a_ttl_runs_from_each_write_and_no_read_sees_past_it() {
    let (cache, clock) = mocked(serving_stale);
    cache.insert(KEY, 1);
    clock.advance(secs(59));
    cache.insert(KEY, 2);
    lasts(&cache, &clock, TTL);
    assert_eq!((cache.get(&KEY), cache.peek(&KEY), cache.read(&KEY, |v| *v)), (None, None, None));
    assert_eq!((cache.pin().get(&KEY), cache.get_many(&[KEY])), (None, vec![None]));
    assert_eq!((cache.iter().count(), cache.remove(&KEY)), (0, None));
}

#[test]
fn an_entrys_own_ttl_may_be_shorter_or_longer_and_ends_with_it() {
    let (cache, clock) = mocked(|cache| cache.ttl(TTL));
    for own in [secs(1), secs(3600)] {
        cache.insert(KEY, 1);
        cache.insert_with_ttl(KEY, 1, own);
        lasts(&cache, &clock, own);
        cache.insert_with_ttl(KEY, 1, own);
        cache.insert(KEY, 1);
        lasts(&cache, &clock, TTL);
    }
}

#[test]
fn a_ttl_is_computed_from_the_value_however_it_is_stored() {
    let (cache, clock) = mocked(|cache| {
        cache.ttl(TTL).ttl_from(|_, value| (*value > 0).then(|| secs((*value).into())))
    });
    let stores: [fn(&Numbers); 6] = [
        |cache| cache.insert(KEY, 9),
        |cache| until("the lock", || cache.try_insert(KEY, 9).is_ok()),
        |cache| _ = cache.insert_if_absent(KEY, 9),
        |cache| _ = cache.update(KEY, |_| Update::Set(9)),
        |cache| _ = cache.get_or_load(&KEY, || ok(9)),
        |cache| _ = cache.get_or_load_many(&[KEY], |_| ok([(KEY, 9)])),
    ];
    for store in stores {
        store(&cache);
        lasts(&cache, &clock, secs(9));
    }
    cache.insert(KEY, 0);
    lasts(&cache, &clock, TTL);
    cache.insert_with_ttl(KEY, 9, secs(2));
    lasts(&cache, &clock, secs(2));
}

#[test]
fn each_kind_of_read_postpones_idleness() {
    let (cache, clock) = mocked(|cache| cache.time_to_idle(secs(10)));
    let reads: [fn(&Numbers) -> Option<u32>; 5] = [
        |cache| cache.get(&KEY),
        |cache| cache.read(&KEY, |value| *value),
        |cache| cache.pin().get(&KEY).copied(),
        |cache| cache.get_many(&[KEY])[0],
        |cache| cache.get_or_load(&KEY, no_load).ok(),
    ];
    cache.insert(KEY, 1);
    for read in reads {
        clock.advance(secs(9));
        cache.maintain();
        assert_eq!(read(&cache), Some(1));
    }
    clock.advance(secs(9));
    assert_eq!((cache.peek(&KEY), cache.iter().count()), (Some(1), 1));
    lasts(&cache, &clock, secs(1));
    cache.maintain();
    assert!(cache.is_empty());
}

#[test]
fn reads_do_not_outlast_the_ttl_and_idleness_ends_the_stale_windows() {
    let (cache, clock) = mocked(|cache| cache.ttl(secs(15)).time_to_idle(secs(10)));
    cache.insert(KEY, 1);
    clock.advance(secs(9));
    cache.get(&KEY);
    lasts(&cache, &clock, secs(6));

    let (cache, clock) = mocked(|cache| serving_stale(cache).time_to_idle(secs(10)));
    cache.insert(KEY, 1);
    clock.advance(secs(10));
    assert_eq!(cache.get_or_load(&KEY, || Err(Down)), failed());
}

/// How many of 10,000 values are fresh at each of these seconds.
fn fresh_at<const N: usize>(store: fn(&Numbers, u32), times: [u64; N]) -> [usize; N] {
    fastrand::seed(1);
    let clock = MockClock::new();
    let builder = Cache::builder(10_000).ttl(secs(100)).jitter(0.1);
    let cache = builder.ttl_from(|_, value| (*value == 1).then_some(secs(100)));
    let cache = cache.clock(clock.clone()).build().unwrap();
    (0..10_000).for_each(|key| store(&cache, key));
    let mut now = 0;
    times.map(|time| {
        clock.advance(secs(time - std::mem::replace(&mut now, time)));
        cache.iter().count()
    })
}

#[test]
fn jitter_spreads_expiry_evenly_around_the_ttl() {
    let fresh = fresh_at(|cache, key| cache.insert(key, 0), [89, 95, 100, 105, 110]);
    assert_eq!((fresh[0], fresh[4]), (10_000, 0));
    for (fresh, expected) in fresh[1..4].iter().zip([7_500, 5_000, 2_500]) {
        assert!(fresh.abs_diff(expected) < 250, "{fresh}, not {expected}");
    }
}

#[test]
fn jitter_never_lengthens_a_ttl_given_for_one_entry() {
    let stores: [fn(&Numbers, u32); 3] = [
        |cache, key| cache.insert_with_ttl(key, 0, secs(100)),
        |cache, key| _ = lease(cache, key).publish(Item::new(0).ttl(secs(100))),
        |cache, key| cache.insert(key, 1),
    ];
    for store in stores {
        let [before, between, after] = fresh_at(store, [89, 95, 100]);
        assert_eq!((before, after), (10_000, 0));
        assert!(between.abs_diff(5_000) < 250);
    }
}

#[test]
fn upkeep_removes_a_value_after_its_last_window_and_not_before() {
    let (cache, clock) = mocked(|cache| serving_stale(cache).stale_if_error(secs(40)));
    (0..50).for_each(|key| cache.insert(key, 1));
    cache.insert_with_ttl(0, 1, Duration::MAX);
    cache.insert_item(1, Item::new(1).stale_if_error(secs(0)));
    let _ = cache.get_or_load_with(&2, herdless::LoadOptions::new().reload(), |_| Err(Down));
    for (step, left) in [(TTL + WINDOW - NANO, 50), (NANO, 49), (WINDOW - NANO, 49), (NANO, 1)] {
        clock.advance(step);
        cache.maintain();
        assert_eq!(cache.len(), left);
    }
    assert_eq!(cache.stats().expiries, 49);
}

#[test]
fn a_value_that_expired_during_a_load_goes_once_the_load_is_given_up() {
    let (cache, clock) = mocked(serving_stale);
    cache.insert(KEY, 1);
    clock.advance(TTL);
    let refresh = lease(&cache, KEY);
    clock.advance(WINDOW);
    cache.maintain();
    drop(refresh);
    cache.maintain();
    assert!(cache.is_empty());
}
