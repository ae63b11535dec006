//! Seeded workloads, and caches whose hashes are the same on every run.

use std::convert::Infallible;
use std::hash::{BuildHasherDefault, DefaultHasher};

use fastrand::Rng;
use futures::executor::block_on;
use herdless::{EvictionPolicy, MockClock};

type Hasher = BuildHasherDefault<DefaultHasher>;
/// In a weighted cache, each value is its own weight.
pub type Cache = herdless::Cache<u64, u32, Hasher>;
pub type Builder = herdless::Builder<u64, u32, Hasher>;

pub const KB: u32 = 1_000;
pub const MB: u32 = 1_000_000;
pub const POLICIES: [EvictionPolicy; 2] = [EvictionPolicy::Adaptive, EvictionPolicy::Recency];

pub fn counted(capacity: u64, cores: usize) -> Builder {
    let builder = herdless::Cache::builder(capacity).hasher(Hasher::default());
    builder.assume_cores(cores).clock(MockClock::new())
}

pub fn weighted(capacity: u64, cores: usize) -> Builder {
    counted(capacity, cores).weigher(|_, weight| *weight)
}

/// A builder for each way to have room for `entries`, with the value to store in it.
pub fn each_kind(entries: u64) -> impl Iterator<Item = (Builder, u32)> {
    POLICIES.into_iter().flat_map(move |policy| {
        [(counted(entries, 2), 1), (weighted(entries * u64::from(MB), 64), MB)]
            .map(|(builder, value)| (builder.eviction_policy(policy), value))
    })
}

/// Keys below `keys`, drawn from Zipf(0.99). The lowest are the most popular.
pub fn zipf(keys: u32, requests: usize) -> Vec<u64> {
    let mut total = 0.0;
    let accumulate = |rank| {
        total += f64::from(rank).powf(-0.99);
        total
    };
    let sums: Vec<f64> = (1..=keys).map(accumulate).collect();
    let mut rng = Rng::with_seed(1);
    let draw = |_| {
        let point = rng.f64() * total;
        sums.partition_point(|&sum| sum < point) as u64
    };
    (0..requests).map(draw).collect()
}

/// Stores a value for a key that has none.
pub type Store = fn(&Cache, u64, u32);

pub const INSERT: Store = |cache, key, value| cache.insert(key, value);
/// Retries, since the upkeep thread may hold a lock for a moment.
pub const TRY_INSERT: Store = |cache, key, value| while cache.try_insert(key, value).is_err() {};
pub const STORES: [Store; 4] = [
    INSERT,
    |cache, key, value| _ = cache.get_or_load(&key, || Ok::<_, Infallible>(value)).unwrap(),
    |cache, key, value| {
        block_on(cache.get_or_load_async(&key, || async { Ok::<_, Infallible>(value) })).unwrap();
    },
    TRY_INSERT,
];

/// Gets `key`, and stores it on a miss. True for a hit.
pub fn request(cache: &Cache, key: u64, value: u32, store: Store) -> bool {
    let is_hit = cache.get(&key).is_some();
    if !is_hit {
        store(cache, key, value);
    }
    is_hit
}

pub fn percent(outcomes: impl Iterator<Item = bool>) -> f64 {
    let (hits, all) = outcomes.fold((0, 0), |(hits, all), hit| (hits + u32::from(hit), all + 1));
    100.0 * f64::from(hits) / f64::from(all)
}

pub fn hit_ratio(cache: &Cache, keys: &[u64], value: impl Fn(u64) -> u32) -> f64 {
    percent(keys.iter().map(|&key| request(cache, key, value(key), INSERT)))
}

pub fn present(cache: &Cache, keys: impl Iterator<Item = u64>) -> usize {
    keys.filter(|key| cache.contains_key(key)).count()
}

/// Checks that the totals agree with the contents, of which none may have expired.
pub fn check_books(cache: &Cache) {
    assert_eq!(cache.len(), cache.iter().count());
    assert_eq!(cache.weight(), cache.iter().map(|(_, weight)| u64::from(weight)).sum::<u64>());
    #[cfg(feature = "internals")]
    cache.check_invariants(|_, _| ());
}
