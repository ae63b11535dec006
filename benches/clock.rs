//! What a hit would cost with each way of telling the time, how long the first `build()` takes,
//! and the longest insert as the table and the index of tags grow.
//!
//! `cargo bench --bench clock`

use std::hint::black_box;
use std::time::{Duration, Instant};

use herdless::{Cache, Clock, Item};

const KEYS: u64 = 100_000;
const REQUESTS: usize = 200_000;
const TURNS: usize = 31;

#[cfg(target_os = "linux")]
fn read_clock(clock: libc::clockid_t) -> Duration {
    let mut time = libc::timespec::default();
    // SAFETY: `time` is valid for the call.
    unsafe { libc::clock_gettime(clock, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

fn median(mut all: Vec<f64>) -> f64 {
    all.sort_by(f64::total_cmp);
    all[all.len() / 2]
}

/// Nanoseconds a hit, with `also` called before each.
#[inline(never)]
fn hits<T>(cache: &Cache<u64, u64>, requests: &[u64], also: impl Fn() -> T) -> f64 {
    let run = || {
        for key in requests {
            black_box(also());
            black_box(cache.get_or_load(key, || Ok::<_, ()>(0)).ok());
        }
    };
    run();
    let start = Instant::now();
    run();
    start.elapsed().as_nanos() as f64 / requests.len() as f64
}

fn compare_clocks() {
    let mut rng = fastrand::Rng::with_seed(0);
    // About Zipf(1).
    let requests: Vec<_> = (0..REQUESTS).map(|_| (KEYS as f64).powf(rng.f64()) as u64).collect();
    let build = |clock| Cache::builder(KEYS).clock(clock).build().unwrap();
    let (coarse, precise, counter) =
        (build(Clock::coarse()), build(Clock::precise()), quanta::Clock::new());
    let fill = |cache: &Cache<_, _>, millis| {
        (0..KEYS).for_each(|key| cache.insert_with_ttl(key, key, Duration::from_millis(millis)));
    };
    let cases: &[(&str, &Cache<_, _>, u64, &dyn Fn(&Cache<_, _>) -> f64)] = &[
        ("the stored tick", &coarse, 60_000, &|it| hits(it, &requests, || ())),
        ("the same, in a TTL's last 250 ms", &coarse, 240, &|it| hits(it, &requests, || ())),
        #[cfg(target_os = "linux")]
        ("and the kernel's coarse clock", &coarse, 60_000, &|it| {
            hits(it, &requests, || read_clock(libc::CLOCK_MONOTONIC_COARSE).subsec_nanos())
        }),
        ("and the processor's counter", &coarse, 60_000, &|it| {
            hits(it, &requests, || counter.raw())
        }),
        ("and the system's clock", &coarse, 60_000, &|it| hits(it, &requests, Instant::now)),
        ("Clock::precise()", &precise, 60_000, &|it| hits(it, &requests, || ())),
    ];
    let turn = |_| {
        let time = |(_, cache, ttl, run): &(_, _, _, &dyn Fn(&Cache<_, _>) -> f64)| {
            fill(*cache, *ttl);
            run(*cache)
        };
        cases.iter().map(time).collect::<Vec<_>>()
    };
    let turns: Vec<_> = (0..TURNS).map(turn).collect();
    for (index, (name, ..)) in cases.iter().enumerate() {
        let nanos = median(turns.iter().map(|turn| turn[index]).collect());
        let ratio = median(turns.iter().map(|turn| turn[index] / turn[0]).collect());
        println!("a hit with {name}: {nanos:.1} ns, {ratio:.2} times the first");
    }
}

/// By the thread's processor time, so that being descheduled does not count.
#[cfg(target_os = "linux")]
fn longest_inserts() {
    type Case = (&'static str, u64, fn(u64) -> Cache<u64, u64>, fn(u64) -> Item<u64>);
    let weighted = |keys| Cache::builder(keys * 100).weigher(|_, _| 100).build().unwrap();
    let enlarged = |keys| {
        let cache = Cache::new(1_000);
        cache.set_capacity(keys);
        cache
    };
    let cases: [Case; 7] = [
        ("no tag", 250_000, Cache::new, Item::new),
        ("a tag of its own", 250_000, Cache::new, |key| Item::new(key).tag(key.to_string())),
        ("one shared tag", 250_000, Cache::new, |key| Item::new(key).tag("all")),
        ("that capacity", 1_000_000, Cache::new, Item::new),
        ("a capacity raised from 1,000", 1_000_000, enlarged, Item::new),
        ("no weigher", 10_000_000, Cache::new, Item::new),
        ("a weigher", 10_000_000, weighted, Item::new),
    ];
    for (name, keys, build, item) in cases {
        let run = |_| {
            let cache = build(keys);
            let insert = |key| {
                let (item, start) = (item(key), read_clock(libc::CLOCK_THREAD_CPUTIME_ID));
                cache.insert_item(key, item);
                read_clock(libc::CLOCK_THREAD_CPUTIME_ID) - start
            };
            (0..keys).map(insert).max().unwrap().as_secs_f64() * 1e3
        };
        let longest = median((0..3).map(run).collect());
        println!("the longest of {keys} inserts with {name}: {longest:.2} ms");
    }
}

fn main() {
    let start = Instant::now();
    let _first = Cache::<u64, u64>::new(100);
    println!("the first build: {:.2?}", start.elapsed());
    compare_clocks();
    #[cfg(target_os = "linux")]
    longest_inserts();
}
