//! Reclamation: a value may be dropped, and its memory reused, only after its last reader.

use herdless::Claim;
use herdless_shim::{Pins, as_thread, race};

use crate::Model;
use crate::fixture::{self, Cache};
use crate::token::{self, Token};

/// Small enough that each retired entry is a batch of its own.
const CAPACITY: u64 = 16;
const KEY: u32 = 0;
const FIRST: u32 = 1;

type Call = fn(&Cache);

pub fn models() -> Vec<Model> {
    let readers: [(&str, Call); 3] = [("get", get), ("pinned view", view), ("claim", claim)];
    let writers: [(&str, Call); 2] = [("overwrite", overwrite), ("invalidate, maintain", remove)];
    let mut models = Vec::new();
    for (reader, read) in readers {
        for (writer, write) in writers {
            let name = format!("reclaim: {reader} | {writer}");
            let model = freeing(&name, move || run_with(reader == "pinned view", read, write));
            models.push(match reader {
                "get" => model.with_pins(Pins::On).bounded(3),
                // A claim after an invalidation is a whole admission, and so a longer race.
                "claim" => model.with_pins(Pins::On).bounded(2),
                _ => model.with_pins(Pins::Crossbeam).bounded(2),
            });
        }
    }
    models.extend(holds().into_iter().chain(growth()));
    let two_writers = freeing("reclaim: overwrite | overwrite", || run(overwrite, overwrite));
    models.push(two_writers.with_pins(Pins::On).bounded(1));
    models
}

/// The first value must be dropped within some race, or the model shows nothing.
fn freeing(name: &str, run: impl Fn() -> Option<bool> + Send + Sync + 'static) -> Model {
    Model::between(name, [true].into(), [false, true].into(), run)
}

/// User code reads the value under no pin, while another thread frees what it can.
fn holds() -> [Model; 3] {
    let listener = || {
        let listening =
            fixture::builder(CAPACITY).removal_listener(|_, value, _| _ = value.label());
        let (cache, _) = fixture::warm(listening, 2);
        fixture::insert(&cache, KEY, FIRST);
        race(2, |thread| [invalidate, Cache::maintain][thread](&cache))?;
        Some(token::is_dropped(FIRST))
    };
    let invalidate_if: Call =
        |cache| _ = cache.invalidate_if(&Token::new(KEY), |it| it.label() == 0);
    let retain: Call = |cache| cache.retain(|_, value| value.label() > 0);
    [
        freeing("reclaim, hold: listener | maintain", listener),
        freeing("reclaim, hold: invalidate_if | overwrite", move || run(invalidate_if, overwrite)),
        freeing("reclaim, hold: retain | overwrite", move || run(retain, overwrite)),
    ]
    .map(|model| model.with_pins(Pins::On).bounded(2))
}

/// The old buckets are retired before the first value is, so they are freed if it is.
fn growth() -> [Model; 1] {
    let run = || {
        let (cache, _) = fixture::warm(fixture::builder(CAPACITY), 2);
        [(KEY, FIRST), (100, 9), (200, 9), (300, 9)]
            .into_iter()
            .for_each(|(key, value)| fixture::insert(&cache, key, value));
        warm_views(&cache);
        let grow: Call = |cache| {
            fixture::insert(cache, 400, 9);
            overwrite(cache);
        };
        let find: Call = |cache| assert!(read_twice(cache).is_some(), "a lookup lost its key");
        race(2, |thread| [find, grow][thread](&cache))?;
        assert!(herdless_shim::atomics_made_in_race() > 24, "the table did not grow");
        Some(token::is_dropped(FIRST))
    };
    [freeing("reclaim: pinned view | growth", run).with_pins(Pins::Crossbeam).bounded(1)]
}

/// crossbeam-epoch's atomics are loom's own, and must be older than the race: the shim orders
/// nothing in an execution that it cuts short.
fn warm_views(cache: &Cache) {
    (0..2).for_each(|thread| as_thread(thread, || drop(cache.pin())));
}

fn run(read: Call, write: Call) -> Option<bool> {
    run_with(false, read, write)
}

fn run_with(has_views: bool, read: Call, write: Call) -> Option<bool> {
    let (cache, _) = fixture::warm(fixture::builder(CAPACITY), 2);
    if has_views {
        warm_views(&cache);
    }
    fixture::insert(&cache, KEY, FIRST);
    race(2, |thread| [read, write][thread](&cache))?;
    Some(token::is_dropped(FIRST))
}

fn get(cache: &Cache) {
    fixture::get(cache, KEY);
}

fn view(cache: &Cache) {
    read_twice(cache);
}

fn read_twice(cache: &Cache) -> Option<[u32; 2]> {
    let view = cache.pin();
    let first = view.get(&Token::new(KEY));
    let second = view.get(&Token::new(KEY));
    let labels = first.zip(second).map(|(first, second)| [first.label(), second.label()]);
    assert!(labels.is_none_or(|labels| labels.is_sorted()), "a read went back in time");
    labels
}

fn claim(cache: &Cache) {
    assert!(matches!(cache.claim(&Token::new(KEY)), Claim::Fresh(_) | Claim::Lease(_)));
}

/// Each write tries again to free the first value.
fn overwrite(cache: &Cache) {
    (1..=2).for_each(|later| fixture::insert(cache, KEY, FIRST + later));
}

fn invalidate(cache: &Cache) {
    assert!(cache.invalidate(&Token::new(KEY)));
}

fn remove(cache: &Cache) {
    invalidate(cache);
    cache.maintain();
}
