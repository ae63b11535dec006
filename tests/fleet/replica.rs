//! Caches that stand for processes, and loads that a test ends when it chooses.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

use herdless::remote::Fleet;
use herdless::{Builder, Cache, Item, LoadError, LoadOptions, Served};

use crate::servers::Backend;
use crate::{PATIENCE, eventually};

pub type Replica = Cache<String, String>;
pub type Settings = Builder<String, String>;
pub type Answer = Result<Served<String>, LoadError<&'static str>>;

pub const KEY: &str = "key";

pub fn join(fleet: &Fleet, change: impl FnOnce(Settings) -> Settings) -> Replica {
    let cache = change(Cache::builder(1000).wait_timeout(PATIENCE)).build().unwrap();
    fleet.share(&cache, "test").unwrap();
    cache
}

impl Backend {
    pub fn replicas<const N: usize>(&self) -> [Replica; N] {
        self.replicas_with(|settings| settings)
    }

    pub fn replicas_with<const N: usize>(
        &self,
        change: impl Fn(Settings) -> Settings,
    ) -> [Replica; N] {
        [(); N].map(|()| join(&self.fleet(), &change))
    }
}

/// The value of `KEY`, which is `value` if this call has to load it.
#[track_caller]
pub fn offer(cache: &Replica, value: &str) -> String {
    offer_at(cache, KEY, value)
}

#[track_caller]
pub fn offer_at(cache: &Replica, key: &str, value: &str) -> String {
    cache.get_or_load(key, || Ok::<_, &str>(value.to_owned())).unwrap()
}

pub fn offer_with(cache: &Replica, options: LoadOptions, item: Item<String>) -> Answer {
    cache.get_or_load_with(KEY, options, |_| Ok(item))
}

pub fn item(value: &str) -> Item<String> {
    Item::new(value.to_owned())
}

/// Calls [`offer_with`] on a thread, and returns once it has met another's shared lease.
pub fn contend(cache: &Replica, options: LoadOptions, value: &str) -> JoinHandle<Answer> {
    let (own, item, before) = (cache.clone(), item(value), cache.fleet_stats().contended);
    let caller = thread::spawn(move || offer_with(&own, options, item));
    eventually("the caller waits", || cache.fleet_stats().contended > before);
    caller
}

#[track_caller]
pub fn value_of(caller: JoinHandle<Answer>) -> String {
    caller.join().unwrap().unwrap().value
}

/// A call whose loader for `KEY` is running. Dropping it panics the loader.
pub struct Held {
    result: Sender<Result<Item<String>, &'static str>>,
    caller: JoinHandle<Answer>,
}

impl Held {
    pub fn start(cache: &Replica) -> Self {
        let (cache, (result, awaited), (started, start)) =
            (cache.clone(), mpsc::channel(), mpsc::channel());
        let caller = thread::spawn(move || {
            cache.get_or_load_with(KEY, LoadOptions::new(), |_| {
                started.send(()).unwrap();
                awaited.recv().expect("this loader is meant to panic")
            })
        });
        start.recv().expect("the call had to load");
        Self { result, caller }
    }

    pub fn end(self, result: Result<Item<String>, &'static str>) -> Answer {
        self.result.send(result).unwrap();
        self.caller.join().unwrap()
    }

    pub fn give(self, value: &str) {
        assert_eq!(self.end(Ok(item(value))).unwrap().value, value);
    }
}

pub type Numbers = Cache<u32, u32>;

pub fn numbers(fleet: &Fleet) -> Numbers {
    let cache =
        Cache::builder(100_000).wait_timeout(PATIENCE * 3).lease(PATIENCE * 3).build().unwrap();
    fleet.share(&cache, "test").unwrap();
    cache
}

/// Asks for all `keys` at once, each from a task of its own, and counts the loaders that ran.
pub fn loads_for(cache: &Numbers, keys: Range<u32>) -> usize {
    let loads = &AtomicUsize::new(0);
    let calls = keys.map(|key| async move {
        let load = || async move {
            loads.fetch_add(1, SeqCst);
            Ok::<_, ()>(key + 1)
        };
        assert_eq!(cache.get_or_load_async(&key, load).await, Ok(key + 1));
    });
    futures::executor::block_on(futures::future::join_all(calls));
    loads.load(SeqCst)
}

/// As [`loads_for`], in one bulk call whose loader first runs `query`.
pub fn bulk_loads_for(cache: &Numbers, keys: Range<u32>, query: impl Fn()) -> usize {
    let (keys, loads): (Vec<_>, _) = (keys.collect(), AtomicUsize::new(0));
    let values = cache.get_or_load_many(&keys, |keys| {
        query();
        loads.fetch_add(keys.len(), SeqCst);
        Ok::<_, ()>(keys.into_iter().map(|key| (key, key + 1)))
    });
    assert!(values.into_iter().eq(keys.iter().map(|key| Ok(Some(key + 1)))));
    loads.into_inner()
}
