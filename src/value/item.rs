//! Values with what is known about them, on their way into and out of a cache.

use std::sync::Arc;
use std::time::Duration;

use crate::runtime::time::nanos;
use crate::value::lifetime::{Overrides, Tags};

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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StoreMode {
    Store,
    /// Store, and do not tell the listener that the old value left.
    Unchanged,
    Transient,
}

impl<V> Item<V> {
    /// A value that uses the cache's settings.
    #[inline]
    pub fn new(value: V) -> Self {
        Self { value: Some(value), overrides: Overrides::default(), mode: StoreMode::Store }
    }

    /// A loader's answer that the key has no value, such as for a row that does not exist.
    ///
    /// Nothing is stored, and any old value is removed. It is not a failure, so the next call loads
    /// again at once. The call gets [`LoadError::NotFound`](crate::LoadError::NotFound), or `None`
    /// if it returns an `Option`.
    ///
    /// Callers that waited for this load get the same answer. The exceptions are `get_or_load`,
    /// `get_or_insert_with` and their async forms, whose loaders always bring a value: one of those
    /// callers then runs its own loader.
    ///
    /// A TTL, a tag or [`pinned`](Self::pinned) has no effect on an absent item. Inserting one
    /// removes the key.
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
    pub fn absent() -> Self {
        Self { value: None, overrides: Overrides::default(), mode: StoreMode::Store }
    }

    /// How long the value is fresh. [Jitter](crate::Builder::jitter) may shorten this, but never
    /// lengthens it.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.overrides.ttl = Some(nanos(ttl));
        self.overrides.has_own_ttl = true;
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

    /// Has a loader's value returned but not stored. The callers that wait for this load get it
    /// too, and the key's old value is removed.
    pub fn transient(mut self) -> Self {
        self.mode = StoreMode::Transient;
        self
    }

    #[inline]
    pub(crate) fn into_parts(self) -> (Option<V>, Overrides, StoreMode) {
        (self.value, self.overrides, self.mode)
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
    pub(crate) tags: Option<Arc<Tags>>,
    pub(crate) is_pinned: bool,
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
    /// The value becomes fresh again. It keeps its tags, and stays [pinned](Item::pinned) if it
    /// was. Its TTL and stale windows are the cache's, unless you set them on the returned item.
    /// The removal listener is not called.
    pub fn unchanged(self) -> Item<V> {
        let overrides =
            Overrides { tags: self.tags, is_pinned: self.is_pinned, ..Overrides::default() };
        Item { value: Some(self.value), overrides, mode: StoreMode::Unchanged }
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
    /// The time since it was stored. Zero if it was just loaded.
    pub age: Duration,
    /// Whether it came from a load that another caller started, and that this call waited for.
    pub coalesced: bool,
}

impl<V> Served<V> {
    pub(crate) fn loaded(value: V) -> Self {
        Self { value, source: Source::Loaded, age: Duration::ZERO, coalesced: false }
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
