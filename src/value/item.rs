//! Values with what is known about them, on their way into and out of a cache.

use std::any::{Any, type_name};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use crate::runtime::time::{Nanos, nanos};
use crate::value::lifetime::Overrides;

/// A value with settings of its own, such as a TTL, stale windows or tags. These override the
/// cache's settings.
///
/// Loaders return one, and [`Cache::insert_item`](crate::Cache::insert_item) takes one. A plain
/// value converts to it with `.into()`.
///
/// ```
/// # use std::time::Duration;
/// # use herdless::{Cache, Item};
/// let cache = Cache::new(100);
/// cache.insert_item("ann", Item::new(31).ttl(Duration::from_secs(5)).tag("team:7"));
/// cache.invalidate_tag("team:7");
/// assert_eq!(cache.get("ann"), None);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Item<V> {
    /// `None` says that the key has no value.
    pub(crate) value: Option<V>,
    pub(crate) overrides: Overrides,
    pub(crate) mode: StoreMode,
    pub(crate) failure: Option<Failure>,
}

/// The error of a [failed](Item::failed) item, with the name of its type.
#[derive(Clone, Debug)]
pub(crate) struct Failure(Arc<(AssertUnwindSafe<Arc<dyn Any + Send + Sync>>, &'static str)>);

impl Failure {
    pub fn error(&self) -> Arc<dyn Any + Send + Sync> {
        self.0.0.clone()
    }

    /// # Panics
    /// If it is no `E`.
    #[cold]
    pub fn downcast<E: Send + Sync + 'static>(self) -> Arc<E> {
        let (given, expected) = (self.0.1, type_name::<E>());
        self.error().downcast().unwrap_or_else(|_| {
            panic!("Item::failed was given a {given}, but the loader's error type is {expected}")
        })
    }
}

impl PartialEq for Failure {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Failure {}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum StoreMode {
    Store,
    /// Store, and do not tell the listener that the old value left.
    Unchanged,
    Transient,
    Private,
}

impl<V> Item<V> {
    /// A value that uses the cache's settings.
    #[inline]
    pub fn new(value: V) -> Self {
        Self { value: Some(value), ..Self::absent() }
    }

    /// A loader's answer that the key has no value, such as for a row that does not exist.
    ///
    /// Nothing is stored, and any old value is removed. It is not a failure, so by default the next call
    /// loads again at once. The call gets [`LoadError::NotFound`](crate::LoadError::NotFound), or `None`
    /// if it returns an `Option`.
    ///
    /// Callers that waited for this load get the same answer. The exceptions are `get_or_load`,
    /// `get_or_insert_with` and their async forms, whose loaders always bring a value: one of those
    /// callers then runs its own loader.
    ///
    /// With a [`ttl`](Self::ttl) the cache remembers the absence for that long, and gives that
    /// answer without a load. A write, `mark_stale` or an invalidation of the key or of one of the
    /// item's [tags](Self::tag) ends that. Inserting an absent item has the same effects.
    ///
    /// ```
    /// use herdless::{Cache, Item, LoadError, Loader};
    ///
    /// let find = |id: &u32| (*id == 1).then_some("Ann");
    /// let users = Cache::builder(100).build_loading(Loader::blocking(move |id, _previous| {
    ///     Ok::<_, String>(find(id).map_or_else(Item::absent, Item::new))
    /// }))?;
    /// assert_eq!((users.get(&1), users.get(&2)), (Ok("Ann"), Err(LoadError::NotFound)));
    /// # Ok::<(), herdless::BuildError>(())
    /// ```
    #[inline]
    pub fn absent() -> Self {
        Self { value: None, overrides: Overrides::default(), mode: StoreMode::Store, failure: None }
    }

    /// A loader's answer that this key has failed, as if it had returned `Err(error)` for this key
    /// alone. With it, a loader of many keys can fail one and give the others.
    ///
    /// `error` must be of the loader's error type. If it is not, the load ends as if the loader had
    /// panicked, with a message that names both types. Inserting a failed item removes the key.
    ///
    /// ```
    /// use herdless::{Cache, Item, LoadOptions};
    ///
    /// let numbers = Cache::<String, u32>::new(10);
    /// let results = numbers.get_or_load_many_with(["7", "seven"], LoadOptions::new(), |texts| {
    ///     let item = |text: &str| text.parse().map_or_else(Item::failed, Item::new);
    ///     Ok::<_, std::num::ParseIntError>(texts.into_iter().map(move |text| {
    ///         let item = item(&text);
    ///         (text, item)
    ///     }))
    /// });
    /// assert!(results[0] == Ok(Some(7)) && results[1].is_err());
    /// ```
    pub fn failed<E: Send + Sync + 'static>(error: E) -> Self {
        let error: Arc<dyn Any + Send + Sync> = Arc::new(error);
        let failure = Failure(Arc::new((AssertUnwindSafe(error), type_name::<E>())));
        Self { failure: Some(failure), ..Self::absent() }
    }

    /// How long the value is fresh. [Jitter](crate::Builder::jitter) may shorten this, but never
    /// lengthens it.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.overrides.ttl = Some(nanos(ttl));
        (self.overrides.has_own_ttl, self.overrides.is_jittered) = (true, false);
        self
    }

    /// For how long after its TTL this value is still served while it is being reloaded. See
    /// [`Builder::stale_while_revalidate`](crate::Builder::stale_while_revalidate).
    pub fn stale_while_revalidate(mut self, window: Duration) -> Self {
        self.overrides.revalidate = Some(nanos(window));
        self
    }

    /// For how long after its TTL this value is still served if it cannot be reloaded. See
    /// [`Builder::stale_if_error`](crate::Builder::stale_if_error).
    pub fn stale_if_error(mut self, window: Duration) -> Self {
        self.overrides.if_error = Some(nanos(window));
        self
    }

    /// For how long this value stays once it can no longer be served, only to be shown to its next
    /// loader. See [`Builder::keep_as_previous`](crate::Builder::keep_as_previous).
    pub fn keep_as_previous(mut self, span: Duration) -> Self {
        self.overrides.kept = Some(nanos(span));
        self
    }

    /// Adds a tag, by which [`Cache::invalidate_tag`](crate::Cache::invalidate_tag) finds the
    /// value. An item may have several.
    pub fn tag(mut self, tag: impl Into<String>) -> Self {
        Arc::make_mut(self.overrides.tags.get_or_insert_default()).push(tag.into().into());
        self
    }

    /// Exempts the value from eviction. It still expires, and can be invalidated or replaced.
    ///
    /// Pinned values count towards the capacity, and unpinned ones share what is left. If nothing
    /// is left, an unpinned value is evicted as soon as it is stored, while a pinned one is kept
    /// and takes the cache over its capacity. A value that alone outweighs the capacity is never
    /// stored, pinned or not.
    ///
    /// ```
    /// # use herdless::{Cache, Item};
    /// let cache = Cache::new(10);
    /// cache.insert_item(0, Item::new("settings").pinned());
    /// (1..1_000).for_each(|key| cache.insert(key, "page"));
    /// assert_eq!(cache.get(&0), Some("settings"));
    /// ```
    pub fn pinned(mut self) -> Self {
        self.overrides.is_pinned = true;
        self
    }

    /// Says what a miss of this key costs, for [`EvictionPolicy::LoadTime`](crate::EvictionPolicy).
    /// Other policies ignore it.
    ///
    /// Without it, a loaded value costs the time that its load took, and an inserted one counts as
    /// typical. Only ratios matter, so express a price that is not time as the time that you would
    /// trade for it. Costs from a microsecond to half an hour are told apart. A key keeps the cost
    /// of the value with which it entered the cache.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use herdless::{Cache, EvictionPolicy, Item};
    /// let cache = Cache::builder(1_000).eviction_policy(EvictionPolicy::LoadTime).build()?;
    /// cache.insert_item("report", Item::new(42).cost(Duration::from_secs(3)));
    /// # Ok::<(), herdless::BuildError>(())
    /// ```
    pub fn cost(mut self, cost: Duration) -> Self {
        self.overrides.cost = Some(nanos(cost));
        self
    }

    /// The value, if there is nothing else to the item.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn into_bare_value(mut self) -> Result<V, Self> {
        let is_bare =
            self.mode == StoreMode::Store && self.failure.is_none() && self.overrides.is_empty();
        let Some(value) = self.value.take_if(|_| is_bare) else { return Err(self) };
        // The rest owns nothing, and its drop would keep the whole item in memory.
        std::mem::forget(self);
        Ok(value)
    }

    /// Has a loader's value returned but not stored. The callers that wait for this load get it
    /// too, and the key's old value is removed.
    pub fn transient(mut self) -> Self {
        self.mode = self.mode.max(StoreMode::Transient);
        self
    }

    /// Has a loader's answer go only to the call that started the load, as a response for one user
    /// must. It is not stored, and the key's old value is removed. An
    /// [absent](Self::absent) or [failed](Self::failed) item can be private too.
    ///
    /// The callers that waited for this load then run their own loaders, all at once. So do the
    /// callers of the next two minutes, or of the item's [`ttl`](Self::ttl), unless a result that
    /// can be stored comes first. Varnish calls this *hit-for-miss*.
    ///
    /// ```
    /// # use herdless::{Cache, Item, LoadOptions};
    /// let pages = Cache::new(10);
    /// let load = |_previous| Ok::<_, String>(Item::new("Hello, Ann").private());
    /// assert_eq!(pages.get_or_load_with(&"/account", LoadOptions::new(), load)?.value, "Hello, Ann");
    /// assert_eq!(pages.get(&"/account"), None);
    /// # Ok::<(), herdless::LoadError<String>>(())
    /// ```
    pub fn private(mut self) -> Self {
        self.mode = StoreMode::Private;
        self
    }

    /// Its settings, if it says that the key has no value and that is to be remembered.
    pub(crate) fn absence(&self) -> Option<Overrides> {
        let is_shared = self.failure.is_none() && self.mode < StoreMode::Transient;
        (self.value.is_none() && is_shared && self.overrides.ttl.is_some())
            .then(|| self.overrides.clone())
    }

    /// A private value that is written, and not loaded, is as good as a transient one.
    #[inline]
    pub(crate) fn into_parts(self) -> (Option<V>, Overrides, StoreMode) {
        let mode = if self.mode == StoreMode::Private { StoreMode::Transient } else { self.mode };
        (self.value, self.overrides, mode)
    }
}

impl<V> From<V> for Item<V> {
    fn from(value: V) -> Self {
        Self::new(value)
    }
}

/// The key's old value, as a loader gets it. It may be too old to serve, even as a stale value.
#[derive(Clone, Debug)]
pub struct Previous<V> {
    pub(crate) value: V,
    pub(crate) age: Duration,
    pub(crate) overrides: Overrides,
}

impl<V> Previous<V> {
    /// The old value.
    pub fn value(&self) -> &V {
        &self.value
    }

    /// The old value, owned.
    pub fn into_value(self) -> V {
        self.value
    }

    /// How old the value was when this load won the right to run. Any wait for the [load
    /// cap](crate::Builder::max_concurrent_loads) after that is not included.
    pub fn age(&self) -> Duration {
        self.age
    }

    /// A loader's answer that the old value is still right, like HTTP's "304 Not Modified".
    ///
    /// The value becomes fresh again. It keeps all that it was given as an [`Item`]: its tags, its
    /// own TTL and stale windows, which start again, and its [pin](Item::pinned). You can change
    /// those on the returned item. The removal listener is not called.
    pub fn unchanged(self) -> Item<V> {
        Item { overrides: self.overrides, mode: StoreMode::Unchanged, ..Item::new(self.value) }
    }
}

/// A loading call's value, and where it came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Served<V> {
    /// The value.
    pub value: V,
    /// Whether it was fresh, stale or loaded.
    pub source: Source,
    /// The time since it was loaded or stored, in any process of a fleet. Zero if it was just loaded.
    pub age: Duration,
    /// How much longer it stays fresh, as for an HTTP `max-age`. Zero if it is stale or was not
    /// stored, and many years if it has no TTL.
    pub fresh_for: Duration,
    /// Whether it came from a load that another caller started, and that this call waited for.
    pub coalesced: bool,
    /// Whether it is a stale value that stands in for an error: its load failed or was late, or the
    /// backend is [down](crate::BackendState::Down) or overloaded. False for one that is served
    /// within [`stale_while_revalidate`](crate::Builder::stale_while_revalidate) during a refresh.
    pub is_fallback: bool,
}

impl<V> Served<V> {
    pub(crate) fn loaded(value: V, fresh_for: Nanos) -> Self {
        Self {
            value,
            source: Source::Loaded,
            age: Duration::ZERO,
            fresh_for: Duration::from_nanos(fresh_for),
            coalesced: false,
            is_fallback: false,
        }
    }
}

/// Where a [`Served`] value came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Source {
    /// It was in the cache, and within its TTL.
    Fresh,
    /// It was in the cache, but past its TTL or [marked stale](crate::Cache::mark_stale).
    Stale,
    /// It came from a load that this call ran or waited for.
    Loaded,
}
