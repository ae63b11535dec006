//! The calls that visit every entry, against calls on one key.

use std::cell::Cell;

use herdless::{Item, MockClock};
use herdless_shim::race;

use crate::Model;
use crate::fixture::{self, Cache, seconds};
use crate::token::Token;

const KEY: u32 = 0;
const OTHER_KEY: u32 = 100;
const OLD: u32 = 1;
const NEW: u32 = 2;
const TTL: u64 = 10;

type Call = fn(&Cache);

pub fn models() -> Vec<Model> {
    let invalidations: [(&str, Call); 3] = [
        ("invalidate_all", Cache::invalidate_all),
        ("retain", |cache| cache.retain(|_, _| false)),
        ("invalidate_tag", |cache| cache.invalidate_tag("tag")),
    ];
    let mut models = vec![
        Model::showing("upkeep: sweep | overwrite the expired key", [()], || sweep(KEY)).bounded(3),
        Model::showing("upkeep: sweep | admit a key", [()], || sweep(OTHER_KEY)).bounded(3),
        Model::showing("upkeep: sweep | admit a twin", [()], || sweep(KEY + 1)).bounded(3),
        Model::showing("upkeep: sweep in vain | admit a key", [()], || admitted(OTHER_KEY)),
        Model::showing("upkeep: sweep in vain | admit a twin", [()], || admitted(KEY + 1)),
        Model::showing("upkeep: sweep | a miss", [()], loaded).bounded(2),
        Model::showing("upkeep: sweep | overwrite a fresh key", [()], postponed),
        Model::showing("upkeep: sweep | shorten a TTL", [()], shortened),
        Model::showing("upkeep: sweep | drop a lease", [()], released),
        Model::showing("upkeep: invalidate_if | overwrite", [false, true], conditional),
        Model::showing("upkeep: sweep | read a key that is nearly idle", [false, true], idle)
            .bounded(2),
        Model::showing("upkeep: forget errors | fail", [()], forgotten).bounded(2),
        Model::showing("upkeep: admit | admit, when full of expired keys", [()], making_room)
            .bounded(2),
        Model::showing("upkeep: lower the capacity | admit", [()], lowered),
        Model::showing("upkeep: shed an excess | lower the capacity", [()], shedding).bounded(2),
    ];
    for (name, invalidate) in invalidations {
        for (key, has_value) in [("cold", false), ("stale", true)] {
            let title = format!("upkeep: {name} | publish on a {key} key");
            let model =
                Model::showing(title, [false, true], move || superseded(invalidate, has_value));
            // The log and the index of tags add too many steps to try every order.
            models.push(if name == "invalidate_tag" { model.bounded(3) } else { model });
        }
    }
    models
}

fn expired() -> (Cache, MockClock) {
    let (cache, clock) = fixture::warm(fixture::builder(1000).ttl(seconds(TTL)), 2);
    fixture::insert(&cache, KEY, OLD);
    clock.advance(seconds(TTL));
    (cache, clock)
}

fn beside_sweep(cache: &Cache, call: impl Fn()) -> Option<()> {
    race(2, |thread| if thread == 0 { cache.maintain() } else { call() })?;
    cache.check_invariants(|_, _| ());
    Some(())
}

/// The entries that are left `later`, with no traffic.
fn left(cache: &Cache, clock: &MockClock, later: u64) -> usize {
    clock.advance(seconds(later));
    cache.maintain();
    cache.len()
}

fn sweep(key: u32) -> Option<()> {
    let (cache, clock) = expired();
    beside_sweep(&cache, || fixture::insert(&cache, key, NEW))?;
    assert_eq!(fixture::get(&cache, key), Some(NEW));
    assert_eq!((cache.len(), left(&cache, &clock, TTL)), (1, 0));
    Some(())
}

/// The sweep has nothing to remove, which makes the race short enough to try it with old reads.
/// Either it sees the new key, or the writer sees the deadline cleared.
fn admitted(key: u32) -> Option<()> {
    let (cache, clock) = expired();
    // An overwrite leaves the old deadline behind.
    cache.insert_with_ttl(Token::new(KEY), Token::new(OLD), seconds(2 * TTL));
    beside_sweep(&cache, || fixture::insert(&cache, key, NEW))?;
    assert_eq!((cache.len(), left(&cache, &clock, TTL)), (2, 1));
    Some(())
}

fn loaded() -> Option<()> {
    let (cache, clock) = expired();
    let load = || Ok::<_, ()>(Token::new(NEW));
    beside_sweep(&cache, || assert!(cache.get_or_load(&Token::new(OTHER_KEY), load).is_ok()))?;
    assert_eq!((cache.len(), left(&cache, &clock, TTL)), (1, 0));
    Some(())
}

/// The usual overwrite does not tell the sweep.
fn postponed() -> Option<()> {
    let (cache, clock) = expired();
    fixture::insert(&cache, OTHER_KEY, OLD);
    clock.advance(seconds(1));
    beside_sweep(&cache, || fixture::insert(&cache, OTHER_KEY, NEW))?;
    assert_eq!((left(&cache, &clock, TTL - 1), left(&cache, &clock, 1)), (1, 0));
    Some(())
}

fn shortened() -> Option<()> {
    let (cache, clock) = expired();
    fixture::insert(&cache, OTHER_KEY, OLD);
    let shorten = || cache.insert_with_ttl(Token::new(OTHER_KEY), Token::new(NEW), seconds(1));
    beside_sweep(&cache, shorten)?;
    assert_eq!(left(&cache, &clock, 1), 0);
    Some(())
}

/// A sweep passes over a key that is loading.
fn released() -> Option<()> {
    let (cache, clock) = expired();
    let lease = Cell::new(Some(fixture::lease(&cache, KEY)));
    beside_sweep(&cache, || drop(lease.take()))?;
    assert_eq!(left(&cache, &clock, 0), 0);
    Some(())
}

/// Returns whether the read came in time. A key that is left still goes once it is idle.
fn idle() -> Option<bool> {
    let (cache, clock) = fixture::warm(fixture::builder(1000).time_to_idle(seconds(TTL)), 2);
    fixture::insert(&cache, KEY, OLD);
    clock.advance(seconds(TTL - 1));
    let was_read = race(2, |thread| {
        if thread == 0 {
            clock.advance(seconds(1));
            cache.maintain();
        }
        thread == 1 && fixture::get(&cache, KEY).is_some()
    })?[1];
    cache.check_invariants(|_, _| ());
    assert!(was_read || cache.is_empty(), "an idle key was left");
    assert_eq!(left(&cache, &clock, TTL), 0);
    Some(was_read)
}

/// The upkeep drops its records of keys that failed and have gone, but not that of a new failure.
fn forgotten() -> Option<()> {
    let (cache, _) = fixture::warm(fixture::builder(1000), 2);
    for key in [200, 300, 400] {
        fixture::lease(&cache, key).fail(());
        cache.invalidate(&Token::new(key));
    }
    let lease = Cell::new(Some(fixture::lease(&cache, KEY)));
    beside_sweep(&cache, || lease.take().unwrap().fail(()))
}

/// Two writers share one pass over the deadlines, and neither evicts a live key.
fn making_room() -> Option<()> {
    let (cache, clock) = fixture::warm(fixture::builder(3).ttl(seconds(TTL)), 2);
    cache.insert_with_ttl(Token::new(KEY), Token::new(OLD), seconds(2 * TTL));
    [200, 300].into_iter().for_each(|key| fixture::insert(&cache, key, OLD));
    clock.advance(seconds(TTL));
    race(2, |thread| fixture::insert(&cache, [400, 500][thread], NEW))?;
    cache.check_invariants(|_, _| ());
    let values = [KEY, 400, 500].map(|key| fixture::get(&cache, key));
    assert_eq!(values, [OLD, NEW, NEW].map(Some), "a live key made way");
    Some(())
}

/// A writer that went by the old capacity leaves its excess to the upkeep.
fn lowered() -> Option<()> {
    let (cache, _) = fixture::warm(fixture::builder(2), 2);
    fixture::insert(&cache, KEY, OLD);
    race(2, |thread| match thread {
        0 => cache.set_capacity(1),
        _ => fixture::insert(&cache, OTHER_KEY, NEW),
    })?;
    cache.maintain();
    cache.check_invariants(|_, _| ());
    assert!(cache.len() <= 1, "over capacity after the upkeep");
    Some(())
}

/// Each may evict for the new capacity, but together they evict no more than it takes.
fn shedding() -> Option<()> {
    let (cache, _) = fixture::warm(fixture::builder(3), 2);
    [KEY, OTHER_KEY].into_iter().for_each(|key| fixture::insert(&cache, key, OLD));
    // This leaves the upkeep a note to look for an excess.
    cache.set_capacity(2);
    beside_sweep(&cache, || cache.set_capacity(1))?;
    assert_eq!(cache.len(), 1);
    Some(())
}

fn conditional() -> Option<bool> {
    let (cache, _) = fixture::warm(fixture::builder(1000), 2);
    fixture::insert(&cache, KEY, OLD);
    let removed = race(2, |thread| {
        if thread == 1 {
            fixture::insert(&cache, KEY, NEW);
        }
        thread == 0 && cache.invalidate_if(&Token::new(KEY), |value| value.label() == OLD)
    })?;
    assert_eq!(fixture::get(&cache, KEY), Some(NEW));
    Some(removed[0])
}

/// Whichever comes first, the loaded value is not there afterwards.
fn superseded(invalidate: Call, has_value: bool) -> Option<bool> {
    let (cache, _) = if has_value { expired() } else { fixture::warm(fixture::builder(1000), 2) };
    let lease = Cell::new(Some(fixture::lease(&cache, KEY)));
    let was_stored = race(2, |thread| {
        if thread == 1 {
            return lease.take().unwrap().publish(Item::new(Token::new(NEW)).tag("tag"));
        }
        invalidate(&cache);
        fixture::get(&cache, KEY).is_some()
    })?;
    assert!(!was_stored[0] && fixture::get(&cache, KEY).is_none());
    cache.check_invariants(|_, _| ());
    Some(was_stored[1])
}
