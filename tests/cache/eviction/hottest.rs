//! `hottest_keys` finds the keys that are used most.

use super::workloads::*;

#[test]
fn the_top_ten_are_among_the_twenty_hottest_whether_or_not_the_cache_is_full() {
    let keys = zipf(10_000, 300_000);
    for capacity in [100, 1_000, 20_000] {
        let cache = counted(capacity, 2).build().unwrap();
        keys.iter().for_each(|key| _ = cache.get_or_load(key, || Ok::<_, ()>(1)));
        let hottest = cache.hottest_keys(20);
        assert!(hottest.iter().filter(|&&key| key < 10).count() >= 8, "{hottest:?}");
    }
}

#[test]
fn keys_that_have_become_hot_overtake_those_that_were() {
    let cache = counted(50, 2).build().unwrap();
    (0..50).for_each(|key| cache.insert(key, 1));
    for hot in [7, 31] {
        // In step with a sampler that would look at fixed intervals.
        (0..100_000).for_each(|step| _ = cache.get(&if step % 2 == 0 { hot } else { step % 50 }));
        assert_eq!(cache.hottest_keys(1), [hot]);
    }
}
