//! Settings that are wrong, and settings at their extremes.

use std::time::Duration;

use herdless::{Cache, Clock, Item, LoadError, LoadOptions, Loader, MockClock};

use crate::support::*;

#[test]
fn a_bad_setting_is_named_with_its_range() {
    type Case = (fn(Builder) -> Builder, &'static str);
    let cases: [Case; 9] = [
        (|c| c.jitter(10.0), "jitter must be at least 0 and less than 1, not 10.0"),
        (|c| c.jitter(-0.1), "jitter must be at least 0 and less than 1, not -0.1"),
        (|c| c.jitter(f64::NAN), "jitter must be at least 0 and less than 1, not NaN"),
        (|c| c.refresh_ahead(1.0), "refresh_ahead must be at least 0 and less than 1, not 1.0"),
        (
            |c| c.refresh_ahead(f64::NAN),
            "refresh_ahead must be at least 0 and less than 1, not NaN",
        ),
        (|c| c.early_refresh(-1.0), "early_refresh must be finite and at least 0, not -1.0"),
        (
            |c| c.early_refresh(f64::INFINITY),
            "early_refresh must be finite and at least 0, not inf",
        ),
        (|c| c.max_concurrent_loads(0), "max_concurrent_loads must be at least 1, not 0"),
        (
            |c| c.backoff(secs(2), secs(1)),
            "backoff must be a first pause no longer than the longest, not [2s, 1s]",
        ),
    ];
    for (setting, message) in cases {
        assert_eq!(setting(Cache::builder(1)).build().unwrap_err().to_string(), message);
        let loader = Loader::blocking(|_, _| ok(Item::new(0)));
        let error = setting(Cache::builder(1)).build_loading(loader).unwrap_err();
        assert_eq!(anyhow::Error::from(error).to_string(), message);
    }
}

const EXTREMES: [Duration; 3] = [Duration::ZERO, NANO, Duration::MAX];

/// Every mixture of the extremes for the settings that are added to one another.
#[test]
fn any_durations_work_together() {
    for mixture in 0..3usize.pow(5) {
        let [ttl, revalidate, if_error, idle, waits] =
            [0, 1, 2, 3, 4].map(|place| EXTREMES[mixture / 3usize.pow(place) % 3]);
        let share = if mixture % 2 == 0 { 0.0 } else { 0.999 };
        let (cache, clock) = mocked(|cache| {
            let cache = cache.ttl(ttl).stale_while_revalidate(revalidate).stale_if_error(if_error);
            let cache = cache.lease(waits).wait_timeout(waits).backoff(waits, waits);
            let cache = cache.jitter(share).refresh_ahead(share).early_refresh(share * f64::MAX);
            if idle == NANO { cache } else { cache.time_to_idle(idle) }
        });
        let lasts = ttl == Duration::MAX && !idle.is_zero();
        for step in [secs(1), Duration::MAX, Duration::MAX] {
            cache.invalidate_all();
            assert_eq!(cache.get_or_load(&0, || ok(1)), Ok(1));
            let slow = lease(&cache, 1);
            (0..2).for_each(|_| lease(&cache, 2).fail(Down));
            clock.advance(step);
            assert!(slow.renew() && slow.publish(Item::new(1).ttl(ttl).stale_if_error(waits)));
            cache.maintain();
            if step == secs(1) || lasts {
                assert_eq!(cache.contains_key(&0), lasts, "mixture {mixture}");
            }
        }
    }
}

#[test]
fn a_ttl_of_zero_is_never_fresh_but_has_its_window() {
    let (cache, clock) = mocked(|cache| cache.ttl(Duration::ZERO).stale_if_error(WINDOW));
    cache.insert(KEY, 1);
    assert_eq!((cache.get(&KEY), cache.get_or_load(&KEY, || ok(2))), (None, Ok(2)));
    assert_eq!(cache.get_or_load(&KEY, || Err(Down)), Ok(2));
    clock.advance(WINDOW);
    assert_eq!(cache.get_or_load(&KEY, || Err(Down)), failed());

    for clock in [Clock::coarse(), Clock::precise(), MockClock::new().into()] {
        let cache = Cache::builder(10).clock(clock).build().unwrap();
        cache.insert(KEY, 1);
        cache.insert_with_ttl(KEY, 2, Duration::ZERO);
        assert_eq!(cache.get(&KEY), None);
    }
}

with_every_loader! {
    fn the_longest_waits_work_on_a_real_clock(mode) {
        let forever = Duration::MAX;
        let rig = mode.rig(|cache| {
            let cache = cache.clock(Clock::coarse()).ttl(forever).lease(forever);
            cache.wait_timeout(forever).max_concurrent_loads(usize::MAX).max_queued_loads(usize::MAX)
        });
        let options = LoadOptions::new().timeout(forever).soft_timeout(forever);
        let (leader, query) = (rig.call_with(KEY, options), rig.query());
        let follower = rig.joining(1, || rig.call_with(KEY, options));
        let plain = rig.follow(KEY, 2);
        query.answer(1);
        Rig::expect(plain, Ok(1));
        assert_eq!((leader.join().unwrap().value, follower.join().unwrap().value), (1, 1));
    }
}

with_either_loader! {
    fn a_wait_timeout_of_zero_never_waits_but_still_loads(mode) {
        let rig = mode.rig(|cache| cache.wait_timeout(Duration::ZERO));
        let (_leader, query) = rig.lead(KEY);
        rig.expect_all(KEY, 4, Err(LoadError::Timeout));
        query.answer(1);
        rig.settle();
        assert_eq!(rig.call(KEY).join(), Ok(1));
    }
}

#[test]
fn a_lease_of_zero_still_doubles_until_a_load_can_finish() {
    let (cache, clock) = mocked(|cache| cache.lease(Duration::ZERO));
    let _first = lease(&cache, KEY);
    clock.advance(millis(1));
    let second = lease(&cache, KEY);
    clock.advance(millis(1));
    waiter(&cache, KEY);
    assert!(second.publish(1));
}

#[test]
fn a_capacity_of_zero_keeps_nothing_and_still_answers() {
    let cache = Cache::new(0);
    cache.insert(0, 1);
    assert_eq!(cache.try_insert(1, 1), Ok(()));
    assert_eq!(cache.get_or_load(&2, || ok(2)), Ok(2));
    assert_eq!(cache.get_or_load_many(&[3], |_| ok([(3, 3)])), [Ok(Some(3))]);
    assert_eq!((cache.len(), cache.weight(), cache.iter().count()), (0, 0, 0));
}

#[test]
fn the_largest_capacity_takes_the_heaviest_values() {
    let cache = Cache::builder(u64::MAX).weigher(|_, _| u32::MAX).build().unwrap();
    (0..1_000).for_each(|key| cache.insert(key, ()));
    cache.invalidate(&0);
    cache.maintain();
    assert_eq!((cache.len(), cache.weight()), (999, 999 * u64::from(u32::MAX)));
    assert_eq!(cache.capacity(), u64::MAX);
}
