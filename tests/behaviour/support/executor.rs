//! Where callers run.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;
use std::sync::mpsc::{Receiver, channel};
use std::thread;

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
        Call { end, abort }
    }
}

/// A call in progress.
pub struct Call<T> {
    /// `None` if it was cancelled.
    end: Receiver<Option<thread::Result<T>>>,
    abort: AbortHandle,
}

impl<T> Call<T> {
    #[track_caller]
    fn end(self) -> Option<thread::Result<T>> {
        patiently("a call to return", |pause| self.end.recv_timeout(pause).ok())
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
