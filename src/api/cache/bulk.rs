//! The calls that bring one loader for many keys.

use std::borrow::Borrow;
use std::future::ready;
use std::hash::{BuildHasher, Hash};

use super::Cache;
use crate::engine::LoadKey;
use crate::load::{Call, LoadOptions, Target};
use crate::runtime::park::{Caller, block_on};
use crate::value::error::LoadError;
use crate::value::item::Item;

impl<K: Hash + Eq, V: Clone, S: BuildHasher> Cache<K, V, S> {
    /// One result for each key, in order. It calls `load` once, with the keys that need loading.
    /// If another caller is already loading a key, it shares that load instead.
    ///
    /// A key that the loader leaves out gives `Ok(None)`, and loses any old value.
    /// Pairs that were not asked for are ignored. `load` is called again only for keys
    /// that could not be loaded with the rest: those whose load by another caller was given up or
    /// hung, and those that first had to wait for an earlier load of the same key to end.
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
        let call = Call::new(self.core(), Caller::Thread, LoadOptions::new());
        block_on(call.get_or_load_many(self.targets(keys), |claimed| ready(load(claimed))))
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
        self.load_many_async(self.targets(keys), LoadOptions::new(), load)
    }

    /// As [`get_or_load_many`](Self::get_or_load_many), but the call has [`LoadOptions`], and the
    /// loader answers with [`Item`]s. One timeout covers all the keys.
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
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized + 'k,
        E: Send + Sync + 'static,
        I: IntoIterator<Item = (K, Item<V>)>,
    {
        let call = Call::new(self.core(), Caller::Thread, options);
        block_on(call.get_or_load_many(self.targets(keys), |claimed| ready(load(claimed))))
    }

    /// As [`get_or_load_many_with`](Self::get_or_load_many_with), for a task.
    pub fn get_or_load_many_with_async<'k, Q, E, F, I>(
        &self,
        keys: impl IntoIterator<Item = &'k Q>,
        options: LoadOptions,
        load: impl FnMut(Vec<K>) -> F,
    ) -> impl Future<Output = Vec<Result<Option<V>, LoadError<E>>>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized + 'k,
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
