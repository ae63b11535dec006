//! The settings that decide what a full cache keeps.

use crate::policy::Order;

type Weigher<K, V> = Box<dyn Fn(&K, &V) -> u32 + Send + Sync>;

/// How a full cache chooses what to evict. For
/// [`Builder::eviction_policy`](crate::Builder::eviction_policy).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EvictionPolicy {
    /// Prefers to keep entries that are used often or recently and that weigh little, and adapts to
    /// the workload. A scan, or a loop over more keys than fit, does not flush the cache.
    #[default]
    Adaptive,
    /// Evicts roughly the least recently used entry (LRU), whatever its weight or popularity.
    ///
    /// The order is not exact, because hits take no lock. The cache measures time in keys added, so
    /// hits that have few or no new keys between them count as simultaneous.
    Recency,
    /// As `Adaptive`, but keeps what saves the most loading time for its room. A value that took ten
    /// times as long to load needs about a tenth of the hits to stay.
    ///
    /// It goes by the time of a key's first load, or by [`Item::cost`](crate::Item::cost).
    LoadTime,
}

/// The settings that decide what a full cache keeps.
pub(crate) struct EvictionSettings<K, V> {
    pub weigher: Option<Weigher<K, V>>,
    pub policy: EvictionPolicy,
}

impl<K, V> Default for EvictionSettings<K, V> {
    fn default() -> Self {
        Self { weigher: None, policy: EvictionPolicy::default() }
    }
}

impl<K, V> EvictionSettings<K, V> {
    pub(in crate::engine) fn is_plain(&self) -> bool {
        self.weigher.is_none() && self.policy == EvictionPolicy::Adaptive
    }

    pub(in crate::engine) fn goes_by_cost(&self) -> bool {
        self.policy == EvictionPolicy::LoadTime
    }

    pub(in crate::engine) fn order(&self) -> Order {
        match self.policy {
            EvictionPolicy::Adaptive | EvictionPolicy::LoadTime => Order::Adaptive,
            EvictionPolicy::Recency => Order::Recency,
        }
    }
}
