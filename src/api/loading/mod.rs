//! A cache that owns its loader, and runs each load apart from its callers.

mod loader;
mod owned;
mod warm_up;

use std::borrow::Borrow;
use std::fmt;
use std::hash::{BuildHasher, Hash};

pub use loader::Loader;
use owned::OwnedLoader;
pub use warm_up::{Progress, Schedule, WarmUp};

use crate::api::cache::Cache;
use crate::api::hash::RandomState;
use crate::api::key::BorrowedKey;
use crate::engine::LoadKey;
use crate::load::{Answer, AnswerOrFuture, Call, LoadOptions, Target};
use crate::runtime::park::{Caller, block_on};
use crate::value::error::LoadError;
use crate::value::item::Served;

/// A cache with one [`Loader`] for all its keys. From
/// [`Builder::build_loading`](crate::Builder::build_loading). Clones are cheap, and share one
/// cache.
///
/// Its loads run in the background. So a caller that may take the old value never waits for a
/// refresh, and a load goes on when the caller that started it gives up.
///
/// For writes, invalidation, statistics and [shutdown](Cache::shut_down), use
/// [`cache`](Self::cache).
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
    loader: OwnedLoader<K, V, E>,
}

impl<K, V, E, S> LoadingCache<K, V, E, S> {
    /// `threads` is `Some` for a blocking loader.
    pub(crate) fn new(
        cache: Cache<K, V, S>,
        loader: Loader<K, V, E>,
        threads: Option<usize>,
    ) -> Self {
        Self { cache, loader: OwnedLoader::new(loader, threads) }
    }

    /// The underlying cache, for every call that does not use the loader.
    pub fn cache(&self) -> &Cache<K, V, S> {
        &self.cache
    }
}

impl<K, V, E, S> LoadingCache<K, V, E, S>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
    E: Send + Sync + 'static,
    S: BuildHasher,
{
    /// Returns the key's value, and starts a load if it is missing, expired or due for a refresh.
    ///
    /// It blocks for that load only if there is no old value to return: none that is fresh, or that
    /// [`stale_while_revalidate`](crate::Builder::stale_while_revalidate) allows. A call that
    /// starts a refresh is a write to the cache, so it may drop values that were removed earlier.
    ///
    /// In async code use [`get_async`](Self::get_async), since this call could block the thread
    /// that the load needs.
    ///
    /// # Errors
    /// See [`LoadError`]. If the loader panics, every caller gets [`LoadError::Panicked`]. If it
    /// returns [`Item::absent`](crate::Item::absent), they get [`LoadError::NotFound`].
    #[inline]
    pub fn get<Q>(&self, key: &Q) -> Result<V, LoadError<E>>
    where
        K: Borrow<Q>,
        Q: BorrowedKey<K> + ?Sized,
    {
        self.cache.look_plainly(key).or_else(|target| {
            self.answer_blocking(target, LoadOptions::new()).map(|served| served.value)
        })
    }

    /// As [`get`](Self::get), for async code. Dropping the future does not cancel the load.
    #[inline]
    pub async fn get_async<Q>(&self, key: &Q) -> Result<V, LoadError<E>>
    where
        K: Borrow<Q>,
        Q: BorrowedKey<K> + ?Sized,
    {
        let begin = |target| self.begin(target, Caller::Task, LoadOptions::new());
        finish!(value: self.cache.look_plainly(key).map_err(begin))
    }

    /// As [`get`](Self::get), but the call takes [`LoadOptions`], and the result says where the
    /// value came from.
    ///
    /// ```
    /// # use herdless::{Cache, LoadOptions, Loader, Source};
    /// let loader = Loader::blocking(|n: &u32, _previous| Ok::<_, String>((n * n).into()));
    /// let squares = Cache::builder(100).build_loading(loader)?;
    /// assert_eq!(squares.get_with(&3, LoadOptions::new())?.source, Source::Loaded);
    /// assert_eq!(squares.get_with(&3, LoadOptions::new())?.source, Source::Fresh);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline(never)]
    pub fn get_with<Q>(&self, key: &Q, options: LoadOptions) -> Result<Served<V>, LoadError<E>>
    where
        K: Borrow<Q>,
        Q: BorrowedKey<K> + ?Sized,
    {
        self.answer_blocking(self.cache.target(key), options)
    }

    /// As [`get_with`](Self::get_with), for async code.
    pub async fn get_with_async<Q>(
        &self,
        key: &Q,
        options: LoadOptions,
    ) -> Result<Served<V>, LoadError<E>>
    where
        K: Borrow<Q>,
        Q: BorrowedKey<K> + ?Sized,
    {
        finish!(self.begin(self.cache.target(key), Caller::Task, options))
    }

    /// As [`get`](Self::get) for many keys. Returns one result for each key, in order, with
    /// `Ok(None)` for a key that the loader found [absent](crate::Item::absent).
    ///
    /// It starts all the loads that it needs before it waits for any. They are merged into batches
    /// if the loader [takes batches](Loader::blocking_batch).
    pub fn get_many<'k, Q>(
        &self,
        keys: impl IntoIterator<Item = &'k Q>,
    ) -> Vec<Result<Option<V>, LoadError<E>>>
    where
        K: Borrow<Q>,
        Q: BorrowedKey<K> + ?Sized + 'k,
    {
        let call = Call::new(self.cache.core(), Caller::Thread, LoadOptions::new());
        block_on(call.get_many_in_background(self.cache.targets(keys), &&self.loader))
    }

    /// As [`get_many`](Self::get_many), for async code.
    pub fn get_many_async<'k, Q>(
        &self,
        keys: impl IntoIterator<Item = &'k Q>,
    ) -> impl Future<Output = Vec<Result<Option<V>, LoadError<E>>>>
    where
        K: Borrow<Q>,
        Q: BorrowedKey<K> + ?Sized + 'k,
    {
        let targets = self.cache.targets(keys);
        async {
            let call = Call::new(self.cache.core(), Caller::Task, LoadOptions::new());
            Box::pin(call.get_many_in_background(targets, &&self.loader)).await
        }
    }

    /// Starts a new load of the key, and does not wait for it. Callers get the old value meanwhile.
    /// To wait for the new value, use [`LoadOptions::reload`] instead.
    ///
    /// It ends any [backoff](crate::Builder::backoff). A load of the key that is already running
    /// goes on, and its result is served until the new one comes. The new load may not begin at
    /// once:
    ///
    /// - If two loaders of this key are running, it begins when one of them ends. Further calls of
    ///   `refresh` share it.
    /// - If the [load cap](crate::Builder::max_concurrent_loads) is reached and the key has a value
    ///   to serve, no load is queued. The key is reloaded by a later `get`.
    pub fn refresh<Q>(&self, key: &Q)
    where
        K: Borrow<Q>,
        Q: BorrowedKey<K> + ?Sized,
    {
        let call = Call::new(self.cache.core(), Caller::Task, LoadOptions::new()).unasked();
        call.refresh(self.cache.target(key), &&self.loader);
    }

    /// All of a call but a plain hit.
    #[inline(never)]
    pub(crate) fn begin<Q: LoadKey<K> + ?Sized>(
        &self,
        target: Target<'_, Q>,
        caller: Caller,
        options: LoadOptions,
    ) -> AnswerOrFuture<V, E, impl Future<Output = Answer<V, E>>> {
        Call::new(self.cache.core(), caller, options).get_in_background(target, &self.loader)
    }

    #[inline(never)]
    pub(crate) fn answer_blocking<Q: LoadKey<K> + ?Sized>(
        &self,
        target: Target<'_, Q>,
        options: LoadOptions,
    ) -> Answer<V, E> {
        self.begin(target, Caller::Thread, options).unwrap_or_else(block_on)
    }
}

impl<K, V, E, S> Clone for LoadingCache<K, V, E, S> {
    fn clone(&self) -> Self {
        Self { cache: self.cache.clone(), loader: self.loader.clone() }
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
