//! The peers that only the comparison has.

use ahash::RandomState;
use foyer_memory::{CacheBuilder, S3FifoConfig};

use crate::common::driver::{BATCH, Contender, Driver, Op, each, missed};
use crate::common::keys::Key;

struct Foyer<K: Key>(foyer_memory::Cache<K, K::Value, RandomState>);

pub fn foyer<K: Key>(capacity: usize, hasher: RandomState, _: Op) -> Box<dyn Driver<K>> {
    // S3-FIFO, unlike the default LRU, needs no exclusive lock for a hit.
    let builder = CacheBuilder::new(capacity)
        .with_eviction_config(S3FifoConfig::default())
        .with_hash_builder(hasher);
    Box::new(Foyer(builder.build()))
}

impl<K: Key> Contender for Foyer<K> {
    type Key = K;

    #[inline(always)]
    fn get(&self, key: &K) -> Option<K::Value> {
        self.0.get(key.borrowed()).map(|entry| entry.value().clone())
    }

    #[inline(always)]
    fn insert(&self, key: K, value: K::Value) {
        self.0.insert(key, value);
    }
}

struct TinyUfo<K: Key>(tinyufo::TinyUfo<K, K::Value>);

/// TinyUFO takes no hasher: it always uses ahash, with a seed of its own.
pub fn tinyufo<K: Key>(capacity: usize, _: RandomState, _: Op) -> Box<dyn Driver<K>> {
    Box::new(TinyUfo(tinyufo::TinyUfo::new(capacity, capacity)))
}

impl<K: Key> Contender for TinyUfo<K> {
    type Key = K;

    #[inline(always)]
    fn get(&self, key: &K) -> Option<K::Value> {
        self.0.get(key)
    }

    #[inline(always)]
    fn insert(&self, key: K, value: K::Value) {
        self.0.put(key, value, 1);
    }
}

struct Scc<K: Key>(scc::HashCache<K, K::Value, RandomState>);

pub fn scc<K: Key>(capacity: usize, hasher: RandomState, _: Op) -> Box<dyn Driver<K>> {
    Box::new(Scc(scc::HashCache::with_capacity_and_hasher(capacity, capacity, hasher)))
}

impl<K: Key> Contender for Scc<K> {
    type Key = K;

    #[inline(always)]
    fn get(&self, key: &K) -> Option<K::Value> {
        // `get_sync` would also record the use, but takes the bucket's exclusive lock.
        self.0.read_sync(key, |_, value| value.clone())
    }

    #[inline(always)]
    fn insert(&self, key: K, value: K::Value) {
        self.0.entry_sync(key).put_entry(value);
    }
}

struct Papaya<K: Key>(papaya::HashMap<K, K::Value, RandomState>);

pub fn papaya<K: Key>(_: usize, hasher: RandomState, _: Op) -> Box<dyn Driver<K>> {
    Box::new(Papaya(papaya::HashMap::with_hasher(hasher)))
}

impl<K: Key> Contender for Papaya<K> {
    type Key = K;

    #[inline(always)]
    fn get(&self, key: &K) -> Option<K::Value> {
        self.0.pin().get(key).cloned()
    }

    #[inline(always)]
    fn insert(&self, key: K, value: K::Value) {
        self.0.pin().insert(key, value);
    }

    fn run_special(&self, op: Op, keys: &[K]) -> usize {
        if op != Op::Pinned {
            return self.run(Op::Get, keys);
        }
        let read = |batch| {
            let view = self.0.pin();
            each(batch, |_, key| missed(view.get(key).cloned()))
        };
        keys.chunks(BATCH).map(read).sum()
    }
}

struct DashMap<K: Key>(dashmap::DashMap<K, K::Value, RandomState>);

pub fn dashmap<K: Key>(_: usize, hasher: RandomState, _: Op) -> Box<dyn Driver<K>> {
    Box::new(DashMap(dashmap::DashMap::with_hasher(hasher)))
}

impl<K: Key> Contender for DashMap<K> {
    type Key = K;

    #[inline(always)]
    fn get(&self, key: &K) -> Option<K::Value> {
        self.0.get(key.borrowed()).map(|entry| entry.value().clone())
    }

    #[inline(always)]
    fn insert(&self, key: K, value: K::Value) {
        self.0.insert(key, value);
    }
}
