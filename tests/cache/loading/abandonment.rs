//! Who goes on with a load that was given up, and how soon.

use std::future::pending;

use futures::FutureExt;
use herdless::{Claim, LoadOptions};

use crate::support::*;

/// Gives up a load that somebody waits for.
pub fn abandon(cache: &Numbers, key: u32) {
    let (lease, _waiter) = (lease(cache, key), waiter(cache, key));
    drop(lease);
}

/// Cancels a call while its loader runs.
fn cancel_a_load(cache: &Numbers) {
    let before = cache.stats().abandoned_loads;
    assert_eq!(cache.get_or_load_async(&KEY, pending::<Result<u32, Down>>).now_or_never(), None);
    assert_eq!(cache.stats().abandoned_loads, before + 1, "the loader did not begin");
}

/// Which of the waiters with these timeouts runs the next loader.
fn successor(mode: Mode, timeouts: [u64; 4]) -> Vec<usize> {
    let rig = mode.rig(|cache| cache);
    let lease = lease(&rig.cache, KEY);
    let calls = timeouts.map(|timeout| {
        rig.joining(1, || rig.call_with(KEY, LoadOptions::new().timeout(secs(timeout))))
    });
    drop(lease);
    let query = rig.query();
    // A waiter that comes after the answer finds a fresh value, and has not loaded either.
    query.answer(1);
    let served = calls.map(|call| call.join().unwrap());
    assert_eq!(rig.queries(), 1);
    (0..4)
        .filter(|&n| served[n].source == herdless::Source::Loaded && !served[n].coalesced)
        .collect()
}

with_callers_loader! {
    fn the_waiter_with_most_time_left_is_the_successor(mode) {
        assert_eq!(successor(mode, [1, 4, 2, 3]), [1]);
        assert_eq!(successor(mode, [4, 3, 2, 1]), [0]);
    }

    fn among_equals_the_newest_waiter_is_the_successor(mode) {
        assert_eq!(successor(mode, [2, 2, 2, 1]), [2]);
    }

    fn a_bulk_call_waits_out_a_pause_and_loads_its_other_keys_first(mode) {
        let rig = mode.rig(|cache| cache);
        (0..2).for_each(|_| abandon(&rig.cache, KEY));
        let (call, other) = (rig.call_many(&[KEY, 1]), rig.query());
        assert_eq!(other.key, 1);
        rig.queueing(|| other.answer(10));
        rig.clock.advance(millis(50));
        rig.query().answer(70);
        assert_eq!(call.join(), [Ok(Some(70)), Ok(Some(10))]);
    }
}

with_every_call! {
    fn the_first_abandonment_causes_no_pause(mode) {
        let rig = mode.rig(|cache| cache);
        abandon(&rig.cache, KEY);
        rig.always(Reply::Value(1));
        rig.expect_all(KEY, 1, Ok(1));
    }
}

with_every_loader! {
    fn after_the_second_abandonment_callers_share_one_load_after_a_pause(mode) {
        let rig = mode.rig(|cache| cache);
        (0..2).for_each(|_| abandon(&rig.cache, KEY));
        let mut calls = vec![rig.queueing(|| rig.call(KEY))];
        rig.clock.advance(millis(37));
        calls.extend(rig.follow(KEY, 5));
        assert_eq!(rig.queries(), 0);
        rig.clock.advance(millis(13));
        rig.query().answer(1);
        Rig::expect(calls, Ok(1));
        assert_eq!(rig.queries(), 1);
    }
}

with_either_loader! {
    fn callers_take_a_stale_value_during_the_pause(mode) {
        let rig = mode.rig(serving_stale);
        rig.expire_a_value();
        (0..2).for_each(|_| cancel_a_load(&rig.cache));
        rig.expect_all(KEY, 5, Ok(1));
        assert_eq!(rig.queries(), 0);
    }
}

#[test]
fn the_pause_doubles_up_to_the_longest_and_a_value_ends_the_streak() {
    let (cache, clock) = mocked(|cache| cache.backoff(millis(100), millis(400)).ttl(NANO));
    cancel_a_load(&cache);
    for pause in [100, 200, 400, 400] {
        cancel_a_load(&cache);
        clock.advance(millis(pause * 3 / 4) - NANO);
        waiter(&cache, KEY);
        clock.advance(millis(pause / 4) + NANO);
    }
    assert_eq!(cache.get_or_load(&KEY, || ok(1)), Ok(1));
    clock.advance(NANO);
    cancel_a_load(&cache);
    assert!(matches!(cache.claim(&KEY), Claim::Lease(_)));
}

#[test]
fn without_backoff_there_is_no_pause() {
    let (cache, _clock) = mocked(|cache| cache.backoff(millis(0), millis(0)));
    (0..5).for_each(|_| cancel_a_load(&cache));
}

#[test]
fn an_heir_that_is_never_polled_holds_the_others_up_only_briefly() {
    let (cache, clock) = mocked(|cache| cache);
    let lease = lease(&cache, KEY);
    let [mut older, mut successor] = [1, 2]
        .map(|value| Box::pin(cache.get_or_load_async(&KEY, move || async move { ok(value) })));
    assert_eq!(((&mut older).now_or_never(), (&mut successor).now_or_never()), (None, None));
    drop(lease);
    assert_eq!((&mut older).now_or_never(), None);
    clock.advance(millis(50));
    assert_eq!((older.now_or_never(), successor.now_or_never()), (Some(Ok(1)), Some(Ok(1))));
}
