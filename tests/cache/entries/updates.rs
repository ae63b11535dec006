//! What an update keeps of the entry that it replaces.

use std::hash::{BuildHasherDefault, DefaultHasher};

use herdless::{Cache, Item, LoadOptions, MockClock, Source, Update};

use crate::support::*;

type Setting = fn(Builder) -> Builder;

/// Each lays its entries out differently. None changes a TTL.
const LAYOUTS: [Setting; 4] = [
    |cache| cache,
    |cache| cache.weigher(|_, value| *value % 3),
    |cache| cache.time_to_idle(secs(1_000)),
    |cache| cache.refresh_ahead(0.5),
];

fn after_a_failure(cache: &Numbers) -> Option<Source> {
    cache.get_or_load_with(&KEY, LoadOptions::new(), |_| Err(())).ok().map(|served| served.source)
}

#[test]
fn set_starts_the_entrys_own_ttl_again() {
    let ttls: [Setting; 3] =
        [|cache| cache, |cache| cache.ttl(secs(5)), |cache| cache.ttl_from(|_, _| Some(secs(5)))];
    let stores: [fn(&Numbers); 3] = [
        |cache| cache.insert_with_ttl(KEY, 1, TTL),
        |cache| _ = lease(cache, KEY).publish(Item::new(1).ttl(TTL)),
        |cache| _ = cache.update(KEY, |_| Update::SetItem(Item::new(1).ttl(TTL))),
    ];
    for layout in LAYOUTS {
        for (ttl, store) in ttls.into_iter().flat_map(|ttl| stores.map(|store| (ttl, store))) {
            let (cache, clock) = mocked(|cache| ttl(layout(cache)));
            store(&cache);
            for update in [Update::Set(2), Update::SetKeepingDeadline(3), Update::Set(4)] {
                clock.advance(secs(25));
                cache.update(KEY, |old| old.map_or(Update::Keep, |_| update.clone())).unwrap();
            }
            lasts(&cache, &clock, TTL);
        }
    }
}

#[test]
fn set_keeps_the_entrys_own_windows() {
    let (cache, clock) = mocked(|cache| cache.ttl(TTL));
    cache.insert_item(KEY, Item::new(1).stale_if_error(secs(20)));
    clock.advance(secs(30));
    cache.update(KEY, |_| Update::Set(2));
    clock.advance(TTL + secs(20) - NANO);
    assert_eq!(after_a_failure(&cache), Some(Source::Stale));
    clock.advance(NANO);
    assert_eq!(after_a_failure(&cache), None);
}

#[test]
fn set_keeps_a_pin() {
    let (cache, _) = mocked(|cache| cache);
    cache.insert_item(KEY, Item::new(1).pinned());
    cache.update(KEY, |_| Update::Set(2));
    for key in 100..5_000 {
        cache.insert(key, 0);
        (0..3).for_each(|_| _ = cache.get(&key));
    }
    assert_eq!(cache.get(&KEY), Some(2));
}

#[test]
fn set_computes_a_ttl_that_was_not_given_from_the_new_value() {
    let (cache, clock) = mocked(|cache| cache.ttl_from(|_, value| Some(secs((*value).into()))));
    cache.insert(KEY, 10);
    cache.update(KEY, |_| Update::Set(3));
    lasts(&cache, &clock, secs(3));
}

#[test]
fn jitter_does_not_wear_an_own_ttl_down() {
    let (cache, clock) = mocked(|cache| cache.jitter(0.5));
    cache.insert_with_ttl(KEY, 0, TTL);
    (0..100).for_each(|value| _ = cache.update(KEY, |_| Update::Set(value)));
    clock.advance(TTL / 2 - NANO);
    assert_eq!(cache.get(&KEY), Some(99));
    clock.advance(TTL / 2 + NANO);
    assert_eq!(cache.get(&KEY), None);
}

#[test]
fn a_kept_deadline_holds_through_every_layout_and_a_refresh() {
    for layout in LAYOUTS {
        let (cache, clock) = mocked(|cache| layout(cache).ttl(TTL).stale_if_error(secs(20)));
        for value in 0..5 {
            assert_eq!(cache.update(KEY, |_| Update::SetKeepingDeadline(value)), Some(value));
            clock.advance(secs(10));
            if value == 2 {
                let failed = cache.get_or_load_with(&KEY, LoadOptions::new().reload(), |_| Err(()));
                assert!(failed.is_err());
            }
        }
        assert_eq!(cache.peek(&KEY), Some(4));
        lasts(&cache, &clock, secs(10));
        assert_eq!(after_a_failure(&cache), Some(Source::Stale));
        clock.advance(secs(3_600));
        cache.maintain();
        assert!(cache.is_empty());
    }
}

#[test]
fn a_kept_deadline_keeps_its_jitter() {
    let expiries = |updates: bool| {
        fastrand::seed(1);
        let (clock, hasher) = (MockClock::new(), BuildHasherDefault::<DefaultHasher>::new());
        let builder = Cache::builder(100).ttl(TTL).jitter(0.5).clock(clock.clone());
        let cache = builder.hasher(hasher).build().unwrap();
        (0..100).for_each(|key| cache.insert(key, 0));
        clock.advance(secs(20));
        for key in (0..100).filter(|_| updates) {
            cache.update(key, |_| Update::SetKeepingDeadline(1));
        }
        Vec::from_iter((0..80).map(|_| {
            clock.advance(secs(1));
            cache.iter().count()
        }))
    };
    assert_eq!(expiries(true), expiries(false));
}

#[test]
fn an_item_replaces_every_term_and_may_be_transient() {
    let (cache, clock) = mocked(|cache| cache.ttl(TTL));
    cache.insert_item(KEY, Item::new(1).ttl(secs(1)).tag("old"));
    assert_eq!(cache.update(KEY, |_| Update::SetItem(Item::new(2).tag("new"))), Some(2));
    cache.invalidate_tag("old");
    lasts(&cache, &clock, TTL);

    cache.update(KEY, |_| Update::SetItem(Item::new(3).tag("new")));
    cache.invalidate_tag("new");
    assert_eq!(cache.get(&KEY), None);

    cache.insert(KEY, 4);
    assert_eq!(cache.update(KEY, |_| Update::SetItem(Item::new(5).transient())), Some(5));
    assert!(cache.is_empty());
}
