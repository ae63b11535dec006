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
use crate::runtime::park::{Caller, block_on, unless};
use crate::runtime::signal::Signal;
use crate::runtime::task::Task;
use crate::runtime::time::nanos;
use crate::runtime::util::contain_panic;
use crate::value::error::LoadError;

const DEFAULT_CONCURRENCY: usize = 8;
const SHORTEST_PERIOD: Duration = Duration::from_millis(1);

type OnProgress<K, E> = dyn FnMut(Progress<'_, K, E>) + Send;

/// A list of keys to load, from [`LoadingCache::warm_up`].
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

/// One key of a warm-up has been dealt with.
#[derive(Debug)]
#[non_exhaustive]
pub struct Progress<'a, K, E> {
    /// The key.
    pub key: &'a K,
    /// Why it has no fresh value, if it has none.
    pub error: Option<&'a LoadError<E>>,
    /// How many keys of this round are done, this one and the failures included.
    pub done: usize,
    /// How many keys a round has.
    pub total: usize,
}

impl<K, V, E, S> LoadingCache<K, V, E, S> {
    /// Prepares to load `keys`, a few at a time and within the load cap.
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
    /// How many keys are under way at once; 0 counts as 1. Default 8.
    pub fn concurrency(mut self, keys: usize) -> Self {
        self.concurrency = keys.max(1);
        self
    }

    /// Calls `report` as each key is done, with its error if it failed. Its panic is caught.
    pub fn on_progress(mut self, report: impl FnMut(Progress<'_, K, E>) + Send + 'static) -> Self {
        self.on_progress = Some(Box::new(report));
        self
    }

    /// Loads the keys that have no fresh value, and returns those that failed.
    pub fn run(self) -> Vec<(K, LoadError<E>)> {
        block_on(self.run_async())
    }

    /// As [`run`](Self::run), for a task.
    pub async fn run_async(mut self) -> Vec<(K, LoadError<E>)> {
        self.round(LoadOptions::new().fresh_only()).await
    }

    /// Runs in the background now, and reloads every key each `period` after
    /// that (1 ms at the least). Rounds never overlap: a late one delays the next.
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
            unless(rounds, unless(services.shutdown_begun().finished(), stop.finished())).await;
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

async fn yield_now() {
    let mut has_yielded = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

impl<K, V, E, S> fmt::Debug for WarmUp<K, V, E, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WarmUp")
            .field("keys", &self.keys.len())
            .field("concurrency", &self.concurrency)
            .finish_non_exhaustive()
    }
}

/// A repeating warm-up, from [`WarmUp::every`]. It keeps the cache alive until
/// it has stopped, which it does soon after this is dropped or the cache is
/// [shut down](crate::Cache::shut_down).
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
