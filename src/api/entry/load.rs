//! An entry's loading calls: one for each thing that a loader may return.
//!
//! The async forms are not `async fn`, which would hold the entry twice.

use std::convert::Infallible;
use std::hash::{BuildHasher, Hash};

use super::{CacheEntry, GivenKey, ToKey};
use crate::load::{AcceptedAbsence, Call, Claim, NowOrLater, Target};
use crate::runtime::park::Caller;
use crate::runtime::task::Task;
use crate::value::error::LoadError;
use crate::value::item::{Item, Previous, Served};

#[expect(clippy::manual_async_fn)]
impl<'c, Q: ToKey<K>, K: Hash + Eq, V: Clone, S: BuildHasher> CacheEntry<'c, Q, K, V, S> {
    /// Returns the key's value, and calls `load` for it if it has to. See
    /// [`Cache::get_or_load`](crate::Cache::get_or_load).
    #[inline]
    pub fn get_or_load<E: Send + Sync + 'static>(
        &self,
        load: impl FnOnce() -> Result<V, E>,
    ) -> Result<V, LoadError<E>> {
        self.load(Returns::Value, || load().map(Item::new))
    }

    /// As [`get_or_load`](Self::get_or_load), for async code. See
    /// [`Cache::get_or_load_async`](crate::Cache::get_or_load_async).
    #[inline]
    pub fn get_or_load_async<E, F>(
        self,
        load: impl FnOnce() -> F,
    ) -> impl Future<Output = Result<V, LoadError<E>>>
    where
        E: Send + Sync + 'static,
        F: Future<Output = Result<V, E>>,
    {
        self.load_async(Returns::Value, load, |loaded| loaded.map(Item::new), |result| result)
    }

    /// As [`get_or_load`](Self::get_or_load), for a loader that may find nothing.
    ///
    /// If `load` returns `Ok(None)`, nothing is stored and the key's old value is removed. That is
    /// not a failure, so the next call loads again at once. Callers that waited for this load get
    /// the same answer, as [`Item::absent`] describes.
    ///
    /// ```
    /// let users = herdless::Cache::<u64, String>::new(10);
    /// let mut row = None;
    /// let find = |row: &Option<String>| Ok::<_, std::io::Error>(row.clone());
    /// assert_eq!(users.entry(7).get_or_load_optional(|| find(&row))?, None);
    /// row = Some("Ann".into());
    /// assert_eq!(users.entry(7).get_or_load_optional(|| find(&row))?, row);
    /// # Ok::<(), herdless::LoadError<std::io::Error>>(())
    /// ```
    #[inline]
    pub fn get_or_load_optional<E: Send + Sync + 'static>(
        &self,
        load: impl FnOnce() -> Result<Option<V>, E>,
    ) -> Result<Option<V>, LoadError<E>> {
        optional(self.load(Returns::OptionalValue, || load().map(item_or_absent)))
    }

    /// As [`get_or_load_optional`](Self::get_or_load_optional), for async code.
    #[inline]
    pub fn get_or_load_optional_async<E, F>(
        self,
        load: impl FnOnce() -> F,
    ) -> impl Future<Output = Result<Option<V>, LoadError<E>>>
    where
        E: Send + Sync + 'static,
        F: Future<Output = Result<Option<V>, E>>,
    {
        self.load_async(Returns::OptionalValue, load, |loaded| loaded.map(item_or_absent), optional)
    }

    /// As [`get_or_load`](Self::get_or_load), for a loader that cannot fail.
    ///
    /// The call has no error to return. So it never times out, and it loads a key that has no value
    /// even during that key's [backoff](crate::Builder::backoff). If it waits for another caller's
    /// load, and that load fails, panics or outlasts its [lease](crate::Builder::lease), one of the
    /// waiting callers runs its own loader.
    ///
    /// ```
    /// let lengths = herdless::Cache::<String, usize>::new(10);
    /// assert_eq!(lengths.entry("herd").get_or_insert_with(|| "herd".len()), 4);
    /// ```
    ///
    /// # Panics
    /// If `load` panics, or if it needs its own key, directly or through other loads.
    #[inline]
    pub fn get_or_insert_with(&self, load: impl FnOnce() -> V) -> V {
        certain(self.load(Returns::CertainValue, || Ok(Item::new(load()))))
    }

    /// As [`get_or_insert_with`](Self::get_or_insert_with), for async code.
    #[inline]
    pub fn get_or_insert_with_async<F: Future<Output = V>>(
        self,
        load: impl FnOnce() -> F,
    ) -> impl Future<Output = V> {
        self.load_async(Returns::CertainValue, load, |value| Ok(Item::new(value)), certain)
    }

    /// As [`get_or_load`](Self::get_or_load), but the loader gets the old value and returns an
    /// [`Item`], and the result says where the value came from. See
    /// [`Cache::get_or_load_with`](crate::Cache::get_or_load_with).
    pub fn get_or_load_with<E: Send + Sync + 'static>(
        &self,
        load: impl FnOnce(Option<Previous<V>>) -> Result<Item<V>, E>,
    ) -> Result<Served<V>, LoadError<E>> {
        Call::new(self.cache.core(), Caller::Thread, self.options)
            .get_or_load(self.cache.target(&self.key), load)
    }

    /// As [`get_or_load_with`](Self::get_or_load_with), for async code.
    pub fn get_or_load_with_async<E, F>(
        self,
        load: impl FnOnce(Option<Previous<V>>) -> F,
    ) -> impl Future<Output = Result<Served<V>, LoadError<E>>>
    where
        E: Send + Sync + 'static,
        F: Future<Output = Result<Item<V>, E>>,
    {
        async move {
            let Self { cache, key, options } = &self;
            finish!(cache.load_item_async(cache.target(key), *options, load))
        }
    }

    /// As [`get_or_load_with_async`](Self::get_or_load_with_async), but the load runs in the
    /// background and can outlive this call. See
    /// [`Cache::get_or_spawn`](crate::Cache::get_or_spawn).
    ///
    /// ```
    /// # #[tokio::main] async fn main() {
    /// let names = herdless::Cache::<(String, u32), String>::new(10);
    /// let spawner = |task| drop(tokio::spawn(task));
    /// let load = |_previous| async { Ok::<_, String>("Ann".to_owned().into()) };
    /// let name = names.entry(("staff", 7)).get_or_spawn(spawner, load).await;
    /// assert_eq!(name.unwrap().value, "Ann");
    /// # }
    /// ```
    pub fn get_or_spawn<E, F>(
        self,
        spawner: impl Fn(Task),
        load: impl FnOnce(Option<Previous<V>>) -> F + Send + 'static,
    ) -> impl Future<Output = Result<Served<V>, LoadError<E>>>
    where
        K: Send + Sync + 'static,
        V: Send + Sync + 'static,
        E: Send + Sync + 'static,
        F: Future<Output = Result<Item<V>, E>> + Send + 'static,
    {
        async move {
            let Self { cache, key, options } = &self;
            finish!(cache.spawn_load(cache.target(key), *options, spawner, load))
        }
    }

    /// Returns a value, the right to load the key, or something to wait on. See
    /// [`Cache::claim`](crate::Cache::claim).
    pub fn claim(&self) -> Claim<K, V> {
        self.cache.core().claim(self.cache.hash(&self.key), &self.key)
    }

    /// The value on a plain hit that the options allow.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn look(&self) -> Result<V, Target<'_, GivenKey<Q>>> {
        if !self.options.takes_any_fresh() {
            return Err(self.cache.target(&self.key));
        }
        self.cache.look(&self.key)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn call(&self, caller: Caller, returns: Returns) -> Call<'c, K, V> {
        let call = Call::new(self.cache.core(), caller, self.options);
        match returns {
            Returns::Value => call.without_previous(AcceptedAbsence::None),
            Returns::OptionalValue => call.without_previous(AcceptedAbsence::Any),
            Returns::CertainValue => call.infallible(),
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn load<E: Send + Sync + 'static>(
        &self,
        returns: Returns,
        load: impl FnOnce() -> Result<Item<V>, E>,
    ) -> Result<V, LoadError<E>> {
        self.look().or_else(|target| self.load_after_miss(target, returns, load))
    }

    #[inline(never)]
    fn load_after_miss<E: Send + Sync + 'static>(
        &self,
        target: Target<'_, GivenKey<Q>>,
        returns: Returns,
        load: impl FnOnce() -> Result<Item<V>, E>,
    ) -> Result<V, LoadError<E>> {
        let answer = self.call(Caller::Thread, returns).get_or_load(target, |_| load());
        answer.map(|served| served.value)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn load_async<E: Send + Sync + 'static, F: Future, R>(
        self,
        returns: Returns,
        load: impl FnOnce() -> F,
        to_item: impl FnOnce(F::Output) -> Result<Item<V>, E>,
        to_output: impl FnOnce(Result<V, LoadError<E>>) -> R,
    ) -> impl Future<Output = R> {
        async move {
            let rest = match self.look().map_err(|miss| self.begin(miss, returns, load, to_item)) {
                Ok(value) => return to_output(Ok(value)),
                Err(Ok(answer)) => return to_output(answer),
                Err(Err(rest)) => rest,
            };
            let answer = rest.await;
            to_output(answer)
        }
    }

    #[inline(never)]
    fn begin<E: Send + Sync + 'static, F: Future>(
        &self,
        target: Target<'_, GivenKey<Q>>,
        returns: Returns,
        load: impl FnOnce() -> F,
        to_item: impl FnOnce(F::Output) -> Result<Item<V>, E>,
    ) -> NowOrLater<V, E, impl Future<Output = Result<V, LoadError<E>>>> {
        let call = self.call(Caller::Task, returns);
        call.get_or_load_async(target, |_| load(), to_item, |served| served.value)
    }
}

/// What a loader that is not shown the old value returns.
#[derive(Clone, Copy)]
enum Returns {
    Value,
    OptionalValue,
    /// A value, and never an error.
    CertainValue,
}

fn item_or_absent<V>(value: Option<V>) -> Item<V> {
    value.map_or_else(Item::absent, Item::new)
}

fn optional<V, E>(result: Result<V, LoadError<E>>) -> Result<Option<V>, LoadError<E>> {
    match result {
        Err(LoadError::NotFound) => Ok(None),
        other => other.map(Some),
    }
}

fn certain<V>(result: Result<V, LoadError<Infallible>>) -> V {
    result.unwrap_or_else(|error| panic!("get_or_insert_with has no value: {error}"))
}
