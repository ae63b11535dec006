//! The settings for what a full cache keeps.

use super::Builder;
use crate::engine::EvictionPolicy;
use crate::value::item::Item;

impl<K, V, S> Builder<K, V, S> {
    /// Makes the capacity a total weight instead of a number of entries. `weigh` gives the weight
    /// of an entry, such as its size in bytes, when the entry is stored. A weight of 0 counts as 1.
    ///
    /// ```
    /// let pages = herdless::Cache::<u32, Vec<u8>>::builder(1 << 20)
    ///     .weigher(|_id, page| page.len() as u32)
    ///     .build()?;
    /// pages.insert(7, vec![0; 100]);
    /// assert_eq!(pages.weight(), 100);
    /// # Ok::<(), herdless::BuildError>(())
    /// ```
    pub fn weigher(mut self, weigh: impl Fn(&K, &V) -> u32 + Send + Sync + 'static) -> Self {
        self.plan.settings.eviction.weigher = Some(Box::new(weigh));
        self
    }

    /// How a full cache chooses what to evict. Default [`EvictionPolicy::Adaptive`].
    pub fn eviction_policy(mut self, policy: EvictionPolicy) -> Self {
        self.plan.settings.eviction.policy = policy;
        self
    }

    /// Builds the cache as it would be built on a machine with this many cores. It is for this
    /// project's tests and benchmarks, and no part of the API.
    #[doc(hidden)]
    pub fn assume_cores(mut self, cores: usize) -> Self {
        self.plan.cores = cores;
        self
    }
}

impl<V> Item<V> {
    /// Exempts the value from eviction. It still expires, and can be invalidated or replaced.
    ///
    /// Pinned values count towards the capacity, and unpinned ones share what is left. If nothing
    /// is left, an unpinned value is evicted as soon as it is stored, while a pinned one is kept
    /// and takes the cache over its capacity. A value that alone outweighs the capacity is never
    /// stored, pinned or not.
    ///
    /// ```
    /// # use herdless::{Cache, Item};
    /// let cache = Cache::new(10);
    /// cache.insert_item(0, Item::new("settings").pinned());
    /// (1..1_000).for_each(|key| cache.insert(key, "page"));
    /// assert_eq!(cache.get(&0), Some("settings"));
    /// ```
    pub fn pinned(mut self) -> Self {
        self.overrides.is_pinned = true;
        self
    }
}
