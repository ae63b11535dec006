//! The public face: [`Cache`], whose calls hash a key and hand it on.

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

use crate::api::builder::Builder;
use crate::api::hash::{RandomState, short_hash};
use crate::engine::Engine;
use crate::load::Core;
use crate::runtime::housekeeper::Registration;
use crate::value::stats::Stats;

/// A bounded concurrent cache that loads each key once, however many callers ask.
///
/// Clones are cheap and share one cache. Dropping the last drops every key and
/// value before it returns, without calling the removal listener. It waits for a
/// listener, weigher or destructor that another thread is running for this cache,
/// so do not drop it under a lock that one of those takes.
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
/// - Reads take no lock, never wait, and run no destructor or listener.
/// - Overwriting, invalidating, claiming or refreshing a present key is lock-free. A writer sleeps
///   briefly only if too many removed values are waiting for a stalled reader.
/// - Adding a key and evicting take a short lock on one shard. No user code runs under it.
/// - A write or an invalidation *supersedes* the key's running load: that load's
///   result is not stored, and no call that starts afterwards sees it.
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
    /// A cache of up to `capacity` entries that never expire.
    pub fn new(capacity: u64) -> Self {
        Self::builder(capacity).build().expect("the default settings are valid")
    }

    /// A cache of up to `capacity` total weight, whose entries never expire.
    ///
    /// `weigh` needs no type annotations if the cache's type is known, as below. It cannot capture
    /// anything: use [`Builder::weigher`] for that.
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

    #[inline(always)]
    pub(crate) fn core(&self) -> &Core<K, V> {
        &self.shared.core
    }

    #[inline(always)]
    pub(crate) fn engine(&self) -> &Engine<K, V> {
        &self.shared.core.engine
    }

    #[inline(always)]
    pub(crate) fn hash<Q: Hash + ?Sized>(&self, key: &Q) -> u32
    where
        S: BuildHasher,
    {
        short_hash(&self.shared.hasher, key)
    }

    /// Also keeps a fleet's store from undoing the write that follows.
    #[inline(always)]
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

    /// The number of values held, counting stale ones and expired ones that the
    /// upkeep has yet to remove. It may be off by one for each write in progress.
    pub fn len(&self) -> usize {
        self.engine().len()
    }

    /// Whether [`len`](Self::len) is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The total weight of the values that [`len`](Self::len) counts.
    pub fn weight(&self) -> u64 {
        self.engine().weight()
    }

    /// The most entries, or with a weigher the most weight, that the cache keeps.
    pub fn capacity(&self) -> u64 {
        self.engine().capacity()
    }

    /// Changes the capacity, and evicts down to it before returning.
    ///
    /// The number of shards is fixed when the cache is built, from the capacity that it has then.
    /// So a cache that was built tiny adds all new keys under one lock, however large it grows.
    pub fn set_capacity(&self, capacity: u64) {
        self.engine().set_capacity(capacity);
    }

    /// Removes expired entries, drops removed ones that no reader can still see,
    /// returns spare memory, and with the `metrics` feature updates the metrics.
    ///
    /// A background thread does this every second. Call it in a test after
    /// moving a [`MockClock`](crate::MockClock), and in a child process after `fork`.
    pub fn maintain(&self) {
        self.engine().maintain();
        self.core().export(self.engine());
    }

    /// The counts so far.
    pub fn stats(&self) -> Stats {
        self.core().stats(self.engine())
    }

    /// The mean number of buckets that a hit visits, and that a miss does.
    #[cfg(feature = "internals")]
    #[doc(hidden)]
    pub fn probe_lengths(&self) -> (f64, f64) {
        self.engine().probe_lengths(&crate::raw::reclaim::pin())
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
