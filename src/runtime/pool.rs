//! The threads of a blocking loader: a bounded executor whose tasks may block.
//!
//! A load that queues for the cap is a pending task, and holds no thread. Only the cap limits the
//! threads that run loaders, since a loader may be waiting for a load that needs one more.
//! The locks are the standard library's, for the housekeeper's reason.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake};
use std::thread;
use std::time::Duration;

use super::task::Task;
use crate::runtime::fork;
use crate::runtime::util::{contain_panic, lock};

const IDLE_LIFE: Duration = Duration::from_secs(10);

pub(crate) struct Pool {
    most_threads: usize,
    state: Mutex<PoolState>,
    has_work: Condvar,
}

#[derive(Default)]
struct PoolState {
    ready: VecDeque<Arc<Spawned>>,
    threads: usize,
    busy: usize,
    /// Those of the busy threads that are inside a loader.
    loading: usize,
    /// Where the threads were started.
    fork_depth: u64,
}

struct Spawned {
    pool: Arc<Pool>,
    stage: Mutex<TaskState>,
}

enum TaskState {
    Asleep(Task),
    Ready(Task),
    Polled { woken: bool },
}

impl Pool {
    pub fn new(most_threads: usize) -> Arc<Self> {
        Arc::new(Self { most_threads, state: Mutex::default(), has_work: Condvar::new() })
    }

    pub fn spawn(self: &Arc<Self>, task: Task) {
        self.schedule(Arc::new(Spawned {
            pool: self.clone(),
            stage: Mutex::new(TaskState::Ready(task)),
        }));
    }

    /// Runs a loader on one of this pool's threads, and has another there for the other tasks.
    pub fn load<R>(self: &Arc<Self>, loader: impl FnOnce() -> R) -> R {
        let mut state = lock(&self.state);
        state.loading += 1;
        self.staff(state);
        let result = catch_unwind(AssertUnwindSafe(loader));
        lock(&self.state).loading -= 1;
        result.unwrap_or_else(|panic| resume_unwind(panic))
    }

    fn schedule(self: &Arc<Self>, spawned: Arc<Spawned>) {
        let mut state = lock(&self.state);
        if std::mem::replace(&mut state.fork_depth, fork::depth()) != fork::depth() {
            (state.threads, state.busy, state.loading) = (0, 0, 0);
        }
        state.ready.push_back(spawned);
        self.has_work.notify_one();
        self.staff(state);
    }

    /// Starts a thread if a task is ready and has none.
    fn staff(self: &Arc<Self>, mut state: MutexGuard<'_, PoolState>) {
        let most_threads = self.most_threads.max(state.loading + 1);
        if state.busy + state.ready.len() <= state.threads || state.threads >= most_threads {
            return;
        }
        let pool = self.clone();
        if thread::Builder::new().name("herdless-loader".into()).spawn(move || pool.work()).is_ok()
        {
            state.threads += 1;
        } else if state.threads == 0 {
            // Dropped after the lock, which tells the callers that their loads cannot run.
            let _given_up = std::mem::take(&mut state.ready);
            drop(state);
        }
    }

    fn work(&self) {
        let mut state = lock(&self.state);
        loop {
            if let Some(spawned) = state.ready.pop_front() {
                state.busy += 1;
                drop(state);
                contain_panic(|| spawned.poll());
                state = lock(&self.state);
                state.busy -= 1;
                continue;
            }
            let woken = self.has_work.wait_timeout(state, IDLE_LIFE);
            let wait;
            (state, wait) = woken.unwrap_or_else(PoisonError::into_inner);
            if wait.timed_out() && state.ready.is_empty() {
                state.threads -= 1;
                return;
            }
        }
    }
}

impl Spawned {
    fn poll(self: Arc<Self>) {
        let stage = std::mem::replace(&mut *lock(&self.stage), TaskState::Polled { woken: false });
        let TaskState::Ready(mut task) = stage else { return };
        let waker = self.clone().into();
        let poll = AssertUnwindSafe(|| Pin::new(&mut task).poll(&mut Context::from_waker(&waker)));
        if let Ok(Poll::Pending) = catch_unwind(poll) {
            let stage = std::mem::replace(&mut *lock(&self.stage), TaskState::Asleep(task));
            if let TaskState::Polled { woken: true } = stage {
                self.wake();
            }
        }
    }
}

impl Wake for Spawned {
    fn wake(self: Arc<Self>) {
        let mut stage = lock(&self.stage);
        match std::mem::replace(&mut *stage, TaskState::Polled { woken: true }) {
            TaskState::Polled { .. } => {}
            TaskState::Ready(task) => *stage = TaskState::Ready(task),
            TaskState::Asleep(task) => {
                *stage = TaskState::Ready(task);
                drop(stage);
                self.pool.clone().schedule(self);
            }
        }
    }
}
