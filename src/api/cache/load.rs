//! The calls that bring a loader. A hit is inline; all else is one [`Call`].

use std::borrow::Borrow;
use std::future::ready;
use std::hash::{BuildHasher, Hash};

use super::Cache;
use crate::load::{Call, Claim, LoadError, LoadOptions, Target};
use crate::raw::reclaim::pin;
use crate::runtime::park::{Caller, block_on};
use crate::value::item::{Item, Previous, Served};

impl<K: Hash + Eq, V: Clone, S: BuildHasher> Cache<K, V, S> {
    /// The key's value, loaded by one caller if it is missing or due.
    ///
    /// While that caller runs `load`, the others take the old value if it is in
    /// its revalidation window, and otherwise wait and share the result. `load`
    /// runs on this thread with no lock held, and may load other keys.
    ///
    /// # Errors
    /// See [`LoadError`]. From the second failure in a row the key
    /// [backs off](crate::Builder::backoff).
    ///
    /// # Panics
    /// If this call's own loader does. Its waiters get [`LoadError::Panicked`].
    #[inline]
    pub fn get_or_load<Q, E>(
        &self,
        key: &Q,
        load: impl FnOnce() -> Result<V, E>,
    ) -> Result<V, LoadError<E>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
        E: Send + Sync + 'static,
    {
        if let Some(value) = self.plain_hit(key) {
            return Ok(value);
        }
        let served = self.get_or_load_with(key, LoadOptions::new(), |_| load().map(Item::new));
        served.map(|served| served.value)
    }

    /// As [`get_or_load`](Self::get_or_load), for a task on any executor. Tasks
    /// and threads share the same loads.
    ///
    /// It may be cancelled at any await. If it was running the loader, one waiter
    /// takes over at once; a [`LoadingCache`](crate::LoadingCache) would carry the load on.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// let cache = herdless::Cache::new(10);
    /// let value = cache.get_or_load_async(&1, || async { Ok::<_, String>("one") }).await;
    /// assert_eq!(value, Ok("one"));
    /// # });
    /// ```
    #[inline]
    pub async fn get_or_load_async<Q, E, F>(
        &self,
        key: &Q,
        load: impl FnOnce() -> F,
    ) -> Result<V, LoadError<E>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
        E: Send + Sync + 'static,
        F: Future<Output = Result<V, E>>,
    {
        if let Some(value) = self.plain_hit(key) {
            return Ok(value);
        }
        let load = |_| async { load().await.map(Item::new) };
        self.get_or_load_with_async(key, LoadOptions::new(), load).await.map(|served| served.value)
    }

    /// As [`get_or_load`](Self::get_or_load), in full: the call has [`LoadOptions`],
    /// the loader sees the old value and answers with an [`Item`], and the
    /// result says where it came from.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use herdless::{Cache, Item, LoadOptions};
    /// # let find_user = |_: u64| Ok::<Option<String>, String>(None);
    /// # let users = Cache::new(10);
    /// let user = users.get_or_load_with(&7, LoadOptions::new(), |_previous| {
    ///     find_user(7).map(|row| match row {
    ///         None => Item::new(None).ttl(Duration::from_secs(1)),
    ///         found => found.into(),
    ///     })
    /// })?;
    /// assert_eq!(user.value, None);
    /// # Ok::<(), herdless::LoadError<String>>(())
    /// ```
    #[inline(never)]
    pub fn get_or_load_with<Q, E>(
        &self,
        key: &Q,
        options: LoadOptions,
        load: impl FnOnce(Option<Previous<V>>) -> Result<Item<V>, E>,
    ) -> Result<Served<V>, LoadError<E>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
        E: Send + Sync + 'static,
    {
        let call = Call::new(self.core(), Caller::Thread, options);
        block_on(call.get_or_load(self.target(key), |previous| ready(load(previous))))
    }

    /// As [`get_or_load_with`](Self::get_or_load_with), for a task.
    pub async fn get_or_load_with_async<Q, E, F>(
        &self,
        key: &Q,
        options: LoadOptions,
        load: impl FnOnce(Option<Previous<V>>) -> F,
    ) -> Result<Served<V>, LoadError<E>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
        E: Send + Sync + 'static,
        F: Future<Output = Result<Item<V>, E>>,
    {
        Call::new(self.core(), Caller::Task, options).get_or_load(self.target(key), load).await
    }

    /// One result for each key, in order, with one call of `load` for the keys
    /// that this caller claimed. For the others it joins the loads in flight.
    ///
    /// A key that the loader leaves out gives `Ok(None)`, and loses any old value.
    /// Pairs that were not asked for are ignored. `load` is called again only to
    /// take over from a load that was given up or hung.
    ///
    /// ```
    /// let cache = herdless::Cache::new(10);
    /// cache.insert(1, 10);
    /// let results = cache.get_or_load_many(&[1, 2, 3], |claimed| {
    ///     assert_eq!(claimed, [2, 3]);
    ///     Ok::<_, String>([(2, 20)])
    /// });
    /// assert_eq!(results, [Ok(Some(10)), Ok(Some(20)), Ok(None)]);
    /// ```
    pub fn get_or_load_many<'k, Q, E, I>(
        &self,
        keys: impl IntoIterator<Item = &'k Q>,
        mut load: impl FnMut(Vec<K>) -> Result<I, E>,
    ) -> Vec<Result<Option<V>, LoadError<E>>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized + 'k,
        E: Send + Sync + 'static,
        I: IntoIterator<Item = (K, V)>,
    {
        let targets = keys.into_iter().map(|key| self.target(key)).collect();
        let call = Call::new(self.core(), Caller::Thread, LoadOptions::new());
        block_on(call.get_or_load_many(targets, |claimed| ready(load(claimed))))
    }

    /// As [`get_or_load_many`](Self::get_or_load_many), for a task.
    pub fn get_or_load_many_async<'k, Q, E, F, I>(
        &self,
        keys: impl IntoIterator<Item = &'k Q>,
        load: impl FnMut(Vec<K>) -> F,
    ) -> impl Future<Output = Vec<Result<Option<V>, LoadError<E>>>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized + 'k,
        E: Send + Sync + 'static,
        F: Future<Output = Result<I, E>>,
        I: IntoIterator<Item = (K, V)>,
    {
        // Outside the future, which is then `Send` whatever the iterator is.
        let targets = keys.into_iter().map(|key| self.target(key)).collect();
        async {
            let call = Call::new(self.core(), Caller::Task, LoadOptions::new());
            call.get_or_load_many(targets, load).await
        }
    }

    /// One step of the state machine that the loading calls are built on. It
    /// never waits for a load, and its leases do not count against the load cap.
    ///
    /// ```
    /// # use herdless::{Cache, Claim};
    /// # let cache = Cache::new(10);
    /// let value = loop {
    ///     match cache.claim(&1) {
    ///         Claim::Fresh(value) | Claim::Stale(value) => break value,
    ///         Claim::Lease(lease) => {
    ///             lease.publish("one");
    ///             break "one";
    ///         }
    ///         Claim::Wait(waiter) => match waiter.wait() {
    ///             Some(value) => break value,
    ///             None => continue,
    ///         },
    ///     }
    /// };
    /// assert_eq!(value, "one");
    /// ```
    pub fn claim<Q>(&self, key: &Q) -> Claim<K, V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.core().claim(self.hash(key), key)
    }

    #[inline(always)]
    pub(crate) fn plain_hit<Q>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let hash = self.hash(key);
        self.engine().plain_hit(&pin(), hash, key).cloned()
    }

    pub(crate) fn target<'k, Q: Hash + ?Sized>(&self, key: &'k Q) -> Target<'k, Q> {
        Target::new(self.hash(key), key)
    }
}
