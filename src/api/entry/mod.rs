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
use crate::engine::Mark;
use crate::load::LoadOptions;
use crate::raw::reclaim::pin;

/// One key of a [`Cache`], given in any [form](AsKey). From [`Cache::entry`].
///
/// Unlike a `HashMap`'s entry, it holds no lock and no value, and making one costs nothing. Each
/// call looks the key up anew.
#[must_use = "an entry does nothing until one of its methods is called"]
pub struct CacheEntry<'c, Q, K, V, S = RandomState> {
    cache: &'c Cache<K, V, S>,
    key: GivenKey<Q>,
    options: LoadOptions,
}

impl<K, V, S> Cache<K, V, S> {
    /// The calls for one key, which may be a tuple of borrowed parts, an [`Equivalent`], or any
    /// other [`AsKey`]. A hit makes no owned key.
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
    /// Sets the options of this entry's loading calls.
    #[inline]
    pub fn options(self, options: LoadOptions) -> Self {
        Self { options, ..self }
    }

    /// As [`Cache::get`].
    #[inline]
    pub fn get(&self) -> Option<V>
    where
        V: Clone,
    {
        self.read(V::clone)
    }

    /// As [`Cache::read`].
    #[inline]
    pub fn read<R>(&self, look: impl FnOnce(&V) -> R) -> Option<R> {
        let hash = self.cache.hash(&self.key);
        self.cache.engine().get(&pin(), hash, &self.key).map(look)
    }

    /// As [`Cache::peek`].
    pub fn peek(&self) -> Option<V>
    where
        V: Clone,
    {
        self.cache.engine().peek(&pin(), self.cache.hash(&self.key), &self.key).cloned()
    }

    /// As [`Cache::contains_key`].
    pub fn exists(&self) -> bool {
        self.cache.engine().peek(&pin(), self.cache.hash(&self.key), &self.key).is_some()
    }

    /// As [`Cache::invalidate`].
    pub fn invalidate(&self) -> bool {
        self.cache.engine().invalidate(self.cache.hash_to_write(&self.key), &self.key)
    }

    /// As [`Cache::remove`].
    pub fn remove(&self) -> Option<V>
    where
        V: Clone,
    {
        self.cache.engine().remove(self.cache.hash_to_write(&self.key), &self.key)
    }

    /// As [`Cache::invalidate_if`].
    pub fn invalidate_if(&self, mut matches: impl FnMut(&V) -> bool) -> bool {
        let hash = self.cache.hash(&self.key);
        self.cache.engine().invalidate_if(hash, &self.key, |value| {
            matches(value).then(|| self.cache.core().before_key_change(hash)).is_some()
        })
    }

    /// As [`Cache::mark_stale`].
    pub fn mark_stale(&self) -> bool {
        self.cache.engine().mark(self.cache.hash_to_write(&self.key), &self.key, Mark::Stale)
    }
}

/// Shows no key, which may be secret.
impl<Q, K, V, S> fmt::Debug for CacheEntry<'_, Q, K, V, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CacheEntry").field("options", &self.options).finish_non_exhaustive()
    }
}
