//! The calls that store and remove. Each fences the loads that it overtakes.

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};
use std::time::Duration;

use super::Cache;
use crate::engine::{Mark, Update};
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
    /// Of many callers that race, exactly one stores.
    pub fn insert_if_absent(&self, key: K, value: V) -> Option<V>
    where
        V: Clone,
    {
        self.engine().insert_if_absent(self.hash_to_write(&key), (key, value), V::clone)
    }

    /// Changes a key atomically, given its fresh value. Returns its value afterwards.
    ///
    /// No lock is held. If another write gets in first, `decide` is asked again,
    /// so it should be short and have no side effects.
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

    /// Removes the key, with any error that it is backing off from. Returns
    /// whether it had a value, fresh or stale.
    ///
    /// Callers already waiting for a load still get its result; later ones load anew.
    pub fn invalidate<Q>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.engine().invalidate(self.hash(key), key)
    }

    /// As [`invalidate`](Self::invalidate), but returns the value if it was fresh.
    pub fn remove<Q>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
        V: Clone,
    {
        self.engine().remove(self.hash(key), key)
    }

    /// As [`invalidate`](Self::invalidate), but only if the key's value `matches`.
    ///
    /// The test and the removal are one atomic step, and the reload that follows
    /// is left alone. So 500 callers that reject the same token cause one load.
    pub fn invalidate_if<Q>(&self, key: &Q, matches: impl FnMut(&V) -> bool) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.engine().invalidate_if(self.hash(key), key, matches)
    }

    /// Ends the value's freshness. Loading calls go on serving it, for no longer
    /// than they would have, while one caller reloads. Returns whether there was a value.
    pub fn mark_stale<Q>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.engine().mark(self.hash(key), key, Mark::Stale)
    }

    /// Invalidates every key, one by one. A key written meanwhile may stay.
    pub fn invalidate_all(&self) {
        self.engine().invalidate_all();
    }

    /// Invalidates every entry, fresh or stale, that `keep` rejects.
    ///
    /// It visits every entry, and asks again about one that changes meanwhile.
    /// It fences *every* load in flight, since it cannot know what they will
    /// bring: called more often than a load takes, it keeps loads from being stored.
    pub fn retain(&self, mut keep: impl FnMut(&K, &V) -> bool) {
        self.engine().invalidate_where(|entry, value| !keep(entry.key(), value));
    }

    /// Invalidates every entry with this [tag](Item::tag), at the cost and with
    /// the fencing of [`retain`](Self::retain).
    pub fn invalidate_tag(&self, tag: &str) {
        self.engine().invalidate_where(|entry, _| {
            let tags = entry.extras().and_then(|extras| extras.tags.as_deref());
            tags.is_some_and(|tags| tags.iter().any(|own| **own == *tag))
        });
    }
}
