//! The usual miss, which publishes into its placeholder and takes its flight from a pool.

use std::cell::Cell;
use std::task::Poll;

use herdless::{Claim, Update};
use herdless_shim::{Pins, race};

use crate::Model;
use crate::fixture::{self, Cache};
use crate::polled::Polled;
use crate::token::Token;

const KEY: u32 = 0;
const SAME_HASH: u32 = 1;
const LOADED: u32 = 10;
const WRITTEN: u32 = 11;

/// What the other call saw of the key, and what the key is left with.
type Outcome = (Option<u32>, Option<u32>);
type Call = fn(&Cache) -> Option<u32>;

pub fn models() -> Vec<Model> {
    let (loaded, written) = (Some(LOADED), Some(WRITTEN));
    let races: [(&str, Call, &[Outcome]); 7] = [
        ("get", |cache| fixture::get(cache, KEY), &[(None, loaded), (loaded, loaded)]),
        ("insert", |cache| insert(cache, KEY), &[(None, written)]),
        ("insert a key of the same hash", |cache| insert(cache, SAME_HASH), &[(None, loaded)]),
        ("remove", remove, &[(None, loaded), (None, None), (loaded, None)]),
        ("mark", mark, &[(None, loaded), (None, None), (loaded, None)]),
        ("update", update, &[(None, written), (loaded, written)]),
        ("maintain", maintain, &[(None, loaded)]),
    ];
    let model = |(name, call, outcomes): (&str, Call, &[Outcome])| {
        Model::showing(format!("fast path: a miss | {name}"), outcomes.to_vec(), move || {
            beside(call)
        })
        .bounded(3)
    };
    let mut models = Vec::from(races.map(model));
    models.push(Model::showing("fast path: a miss | join", [false, true], joining).bounded(3));
    let pooled =
        Model::showing("fast path: join | publish, reuse the flight", [false, true], reuse);
    models.push(pooled.with_pins(Pins::On).bounded(2));
    let growth = Model::showing("fast path: a miss | growth", [()], growing);
    models.push(growth.with_pins(Pins::On).bounded(2));
    models
}

/// The miss adds its placeholder to buckets that the other thread replaces and frees.
fn growing() -> Option<()> {
    let (cache, _) = fixture::warm(fixture::builder(16), 2);
    [100, 200, 300].into_iter().for_each(|key| _ = insert(&cache, key));
    race(2, |thread| match thread {
        0 => assert_eq!(miss(&cache, KEY, LOADED), Some(LOADED)),
        _ => [400, 500].into_iter().for_each(|key| _ = insert(&cache, key)),
    })?;
    cache.check_invariants(|_, _| ());
    assert_eq!((fixture::get(&cache, KEY), cache.len()), (Some(LOADED), 6));
    Some(())
}

fn insert(cache: &Cache, key: u32) -> Option<u32> {
    fixture::insert(cache, key, WRITTEN);
    None
}

fn remove(cache: &Cache) -> Option<u32> {
    cache.remove(&Token::new(KEY)).map(|value| value.label())
}

fn mark(cache: &Cache) -> Option<u32> {
    cache.mark_stale(&Token::new(KEY)).then_some(LOADED)
}

fn update(cache: &Cache) -> Option<u32> {
    let mut seen = None;
    cache.update(Token::new(KEY), |old| {
        seen = old.map(Token::label);
        Update::Set(Token::new(WRITTEN))
    });
    seen
}

fn maintain(cache: &Cache) -> Option<u32> {
    cache.maintain();
    None
}

fn miss(cache: &Cache, key: u32, value: u32) -> Option<u32> {
    cache.get_or_load(&Token::new(key), || Ok::<_, ()>(Token::new(value))).ok().map(|it| it.label())
}

fn beside(call: Call) -> Option<Outcome> {
    let (cache, _) = fixture::warm(fixture::builder(1000), 2);
    let seen =
        race(2, |thread| if thread == 0 { miss(&cache, KEY, LOADED) } else { call(&cache) })?;
    let left = fixture::get(&cache, KEY);
    assert!(seen[0] == Some(LOADED) || seen[0] == left, "the miss got a value from nowhere");
    cache.check_invariants(|_, _| ());
    Some((seen[1], left))
}

/// Returns whether the claim joined the miss. If so it is told, though the miss began unseen.
fn joining() -> Option<bool> {
    let (cache, _) = fixture::warm(fixture::builder(1000), 2);
    let waiter = race(2, |thread| {
        if thread == 0 {
            assert_eq!(miss(&cache, KEY, LOADED), Some(LOADED));
            return None;
        }
        match cache.claim(&Token::new(KEY)) {
            Claim::Wait(waiter) => Some(waiter),
            _ => None,
        }
    })?
    .swap_remove(1);
    let Some(waiter) = waiter else { return Some(false) };
    let result = Polled::new(waiter.wait_async()).poll();
    assert_eq!(result.map(|value| value.map(|value| value.label())), Poll::Ready(Some(LOADED)));
    Some(true)
}

/// Returns whether the claim joined the load. Whatever becomes of its flight, it gets its own key's
/// value, and so does a waiter on the flight's next load.
fn reuse() -> Option<bool> {
    // So small that whatever is retired is a batch of its own.
    let (cache, _) = fixture::warm(fixture::builder(16), 2);
    insert(&cache, 100);
    let lease = Cell::new(Some(fixture::lease(&cache, KEY)));
    let result = |waiter: herdless::Waiter<Token>| {
        let result = Polled::new(waiter.wait_async()).poll();
        result.map(|value| value.map(|value| value.label()))
    };
    let next = Cell::new(None);
    let claim = race(2, |thread| {
        if thread == 0 {
            return Some(cache.claim(&Token::new(KEY)));
        }
        lease.take().unwrap().publish(Token::new(LOADED));
        // Only a write that retires something recycles the flights of earlier ones.
        cache.invalidate(&Token::new(100));
        next.set(Some(fixture::lease(&cache, 200)));
        None
    })?
    .swap_remove(0)?;
    cache.check_invariants(|_, _| ());
    let waiter = fixture::waiter(&cache, 200);
    next.take().unwrap().publish(Token::new(WRITTEN));
    assert_eq!(result(waiter), Poll::Ready(Some(WRITTEN)));
    match claim {
        Claim::Fresh(value) => assert_eq!(value.label(), LOADED),
        Claim::Wait(waiter) => {
            assert_eq!(result(waiter), Poll::Ready(Some(LOADED)));
            return Some(true);
        }
        _ => panic!("the key is loading or fresh"),
    }
    Some(false)
}
