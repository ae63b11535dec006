//! Distinct keys whose loads all fail.

use herdless::{Cache, MockClock};

use crate::{Gauge, MEBIBYTE};

/// The cache remembers a quarter more errors than this.
const CAPACITY: u64 = 10_000;
const BOUND: usize = 8 * MEBIBYTE;
/// Forgotten errors wait to be freed while the upkeep thread is pinned and has lost its core.
const PEAK_BOUND: usize = 2 * BOUND;

fn fail(keys: u64) {
    let gauge = Gauge::new();
    // With the clock stopped no error expires, which is the worst case.
    let cache = Cache::<u64, u64>::builder(CAPACITY).clock(MockClock::new()).build().unwrap();
    cache.insert(u64::MAX, 1);
    let mut peak = 0;
    for key in 0..keys {
        assert!(cache.get_or_load(&key, || Err(key)).is_err());
        peak = peak.max(gauge.bytes());
    }
    cache.maintain();
    let kept = gauge.bytes();
    println!("{keys} failing keys: the heap peaked at {peak} bytes, and {kept} are kept");
    assert!(kept <= BOUND && peak <= PEAK_BOUND);
    assert_eq!((cache.len(), cache.get(&u64::MAX)), (1, Some(1)), "errors displace no value");
    assert_eq!(cache.stats().load_failures, keys);
}

#[test]
fn errors_stay_within_a_bound() {
    fail(60_000);
}

#[test]
#[ignore = "needs an optimised build"]
fn ten_million_errors_stay_within_the_same_bound() {
    fail(10_000_000);
}

#[test]
fn failing_keys_take_no_more_than_twice_a_full_caches_memory() {
    let gauge = Gauge::new();
    let cache = Cache::<u64, u64>::new(10_000);
    (0..10_000).for_each(|key| cache.insert(key, 1));
    let full = gauge.bytes();
    (10_000..40_000).for_each(|key| assert!(cache.get_or_load(&key, || Err("no row")).is_err()));
    cache.maintain();
    println!("{full} bytes when full, {} with the errors", gauge.bytes());
    assert!(gauge.bytes() < 3 * full);
    assert_eq!(cache.len(), 10_000);
}
