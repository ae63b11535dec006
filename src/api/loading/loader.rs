//! The user's loader, and where it runs.

use std::fmt;
use std::future::ready;
use std::time::Duration;

use crate::load::LoadError;
use crate::observe::Notice;
use crate::runtime::task::{Boxed, Task};
use crate::runtime::util::contain_panic;
use crate::value::item::{Item, Previous};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

type Load<K, V, E> = dyn Fn(K, Option<Previous<V>>) -> Boxed<Result<Item<V>, E>> + Send + Sync;
type OnFailure<K, E> = dyn Fn(&K, &LoadError<E>) + Send + Sync;

/// How a [`LoadingCache`](crate::LoadingCache) loads a key.
///
/// The function gets the key and its old value, if any. It answers with an
/// [`Item`]: `value.into()`, a value with terms of its own,
/// [`previous.unchanged()`](Previous::unchanged), or a [transient](Item::transient) value.
#[must_use]
pub struct Loader<K, V, E> {
    pub(super) load: Box<Load<K, V, E>>,
    pub(super) timeout: Duration,
    spawner: Option<Box<dyn Fn(Task) + Send + Sync>>,
    on_failure: Option<Box<OnFailure<K, E>>>,
}

impl<K: 'static, V: Send + 'static, E: Send + 'static> Loader<K, V, E> {
    /// A loader that blocks. It runs on a pool of the cache's own, whose threads
    /// start on demand, up to the [load cap](crate::Builder::max_concurrent_loads), and end when idle.
    pub fn blocking(
        load: impl Fn(&K, Option<Previous<V>>) -> Result<Item<V>, E> + Send + Sync + 'static,
    ) -> Self {
        Self::new(Box::new(move |key, previous| Box::pin(ready(load(&key, previous)))), None)
    }

    /// An async loader. `spawner` must hand each [`Task`] to an executor without waiting for it.
    ///
    /// ```
    /// # use herdless::{Cache, Loader};
    /// # #[tokio::main] async fn main() -> Result<(), herdless::BuildError> {
    /// let runtime = tokio::runtime::Handle::current();
    /// let lengths = Cache::builder(100).build_loading(Loader::spawned(
    ///     move |task| drop(runtime.spawn(task)),
    ///     |word: String, _previous| async move { Ok::<_, String>(word.len().into()) },
    /// ))?;
    /// assert_eq!(lengths.get_async("herd").await, Ok(4));
    /// # Ok(()) }
    /// ```
    pub fn spawned<F>(
        spawner: impl Fn(Task) + Send + Sync + 'static,
        load: impl Fn(K, Option<Previous<V>>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Item<V>, E>> + Send + 'static,
    {
        Self::new(
            Box::new(move |key, previous| Box::pin(load(key, previous))),
            Some(Box::new(spawner)),
        )
    }

    fn new(load: Box<Load<K, V, E>>, spawner: Option<Box<dyn Fn(Task) + Send + Sync>>) -> Self {
        Self { load, timeout: DEFAULT_TIMEOUT, spawner, on_failure: None }
    }

    /// How long one load may run before it fails with [`LoadError::Timeout`]. Default 30 s.
    ///
    /// An async load is then cancelled. A blocking one keeps its thread and its
    /// place under the cap until it returns, and its result is not stored.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Calls `report` once for each load that fails, panics or times out, even if
    /// every caller got a stale value. Keep it short: it may run on the timer thread.
    ///
    /// Without it a failed refresh prints a line on standard error, at most once a
    /// minute, unless the `tracing` feature is on and has a subscriber to warn.
    pub fn on_failure(
        mut self,
        report: impl Fn(&K, &LoadError<E>) + Send + Sync + 'static,
    ) -> Self {
        self.on_failure = Some(Box::new(report));
        self
    }
}

impl<K, V, E> Loader<K, V, E> {
    pub(crate) fn is_blocking(&self) -> bool {
        self.spawner.is_none()
    }

    pub(super) fn spawn(&self, task: Task) {
        if let Some(spawner) = &self.spawner {
            spawner(task);
        }
    }

    pub(super) fn report(&self, key: &K, error: &LoadError<E>, last_resort: Option<&Notice>) {
        if let Some(report) = &self.on_failure {
            contain_panic(|| report(key, error));
        } else if let Some(notice) = last_resort {
            notice.refresh_failed(error);
        }
    }
}

impl<K, V, E> fmt::Debug for Loader<K, V, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader")
            .field("blocking", &self.is_blocking())
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}
