//! quick_cache and moka, the two peers that every benchmark has.

use std::convert::Infallible;

use ahash::RandomState;
use quick_cache::UnitWeighter;

use super::driver::{Contender, Driver, Key, Op, TTL, Value, each, missed};

struct QuickCache<K, V>(quick_cache::sync::Cache<K, V, UnitWeighter, RandomState>);

pub fn quick_cache<K: Key, V: Value>(capacity: usize, hasher: RandomState) -> Box<dyn Driver<K>> {
    let cache = quick_cache::sync::Cache::with(
        capacity,
        capacity as u64,
        UnitWeighter,
        hasher,
        Default::default(),
    );
    Box::new(QuickCache::<K, V>(cache))
}

impl<K: Key, V: Value> Contender for QuickCache<K, V> {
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

    fn run_special(&self, op: Op, keys: &[K]) -> usize {
        assert_eq!(op, Op::GetOrLoad);
        each(keys, |index, key| {
            let mut loads = 0;
            let found = self.0.get_or_insert_with(key, || {
                loads += 1;
                Ok::<V, Infallible>(index.into())
            });
            missed(found.ok()) + loads
        })
    }
}

struct Moka<K, V>(moka::sync::Cache<K, V, RandomState>);

pub fn moka<K: Key, V: Value>(capacity: usize, hasher: RandomState) -> Box<dyn Driver<K>> {
    let builder = moka::sync::Cache::builder().max_capacity(capacity as u64).time_to_live(TTL);
    Box::new(Moka::<K, V>(builder.build_with_hasher(hasher)))
}

impl<K: Key, V: Value> Contender for Moka<K, V> {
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
        self.0.run_pending_tasks();
    }

    fn run_special(&self, op: Op, keys: &[K]) -> usize {
        assert_eq!(op, Op::GetOrLoad);
        each(keys, |index, key| {
            let mut loads = 0;
            let found = self.0.try_get_with_by_ref(key, || {
                loads += 1;
                Ok::<V, Infallible>(index.into())
            });
            missed(found.ok()) + loads
        })
    }
}
