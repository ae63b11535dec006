//! Runs tasks on one thread, and moves a mock clock one millisecond at a time.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::mem::take;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures::future::{BoxFuture, Either, select};
use herdless::MockClock;
use parking_lot::Mutex;

use super::Millis;

/// More rounds of polling than this in one instant is a livelock.
const MOST_ROUNDS: usize = 100_000;

/// The order in which tasks that are ready together run. The cache must not depend on it.
#[derive(Clone, Copy, Debug, Default)]
pub enum PollOrder {
    #[default]
    AsWoken,
    OldestFirst,
    NewestFirst,
}

type Spawned = (BoxFuture<'static, ()>, Waker);
type ReadyList = Arc<Mutex<Vec<usize>>>;

/// Its locks only satisfy the `Send` bounds of the cache's spawners.
#[derive(Default)]
pub struct Executor {
    clock: MockClock,
    now: AtomicU64,
    order: PollOrder,
    tasks: Mutex<Vec<Option<Spawned>>>,
    ready: ReadyList,
    timers: Mutex<BTreeMap<Millis, Vec<Waker>>>,
}

struct TaskWaker {
    id: usize,
    ready: ReadyList,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.ready.lock().push(self.id);
    }
}

impl Executor {
    pub fn new(order: PollOrder) -> Arc<Self> {
        Arc::new(Self { order, ..Self::default() })
    }

    pub fn clock(&self) -> MockClock {
        self.clock.clone()
    }

    pub fn now(&self) -> Millis {
        self.now.load(Relaxed)
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let mut tasks = self.tasks.lock();
        let id = tasks.len();
        let waker = Waker::from(Arc::new(TaskWaker { id, ready: self.ready.clone() }));
        tasks.push(Some((Box::pin(task), waker)));
        self.ready.lock().push(id);
    }

    pub async fn sleep_until(&self, end: Millis) {
        let mut registered: Option<Waker> = None;
        poll_fn(|context| {
            if self.now() >= end {
                return Poll::Ready(());
            }
            if !registered.as_ref().is_some_and(|waker| waker.will_wake(context.waker())) {
                let waker = registered.insert(context.waker().clone());
                self.timers.lock().entry(end).or_default().push(waker.clone());
            }
            Poll::Pending
        })
        .await;
    }

    /// Drops `work` if it is not done by `end`.
    pub async fn cancel_at<T>(&self, end: Millis, work: impl Future<Output = T>) -> Option<T> {
        match select(pin!(work), pin!(self.sleep_until(end))).await {
            Either::Left((result, _)) => Some(result),
            Either::Right(_) => None,
        }
    }

    /// Polls tasks until none can go on at this instant.
    pub fn settle(&self) {
        for _ in 0..MOST_ROUNDS {
            let mut round = take(&mut *self.ready.lock());
            match self.order {
                _ if round.is_empty() => return,
                PollOrder::AsWoken => {}
                PollOrder::OldestFirst => round.sort(),
                PollOrder::NewestFirst => round.sort_by(|a, b| b.cmp(a)),
            }
            round.into_iter().for_each(|id| self.poll(id));
        }
        panic!("tasks wake each other without end at {} ms", self.now());
    }

    fn poll(&self, id: usize) {
        let Some((mut task, waker)) = self.tasks.lock()[id].take() else { return };
        if task.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
            self.tasks.lock()[id] = Some((task, waker));
        }
    }

    /// The cache does not tell when its next alarm is due, so no millisecond is skipped.
    pub fn tick(&self) {
        let now = self.now.fetch_add(1, Relaxed) + 1;
        self.clock.advance(Duration::from_millis(1));
        let due = self.timers.lock().remove(&now);
        if let Some(wakers) = due {
            wakers.into_iter().for_each(Waker::wake);
        }
    }

    /// Drops the unfinished tasks, and any that their destructors spawn.
    pub fn shut_down(&self) {
        loop {
            let tasks = take(&mut *self.tasks.lock());
            if tasks.is_empty() {
                return;
            }
        }
    }
}
