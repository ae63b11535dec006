//! Heap bytes: of a cache when empty, full and churned, and at the peak of heavy loading.

use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::Context;
use crate::common::driver::{Entrant, Op, hasher};
use crate::common::figures::{Figure, grouped};
use crate::common::keys;
use crate::common::paired::on_threads;
use crate::common::workload::threads_label;
use crate::jobs::{Job, ROUNDS};
use crate::roster::{FOYER, HERDLESS, MOKA, QUICK_CACHE, TINYUFO, is_bounded};
use crate::table::cores;
use crate::weighted::{Blob, Setup, WeightedEntrant};

/// Tables grow in steps, so one capacity alone could flatter any of them.
const CAPACITIES: [usize; 3] = [65_536, 100_000, 150_000];

pub const PEAK_THREADS: [usize; 3] = [1, 8, 64];
const MB: u32 = 1_000_000;
const PEAK_LOADS: usize = 3_200;

pub fn plan(context: &Context, allocated: fn() -> usize) -> Vec<Job> {
    let entrants = context.entrants(|_| true);
    let mut jobs = Vec::new();
    for &entrant in &entrants {
        for capacity in CAPACITIES {
            let measure = move |seed| Ok(per_entry(entrant, capacity, allocated, seed));
            jobs.push(Job::new("entry", 1, measure));
        }
    }
    for entrant in entrants {
        jobs.push(Job::new("empty", 1, move |seed| {
            let build = || (entrant.numbers)(10_000, hasher(seed), Op::LOAD);
            // The first cache pays for what the process shares.
            let _first = build();
            let before = allocated();
            let _second = build();
            let bytes = allocated() as f64 - before as f64;
            Ok(vec![Figure::new("empty cache of capacity 10,000", entrant.name, bytes)])
        }));
    }
    jobs
}

fn per_entry(
    entrant: Entrant,
    capacity: usize,
    allocated: fn() -> usize,
    seed: u64,
) -> Vec<Figure> {
    let all = keys::shuffled(6 * capacity, seed);
    let churn = keys::uniform(all.len(), 8 * capacity, seed);
    let before = allocated();
    let cache = (entrant.numbers)(capacity, hasher(seed), Op::LOAD);
    let figure = |state: &str, possible: &[u64]| {
        cache.settle();
        let bytes = allocated() as f64 - before as f64;
        // Some caches hold more or fewer entries than their capacity.
        let held = possible.len() - cache.run(Op::Get, possible);
        let row = format!("entry, {state}, capacity {}", grouped(capacity));
        Figure::new(&row, entrant.name, bytes / held as f64)
    };
    cache.run(Op::LOAD, &all[..capacity]);
    let mut figures = vec![figure("full", &all[..capacity])];
    if is_bounded(entrant.name) {
        cache.run(Op::LOAD, &churn);
        figures.push(figure("churned", &all));
    }
    figures
}

pub fn peak_row(threads: usize) -> String {
    format!("peak, {}", threads_label(threads))
}

pub fn plan_peak(context: &Context, allocated: fn() -> usize) -> Vec<Job> {
    let mut jobs = Vec::new();
    for threads in context.options.threads_or(&PEAK_THREADS) {
        for entrant in context.weighted(&[HERDLESS, QUICK_CACHE, MOKA, FOYER, TINYUFO]) {
            jobs.push(Job::new("peak", ROUNDS, move |seed| {
                let megabytes = peak(entrant, threads, allocated, seed) as f64 / f64::from(MB);
                Ok(vec![Figure::new(&peak_row(threads), entrant.name, megabytes)])
            }));
        }
    }
    jobs
}

/// The most heap in use while threads load new values of 1 MB into a cache of 100 MB.
fn peak(entrant: WeightedEntrant, threads: usize, allocated: fn() -> usize, seed: u64) -> usize {
    let before = allocated();
    let (capacity, mean_weight) = (100 * u64::from(MB), MB.into());
    let cache =
        (entrant.build)(Setup { capacity, mean_weight, cores: cores(), hasher: hasher(seed) });
    let (ready, most) = (Barrier::new(threads), AtomicUsize::new(0));
    let loader = || {
        let value = Blob::filled(MB);
        // The heap only grows by much just here. Relaxed: the threads are joined before the read.
        most.fetch_max(allocated(), Relaxed);
        value
    };
    on_threads(0..threads, |thread| {
        ready.wait();
        (thread..PEAK_LOADS).step_by(threads).for_each(|rank| cache.load(keys::key(rank), &loader));
    });
    most.into_inner() - before
}
