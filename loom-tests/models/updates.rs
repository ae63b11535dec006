//! Async updates, which queue for their key and then hold its lease.

use std::cell::Cell;

use herdless::{Update, UpdateError};
use herdless_shim::race;

use crate::Model;
use crate::fixture::{self, Bell, Cache, run_task};
use crate::queues::UpdateQueues;
use crate::token::Token;

const KEY: u32 = 0;
const FIRST: u32 = 1;
const WRITTEN: u32 = 10;

/// The update's answer, which is `None` if it was superseded, and what the key is left with.
type Outcome = (Option<u32>, Option<u32>);

pub fn models() -> Vec<Model> {
    let insert = |cache: &Cache| fixture::insert(cache, KEY, WRITTEN);
    let invalidate = |cache: &Cache| _ = cache.invalidate(&Token::new(KEY));
    let load = |cache: &Cache| {
        drop(cache.get_or_load(&Token::new(KEY), || Ok::<_, ()>(Token::new(WRITTEN))));
    };
    let (stored, last) = (|value| (Some(value), Some(value)), Some(WRITTEN));
    let inserted = [(Some(FIRST + 1), last), (None, last), stored(WRITTEN + 1)];
    let invalidated = [(Some(FIRST + 1), None), (None, None), stored(1)];
    let loaded = [stored(1), stored(WRITTEN + 1)];
    vec![
        Model::showing("async update | async update", [[2, 3], [3, 2]], both).bounded(2),
        Model::showing("async update | insert", inserted, move || beside(true, insert)).bounded(2),
        Model::showing("async update | invalidate", invalidated, move || beside(true, invalidate))
            .bounded(2),
        Model::showing("async update | a miss", loaded, move || beside(false, load)).bounded(2),
        Model::showing("async update, in line: end | the next gives up", [()], given_up),
        Model::showing("async update, in line: end | join", [false, true], joined),
    ]
}

fn cache(has_value: bool) -> Cache {
    let (cache, _) = fixture::warm(fixture::builder(1000), 2);
    if has_value {
        fixture::insert(&cache, KEY, FIRST);
    }
    cache
}

fn increment(cache: &Cache) -> Option<u32> {
    let next = |old: Option<Token>| async move {
        Update::Set(Token::new(old.map_or(0, |old| old.label()) + 1))
    };
    match run_task(cache.entry(&Token::new(KEY)).update_async(next)) {
        Ok(Some(value)) => Some(value.label()),
        Err(UpdateError::Superseded) => None,
        _ => panic!("neither stored nor superseded"),
    }
}

fn both() -> Option<[u32; 2]> {
    let cache = cache(true);
    let values = race(2, |_| increment(&cache).expect("one update superseded another"))?;
    assert_eq!(fixture::get(&cache, KEY), Some(FIRST + 2));
    values.try_into().ok()
}

fn beside(has_value: bool, other: fn(&Cache)) -> Option<Outcome> {
    let cache = cache(has_value);
    let answers = race(2, |thread| {
        if thread == 0 {
            return increment(&cache);
        }
        other(&cache);
        None
    })?;
    cache.check_invariants(|_, _| ());
    Some((answers[0], fixture::get(&cache, KEY)))
}

/// A turn that is handed to an update just as it gives up goes on to the next.
fn given_up() -> Option<()> {
    let (queues, (bell, waker)) = (UpdateQueues::default(), Bell::new());
    let [first, second, last] = [(); 3].map(|()| queues.join(0, &KEY, KEY));
    assert!(last.turn.poll(&mut None, &waker).is_none());
    let ahead = [first, second].map(|update| Cell::new(Some(update)));
    race(2, |thread| drop(ahead[thread].take()))?;
    assert!(bell.has_rung() && last.turn.result().is_some(), "an update was left asleep");
    Some(())
}

/// Returns whether the newcomer had to wait.
fn joined() -> Option<bool> {
    let (queues, (bell, waker)) = (UpdateQueues::default(), Bell::new());
    let running = Cell::new(Some(queues.join(0, &KEY, KEY)));
    let (_newcomer, waits) = race(2, |thread| {
        if thread == 1 {
            drop(running.take());
            return None;
        }
        let newcomer = queues.join(0, &KEY, KEY);
        let waits = newcomer.turn.poll(&mut None, &waker).is_none();
        Some((newcomer, waits))
    })?
    .swap_remove(0)?;
    assert_eq!(bell.has_rung(), waits, "an update was left asleep");
    Some(waits)
}
