//! The hit ratio depends neither on the unit of weight nor on the number of cores.

use std::thread;

use fastrand::Rng;
use herdless::EvictionPolicy;

use super::workloads::*;

#[test]
fn a_few_heavy_values_hit_as_often_as_a_few_entries() {
    let keys = zipf(10_000, 30_000);
    for (room, least) in [(25, 34.5), (250, 55.0)] {
        let by_count = hit_ratio(&counted(room, 2).build().unwrap(), &keys, |_| 1);
        assert!(by_count > least, "room for {room}: {by_count}");
        for (weight, cores) in [(4 * MB, 2), (4 * MB, 64), (300, 16), (u32::MAX, 16)] {
            let cache = weighted(room * u64::from(weight), cores).build().unwrap();
            let ratio = hit_ratio(&cache, &keys, |_| weight);
            assert!((ratio - by_count).abs() < 1.0, "{room} x {weight}, {cores} cores: {ratio}");
        }
    }
}

#[test]
fn many_values_do_too() {
    let keys = zipf(100_000, 60_000);
    let by_count = hit_ratio(&counted(5_000, 1).build().unwrap(), &keys, |_| 1);
    for cores in [1, 64] {
        let cache = weighted(5_000 * u64::from(KB), cores).build().unwrap();
        let ratio = hit_ratio(&cache, &keys, |_| KB);
        assert!((ratio - by_count).abs() < 1.0, "{cores} cores: {ratio} against {by_count}");
        check_books(&cache);
    }
}

#[test]
fn the_hottest_key_is_seldom_reloaded_even_if_it_is_the_heaviest() {
    for others in [4 * MB, 40 * KB] {
        let cache = weighted(100 * u64::from(MB), 16).build().unwrap();
        let is_reload = |&key: &u64| {
            !request(&cache, key, if key == 0 { 4 * MB } else { others }, INSERT) && key == 0
        };
        let reloads = zipf(10_000, 30_000).into_iter().filter(is_reload).count();
        assert!(reloads <= 10, "beside values of {others}: {reloads}");
    }
}

/// From 100 bytes to 1 MB, unrelated to the key's popularity.
fn mixed_weight(key: u64) -> u32 {
    10f64.powf(2.0 + 4.0 * Rng::with_seed(key).f64()) as u32
}

#[test]
fn mixed_weights_hit_more_often_than_under_recency_in_any_unit() {
    let (keys, capacity) = (zipf(10_000, 30_000), 20 * u64::from(MB));
    let by_recency = weighted(capacity, 2).eviction_policy(EvictionPolicy::Recency);
    let by_recency = hit_ratio(&by_recency.build().unwrap(), &keys, mixed_weight);
    let ratios = [(1, 2), (1, 64), (1_000, 2)].map(|(unit, cores)| {
        let cache = weighted(capacity * u64::from(unit), cores).build().unwrap();
        hit_ratio(&cache, &keys, |key| mixed_weight(key) * unit)
    });
    for ratio in ratios {
        assert!(ratio > by_recency + 12.0, "{ratio} against {by_recency}");
        assert!((ratio - ratios[0]).abs() < 1.5, "{ratios:?}");
    }
}

/// The hit ratio of `hot` values that fill half of 40 MB, with heavy one-offs after each pass.
fn beside_one_offs(hot: u64, heavy: u32, cores: usize, store: Store) -> f64 {
    let cache = weighted(40 * u64::from(MB), cores).build().unwrap();
    let mut one_offs = hot..;
    let mut pass = || {
        let light = 20 * MB / hot as u32;
        let ratio = percent((0..hot).map(|key| request(&cache, key, light, store)));
        for key in one_offs.by_ref().take((16 * MB / heavy) as usize) {
            store(&cache, key, heavy);
            assert!(cache.contains_key(&key), "the value just written was evicted");
        }
        ratio
    };
    pass();
    (0..8).map(|_| pass()).sum::<f64>() / 8.0
}

#[test]
fn heavy_one_offs_do_not_push_out_hot_values() {
    for store in STORES {
        let ratio = beside_one_offs(2_000, 4 * MB, 2, store);
        assert!(ratio > 98.0, "{ratio}");
    }
    for (hot, heavy, cores) in
        [(20, 4 * MB, 64), (200, 8 * MB, 16), (2_000, 200 * KB, 64), (10_000, 4 * MB, 64)]
    {
        let ratio = beside_one_offs(hot, heavy, cores, INSERT);
        assert!(ratio > 97.0, "{hot} hot values, one-offs of {heavy}, {cores} cores: {ratio}");
    }
}

#[test]
fn hot_values_take_the_room_of_heavy_one_offs_that_came_first() {
    for (hot, heavy) in [(2_000, 4 * MB), (200, MB), (6_000, 200 * KB)] {
        let cache = weighted(40 * u64::from(MB), 16).build().unwrap();
        let mut one_offs = hot..;
        one_offs.by_ref().take(400).for_each(|key| cache.insert(key, heavy));
        let mut pass = || {
            let light = 20 * MB / hot as u32;
            let ratio = percent((0..hot).map(|key| request(&cache, key, light, INSERT)));
            one_offs
                .by_ref()
                .take((16 * MB / heavy) as usize)
                .for_each(|key| cache.insert(key, heavy));
            ratio
        };
        let ratios: Vec<f64> = (0..10).map(|_| pass()).collect();
        assert!(ratios[7..].iter().all(|&ratio| ratio > 97.0), "{hot} hot values: {ratios:?}");
    }
}

#[test]
fn a_scan_of_light_values_does_not_push_out_hot_heavy_ones() {
    let cache = weighted(10 * u64::from(MB), 16).build().unwrap();
    let mut scan = 1_000..;
    let mut pass = || {
        let ratio = percent((0..80).map(|key| request(&cache, key, 100 * KB, INSERT)));
        scan.by_ref().take(1_000).for_each(|key| cache.insert(key, 2 * KB));
        ratio
    };
    let ratios: Vec<f64> = (0..20).map(|_| pass()).collect();
    assert!(ratios[1..].iter().all(|&ratio| ratio > 95.0), "{ratios:?}");
}

#[test]
fn the_value_just_written_stays_whatever_its_weight() {
    for policy in POLICIES {
        let cache = weighted(10 * u64::from(MB), 16).eviction_policy(policy).build().unwrap();
        let mut rng = Rng::with_seed(2);
        for step in 0..20_000 {
            // Few enough keys that many writes change an entry's weight.
            let key = rng.u64(..6_000);
            let weight =
                if step % 4_000 < 3_950 { rng.u32(1..4 * KB) } else { rng.u32(1..=10 * MB) };
            cache.insert(key, weight);
            assert_eq!(cache.get(&key), Some(weight));
            assert!(cache.weight() <= cache.capacity());
        }
        check_books(&cache);
    }
}

#[test]
fn a_capacity_that_changes_a_thousandfold_hits_as_a_new_cache_would() {
    let keys = zipf(10_000, 20_000);
    let ideal = hit_ratio(&counted(25, 2).build().unwrap(), &keys, |_| 1);
    for (builder, weight) in [(counted(25_000, 64), 1), (weighted(25_000 * 4_000, 64), 4_000)] {
        let cache = builder.build().unwrap();
        let room_for = |entries: u64| cache.set_capacity(entries * u64::from(weight));
        (100_000..130_000).for_each(|key| cache.insert(key, weight));
        room_for(25);
        assert_eq!(cache.len(), 25);
        let ratio = hit_ratio(&cache, &keys, |_| weight);
        assert!(ratio > ideal - 1.5, "{ratio} against {ideal}");

        room_for(25_000);
        hit_ratio(&cache, &keys, |_| weight);
        (200_000..240_000).for_each(|key| cache.insert(key, weight));
        assert_eq!((cache.len(), present(&cache, 0..20)), (25_000, 20));
        check_books(&cache);
    }
}

#[test]
fn a_shrinking_cache_keeps_its_hot_keys() {
    for (builder, value) in each_kind(20_000) {
        let cache = builder.build().unwrap();
        for key in 0..20_000 {
            cache.insert(key, value);
            if key % 100 == 99 {
                (0..10).for_each(|hot| _ = cache.get(&hot));
            }
        }
        cache.set_capacity(200 * u64::from(value));
        assert_eq!((cache.len(), present(&cache, 0..10)), (200, 10));
    }
}

#[test]
fn values_that_grow_a_thousandfold_hit_as_in_a_new_cache() {
    let keys = zipf(10_000, 20_000);
    let build = || weighted(100 * u64::from(MB), 64).build().unwrap();
    let (ideal, cache) = (hit_ratio(&build(), &keys, |_| 4 * MB), build());
    (100_000..130_000).for_each(|key| cache.insert(key, 4 * KB));
    let ratio = hit_ratio(&cache, &keys, |_| 4 * MB);
    assert!(ratio > ideal - 2.0, "{ratio} against {ideal}");
}

#[test]
fn writers_keep_the_books_while_the_number_of_entries_swings() {
    for policy in POLICIES {
        let cache = weighted(5 * u64::from(MB), 16).eviction_policy(policy).build().unwrap();
        thread::scope(|scope| {
            for seed in 0..3 {
                let (cache, mut rng) = (&cache, Rng::with_seed(seed));
                scope.spawn(move || {
                    for step in 0..15_000 {
                        let (key, is_heavy) = (rng.u64(..20_000), step % 5_000 > 4_900);
                        let weight = if is_heavy { 200 * KB } else { KB };
                        match rng.u32(..10) {
                            0 => _ = cache.invalidate(&key),
                            1..4 => _ = cache.try_insert(key, weight),
                            _ => cache.insert(key, weight),
                        }
                    }
                });
            }
        });
        // A `try_insert` cannot wait to pay for a race that it lost.
        cache.maintain();
        assert!(cache.weight() <= cache.capacity());
        check_books(&cache);
        cache.set_capacity(0);
        assert_eq!(cache.len(), 0, "an entry was unknown to every policy");
    }
}
