//! Background work, as it is handed to an executor.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

pub(crate) type Boxed<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// Background work for a *spawner*: a function of yours that hands it to an executor, such as
/// `|task| drop(tokio::spawn(task))`. Dropping it gives the work up.
///
/// [`Loader::spawned`](crate::Loader::spawned), [`get_or_spawn`](crate::Cache::get_or_spawn) and
/// [`async_removal_listener`](crate::Builder::async_removal_listener) each take a spawner.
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

/// A [spawner](Task) for the current tokio runtime. It can then be used on any thread, inside
/// the runtime or not. Needs the `tokio` feature.
///
/// # Panics
/// If it is called outside a runtime.
#[cfg(feature = "tokio")]
pub fn tokio_spawner() -> impl Fn(Task) + Clone + Send + Sync + 'static {
    let runtime = tokio::runtime::Handle::current();
    move |task| drop(runtime.spawn(task))
}
