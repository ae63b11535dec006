//! The peers that only the comparison has.

use ahash::RandomState;
use foyer_memory::{CacheBuilder, S3FifoConfig};

use crate::common::driver::{BATCH, Contender, Driver, Key, Op, Value, each, missed};

struct Foyer<K: Key, V: Value>(foyer_memory::Cache<K, V, RandomState>);

pub fn foyer<K: Key, V: Value>(capacity: usize, hasher: RandomState) -> Box<dyn Driver<K>> {
    // S3-FIFO, unlike the default LRU, needs no exclusive lock for a hit.
    let builder = CacheBuilder::new(capacity)
        .with_eviction_config(S3FifoConfig::default())
        .with_hash_builder(hasher);
    Box::new(Foyer::<K, V>(builder.build()))
}

impl<K: Key, V: Value> Contender for Foyer<K, V> {
    type Key = K;
    type Value = V;

    #[inline(always)]
    fn get(&self, key: &K) -> Option<V> {
        self.0.get(key).map(|entry| entry.value().clone())
    }

    #[inline(always)]
    fn insert(&self, key: K, value: V) {
        self.0.insert(key, value);
    }
}

struct TinyUfo<K, V>(tinyufo::TinyUfo<K, V>);

/// TinyUFO takes no hasher: it always uses ahash, with a seed of its own.
pub fn tinyufo<K: Key, V: Value>(capacity: usize, _: RandomState) -> Box<dyn Driver<K>> {
    Box::new(TinyUfo::<K, V>(tinyufo::TinyUfo::new(capacity, capacity)))
}

impl<K: Key, V: Value> Contender for TinyUfo<K, V> {
    type Key = K;
    type Value = V;

    #[inline(always)]
    fn get(&self, key: &K) -> Option<V> {
        self.0.get(key)
    }

    #[inline(always)]
    fn insert(&self, key: K, value: V) {
        self.0.put(key, value, 1);
    }
}

struct Scc<K, V>(scc::HashCache<K, V, RandomState>);

pub fn scc<K: Key, V: Value>(capacity: usize, hasher: RandomState) -> Box<dyn Driver<K>> {
    Box::new(Scc::<K, V>(scc::HashCache::with_capacity_and_hasher(capacity, capacity, hasher)))
}

impl<K: Key, V: Value> Contender for Scc<K, V> {
    type Key = K;
    type Value = V;

    #[inline(always)]
    fn get(&self, key: &K) -> Option<V> {
        // `get_sync` would also record the use, but takes the bucket's exclusive lock.
        self.0.read_sync(key, |_, value| value.clone())
    }

    #[inline(always)]
    fn insert(&self, key: K, value: V) {
        self.0.entry_sync(key).put_entry(value);
    }
}

struct Papaya<K, V>(papaya::HashMap<K, V, RandomState>);

pub fn papaya<K: Key, V: Value>(_: usize, hasher: RandomState) -> Box<dyn Driver<K>> {
    Box::new(Papaya::<K, V>(papaya::HashMap::with_hasher(hasher)))
}

impl<K: Key, V: Value> Contender for Papaya<K, V> {
    type Key = K;
    type Value = V;

    #[inline(always)]
    fn get(&self, key: &K) -> Option<V> {
        self.0.pin().get(key).cloned()
    }

    #[inline(always)]
    fn insert(&self, key: K, value: V) {
        self.0.pin().insert(key, value);
    }

    fn run_special(&self, op: Op, keys: &[K]) -> usize {
        assert_eq!(op, Op::Pinned);
        let read = |batch| {
            let view = self.0.pin();
            each(batch, |_, key| missed(view.get(key).cloned()))
        };
        keys.chunks(BATCH).map(read).sum()
    }
}

struct DashMap<K, V>(dashmap::DashMap<K, V, RandomState>);

pub fn dashmap<K: Key, V: Value>(_: usize, hasher: RandomState) -> Box<dyn Driver<K>> {
    Box::new(DashMap::<K, V>(dashmap::DashMap::with_hasher(hasher)))
}

impl<K: Key, V: Value> Contender for DashMap<K, V> {
    type Key = K;
    type Value = V;

    #[inline(always)]
    fn get(&self, key: &K) -> Option<V> {
        self.0.get(key).map(|entry| entry.value().clone())
    }

    #[inline(always)]
    fn insert(&self, key: K, value: V) {
        self.0.insert(key, value);
    }
}
