//! The real clocks and background threads. Each test waits for an event and then
//! checks that it did not come early, so a slow machine cannot fail it.

use std::sync::Arc;
use std::time::Instant;

use herdless::{Cache, Clock, LoadError, LoadOptions};

use crate::support::*;

/// Less than the 30 ms that each test sets, for the difference between two clocks.
const SOONEST: std::time::Duration = millis(29);

#[test]
fn values_expire_on_both_clocks() {
    for (clock, is_precise) in [(Clock::coarse(), false), (Clock::precise(), true)] {
        let cache = Cache::builder(10).ttl(millis(30)).clock(clock).build().unwrap();
        let start = Instant::now();
        cache.insert(KEY, 1);
        until("the value to expire", || cache.get(&KEY).is_none());
        // The coarse clock may stamp a value with a tick that lags.
        assert!(!is_precise || start.elapsed() >= SOONEST);
    }
}

#[test]
fn expired_values_are_dropped_with_no_call_at_all() {
    let (cache, value) = (Cache::builder(1_000).ttl(millis(1)).build().unwrap(), Arc::new(()));
    (0..1_000).for_each(|key| cache.insert(key, value.clone()));
    until("the upkeep thread", || Arc::strong_count(&value) == 1);
    assert!(cache.is_empty());
}

with_every_loader! {
    fn a_parked_caller_wakes_for_its_deadline(mode) {
        let rig = mode.rig(|cache| cache.clock(Clock::coarse()).lease(secs(3600)));
        let (_hung, start) = (lease(&rig.cache, KEY), Instant::now());
        let call = rig.call_with(KEY, LoadOptions::new().timeout(millis(30)));
        assert_eq!(call.join(), Err(LoadError::Timeout));
        assert!(start.elapsed() >= SOONEST);
    }

    fn a_parked_caller_wakes_to_take_over(mode) {
        let rig = mode.rig(|c| c.clock(Clock::coarse()).lease(millis(30)).wait_timeout(secs(3600)));
        rig.always(Reply::Value(2));
        let (start, hung) = (Instant::now(), lease(&rig.cache, KEY));
        rig.expect_all(KEY, 4, Ok(2));
        assert!(start.elapsed() >= SOONEST && !hung.publish(1));
    }
}

with_owned_loader! {
    fn a_loaders_timeout_rings(mode) {
        let rig = mode.rig_with_loader(|c| c.clock(Clock::coarse()), |l| l.timeout(millis(30)));
        let start = Instant::now();
        assert_eq!(rig.call(KEY).join(), Err(LoadError::Timeout));
        assert!(start.elapsed() >= SOONEST);
    }
}
