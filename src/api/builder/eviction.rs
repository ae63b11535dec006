//! The settings for what a full cache keeps.

use std::hash::{BuildHasher, Hash};

use super::Builder;

impl<K, V, S> Builder<K, V, S>
where
    K: Hash + Eq + Send + Sync + 'static,
    V: Send + Sync + 'static,
    S: BuildHasher,
{
    /// Weighs each entry as it is stored, and makes the capacity a total weight.
    /// A weight of 0 counts as 1.
    pub fn weigher(mut self, weigh: impl Fn(&K, &V) -> u32 + Send + Sync + 'static) -> Self {
        self.plan.settings.eviction.weigher = Some(Box::new(weigh));
        self
    }
}
