//! A row changes and is invalidated while it is being loaded. The old row must not outlive that.

use std::cell::{Cell, RefCell};
use std::task::Poll;

use herdless::{Claim, Item, LoadOptions};
use herdless_shim::race;
use herdless_shim::sync::{AtomicU64, Ordering};

use crate::Model;
use crate::fixture::{self, Cache};
use crate::polled::{Polled, second_poll};
use crate::token::Token;

const KEY: u32 = 0;
const SAME_HASH: u32 = 1;
const OTHER_KEY: u32 = 100;
const OLD: u32 = 10;
const NEW: u32 = 11;
const TAG: &str = "red";

/// Where a lookup finds another key with the hash and the tag of the one that is loading.
#[derive(Clone, Copy, PartialEq)]
enum Twin {
    None,
    Behind,
    Ahead,
}

type Change = fn(&Cache);

pub fn models() -> Vec<Model> {
    let changes: [(&str, Change); 4] = [
        ("invalidate", |cache| _ = cache.invalidate(&Token::new(KEY))),
        ("invalidate_all", Cache::invalidate_all),
        ("invalidate_keys_if", |cache| cache.invalidate_keys_if(|key| key.label() == KEY)),
        ("retain", |cache| cache.retain(|_, value| value.label() != OLD)),
    ];
    let mut models = Vec::new();
    for (name, change) in changes {
        let left = [None, Some(NEW)];
        models.extend([
            Model::showing(format!("changed row: {name} | a miss"), left, move || miss(change))
                .bounded(3),
            Model::showing(format!("changed row: {name} | a queued load"), left, move || {
                queued(change)
            })
            .bounded(3),
        ]);
    }
    let scans: [(&str, Change); 4] = [
        ("invalidate_all", Cache::invalidate_all),
        ("invalidate_keys_if", |cache| cache.invalidate_keys_if(|_| true)),
        ("retain", |cache| cache.retain(|_, value| value.label() != OLD)),
        ("invalidate_tag", |cache| cache.invalidate_tag(TAG)),
    ];
    for (name, change) in scans {
        let name = format!("changed row: {name} | a miss that is computed from its value");
        models.push(Model::showing(name, [None, Some(NEW)], move || derived(change)).bounded(2));
    }
    let name = "changed row: invalidate_all | claim, read its value";
    models.push(Model::showing(name, [None, Some(NEW)], derived_under_lease));
    let joined = [None, Some(None)];
    let publishing = |calls, twin| {
        Model::showing(format!("tag: {calls} | publish"), [false, true], move || tagged(twin))
    };
    models.extend([
        publishing("invalidate", Twin::None).bounded(3),
        publishing("insert a key of the same hash, invalidate", Twin::Behind).bounded(2),
        publishing("overwrite a key of the same hash, invalidate", Twin::Ahead).bounded(2),
        Model::showing("tag: invalidate | overwrite", [None, Some(NEW)], overwritten).bounded(2),
        Model::showing("tag: maintain | insert", [()], purged).bounded(2),
        Model::showing("tag: age the log | invalidate", [()], aged).bounded(2),
        Model::showing("tag: invalidate, join | publish", joined, || late_joiner(TAG)).bounded(2),
        Model::showing("tag: invalidate another, join | publish", [Some(Some(OLD))], || {
            late_joiner("blue")
        })
        .bounded(2),
        Model::showing("tag: invalidate, load | a miss", [NEW], tagged_miss).bounded(2),
    ]);
    models
}

struct Row(AtomicU64);

impl Row {
    fn new() -> Self {
        Self(AtomicU64::new(OLD.into()))
    }

    fn read(&self) -> Result<Token, ()> {
        Ok(Token::new(self.0.load(Ordering::Relaxed) as u32))
    }

    fn change(&self) {
        self.0.store(NEW.into(), Ordering::Relaxed);
    }
}

fn cache() -> Cache {
    fixture::warm(fixture::builder(1000), 2).0
}

/// Returns what the cache is left with.
fn miss(change: Change) -> Option<Option<u32>> {
    let (cache, row) = (cache(), Row::new());
    race(2, |thread| {
        if thread == 0 {
            return drop(cache.get_or_load(&Token::new(KEY), || row.read()));
        }
        row.change();
        change(&cache);
    })?;
    cache.check_invariants(|_, _| ());
    Some(fixture::get(&cache, KEY))
}

/// Returns what the cache is left with, for a key that a scan visits before the row's own.
fn derived(change: Change) -> Option<Option<u32>> {
    let (cache, row) = (cache(), Row::new());
    [KEY, OTHER_KEY].into_iter().for_each(|key| fixture::insert(&cache, key, OLD));
    let keys: Vec<_> = cache.iter().map(|(key, _)| key).collect();
    cache.invalidate(&keys[0]);
    cache.insert_item(keys[1].clone(), old_item());
    let load =
        |_| cache.get(&keys[1]).map_or_else(|| row.read(), Ok).map(|v| Item::new(v).tag(TAG));
    race(2, |thread| {
        if thread == 0 {
            return drop(cache.get_or_load_with(&keys[0], LoadOptions::new(), load));
        }
        row.change();
        change(&cache);
    })?;
    Some(fixture::get(&cache, keys[0].label()))
}

/// As `derived`, but short enough to try with old reads. A load that begins too late for the
/// invalidation to come back for it must find the old value gone.
fn derived_under_lease() -> Option<Option<u32>> {
    let cache = cache();
    fixture::insert(&cache, OTHER_KEY, OLD);
    let (lease, value) = race(2, |thread| {
        if thread == 0 {
            return Some((fixture::lease(&cache, KEY), fixture::get(&cache, OTHER_KEY)));
        }
        cache.invalidate_all();
        None
    })?
    .swap_remove(0)?;
    lease.publish(Token::new(value.unwrap_or(NEW)));
    Some(fixture::get(&cache, KEY))
}

/// The load has just been given its permit, and is spared unless it has begun.
fn queued(change: Change) -> Option<Option<u32>> {
    let (cache, _) = fixture::warm(fixture::builder(1000).max_concurrent_loads(1), 2);
    let (row, keys) = (Row::new(), [OTHER_KEY, KEY].map(Token::new));
    let mut running = Polled::waiting(cache.get_or_load_async(&keys[0], || async {
        second_poll().await;
        Ok::<_, ()>(Token::new(NEW))
    }));
    let load =
        RefCell::new(Polled::waiting(cache.get_or_load_async(&keys[1], || async { row.read() })));
    assert!(running.poll().is_ready());
    race(2, |thread| {
        if thread == 0 {
            return assert!(load.borrow_mut().poll().is_ready());
        }
        row.change();
        change(&cache);
    })?;
    Some(fixture::get(&cache, KEY))
}

fn old_item() -> Item<Token> {
    Item::new(Token::new(OLD)).tag(TAG)
}

/// Returns whether the value was stored for a while.
fn tagged(twin: Twin) -> Option<bool> {
    let cache = cache();
    if twin == Twin::Ahead {
        fixture::insert(&cache, SAME_HASH, NEW);
    }
    let lease = Cell::new(Some(fixture::lease(&cache, KEY)));
    let was_stored = race(2, |thread| {
        if thread == 0 {
            return lease.take().unwrap().publish(old_item());
        }
        if twin != Twin::None {
            cache.insert_item(Token::new(SAME_HASH), old_item());
        }
        cache.invalidate_tag(TAG);
        false
    })?[0];
    assert_eq!(cache.len(), 0, "a value outlived the invalidation of its tag");
    Some(was_stored)
}

/// Returns what the key is left with. A value that is left is still in the index.
fn overwritten() -> Option<Option<u32>> {
    let cache = cache();
    cache.insert_item(Token::new(KEY), old_item());
    race(2, |thread| match thread {
        0 => cache.invalidate_tag(TAG),
        _ => cache.insert_item(Token::new(KEY), Item::new(Token::new(NEW)).tag(TAG)),
    })?;
    let left = fixture::get(&cache, KEY);
    cache.invalidate_tag(TAG);
    assert_eq!(cache.len(), 0, "a value is missing from the index");
    Some(left)
}

/// The upkeep purges the index, but not of an entry that is about to be stored.
fn purged() -> Option<()> {
    let cache = cache();
    race(2, |thread| match thread {
        0 => cache.maintain(),
        _ => cache.insert_item(Token::new(KEY), old_item()),
    })?;
    cache.invalidate_tag(TAG);
    assert_eq!(cache.len(), 0, "a value is missing from the index");
    Some(())
}

/// The upkeep drops what is old in the log, but a load still learns of a new invalidation.
fn aged() -> Option<()> {
    let (cache, clock) = fixture::warm(fixture::builder(1000), 2);
    cache.invalidate_tag("blue");
    clock.advance(fixture::seconds(3600));
    let lease = fixture::lease(&cache, KEY);
    race(2, |thread| if thread == 0 { cache.maintain() } else { cache.invalidate_tag(TAG) })?;
    assert!(!lease.publish(old_item()), "the log lost an invalidation");
    Some(())
}

/// Returns what a claim after the invalidation came to. `None` is a lease of its own.
fn late_joiner(tag: &str) -> Option<Option<Option<u32>>> {
    let cache = cache();
    let lease = Cell::new(Some(fixture::lease(&cache, KEY)));
    let claim = race(2, |thread| {
        if thread == 0 {
            lease.take().unwrap().publish(old_item());
            return None;
        }
        cache.invalidate_tag(tag);
        Some(cache.claim(&Token::new(KEY)))
    })?
    .swap_remove(1)?;
    Some(match claim {
        Claim::Fresh(value) | Claim::Stale(value) => Some(Some(value.label())),
        Claim::Lease(_) => None,
        Claim::Wait(waiter) => match Polled::new(waiter.wait_async()).poll() {
            Poll::Ready(value) => Some(value.map(|value| value.label())),
            Poll::Pending => panic!("a waiter was not told"),
        },
    })
}

/// Returns what a call gets that starts after the invalidation.
fn tagged_miss() -> Option<u32> {
    let (cache, row) = (cache(), Row::new());
    let values = race(2, |thread| {
        if thread == 1 {
            row.change();
            cache.invalidate_tag(TAG);
        }
        let load = |_| row.read().map(|row| Item::new(row).tag(TAG));
        cache
            .get_or_load_with(&Token::new(KEY), LoadOptions::new(), load)
            .ok()
            .map(|served| served.value.label())
    })?;
    assert_ne!(fixture::get(&cache, KEY), Some(OLD));
    values[1]
}
