//! Costs beside the operations themselves: creating a cache, idling, and long probe sequences.

use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use cpu_time::{ProcessTime, ThreadTime};

use crate::common::driver::{Build, Op, hasher};
use crate::common::keys;
use crate::jobs::{Figures, Job};
use crate::roster::HERDLESS;
use crate::{Context, ProbeLengths};

pub const IDLE_WITH_CACHES: &str = "idle with 1,000 caches, % of a core";
pub const IDLE_WITH_NONE: &str = "idle with none, % of a core";

const CAPACITY: usize = 10_000;

pub fn plan(context: &Context, probe_lengths: fn(usize, usize) -> [ProbeLengths; 2]) -> Vec<Job> {
    let mut jobs = Vec::new();
    for &entrant in &context.entrants {
        let measure = Box::new(move |seed| Ok(create(entrant.numbers, seed)));
        jobs.push(Job { cache: entrant.name, workload: "create", rounds: 5, measure });
    }
    for &entrant in context.entrants.iter().filter(|entrant| entrant.name == HERDLESS) {
        let measure = Box::new(move |seed| idle(entrant.numbers, seed));
        jobs.push(Job { cache: HERDLESS, workload: "idle", rounds: 1, measure });
    }
    let measure = Box::new(move |_| {
        let [full, churned] = probe_lengths(100_000, 100);
        Ok(vec![
            ("probe of a hit, full, buckets".to_owned(), full.hit),
            ("probe of a hit, churned, buckets".to_owned(), churned.hit),
            ("probe of a miss, full, buckets".to_owned(), full.miss),
            ("probe of a miss, churned, buckets".to_owned(), churned.miss),
        ])
    });
    jobs.push(Job { cache: HERDLESS, workload: "probe", rounds: 1, measure });
    jobs
}

fn create(build: Build<u64>, seed: u64) -> Figures {
    const REPEATS: u32 = 200;
    let micros = |time: Duration| time.as_secs_f64() * 1e6;
    let hasher = hasher(seed);
    let start = Instant::now();
    let _first = black_box(build(CAPACITY, hasher.clone()));
    let first = start.elapsed();
    let start = Instant::now();
    for _ in 0..REPEATS {
        drop(black_box(build(CAPACITY, hasher.clone())));
    }
    let later = start.elapsed() / REPEATS;
    vec![
        ("create the first cache, µs".to_owned(), micros(first)),
        ("create and drop another, µs".to_owned(), micros(later)),
    ]
}

fn idle(build: Build<u64>, seed: u64) -> Result<Figures> {
    let keys = keys::shuffled(100, seed);
    let caches: Vec<_> = (0..1_000).map(|_| build(CAPACITY, hasher(seed))).collect();
    for cache in &caches {
        cache.run(Op::GetThenInsert, &keys);
    }
    let with_caches = background_percent()?;
    drop(caches);
    let with_none = background_percent()?;
    Ok(vec![(IDLE_WITH_CACHES.to_owned(), with_caches), (IDLE_WITH_NONE.to_owned(), with_none)])
}

/// The share of a core that the other threads use while this one sleeps.
fn background_percent() -> Result<f64> {
    thread::sleep(Duration::from_secs(1));
    // This thread's span encloses the process's, so reading the clocks is not charged to the others.
    let (wall, own, all) = (Instant::now(), ThreadTime::try_now()?, ProcessTime::try_now()?);
    thread::sleep(Duration::from_secs(3));
    let others = all.try_elapsed()?.saturating_sub(own.try_elapsed()?);
    Ok(100.0 * others.div_duration_f64(wall.elapsed()))
}
