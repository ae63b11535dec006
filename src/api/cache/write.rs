//! The calls that store. Each supersedes the key's load in flight.

use std::hash::{BuildHasher, Hash};
use std::time::Duration;

use super::Cache;
use crate::engine::Update;
use crate::value::item::Item;

impl<K: Hash + Eq, V, S: BuildHasher> Cache<K, V, S> {
    /// Stores a value. Callers that wait for a load of this key get it instead.
    ///
    /// A value heavier than the whole capacity is not kept, but still removes the old one.
    #[inline]
    pub fn insert(&self, key: K, value: V) {
        self.engine().insert(self.hash_to_write(&key), key, value);
    }

    /// As [`insert`](Self::insert), with a TTL that jitter may shorten but never lengthens.
    pub fn insert_with_ttl(&self, key: K, value: V, ttl: Duration) {
        self.insert_item(key, Item::new(value).ttl(ttl));
    }

    /// As [`insert`](Self::insert), with the item's own TTL, stale windows and tags.
    pub fn insert_item(&self, key: K, item: Item<V>) {
        self.engine().insert_item(self.hash_to_write(&key), key, item);
    }

    /// As [`insert`](Self::insert), but never waits for a shard's lock.
    ///
    /// # Errors
    /// Gives the key and value back if it would have had to wait.
    pub fn try_insert(&self, key: K, value: V) -> Result<(), (K, V)> {
        self.engine().try_insert(self.hash_to_write(&key), key, value)
    }

    /// Stores the value unless the key has a fresh one, which it then returns.
    /// Of many callers that race, exactly one stores. Either way it counts as a use of the key.
    pub fn insert_if_absent(&self, key: K, value: V) -> Option<V>
    where
        V: Clone,
    {
        self.engine().insert_if_absent(self.hash_to_write(&key), (key, value), V::clone)
    }

    /// Changes a key atomically, given its fresh value. Returns its value afterwards.
    ///
    /// No lock is held. If another write gets in first, `decide` is asked again,
    /// so it should be short and have no side effects. See [`Update`] for what it can answer.
    ///
    /// ```
    /// # use herdless::{Cache, Update};
    /// let visits = Cache::new(10);
    /// let visit = || visits.update("home", |count| Update::Set(count.unwrap_or(&0) + 1));
    /// assert_eq!((visit(), visit()), (Some(1), Some(2)));
    /// ```
    pub fn update(&self, key: K, decide: impl FnMut(Option<&V>) -> Update<V>) -> Option<V>
    where
        V: Clone,
    {
        self.engine().update(self.hash_to_write(&key), key, decide)
    }
}
