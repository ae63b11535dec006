//! The calls that bring a loader. A hit is inline; all else is one [`Call`].

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};

use equivalent::Equivalent;

use super::Cache;
use crate::api::key::BorrowedKey;
use crate::engine::{LoadKey, Lookup};
use crate::load::{
    AcceptedAbsence, Answer, AnswerOrFuture, Call, Claim, LoadOptions, NowOrLater, Target,
    is_running,
};
use crate::runtime::park::Caller;
use crate::value::error::LoadError;
use crate::value::item::{Item, Previous, Served};

impl<K: Hash + Eq, V: Clone, S: BuildHasher> Cache<K, V, S> {
    /// Returns the key's value, and calls `load` for it if it is missing, expired or due for a
    /// refresh. However many callers ask at once, only one of them runs its loader.
    ///
    /// Meanwhile the other callers get the old value, if it is still fresh or
    /// [`stale_while_revalidate`](crate::Builder::stale_while_revalidate) allows it. Otherwise they
    /// wait for the load and share its result.
    ///
    /// `load` runs on this thread with no lock held. It may borrow from the caller, and may load
    /// other keys.
    ///
    /// ```
    /// let lengths = herdless::Cache::<String, usize>::new(100);
    /// assert_eq!(lengths.get_or_load("herd", || Ok::<_, String>("herd".len())), Ok(4));
    /// // The value is stored now, so this loader does not run.
    /// assert_eq!(lengths.get_or_load("herd", || Err("unused")), Ok(4));
    /// ```
    ///
    /// # Errors
    /// If the load fails or the wait times out, and there is no stale value to return instead. See
    /// [`LoadError`]. From a key's second failure in a row, callers get its last error without a
    /// load until its [backoff](crate::Builder::backoff) has ended.
    ///
    /// # Panics
    /// If `load` panics. The callers that wait for it get [`LoadError::Panicked`].
    #[inline]
    pub fn get_or_load<Q, E>(
        &self,
        key: &Q,
        load: impl FnOnce() -> Result<V, E>,
    ) -> Result<V, LoadError<E>>
    where
        K: Borrow<Q>,
        Q: BorrowedKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        let (core, hash) = (self.core(), self.hash(key));
        match self.engine().look(hash, key) {
            Lookup::Hit(value) => Ok(value),
            Lookup::Absent => core.load_absent(hash, key, &mut once(load)),
            Lookup::Unsure => core.load_unsure(hash, key, &mut once(load)),
        }
    }

    /// As [`get_or_load`](Self::get_or_load), for async code on any executor. Tasks and threads
    /// share the same loads.
    ///
    /// You may drop the future at any time. If it was running the loader, that load is cancelled,
    /// and the waiting caller with the most time left runs its own loader. To have a load outlive
    /// its caller, use [`get_or_spawn`](Self::get_or_spawn).
    ///
    /// The returned future is at most 256 bytes larger than the closure `load`, however deep such
    /// calls nest. The future that `load` returns is put in a box, and a hit allocates nothing.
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
        Q: BorrowedKey<K> + ?Sized,
        E: Send + Sync + 'static,
        F: Future<Output = Result<V, E>>,
    {
        finish!(match self.look_plainly(key) {
            Ok(value) => return Ok(value),
            Err(target) => self.load_value_async(target, load),
        })
    }

    /// As [`get_or_load`](Self::get_or_load), with more control:
    ///
    /// - The call takes [`LoadOptions`], such as a timeout.
    /// - The loader gets the key's [old value](Previous), if there is one.
    /// - The loader returns an [`Item`], which may have its own TTL or tags.
    /// - The [result](Served) says whether the value was fresh, stale or just loaded.
    ///
    /// This example remembers for one second that a user does not exist:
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
        Q: BorrowedKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        Call::new(self.core(), Caller::Thread, options).get_or_load(self.target(key), load)
    }

    /// As [`get_or_load_with`](Self::get_or_load_with), for async code.
    pub async fn get_or_load_with_async<Q, E, F>(
        &self,
        key: &Q,
        options: LoadOptions,
        load: impl FnOnce(Option<Previous<V>>) -> F,
    ) -> Result<Served<V>, LoadError<E>>
    where
        K: Borrow<Q>,
        Q: BorrowedKey<K> + ?Sized,
        E: Send + Sync + 'static,
        F: Future<Output = Result<Item<V>, E>>,
    {
        finish!(self.load_item_async(self.target(key), options, load))
    }

    /// A loading call without a closure, for when you run the load yourself. It returns a value, or
    /// the [right to load](crate::Lease) the key, or [something to wait on](crate::Waiter) if
    /// another caller is loading it. The call itself never waits for a load.
    ///
    /// The cache does not limit the loads that you run this way. They do not count towards the
    /// [load cap](crate::Builder::max_concurrent_loads), and a key that is invalidated again and
    /// again may have any number of them running, where other loading calls allow two.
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
        Q: BorrowedKey<K> + ?Sized,
    {
        self.core().claim(self.hash(key), key)
    }

    /// The value on a plain hit, and otherwise what a [`Call`] needs of the key.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn look<'k, Q>(&self, key: &'k Q) -> Result<V, Target<'k, Q>>
    where
        Q: Hash + Equivalent<K> + ?Sized,
    {
        self.look_with(key, |_| false)
    }

    /// As `look`, for a call with no options. It also takes a stale value during its refresh.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn look_plainly<'k, Q>(&self, key: &'k Q) -> Result<V, Target<'k, Q>>
    where
        Q: Hash + Equivalent<K> + ?Sized,
    {
        self.look_with(key, |flight| !is_running(flight))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn look_with<'k, Q>(
        &self,
        key: &'k Q,
        takes_stale: impl Fn(u64) -> bool,
    ) -> Result<V, Target<'k, Q>>
    where
        Q: Hash + Equivalent<K> + ?Sized,
    {
        let hash = self.hash(key);
        let seems_absent = match self.engine().look(hash, key) {
            Lookup::Hit(value) => return Ok(value),
            Lookup::Absent => true,
            Lookup::Unsure => match self.engine().search(hash, key, takes_stale) {
                Lookup::Hit(value) => return Ok(value),
                other => matches!(other, Lookup::Absent),
            },
        };
        Err(Target::new(hash, key, seems_absent))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn target<'k, Q: Hash + ?Sized>(&self, key: &'k Q) -> Target<'k, Q> {
        Target::new(self.hash(key), key, false)
    }

    #[inline(never)]
    pub(crate) fn load_value_async<Q, E, F>(
        &self,
        target: Target<'_, Q>,
        load: impl FnOnce() -> F,
    ) -> NowOrLater<V, E, impl Future<Output = Result<V, LoadError<E>>>>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
        F: Future<Output = Result<V, E>>,
    {
        let call = Call::new(self.core(), Caller::Task, LoadOptions::new())
            .without_previous(AcceptedAbsence::None);
        call.get_or_load_async(target, |_| load(), |loaded| loaded.map(Item::new), |it| it.value)
    }

    #[inline(never)]
    pub(crate) fn load_item_async<Q, E, F>(
        &self,
        target: Target<'_, Q>,
        options: LoadOptions,
        load: impl FnOnce(Option<Previous<V>>) -> F,
    ) -> AnswerOrFuture<V, E, impl Future<Output = Answer<V, E>>>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
        F: Future<Output = Result<Item<V>, E>>,
    {
        Call::new(self.core(), Caller::Task, options).get_or_load_async(
            target,
            load,
            |loaded| loaded,
            |served| served,
        )
    }
}

/// A loader in a form that needs no type of its own, so that all call sites share the code of a miss.
#[cfg_attr(not(debug_assertions), inline(always))]
fn once<R>(load: impl FnOnce() -> R) -> impl FnMut() -> R {
    let mut load = Some(load);
    move || load.take().expect("a call runs its loader once")()
}
