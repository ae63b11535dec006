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
    pub fn invalidate_if<Q>(&self, key: &Q, matches: impl FnMut(&V) -> bool) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.entry(key).invalidate_if(matches)
    }

    /// Makes the value stale: `get` no longer returns it, and the next loading call reloads it.
    /// Returns whether there was a value.
    ///
    /// Other loading calls take it meanwhile, until its TTL and stale windows would have ended.
    /// A value with no TTL is therefore served for as long as its reloads fail.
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

    /// Invalidates every key that `matches`, whether it has a value or is being loaded.
    ///
    /// It visits every entry. Unlike [`retain`](Self::retain), it leaves the loads of other keys
    /// alone. In a fleet, this process then takes no older shared value of any key.
    ///
    /// ```
    /// let orders = herdless::Cache::new(10);
    /// orders.insert(("ann", 1), "tea");
    /// orders.insert(("bob", 1), "milk");
    /// orders.invalidate_keys_if(|(user, _)| *user == "ann");
    /// assert_eq!(orders.len(), 1);
    /// ```
    pub fn invalidate_keys_if(&self, matches: impl FnMut(&K) -> bool) {
        self.core().before_change(Change::All);
        self.engine().invalidate_keys_if(matches);
    }

    /// Invalidates every entry, fresh or stale, that `keep` rejects.
    ///
    /// It visits every entry, and asks again about one that changes meanwhile. It cannot know
    /// what the running loads will bring, so it stops *all* of them from storing their results.
    /// Called more often than a load takes, it keeps the cache from filling: prefer
    /// [`invalidate_keys_if`](Self::invalidate_keys_if) or [tags](Self::invalidate_tag) for that.
    /// Keys that are backing off go on doing so.
    pub fn retain(&self, keep: impl FnMut(&K, &V) -> bool) {
        self.core().before_change(Change::All);
        self.engine().retain(keep);
    }

    /// Invalidates every entry with this [tag](crate::Item::tag). It visits only those entries.
    ///
    /// A running load is not stored if its result turns out to carry the tag, or if the value
    /// that it refreshes does. A call that starts after this one never gets such a result.
    /// All other loads go on undisturbed.
    ///
    /// The cache remembers the last 200,000 different tags that were invalidated, for ten minutes.
    /// If it forgets one that was invalidated during a load, and the load's result has any tag,
    /// that result is not stored either.
    pub fn invalidate_tag(&self, tag: &str) {
        self.core().before_change(Change::Tag(tag));
        self.engine().invalidate_tag(tag);
    }
}
