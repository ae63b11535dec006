//! A value that cannot be served gives way before one that can.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use herdless::{Item, MockClock, RemovalCause};

use super::workloads::*;

const SECOND: Duration = Duration::from_secs(1);

/// Fills a cache with entries of which one in `spacing` expires, then stores as many new ones.
fn replace_the_expired(builder: Builder, value: u32, room: u64, spacing: u64, store: Store) {
    let clock = MockClock::new();
    let cache = builder.clock(clock.clone()).build().unwrap();
    let expires = |key: &u64| key.is_multiple_of(spacing);
    for key in 0..room {
        if expires(&key) {
            cache.insert_with_ttl(key, value, SECOND);
            // Popularity does not save it.
            (0..3).for_each(|_| _ = cache.get(&key));
        } else {
            cache.insert(key, value);
        }
    }
    clock.advance(SECOND);
    let end = room + room / spacing;
    (room..end).for_each(|key| store(&cache, key, value));
    let live = present(&cache, (0..room).filter(|key| !expires(key)).chain(room..end));
    assert_eq!((live as u64, cache.stats().evictions), (room, 0), "one in {spacing} of {value}");
    check_books(&cache);
}

#[test]
fn expired_entries_take_no_live_entrys_room() {
    for (store, spacing) in STORES.into_iter().flat_map(|store| [(store, 2), (store, 100)]) {
        for (builder, value) in each_kind(100) {
            replace_the_expired(builder, value, 100, spacing, store);
        }
    }
}

#[test]
fn nor_in_another_shard() {
    for spacing in [2, 2_000] {
        for (builder, value) in each_kind(8_000).take(2) {
            replace_the_expired(builder, value, 8_000, spacing, INSERT);
        }
    }
}

#[test]
fn nor_when_they_expire_one_by_one() {
    let clock = MockClock::new();
    let cache = counted(100, 2).clock(clock.clone()).build().unwrap();
    (0..50).for_each(|key| cache.insert(key, 1));
    for key in 50..2_000 {
        cache.insert_with_ttl(key, 1, Duration::from_millis(50));
        clock.advance(Duration::from_millis(1));
    }
    assert_eq!((present(&cache, 0..50), cache.stats().evictions), (50, 0));
}

#[test]
fn a_scan_of_values_that_soon_expire_unread_earns_no_room() {
    let clock = MockClock::new();
    let cache = counted(1_000, 2).clock(clock.clone()).build().unwrap();
    hit_ratio(&cache, &Vec::from_iter(0..900).repeat(3), |_| 1);
    for key in 1_000..11_000 {
        cache.insert_with_ttl(key, 1, Duration::from_millis(500));
        clock.advance(Duration::from_millis(1));
    }
    assert_eq!(present(&cache, 0..900), 900);
}

#[test]
fn idle_entries_give_way_too() {
    let clock = MockClock::new();
    let cache = counted(100, 2).time_to_idle(2 * SECOND).clock(clock.clone()).build().unwrap();
    (0..100).for_each(|key| cache.insert(key, 1));
    (0..300).for_each(|key| _ = cache.get(&(key % 100)));
    clock.advance(SECOND);
    (0..50).for_each(|key| _ = cache.get(&key));
    clock.advance(SECOND);
    (100..150).for_each(|key| cache.insert(key, 1));
    assert_eq!(present(&cache, (0..50).chain(100..150)), 100);
}

#[test]
fn a_heavier_overwrite_and_a_lower_capacity_take_their_room_first() {
    let squeezes: [fn(&Cache); 2] = [|cache| cache.insert(0, 510), |cache| cache.set_capacity(500)];
    for squeeze in squeezes {
        let (clock, causes) = (MockClock::new(), Arc::new(Mutex::new(Vec::new())));
        let log = causes.clone();
        let listener = move |_: &u64, _: &u32, cause| log.lock().unwrap().push(cause);
        let builder = weighted(1_000, 2).clock(clock.clone()).removal_listener(listener);
        let cache = builder.build().unwrap();
        (0..50).for_each(|key| cache.insert(key, 10));
        (50..100).for_each(|key| cache.insert_with_ttl(key, 10, SECOND));
        clock.advance(SECOND);
        squeeze(&cache);
        assert_eq!(present(&cache, 0..50), 50);
        drop(cache);
        assert!(!causes.lock().unwrap().contains(&RemovalCause::Evicted));
    }
}

#[test]
fn a_stale_value_that_may_be_served_is_not_expired() {
    let clock = MockClock::new();
    let cache = counted(100, 2).clock(clock.clone()).build().unwrap();
    let with_window = || Item::new(1).ttl(SECOND).stale_while_revalidate(SECOND);
    (0..50).for_each(|key| cache.insert_item(key, with_window()));
    (50..100).for_each(|key| cache.insert_with_ttl(key, 1, SECOND));
    clock.advance(SECOND);
    (100..150).for_each(|key| cache.insert(key, 1));
    assert_eq!((cache.len(), cache.stats().evictions), (100, 0));
    assert!((0..50).all(|key| cache.invalidate(&key)));
}

#[test]
fn a_value_that_is_born_expired_takes_no_room() {
    for (store, (builder, value)) in
        STORES.into_iter().flat_map(|it| each_kind(8).map(move |kind| (it, kind)))
    {
        let cache = builder.ttl(Duration::ZERO).build().unwrap();
        (0..8).for_each(|key| cache.insert_with_ttl(key, value, SECOND));
        (8..100).for_each(|key| store(&cache, key, value));
        (100..200).for_each(|key| cache.insert_with_ttl(key, value, Duration::ZERO));
        assert_eq!((present(&cache, 0..8), cache.stats().evictions), (8, 0));
        // It still outdates the key's old value.
        cache.insert(0, value);
        assert_eq!((cache.get(&0), cache.len()), (None, 7));
    }
}
