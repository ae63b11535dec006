//! Guards whose destructors never run.

use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

use herdless::{Cache, Claim, MockClock};

use super::assert_sound;
use super::census::{Census, Token};

#[test]
fn a_forgotten_lease_is_taken_over_and_keeps_nothing_alive() {
    // Never dropped, as with `mem::forget`, but no leak to a sanitizer.
    static FORGOTTEN: OnceLock<Claim<u32, Token>> = OnceLock::new();
    let (clock, census, lease) = (MockClock::new(), Census::default(), Duration::from_secs(1));
    let cache = Cache::builder(10).lease(lease).clock(clock.clone()).build().unwrap();
    assert!(matches!(FORGOTTEN.get_or_init(|| cache.claim(&1)), Claim::Lease(_)));

    clock.advance(lease);
    assert!(cache.get_or_load(&1, || Ok::<_, ()>(census.token())).is_ok());
    assert_eq!((cache.stats().takeovers, cache.len()), (1, 1));
    drop(cache);
    census.assert_each_dropped_once();
}

#[test]
fn a_hung_lease_keeps_only_the_copy_that_its_waiters_were_given() {
    let (clock, census, lease) = (MockClock::new(), Census::default(), Duration::from_secs(1));
    let cache = Cache::builder(10).lease(lease).clock(clock.clone()).build().unwrap();
    let hung = cache.claim(&1);
    assert!(matches!(cache.claim(&1), Claim::Wait(_)));

    clock.advance(lease);
    assert!(cache.get_or_load(&1, || Ok::<_, ()>(census.token())).is_ok());
    drop(cache);
    assert_eq!(census.alive(), 1);
    drop(hung);
    census.assert_each_dropped_once();
}

#[test]
fn a_forgotten_view_holds_memory_but_stops_no_call() {
    let (cache, census) = (Cache::new(1_000), Census::default());
    // As above.
    static FORGOTTEN: OnceLock<usize> = OnceLock::new();
    let forget = || FORGOTTEN.set(Box::into_raw(Box::new(cache.pin())).expose_provenance());
    thread::scope(|scope| scope.spawn(forget).join().unwrap()).unwrap();
    for key in 0..3_000 {
        cache.insert(key, census.token());
        assert!(cache.contains_key(&key));
    }
    cache.maintain();
    assert_eq!((cache.len(), census.alive()), (1_000, 3_000));
    assert_sound(&cache);
    drop(cache);
    census.assert_each_dropped_once();
}
