//! Background work, as it is handed to an executor.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

pub(crate) type Boxed<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// Background work for the spawner of [`Loader::spawned`](crate::Loader::spawned). Dropping it gives the work up.
#[must_use = "a task does nothing until it is polled"]
pub struct Task(Boxed<()>);

impl Task {
    pub(crate) fn new(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(Box::pin(work))
    }
}

impl Future for Task {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        self.0.as_mut().poll(context)
    }
}

impl fmt::Debug for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Task").finish_non_exhaustive()
    }
}

/// A spawner for [`Loader::spawned`](crate::Loader::spawned) that uses the current tokio runtime, from
/// whichever thread a load is later started. Needs the `tokio` feature.
///
/// # Panics
/// If it is called outside a runtime.
#[cfg(feature = "tokio")]
pub fn tokio_spawner() -> impl Fn(Task) + Clone + Send + Sync + 'static {
    let runtime = tokio::runtime::Handle::current();
    move |task| drop(runtime.spawn(task))
}
