//! Recent writes survive, under either policy.

use std::ops::Range;

use fastrand::Rng;
use herdless::EvictionPolicy;

use super::workloads::*;

const TOKENS: u64 = 1_000_000;

/// Writes each key once, and reads it once `delay` writes later. A miss stores nothing.
fn redeem(keys: Range<u64>, delay: u64, write: impl Fn(u64), read: impl Fn(u64) -> bool) -> f64 {
    let first = keys.start;
    percent(keys.filter_map(|key| {
        write(key);
        (key >= first + delay).then(|| read(key - delay))
    }))
}

#[test]
fn a_value_that_is_read_once_and_late_is_still_there() {
    for (room, delay, writes) in [
        (1_000, 20, 10_000),
        (1_000, 200, 10_000),
        (1_000, 700, 20_000),
        (25, 5, 5_000),
        (5_000, 1_000, 40_000),
    ] {
        for (builder, value) in each_kind(room).take(2) {
            let cache = builder.build().unwrap();
            let write = |key| cache.insert(key, value);
            let ratio = redeem(0..writes, delay, write, |key| cache.get(&key).is_some());
            assert!(ratio > 90.0, "after {delay} at room for {room} x {value}: {ratio}");
        }
    }
}

#[test]
fn also_in_a_cache_full_of_keys_that_were_popular() {
    let reads: [fn(&Cache, u64) -> bool; 2] =
        [|cache, key| cache.get(&key).is_some(), |cache, key| cache.remove(&key).is_some()];
    for (read, delay) in reads.into_iter().flat_map(|read| [(read, 20), (read, 200)]) {
        let cache = counted(1_000, 2).build().unwrap();
        hit_ratio(&cache, &zipf(10_000, 20_000), |_| 1);
        let write = |key| cache.insert(key, 1);
        let ratio = redeem(TOKENS..TOKENS + 10_000, delay, write, |key| read(&cache, key));
        assert!(ratio > 85.0, "after {delay}: {ratio}");
    }
}

#[test]
fn also_beside_keys_that_are_popular_now() {
    let (cache, popular) = (counted(1_000, 2).build().unwrap(), zipf(10_000, 40_000));
    let write = |key| {
        cache.insert(key, 1);
        hit_ratio(&cache, &popular[2 * (key - TOKENS) as usize..][..2], |_| 1);
    };
    let ratio = redeem(TOKENS..TOKENS + 20_000, 100, write, |key| cache.get(&key).is_some());
    assert!(ratio > 85.0, "{ratio}");
    assert_eq!(present(&cache, 0..10), 10);
}

#[test]
fn a_loop_wins_the_room_back() {
    let cache = counted(1_000, 2).build().unwrap();
    let write = |key| cache.insert(key, 1);
    redeem(TOKENS..TOKENS + 10_000, 500, write, |key| cache.get(&key).is_some());
    let lap: Vec<u64> = (0..1_500).collect();
    hit_ratio(&cache, &lap.repeat(10), |_| 1);
    let ratio = hit_ratio(&cache, &lap, |_| 1);
    assert!(ratio > 58.0, "{ratio}");
}

#[test]
fn the_recency_policy_evicts_the_least_recently_used() {
    for (builder, value) in each_kind(50).skip(2) {
        let (cache, mut rng) = (builder.build().unwrap(), Rng::with_seed(3));
        let mut oldest_first = Vec::new();
        for new in 0..5_000 {
            // The cache does not order the uses between two admissions, so there is only one.
            if !oldest_first.is_empty() {
                let used = oldest_first.remove(rng.usize(..oldest_first.len()));
                oldest_first.push(used);
                match rng.bool() {
                    true => assert_eq!(cache.get(&used), Some(value)),
                    false => cache.insert(used, value),
                }
            }
            cache.insert(new, value);
            oldest_first.push(new);
            if oldest_first.len() > 50 {
                assert!(!cache.contains_key(&oldest_first.remove(0)));
            }
        }
    }
}

#[test]
fn the_recency_policy_needs_no_time_to_learn() {
    for (room, delay) in [(1_000, 999), (8_000, 5_000)] {
        let cache = counted(room, 64).eviction_policy(EvictionPolicy::Recency).build().unwrap();
        let write = |key| cache.insert(key, 1);
        assert_eq!(redeem(0..3 * room, delay, write, |key| cache.contains_key(&key)), 100.0);
    }
}
