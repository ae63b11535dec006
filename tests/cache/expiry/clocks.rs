//! A time source of the user's own.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use futures::executor::block_on;
use herdless::{Cache, Clock, LoadError};

use crate::support::*;

/// About as far from zero as the time since 1970.
const START: Duration = secs(1_800_000_000);

/// `None` makes the source panic.
#[derive(Clone)]
struct Time(Arc<Mutex<Option<Duration>>>);

impl Time {
    fn start() -> (Self, Clock) {
        let time = Self(Arc::new(Mutex::new(Some(START))));
        let shared = time.clone();
        let read = move || {
            let now = *shared.0.lock().unwrap();
            now.unwrap_or_else(|| std::panic::resume_unwind(Box::new("asked for")))
        };
        (time, Clock::from_fn(read))
    }

    fn set(&self, now: impl Into<Option<Duration>>) {
        *self.0.lock().unwrap() = now.into();
    }
}

#[test]
fn ttls_follow_the_source_for_decades() {
    let (time, clock) = Time::start();
    let cache = Cache::builder(10).ttl(TTL).clock(clock).build().unwrap();
    for born in [START, 2 * START] {
        time.set(born);
        cache.insert(KEY, 1);
        time.set(born + TTL - NANO);
        assert_eq!(cache.get(&KEY), Some(1));
        time.set(born + TTL);
        cache.maintain();
        assert!(cache.is_empty());
    }
}

#[test]
fn a_source_that_goes_back_panics_or_overflows_revives_nothing() {
    let (time, clock) = Time::start();
    let cache = Cache::builder(10).clock(clock).build().unwrap();
    cache.insert_with_ttl(KEY, 1, TTL);
    cache.insert(0, 1);
    time.set(START + TTL);
    assert_eq!(cache.get(&KEY), None);
    for now in [Some(START), Some(Duration::ZERO), None, Some(Duration::MAX)] {
        time.set(now);
        assert_eq!((cache.get(&KEY), cache.get(&0)), (None, Some(1)), "at {now:?}");
        assert_eq!((cache.get_or_load(&1, || ok(2)), cache.remove(&1)), (Ok(2), Some(2)));
    }
}

#[test]
fn waiters_wake_when_the_source_jumps_past_a_lease_or_a_timeout() {
    let calls: [fn(&Numbers) -> _; 2] = [
        |cache| cache.get_or_load(&KEY, || ok(2)),
        |cache| block_on(cache.get_or_load_async(&KEY, || async { ok(2) })),
    ];
    let (hour, day) = (secs(3_600), secs(86_400));
    for call in calls {
        for (lasts, timeout, result) in [(hour, day, Ok(2)), (day, hour, Err(LoadError::Timeout))] {
            let (time, clock) = Time::start();
            let builder = Cache::builder(10).lease(lasts).wait_timeout(timeout);
            let cache = builder.clock(clock).build().unwrap();
            let _hung = lease(&cache, KEY);
            thread::scope(|scope| {
                let waiter = scope.spawn(|| call(&cache));
                until("the caller to wait", || cache.stats().coalesced == 1);
                time.set(START + hour);
                assert_eq!(waiter.join().unwrap(), result);
            });
        }
    }
}
