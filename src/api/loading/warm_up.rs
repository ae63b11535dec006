//! Loading a list of keys before the traffic asks for them.

use std::fmt;
use std::future::poll_fn;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::LoadingCache;
use crate::api::hash::RandomState;
use crate::load::{Call, LoadOptions};
use crate::runtime::park::{Caller, block_on, unless, yield_now};
use crate::runtime::signal::Signal;
use crate::runtime::task::Task;
use crate::runtime::time::nanos;
use crate::runtime::util::contain_panic;
use crate::value::error::LoadError;

const DEFAULT_CONCURRENCY: usize = 8;
const SHORTEST_PERIOD: Duration = Duration::from_millis(1);

type OnProgress<K, E> = dyn FnMut(Progress<'_, K, E>) + Send;

/// A list of keys to load before callers ask for them. From [`LoadingCache::warm_up`].
///
/// Load them once with [`run`](Self::run), or again and again with [`every`](Self::every). One pass
/// through the list is called a *round*.
///
/// ```
/// # use herdless::{Cache, Loader};
/// # let cache = Cache::builder(100).build_loading(Loader::blocking(|n: &u32, _| {
/// #     if *n == 13 { Err("unlucky") } else { Ok((*n).into()) }
/// # }))?;
/// let failures = cache
///     .warm_up(0..50)
///     .concurrency(4)
///     .on_progress(|progress| println!("{} of {}", progress.done, progress.total))
///     .run();
/// assert_eq!((cache.cache().len(), failures[0].0), (49, 13));
/// # Ok::<(), herdless::BuildError>(())
/// ```
#[must_use = "a warm-up does nothing until it is run"]
pub struct WarmUp<K, V, E, S = RandomState> {
    cache: LoadingCache<K, V, E, S>,
    keys: Vec<K>,
    concurrency: usize,
    on_progress: Option<Box<OnProgress<K, E>>>,
}

/// What [`WarmUp::on_progress`] is told when one key is done.
#[derive(Debug)]
#[non_exhaustive]
pub struct Progress<'a, K, E> {
    /// The key.
    pub key: &'a K,
    /// Why the key could not be loaded, or `None` if it was loaded or already fresh.
    pub error: Option<&'a LoadError<E>>,
    /// How many keys of this round are done, this one and the failures included.
    pub done: usize,
    /// How many keys a round has.
    pub total: usize,
}

impl<K, V, E, S> LoadingCache<K, V, E, S> {
    /// Prepares to load `keys`, a few at a time and within the [load
    /// cap](crate::Builder::max_concurrent_loads). Nothing is loaded until the [`WarmUp`] is run.
    pub fn warm_up(&self, keys: impl IntoIterator<Item = K>) -> WarmUp<K, V, E, S> {
        let keys = keys.into_iter().collect();
        WarmUp { cache: self.clone(), keys, concurrency: DEFAULT_CONCURRENCY, on_progress: None }
    }
}

impl<K, V, E, S> WarmUp<K, V, E, S>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
    E: Send + Sync + 'static,
    S: BuildHasher,
{
    /// How many keys are loaded at once. Default 8, and 0 counts as 1.
    ///
    /// With a [batch loader](crate::Loader::blocking_batch), set it to at least the largest batch.
    /// Otherwise the warm-up fills no batch, and each waits for its longest delay.
    pub fn concurrency(mut self, keys: usize) -> Self {
        self.concurrency = keys.max(1);
        self
    }

    /// Calls `report` when each key is done, whether it failed or not. If `report` panics, the
    /// panic is caught.
    pub fn on_progress(mut self, report: impl FnMut(Progress<'_, K, E>) + Send + 'static) -> Self {
        self.on_progress = Some(Box::new(report));
        self
    }

    /// Loads the keys that have no fresh value, and blocks until all are done. Returns the keys
    /// that failed, with their errors. An [absent](crate::Item::absent) key is among them, with
    /// [`LoadError::NotFound`].
    pub fn run(self) -> Vec<(K, LoadError<E>)> {
        block_on(self.run_async())
    }

    /// As [`run`](Self::run), for async code.
    pub async fn run_async(mut self) -> Vec<(K, LoadError<E>)> {
        self.round(LoadOptions::new().fresh_only()).await
    }

    /// Runs the warm-up in the background now, and then reloads every key once each `period`, even
    /// those that are still fresh. It goes on until the returned [`Schedule`] is dropped.
    ///
    /// A `period` under 1 ms counts as 1 ms. Rounds never overlap: if one takes longer than
    /// `period`, the next begins when it ends.
    pub fn every(mut self, period: Duration) -> Schedule
    where
        S: Send + Sync + 'static,
    {
        let (cache, stop) = (self.cache.clone(), Arc::new(Signal::new()));
        let schedule = Schedule { stop: stop.clone() };
        let clock = cache.cache.core().engine.clock.clone();
        let services = cache.cache.core().services.clone();
        cache.loader.spawn(Task::new(async move {
            let rounds = async {
                let mut options = LoadOptions::new().fresh_only();
                loop {
                    let next = clock.exact() + nanos(period.max(SHORTEST_PERIOD));
                    self.round(options).await;
                    options = options.reload();
                    // Processes that keep the same schedule share its loads.
                    options.reload_grace = nanos(period) / 2;
                    // Even a round that is overdue gives the stop a chance.
                    yield_now().await;
                    Caller::Task.sleep(&clock, next).await;
                }
            };
            unless(rounds, unless(services.shutdown.begun.finished(), stop.finished())).await;
        }));
        schedule
    }

    async fn round(&mut self, options: LoadOptions) -> Vec<(K, LoadError<E>)> {
        let (cache, keys, total) = (&self.cache, &self.keys, self.keys.len());
        let (mut under_way, mut failures) = (Vec::new(), Vec::new());
        let (mut started, mut done) = (0, 0);
        poll_fn(|context| {
            let mut polled = 0;
            loop {
                while under_way.len() < self.concurrency && started < total {
                    let key = &keys[started];
                    let call = Call::new(cache.cache.core(), Caller::Task, options).unasked();
                    let begun = call.get_in_background(cache.cache.target(key), &cache.loader);
                    under_way.push((key, Box::pin(async { finish!(begun) })));
                    started += 1;
                }
                let Some((key, load)) = under_way.get_mut(polled) else {
                    return if done == total { Poll::Ready(()) } else { Poll::Pending };
                };
                let (key, Poll::Ready(answer)) = (*key, load.as_mut().poll(context)) else {
                    polled += 1;
                    continue;
                };
                drop(under_way.remove(polled));
                done += 1;
                if let Some(report) = &mut self.on_progress {
                    let error = answer.as_ref().err();
                    contain_panic(|| report(Progress { key, error, done, total }));
                }
                failures.extend(answer.err().map(|error| (key.clone(), error)));
            }
        })
        .await;
        failures
    }
}

impl<K, V, E, S> fmt::Debug for WarmUp<K, V, E, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WarmUp")
            .field("keys", &self.keys.len())
            .field("concurrency", &self.concurrency)
            .finish_non_exhaustive()
    }
}

/// A repeating warm-up. From [`WarmUp::every`].
///
/// The warm-up stops soon after this is dropped or the cache is [shut
/// down](crate::Cache::shut_down). Until then it keeps the cache alive.
#[must_use = "dropping a schedule stops it"]
pub struct Schedule {
    stop: Arc<Signal<()>>,
}

impl Drop for Schedule {
    fn drop(&mut self) {
        self.stop.finish(());
    }
}

impl fmt::Debug for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Schedule").finish_non_exhaustive()
    }
}
