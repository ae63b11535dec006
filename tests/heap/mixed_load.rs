//! Every kind of call in real time, with loaders that hang, fail, panic and are cancelled.

use std::future::pending;
use std::panic::{catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use futures::FutureExt;
use futures::executor::block_on;
use herdless::{Cache, Item, LoadError, LoadOptions, Loader, LoadingCache};

use crate::{Gauge, MEBIBYTE};

const CALLERS: usize = 6;
const CAPACITY: u64 = 2_000;
const LEASE: Duration = Duration::from_millis(5);
const HANG: Duration = Duration::from_millis(40);
const TICK: Duration = Duration::from_millis(100);
/// Counted in ticks, so that suspending the whole process is no failure.
const LONGEST_CALL: u64 = 100;

/// Its key, over and over.
type Value = Vec<u64>;
type Loading = LoadingCache<u64, Value, String>;

struct PlannedPanic;

fn value(key: u64) -> Value {
    vec![key; 1 + key as usize % 32]
}

fn backend(key: u64) -> Result<Item<Value>, String> {
    match fastrand::u16(..1_000) {
        0 => thread::sleep(HANG),
        1..4 => resume_unwind(Box::new(PlannedPanic)),
        4..100 => return Err(format!("no {key}")),
        _ => {}
    }
    Ok(value(key).into())
}

fn build() -> Loading {
    let millis = Duration::from_millis;
    let loader = Loader::blocking(|key, _| backend(*key)).timeout(HANG / 2);
    Cache::builder(CAPACITY)
        .ttl(millis(200))
        .jitter(0.2)
        .refresh_ahead(0.1)
        .stale_while_revalidate(millis(100))
        .stale_if_error(millis(300))
        .lease(LEASE)
        .backoff(millis(2), millis(50))
        .max_concurrent_loads(4)
        // No timeout rescues a caller that is stuck in the queue.
        .wait_timeout(Duration::MAX)
        .build_loading(loader.on_failure(|_, _| ()))
        .unwrap()
}

fn call(loading: &Loading, rng: &mut Rng) {
    let (cache, options) = (loading.cache(), LoadOptions::new());
    // Hot keys, warm keys, and keys that never come again.
    let keys = rng.choice([8, CAPACITY, u64::MAX]).unwrap();
    let key = rng.u64(..keys);
    let answer = match rng.u16(..1_000) {
        0..300 => cache.get(&key).map(Ok),
        300..400 => return cache.insert(key, value(key)),
        400..450 => cache.remove(&key).map(Ok),
        450..480 => cache.mark_stale(&key).then(|| loading.get(&key)),
        480..500 => return loading.refresh(&key),
        500..600 => Some(loading.get(&key)),
        // Cancelled as a caller of the cache's loader, and as a loader itself.
        600..650 => loading.get_async(&key).now_or_never(),
        650..700 => cache.get_or_load_async(&key, pending).now_or_never(),
        700 => {
            let hung = cache.get_or_load_with_async(&key, options.timeout(HANG), |_| pending());
            Some(block_on(hung).map(|served| served.value))
        }
        _ => match catch_unwind(|| cache.get_or_load_with(&key, options, |_| backend(key))) {
            Ok(answer) => Some(answer.map(|served| served.value)),
            Err(panic) => return assert!(panic.is::<PlannedPanic>()),
        },
    };
    match answer {
        Some(Ok(got)) => assert_eq!(got, value(key)),
        Some(Err(LoadError::Failed(error))) => assert_eq!(*error, format!("no {key}")),
        Some(Err(error)) => assert_ne!(error, LoadError::Recursive),
        None => {}
    }
}

/// Returns the heap's size at each tick.
fn soak(ticks: usize) -> Vec<usize> {
    let mut samples = Vec::with_capacity(ticks);
    let (gauge, loading) = (Gauge::new(), build());
    let (stop, calls) = (AtomicBool::new(false), <[AtomicU64; CALLERS]>::default());
    let mut longest = 0;
    thread::scope(|scope| {
        let callers = std::array::from_fn::<_, CALLERS, _>(|index| {
            let (loading, stop, calls) = (&loading, &stop, &calls[index]);
            scope.spawn(move || {
                let mut rng = Rng::with_seed(index as u64);
                while !stop.load(Ordering::Relaxed) {
                    call(loading, &mut rng);
                    calls.fetch_add(1, Ordering::Relaxed);
                }
            })
        });
        let mut last_seen = [(0, 0); CALLERS];
        while !callers.iter().all(|caller| caller.is_finished()) {
            thread::sleep(TICK);
            if samples.len() < ticks {
                samples.push(gauge.bytes());
            }
            stop.store(samples.len() == ticks, Ordering::Relaxed);
            for (index, (seen, still_for)) in last_seen.iter_mut().enumerate() {
                let now = calls[index].load(Ordering::Relaxed);
                let is_still = std::mem::replace(seen, now) == now && !callers[index].is_finished();
                *still_for = if is_still { *still_for + 1 } else { 0 };
                longest = longest.max(*still_for);
            }
            if longest > LONGEST_CALL {
                // A panic would wait here for the stuck thread.
                eprintln!("a caller is stuck: {:?}", loading.cache().stats());
                std::process::abort();
            }
        }
    });

    let (cache, calls) = (loading.cache(), calls.map(AtomicU64::into_inner).iter().sum::<u64>());
    let stats = cache.stats();
    println!("{calls} calls, none longer than {:?}: {stats:?}", TICK * (longest + 1) as u32);
    assert!(stats.load_failures > 0 && stats.loads > stats.load_failures);
    let is_empty = (0..LONGEST_CALL).any(|_| {
        thread::sleep(TICK);
        cache.maintain();
        cache.is_empty() && cache.stats().loads_in_flight == 0
    });
    assert!(is_empty, "values or loads are left: {cache:?}, {:?}", cache.stats());
    println!("once everything has expired: {} bytes", gauge.bytes());
    assert!(gauge.bytes() < MEBIBYTE);
    samples
}

#[test]
fn nobody_is_stuck() {
    soak(10);
}

#[test]
#[ignore = "takes ten minutes"]
fn memory_is_flat_for_ten_minutes() {
    const A_MINUTE: usize = 600;
    let mut samples = soak(10 * A_MINUTE);
    let mut medians = Vec::new();
    for minute in samples.chunks_mut(A_MINUTE) {
        minute.sort_unstable();
        println!("median {} bytes, peak {}", minute[A_MINUTE / 2], minute[A_MINUTE - 1]);
        medians.push(minute[A_MINUTE / 2]);
    }
    // The number of values held follows the CPU time that the callers get, so minutes vary.
    let (early, late) = (medians[..3].iter().max().unwrap(), medians[7..].iter().max().unwrap());
    assert!(*late <= early + early / 4, "the heap grew from {early} to {late} bytes");
}
