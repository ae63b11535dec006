//! herdless as a cache whose capacity is a total weight.

use std::convert::Infallible;

use ahash::RandomState;
use herdless::{Cache, EvictionPolicy};
use herdless_compare::RECENCY;
use herdless_compare::weighted::{Blob, Setup, WeightedCache, WeightedEntrant};

pub const ENTRANTS: [WeightedEntrant; 2] = [
    WeightedEntrant {
        name: crate::ours::ENTRANT.name,
        build: |setup| build(setup, EvictionPolicy::default()),
    },
    WeightedEntrant { name: RECENCY, build: |setup| build(setup, EvictionPolicy::Recency) },
];

struct Herdless(Cache<u64, Blob, RandomState>);

/// With no cap on loads, which would hold down the peak heap in a way that the peers cannot.
fn build(setup: Setup, policy: EvictionPolicy) -> Box<dyn WeightedCache> {
    let builder = Cache::builder(setup.capacity)
        .weigher(|_, value: &Blob| value.weight)
        .eviction_policy(policy)
        .assume_cores(setup.cores)
        .hasher(setup.hasher);
    Box::new(Herdless(builder.build().expect("the settings are valid")))
}

impl WeightedCache for Herdless {
    fn get(&self, key: u64) -> bool {
        self.0.get(&key).is_some()
    }

    fn insert(&self, key: u64, value: Blob) {
        self.0.insert(key, value);
    }

    fn load(&self, key: u64, loader: &dyn Fn() -> Blob) {
        self.0.get_or_load(&key, || Ok::<_, Infallible>(loader())).expect("the loader cannot fail");
    }
}
