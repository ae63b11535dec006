//! A lease in the user's hands.

use std::fmt;
use std::sync::Arc;

use super::Detached;
use super::holder::Holder;
use crate::value::flight::{Fault, Outcome};
use crate::value::item::{Item, Previous};

/// The right to load one key, which one caller has at a time. From
/// [`Cache::claim`](crate::Cache::claim). End it with [`publish`](Self::publish) or
/// [`fail`](Self::fail).
///
/// It stops being valid if the key is written or invalidated, or if its
/// [time](crate::Builder::lease) runs out and another caller takes over. Its result is then not
/// stored. A lease does not keep the cache alive.
///
/// Dropping it lets one waiting caller load the key at once. If that happens twice in a row while
/// callers wait, the key [pauses](crate::Builder::backoff) before its next load.
#[must_use = "dropping a lease gives up the load"]
pub struct Lease<K, V> {
    pub(super) holder: Holder<K, V, Detached<K, V>>,
    pub(super) key: K,
    pub(super) previous: Option<Previous<V>>,
}

impl<K, V> Lease<K, V> {
    /// The key to load.
    pub fn key(&self) -> &K {
        &self.key
    }

    /// The key's old value, if the cache still had one.
    pub fn previous(&self) -> Option<&Previous<V>> {
        self.previous.as_ref()
    }

    /// Stores a value, or an [`Item`] with a TTL of its own, and gives it to the waiters.
    ///
    /// Returns false if the lease was no longer valid, and so nothing was stored.
    pub fn publish(self, value: impl Into<Item<V>>) -> bool
    where
        V: Clone,
    {
        let Self { holder, key, .. } = self;
        match value.into().into_parts() {
            (Some(value), overrides, mode) => holder.complete(|| key, value, overrides, mode).1,
            (None, ..) => holder.complete_without_value(Outcome::Absent),
        }
    }

    /// Ends the load with `error`. The waiting callers get it, and it counts towards the key's
    /// [backoff](crate::Builder::backoff).
    pub fn fail<E: Send + Sync + 'static>(self, error: E) {
        self.holder.fail(Fault::Error(Arc::new(error)), true);
    }

    /// Gives the lease its full [time](crate::Builder::lease) again, so that nobody takes over a
    /// long load. Returns false if the lease is no longer valid.
    pub fn renew(&self) -> bool {
        self.holder.lease.renew(0)
    }
}

impl<K, V> fmt::Debug for Lease<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let takeovers = self.holder.flight().takeovers;
        f.debug_struct("Lease").field("takeovers", &takeovers).finish_non_exhaustive()
    }
}
