//! Loaders that answer when the input says so, and the record that results are judged by.

use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::panic::resume_unwind;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Poll, Waker};
use std::thread;

use arbitrary::Arbitrary;
use herdless::{Item, LoadError, Source};

use super::calls::{self, Options};
use super::executor::Job;
use super::{KEYS, Loading, Setup};
use crate::{Key, Mint, Value};

/// Counts steps and polls.
pub type Turn = u64;
/// An error names the keys of its load.
pub type Error = Vec<Key>;

pub struct PlannedPanic;

#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Order {
    Succeed,
    Transient,
    Fail,
    Panic,
    /// Asks for this key or a later one, so loaders never wait in a circle.
    Nest {
        offset: u8,
        owned: bool,
    },
}

/// Who wanted a load.
#[derive(Clone, Copy, Default)]
pub struct Origin {
    /// Its claim came no sooner.
    pub turn: Turn,
    pub is_nested: bool,
}

pub struct Load {
    keys: Vec<Key>,
    origin: Origin,
    began: u64,
    fenced: BTreeMap<Key, Turn>,
    order: Option<Order>,
    waker: Option<Waker>,
}

struct Provenance {
    key: Key,
    turn: Turn,
    born: u64,
    /// No call that starts later may see the value.
    outdated: Option<Turn>,
}

pub struct Record {
    pub setup: Setup,
    pub cache: Option<Loading>,
    pub mint: Mint,
    pub turn: Turn,
    /// In milliseconds.
    pub now: u64,
    /// Changes whenever a loader or a call gets anywhere.
    pub progress: u64,
    pub running: BTreeMap<u64, Load>,
    pub spawned: Vec<Job>,
    /// Of the task being polled.
    pub task_origin: Origin,
    pub is_in_loader: bool,
    /// For loads that have no order of their own.
    pub standing_order: Option<Order>,
    /// A schedule reloads keys without telling the record.
    pub had_schedule: bool,
    pub dropped_a_task: bool,
    values: BTreeMap<u32, Provenance>,
    last_fence: BTreeMap<Key, Turn>,
    panicked: BTreeSet<Key>,
}

impl Record {
    pub fn value(&mut self, key: Key, outdated: Option<Turn>) -> Value {
        let value = self.mint.value(1);
        self.values.insert(value.id, Provenance { key, turn: self.turn, born: self.now, outdated });
        value
    }

    /// Notes that the key's running loads are fenced.
    pub fn fence(&mut self, key: Key) {
        self.last_fence.insert(key, self.turn);
        for load in self.running.values_mut() {
            load.fenced.entry(key).or_insert(self.turn);
        }
    }

    /// Notes that the key's values are gone too.
    pub fn outdate(&mut self, key: Key) {
        self.fence(key);
        for value in self.values.values_mut().filter(|value| value.key == key) {
            value.outdated.get_or_insert(self.turn);
        }
    }

    pub fn order(&mut self, which: usize, order: Option<Order>) {
        if let Some(load) = self.running.values_mut().nth(which) {
            load.order = order;
            load.waker.take().into_iter().for_each(Waker::wake);
        }
    }

    fn begin(&mut self, keys: Vec<Key>, origin: Origin) -> u64 {
        let Setup { lease, load_timeout, .. } = self.setup;
        for (other, key) in
            self.running.values().flat_map(|load| keys.iter().map(move |k| (load, k)))
        {
            let since = origin.turn.min(other.origin.turn);
            let is_excused = self.last_fence.get(key).is_some_and(|fence| *fence >= since)
                || self.now - other.began >= lease.millis().min(load_timeout.millis())
                || self.setup.capacity.is_some()
                || self.had_schedule;
            assert!(is_excused || !other.keys.contains(key), "two loads of key {key}");
        }
        let (fenced, order, waker) = Default::default();
        self.progress += 1;
        let load = Load { keys, origin, began: self.now, fenced, order, waker };
        self.running.insert(self.progress, load);
        let capped = self.running.values().filter(|load| !load.origin.is_nested).count();
        assert!(self.setup.cap().is_none_or(|cap| capped <= cap), "the load cap is broken");
        self.progress
    }

    /// Judges the value of a call that started in `turn`.
    pub fn check_value(&self, key: Key, turn: Turn, value: &Value) {
        let known = &self.values[&value.id];
        assert_eq!(known.key, key, "another key's value");
        assert!(known.outdated.is_none_or(|since| since >= turn), "{value:?} was fenced before");
    }

    pub fn check_source(&self, turn: Turn, options: Options, value: &Value, source: Source) {
        let (known, Setup { ttl, revalidate, if_error, .. }) =
            (&self.values[&value.id], self.setup);
        let age = self.now - known.born;
        match source {
            Source::Fresh => assert!(age < ttl.millis(), "{value:?} is not fresh"),
            Source::Stale => {
                assert!(!options.fresh_only && !options.reloads(), "a stale value was not wanted");
                let window = revalidate.millis().max(if_error.millis());
                assert!(age < ttl.millis() + window, "{value:?} is past every window");
            }
            _ => assert!(known.turn >= turn, "{value:?} was loaded before the call"),
        }
        assert!(!options.reloads() || known.turn >= turn, "{value:?} was not reloaded");
    }

    /// Judges the error of a call whose own deadline is `deadline`.
    pub fn check_error(
        &self,
        key: Key,
        deadline: u64,
        may_recurse: bool,
        error: &LoadError<Error>,
    ) {
        let has_cause = match error {
            LoadError::Failed(keys) => keys.contains(&key),
            LoadError::Panicked => self.panicked.contains(&key),
            LoadError::Timeout => self.now >= deadline.min(self.setup.load_timeout.millis()),
            LoadError::Overloaded => self.setup.cap().is_some() || self.dropped_a_task,
            LoadError::Recursive => may_recurse,
            _ => false,
        };
        assert!(has_cause, "{error:?} for key {key} has no cause");
    }
}

#[derive(Clone)]
pub struct Backend(Arc<Mutex<Record>>);

/// Takes a load off the record when it ends or is cancelled.
struct Running(Backend, u64);

impl Drop for Running {
    fn drop(&mut self) {
        if let Ok(mut record) = self.0.0.lock() {
            // A panic may also be that of a loader inside this one.
            if let Some(load) = record.running.remove(&self.1).filter(|_| thread::panicking()) {
                record.panicked.extend(load.keys);
            }
            record.progress += 1;
        }
    }
}

impl Backend {
    pub fn new(setup: Setup) -> Self {
        let (cache, mint, turn, now, progress, running, spawned, task_origin) = Default::default();
        let (is_in_loader, standing_order, had_schedule, dropped_a_task) = Default::default();
        let (values, last_fence, panicked) = Default::default();
        Self(Arc::new(Mutex::new(Record {
            setup,
            cache,
            mint,
            turn,
            now,
            progress,
            running,
            spawned,
            task_origin,
            is_in_loader,
            standing_order,
            had_schedule,
            dropped_a_task,
            values,
            last_fence,
            panicked,
        })))
    }

    pub fn record(&self) -> MutexGuard<'_, Record> {
        self.0.lock().unwrap()
    }

    pub async fn load(self, key: Key, origin: Origin) -> Result<Item<Value>, Error> {
        let (mut values, is_transient) = self.load_many(vec![key], origin).await?;
        let item = Item::new(values.remove(0).1);
        Ok(if is_transient { item.transient() } else { item })
    }

    /// Also says whether the order was `Transient`.
    pub async fn load_many(
        self,
        keys: Vec<Key>,
        origin: Origin,
    ) -> Result<(Vec<(Key, Value)>, bool), Error> {
        let serial = self.record().begin(keys.clone(), origin);
        let _running = Running(self.clone(), serial);
        loop {
            match self.next_order(serial).await {
                Order::Fail => return Err(keys),
                // Unlike `panic!`, this skips the hook, with which the fuzzer aborts.
                Order::Panic => resume_unwind(Box::new(PlannedPanic)),
                Order::Nest { offset, owned } => {
                    if let [key] = keys[..] {
                        let inner = (key + Key::from(offset) % KEYS).min(2 * KEYS - 1);
                        self.nest(key, inner, owned).await;
                    }
                }
                order @ (Order::Succeed | Order::Transient) => {
                    let mut record = self.record();
                    let fenced = record.running[&serial].fenced.clone();
                    let row = |key| (key, record.value(key, fenced.get(&key).copied()));
                    let rows = keys.into_iter().map(row).collect();
                    return Ok((rows, matches!(order, Order::Transient)));
                }
            }
        }
    }

    fn next_order(&self, serial: u64) -> impl Future<Output = Order> {
        poll_fn(move |context| {
            let record = &mut *self.record();
            let load = record.running.get_mut(&serial).unwrap();
            load.waker = Some(context.waker().clone());
            load.order.take().or(record.standing_order).map_or(Poll::Pending, Poll::Ready)
        })
    }

    async fn nest(&self, own: Key, key: Key, owned: bool) {
        let Some(cache) = self.record().cache.clone() else { return };
        let mut call = calls::one(self.clone(), cache, key, Options::default(), owned, Some(own));
        poll_fn(|context| {
            let outer = std::mem::replace(&mut self.record().is_in_loader, true);
            let polled = call.as_mut().poll(context);
            self.record().is_in_loader = outer;
            polled
        })
        .await;
    }
}
