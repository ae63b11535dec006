//! Reclamation: a value may be dropped, and its memory reused, only after its last reader.

use herdless::Claim;
use herdless_shim::{Pins, race};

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
            models.push(model("eager").with_pins(Pins::Eager).bounded(3));
            // A claim after an invalidation is a whole admission, too long for two preemptions.
            let bound = if reader == "claim" { 1 } else { 2 };
            models.push(model("crossbeam").with_pins(Pins::Crossbeam).bounded(bound));
        }
    }
    models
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
    let view = cache.pin();
    let first = view.get(&Token::new(KEY));
    let second = view.get(&Token::new(KEY));
    let labels = first.zip(second).map(|(first, second)| [first.label(), second.label()]);
    assert!(labels.is_none_or(|labels| labels.is_sorted()), "a read went back in time");
}

fn claim(cache: &Cache) {
    assert!(matches!(cache.claim(&Token::new(KEY)), Claim::Fresh(_) | Claim::Lease(_)));
}

/// A grace period is two advances of the epoch, and each write makes one.
fn overwrite(cache: &Cache) {
    (1..=3).for_each(|later| fixture::insert(cache, KEY, FIRST + later));
}

fn remove(cache: &Cache) {
    assert!(cache.invalidate(&Token::new(KEY)));
    cache.maintain();
}
