//! The list of overtaken loaders: never three at once, and no record or wake-up lost.

use std::cell::{Cell, RefCell};

use herdless_shim::race;

use crate::Model;
use crate::fixture::{self, Cache};
use crate::polled::{Polled, second_poll};
use crate::token::Token;

const KEY: u32 = 0;

pub fn models() -> Vec<Model> {
    type Change = fn(&Cache);
    let changes: [(&str, Change); 3] = [
        ("invalidate", invalidate),
        ("mark", |cache| _ = cache.mark_stale(&Token::new(KEY))),
        ("insert, invalidate", |cache| {
            fixture::insert(cache, KEY, 1);
            invalidate(cache);
        }),
    ];
    let against_an_end = |(name, change)| {
        Model::showing(format!("two loaders: {name} | the loader ends"), [()], move || {
            ending(change)
        })
        .bounded(3)
    };
    let mut models = Vec::from(changes.map(against_an_end));
    models.extend([
        Model::showing("two loaders: invalidate, load | the older ends", [false, true], third)
            .bounded(2),
        Model::showing("two loaders: invalidate, load | invalidate, load", [()], two_thirds)
            .bounded(2),
    ]);
    models
}

fn invalidate(cache: &Cache) {
    cache.invalidate(&Token::new(KEY));
}

struct Key {
    cache: Cache,
    running: Cell<u32>,
}

impl Key {
    fn new() -> Self {
        Self { cache: fixture::warm(fixture::builder(1000), 2).0, running: Cell::new(0) }
    }

    /// Starts a call whose loader, once it has begun, returns at the next poll.
    fn load(&self) -> Polled<'_, ()> {
        let loader = || async {
            assert!(self.running.replace(self.running.get() + 1) < 2, "three loaders at once");
            second_poll().await;
            self.running.set(self.running.get() - 1);
            Ok::<_, ()>(Token::new(1))
        };
        Polled::waiting(async move {
            drop(self.cache.get_or_load_async(&Token::new(KEY), loader).await)
        })
    }

    fn superseded_load(&self) -> Polled<'_, ()> {
        let load = self.load();
        invalidate(&self.cache);
        load
    }
}

/// A loader that has ended is not left on the list, so two more may begin.
fn ending(change: fn(&Cache)) -> Option<()> {
    let key = Key::new();
    let load = RefCell::new(key.load());
    race(2, |thread| {
        if thread == 0 { change(&key.cache) } else { assert!(load.borrow_mut().poll().is_ready()) }
    })?;
    invalidate(&key.cache);
    let _next = [key.superseded_load(), key.superseded_load()];
    assert_eq!(key.running.get(), 2, "a loader that has ended still counts");
    Some(())
}

/// Returns whether the third loader began within the race. If not, it has been woken.
fn third() -> Option<bool> {
    let key = Key::new();
    let (older, _newer) = (RefCell::new(key.superseded_load()), key.load());
    let mut third = race(2, |thread| {
        if thread == 1 {
            assert!(older.borrow_mut().poll().is_ready());
            return None;
        }
        invalidate(&key.cache);
        Some(key.load())
    })?
    .swap_remove(0)?;
    let has_begun = key.running.get() == 2;
    if !has_begun {
        assert!(third.is_woken(), "a load was left asleep");
        assert!(third.poll().is_pending() && key.running.get() == 2);
    }
    Some(has_begun)
}

/// Whichever of two callers supersedes the second loader, neither begins a third.
fn two_thirds() -> Option<()> {
    let key = Key::new();
    let _running = [key.superseded_load(), key.load()];
    race(2, |_| {
        invalidate(&key.cache);
        key.load()
    })?;
    Some(())
}
