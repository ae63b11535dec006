//! Percentiles of single operations, beside busy writers and while a cache fills.

use std::mem::ManuallyDrop;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;

use crate::Context;
use crate::common::driver::{Entrant, Op, hasher};
use crate::common::figures::Figure;
use crate::common::keys::{self, CHUNK, Stream};
use crate::common::paired::Prepared;
use crate::common::workload::OVERWRITE;
use crate::jobs::{Job, ROUNDS};
use crate::roster::{HERDLESS, MOKA, QUICK_CACHE, SCC};

const WRITERS: usize = 3;
const WINDOW: Duration = Duration::from_millis(200);
const FIRST_ENTRIES: usize = 1024;
const GROWN_ENTRIES: usize = 500_000;
const FILLED_ENTRIES: usize = 10_000_000;

pub fn plan(context: &Context) -> Vec<Job> {
    type Measure = fn(Entrant, u64) -> Result<Vec<Figure>>;
    let scenarios: [(_, Measure); 2] = [("writers", beside_writers), ("growth", during_growth)];
    let mut jobs = Vec::new();
    for (workload, measure) in scenarios {
        for entrant in context.entrants(|name| matches!(name, HERDLESS | QUICK_CACHE | MOKA | SCC))
        {
            jobs.push(Job::new(workload, ROUNDS, move |seed| measure(entrant, seed)));
        }
    }
    for entrant in context.entrants(|name| matches!(name, HERDLESS | QUICK_CACHE | MOKA)) {
        // moka takes as long as all the rest of this part.
        let rounds = if entrant.name == MOKA { 1 } else { ROUNDS };
        jobs.push(Job::new("fill", rounds, move |seed| Ok(while_filling(entrant, seed))));
    }
    jobs
}

/// Times are collected a chunk at a time, so the histogram stays out of the timed loop.
struct Recorder {
    histogram: Histogram<u64>,
    times: Vec<Duration>,
}

impl Recorder {
    fn new() -> Self {
        let histogram = Histogram::new(3).expect("three digits are allowed");
        Self { histogram, times: vec![Duration::ZERO; CHUNK] }
    }

    fn record<T>(&mut self, keys: &[u64], time: impl FnOnce(&[u64], &mut [Duration]) -> T) -> T {
        let outcome = time(keys, &mut self.times);
        for time in &self.times[..keys.len()] {
            self.histogram += time.as_nanos() as u64;
        }
        outcome
    }

    fn figures(&self, name: &str, cache: &str) -> Vec<Figure> {
        let quantiles =
            [("p50", 0.5), ("p99", 0.99), ("p99.9", 0.999), ("p99.99", 0.9999), ("max", 1.0)];
        let figure = |(label, quantile)| {
            let nanos = self.histogram.value_at_quantile(quantile) as f64;
            Figure::new(&format!("{name} {label}"), cache, nanos)
        };
        quantiles.map(figure).to_vec()
    }
}

/// Tells other threads to stop, even if this one panics.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        // Relaxed: the flag carries no data.
        self.0.store(true, Relaxed);
    }
}

/// One thread times reads, then writes, while three others overwrite the same keys.
fn beside_writers(entrant: Entrant, seed: u64) -> Result<Vec<Figure>> {
    let Entrant { name, numbers: build, .. } = entrant;
    let mut prepared = OVERWRITE.prepare(&[(name, build)], WRITERS + 1, seed)?;
    let Prepared { cache, mut streams, .. } = prepared.remove(0);
    let cache = ManuallyDrop::new(cache);
    let mut timed = streams.remove(0);
    let (ready, stop) = (Barrier::new(WRITERS + 1), AtomicBool::new(false));
    let (mut reads, mut writes, mut misses) = (Recorder::new(), Recorder::new(), 0);
    thread::scope(|scope| {
        for stream in &mut streams {
            scope.spawn(|| {
                ready.wait();
                while !stop.load(Relaxed) {
                    cache.run(Op::Insert, stream.next_chunk());
                }
            });
        }
        let _stop = StopOnDrop(&stop);
        ready.wait();
        let start = Instant::now();
        while start.elapsed() < WINDOW {
            misses += reads.record(timed.next_chunk(), |keys, times| cache.time_gets(keys, times));
        }
        let start = Instant::now();
        while start.elapsed() < WINDOW {
            writes.record(timed.next_chunk(), |keys, times| cache.time_inserts(keys, times));
        }
    });
    ensure!(misses == 0, "{misses} reads of resident keys missed");
    Ok([reads.figures("writers, read", name), writes.figures("writers, write", name)].concat())
}

/// One thread times the inserts that fill a cache, and another times reads of its first entries.
fn during_growth(entrant: Entrant, seed: u64) -> Result<Vec<Figure>> {
    let Entrant { name, numbers: build, .. } = entrant;
    let cache = ManuallyDrop::new(build(4 * GROWN_ENTRIES, hasher(seed), Op::Insert));
    let keys = keys::shuffled(GROWN_ENTRIES, seed);
    let (first, rest) = keys.split_at(FIRST_ENTRIES);
    cache.run(Op::Insert, first);
    let mut timed = Stream::repeated(first.to_vec());
    let (ready, stop) = (Barrier::new(2), AtomicBool::new(false));
    let (mut reads, mut writes, mut misses) = (Recorder::new(), Recorder::new(), 0);
    thread::scope(|scope| {
        scope.spawn(|| {
            ready.wait();
            while !stop.load(Relaxed) {
                misses +=
                    reads.record(timed.next_chunk(), |keys, times| cache.time_gets(keys, times));
            }
        });
        let _stop = StopOnDrop(&stop);
        ready.wait();
        for chunk in rest.chunks(CHUNK) {
            writes.record(chunk, |keys, times| cache.time_inserts(keys, times));
        }
    });
    ensure!(misses == 0, "{misses} reads of resident keys missed");
    Ok([reads.figures("growth, read", name), writes.figures("growth, write", name)].concat())
}

/// One thread times the inserts that fill a large cache.
fn while_filling(entrant: Entrant, seed: u64) -> Vec<Figure> {
    let cache = ManuallyDrop::new((entrant.numbers)(FILLED_ENTRIES, hasher(seed), Op::Insert));
    let mut writes = Recorder::new();
    for first in (0..FILLED_ENTRIES).step_by(CHUNK) {
        let chunk: Vec<u64> = (first..FILLED_ENTRIES.min(first + CHUNK)).map(keys::key).collect();
        writes.record(&chunk, |keys, times| cache.time_inserts(keys, times));
    }
    writes.figures("fill, write", entrant.name)
}
