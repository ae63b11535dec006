//! The calls that bring one loader for many keys.

use std::borrow::Borrow;
use std::future::ready;
use std::hash::{BuildHasher, Hash};

use super::Cache;
use crate::api::key::BorrowedKey;
use crate::engine::LoadKey;
use crate::load::{Call, LoadOptions, Target};
use crate::runtime::park::{Caller, block_on};
use crate::value::error::LoadError;
use crate::value::item::Item;

impl<K: Hash + Eq, V: Clone, S: BuildHasher> Cache<K, V, S> {
    /// As [`get_or_load`](Self::get_or_load) for many keys, with one call of the loader. Returns
    /// one result for each key, in order.
    ///
    /// `load` gets the keys that need loading, and returns pairs of a key and its value in any
    /// order. It is not called if there are no such keys. If another caller is already loading a
    /// key, this call shares that load instead.
    ///
    /// A key that `load` leaves out gives `Ok(None)`, and loses any old value. Pairs that were not
    /// asked for are ignored. An error from `load` counts as a failure of each key that it was
    /// given.
    ///
    /// `load` may be called again, for keys that could not be loaded with the rest. That happens if
    /// another caller's load of a key is cancelled or hangs, or if a key first has to wait for its
    /// earlier loads to end.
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
        Q: BorrowedKey<K> + ?Sized + 'k,
        E: Send + Sync + 'static,
        I: IntoIterator<Item = (K, V)>,
    {
        let call = Call::new(self.core(), Caller::Thread, LoadOptions::new());
        block_on(call.get_or_load_many(self.targets(keys), |claimed| ready(load(claimed))))
    }

    /// As [`get_or_load_many`](Self::get_or_load_many), for async code.
    pub fn get_or_load_many_async<'k, Q, E, F, I>(
        &self,
        keys: impl IntoIterator<Item = &'k Q>,
        load: impl FnMut(Vec<K>) -> F,
    ) -> impl Future<Output = Vec<Result<Option<V>, LoadError<E>>>>
    where
        K: Borrow<Q>,
        Q: BorrowedKey<K> + ?Sized + 'k,
        E: Send + Sync + 'static,
        F: Future<Output = Result<I, E>>,
        I: IntoIterator<Item = (K, V)>,
    {
        self.load_many_async(self.targets(keys), LoadOptions::new(), load)
    }

    /// As [`get_or_load_many`](Self::get_or_load_many), but the call takes [`LoadOptions`], and the
    /// loader returns [`Item`]s. A timeout applies to the whole call, not to each key.
    ///
    /// ```
    /// use std::time::Duration;
    /// use herdless::{Cache, Item, LoadOptions};
    ///
    /// let cache = Cache::new(10);
    /// let options = LoadOptions::new().timeout(Duration::from_millis(200));
    /// cache.get_or_load_many_with(&[1, 2], options, |ids| {
    ///     Ok::<_, String>(ids.into_iter().map(|id| (id, Item::new(id * 10).tag("prices"))))
    /// });
    /// cache.invalidate_tag("prices");
    /// assert!(cache.is_empty());
    /// ```
    pub fn get_or_load_many_with<'k, Q, E, I>(
        &self,
        keys: impl IntoIterator<Item = &'k Q>,
        options: LoadOptions,
        mut load: impl FnMut(Vec<K>) -> Result<I, E>,
    ) -> Vec<Result<Option<V>, LoadError<E>>>
    where
        K: Borrow<Q>,
        Q: BorrowedKey<K> + ?Sized + 'k,
        E: Send + Sync + 'static,
        I: IntoIterator<Item = (K, Item<V>)>,
    {
        let call = Call::new(self.core(), Caller::Thread, options);
        block_on(call.get_or_load_many(self.targets(keys), |claimed| ready(load(claimed))))
    }

    /// As [`get_or_load_many_with`](Self::get_or_load_many_with), for async code.
    pub fn get_or_load_many_with_async<'k, Q, E, F, I>(
        &self,
        keys: impl IntoIterator<Item = &'k Q>,
        options: LoadOptions,
        load: impl FnMut(Vec<K>) -> F,
    ) -> impl Future<Output = Vec<Result<Option<V>, LoadError<E>>>>
    where
        K: Borrow<Q>,
        Q: BorrowedKey<K> + ?Sized + 'k,
        E: Send + Sync + 'static,
        F: Future<Output = Result<I, E>>,
        I: IntoIterator<Item = (K, Item<V>)>,
    {
        self.load_many_async(self.targets(keys), options, load)
    }

    async fn load_many_async<Q: LoadKey<K> + ?Sized, E, F, I, T: Into<Item<V>>>(
        &self,
        targets: Vec<Target<'_, Q>>,
        options: LoadOptions,
        load: impl FnMut(Vec<K>) -> F,
    ) -> Vec<Result<Option<V>, LoadError<E>>>
    where
        E: Send + Sync + 'static,
        F: Future<Output = Result<I, E>>,
        I: IntoIterator<Item = (K, T)>,
    {
        let call = Call::new(self.core(), Caller::Task, options);
        Box::pin(call.get_or_load_many(targets, load)).await
    }

    /// An async call collects these outside its future, which is then `Send` whatever `keys` is.
    pub(crate) fn targets<'k, Q>(&self, keys: impl IntoIterator<Item = &'k Q>) -> Vec<Target<'k, Q>>
    where
        Q: Hash + ?Sized + 'k,
    {
        keys.into_iter().map(|key| self.target(key)).collect()
    }
}
