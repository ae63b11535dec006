//! A pinned entry is exempt from eviction, and from nothing else.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use herdless::{Claim, Item, MockClock, RemovalCause, Update};

use super::workloads::*;

fn pin(cache: &Cache, key: u64, value: u32) {
    cache.insert_item(key, Item::new(value).pinned());
}

/// Writes new keys from `first` on, and reads each of them often enough to look popular.
fn flood(cache: &Cache, first: u64, count: u64, value: u32) {
    for key in first..first + count {
        (0..8).for_each(|back| _ = request(cache, (key - back).max(first), value, INSERT));
    }
}

#[test]
fn pinned_entries_outlast_any_pressure_and_count_towards_the_capacity() {
    for room in [20, 3_000] {
        for (builder, value) in each_kind(room) {
            let cache = builder.build().unwrap();
            (0..room / 2).for_each(|key| pin(&cache, key, value));
            flood(&cache, 10_000, 2 * room + 100, value);
            assert_eq!((present(&cache, 0..room / 2) as u64, cache.len() as u64), (room / 2, room));
            cache.set_capacity(0);
            assert_eq!(cache.len() as u64, room / 2);
            check_books(&cache);
        }
    }
}

#[test]
fn a_load_or_an_overwrite_pins_too_and_an_update_keeps_the_pin() {
    for (builder, value) in each_kind(20) {
        let cache = builder.build().unwrap();
        let Claim::Lease(lease) = cache.claim(&0) else { panic!("a cold key has no lease") };
        lease.publish(Item::new(value).pinned());
        cache.insert(1, value);
        pin(&cache, 1, value);
        pin(&cache, 2, value);
        cache.update(2, |_| Update::Set(value));
        cache.set_capacity(0);
        assert_eq!(present(&cache, 0..3), 3);
    }
}

#[test]
fn a_pinned_entry_expires_and_can_be_invalidated() {
    for (builder, value) in each_kind(4) {
        let clock = MockClock::new();
        let cache = builder.clock(clock.clone()).build().unwrap();
        cache.insert_item(0, Item::new(value).pinned().ttl(Duration::from_secs(1)));
        cache.insert_item(1, Item::new(value).pinned().tag("tag"));
        (2..4).for_each(|key| pin(&cache, key, value));
        clock.advance(Duration::from_secs(1));
        cache.insert(10, value);
        assert_eq!((cache.get(&0), cache.get(&10)), (None, Some(value)));
        cache.invalidate_tag("tag");
        cache.invalidate(&2);
        assert_eq!(present(&cache, 0..4), 1);
        cache.invalidate_all();
        // All of the room is back.
        (20..30).for_each(|key| cache.insert(key, value));
        assert_eq!((cache.len(), cache.get(&29)), (4, Some(value)));
    }
}

#[test]
fn a_cache_full_of_pins_keeps_more_pins_and_nothing_else() {
    for (builder, value) in each_kind(10) {
        let removed = Arc::new(Mutex::new(Vec::new()));
        let log = removed.clone();
        let listener = move |key: &u64, _: &u32, cause| log.lock().unwrap().push((*key, cause));
        let cache = builder.removal_listener(listener).build().unwrap();
        (0..10).for_each(|key| pin(&cache, key, value));

        cache.insert(100, value);
        assert_eq!(cache.get_or_load(&101, || Ok::<_, ()>(value)).ok(), Some(value));
        TRY_INSERT(&cache, 102, value);
        assert_eq!(cache.len(), 10);
        (10..15).for_each(|key| pin(&cache, key, value));
        cache.maintain();
        assert_eq!((cache.len(), present(&cache, 0..15)), (15, 15));
        let evicted = [100, 101, 102].map(|key| (key, RemovalCause::Evicted));
        assert_eq!(*removed.lock().unwrap(), evicted);
    }
}

#[test]
fn a_value_that_drops_its_pin_in_an_overfull_cache_goes_at_once() {
    for (builder, value) in each_kind(2) {
        let cache = builder.build().unwrap();
        (0..4).for_each(|key| pin(&cache, key, value));
        for (key, left) in [(0, 3), (1, 2), (2, 2)] {
            cache.insert(key, value);
            assert_eq!(cache.len(), left);
        }
        assert_eq!(present(&cache, 2..4), 2);
    }
}

#[test]
fn a_value_that_cannot_fit_beside_the_pins_evicts_nothing_else() {
    let cache = weighted(100, 2).build().unwrap();
    pin(&cache, 0, 60);
    (1..5).for_each(|key| cache.insert(key, 10));
    cache.insert(5, 41);
    TRY_INSERT(&cache, 6, 41);
    assert_eq!((present(&cache, 0..5), cache.weight()), (5, 100));
    cache.insert(4, 41);
    assert_eq!((present(&cache, 0..4), cache.weight()), (4, 90));
}

#[test]
fn an_overwrite_without_a_pin_makes_the_entry_evictable_again() {
    for (builder, value) in each_kind(50) {
        let cache = builder.build().unwrap();
        (0..49).for_each(|key| pin(&cache, key, value));
        flood(&cache, 1_000, 200, value);
        pin(&cache, 49, value);

        // It is the only victim there is.
        cache.insert(30, value);
        cache.insert(2_000, value);
        assert_eq!((cache.get(&30), cache.get(&2_000)), (None, Some(value)));

        // These are not, and still give their room to a new working set.
        (0..25).for_each(|key| cache.insert(key, value));
        let working_set: Vec<u64> = (3_000..3_020).collect();
        hit_ratio(&cache, &working_set.repeat(30), |_| value);
        assert_eq!(present(&cache, 3_000..3_020), 20);
        check_books(&cache);
    }
}

#[test]
fn an_eviction_never_takes_an_entry_that_was_pinned_meanwhile() {
    for (builder, value) in each_kind(4) {
        let cache = builder.build().unwrap();
        thread::scope(|scope| {
            let flooder = scope.spawn(|| (1..5_000).for_each(|key| cache.insert(key, value)));
            while !flooder.is_finished() {
                cache.insert(0, value);
                pin(&cache, 0, value);
                assert!(cache.contains_key(&0));
            }
        });
        check_books(&cache);
    }
}
