//! Where callers run.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;
use std::sync::mpsc::channel;
use std::thread;
use std::time::Duration;

use futures::channel::mpsc::{UnboundedSender, unbounded};
use futures::executor::block_on;
use futures::future::{AbortHandle, BoxFuture, abortable};
use futures::{FutureExt, StreamExt};
use tokio::runtime::{self, Runtime};

use super::patiently;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Executor {
    /// A thread for each caller, using the blocking calls.
    Threads,
    /// Two workers, and no timer of tokio's.
    Tokio,
    /// One thread for every task, so a call that blocked would hang its test.
    Futures,
}

static TOKIO: LazyLock<Runtime> =
    LazyLock::new(|| runtime::Builder::new_multi_thread().worker_threads(2).build().unwrap());

static FUTURES: LazyLock<UnboundedSender<BoxFuture<'static, ()>>> = LazyLock::new(|| {
    let (sender, tasks) = unbounded();
    thread::spawn(|| block_on(tasks.for_each_concurrent(None, |task| task)));
    sender
});

impl Executor {
    pub fn spawn(self, task: impl Future<Output = ()> + Send + 'static) {
        match self {
            Self::Threads => drop(thread::spawn(|| block_on(task))),
            Self::Tokio => drop(TOKIO.spawn(task)),
            Self::Futures => FUTURES.unbounded_send(task.boxed()).unwrap(),
        }
    }

    /// Starts whichever form of a call suits this executor.
    pub fn start<T: Send + 'static>(
        self,
        blocking: impl FnOnce() -> T + Send + 'static,
        task: impl Future<Output = T> + Send + 'static,
    ) -> Call<T> {
        let (sender, end) = channel();
        let (task, abort) = abortable(AssertUnwindSafe(task).catch_unwind());
        if self == Self::Threads {
            thread::spawn(move || sender.send(Some(catch_unwind(AssertUnwindSafe(blocking)))).ok());
        } else {
            self.spawn(async move { drop(sender.send(task.await.ok())) });
        }
        Call { end: Box::new(move |pause| end.recv_timeout(pause).ok()), abort }
    }
}

/// `None` if it was cancelled.
type End<T> = Option<thread::Result<T>>;

/// A call in progress.
pub struct Call<T> {
    /// Waits so long for its end.
    end: Box<dyn Fn(Duration) -> Option<End<T>> + Send>,
    abort: AbortHandle,
}

impl<T: 'static> Call<T> {
    pub fn map<U: 'static>(self, map: fn(T) -> U) -> Call<U> {
        let Self { end, abort } = self;
        Call { end: Box::new(move |pause| Some(end(pause)?.map(|end| end.map(map)))), abort }
    }

    #[track_caller]
    fn end(self) -> End<T> {
        patiently("a call to return", self.end)
    }

    #[track_caller]
    pub fn join(self) -> T {
        self.end().expect("the call was cancelled").expect("the call panicked")
    }

    #[track_caller]
    pub fn panics(self) -> bool {
        matches!(self.end(), Some(Err(_)))
    }

    /// Drops a task's future, and waits until that is done.
    #[track_caller]
    pub fn cancel(self) {
        self.abort.abort();
        assert!(self.end().is_none(), "the call ended before it was cancelled");
    }
}
