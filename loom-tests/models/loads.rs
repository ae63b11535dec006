//! Whole loading calls, on threads and in tasks.

use std::cell::{Cell, RefCell};
use std::future::pending;
use std::sync::mpsc::channel;
use std::task::{Context, Poll, Waker};

use herdless::{LoadError, Loader, MockClock};
use herdless_shim::race;
use herdless_shim::sync::{AtomicU64, Ordering};

use crate::Model;
use crate::fixture::{self, Cache, run_task, seconds};
use crate::polled::Polled;
use crate::token::Token;

const KEY: u32 = 0;
const OTHER_KEY: u32 = 100;
const OLD: u32 = 1;
/// What the loader of each thread brings.
const NEW: [u32; 2] = [10, 11];

pub fn models() -> Vec<Model> {
    let [a, b] = NEW;
    let mut models = vec![
        Model::showing("load: stale key, two callers", [[a, OLD], [OLD, b], [a, a], [b, b]], stale),
        Model::showing("load: two callers fail", [1, 2], failing).bounded(3),
        Model::showing("load: two keys, a cap of 1", [NEW], capped).bounded(3),
        Model::showing("load: two overlapping batches", [2], batches).bounded(2),
        Model::showing("load: start in the background | insert", [false, true], written).bounded(2),
        Model::showing("load: a loader waits | its load queues, a cap of 1", [a], lending)
            .bounded(2),
    ];
    for (caller, is_task) in [("thread", false), ("task", true)] {
        let name = |other| format!("load: {other} | {caller}");
        models.extend([
            Model::showing(name("thread"), [[a, a], [b, b]], move || cold(is_task)).bounded(3),
            Model::showing(name("cancel the leading task"), [a], move || cancelled(is_task)),
            Model::showing(name("the lease runs out"), [a], move || hung(is_task)),
            Model::showing(name("invalidate, publish"), [a, b], move || superseded(is_task))
                .bounded(3),
        ]);
    }
    models
}

fn cache() -> (Cache, herdless::MockClock) {
    let builder = fixture::builder(1000).ttl(seconds(100)).stale_while_revalidate(seconds(100));
    fixture::warm(builder.lease(seconds(1)), 2)
}

fn load(cache: &Cache, key: u32, is_task: bool, loader: impl FnOnce() -> u32) -> u32 {
    let (key, loader) = (Token::new(key), || Ok::<_, ()>(Token::new(loader())));
    let value = match is_task {
        true => run_task(cache.get_or_load_async(&key, || async { loader() })),
        false => cache.get_or_load(&key, loader),
    };
    value.expect("no loader fails").label()
}

fn only_one_loads(cache: &Cache, is_task: bool) -> Option<[u32; 2]> {
    let loaded = Cell::new(None);
    let loader = |value| {
        assert_eq!(loaded.replace(Some(value)), None, "a second load");
        value
    };
    let values =
        race(2, |thread| load(cache, KEY, is_task && thread == 1, || loader(NEW[thread])))?;
    assert_eq!(fixture::get(cache, KEY), loaded.get());
    values.try_into().ok()
}

fn cold(is_task: bool) -> Option<[u32; 2]> {
    only_one_loads(&cache().0, is_task)
}

fn stale() -> Option<[u32; 2]> {
    let (cache, clock) = cache();
    fixture::insert(&cache, KEY, OLD);
    clock.advance(seconds(100));
    only_one_loads(&cache, true)
}

/// Returns the number of loads. A caller that did not load has the other's error.
fn failing() -> Option<usize> {
    let ((cache, _), loads) = (cache(), Cell::new(0));
    let errors = race(2, |thread| {
        let loader = || {
            loads.set(loads.get() + 1);
            Err::<Token, _>(thread)
        };
        match cache.get_or_load(&Token::new(KEY), loader) {
            Err(LoadError::Failed(error)) => *error,
            _ => panic!("not a loader's error"),
        }
    })?;
    assert_eq!(errors[0] == errors[1], loads.get() == 1);
    Some(loads.get())
}

/// Thread 0 loads while thread 1 does `other`. Returns the value, which is stored.
fn beside(cache: &Cache, is_task: bool, other: impl Fn()) -> Option<u32> {
    let values = race(2, |thread| {
        if thread == 0 {
            return load(cache, KEY, is_task, || NEW[0]);
        }
        other();
        0
    })?;
    // The result of a superseded load reaches its waiters, but not the cache.
    assert_eq!(fixture::get(cache, KEY), (values[0] == NEW[0]).then_some(NEW[0]));
    Some(values[0])
}

fn cancelled(is_task: bool) -> Option<u32> {
    let ((cache, _), key) = (cache(), Token::new(KEY));
    let mut leader = Box::pin(cache.get_or_load_async(&key, pending::<Result<Token, ()>>));
    assert!(leader.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    let leader = Cell::new(Some(leader));
    beside(&cache, is_task, || drop(leader.take()))
}

fn hung(is_task: bool) -> Option<u32> {
    let (cache, clock) = cache();
    let lease = fixture::lease(&cache, KEY);
    let value = beside(&cache, is_task, || clock.advance(seconds(1)))?;
    assert!(!lease.publish(Token::new(NEW[1])), "a later load's result is there");
    Some(value)
}

fn superseded(is_task: bool) -> Option<u32> {
    let (cache, _) = cache();
    let lease = Cell::new(Some(fixture::lease(&cache, KEY)));
    beside(&cache, is_task, || {
        cache.invalidate(&Token::new(KEY));
        assert!(!lease.take().unwrap().publish(Token::new(NEW[1])));
    })
}

fn capped() -> Option<[u32; 2]> {
    let (cache, _) = fixture::warm(fixture::builder(1000).max_concurrent_loads(1), 2);
    let running = AtomicU64::new(0);
    let loader = |value| {
        assert_eq!(running.fetch_add(1, Ordering::Relaxed), 0, "the cap was exceeded");
        running.fetch_sub(1, Ordering::Relaxed);
        value
    };
    let keys = [KEY, OTHER_KEY];
    race(2, |thread| load(&cache, keys[thread], thread == 1, || loader(NEW[thread])))?
        .try_into()
        .ok()
}

/// The load's task never runs, so only the write can answer its caller. Returns whether the caller
/// had to wait for that.
fn written() -> Option<bool> {
    let (spawn, _never_run) = channel();
    let loader = Loader::spawned(
        move |task| spawn.send(task).unwrap(),
        |_, _| async { Ok::<_, ()>(Token::new(OLD).into()) },
    );
    let loading = fixture::builder(1000).clock(MockClock::new()).build_loading(loader).unwrap();
    fixture::warm_up(loading.cache(), 2);
    let key = Token::new(KEY);
    let call = RefCell::new(Polled::new(loading.get_async(&key)));
    let mut answer = race(2, |thread| {
        if thread == 0 {
            return call.borrow_mut().poll();
        }
        fixture::insert(loading.cache(), KEY, NEW[1]);
        Poll::Pending
    })?
    .swap_remove(0);
    let has_waited = answer.is_pending();
    if has_waited {
        assert!(call.borrow().is_woken(), "a caller was left asleep");
        answer = call.borrow_mut().poll();
    }
    assert!(matches!(answer, Poll::Ready(Ok(value)) if value.label() == NEW[1]));
    Some(has_waited)
}

/// The loader has the only permit, and needs a key that another caller may be queueing for.
fn lending() -> Option<u32> {
    let (cache, _) = fixture::warm(fixture::builder(1000).max_concurrent_loads(1), 2);
    let before = cache.stats().loads;
    let values = race(2, |thread| {
        let part = || load(&cache, OTHER_KEY, false, || NEW[0]);
        if thread == 0 { load(&cache, KEY, false, part) } else { part() }
    })?;
    assert_eq!((values[1], cache.stats().loads), (values[0], before + 2));
    assert_eq!(load(&cache, 200, false, || OLD), OLD, "the permit was lost");
    Some(values[0])
}

/// Two callers want two keys in opposite orders. Returns how many keys were loaded.
fn batches() -> Option<usize> {
    let ((cache, _), loaded) = (cache(), RefCell::new(Vec::new()));
    race(2, |thread| {
        let mut keys = [KEY, OTHER_KEY].map(Token::new);
        keys.rotate_left(thread);
        let loader = |claimed: Vec<Token>| {
            loaded.borrow_mut().extend(claimed.iter().map(Token::label));
            Ok::<_, ()>(claimed.into_iter().map(|key| (key.clone(), key)))
        };
        for (key, value) in keys.iter().zip(cache.get_or_load_many(&keys, loader)) {
            assert!(value.is_ok_and(|value| value.as_ref() == Some(key)));
        }
    })?;
    Some(loaded.take().len())
}
