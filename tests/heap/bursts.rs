//! Memory returns after a burst of keys that never had a value.

use std::time::Duration;

use herdless::{Cache, MockClock};

use crate::Gauge;

/// `burst` must leave the cache empty. Eight bytes kept for each of its keys fail the test.
fn assert_memory_returns(burst: impl FnOnce(&Cache<u32, u32>, &MockClock, u32)) {
    const KEYS: u32 = 100_000;
    let (gauge, clock) = (Gauge::new(), MockClock::new());
    let cache = Cache::builder(u64::MAX).clock(clock.clone()).build().unwrap();
    let before = gauge.bytes();
    burst(&cache, &clock, KEYS);
    (0..4).for_each(|_| cache.maintain());
    let kept = gauge.bytes().saturating_sub(before);
    assert!(kept < 6 * KEYS as usize, "{kept} bytes are still held");
}

#[test]
fn memory_returns_after_many_leases_are_dropped() {
    assert_memory_returns(|cache, _, keys| {
        let leases: Vec<_> = (0..keys).map(|key| cache.claim(&key)).collect();
        cache.maintain();
        drop(leases);
    });
}

#[test]
fn memory_returns_after_many_errors_expire() {
    assert_memory_returns(|cache, clock, keys| {
        (0..keys).for_each(|key| assert!(cache.get_or_load(&key, || Err(())).is_err()));
        clock.advance(Duration::from_secs(60));
    });
}
