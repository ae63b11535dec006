//! Loaders that answer when the input says so.

use std::future::poll_fn;
use std::panic::resume_unwind;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Poll;
use std::thread;

use arbitrary::Arbitrary;
use herdless::{Item, Task};

use super::calls::{self, Options, Shape};
use super::executor::Job;
use super::record::{Error, Origin, Record};
use super::{KEYS, Setup};
use crate::{Key, Value};

pub struct PlannedPanic;

#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Order {
    Succeed,
    Transient,
    Tagged,
    Absent,
    Fail,
    Panic,
    /// Asks for this key or a later one, or with `Setup::cycles` for any.
    Nest {
        offset: u8,
        shape: Shape,
    },
}

#[derive(Clone)]
pub struct Backend(Arc<Mutex<Record>>);

/// Takes a load off the record when it ends or is cancelled.
struct Running(Backend, u64);

impl Drop for Running {
    fn drop(&mut self) {
        if let Ok(mut record) = self.0.0.lock() {
            record.end(self.1, thread::panicking());
        }
    }
}

impl Backend {
    pub fn new(setup: Setup) -> Self {
        Self(Arc::new(Mutex::new(Record::new(setup))))
    }

    pub fn record(&self) -> MutexGuard<'_, Record> {
        self.0.lock().unwrap()
    }

    /// Hands the cache's tasks to the world, which polls them as it does the calls.
    pub fn spawner(&self) -> impl Fn(Task) + Send + Sync + 'static {
        let backend = self.clone();
        move |task| {
            let mut record = backend.record();
            let origin = Origin { is_background: true, ..record.origin() };
            record.spawned.push(Job::new(task, Some(origin)));
        }
    }

    /// For a loader that runs in the task being polled.
    pub fn task_origin(&self) -> Origin {
        self.record().task_origin
    }

    pub async fn load(self, key: Key, origin: Origin) -> Result<Item<Value>, Error> {
        Ok(self.load_many(vec![key], origin).await?.remove(0).1)
    }

    pub async fn load_many(
        self,
        keys: Vec<Key>,
        origin: Origin,
    ) -> Result<Vec<(Key, Item<Value>)>, Error> {
        let (order, running) = self.run(&keys, origin).await;
        if matches!(order, Order::Fail) {
            return Err(keys);
        }
        let row = |key| (key, self.record().item(running.1, key, order));
        Ok(keys.into_iter().map(row).collect())
    }

    /// For a loader that returns no `Item`. Its order says whether to use the value.
    pub async fn load_value(self, key: Key, origin: Origin) -> (Order, Value) {
        let (order, running) = self.run(&[key], origin).await;
        let mut record = self.record();
        let outdated = record.running[&running.1].superseded.get(&key).copied();
        (order, record.value(key, outdated))
    }

    /// Runs a loader until its order is to return.
    async fn run(&self, keys: &[Key], origin: Origin) -> (Order, Running) {
        let serial = self.record().begin(keys.into(), origin);
        let running = Running(self.clone(), serial);
        loop {
            match (self.next_order(serial).await, keys) {
                // Unlike `panic!`, this skips the hook, with which the fuzzer aborts.
                (Order::Panic, _) => resume_unwind(Box::new(PlannedPanic)),
                (Order::Nest { offset, shape }, &[key]) if !origin.is_update => {
                    let later = key + Key::from(offset) % KEYS;
                    let cycles = self.record().setup.cycles;
                    let inner = if cycles { later % KEYS } else { later.min(2 * KEYS - 1) };
                    self.record().running.get_mut(&serial).unwrap().has_nested = true;
                    self.nest(key, inner, shape).await;
                }
                (Order::Nest { .. }, _) => {}
                (order, _) => {
                    self.record().running.get_mut(&serial).unwrap().has_returned = true;
                    return (order, running);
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

    async fn nest(&self, own: Key, key: Key, shape: Shape) {
        let Some(cache) = self.record().cache.clone() else { return };
        calls::one(self.clone(), cache, key, Options::default(), shape, Some(own)).await;
    }
}
