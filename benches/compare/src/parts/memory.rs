//! Heap bytes of a cache when empty, full and churned.

use anyhow::Result;

use crate::Context;
use crate::common::driver::{Op, hasher};
use crate::common::keys;
use crate::jobs::{Figures, Job};
use crate::roster::{Entrant, is_bounded};
use crate::table::grouped;

/// Tables grow in steps, so one capacity alone could flatter any of them.
const CAPACITIES: [usize; 3] = [65_536, 100_000, 150_000];

pub fn plan(context: &Context, allocated: fn() -> usize) -> Vec<Job> {
    let mut jobs = Vec::new();
    for &entrant in &context.entrants {
        for capacity in CAPACITIES {
            let measure = Box::new(move |seed| per_entry(entrant, capacity, allocated, seed));
            jobs.push(Job { cache: entrant.name, workload: "entry", rounds: 1, measure });
        }
    }
    for &entrant in &context.entrants {
        let measure = Box::new(move |seed| {
            // The first cache pays for what the process shares.
            let _first = (entrant.numbers)(10_000, hasher(seed));
            let before = allocated();
            let _second = (entrant.numbers)(10_000, hasher(seed));
            let bytes = allocated() as f64 - before as f64;
            Ok(vec![("empty cache of capacity 10,000".to_owned(), bytes)])
        });
        jobs.push(Job { cache: entrant.name, workload: "empty", rounds: 1, measure });
    }
    jobs
}

fn per_entry(
    entrant: Entrant,
    capacity: usize,
    allocated: fn() -> usize,
    seed: u64,
) -> Result<Figures> {
    let all = keys::shuffled(6 * capacity, seed);
    let churn = keys::uniform(all.len(), 8 * capacity, seed);
    let before = allocated();
    let cache = (entrant.numbers)(capacity, hasher(seed));
    let figure = |state: &str, possible: &[u64]| {
        cache.settle();
        let bytes = allocated() as f64 - before as f64;
        // Some caches hold more or fewer entries than their capacity.
        let held = possible.len() - cache.run(Op::Get, possible);
        (format!("entry, {state}, capacity {}", grouped(capacity)), bytes / held as f64)
    };
    cache.run(Op::Insert, &all[..capacity]);
    let mut figures = vec![figure("full", &all[..capacity])];
    if is_bounded(entrant.name) {
        cache.run(Op::GetThenInsert, &churn);
        figures.push(figure("churned", &all));
    }
    Ok(figures)
}
