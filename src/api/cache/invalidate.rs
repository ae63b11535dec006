//! The calls that remove values or mark them.

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};

use super::Cache;
use crate::engine::Mark;
use crate::load::tier::Change;

impl<K: Hash + Eq, V, S: BuildHasher> Cache<K, V, S> {
    /// Removes the key, with any error that it is backing off from. Returns
    /// whether it had a value, fresh or stale.
    ///
    /// Callers already waiting for a load still get its result; later ones load anew.
    pub fn invalidate<Q>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.engine().invalidate(self.hash_to_write(key), key)
    }

    /// As [`invalidate`](Self::invalidate), but returns the value if it was fresh.
    pub fn remove<Q>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
        V: Clone,
    {
        self.engine().remove(self.hash_to_write(key), key)
    }

    /// As [`invalidate`](Self::invalidate), but only if the key's value `matches`.
    ///
    /// The test and the removal are one atomic step, and the reload that follows
    /// is left alone. So 500 callers that reject the same token cause one load.
    pub fn invalidate_if<Q>(&self, key: &Q, mut matches: impl FnMut(&V) -> bool) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let hash = self.hash(key);
        self.engine().invalidate_if(hash, key, |value| {
            matches(value).then(|| self.core().before_key_change(hash)).is_some()
        })
    }

    /// Ends the value's freshness. Loading calls go on serving it, for no longer
    /// than they would have, while one caller reloads. Returns whether there was a value.
    pub fn mark_stale<Q>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.engine().mark(self.hash_to_write(key), key, Mark::Stale)
    }

    /// Invalidates every key, one by one. A key written meanwhile may stay.
    pub fn invalidate_all(&self) {
        self.core().before_change(Change::All);
        self.engine().invalidate_all();
    }

    /// Invalidates every entry, fresh or stale, that `keep` rejects.
    ///
    /// It visits every entry, and asks again about one that changes meanwhile.
    /// It fences *every* load in flight, since it cannot know what they will
    /// bring: called more often than a load takes, it keeps loads from being stored.
    pub fn retain(&self, mut keep: impl FnMut(&K, &V) -> bool) {
        self.core().before_change(Change::All);
        self.engine().invalidate_where(|entry, value| !keep(entry.key(), value));
    }

    /// Invalidates every entry with this [tag](crate::Item::tag), at the cost and with
    /// the fencing of [`retain`](Self::retain).
    pub fn invalidate_tag(&self, tag: &str) {
        self.core().before_change(Change::Tag(tag));
        self.engine().invalidate_tag(tag);
    }
}
