//! The calls that store. Each supersedes the key's running load.

use std::hash::{BuildHasher, Hash};
use std::time::Duration;

use super::Cache;
use crate::engine::Update;
use crate::load::new_id;
use crate::value::item::Item;

impl<K: Hash + Eq, V, S: BuildHasher> Cache<K, V, S> {
    /// Stores a value in place of any that the key has, and evicts other entries if it needs room.
    ///
    /// If the key is being loaded, that load's result is not stored, and the callers that wait for
    /// it get this value instead. A value that is heavier than the whole capacity is not stored,
    /// but the key's old value is still removed.
    #[inline]
    pub fn insert(&self, key: K, value: V) {
        self.engine().insert(self.hash_to_write(&key), key, value);
        self.engine().wait_for_memory();
    }

    /// As [`insert`](Self::insert), but the value is fresh for `ttl`, whatever the cache's TTL is.
    /// [Jitter](crate::Builder::jitter) may shorten that time, but never lengthens it.
    pub fn insert_with_ttl(&self, key: K, value: V, ttl: Duration) {
        self.insert_item(key, Item::new(value).ttl(ttl));
    }

    /// As [`insert`](Self::insert), for a value with settings of its own, such as a TTL or tags.
    /// See [`Item`] for an example.
    pub fn insert_item(&self, key: K, item: Item<V>) {
        self.put_item(key, item);
        self.engine().wait_for_memory();
    }

    /// As `insert_item`, for a caller that must not sleep.
    pub(crate) fn put_item(&self, key: K, item: Item<V>) {
        let hash = self.hash_to_write(&key);
        match item.absence() {
            Some(overrides) => self.engine().insert_absence(hash, key, overrides, new_id()),
            None => self.engine().insert_item(hash, key, item),
        }
    }

    /// As [`insert`](Self::insert), but it never waits. It gives up if another thread holds
    /// something that it needs to add a key or to evict one.
    ///
    /// # Errors
    /// If it gave up. Nothing was stored or evicted, and the error holds the key and the value.
    pub fn try_insert(&self, key: K, value: V) -> Result<(), (K, V)> {
        self.engine().try_insert(self.hash_to_write(&key), key, value)
    }

    /// Stores the value and returns `None`, unless the key has a fresh value. Then it stores
    /// nothing, and returns a clone of that one.
    ///
    /// If several callers race, exactly one stores its value. Either outcome counts as a use of the
    /// key.
    ///
    /// ```
    /// let owners = herdless::Cache::new(10);
    /// assert_eq!(owners.insert_if_absent("job", "ann"), None);
    /// assert_eq!(owners.insert_if_absent("job", "bob"), Some("ann"));
    /// ```
    pub fn insert_if_absent(&self, key: K, value: V) -> Option<V>
    where
        V: Clone,
    {
        let (engine, hash) = (self.engine(), self.hash_to_write(&key));
        let present = engine.insert_if_absent(hash, (key, value), V::clone);
        if present.is_none() {
            engine.wait_for_memory();
        }
        present
    }

    /// Reads and changes a key's value in one atomic step.
    ///
    /// `decide` gets the key's value if that is fresh, and answers with an [`Update`]. The call
    /// returns the new value, or the present one after [`Update::Keep`], or `None` if it removed
    /// the key. It returns a new value even if the cache does not keep it.
    ///
    /// No lock is held. If another write gets in first, `decide` is called again, so it should have
    /// no side effects. Keep it short too: while it runs, no cache in the process can free a
    /// removed value. For slow work, use [`update_async`](crate::CacheEntry::update_async).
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
        self.engine().wait_for_memory();
        self.engine().update(self.hash_to_write(&key), key, decide)
    }
}
