//! A database with few workers. A query keeps its worker even after its client has left.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::future::pending;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use fastrand::Rng;
use parking_lot::Mutex;

use super::executor::Executor;
use super::front::Front;
use super::plan::{BackendPlan, Effect, Excess, Fault};
use super::report::{Failure, Query, Row};
use super::schedule::Request;
use super::{Key, Millis, Serial};

pub struct Backend {
    pub executor: Arc<Executor>,
    /// The cache that loaders ask for the keys that they depend on, and a request to ask with.
    pub front: OnceLock<(Weak<dyn Front>, Request)>,
    pub queries: Mutex<Vec<Query>>,
    plan: BackendPlan,
    seed: u64,
    serial: AtomicU64,
    /// When each busy worker will be done with all that it has been given, or if queries do not
    /// queue, when each of them will end.
    busy_until: Mutex<BinaryHeap<Reverse<Millis>>>,
}

/// Records the end of a loader, whether it returns or is dropped.
struct RunningLoader<'b> {
    backend: &'b Backend,
    query: usize,
}

impl Drop for RunningLoader<'_> {
    fn drop(&mut self) {
        let query = &mut self.backend.queries.lock()[self.query];
        query.loader_end = self.backend.executor.now();
        query.loader_serials.end = self.backend.next_serial();
    }
}

impl Backend {
    pub fn new(plan: BackendPlan, seed: u64, executor: Arc<Executor>) -> Arc<Self> {
        let (front, queries, serial, busy_until) = Default::default();
        Arc::new(Self { executor, front, queries, plan, seed, serial, busy_until })
    }

    pub fn next_serial(&self) -> Serial {
        self.serial.fetch_add(1, Relaxed)
    }

    /// The key's row as of now.
    pub fn row(&self, key: Key) -> Row {
        let (read, loaded_at) = (self.next_serial(), self.executor.now());
        Row { key, read, loaded_at, is_loaded: false, loaded_by: None, is_tagged: false }
    }

    /// One query. `request` is the one whose own loader sends it, if any.
    ///
    /// The rows are as of the moment of sending, the oldest that a real backend could return.
    pub async fn load(&self, keys: Vec<Key>, request: Option<usize>) -> Result<Vec<Row>, Failure> {
        let (sent, read) = (self.executor.now(), self.next_serial());
        let (fault, answered) = self.assign_worker(&keys);
        let _running = self.record(Query {
            keys: keys.clone(),
            sent,
            victims: fault.map(|fault| fault.victims),
            answered,
            loader_end: Millis::MAX,
            loader_serials: read..Serial::MAX,
        });
        match answered {
            Some(answered) => self.executor.sleep_until(answered).await,
            None => pending().await,
        }
        if let Some(Fault { effect: Effect::Fail(_), .. }) = fault {
            return Err(Failure::Backend);
        }
        self.ask_for_dependencies(&keys).await?;
        let loaded_at = self.executor.now();
        let row = |key| Row {
            key,
            read,
            loaded_at,
            is_loaded: true,
            loaded_by: request,
            is_tagged: false,
        };
        Ok(keys.into_iter().map(row).collect())
    }

    pub async fn load_one(&self, key: Key, request: Option<usize>) -> Result<Row, Failure> {
        Ok(self.load(vec![key], request).await?[0])
    }

    fn record(&self, query: Query) -> RunningLoader<'_> {
        let mut queries = self.queries.lock();
        queries.push(query);
        RunningLoader { backend: self, query: queries.len() - 1 }
    }

    /// The queue is served in order, so a query's fate is known as it is sent.
    fn assign_worker(&self, keys: &[Key]) -> (Option<&Fault>, Option<Millis>) {
        let now = self.executor.now();
        let mut busy_until = self.busy_until.lock();
        while busy_until.peek().is_some_and(|Reverse(end)| *end <= now) {
            busy_until.pop();
        }
        let BackendPlan { workers, excess, query_time, spread, .. } = self.plan;
        // By key and time, so that every contender has the same luck.
        let mut rng = Rng::with_seed(self.seed ^ keys[0].rotate_left(20) ^ now.rotate_left(44));
        let has_free_worker = busy_until.len() < workers || excess != Excess::Queues;
        let start = if has_free_worker { now } else { busy_until.peek().expect("a worker").0 };
        let draw = rng.f64();
        let fault = self
            .plan
            .faults
            .iter()
            .find(|fault| fault.during.contains(&start) && fault.victims.include(keys, draw));
        let time = match fault.map(|fault| fault.effect) {
            None => query_time as f64 * (1.0 + spread * (2.0 * rng.f64() - 1.0)),
            Some(Effect::Slow(time) | Effect::Fail(time)) => time as f64,
            Some(Effect::Hang) => return (fault, None),
        };
        let slowdown = match excess {
            Excess::Queues => 1.0,
            Excess::Slows(power) => ((busy_until.len() + 1) as f64 / workers as f64).powf(power),
        };
        let end = start + (time * slowdown.max(1.0)).round() as Millis;
        if !has_free_worker {
            busy_until.pop();
        }
        busy_until.push(Reverse(end));
        (fault, Some(end))
    }

    async fn ask_for_dependencies(&self, keys: &[Key]) -> Result<(), Failure> {
        for (_, needed) in self.plan.dependencies.iter().filter(|(key, _)| keys.contains(key)) {
            let (front, request) = self.front.get().expect("the run has begun");
            let front = front.upgrade().expect("the run has not ended");
            front.get(&Request { keys: vec![*needed], ..request.clone() }).await.remove(0)?;
        }
        Ok(())
    }
}
