//! The settings for what a full cache keeps.

use super::Builder;
use crate::engine::EvictionPolicy;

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
