//! The calls on one key, for a key in any form.

mod key;
mod load;
mod loading;
mod update;

use std::fmt;
use std::hash::BuildHasher;

pub use equivalent::Equivalent;
use key::GivenKey;
pub use key::{AsKey, ToKey};
pub use loading::LoadingEntry;
pub use update::UpdateError;

use crate::api::cache::Cache;
use crate::api::hash::RandomState;
use crate::load::LoadOptions;

/// A handle for the calls on one key of a [`Cache`]. From [`Cache::entry`].
///
/// It accepts the key in [more forms](AsKey) than the cache's own calls do. It also has calls that
/// the cache lacks: for a loader that [may find nothing](Self::get_or_load_optional) or [cannot
/// fail](Self::get_or_insert_with), and for an [async update](Self::update_async).
///
/// Unlike a `HashMap`'s entry, it holds no lock and no value, and making one costs nothing. Each
/// call looks the key up anew. The async calls consume the entry, so that their futures can own it.
#[must_use = "an entry does nothing until one of its methods is called"]
pub struct CacheEntry<'c, Q, K, V, S = RandomState> {
    cache: &'c Cache<K, V, S>,
    key: GivenKey<Q>,
    options: LoadOptions,
}

impl<K, V, S> Cache<K, V, S> {
    /// A handle for the calls on one key. The key may be a tuple of borrowed parts, a reference to
    /// an [`Equivalent`], or any other [`AsKey`]. A hit makes no owned key.
    ///
    /// ```
    /// # use std::sync::Arc;
    /// # use herdless::Cache;
    /// let prices = Cache::<(String, u32), u64>::new(100);
    /// prices.insert(("kettle".into(), 7), 25);
    /// assert_eq!(prices.entry(("kettle", 7)).get(), Some(25));
    ///
    /// let lengths = Cache::<Arc<str>, usize>::new(100);
    /// assert_eq!(lengths.entry("herd").get_or_insert_with(|| 4), 4);
    /// ```
    #[inline]
    pub fn entry<Q: AsKey<K>>(&self, key: Q) -> CacheEntry<'_, Q, K, V, S> {
        CacheEntry { cache: self, key: GivenKey(key), options: LoadOptions::new() }
    }
}

impl<Q: AsKey<K>, K, V, S: BuildHasher> CacheEntry<'_, Q, K, V, S> {
    /// Sets the options of this entry's loading calls. Their timeout also applies to
    /// [`update_async`](Self::update_async). The other calls ignore them, and so does
    /// [`claim`](Self::claim).
    ///
    /// ```
    /// # use herdless::{Cache, LoadOptions};
    /// let cache = Cache::<u32, &str>::new(10);
    /// cache.insert(7, "old");
    /// let entry = cache.entry(7).options(LoadOptions::new().reload());
    /// assert_eq!(entry.get_or_insert_with(|| "new"), "new");
    /// ```
    #[inline]
    pub fn options(self, options: LoadOptions) -> Self {
        Self { options, ..self }
    }

    /// A clone of the key's value, if it is fresh. See [`Cache::get`].
    #[inline]
    pub fn get(&self) -> Option<V>
    where
        V: Clone,
    {
        self.read(V::clone)
    }

    /// Calls `look` with the key's value, if it is fresh. See [`Cache::read`].
    #[inline]
    pub fn read<R>(&self, look: impl FnOnce(&V) -> R) -> Option<R> {
        let hash = self.cache.hash(&self.key);
        let engine = self.cache.engine();
        engine.get(&engine.pin(), hash, &self.key).map(look)
    }

    /// As [`get`](Self::get), but it does not count as a use of the key. See [`Cache::peek`].
    pub fn peek(&self) -> Option<V>
    where
        V: Clone,
    {
        let (engine, hash) = (self.cache.engine(), self.cache.hash(&self.key));
        engine.peek(&engine.pin(), hash, &self.key).cloned()
    }

    /// Whether the key has a fresh value. See [`Cache::contains_key`].
    #[doc(alias = "contains_key")]
    pub fn exists(&self) -> bool {
        let (engine, hash) = (self.cache.engine(), self.cache.hash(&self.key));
        engine.peek(&engine.pin(), hash, &self.key).is_some()
    }

    /// Removes the key's value, and returns whether it had one. See [`Cache::invalidate`].
    pub fn invalidate(&self) -> bool {
        self.cache.engine().invalidate(self.cache.hash_to_remove(&self.key), &self.key)
    }

    /// Removes the key's value, and returns it if it was fresh. See [`Cache::remove`].
    pub fn remove(&self) -> Option<V>
    where
        V: Clone,
    {
        self.cache.engine().remove(self.cache.hash_to_remove(&self.key), &self.key)
    }

    /// Removes the key's value if `matches` returns true for it. See [`Cache::invalidate_if`].
    pub fn invalidate_if(&self, mut matches: impl FnMut(&V) -> bool) -> bool {
        let hash = self.cache.hash(&self.key);
        self.cache.engine().invalidate_if(hash, &self.key, |value| {
            matches(value).then(|| self.cache.core().before_removal(hash, &self.key)).is_some()
        })
    }

    /// Makes the key's value stale, so that the next loading call reloads it. See
    /// [`Cache::mark_stale`].
    pub fn mark_stale(&self) -> bool {
        self.cache.engine().mark_stale(self.cache.hash_to_write(&self.key), &self.key)
    }
}

/// Shows no key, which may be secret.
impl<Q, K, V, S> fmt::Debug for CacheEntry<'_, Q, K, V, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CacheEntry").field("options", &self.options).finish_non_exhaustive()
    }
}
