//! The calls that only read. None of them claims, waits or sees a stale value.

use std::borrow::Borrow;
use std::collections::VecDeque;
use std::fmt;
use std::hash::{BuildHasher, Hash};

use super::{Cache, Pinned};
use crate::api::hash::RandomState;
use crate::engine::scan::Cursor;

impl<K: Hash + Eq, V, S: BuildHasher> Cache<K, V, S> {
    /// A clone of the key's value, if it is fresh. It never returns a stale value, and neither
    /// starts a load nor waits for one.
    ///
    /// If values are costly to clone, store them in an `Arc`, or use [`read`](Self::read).
    #[inline]
    pub fn get<Q>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
        V: Clone,
    {
        self.read(key, V::clone)
    }

    /// As [`get`](Self::get), but calls `look` with a reference to the value instead of cloning it,
    /// and returns what `look` does.
    ///
    /// Keep `look` short: while it runs, this cache cannot free a removed value.
    ///
    /// ```
    /// let cache = herdless::Cache::new(10);
    /// cache.insert(1, vec![0u8; 4096]);
    /// assert_eq!(cache.read(&1, Vec::len), Some(4096));
    /// ```
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn read<Q, R>(&self, key: &Q, look: impl FnOnce(&V) -> R) -> Option<R>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let (engine, hash) = (self.engine(), self.hash(key));
        engine.get(&engine.pin(), hash, key).map(look)
    }

    /// As [`get`](Self::get) for each key, in order. On a large cache it is faster than a loop,
    /// because it fetches the memory of several keys at once.
    ///
    /// ```
    /// let cache = herdless::Cache::new(10);
    /// cache.insert(2, "two");
    /// assert_eq!(cache.get_many(&[1, 2]), [None, Some("two")]);
    /// ```
    pub fn get_many<'k, Q>(&self, keys: impl IntoIterator<Item = &'k Q>) -> Vec<Option<V>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized + 'k,
        V: Clone,
    {
        self.pin().get_many(keys).map(Option::<&V>::cloned).collect()
    }

    /// As [`get`](Self::get), but it does not count as a use of the key. It neither protects the
    /// entry from eviction, nor restarts its [time to idle](crate::Builder::time_to_idle), nor
    /// shows in the statistics.
    pub fn peek<Q>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
        V: Clone,
    {
        let (engine, hash) = (self.engine(), self.hash(key));
        engine.peek(&engine.pin(), hash, key).cloned()
    }

    /// Whether the key has a fresh value. Like [`peek`](Self::peek), it is not a use of the key.
    pub fn contains_key<Q>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let (engine, hash) = (self.engine(), self.hash(key));
        engine.peek(&engine.pin(), hash, key).is_some()
    }

    /// A short-lived view of the cache, whose reads return references and are cheaper than separate
    /// calls of [`get`](Self::get). See [`Pinned`] for an example.
    ///
    /// It is unrelated to [`Item::pinned`](crate::Item::pinned), which prevents eviction.
    #[inline]
    pub fn pin(&self) -> Pinned<'_, K, V, S> {
        Pinned::new(self)
    }

    /// Clones of the fresh entries, in no particular order. It does not count as a use of them.
    ///
    /// Other threads may write meanwhile. A key that is present throughout is returned exactly
    /// once, and one that is added or removed at most once. Entries are cloned a few at a time, so
    /// one may have changed by the time you get it.
    ///
    /// The iterator holds no lock, and may be kept for as long as you like. A call of `next` may
    /// wait briefly while the hash table grows.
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

    /// Up to `limit` keys that have a fresh or stale value, the most used first. Save them at
    /// shutdown to [warm up](crate::LoadingCache::warm_up) the next process.
    ///
    /// The order is an estimate. Keys are ranked by a sample of the last few hundred thousand hits,
    /// and those that it misses by how recently they were used. It visits every entry.
    pub fn hottest_keys(&self, limit: usize) -> Vec<K>
    where
        K: Clone,
    {
        self.engine().hottest(limit)
    }
}

/// An iterator over clones of a cache's fresh entries, which `for (key, value) in &cache` uses. It
/// behaves as [`Cache::iter`] describes.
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
