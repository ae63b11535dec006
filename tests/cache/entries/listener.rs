//! The removal listener.

use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, OnceLock};

use herdless::RemovalCause::{self, Evicted, Expired, Invalidated, Replaced};
use herdless::{Cache, Claim, Item, LoadOptions, MockClock, Update};

use crate::support::*;

struct Heard(Receiver<(u32, u32, RemovalCause)>);

impl Heard {
    fn take(&self) -> Vec<(u32, u32, RemovalCause)> {
        self.0.try_iter().collect()
    }
}

fn listening(settings: fn(Builder) -> Builder) -> (Numbers, MockClock, Heard) {
    let (tell, heard) = channel();
    let listen = move |key: &u32, value: &u32, cause| _ = tell.send((*key, *value, cause));
    let (cache, clock) = mocked(|cache| settings(cache).removal_listener(listen));
    (cache, clock, Heard(heard))
}

#[test]
fn each_way_to_leave_is_reported_once_with_its_cause() {
    type Way = (fn(&Numbers), RemovalCause);
    let ways: [Way; 12] = [
        (|cache| cache.insert(KEY, 2), Replaced),
        (|cache| _ = cache.update(KEY, |_| Update::Set(2)), Replaced),
        (|cache| _ = (cache.mark_stale(&KEY), lease(cache, KEY).publish(2)), Replaced),
        (|cache| cache.insert_item(KEY, Item::new(2).transient()), Replaced),
        (|cache| _ = cache.invalidate(&KEY), Invalidated),
        (|cache| _ = cache.remove(&KEY), Invalidated),
        (|cache| _ = cache.invalidate_if(&KEY, |_| true), Invalidated),
        (|cache| _ = cache.update(KEY, |_| Update::Remove), Invalidated),
        (|cache| cache.invalidate_all(), Invalidated),
        (|cache| cache.retain(|_, _| false), Invalidated),
        (|cache| cache.invalidate_tag("tag"), Invalidated),
        (|cache| cache.set_capacity(0), Evicted),
    ];
    for (leave, cause) in ways {
        let (cache, _, heard) = listening(|cache| cache);
        cache.insert_item(KEY, Item::new(1).tag("tag"));
        leave(&cache);
        cache.maintain();
        assert_eq!(heard.take(), [(KEY, 1, cause)]);
    }
}

#[test]
fn a_value_past_its_windows_has_expired_whoever_removes_it() {
    let removals: [fn(&Numbers); 4] = [
        |_| {},
        |cache| cache.insert(KEY, 2),
        |cache| _ = cache.invalidate(&KEY),
        |cache| _ = cache.get_or_load(&KEY, || ok(2)),
    ];
    for remove in removals {
        let (cache, clock, heard) = listening(serving_stale);
        cache.insert(KEY, 1);
        clock.advance(TTL + WINDOW);
        remove(&cache);
        cache.maintain();
        assert_eq!((heard.take(), cache.stats().expiries), (vec![(KEY, 1, Expired)], 1));
    }
}

#[test]
fn what_never_entered_or_never_left_is_not_reported() {
    let (cache, _, heard) = listening(|cache| cache);
    let superseded = lease(&cache, KEY);
    cache.invalidate(&KEY);
    superseded.publish(9);
    lease(&cache, KEY).fail(Down);
    cache.insert(KEY, 1);
    cache.insert_if_absent(KEY, 9);
    cache.mark_stale(&KEY);
    cache.get_or_load_with(&KEY, LoadOptions::new(), |old| ok(old.unwrap().unchanged())).unwrap();
    drop(cache);
    assert_eq!(heard.take(), []);
}

#[test]
fn a_value_that_an_unchanged_one_replaces_is_reported() {
    let (cache, clock, heard) = listening(|cache| cache.lease(secs(1)));
    cache.insert(KEY, 1);
    cache.mark_stale(&KEY);
    let first = lease(&cache, KEY);
    clock.advance(secs(1));
    let second = lease(&cache, KEY);
    let unchanged = second.previous().unwrap().clone().unchanged();
    assert!(first.publish(2) && second.publish(unchanged));
    cache.maintain();
    let values = Vec::from_iter(heard.take().into_iter().map(|(_, value, _)| value));
    assert_eq!((values, cache.get(&KEY)), (vec![1, 2], Some(1)));
}

#[test]
fn a_value_too_heavy_to_keep_is_reported_as_evicted() {
    let (cache, _, heard) = listening(|cache| cache.weigher(|_, value| *value));
    cache.insert(KEY, 1);
    cache.insert(KEY, 101);
    assert_eq!(heard.take(), [(KEY, 1, Replaced), (KEY, 101, Evicted)]);
}

#[test]
fn under_contention_every_value_is_reported_exactly_once() {
    let (cache, clock, heard) = listening(|cache| cache.ttl(secs(1)));
    race(4, |me| {
        let mut random = fastrand::Rng::with_seed(me.into());
        for value in me * 5_000..(me + 1) * 5_000 {
            cache.insert(random.u32(..150), value);
            match random.u32(..100) {
                0 => cache.maintain(),
                1 => cache.retain(|key, _| key % 7 != 0),
                2..20 => _ = cache.invalidate(&random.u32(..150)),
                _ => clock.advance(millis(5)),
            }
        }
    });
    cache.invalidate_all();
    cache.maintain();
    let mut values: Vec<_> = heard.take().into_iter().map(|(_, value, _)| value).collect();
    values.sort();
    assert!(values.into_iter().eq(0..20_000));
}

#[test]
fn a_listener_may_call_the_cache_and_may_panic() {
    let itself = Arc::new(OnceLock::<Numbers>::new());
    let weak = Arc::downgrade(&itself);
    let (cache, clock) = mocked(|cache| {
        cache.ttl(TTL).removal_listener(move |key, _, cause| {
            let itself = weak.upgrade().unwrap();
            let cache = itself.get().unwrap();
            if cause != Evicted {
                assert_eq!(cache.get_or_load(&(key + 1), || ok(9)), Ok(9));
            }
            cache.maintain();
            panic_quietly()
        })
    });
    itself.set(cache.clone()).unwrap();
    cache.insert(0, 0);
    cache.invalidate(&0);
    assert_eq!(cache.get(&1), Some(9));
    clock.advance(TTL);
    cache.maintain();
    assert_eq!(cache.get(&2), Some(9));
    (0..300).for_each(|key| cache.insert(1_000 + key, 0));
    assert_eq!(cache.len(), 100);
}

#[test]
fn an_unchanged_value_that_no_longer_fits_is_reported_once() {
    let (tell, heard) = channel();
    let builder = Cache::builder(1).removal_listener(move |_, _, cause| tell.send(cause).unwrap());
    let cache = builder.build().unwrap();
    cache.insert_item(1, Item::new(1).pinned());
    cache.set_capacity(0);
    cache.mark_stale(&1);
    let Claim::Lease(lease) = cache.claim(&1) else { panic!("the value is stale") };
    let unchanged = lease.previous().unwrap().clone().unchanged();
    lease.publish(unchanged);
    assert_eq!(Vec::from_iter(heard.try_iter()), [Evicted]);
}
