//! The program that `.ci/instructions` runs under callgrind.
//!
//! It takes the name of a case, brings a cache to that case's steady state, makes the calls
//! inside [`counted`], and prints how many it made. Each case checks that the calls did what its
//! name says.

#[path = "common/settings.rs"]
mod settings;

use std::convert::Infallible;
use std::env;
use std::hash::Hash;
use std::hint::black_box;
use std::sync::Arc;
use std::time::Duration;

use ahash::RandomState;
use futures::executor::block_on;
use herdless::{Builder, Claim, MockClock};

type Cache<K = u64, V = u64> = herdless::Cache<K, V, RandomState>;

const CAPACITY: usize = 16_384;
const CALLS: usize = 2 * CAPACITY;

/// Callgrind counts only inside this function, and only on the thread that entered it.
#[inline(never)]
fn counted(calls: &mut dyn FnMut() -> usize) -> usize {
    black_box(black_box(calls)())
}

/// Fixes the hash seed, and the cores that decide the number of shards.
///
/// The real clock would make the counts vary: valgrind starves the thread that feeds it, and
/// without that thread every call asks for the exact time.
fn build<K, V>(builder: Builder<K, V>, clock: MockClock) -> Cache<K, V>
where
    K: Hash + Eq + Send + Sync + 'static,
    V: Send + Sync + 'static,
{
    let builder = builder.clock(clock).assume_cores(2);
    builder.hasher(RandomState::with_seeds(1, 2, 3, 4)).build().expect("the settings are valid")
}

fn distinct_keys(count: usize) -> Vec<u64> {
    (1..=count as u64).map(|rank| rank.wrapping_mul(0x9e37_79b9_7f4a_7c15)).collect()
}

/// Returns the number of loads.
#[inline(never)]
fn load(cache: &Cache, keys: &[u64]) -> usize {
    let mut loads = 0;
    for key in keys {
        let loader = || {
            loads += 1;
            Ok::<_, Infallible>(*key)
        };
        black_box(cache.get_or_load(key, loader).expect("the loader cannot fail"));
    }
    loads
}

#[inline(never)]
fn load_async(cache: &Cache, keys: &[u64]) -> usize {
    block_on(async {
        let mut loads = 0;
        for key in keys {
            let loader = || {
                loads += 1;
                async { Ok::<_, Infallible>(*key) }
            };
            black_box(cache.get_or_load_async(key, loader).await.expect("the loader cannot fail"));
        }
        loads
    })
}

#[inline(never)]
fn load_text(cache: &Cache<String, Arc<[u8; 64]>>, keys: &[String]) -> usize {
    let mut loads = 0;
    for key in keys {
        let loader = || {
            loads += 1;
            Ok::<_, Infallible>(Arc::new([0; 64]))
        };
        black_box(cache.get_or_load(key.as_str(), loader).expect("the loader cannot fail"));
    }
    loads
}

/// A half-full cache whose keys have been read often, and `CALLS` requests for those keys.
fn resident() -> (Cache, Vec<u64>) {
    let cache = build(settings::recommended(2 * CAPACITY as u64), MockClock::new());
    let requests = distinct_keys(CAPACITY).repeat(CALLS / CAPACITY);
    assert_eq!(load(&cache, &requests.repeat(4)), CAPACITY);
    (cache, requests)
}

fn hit(load: fn(&Cache, &[u64]) -> usize) {
    let (cache, requests) = resident();
    assert_eq!(counted(&mut || load(&cache, &requests)), 0, "a resident key was loaded");
}

fn overwrite() {
    let (cache, requests) = resident();
    counted(&mut || {
        requests.iter().for_each(|&key| cache.insert(key, 0));
        0
    });
    assert!(requests.iter().all(|key| cache.get(key) == Some(0)), "an overwrite was lost");
}

/// New keys at a cache that has long been full, so that each also evicts.
fn miss<K, V>(make_key: fn(u64) -> K, request: fn(&Cache<K, V>, &[K]) -> usize)
where
    K: Hash + Eq + Send + Sync + 'static,
    V: Send + Sync + 'static,
{
    let cache = build(settings::recommended(CAPACITY as u64), MockClock::new());
    let keys: Vec<K> = distinct_keys(4 * CAPACITY + CALLS).into_iter().map(make_key).collect();
    let (earlier, requests) = keys.split_at(4 * CAPACITY);
    request(&cache, earlier);
    assert_eq!(counted(&mut || request(&cache, requests)), CALLS, "a new key hit");
    assert!(cache.len().abs_diff(CAPACITY) <= CAPACITY / 100, "the cache is not just full");
}

#[inline(never)]
fn get_then_insert(cache: &Cache, keys: &[u64]) -> usize {
    let mut misses = 0;
    for &key in keys {
        if black_box(cache.get(&key)).is_none() {
            cache.insert(key, key);
            misses += 1;
        }
    }
    misses
}

/// A cache whose `count` keys are all past their TTL and inside their revalidation window.
fn stale(count: usize) -> (Cache, Vec<u64>) {
    let clock = MockClock::new();
    // With jitter, no instant is inside every key's window of 10 s, so this one is longer.
    let builder =
        settings::recommended(2 * count as u64).stale_while_revalidate(Duration::from_secs(60));
    let (cache, keys) = (build(builder, clock.clone()), distinct_keys(count));
    load(&cache, &keys.repeat(4));
    clock.advance(Duration::from_secs(70));
    (cache, keys)
}

fn refresh() {
    let (cache, keys) = stale(CALLS);
    assert_eq!(counted(&mut || load(&cache, &keys)), CALLS, "a stale key was not reloaded");
}

fn stale_hit() {
    let (cache, keys) = stale(1024);
    let leases: Vec<_> = keys.iter().map(|key| cache.claim(key)).collect();
    assert!(leases.iter().all(|claim| matches!(claim, Claim::Lease(_))));
    let requests = keys.repeat(CALLS / keys.len());
    assert_eq!(counted(&mut || load(&cache, &requests)), 0, "a leased key was loaded again");
}

fn main() {
    // Jitter draws from this generator.
    fastrand::seed(0);
    let Some(case) = env::args().nth(1) else {
        return eprintln!("nothing counted: use .ci/instructions");
    };
    match case.as_str() {
        "hit" => hit(load),
        "miss" => miss(u64::from, load),
        "overwrite" => overwrite(),
        "async-hit" => hit(load_async),
        "async-miss" => miss(u64::from, load_async),
        "text-miss" => miss(|number| format!("session:{number:016x}"), load_text),
        "stale-hit" => stale_hit(),
        "refresh" => refresh(),
        "churn" => miss(u64::from, get_then_insert),
        _ => panic!("no case is named {case:?}: run this program through .ci/instructions"),
    }
    println!("{CALLS}");
}
