//! Costs beside the operations themselves: creating a cache, idling, and long probe sequences.

use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use cpu_time::{ProcessTime, ThreadTime};

use crate::common::driver::{Entrant, Op, hasher};
use crate::common::figures::Figure;
use crate::common::keys;
use crate::jobs::{Job, ROUNDS};
use crate::roster::HERDLESS;
use crate::{Context, ProbeLengths};

pub const IDLE_WITH_CACHES: &str = "idle with 1,000 caches, % of a core";
pub const IDLE_WITH_NONE: &str = "idle with none, % of a core";

const CAPACITY: usize = 10_000;

pub fn plan(context: &Context, probe_lengths: fn(usize, usize) -> [ProbeLengths; 2]) -> Vec<Job> {
    let mut jobs = Vec::new();
    for entrant in context.entrants(|_| true) {
        jobs.push(Job::new("create", ROUNDS, move |seed| Ok(create(entrant, seed))));
    }
    for entrant in context.entrants(|name| name == HERDLESS) {
        jobs.push(Job::new("idle", 1, move |seed| idle(entrant, seed)));
        jobs.push(Job::new("probe", 1, move |_| {
            let [full, churned] = probe_lengths(100_000, 100);
            Ok(vec![
                Figure::new("probe of a hit, full, buckets", HERDLESS, full.hit),
                Figure::new("probe of a hit, churned, buckets", HERDLESS, churned.hit),
                Figure::new("probe of a miss, full, buckets", HERDLESS, full.miss),
                Figure::new("probe of a miss, churned, buckets", HERDLESS, churned.miss),
            ])
        }));
    }
    jobs
}

fn create(entrant: Entrant, seed: u64) -> Vec<Figure> {
    const REPEATS: u32 = 200;
    let figure = |row, time: Duration| Figure::new(row, entrant.name, time.as_secs_f64() * 1e6);
    let hasher = hasher(seed);
    let build = || black_box((entrant.numbers)(CAPACITY, hasher.clone(), Op::LOAD));
    let start = Instant::now();
    let _first = build();
    let first = start.elapsed();
    let start = Instant::now();
    for _ in 0..REPEATS {
        drop(build());
    }
    let later = start.elapsed() / REPEATS;
    vec![figure("create the first cache, µs", first), figure("create and drop another, µs", later)]
}

fn idle(entrant: Entrant, seed: u64) -> Result<Vec<Figure>> {
    let keys = keys::shuffled(100, seed);
    let build = |_| (entrant.numbers)(CAPACITY, hasher(seed), Op::LOAD);
    let caches: Vec<_> = (0..1_000).map(build).collect();
    for cache in &caches {
        cache.run(Op::LOAD, &keys);
    }
    let with_caches = Figure::new(IDLE_WITH_CACHES, entrant.name, background_percent()?);
    drop(caches);
    Ok(vec![with_caches, Figure::new(IDLE_WITH_NONE, entrant.name, background_percent()?)])
}

/// The share of a core that the other threads use while this one sleeps.
fn background_percent() -> Result<f64> {
    thread::sleep(Duration::from_millis(1500));
    // This thread's span encloses the process's, so reading the clocks is not charged to the others.
    let (wall, own, all) = (Instant::now(), ThreadTime::try_now()?, ProcessTime::try_now()?);
    thread::sleep(Duration::from_secs(3));
    let others = all.try_elapsed()?.saturating_sub(own.try_elapsed()?);
    Ok(100.0 * others.div_duration_f64(wall.elapsed()))
}
