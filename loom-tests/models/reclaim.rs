//! Reclamation: a value may be dropped, and its memory reused, only after its last reader.

use herdless::Claim;
use herdless_shim::{Pins, as_thread, exit_thread, race};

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
            // The value must be dropped within some race, or the model shows nothing.
            let model = |collector| {
                let name = format!("reclaim, {collector}: {reader} | {writer}");
                Model::between(name, [true].into(), [false, true].into(), move || run(read, write))
            };
            // A claim after an invalidation is a whole admission, and so a longer race.
            let bound = if reader == "claim" { 1 } else { 2 };
            models.push(model("eager").with_pins(Pins::Eager).bounded(bound + 1));
            models.push(model("crossbeam").with_pins(Pins::Crossbeam).bounded(bound));
        }
    }
    models.extend(across_groups().into_iter().chain(holds()).chain(growth()));
    models.push(Model::showing("reclaim: one stripe for two writers", [()], hand_over));
    models
}

/// The first value must be dropped within some race.
fn freeing(name: &str, run: impl Fn() -> Option<bool> + Send + Sync + 'static) -> Model {
    Model::between(name, [true].into(), [false, true].into(), run)
}

/// The reader's collector is not the writer's.
fn across_groups() -> [Model; 5] {
    [
        freeing("reclaim, two groups, eager: get | overwrite", || in_two_groups(overwrite, true))
            .with_pins(Pins::Eager)
            .bounded(2),
        freeing("reclaim, two groups, crossbeam: get | remove", || in_two_groups(remove, true))
            .with_pins(Pins::Crossbeam)
            .bounded(1),
        freeing("reclaim, a new group, eager: get | overwrite", || in_two_groups(overwrite, false))
            .with_pins(Pins::Eager)
            .bounded(2),
        freeing("reclaim, a new group, eager: get | invalidate", || {
            in_two_groups(invalidate, false)
        })
        .with_pins(Pins::Eager),
        freeing("reclaim, a group ends, eager: get, exit | remove", leaving_group)
            .with_pins(Pins::Eager)
            .bounded(2),
    ]
}

/// No grace period waits for a group whose last member has left.
fn leaving_group() -> Option<bool> {
    let cache = with_full_group();
    as_thread(1, || get(&cache));
    race(2, |thread| {
        if thread == 0 {
            return remove(&cache);
        }
        get(&cache);
        exit_thread();
    })?;
    Some(token::is_dropped(FIRST))
}

/// Seven threads that take no part fill the writer's group.
fn with_full_group() -> Cache {
    let (cache, _) = fixture::warm(fixture::builder(CAPACITY), 1);
    fixture::insert(&cache, KEY, FIRST);
    (10..17).for_each(|thread| as_thread(thread, || get(&cache)));
    cache
}

fn in_two_groups(write: Call, has_reader_joined: bool) -> Option<bool> {
    let cache = with_full_group();
    if has_reader_joined {
        as_thread(1, || get(&cache));
    }
    race(2, |thread| [write, get][thread](&cache))?;
    Some(token::is_dropped(FIRST))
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
    .map(|model| model.with_pins(Pins::Eager).bounded(2))
}

/// The old buckets are retired before the first value is, so they are freed if it is.
fn growth() -> [Model; 1] {
    let run = || {
        let (cache, _) = fixture::warm(fixture::builder(CAPACITY), 2);
        [(KEY, FIRST), (100, 9), (200, 9), (300, 9)]
            .into_iter()
            .for_each(|(key, value)| fixture::insert(&cache, key, value));
        let grow: Call = |cache| {
            fixture::insert(cache, 400, 9);
            overwrite(cache);
        };
        let find: Call = |cache| assert!(read_twice(cache).is_some(), "a lookup lost its key");
        race(2, |thread| [find, grow][thread](&cache))?;
        assert!(herdless_shim::atomics_made_in_race() > 24, "the table did not grow");
        Some(token::is_dropped(FIRST))
    };
    [freeing("reclaim, crossbeam: pinned view | growth", run).with_pins(Pins::Crossbeam).bounded(1)]
}

/// Overwrites of different keys share nothing but the stripe, so nothing else orders them.
fn hand_over() -> Option<()> {
    let (cache, _) = fixture::warm(fixture::builder(1000), 1);
    for thread in 0..2 {
        as_thread(thread, || fixture::insert(&cache, 100 * thread as u32, FIRST));
    }
    race(2, |thread| fixture::insert(&cache, 100 * thread as u32, 2))?;
    assert_eq!([0, 100].map(|key| fixture::get(&cache, key)), [Some(2); 2]);
    Some(())
}

fn run(read: Call, write: Call) -> Option<bool> {
    let (cache, _) = fixture::warm(fixture::builder(CAPACITY), 2);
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

/// A grace period is two advances of the epoch, and each write makes one.
fn overwrite(cache: &Cache) {
    (1..=3).for_each(|later| fixture::insert(cache, KEY, FIRST + later));
}

fn invalidate(cache: &Cache) {
    assert!(cache.invalidate(&Token::new(KEY)));
}

fn remove(cache: &Cache) {
    invalidate(cache);
    cache.maintain();
}
