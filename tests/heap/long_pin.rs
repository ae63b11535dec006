//! A view that is held while the cache is overwritten.

use herdless::Cache;

use crate::{Gauge, MEBIBYTE};

const KEYS: u64 = 2_000;
/// An entry of two `u64`s, and its place in a list of retired entries.
const MOST_BYTES_A_WRITE: usize = 64;

fn overwrite_under_a_pin(writes: usize) {
    let gauge = Gauge::new();
    let (cache, mut rng) = (Cache::new(KEYS), fastrand::Rng::with_seed(1));
    (0..KEYS).for_each(|key| cache.insert(key, key));
    let before = gauge.bytes();

    let view = cache.pin();
    let first = view.get(&1);
    (0..writes).for_each(|_| cache.insert(rng.u64(..KEYS), 0));
    cache.maintain();
    let pinned = gauge.bytes();
    assert_eq!(first, Some(&1));
    drop(view);
    cache.maintain();
    let after = gauge.bytes();

    let cost = (pinned - before) / writes;
    println!(
        "{writes} writes under a pin: {before}, {pinned} ({cost} a write), then {after} bytes"
    );
    assert!((size_of::<(u64, u64)>()..=MOST_BYTES_A_WRITE).contains(&cost));
    assert!(after < 2 * MEBIBYTE && pinned > 8 * MEBIBYTE, "the memory did not come back");
}

#[test]
fn memory_comes_back_after_a_long_pin() {
    overwrite_under_a_pin(200_000);
}

#[test]
#[ignore = "needs an optimised build"]
fn memory_comes_back_after_ten_million_writes_under_a_pin() {
    overwrite_under_a_pin(10_000_000);
}

#[test]
fn chunks_that_hold_one_entry_each_come_back() {
    const SCATTERED: u64 = 100;
    let (gauge, cache) = (Gauge::new(), Cache::new(KEYS));
    let view = cache.pin();
    for key in 1..=SCATTERED {
        cache.insert(key, key);
        (0..1_100).for_each(|_| cache.insert(0, 0));
    }
    let held = gauge.bytes();
    drop(view);
    cache.maintain();
    println!("{SCATTERED} scattered entries held {held} bytes, then {}", gauge.bytes());
    assert!(gauge.bytes() < held / 10);
}
