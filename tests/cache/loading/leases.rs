//! Loads that hang or are cancelled, and who takes them over.

use futures::FutureExt;
use herdless::{Cache, LoadError};

use crate::support::*;

with_every_call! {
    fn one_of_five_hundred_waiters_takes_over_a_hung_load(mode) {
        let rig = mode.rig(|cache| cache);
        let (leader, hung) = rig.lead(KEY);
        let waiters = rig.follow(KEY, 499);
        rig.clock.advance(DEFAULT_LEASE - NANO);
        waiter(&rig.cache, KEY);
        rig.clock.advance(NANO);
        rig.query().answer(2);
        Rig::expect(waiters, Ok(2));

        hung.answer(1);
        // A caller of a cache-owned loader is one more waiter.
        assert_eq!(leader.join(), Ok(if mode.owns_loader { 2 } else { 1 }));
        rig.settle();
        let stats = rig.cache.stats();
        assert_eq!((rig.cache.get(&KEY), rig.queries()), (Some(2), 2));
        assert_eq!((stats.takeovers, stats.fenced), (1, 1));
    }

    fn a_hung_refresh_is_taken_over_while_the_others_take_the_old_value(mode) {
        let rig = mode.rig(serving_stale);
        rig.expire_a_value();
        let (_first, _hung) = rig.lead(KEY);
        rig.clock.advance(DEFAULT_LEASE);
        let (_second, query) = rig.lead(KEY);
        rig.expect_all(KEY, 8, Ok(1));
        query.answer(2);
        until("the new value", || rig.cache.get(&KEY) == Some(2));
    }

    fn a_dropped_lease_passes_to_one_waiter_at_once(mode) {
        let rig = mode.rig(|cache| cache);
        let held = lease(&rig.cache, KEY);
        let waiters = rig.follow(KEY, 50);
        drop(held);
        rig.query().answer(1);
        Rig::expect(waiters, Ok(1));
        assert_eq!(rig.queries(), 1);
    }
}

with_every_loader! {
    fn a_waiter_gives_up_after_the_wait_timeout(mode) {
        let rig = mode.rig(|cache| cache.wait_timeout(secs(2)));
        let held = lease(&rig.cache, KEY);
        let early = rig.follow(KEY, 4);
        rig.clock.advance(NANO);
        let late = rig.follow(KEY, 4);
        rig.clock.advance(secs(2) - NANO);
        Rig::expect(early, Err(LoadError::Timeout));
        assert!(held.publish(1));
        Rig::expect(late, Ok(1));
        assert_eq!((rig.cache.stats().timeouts, rig.queries()), (4, 0));
    }
}

with_callers_loader! {
    fn a_late_result_that_nobody_took_over_is_stored(mode) {
        let rig = mode.rig(|cache| cache.ttl(TTL));
        let (leader, slow) = rig.lead(KEY);
        rig.clock.advance(secs(3600));
        rig.cache.maintain();
        slow.answer(1);
        assert_eq!((leader.join(), rig.cache.get(&KEY)), (Ok(1), Some(1)));
    }
}

in_modes! {
    [tokio: Tokio Own, futures: Futures Own];

    fn each_cancelled_leader_hands_its_load_to_one_waiter(mode) {
        let rig = mode.rig(|cache| cache);
        let (mut leader, mut query) = rig.lead(KEY);
        for _ in 0..3 {
            let successor = rig.follow(KEY, 1).remove(0);
            leader.cancel();
            assert!(query.is_cancelled());
            // Only the first is handed on without a pause.
            until("a load or a pause", || rig.cache.stats().loads_in_flight + rig.cache.stats().loads_queued > 0);
            rig.clock.advance(millis(400));
            (leader, query) = (successor, rig.query());
        }
        let waiters = rig.follow(KEY, 100);
        rig.queueing(|| leader.cancel());
        rig.clock.advance(millis(400));
        rig.query().answer(1);
        Rig::expect(waiters, Ok(1));
        assert_eq!((rig.queries(), rig.cache.stats().load_failures), (5, 0));
    }

    fn a_cancelled_waiter_disturbs_nobody(mode) {
        let rig = mode.rig(|cache| cache);
        let (leader, query) = rig.lead(KEY);
        let (cancelled, kept) = (rig.follow(KEY, 10), rig.follow(KEY, 10));
        cancelled.into_iter().for_each(Call::cancel);
        query.answer(1);
        Rig::expect(kept.into_iter().chain([leader]), Ok(1));
        assert_eq!(rig.queries(), 1);
    }

    fn a_cancelled_refresh_leaves_the_old_value(mode) {
        let rig = mode.rig(serving_stale);
        rig.expire_a_value();
        let (leader, _query) = rig.lead(KEY);
        leader.cancel();
        let (_next, _query) = rig.lead(KEY);
        assert_eq!(rig.call(KEY).join(), Ok(1));
    }
}

#[test]
fn a_waiter_cancelled_as_it_is_woken_does_not_strand_the_others() {
    let cache = Cache::new(10);
    let held = lease(&cache, KEY);
    let [mut first, mut second] = [1, 2]
        .map(|value| Box::pin(cache.get_or_load_async(&KEY, move || async move { ok(value) })));
    assert!((&mut first).now_or_never().is_none() && (&mut second).now_or_never().is_none());
    drop(held);
    drop(first);
    assert_eq!(second.now_or_never(), Some(Ok(2)));
}

#[test]
fn a_future_that_is_never_polled_claims_nothing() {
    let cache = Cache::new(10);
    let _idle = cache.get_or_load_async(&KEY, || async { no_load() });
    assert!(lease(&cache, KEY).publish(1));
}

#[test]
fn each_takeover_doubles_the_lease_until_a_load_succeeds() {
    let (cache, clock) = mocked(|cache| cache.lease(secs(1)));
    let mut holders = vec![lease(&cache, KEY)];
    for length in [1, 2, 4, 8] {
        clock.advance(secs(length) - NANO);
        waiter(&cache, KEY);
        clock.advance(NANO);
        holders.push(lease(&cache, KEY));
    }
    let stored: Vec<_> = holders.into_iter().map(|holder| holder.publish(1)).collect();
    assert_eq!(stored, [true; 5]);

    cache.mark_stale(&KEY);
    let _hung = lease(&cache, KEY);
    clock.advance(secs(1));
    drop(lease(&cache, KEY));
}
