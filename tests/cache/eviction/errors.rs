//! What is kept for the sake of errors takes little from what is not.

use std::time::Duration;

use fastrand::Rng;
use herdless::{Item, MockClock};

use super::workloads::*;

const MINUTE: Duration = Duration::from_secs(60);

/// The loads for ten new keys a second, each in use for a minute, where 800 fit.
fn loads(builder: Builder, item: fn() -> Item<u32>) -> u64 {
    let (clock, mut rng) = (MockClock::new(), Rng::with_seed(5));
    let cache = builder.ttl(MINUTE).clock(clock.clone()).build().unwrap();
    for newest in 0..4_000_u64 {
        clock.advance(MINUTE / 600);
        for _ in 0..10 {
            let key = rng.u64(newest.saturating_sub(600)..=newest);
            cache.entry(&key).get_or_load_with(|_| Ok::<_, ()>(item())).unwrap();
        }
    }
    check_books_with_stale_values(&cache);
    cache.stats().loads
}

fn check_books_with_stale_values(cache: &Cache) {
    assert!(cache.weight() <= cache.capacity());
    #[cfg(feature = "internals")]
    cache.check_invariants(|_, _| ());
}

#[test]
fn values_kept_only_for_errors_go_before_fresh_ones() {
    let kinds: [fn() -> Builder; 2] = [|| counted(800, 2), || weighted(800, 2)];
    for kind in kinds {
        let without = loads(kind(), || Item::new(1));
        let by_default = loads(kind().stale_if_error(10 * MINUTE), || Item::new(1));
        let by_item = loads(kind(), || Item::new(1).stale_if_error(10 * MINUTE));
        assert!(by_default.max(by_item) < without * 11 / 10, "{by_default}, {by_item}, {without}");
    }
}

#[test]
fn but_they_stay_while_there_is_room() {
    let clock = MockClock::new();
    let builder = counted(100, 2).ttl(MINUTE).stale_if_error(MINUTE).clock(clock.clone());
    let cache = builder.build().unwrap();
    (0..60).for_each(|key| cache.insert(key, 1));
    clock.advance(MINUTE);
    (60..110).for_each(|key| cache.insert(key, 1));
    assert_eq!((present(&cache, 60..110), cache.len()), (50, 100));
}
