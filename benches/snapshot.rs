//! How long a million entries take to save and to restore, and how many loads a restart costs.
//!
//! `cargo bench --features snapshot --bench snapshot [time] [loads]`

use std::hash::Hash;
use std::sync::Arc;
use std::time::{Duration, Instant};

use herdless::{Cache, Restore};
use serde::Serialize;
use serde::de::DeserializeOwned;

const ENTRIES: u64 = 1_000_000;
const RUNS: usize = 3;

fn recommended<K: Hash + Eq + Send + Sync + 'static, V: Send + Sync + 'static>(
    capacity: u64,
) -> Cache<K, V> {
    let builder = Cache::builder(capacity).ttl(Duration::from_secs(600)).jitter(0.1);
    let builder = builder.stale_while_revalidate(Duration::from_secs(10));
    builder.stale_if_error(Duration::from_secs(600)).build().unwrap()
}

fn median<T: PartialOrd + Copy>(mut runs: [T; RUNS]) -> T {
    runs.sort_by(|a, b| a.partial_cmp(b).unwrap());
    runs[RUNS / 2]
}

fn time<K, V>(name: &str, pair: fn(u64) -> (K, V))
where
    K: Hash + Eq + Serialize + DeserializeOwned + Send + Sync + 'static,
    V: Serialize + DeserializeOwned + Send + Sync + 'static,
{
    let (cache, folder) = (recommended(ENTRIES), tempfile::tempdir().unwrap());
    (0..ENTRIES).map(pair).for_each(|(key, value)| cache.insert(key, value));
    let path = folder.path().join("snapshot");
    let timed = |work: &dyn Fn() -> std::io::Result<usize>| {
        let start = Instant::now();
        assert_eq!(work().unwrap() as u64, ENTRIES);
        start.elapsed()
    };
    let save = median([(); RUNS].map(|()| timed(&|| cache.save_to_file(&path))));
    let restore = median([(); RUNS].map(|()| {
        let empty = recommended::<K, V>(ENTRIES);
        timed(&|| empty.restore_from_file(&path, Restore::AsSaved))
    }));
    let megabytes = path.metadata().unwrap().len() / 1_000_000;
    println!("{name}: save {save:.2?}, restore {restore:.2?}, {megabytes} MB");
}

/// The loads of a restarted and of an empty cache, as multiples of those of one that kept running,
/// over the first requests after the restart.
fn loads(capacity: u64, keys: f64) {
    let count = |cache: &Cache<u64, u64>, seed, requests| {
        let (mut rng, before) = (fastrand::Rng::with_seed(seed), cache.stats().loads);
        for _ in 0..requests {
            // About Zipf(1).
            let key = keys.powf(rng.f64()) as u64;
            cache.get_or_load(&key, || Ok::<_, ()>(key)).unwrap();
        }
        (cache.stats().loads - before) as f64
    };
    let (running, restarted, mut snapshot) =
        (recommended(capacity), recommended(capacity), Vec::new());
    count(&running, 0, 50 * capacity);
    running.save(&mut snapshot).unwrap();
    restarted.restore(&snapshot[..], Restore::AsSaved).unwrap();
    let (caches, mut totals, mut done) = ([running, restarted, recommended(capacity)], [0.0; 3], 0);
    for span in [1, 3, 10, 30] {
        let requests = (span - std::mem::replace(&mut done, span)) * capacity;
        totals.iter_mut().zip(&caches).for_each(|(total, it)| *total += count(it, span, requests));
        let [_, restarted, empty] = totals.map(|total| total / totals[0]);
        let requests = span * capacity;
        println!(
            "{capacity} of {keys} keys, {requests} requests: restarted {restarted:.3}, empty {empty:.3}"
        );
    }
}

fn main() {
    let words: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let wants = |part| words.is_empty() || words.iter().any(|word| word == part);
    if wants("time") {
        time("u64", |number| (number, number));
        time("text", |number| {
            (format!("user:{number:019}"), Arc::<str>::from(format!("{number:064}")))
        });
    }
    if wants("loads") {
        loads(10_000, 1e5);
        loads(100_000, 1e6);
    }
}
