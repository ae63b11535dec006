//! herdless as a contender.

use std::convert::Infallible;

use ahash::RandomState;
use herdless::Cache;

use crate::common::driver::{BATCH, Contender, Driver, Key, Op, TTL, Value, each, missed};

pub struct Herdless<K, V>(pub Cache<K, V, RandomState>);

impl<K: Key, V: Value> Herdless<K, V> {
    pub fn new(capacity: usize, hasher: RandomState, count_hits: bool) -> Self {
        let builder =
            Cache::builder(capacity as u64).ttl(TTL).hasher(hasher).count_hits(count_hits);
        Self(builder.build().expect("the settings are valid"))
    }
}

pub fn herdless<K: Key, V: Value>(capacity: usize, hasher: RandomState) -> Box<dyn Driver<K>> {
    Box::new(Herdless::<K, V>::new(capacity, hasher, false))
}

impl<K: Key, V: Value> Contender for Herdless<K, V> {
    type Key = K;
    type Value = V;

    #[inline(always)]
    fn get(&self, key: &K) -> Option<V> {
        self.0.get(key)
    }

    #[inline(always)]
    fn insert(&self, key: K, value: V) {
        self.0.insert(key, value);
    }

    fn finish_pending(&self) {
        self.0.maintain();
    }

    fn run_special(&self, op: Op, keys: &[K]) -> usize {
        let batches = keys.chunks(BATCH);
        match op {
            Op::GetOrLoad => each(keys, |index, key| {
                let mut loads = 0;
                let found = self.0.get_or_load(key, || {
                    loads += 1;
                    Ok::<V, Infallible>(index.into())
                });
                missed(found.ok()) + loads
            }),
            Op::Pinned => batches
                .map(|batch| {
                    let view = self.0.pin();
                    each(batch, |_, key| missed(view.get(key).cloned()))
                })
                .sum(),
            Op::Batch => batches
                .map(|batch| {
                    let view = self.0.pin();
                    view.get_many(batch).map(|found| missed(found.cloned())).sum::<usize>()
                })
                .sum(),
            Op::BatchVec => batches
                .map(|batch| self.0.get_many(batch).into_iter().map(missed).sum::<usize>())
                .sum(),
            _ => unreachable!("{op:?} has a shared loop"),
        }
    }
}
