//! The peers as caches whose capacity is a total weight.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use ahash::RandomState;
use foyer_memory::{CacheBuilder, S3FifoConfig};
use lru::LruCache;
use quick_cache::{OptionsBuilder, Weighter};

use crate::roster::{FOYER, LRU, MOKA, QUICK_CACHE, TINYUFO};

/// A value with a weight, which may or may not take that much memory.
#[derive(Clone)]
pub struct Blob {
    pub weight: u32,
    _bytes: Option<Arc<Vec<u8>>>,
}

impl Blob {
    /// A weight of 0 counts as 1 in every cache.
    pub fn weighing(weight: u32) -> Self {
        Self { weight: weight.max(1), _bytes: None }
    }

    pub fn filled(weight: u32) -> Self {
        Self { weight, _bytes: Some(Arc::new(vec![1; weight as usize])) }
    }
}

pub struct Setup {
    pub capacity: u64,
    /// For the caches that ask how many entries to expect.
    pub mean_weight: u64,
    /// For the caches that count their shards from the cores.
    pub cores: usize,
    pub hasher: RandomState,
}

impl Setup {
    fn entries(&self) -> usize {
        (self.capacity / self.mean_weight.max(1)).max(1) as usize
    }
}

pub trait WeightedCache: Send + Sync {
    /// Returns whether it hit.
    fn get(&self, key: u64) -> bool;

    /// Returns once the cache is within its capacity again.
    fn insert(&self, key: u64, value: Blob);

    /// A cache with no loading call gets, loads and inserts.
    fn load(&self, key: u64, loader: &dyn Fn() -> Blob) {
        if !self.get(key) {
            self.insert(key, loader());
        }
    }
}

#[derive(Clone, Copy)]
pub struct WeightedEntrant {
    pub name: &'static str,
    pub build: fn(Setup) -> Box<dyn WeightedCache>,
}

pub(crate) const PEERS: [WeightedEntrant; 5] = [
    WeightedEntrant { name: QUICK_CACHE, build: quick_cache },
    WeightedEntrant { name: MOKA, build: moka },
    WeightedEntrant { name: FOYER, build: foyer },
    WeightedEntrant { name: TINYUFO, build: tinyufo },
    WeightedEntrant { name: LRU, build: exact_lru },
];

#[derive(Clone)]
struct ByWeight;

impl Weighter<u64, Blob> for ByWeight {
    fn weight(&self, _: &u64, value: &Blob) -> u64 {
        value.weight.into()
    }
}

type QuickCache = quick_cache::sync::Cache<u64, Blob, ByWeight, RandomState>;

fn quick_cache(setup: Setup) -> Box<dyn WeightedCache> {
    let options = OptionsBuilder::new()
        // Its default for that many cores.
        .shards(4 * setup.cores)
        .estimated_items_capacity(setup.entries())
        .weight_capacity(setup.capacity)
        .build()
        .expect("the options are complete");
    Box::new(QuickCache::with_options(options, ByWeight, setup.hasher, Default::default()))
}

impl WeightedCache for QuickCache {
    fn get(&self, key: u64) -> bool {
        self.get(&key).is_some()
    }

    fn insert(&self, key: u64, value: Blob) {
        self.insert(key, value);
    }

    fn load(&self, key: u64, loader: &dyn Fn() -> Blob) {
        let Ok(_) = self.get_or_insert_with(&key, || Ok::<_, Infallible>(loader()));
    }
}

fn moka(setup: Setup) -> Box<dyn WeightedCache> {
    let builder = moka::sync::Cache::builder().max_capacity(setup.capacity);
    Box::new(builder.weigher(|_: &u64, value: &Blob| value.weight).build_with_hasher(setup.hasher))
}

impl WeightedCache for moka::sync::Cache<u64, Blob, RandomState> {
    fn get(&self, key: u64) -> bool {
        self.get(&key).is_some()
    }

    fn insert(&self, key: u64, value: Blob) {
        self.insert(key, value);
        // Its next batch of evictions is dozens of writes away, which would multiply a small cache.
        self.run_pending_tasks();
    }

    fn load(&self, key: u64, loader: &dyn Fn() -> Blob) {
        self.get_with(key, loader);
    }
}

fn foyer(setup: Setup) -> Box<dyn WeightedCache> {
    let builder = CacheBuilder::new(setup.capacity as usize)
        .with_eviction_config(S3FifoConfig::default())
        .with_weighter(|_: &u64, value: &Blob| value.weight as usize)
        .with_hash_builder(setup.hasher);
    let cache: foyer_memory::Cache<u64, Blob, RandomState> = builder.build();
    Box::new(cache)
}

impl WeightedCache for foyer_memory::Cache<u64, Blob, RandomState> {
    fn get(&self, key: u64) -> bool {
        self.get(&key).is_some()
    }

    fn insert(&self, key: u64, value: Blob) {
        self.insert(key, value);
    }
}

/// TinyUFO's weights have 16 bits, so it counts in thousands.
fn tinyufo(setup: Setup) -> Box<dyn WeightedCache> {
    Box::new(tinyufo::TinyUfo::<u64, Blob>::new(setup.capacity as usize / 1000, setup.entries()))
}

impl WeightedCache for tinyufo::TinyUfo<u64, Blob> {
    fn get(&self, key: u64) -> bool {
        self.get(&key).is_some()
    }

    fn insert(&self, key: u64, value: Blob) {
        let weight = value.weight.div_ceil(1000).try_into().expect("a value is under 65 MB");
        self.put(key, value, weight);
    }
}

struct ExactLru {
    capacity: u64,
    /// The weight of each entry, and their sum.
    contents: Mutex<(LruCache<u64, u64>, u64)>,
}

pub(crate) fn exact_lru(setup: Setup) -> Box<dyn WeightedCache> {
    let contents = Mutex::new((LruCache::unbounded(), 0));
    Box::new(ExactLru { capacity: setup.capacity, contents })
}

impl WeightedCache for ExactLru {
    fn get(&self, key: u64) -> bool {
        self.contents.lock().expect("no holder panics").0.get(&key).is_some()
    }

    fn insert(&self, key: u64, value: Blob) {
        let weight = u64::from(value.weight);
        if weight > self.capacity {
            return;
        }
        let (entries, total) = &mut *self.contents.lock().expect("no holder panics");
        *total += weight;
        *total -= entries.put(key, weight).unwrap_or(0);
        while *total > self.capacity {
            *total -= entries.pop_lru().expect("the weight is that of entries").1;
        }
    }
}
