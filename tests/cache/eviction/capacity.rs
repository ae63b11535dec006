//! The bound on what is kept, and the end of what is not.

use std::hash::{Hash, Hasher};
use std::sync::{Arc, Barrier};
use std::thread;

use herdless::{Cache, Claim, MockClock};

use crate::support::*;

/// Counts its live copies through the `Arc`.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Counted(u32, Arc<()>);

impl Hash for Counted {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

fn alive(census: &Arc<()>) -> usize {
    Arc::strong_count(census) - 1
}

#[test]
fn nothing_is_evicted_while_the_contents_fit() {
    for capacity in [1, 2, 100, 20_000] {
        let cache = Cache::new(capacity);
        (0..capacity).for_each(|key| cache.insert(key, 0));
        (0..capacity).for_each(|key| cache.insert(key, 1));
        assert_eq!((cache.len() as u64, cache.stats().evictions), (capacity, 0));
        cache.invalidate(&0);
        cache.insert(capacity, 0);
        assert_eq!(cache.stats().evictions, 0);
        cache.insert(capacity + 1, 0);
        assert_eq!((cache.len() as u64, cache.stats().evictions), (capacity, 1));
    }
}

#[test]
fn loads_in_flight_and_remembered_errors_take_no_room() {
    let (cache, _) = mocked(|cache| cache);
    (0..100).for_each(|key| cache.insert(key, 0));
    let _loading: Vec<_> = (100..300).map(|key| lease(&cache, key)).collect();
    (300..500).for_each(|key| lease(&cache, key).fail(Down));
    assert_eq!((cache.len(), cache.stats().evictions), (100, 0));
}

#[test]
fn two_writers_cannot_flood_a_cache() {
    const CAPACITY: usize = 10_000;
    let (cache, census) = (Cache::new(CAPACITY as u64), Arc::new(()));
    race(2, |me| {
        let mut random = fastrand::Rng::with_seed(me.into());
        for n in 0..60_000 {
            let key = if n % 2 == 0 { 100_000 * (me + 1) + n } else { random.u32(..15_000) };
            match n % 3 {
                0 => _ = cache.get_or_load(&key, || ok(census.clone())),
                _ => cache.insert(key, census.clone()),
            }
            assert!(cache.len() <= CAPACITY + 2);
        }
    });
    assert_eq!((cache.len(), cache.iter().count()), (CAPACITY, CAPACITY));
    until("evicted values to be dropped", || {
        cache.maintain();
        alive(&census) == CAPACITY
    });
}

#[test]
fn a_weigher_makes_the_capacity_a_total_weight() {
    let (cache, _) = mocked(|cache| cache.weigher(|_, value| *value));
    (0..10).for_each(|key| cache.insert(key, 10));
    assert_eq!((cache.len(), cache.weight()), (10, 100));
    cache.insert(0, 0);
    assert_eq!((cache.len(), cache.weight()), (10, 91));
    cache.insert(1, 60);
    assert!(cache.weight() <= 100);
    assert_eq!(
        cache.weight(),
        cache.iter().map(|(_, weight)| u64::from(weight.max(1))).sum::<u64>()
    );
    cache.insert(50, 100);
    assert_eq!(cache.iter().collect::<Vec<_>>(), [(50, 100)]);
}

#[test]
fn a_value_heavier_than_the_cache_removes_its_old_value_and_nothing_else() {
    let (cache, _) = mocked(|cache| cache.weigher(|_, value| *value));
    (0..5).for_each(|key| cache.insert(key, 10));
    cache.insert(0, 101);
    assert_eq!((cache.get(&0), cache.len(), cache.weight()), (None, 4, 40));
}

#[test]
fn the_capacity_changes_at_run_time() {
    let cache = Cache::new(5_000);
    for (round, capacity) in (0..).zip([100, 0, 8_000, 1]) {
        let before = cache.len();
        cache.set_capacity(capacity as u64);
        assert_eq!((cache.capacity(), cache.len()), (capacity as u64, before.min(capacity)));
        (0..10_000).for_each(|key| cache.insert((round, key), ()));
        assert_eq!(cache.len(), capacity);
    }
}

#[test]
fn eviction_does_not_stall_on_keys_that_are_all_being_refreshed() {
    let (cache, clock) = mocked(serving_stale);
    (0..100).for_each(|key| cache.insert(key, 1));
    clock.advance(TTL);
    let refreshes: Vec<_> = (0..100).map(|key| lease(&cache, key)).collect();
    (100..400).for_each(|key| cache.insert(key, 1));
    assert_eq!(cache.len(), 100);
    refreshes.into_iter().for_each(|refresh| _ = refresh.publish(2));
    assert_eq!(cache.len(), 100);
}

#[test]
fn remembered_errors_are_bounded_and_go_without_traffic() {
    let ((cache, clock), census) = (mocked(|cache| cache), Arc::new(()));
    (0..20_000).for_each(|key| lease(&cache, key).fail(census.clone()));
    let falls_to = |most| {
        until("errors to be dropped", || {
            cache.maintain();
            alive(&census) <= most
        })
    };
    falls_to(1_024);
    clock.advance(secs(10));
    falls_to(0);
}

#[test]
fn loads_that_are_given_up_leave_no_key_behind() {
    let (cache, census) = (Cache::<Counted, u32>::new(10), Arc::new(()));
    (0..5_000).for_each(|key| drop(cache.claim(&Counted(key, census.clone()))));
    until("keys to be dropped", || {
        cache.maintain();
        alive(&census) == 0
    });
}

#[test]
fn dropping_the_cache_drops_everything_while_its_users_sit_idle() {
    let (census, clock) = (Arc::new(()), MockClock::new());
    let cache = Cache::builder(500).ttl(TTL).clock(clock.clone()).build().unwrap();
    let counted = |number| Counted(number, census.clone());
    let (idle, dropped) = (&Barrier::new(4), &Barrier::new(4));
    thread::scope(|scope| {
        for _ in 0..3 {
            let (cache, clock) = (cache.clone(), &clock);
            scope.spawn(move || {
                for n in 0..2_000 {
                    cache.insert(counted(n % 700), counted(n));
                    cache.invalidate(&counted(n % 13));
                    cache.mark_stale(&counted(n % 17));
                    let _ = cache.get_or_load(&counted(n % 900), || ok(counted(n)));
                    if let Claim::Lease(lease) = cache.claim(&counted(1_000 + n % 50)) {
                        lease.fail(counted(n));
                    }
                    clock.advance(millis(50));
                }
                drop(cache);
                idle.wait();
                dropped.wait();
            });
        }
        idle.wait();
        // Not even a view of another cache delays it.
        let other = Cache::<u32, u32>::new(1);
        let _view = other.pin();
        drop(cache);
        let left = alive(&census);
        dropped.wait();
        assert_eq!(left, 0);
    });
}
