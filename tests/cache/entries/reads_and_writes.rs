//! The calls that need no loader.

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasherDefault, DefaultHasher, Hasher};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use herdless::{Cache, Item, Update};

use crate::support::*;

fn contents(cache: &Numbers) -> Vec<(u32, u32)> {
    BTreeMap::from_iter(cache.iter()).into_iter().collect()
}

#[test]
fn clones_share_one_cache_and_look_up_borrowed_keys() {
    let cache = Cache::<String, u32>::new(10);
    cache.clone().insert("a".into(), 1);
    assert_eq!((cache.get("a"), cache.peek("a"), cache.get("b")), (Some(1), Some(1), None));
    assert_eq!(cache.get_many(["b", "a"]), [None, Some(1)]);
    assert!(cache.contains_key("a") && cache.invalidate("a") && !cache.invalidate("a"));
    assert_eq!((cache.get_or_load("c", || ok(3)), cache.remove("c")), (Ok(3), Some(3)));
    assert!(cache.is_empty());
}

#[test]
fn values_need_not_be_cloneable() {
    struct Unique(u32);
    let cache = Cache::new(10);
    cache.insert(1, Unique(5));
    let view = cache.pin();
    let before = view.get(&1).unwrap();
    cache.insert(1, Unique(6));
    cache.maintain();
    assert_eq!((before.0, cache.read(&1, |value| value.0)), (5, Some(6)));
    cache.retain(|_, value| value.0 != 6);
    assert!(view.get(&1).is_none());
}

#[test]
fn a_batch_read_of_any_length_matches_single_reads() {
    let (cache, _) = mocked(|cache| cache);
    (0..100).step_by(3).for_each(|key| cache.insert(key, key));
    for length in 0..70 {
        let keys: Vec<u32> = (0..length).collect();
        let singly: Vec<_> = keys.iter().map(|key| cache.get(key)).collect();
        assert_eq!(cache.get_many(&keys), singly);
    }
}

#[test]
fn keys_whose_hashes_all_collide_stay_apart() {
    #[derive(Default)]
    struct Constant;
    impl Hasher for Constant {
        fn write(&mut self, _: &[u8]) {}
        fn finish(&self) -> u64 {
            0
        }
    }
    let cache = Cache::builder(300).hasher(BuildHasherDefault::<Constant>::new()).build().unwrap();
    for key in 0..600 {
        assert_eq!(cache.get_or_load(&key, || ok(key)), Ok(key));
    }
    let kept: Vec<u32> = (0..600).filter(|key| cache.get(key) == Some(*key)).collect();
    assert_eq!((kept.len(), cache.len()), (300, 300));
}

#[test]
fn removing_a_stale_value_reports_it_but_does_not_return_it() {
    let (cache, clock) = mocked(serving_stale);
    (0..3).for_each(|key| cache.insert(key, 1));
    clock.advance(TTL);
    assert!(cache.invalidate(&0));
    assert_eq!((cache.remove(&1), cache.len()), (None, 1));
    clock.advance(WINDOW);
    assert!(!cache.invalidate(&2));
}

#[test]
fn of_racing_callers_one_inserts_and_one_removes() {
    let cache = Cache::new(2_000);
    let seen = race(4, |me| (0..2_000).map(|k| cache.insert_if_absent(k, me)).collect::<Vec<_>>());
    for key in 0..2_000 {
        let winner = cache.get(&key).unwrap();
        for (me, seen) in (0..).zip(&seen) {
            assert_eq!(seen[key], (me != winner).then_some(winner));
        }
    }
    let removed = race(4, |_| (0..2_000).filter_map(|key| cache.remove(&key)).count());
    assert_eq!((removed.iter().sum::<usize>(), cache.len()), (2_000, 0));
}

#[test]
fn a_stale_value_is_absent_to_conditional_writes() {
    let (cache, clock) = mocked(serving_stale);
    (0..2).for_each(|key| cache.insert(key, 1));
    clock.advance(TTL);
    assert_eq!(cache.insert_if_absent(0, 2), None);
    cache.update(1, |old| Update::Set(old.map_or(2, |old| old + 10)));
    assert_eq!(contents(&cache), [(0, 2), (1, 2)]);
}

#[test]
fn update_keeps_sets_and_removes() {
    let (cache, clock) = mocked(|cache| cache.ttl(TTL));
    assert_eq!(cache.update(KEY, |_| Update::Keep), None);
    assert_eq!(cache.update(KEY, |_| Update::Remove), None);
    assert_eq!(cache.update(KEY, |_| Update::Set(1)), Some(1));
    assert_eq!((cache.update(KEY, |_| Update::Remove), cache.len()), (None, 0));

    cache.insert(KEY, 1);
    clock.advance(TTL - NANO);
    assert_eq!(cache.update(KEY, |_| Update::Keep), Some(1));
    clock.advance(NANO);
    assert_eq!(cache.get(&KEY), None);
}

#[test]
fn racing_updates_lose_nothing() {
    let cache = Cache::new(10);
    let increment = || cache.update(KEY, |count| Update::Set(count.unwrap_or(&0) + 1)).unwrap();
    let counts = race(4, |_| (0..5_000).map(|_| increment()).collect::<Vec<u32>>());
    assert_eq!(counts.into_iter().flatten().collect::<HashSet<_>>().len(), 20_000);
    assert_eq!(cache.get(&KEY), Some(20_000));
}

#[test]
fn conditional_calls_ask_again_about_a_value_that_changes_under_them() {
    let (cache, _) = mocked(|cache| cache);
    let overwrite_once = |value: &u32| {
        if *value == 1 {
            cache.insert(KEY, 2);
        }
        *value == 1
    };
    let calls: [&dyn Fn(); 3] = [
        &|| assert!(!cache.invalidate_if(&KEY, overwrite_once)),
        &|| cache.retain(|_, value| !overwrite_once(value)),
        &|| {
            let remove_if = |is_old| if is_old { Update::Remove } else { Update::Keep };
            cache.update(KEY, |value| remove_if(value.is_some_and(overwrite_once)));
        },
    ];
    for call in calls {
        cache.insert(KEY, 1);
        call();
        assert_eq!(cache.get(&KEY), Some(2));
    }
}

#[test]
fn iteration_gives_each_lasting_key_once_while_the_table_grows_and_churns() {
    let (cache, done) = (Cache::new(u64::MAX), AtomicBool::new(false));
    (0..1_000).for_each(|key| cache.insert(key, 0));
    race(2, |me| {
        if me == 0 {
            for key in 1_000..30_000u32 {
                cache.insert(key, 0);
                cache.insert(key % 1_000, key);
                cache.invalidate(&(1_000 + key / 2));
            }
            return done.store(true, SeqCst);
        }
        loop {
            let keys: Vec<_> = cache.iter().map(|(key, _)| key).collect();
            assert_eq!(keys.iter().collect::<HashSet<_>>().len(), keys.len());
            assert_eq!(keys.iter().filter(|key| **key < 1_000).count(), 1_000);
            if done.load(SeqCst) {
                break;
            }
        }
    });
}

#[test]
fn the_body_of_a_loop_over_the_cache_may_write_to_it() {
    let (cache, _) = mocked(|cache| cache);
    (0..3).for_each(|key| cache.insert(key, key));
    for (key, value) in cache.iter() {
        cache.insert(key, value + 10);
    }
    assert_eq!(contents(&cache), [(0, 10), (1, 11), (2, 12)]);
}

#[test]
fn retain_judges_stale_values_too() {
    let (cache, clock) = mocked(serving_stale);
    (0..4).for_each(|key| cache.insert(key, key));
    clock.advance(TTL);
    (4..8).for_each(|key| cache.insert(key, key));
    cache.retain(|key, _| key % 2 == 0);
    assert_eq!((contents(&cache), cache.len()), (vec![(4, 4), (6, 6)], 4));
    assert_eq!(cache.get_or_load(&1, || Err(Down)), failed());
    assert_eq!(cache.get_or_load(&2, || Err(Down)), Ok(2));
    cache.invalidate_all();
    assert_eq!((cache.len(), cache.weight()), (0, 0));
}

#[test]
fn a_tag_follows_its_value_through_updates_but_not_through_inserts() {
    let (cache, _) = mocked(|cache| cache);
    (0..3).for_each(|key| cache.insert_item(key, Item::new(0).tag("user:1").tag("team:7")));
    cache.insert_item(3, Item::new(0).tag("team:77"));
    lease(&cache, 4).publish(Item::new(0).tag("team:7"));
    cache.update(1, |_| Update::Set(1));
    cache.insert(2, 2);
    cache.invalidate_tag("team:7");
    assert_eq!(contents(&cache), [(2, 2), (3, 0)]);
}

#[test]
fn peeking_does_not_save_a_key_from_eviction_as_reading_does() {
    // Which keys the policy mistakes for evicted ones depends on the hasher's seed.
    let survivors = |look: fn(&Cache<u32, u32, BuildHasherDefault<DefaultHasher>>, &u32)| {
        let hasher = BuildHasherDefault::default();
        let cache = Cache::builder(1_000).hasher(hasher).build().unwrap();
        for key in 0..20_000 {
            cache.insert(key, key);
            look(&cache, &(key % 20));
        }
        (0..20).filter(|key| cache.contains_key(key)).count()
    };
    let peeked = survivors(|cache, key| _ = (cache.peek(key), cache.contains_key(key)));
    assert!(peeked < 10, "{peeked}");
    assert_eq!(survivors(|cache, key| _ = cache.get(key)), 20);

    let cache = Cache::new(100);
    (0..100).for_each(|key| cache.insert(key, key));
    cache.get(&KEY);
    (0..3).for_each(|_| _ = (cache.peek(&50), cache.contains_key(&60)));
    assert_eq!(cache.hottest_keys(1), [KEY]);
}
