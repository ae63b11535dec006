//! The calls that only read. None of them claims, waits or sees a stale value.

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};

use super::{Cache, Pinned};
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
    /// Keep `look` short: it runs as under a [pinned view](Self::pin).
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

    /// As [`get`](Self::get), but counts as no use: not for eviction, not for
    /// time-to-idle, and not in the statistics.
    pub fn peek<Q>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
        V: Clone,
    {
        self.engine().peek(&pin(), self.hash(key), key).cloned()
    }

    /// Whether the key has a fresh value. Like [`peek`](Self::peek), it counts as no use.
    pub fn contains_key<Q>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.engine().peek(&pin(), self.hash(key), key).is_some()
    }

    /// A view whose reads return references, and cost less for sharing one pin.
    #[inline]
    pub fn pin(&self) -> Pinned<'_, K, V, S> {
        Pinned::new(self)
    }

    /// Clones of the fresh entries, in no order. It counts as no use.
    ///
    /// A key that is present throughout comes exactly once, and one that is added
    /// or removed meanwhile at most once. It copies a shard at a time, holds
    /// nothing between items, and may wait for a shard that is growing.
    pub fn iter(&self) -> impl Iterator<Item = (K, V)>
    where
        K: Clone,
        V: Clone,
    {
        self.engine().shards().flat_map(|shard| {
            let pin = pin();
            let entries = self.engine().fresh_in(&pin, shard);
            entries.map(|(key, value)| (key.clone(), value.clone())).collect::<Vec<_>>()
        })
    }

    /// Up to `limit` keys, those with the most recent hits first, to
    /// [warm](crate::LoadingCache::warm_up) the next process with.
    ///
    /// The ranking is the eviction policy's, which counts to three hits and no
    /// further. It visits every entry, as [`iter`](Self::iter) does.
    pub fn hottest_keys(&self, limit: usize) -> Vec<K>
    where
        K: Clone,
    {
        self.engine().hottest(&pin(), limit).cloned().collect()
    }
}
