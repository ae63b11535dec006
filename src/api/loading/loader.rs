//! The user's loader, and where it runs.

use std::fmt;
use std::future::ready;
use std::hash::Hash;
use std::time::Duration;

use crate::load::{Loading, in_order};
use crate::runtime::task::Task;
use crate::value::error::LoadError;
use crate::value::item::{Item, Previous};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

type LoadFn<K, V, E> =
    dyn Fn(Vec<(K, Option<Previous<V>>)>, fn(&K) -> K) -> Loading<V, E> + Send + Sync;
type Spawner = Box<dyn Fn(Task) + Send + Sync>;
type FailureHandler<K, E> = dyn Fn(&K, &LoadError<E>) + Send + Sync;

/// The function with which a [`LoadingCache`](crate::LoadingCache) loads its keys, and where that
/// function runs.
///
/// | The function | Loads one key | Loads many keys |
/// |---|---|---|
/// | Blocks | [`blocking`](Self::blocking) | [`blocking_batch`](Self::blocking_batch) |
/// | Is async | [`spawned`](Self::spawned) | [`spawned_batch`](Self::spawned_batch) |
///
/// A function for one key gets that key and its [old value](Previous), if there is one. It returns
/// an error, or one of these [`Item`]s:
///
/// | Item | Meaning |
/// |---|---|
/// | `value.into()` | Store the value with the cache's settings |
/// | `Item::new(value).ttl(..).tag(..)` | Store it with settings of its own |
/// | [`previous.unchanged()`](Previous::unchanged) | The old value is still right |
/// | [`Item::new(value).transient()`](Item::transient) | Return the value, but do not store it |
/// | [`Item::failed(error)`](Item::failed) | This key has failed |
/// | [`Item::absent()`] | The key has no value |
#[must_use]
pub struct Loader<K, V, E> {
    /// Is also given the way to clone a key, which these constructors do not ask for.
    pub(super) load: Box<LoadFn<K, V, E>>,
    pub(super) timeout: Duration,
    /// The largest batch and its longest delay.
    pub(super) batching: Option<(usize, Duration)>,
    pub(super) spawner: Option<Spawner>,
    pub(super) on_failure: Option<Box<FailureHandler<K, E>>>,
}

impl<K: 'static, V: Send + 'static, E: Send + 'static> Loader<K, V, E> {
    /// A loader that blocks. It runs on threads that belong to the cache, which start when they are
    /// needed and end when they are idle.
    ///
    /// At most 32 loads run at once, unless you set another [load
    /// cap](crate::Builder::max_concurrent_loads). See [`LoadingCache`](crate::LoadingCache) for an
    /// example.
    pub fn blocking(
        load: impl Fn(&K, Option<Previous<V>>) -> Result<Item<V>, E> + Send + Sync + 'static,
    ) -> Self {
        Self::new(
            None,
            Box::new(move |keys, _| {
                Box::pin(ready(
                    keys.into_iter().map(|(key, previous)| load(&key, previous)).collect(),
                ))
            }),
        )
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
            Some(Box::new(spawner)),
            Box::new(move |mut keys, _| {
                let (key, previous) = keys.remove(0);
                let loading = load(key, previous);
                Box::pin(async { loading.await.map(|item| vec![item]) })
            }),
        )
    }

    /// As [`blocking`](Self::blocking), for a loader that loads many keys with one call. The cache
    /// merges the misses and refreshes of separate callers into such calls.
    ///
    /// A batch is loaded when it has `largest_batch` keys, which must be at least 1, or
    /// `longest_delay` after its first key came. It counts as one load for the [load
    /// cap](crate::Builder::max_concurrent_loads). If it has to wait for the cap, it goes on
    /// collecting keys meanwhile.
    ///
    /// `load` returns pairs of a key and its item, in any order. A key that it leaves out is
    /// [absent](Item::absent). An error fails every key in the batch, and a
    /// [failed item](Item::failed) fails its key alone.
    ///
    /// `load` may ask the cache for other keys, and those that it asks for at once form a batch
    /// with no delay. If it asks for a key of its own batch, that key is loaded once more, by
    /// itself.
    ///
    /// ```
    /// use std::time::Duration;
    /// use herdless::{Cache, Item, Loader};
    ///
    /// let loader = Loader::blocking_batch(100, Duration::from_millis(2), |ids: Vec<u32>| {
    ///     let rows = ids.into_iter().filter(|id| *id != 0).map(|id| (id, Item::new(id * 10)));
    ///     Ok::<_, String>(rows)
    /// });
    /// let prices = Cache::builder(10_000).build_loading(loader)?;
    /// assert_eq!(prices.get_many(&[1, 0, 2]), [Ok(Some(10)), Ok(None), Ok(Some(20))]);
    /// # Ok::<(), herdless::BuildError>(())
    /// ```
    pub fn blocking_batch<I>(
        largest_batch: usize,
        longest_delay: Duration,
        load: impl Fn(Vec<K>) -> Result<I, E> + Send + Sync + 'static,
    ) -> Self
    where
        K: Hash + Eq,
        I: IntoIterator<Item = (K, Item<V>)>,
    {
        let loader = Self::new(
            None,
            Box::new(move |keys, clone| {
                let keys = keys.iter().map(|(key, _)| key);
                let rows = load(keys.clone().map(clone).collect());
                Box::pin(ready(rows.map(|rows| items(rows, keys))))
            }),
        );
        Self { batching: Some((largest_batch, longest_delay)), ..loader }
    }

    /// As [`blocking_batch`](Self::blocking_batch), for an async loader. `spawner` is as for
    /// [`spawned`](Self::spawned).
    pub fn spawned_batch<F, I>(
        spawner: impl Fn(Task) + Send + Sync + 'static,
        largest_batch: usize,
        longest_delay: Duration,
        load: impl Fn(Vec<K>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        K: Hash + Eq + Send,
        F: Future<Output = Result<I, E>> + Send + 'static,
        I: IntoIterator<Item = (K, Item<V>)>,
    {
        let loader = Self::new(
            Some(Box::new(spawner)),
            Box::new(move |keys, clone| {
                let keys: Vec<K> = keys.into_iter().map(|(key, _)| key).collect();
                let loading = load(keys.iter().map(clone).collect());
                Box::pin(async move { loading.await.map(|rows| items(rows, keys.iter())) })
            }),
        );
        Self { batching: Some((largest_batch, longest_delay)), ..loader }
    }

    fn new(spawner: Option<Spawner>, load: Box<LoadFn<K, V, E>>) -> Self {
        Self { load, timeout: DEFAULT_TIMEOUT, batching: None, spawner, on_failure: None }
    }

    /// How long one load may run before it fails with [`LoadError::Timeout`]. Default 30 s.
    ///
    /// An async load is then cancelled. A blocking one cannot be. It keeps its thread until it
    /// returns, and a value that it then brings is stored as any late result is.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Calls `report` once for each key whose load fails, panics or times out, even if every caller
    /// got a stale value. Keep it short: it may run on the timer thread that all caches share. If
    /// it panics, the panic is caught.
    ///
    /// Without such a handler, a failed refresh prints a line on standard error, at most once a
    /// minute. If the `tracing` feature is on and there is a subscriber, that gets a warning
    /// instead.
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

    pub(crate) fn largest_batch(&self) -> Option<usize> {
        self.batching.map(|(largest, _)| largest)
    }
}

fn items<'k, K: Hash + Eq + 'k, V>(
    rows: impl IntoIterator<Item = (K, Item<V>)>,
    keys: impl Iterator<Item = &'k K>,
) -> Vec<Item<V>> {
    in_order(rows, keys).map(|item| item.unwrap_or_else(Item::absent)).collect()
}

impl<K, V, E> fmt::Debug for Loader<K, V, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader")
            .field("blocking", &self.is_blocking())
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}
