//! What the fuzz targets have found.

use std::hash::BuildHasherDefault;
use std::sync::mpsc;
use std::time::Duration;

use herdless::{Cache, Claim, Item, MockClock, RemovalCause};

use crate::hashing::Constant;

#[test]
fn early_refresh_goes_by_the_ttl_and_not_by_the_idle_time() {
    let (clock, seconds) = (MockClock::new(), Duration::from_secs);
    let builder = Cache::builder(1).ttl(seconds(3600)).time_to_idle(seconds(10));
    let cache = builder.early_refresh(1.0).clock(clock.clone()).build().unwrap();
    for _ in 0..100 {
        let slow_load = || {
            clock.advance(seconds(4));
            Ok::<_, ()>(())
        };
        cache.get_or_load(&1, slow_load).unwrap();
        clock.advance(seconds(9));
    }
    assert_eq!(cache.stats().loads, 1);
}

#[test]
fn the_capacity_holds_beside_pinned_values_of_the_same_hash() {
    let builder = Cache::<u32, u32>::builder(3).weigher(|_, weight| *weight);
    let cache = builder.hasher(BuildHasherDefault::<Constant>::default()).build().unwrap();
    (0..3).for_each(|key| cache.insert(key, 1));
    cache.insert_item(2, Item::new(3).pinned());
    assert_eq!((cache.weight(), cache.get(&2)), (3, Some(3)));

    // Either order of the two in their bucket.
    for (unpinned, pinned) in [(2, 0), (0, 2)] {
        cache.invalidate_all();
        [2, 0].into_iter().for_each(|key| cache.insert_item(key, Item::new(3).pinned()));
        cache.insert(unpinned, 1);
        assert_eq!((cache.weight(), cache.get(&pinned)), (3, Some(3)));
    }
}

#[test]
fn an_unchanged_value_that_no_longer_fits_is_reported_once() {
    let (tell, heard) = mpsc::channel();
    let builder = Cache::builder(1).removal_listener(move |_, _, cause| tell.send(cause).unwrap());
    let cache = builder.build().unwrap();
    cache.insert_item(1, Item::new(1).pinned());
    cache.set_capacity(0);
    cache.mark_stale(&1);
    let Claim::Lease(lease) = cache.claim(&1) else { panic!("the value is stale") };
    let unchanged = lease.previous().unwrap().clone().unchanged();
    lease.publish(unchanged);
    assert_eq!(Vec::from_iter(heard.try_iter()), [RemovalCause::Evicted]);
}
