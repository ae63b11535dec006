//! The calls that remove values or mark them.

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};

use super::Cache;
use crate::load::tier::Change;

impl<K: Hash + Eq, V, S: BuildHasher> Cache<K, V, S> {
    /// Removes the key's value, and ends its [backoff](crate::Builder::backoff) if it has one.
    /// Returns whether it had a value, fresh or stale.
    ///
    /// If the key is being loaded, that load's result is not stored. Callers that were already
    /// waiting for it still get it, and later callers start a new load.
    ///
    /// ```
    /// let cache = herdless::Cache::new(10);
    /// cache.insert("ann", 31);
    /// assert!(cache.invalidate("ann"));
    /// assert_eq!(cache.get("ann"), None);
    /// ```
    pub fn invalidate<Q>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.engine().invalidate(self.hash_to_remove(key), key)
    }

    /// As [`invalidate`](Self::invalidate), but returns the value if it was fresh.
    pub fn remove<Q>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
        V: Clone,
    {
        self.engine().remove(self.hash_to_remove(key), key)
    }

    /// As [`invalidate`](Self::invalidate), but only if the key has a value, fresh or not, for
    /// which `matches` returns true. Returns whether it removed a fresh or stale value.
    ///
    /// It removes only the very value that was tested. If another write gets in first, `matches` is
    /// called again. A key that has no value is left alone, even while it is being loaded. So if
    /// 500 callers reject the same expired token, the first removes it, and the others disturb
    /// neither its reload nor the new token.
    ///
    /// ```
    /// let tokens = herdless::Cache::new(10);
    /// tokens.insert("api", "new");
    /// assert!(!tokens.invalidate_if("api", |token| *token == "old"));
    /// assert_eq!(tokens.get("api"), Some("new"));
    /// ```
    pub fn invalidate_if<Q>(&self, key: &Q, matches: impl FnMut(&V) -> bool) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.entry(key).invalidate_if(matches)
    }

    /// Makes the key's value stale: [`get`](Self::get) no longer returns it, and the next loading
    /// call reloads it. Returns whether the key had a value, fresh or stale. The result of a load
    /// that is already running is stored as stale too.
    ///
    /// Unlike after [`invalidate`](Self::invalidate), other loading calls get the old value during
    /// the reload, and also if it fails. If the value has stale windows, they count from this
    /// call. If it has none, it is served until its TTL would have ended. So a value with neither
    /// is served for as long as its reloads fail.
    ///
    /// ```
    /// let cache = herdless::Cache::new(10);
    /// cache.insert(1, "old");
    /// cache.mark_stale(&1);
    /// assert_eq!(cache.get(&1), None);
    /// assert_eq!(cache.get_or_load(&1, || Err("no route")), Ok("old"));
    /// assert_eq!(cache.get_or_load(&1, || Ok::<_, &str>("new")), Ok("new"));
    /// ```
    pub fn mark_stale<Q>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.engine().mark_stale(self.hash_to_write(key), key)
    }

    /// [Invalidates](Self::invalidate) every key, one after another. A key that is written
    /// meanwhile may stay, but not one that is loaded meanwhile: its loader may have read a value
    /// that had yet to go.
    pub fn invalidate_all(&self) {
        self.core().before_change(Change::All);
        self.engine().invalidate_all();
    }

    /// [Invalidates](Self::invalidate) every key for which `matches` returns true, whether it has a
    /// value or is being loaded.
    ///
    /// It visits every entry. Unlike [`retain`](Self::retain), it leaves the loads of other keys
    /// alone.
    ///
    /// If the cache is shared with other processes through the `remote` module, it cannot visit the
    /// store's keys, and so invalidates all the shared values. The other processes keep their copies.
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

    /// [Invalidates](Self::invalidate) every entry, fresh or stale, for which `keep` returns false.
    ///
    /// It visits every entry, and may call `keep` again for one that changes meanwhile. Keys that
    /// it does not invalidate keep their [backoff](crate::Builder::backoff).
    ///
    /// It cannot test a value that is still being loaded, so it stops *all* running loads from
    /// storing their results. If you call it more often than a load takes, no load is ever stored.
    /// Use [`invalidate_keys_if`](Self::invalidate_keys_if) or [tags](Self::invalidate_tag) for
    /// frequent invalidation.
    ///
    /// ```
    /// let stock = herdless::Cache::new(10);
    /// stock.insert("tea", 0);
    /// stock.insert("milk", 5);
    /// stock.retain(|_name, count| *count > 0);
    /// assert_eq!(stock.get_many(["tea", "milk"]), [None, Some(5)]);
    /// ```
    pub fn retain(&self, keep: impl FnMut(&K, &V) -> bool) {
        self.core().before_change(Change::All);
        self.engine().retain(keep);
    }

    /// [Invalidates](Self::invalidate) every entry that was stored with this
    /// [tag](crate::Item::tag). It visits only those entries. See [`Item`](crate::Item) for an
    /// example.
    ///
    /// A running load is not stored if its result turns out to have the tag, or if the value that
    /// it refreshes has it. A call that starts after this one never gets such a result. All other
    /// loads go on undisturbed.
    ///
    /// To check those results, the cache remembers each invalidated tag for at least ten minutes,
    /// or until 200,000 other tags have been invalidated. If a load outlasts that memory and its
    /// result has any tag at all, the result is not stored.
    pub fn invalidate_tag(&self, tag: &str) {
        self.core().before_change(Change::Tag(tag));
        self.engine().invalidate_tag(tag);
    }
}
