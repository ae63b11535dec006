//! Replacing a value while callers go on taking the old one.

use herdless::{Cache, Claim, Item, LoadError, LoadOptions, MockClock, Source};

use crate::support::*;

with_every_call! {
    fn one_caller_reloads_a_stale_key_and_nobody_else_waits(mode) {
        let rig = mode.rig(serving_stale);
        rig.expire_a_value();
        let (leader, query) = rig.lead(KEY);
        rig.expect_all(KEY, 499, Ok(1));
        assert_eq!(rig.cache.get(&KEY), None);
        query.answer(2);
        assert_eq!(leader.join(), Ok(if mode.owns_loader { 1 } else { 2 }));
        rig.settle();
        assert_eq!((rig.call(KEY).join(), rig.queries()), (Ok(2), 1));
    }

    fn refresh_ahead_reloads_a_value_that_is_still_fresh(mode) {
        let rig = mode.rig(|cache| cache.ttl(TTL).refresh_ahead(0.25));
        rig.cache.insert(KEY, 1);
        rig.clock.advance(secs(45) - NANO);
        assert_eq!((rig.call(KEY).join(), rig.queries()), (Ok(1), 0));
        rig.clock.advance(NANO);
        assert_eq!((rig.cache.get(&KEY), rig.cache.stats().loads), (Some(1), 0));

        let (leader, query) = rig.lead(KEY);
        let strict = rig.call_with(KEY, LoadOptions::new().fresh_only()).join().unwrap();
        assert_eq!((strict.value, strict.source, rig.cache.get(&KEY)), (1, Source::Fresh, Some(1)));
        query.answer(2);
        leader.join().unwrap();
        rig.settle();
        rig.clock.advance(TTL - NANO);
        assert_eq!(rig.cache.get(&KEY), Some(2));
    }

    fn a_key_marked_stale_is_served_while_one_caller_reloads(mode) {
        let rig = mode.rig(|cache| cache);
        assert!(!rig.cache.mark_stale(&KEY));
        rig.cache.insert(KEY, 1);
        assert!(rig.cache.mark_stale(&KEY));
        assert_eq!(rig.cache.get(&KEY), None);
        let (_leader, query) = rig.lead(KEY);
        rig.expect_all(KEY, 8, Ok(1));
        query.answer(2);
        rig.settle();
        assert_eq!((rig.cache.get(&KEY), rig.queries()), (Some(2), 1));
    }
}

with_either_loader! {
    fn a_hung_refresh_does_not_extend_the_window(mode) {
        let rig = mode.rig(|cache| serving_stale(cache).lease(secs(3600)));
        rig.expire_a_value();
        let (_leader, query) = rig.lead(KEY);
        rig.clock.advance(WINDOW - NANO);
        assert_eq!(rig.call(KEY).join(), Ok(1));
        rig.clock.advance(NANO);
        let impatient = rig.follow(KEY, 4);
        rig.clock.advance(secs(30));
        Rig::expect(impatient, Err(LoadError::Timeout));

        rig.cache.maintain();
        let patient = rig.follow(KEY, 4);
        query.answer(2);
        Rig::expect(patient, Ok(2));
        assert_eq!(rig.cache.get(&KEY), Some(2));
    }

    fn the_loader_sees_the_old_value_and_may_call_it_unchanged(mode) {
        let rig = mode.rig(|cache| cache.ttl(TTL).stale_if_error(WINDOW));
        rig.cache.insert_item(KEY, Item::new(1).tag("kept"));
        rig.clock.advance(TTL + secs(1));
        let (call, mut query) = (rig.call_with(KEY, LoadOptions::new()), rig.query());
        let previous = query.previous.take().unwrap();
        assert_eq!((*previous.value(), previous.age()), (1, TTL + secs(1)));
        query.reply(Reply::Item(previous.unchanged()));
        assert_eq!(call.join().unwrap().value, 1);

        rig.clock.advance(TTL - NANO);
        assert_eq!(rig.cache.get(&KEY), Some(1));
        rig.cache.invalidate_tag("kept");
        assert_eq!(rig.cache.get(&KEY), None);
    }

    fn a_loader_may_give_a_value_its_own_ttl_and_windows(mode) {
        let rig = mode.rig(serving_stale);
        let item = Item::new(1).ttl(secs(1)).stale_while_revalidate(secs(1)).stale_if_error(secs(2));
        rig.always(Reply::Item(item));
        rig.call_with(KEY, LoadOptions::new()).join().unwrap();
        rig.always(Reply::Fail);

        rig.clock.advance(secs(1));
        assert_eq!(rig.cache.get(&KEY), None);
        let refresh = lease(&rig.cache, KEY);
        assert!(matches!(rig.cache.claim(&KEY), Claim::Stale(1)));
        rig.clock.advance(secs(1));
        waiter(&rig.cache, KEY);
        drop(refresh);
        assert_eq!(rig.call(KEY).join(), Ok(1));
        rig.clock.advance(secs(1));
        assert_eq!(rig.call(KEY).join(), failed());
    }
}

#[test]
fn marking_a_key_stale_does_not_lengthen_its_life() {
    let (cache, clock) = mocked(serving_stale);
    cache.insert(KEY, 1);
    clock.advance(TTL + WINDOW - NANO);
    assert!(cache.mark_stale(&KEY));
    clock.advance(NANO);
    assert!(!cache.mark_stale(&KEY));
    assert_eq!(cache.get_or_load(&KEY, || Err(Down)), failed());
}

#[test]
fn refresh_ahead_is_a_share_of_each_entrys_own_ttl() {
    let (cache, clock) = mocked(|cache| cache.ttl(TTL).refresh_ahead(0.5));
    cache.insert_with_ttl(KEY, 1, secs(10));
    clock.advance(secs(5) - NANO);
    assert_eq!(cache.get_or_load(&KEY, no_load), Ok(1));
    clock.advance(NANO);
    assert_eq!(cache.get_or_load(&KEY, || ok(2)), Ok(2));
}

/// The share of keys that one call each refreshes, with so long `left` of their TTL.
fn share_refreshed_early(load_time: std::time::Duration, left: std::time::Duration) -> f64 {
    const KEYS: u32 = 4_000;
    let clock = MockClock::new();
    let builder = Cache::builder(KEYS.into()).ttl(TTL).early_refresh(1.0).lease(TTL);
    let cache = builder.clock(clock.clone()).build().unwrap();
    let leases: Vec<_> = (0..KEYS).map(|key| lease(&cache, key)).collect();
    clock.advance(load_time);
    leases.into_iter().for_each(|lease| assert!(lease.publish(0)));
    clock.advance(TTL - left);
    let refreshed: u32 = (0..KEYS).map(|key| cache.get_or_load(&key, || ok(1)).unwrap()).sum();
    f64::from(refreshed) / f64::from(KEYS)
}

#[test]
fn early_refresh_grows_likelier_with_the_load_time_and_as_expiry_nears() {
    fastrand::seed(1);
    for (load_time, left) in [(1, 3), (1, 1), (4, 1)] {
        let expected = (-f64::from(left) / f64::from(load_time)).exp();
        let share = share_refreshed_early(secs(1) * load_time, secs(1) * left);
        assert!((share - expected).abs() < 0.03, "{share}, not {expected}");
    }
    assert_eq!(share_refreshed_early(secs(50), TTL / 2 + NANO), 0.0);
}

#[test]
fn early_refresh_costs_an_ordinary_hit_no_random_draw() {
    let (cache, clock) = mocked(|cache| cache.ttl(TTL).early_refresh(1.0));
    let load = lease(&cache, KEY);
    clock.advance(secs(1));
    load.publish(1);
    let hit_draws = || {
        let seed = fastrand::get_seed();
        cache.get_or_load(&KEY, || ok(1)).unwrap();
        fastrand::get_seed() != seed
    };
    clock.advance(secs(40));
    assert!(!hit_draws());
    clock.advance(secs(10));
    assert!(hit_draws());
}

#[test]
fn early_refresh_goes_by_the_ttl_and_not_by_the_idle_time() {
    let clock = MockClock::new();
    let builder = Cache::builder(1).ttl(secs(3600)).time_to_idle(secs(10));
    let cache = builder.early_refresh(1.0).clock(clock.clone()).build().unwrap();
    for _ in 0..100 {
        let slow_load = || {
            clock.advance(secs(4));
            Ok::<_, ()>(())
        };
        cache.get_or_load(&1, slow_load).unwrap();
        clock.advance(secs(9));
    }
    assert_eq!(cache.stats().loads, 1);
}
