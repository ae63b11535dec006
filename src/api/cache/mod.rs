//! [`Cache`], whose calls hash a key and hand it on.

mod background;
mod bulk;
#[cfg(feature = "internals")]
mod check;
mod invalidate;
mod load;
mod read;
mod view;
mod write;

use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

pub use read::Iter;
pub use view::Pinned;

use crate::api::builder::{BuildError, Builder, check_load_cap};
use crate::api::hash::{RandomState, short_hash};
use crate::engine::Engine;
use crate::load::Core;
use crate::runtime::housekeeper::Registration;
use crate::value::stats::Stats;

/// A bounded concurrent cache that loads each key once, however many callers ask.
///
/// Clones are cheap, and share one cache. The [glossary](crate::manual::glossary) explains the
/// terms that are used here.
///
/// ```
/// use std::time::Duration;
///
/// let cache = herdless::Cache::<String, usize>::builder(10_000)
///     .ttl(Duration::from_secs(60))
///     .stale_while_revalidate(Duration::from_secs(10))
///     .build()?;
/// let length = cache.get_or_load("herd", || Ok::<_, std::io::Error>("herd".len()))?;
/// assert_eq!((length, cache.get("herd")), (4, Some(4)));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Guarantees
///
/// - Reads, such as [`get`](Self::get), take no lock, never wait, and run no destructor or removal
///   listener. The same holds for a loading call that finds a fresh value which is not due for a
///   refresh.
/// - A loading call that starts a refresh, or tries to, counts as a write even if it returns the
///   old value at once. Any write may drop keys and values that were removed earlier.
/// - Overwriting, invalidating or refreshing a key that has a value is lock-free, unless the new
///   value needs more room than the old one. But a write sleeps if too many removed values are
///   still waiting to be dropped, as the [memory guide](crate::manual::memory) explains.
/// - Adding a key and evicting one may wait briefly for another writer. None of your code runs
///   under a lock.
/// - If a key is written or invalidated while it is being loaded, the load's result is not stored,
///   and no call that starts afterwards gets it.
///
/// # Dropping
///
/// Dropping the last clone drops every key and value before it returns, without calling the removal
/// listener. If another thread is running this cache's listener, weigher or a value's destructor,
/// the drop waits for it. So do not drop the cache while you hold a lock that one of those takes.
pub struct Cache<K, V, S = RandomState> {
    shared: Arc<Shared<K, V, S>>,
}

struct Shared<K, V, S> {
    hasher: S,
    _upkeep: Registration,
    core: Core<K, V>,
}

impl<K, V> Cache<K, V>
where
    K: Hash + Eq + Send + Sync + 'static,
    V: Send + Sync + 'static,
{
    /// A cache of up to `capacity` entries that never expire. For other settings, use
    /// [`builder`](Self::builder).
    ///
    /// ```
    /// let cache = herdless::Cache::new(100);
    /// cache.insert("ann", 31);
    /// assert_eq!((cache.get("ann"), cache.get("bob")), (Some(31), None));
    /// ```
    pub fn new(capacity: u64) -> Self {
        Self::builder(capacity).build().expect("the default settings are valid")
    }

    /// A cache whose entries never expire, and together weigh at most `capacity`. `weigh` gives the
    /// weight of an entry, such as its size in bytes.
    ///
    /// A closure for `weigh` needs no type annotations if the cache's type is known, as below. It
    /// cannot capture any variable. [`Builder::weigher`] takes one that can.
    ///
    /// ```
    /// # use herdless::Cache;
    /// let pages: Cache<String, Vec<u8>> = Cache::with_weigher(1 << 20, |_, page| page.len() as u32);
    /// pages.insert("home".into(), vec![0; 100]);
    /// assert_eq!(pages.weight(), 100);
    /// ```
    pub fn with_weigher(capacity: u64, weigh: fn(&K, &V) -> u32) -> Self {
        Self::builder(capacity).weigher(weigh).build().expect("the default settings are valid")
    }

    /// A builder for a cache of up to `capacity` entries, or that much total weight
    /// with a [weigher](Builder::weigher). Memory is allocated as the cache fills.
    pub fn builder(capacity: u64) -> Builder<K, V> {
        Builder::new(capacity)
    }
}

impl<K, V, S> Cache<K, V, S> {
    pub(crate) fn from_parts(hasher: S, core: Core<K, V>, upkeep: Registration) -> Self {
        Self { shared: Arc::new(Shared { hasher, _upkeep: upkeep, core }) }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn core(&self) -> &Core<K, V> {
        &self.shared.core
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn engine(&self) -> &Engine<K, V> {
        &self.shared.core.engine
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn hash<Q: Hash + ?Sized>(&self, key: &Q) -> u32
    where
        S: BuildHasher,
    {
        short_hash(&self.shared.hasher, key)
    }

    /// Also removes the key's value from a fleet's store.
    #[inline]
    pub(crate) fn hash_to_remove<Q>(&self, key: &Q) -> u32
    where
        Q: Hash + equivalent::Equivalent<K> + ?Sized,
        S: BuildHasher,
    {
        let hash = self.hash(key);
        self.core().before_removal(hash, key);
        hash
    }

    /// Also keeps a fleet's store from undoing the write that follows.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn hash_to_write<Q: Hash + ?Sized>(&self, key: &Q) -> u32
    where
        S: BuildHasher,
    {
        let hash = self.hash(key);
        self.core().before_key_change(hash);
        hash
    }

    #[allow(dead_code)]
    pub(crate) fn hasher(&self) -> &S {
        &self.shared.hasher
    }

    /// The number of values in the cache. It includes stale values, and expired ones that have not
    /// been [removed](Self::maintain) yet. It may be off by one for each write in progress.
    pub fn len(&self) -> usize {
        self.engine().len()
    }

    /// Whether [`len`](Self::len) is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The total weight of the values that [`len`](Self::len) counts. Without a
    /// [weigher](Builder::weigher), each weighs 1.
    pub fn weight(&self) -> u64 {
        self.engine().weight()
    }

    /// The most entries that the cache keeps, or with a weigher their greatest total weight.
    /// [Pinned](crate::Item::pinned) values may exceed it.
    pub fn capacity(&self) -> u64 {
        self.engine().capacity()
    }

    /// Changes the capacity. If the contents no longer fit, it evicts until they do, or until only
    /// [pinned](crate::Item::pinned) values are left.
    pub fn set_capacity(&self, capacity: u64) {
        self.engine().set_capacity(capacity);
    }

    /// Changes the [load cap](Builder::max_concurrent_loads), or sets one. `usize::MAX` lifts it.
    ///
    /// Loaders that are running go on, and count towards the new cap, except that those which began
    /// while there was none may not. [`Stats::load_limit`] shows the limit that is in force.
    ///
    /// # Errors
    /// If `loads` is 0.
    pub fn set_max_concurrent_loads(&self, loads: usize) -> Result<(), BuildError> {
        check_load_cap(loads).map(|()| self.core().set_cap(loads))
    }

    /// Does the cache's *upkeep* now: removes expired entries, drops the removed values that no
    /// reader can still see, and frees spare memory. With the `metrics` feature it also updates the
    /// metrics.
    ///
    /// A background thread does this every second, so you seldom need to. Call it in a test after
    /// moving a [`MockClock`](crate::MockClock).
    pub fn maintain(&self) {
        self.engine().maintain();
        self.core().export(self.engine());
    }

    /// What the cache has done since it was built. Hits and misses are counted only with
    /// [`Builder::count_hits`].
    ///
    /// ```
    /// let cache = herdless::Cache::builder(10).count_hits(true).build()?;
    /// for _ in 0..3 {
    ///     cache.get_or_load(&1, || Ok::<_, String>("one"))?;
    /// }
    /// let stats = cache.stats();
    /// assert_eq!((stats.loads, stats.misses, stats.hits), (1, 1, 2));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn stats(&self) -> Stats {
        self.core().stats(self.engine())
    }

    /// The mean number of buckets that a hit visits, and that a miss does.
    #[cfg(feature = "internals")]
    #[doc(hidden)]
    pub fn probe_lengths(&self) -> (f64, f64) {
        self.engine().probe_lengths(&self.engine().pin())
    }
}

impl<K, V, S> Clone for Cache<K, V, S> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone() }
    }
}

/// Shows no keys or values, which may be many or secret.
impl<K, V, S> fmt::Debug for Cache<K, V, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache")
            .field("len", &self.len())
            .field("weight", &self.weight())
            .field("capacity", &self.capacity())
            .finish_non_exhaustive()
    }
}

// A panic in user code leaves the cache whole.
impl<K, V, S> UnwindSafe for Cache<K, V, S> {}
impl<K, V, S> RefUnwindSafe for Cache<K, V, S> {}
