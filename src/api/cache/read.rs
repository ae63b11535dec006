//! The calls that only read. None of them claims, waits or sees a stale value.

use std::borrow::Borrow;
use std::collections::VecDeque;
use std::fmt;
use std::hash::{BuildHasher, Hash};

use super::{Cache, Pinned};
use crate::api::hash::RandomState;
use crate::engine::scan::Cursor;
use crate::raw::reclaim::pin;

impl<K: Hash + Eq, V, S: BuildHasher> Cache<K, V, S> {
    /// A clone of the key's value, if it is fresh.
    #[inline]
    pub fn get<Q>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
        V: Clone,
    {
        self.read(key, V::clone)
    }

    /// As [`get`](Self::get), but shows the value to `look` instead of cloning it.
    ///
    /// Keep `look` short: while it runs, no cache in the process can free a removed value.
    ///
    /// ```
    /// let cache = herdless::Cache::new(10);
    /// cache.insert(1, vec![0u8; 4096]);
    /// assert_eq!(cache.read(&1, Vec::len), Some(4096));
    /// ```
    #[inline(always)]
    pub fn read<Q, R>(&self, key: &Q, look: impl FnOnce(&V) -> R) -> Option<R>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let hash = self.hash(key);
        self.engine().get(&pin(), hash, key).map(look)
    }

    /// As [`get`](Self::get) for each key, in order. Faster than a loop on a
    /// large cache, because the keys' memory is fetched together.
    pub fn get_many<'k, Q>(&self, keys: impl IntoIterator<Item = &'k Q>) -> Vec<Option<V>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized + 'k,
        V: Clone,
    {
        self.pin().get_many(keys).map(Option::<&V>::cloned).collect()
    }

    /// As [`get`](Self::get), but does not count as a use of the key: not for eviction, not for
    /// time-to-idle, and not in the statistics.
    pub fn peek<Q>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
        V: Clone,
    {
        self.engine().peek(&pin(), self.hash(key), key).cloned()
    }

    /// Whether the key has a fresh value. Like [`peek`](Self::peek), it is not a use of the key.
    pub fn contains_key<Q>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.engine().peek(&pin(), self.hash(key), key).is_some()
    }

    /// A short-lived view whose reads return references, and are cheaper than separate `get`s.
    ///
    /// It is unrelated to [`Item::pinned`](crate::Item::pinned), which prevents eviction.
    #[inline]
    pub fn pin(&self) -> Pinned<'_, K, V, S> {
        Pinned::new(self)
    }

    /// Clones of the fresh entries, in no order. It does not count as a use of them.
    ///
    /// A key that is present throughout comes exactly once, and one that is added
    /// or removed meanwhile at most once. It copies a few entries at a time, holds
    /// nothing between items, and may wait for a shard that is growing.
    ///
    /// ```
    /// let cache = herdless::Cache::new(10);
    /// cache.insert("one", 1);
    /// for (key, value) in &cache {
    ///     assert_eq!((key, value), ("one", 1));
    /// }
    /// ```
    pub fn iter(&self) -> impl Iterator<Item = (K, V)>
    where
        K: Clone,
        V: Clone,
    {
        self.into_iter()
    }

    /// Up to `limit` keys, those with the most recent hits first, to
    /// [warm](crate::LoadingCache::warm_up) the next process with.
    ///
    /// Keys are ranked by their recent hits, counted up to three, and then by their last use.
    /// It visits every entry, as [`iter`](Self::iter) does.
    pub fn hottest_keys(&self, limit: usize) -> Vec<K>
    where
        K: Clone,
    {
        self.engine().hottest(limit)
    }
}

/// Clones of a cache's fresh entries, as [`Cache::iter`] describes. From `&cache` in a `for` loop.
#[must_use = "an iterator does nothing until it is consumed"]
pub struct Iter<'c, K, V, S = RandomState> {
    cache: &'c Cache<K, V, S>,
    cursor: Cursor,
    copied: VecDeque<(K, V)>,
}

impl<'c, K: Clone, V: Clone, S> IntoIterator for &'c Cache<K, V, S> {
    type Item = (K, V);
    type IntoIter = Iter<'c, K, V, S>;

    fn into_iter(self) -> Self::IntoIter {
        Iter { cache: self, cursor: Cursor::default(), copied: VecDeque::new() }
    }
}

impl<K: Clone, V: Clone, S> Iterator for Iter<'_, K, V, S> {
    type Item = (K, V);

    fn next(&mut self) -> Option<(K, V)> {
        let Self { cache, cursor, copied } = self;
        while copied.is_empty()
            && cache.engine().scan_fresh(cursor, |key, value| {
                copied.push_back((key.clone(), value.clone()));
            })
        {}
        copied.pop_front()
    }
}

impl<K, V, S> fmt::Debug for Iter<'_, K, V, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Iter").field(self.cache).finish()
    }
}
