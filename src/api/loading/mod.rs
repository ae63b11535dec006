//! A cache that owns its loader, and runs each load apart from its callers.

mod job;
mod loader;
mod warm_up;

use std::borrow::Borrow;
use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use job::Job;
pub use loader::Loader;
pub use warm_up::{Progress, Schedule, WarmUp};

use crate::api::cache::Cache;
use crate::api::hash::RandomState;
use crate::engine::Mark;
use crate::load::{
    Answer, Call, Followed, Lease, LoadError, LoadOptions, Step, Target, running_here,
};
use crate::observe::Notice;
use crate::runtime::park::{Caller, block_on};
use crate::runtime::pool::{Pool, is_pool_thread};
use crate::runtime::task::Task;
use crate::value::item::Served;

/// A cache with one loader for all its keys. From
/// [`Builder::build_loading`](crate::Builder::build_loading). Clones are cheap.
///
/// Loads run in the background. A caller with a value to take never waits for a
/// refresh, and a load goes on when the caller that started it gives up.
/// Writes, invalidation and statistics are on [`cache`](Self::cache).
///
/// ```
/// # use std::time::Duration;
/// use herdless::{Cache, Loader};
///
/// let squares = Cache::builder(1_000)
///     .ttl(Duration::from_secs(60))
///     .refresh_ahead(0.2)
///     .build_loading(Loader::blocking(|n: &u64, _previous| Ok::<_, String>((n * n).into())))?;
/// assert_eq!(squares.get(&12), Ok(144));
/// # Ok::<(), herdless::BuildError>(())
/// ```
pub struct LoadingCache<K, V, E, S = RandomState> {
    cache: Cache<K, V, S>,
    loader: Arc<Loader<K, V, E>>,
    notice: Arc<Notice>,
    /// `Some` for a blocking loader.
    pool: Option<Arc<Pool>>,
}

impl<K, V, E, S> LoadingCache<K, V, E, S> {
    pub(crate) fn new(
        cache: Cache<K, V, S>,
        name: String,
        loader: Loader<K, V, E>,
        loads: Option<usize>,
    ) -> Self {
        // One more thread, for the tasks that only keep time.
        let pool = loads.map(|loads| Pool::new(loads.saturating_add(1)));
        let notice = Arc::new(Notice::new(name, cache.core().engine.clock.clone()));
        Self { cache, loader: Arc::new(loader), notice, pool }
    }

    /// The cache itself, for every call that does not use the loader.
    pub fn cache(&self) -> &Cache<K, V, S> {
        &self.cache
    }

    fn spawn(&self, task: Task) {
        match &self.pool {
            Some(pool) => pool.spawn(task),
            None => self.loader.spawn(task),
        }
    }
}

impl<K, V, E, S> LoadingCache<K, V, E, S>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
    E: Send + Sync + 'static,
    S: BuildHasher,
{
    /// The key's value. Blocks only if there is none to take.
    ///
    /// A task calls [`get_async`](Self::get_async): this could block the thread that the load needs.
    ///
    /// # Errors
    /// See [`LoadError`]. A loader's panic is [`LoadError::Panicked`] for every caller.
    #[inline]
    pub fn get<Q>(&self, key: &Q) -> Result<V, LoadError<E>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        match self.cache.plain_hit(key) {
            Some(value) => Ok(value),
            None => self.get_with(key, LoadOptions::new()).map(|served| served.value),
        }
    }

    /// As [`get`](Self::get), for a task. Cancelling it does not cancel the load.
    #[inline]
    pub async fn get_async<Q>(&self, key: &Q) -> Result<V, LoadError<E>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        if let Some(value) = self.cache.plain_hit(key) {
            return Ok(value);
        }
        self.get_with_async(key, LoadOptions::new()).await.map(|served| served.value)
    }

    /// As [`get`](Self::get), with options, and saying where the value came from.
    #[inline(never)]
    pub fn get_with<Q>(&self, key: &Q, options: LoadOptions) -> Result<Served<V>, LoadError<E>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        block_on(self.answer(self.cache.target(key), Caller::Thread, options))
    }

    /// As [`get_with`](Self::get_with), for a task.
    pub async fn get_with_async<Q>(
        &self,
        key: &Q,
        options: LoadOptions,
    ) -> Result<Served<V>, LoadError<E>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.answer(self.cache.target(key), Caller::Task, options).await
    }

    /// Starts a load of the key now, in place of any in flight, and does not
    /// wait for it. The old value is served meanwhile.
    ///
    /// At the load cap a key with a value waits for its next `get` instead. To
    /// wait for the new value, use [`LoadOptions::reload`].
    pub fn refresh<Q>(&self, key: &Q)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        let (core, hash) = (self.cache.core(), self.cache.hash(key));
        core.before_key_change(hash);
        core.engine.mark(hash, key, Mark::Due);
        let mut call = Call::new(core, Caller::Task, LoadOptions::new());
        // Nobody waits for this load, so it has no claim on a loader's place.
        call.is_nested = false;
        if let Step::<_, _, E>::Lead(lease) = call.claim(&mut Target::uncounted(hash, key))
            && let Ok(job) = self.job(&mut call, lease, false)
        {
            self.spawn(Task::new(job.run(Vec::new())));
        }
    }

    async fn answer<Q>(
        &self,
        mut target: Target<'_, Q>,
        caller: Caller,
        options: LoadOptions,
    ) -> Answer<V, E>
    where
        K: Borrow<Q>,
        Q: Eq + ToOwned<Owned = K> + ?Sized,
    {
        let mut call = Call::new(self.cache.core(), caller, options);
        call.prepare(&target)?;
        loop {
            let (flight, is_ours) = match call.claim(&mut target) {
                Step::Done(answer) => return answer,
                Step::Follow(flight) => (flight, false),
                Step::Lead(lease) => {
                    call.count(&mut target, lease.servable_as);
                    if let Some(served) = old_value(&lease) {
                        if let Ok(job) = self.job(&mut call, lease, false) {
                            self.spawn(Task::new(job.run(Vec::new())));
                        }
                        return Ok(served);
                    }
                    let flight = lease.ticket.flight.clone();
                    flight.outcome.join();
                    match self.job(&mut call, lease, true) {
                        Err(overloaded) => return call.fall_back(&target, overloaded),
                        // The pool may have no thread left but this one.
                        Ok(job)
                            if call.is_nested
                                && (caller == Caller::Thread || is_pool_thread())
                                && self.pool.is_some() =>
                        {
                            block_on(job.run(Vec::new()));
                        }
                        Ok(job) => self.spawn(Task::new(job.run(running_here()))),
                    }
                    (flight, true)
                }
            };
            match call.follow(&target, &flight).await {
                Followed::Done(answer) => return answer,
                Followed::Abandoned if is_ours => {
                    return call.fall_back(&target, LoadError::Overloaded);
                }
                _ => {}
            }
        }
    }

    fn job(
        &self,
        call: &mut Call<'_, K, V>,
        mut lease: Lease<K, V>,
        is_awaited: bool,
    ) -> Result<Job<K, V, E>, LoadError<E>> {
        let engine = &self.cache.core().engine;
        // The load keeps its place in the queue even if this caller is in a hurry.
        let queue_until = call.deadline().max(engine.clock.exact() + engine.settings.wait_timeout);
        let place = call.reserve(lease.servable_as.is_none())?;
        if place.as_ref().is_some_and(|place| place.turn().is_some()) {
            lease.hold_until(queue_until);
        }
        lease.ticket.tracer.send_to_background(is_awaited);
        let may_go_unseen = !is_awaited || lease.previous().is_some();
        Ok(Job {
            loader: self.loader.clone(),
            notice: may_go_unseen.then(|| self.notice.clone()),
            clock: engine.clock.clone(),
            lease,
            place,
            queue_until,
            wish: call.wish(queue_until),
        })
    }
}

/// What the holder of a lease for a refresh can take at once.
fn old_value<K, V: Clone>(lease: &Lease<K, V>) -> Option<Served<V>> {
    let (source, previous) = lease.servable_as.zip(lease.previous())?;
    Some(Served { value: previous.value.clone(), source, age: previous.age, coalesced: false })
}

impl<K, V, E, S> Clone for LoadingCache<K, V, E, S> {
    fn clone(&self) -> Self {
        Self {
            cache: self.cache.clone(),
            loader: self.loader.clone(),
            notice: self.notice.clone(),
            pool: self.pool.clone(),
        }
    }
}

impl<K, V, E, S> fmt::Debug for LoadingCache<K, V, E, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoadingCache")
            .field("cache", &self.cache)
            .field("loader", &self.loader)
            .finish()
    }
}
