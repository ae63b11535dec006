//! User code never runs where it could hold other callers up, or break the cache.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::thread;

use herdless::{Cache, MockClock, Update};

use crate::support::*;

thread_local! {
    /// What to do, once, when this thread next runs a `Hooked` value's user code.
    static ON_DROP: Cell<Option<Box<dyn FnOnce()>>> = const { Cell::new(None) };
    static ON_CLONE: Cell<Option<Box<dyn FnOnce()>>> = const { Cell::new(None) };
    static ON_WEIGH: Cell<Option<Box<dyn FnOnce()>>> = const { Cell::new(None) };
    static ON_REMOVAL: Cell<Option<Box<dyn FnOnce()>>> = const { Cell::new(None) };
}

type Hook = &'static thread::LocalKey<Cell<Option<Box<dyn FnOnce()>>>>;

fn run(hook: Hook) {
    if let Ok(Some(action)) = hook.try_with(Cell::take) {
        action();
    }
}

#[derive(Debug, PartialEq)]
struct Hooked(u32);

impl Clone for Hooked {
    fn clone(&self) -> Self {
        run(&ON_CLONE);
        Self(self.0)
    }
}

impl Drop for Hooked {
    fn drop(&mut self) {
        run(&ON_DROP);
    }
}

/// Small enough to have one shard, so that any lock held would stop everybody.
fn hooked() -> (Cache<u32, Hooked>, MockClock) {
    let clock = MockClock::new();
    let weigh = |_: &u32, _: &Hooked| {
        run(&ON_WEIGH);
        1
    };
    let builder = Cache::builder(50).ttl(TTL).clock(clock.clone()).weigher(weigh);
    (builder.removal_listener(|_, _, _| run(&ON_REMOVAL)).build().unwrap(), clock)
}

/// Uses every kind of write. Returns with 50 entries, `KEY` among them.
fn work(cache: &Cache<u32, Hooked>) {
    for key in 100..400 {
        cache.insert(key, Hooked(key));
        cache.mark_stale(&key);
        assert_eq!(cache.get_or_load(&key, || ok(Hooked(0))).unwrap().0, 0);
    }
    cache.update(KEY, |_| Update::Set(Hooked(1)));
    assert!(cache.invalidate(&KEY));
    cache.insert(KEY, Hooked(2));
    assert_eq!((cache.read(&KEY, |value| value.0), cache.len()), (Some(2), 50));
}

/// Inserts until `hook` has run. A destructor may have to wait for other tests' readers.
fn insert_until_run(cache: &Cache<u32, Hooked>, hook: Hook) {
    let mut keys = 1_000..;
    until("the hook to run", || {
        for key in keys.by_ref().take(200) {
            cache.insert(key, Hooked(key));
            // Not dropped here, which would run the hook outside the cache.
            std::mem::forget(cache.get(&key));
        }
        let pending = hook.take();
        let has_run = pending.is_none();
        hook.set(pending);
        has_run
    });
}

#[test]
fn a_thread_frozen_in_user_code_delays_nobody() {
    for hook in [&ON_DROP, &ON_CLONE, &ON_WEIGH, &ON_REMOVAL] {
        let (cache, _) = hooked();
        let (frozen, is_frozen) = channel::<Sender<()>>();
        let twin = cache.clone();
        let sleeper = thread::spawn(move || {
            hook.set(Some(Box::new(move || {
                let (thaw, thawed) = channel();
                frozen.send(thaw).unwrap();
                let _ = thawed.recv();
            })));
            insert_until_run(&twin, hook);
        });
        let thaw = next(&is_frozen).unwrap();
        Executor::Threads.start(move || work(&cache), std::future::pending()).join();
        drop(thaw);
        sleeper.join().unwrap();
    }
}

#[test]
fn a_panic_in_user_code_leaves_the_cache_whole() {
    for hook in [&ON_DROP, &ON_CLONE, &ON_WEIGH, &ON_REMOVAL] {
        let (cache, _) = hooked();
        hook.set(Some(Box::new(|| panic_quietly())));
        let _ = catch_unwind(AssertUnwindSafe(|| insert_until_run(&cache, hook)));
        assert!(hook.take().is_none());
        work(&cache);
    }
}

#[test]
fn a_panic_in_cloning_a_loaded_value_strands_no_waiter() {
    let (cache, _) = hooked();
    let mut waiter = None;
    let leader = catch_unwind(AssertUnwindSafe(|| {
        cache.get_or_load(&KEY, || {
            let twin = cache.clone();
            let wait = move || twin.get_or_load(&KEY, || ok(Hooked(2)));
            waiter = Some(Executor::Threads.start(wait, std::future::pending()));
            until("a waiter", || cache.stats().coalesced == 1);
            ON_CLONE.set(Some(Box::new(|| panic_quietly())));
            ok(Hooked(1))
        })
    }));
    assert!(leader.is_err());
    assert_eq!(waiter.unwrap().join(), Err(herdless::LoadError::Panicked));
}

#[test]
fn reads_run_no_destructor_and_no_listener() {
    let (cache, clock) = hooked();
    work(&cache);
    clock.advance(TTL);
    cache.insert(KEY, Hooked(1));
    let ran = std::rc::Rc::new(Cell::new(false));
    for hook in [&ON_DROP, &ON_REMOVAL] {
        let ran = ran.clone();
        hook.set(Some(Box::new(move || ran.set(true))));
    }
    for key in (0..400).cycle().take(20_000) {
        assert_eq!(cache.read(&key, |_| ()).is_some(), key == KEY);
        assert_eq!(cache.pin().get(&key).is_some(), cache.contains_key(&key));
        std::mem::forget(cache.get_or_load(&KEY, || ok(Hooked(0))));
    }
    assert!(!ran.get());
    cache.invalidate(&KEY);
    assert!(ran.get());
}

with_every_call! {
    fn loaders_and_waiters_do_not_hold_back_the_freeing_of_memory(mode) {
        let rig = mode.rig(|cache| cache);
        let (_loading, _waiting) = (rig.lead(KEY), rig.follow(KEY, 2));
        let (other, value) = (Cache::new(10), Arc::new(()));
        other.insert(0, value.clone());
        other.invalidate(&0);
        until("the value to be dropped", || {
            other.maintain();
            Arc::strong_count(&value) == 1
        });
    }
}

#[test]
fn try_insert_stores_its_pair_or_gives_it_back() {
    let cache = Cache::new(50_000);
    let refused = race(3, |me| {
        let keys = me * 10_000..(me + 1) * 10_000;
        keys.filter_map(|key| cache.try_insert(key, key + 1).err()).collect::<Vec<_>>()
    });
    let refused = refused.concat();
    assert!(refused.iter().all(|(key, value)| *value == key + 1 && !cache.contains_key(key)));
    assert_eq!(cache.len() + refused.len(), 30_000);
}
