//! How the places under the load cap are shared between keys.

use std::future::pending;

use allocation_counter::measure;
use futures::FutureExt;
use herdless::LoadOptions;

use crate::support::*;

with_every_loader! {
    fn a_caller_with_a_stale_value_does_not_wait_for_a_hung_refresh(mode) {
        let rig = mode.rig(|cache| serving_stale(cache).max_concurrent_loads(2));
        rig.expire_a_value();
        let _hung = rig.lead(KEY);
        rig.clock.advance(DEFAULT_LEASE);
        rig.expect_all(KEY, 3, Ok(1));
        assert_eq!(rig.queries(), 1);
    }

    fn a_hot_key_is_refreshed_though_cold_keys_keep_the_cap_full(mode) {
        let (rig, queued) = with_a_permit_kept_for_a_refresh(mode);
        let (_, refresh) = rig.lead(KEY);
        refresh.answer(2);
        rig.query().answer(20);
        assert_eq!(queued.join(), Ok(20));
        until("the refresh", || rig.cache.get(&KEY) == Some(2));
    }

    fn a_permit_that_was_kept_in_vain_goes_back_to_the_queue(mode) {
        let (rig, queued) = with_a_permit_kept_for_a_refresh(mode);
        assert_eq!(rig.queries(), 1);
        rig.clock.advance(millis(100));
        rig.query().answer(20);
        assert_eq!(queued.join(), Ok(20));
    }
}

with_either_loader! {
    fn one_keys_hung_loads_take_at_most_half_of_the_cap(mode) {
        for (cap, share) in [(2, 1), (3, 1), (4, 2), (6, 3)] {
            let rig = mode.rig(|cache| cache.max_concurrent_loads(cap).wait_timeout(secs(3600)));
            let mut hung = Vec::new();
            for takeovers in 0..share {
                // A caller that waits would take the lease over by itself.
                let (call, query) = (rig.call_with(KEY, briefly(mode)), rig.query());
                rig.clock.advance(secs(1));
                if mode.owns_loader {
                    assert!(call.join().is_err());
                }
                rig.clock.advance(DEFAULT_LEASE * (1 << takeovers));
                hung.push(query);
            }
            let waiting = rig.queueing(|| rig.call(KEY));
            let _others: Vec<_> = (share..cap).map(|key| rig.lead(100 + key as u32)).collect();
            hung.pop().unwrap().fail();
            rig.query().answer(2);
            assert_eq!(waiting.join(), Ok(2));
        }
    }
}

/// The only permit has come free. `KEY` is stale and hot, and the call for another key is queued.
fn with_a_permit_kept_for_a_refresh(mode: Mode) -> (Rig, Call<Value>) {
    let rig = mode.rig(|cache| serving_stale(cache).max_concurrent_loads(1));
    rig.expire_a_value();
    rig.clock.advance(secs(1));
    let (cold, query) = rig.lead(1);
    let queued = rig.queueing(|| rig.call(2));
    (0..2).for_each(|_| rig.expect_all(KEY, 1, Ok(1)));
    query.answer(10);
    assert_eq!(cold.join(), Ok(10));
    (rig, queued)
}

/// Gives up on a background load after a second. A caller's own loader is not to be cancelled.
fn briefly(mode: Mode) -> LoadOptions {
    if mode.owns_loader { LoadOptions::new().timeout(secs(1)) } else { LoadOptions::new() }
}

with_callers_loader! {
    fn a_bulk_call_with_a_stale_value_does_not_wait_for_a_hung_refresh(mode) {
        let rig = mode.rig(|cache| serving_stale(cache).max_concurrent_loads(2));
        rig.expire_a_value();
        let _hung = rig.lead(KEY);
        rig.clock.advance(DEFAULT_LEASE);
        assert_eq!(rig.call_many(&[KEY]).join(), [Ok(Some(1))]);
    }
}

#[test]
fn a_soft_timeout_goes_on_waiting_if_the_old_value_has_gone_idle() {
    let (cache, clock) =
        mocked(|cache| serving_stale(cache).time_to_idle(TTL + secs(1)).max_concurrent_loads(1));
    cache.insert(KEY, 1);
    clock.advance(TTL);
    let mut running = Box::pin(cache.get_or_load_async(&1, pending::<Result<u32, Down>>));
    let soft = LoadOptions::new().soft_timeout(secs(2));
    let mut call = Box::pin(cache.get_or_load_with_async(&KEY, soft, |_| async { ok(5.into()) }));
    assert_eq!(((&mut running).now_or_never(), (&mut call).now_or_never()), (None, None));
    clock.advance(secs(2));
    // Each claim allocates, so this shows a call that claims in a loop.
    assert!(measure(|| assert_eq!((&mut call).now_or_never(), None)).count_total < 100);
    drop(running);
    assert_eq!(call.now_or_never().unwrap().unwrap().value, 5);
}
