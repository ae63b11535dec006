//! Traces through each cache's loading call, with the caches taking turns at each segment.

use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::Context;
use crate::common::driver::{Entrant, Op, hasher};
use crate::common::figures::Figure;
use crate::common::paired::{on_threads, ratios};
use crate::common::quick::OWN_HASHER;
use crate::common::workload::threads_label;
use crate::jobs::{Job, ROUNDS};
use crate::roster::{HERDLESS, MOKA, SCC};
use crate::trace_file::Columns;

/// The first word of the rows that count loads.
pub const LOADS: &str = "loads";
pub const ALL_TRACES: &str = "all traces";

const REQUESTS: usize = 1 << 19;
/// The requests of one turn.
const SEGMENT: usize = 1 << 16;
/// Requests that a thread takes at a time: few, so that threads keep close to the trace's order.
const BATCH: usize = 128;
/// What a load takes, in µs, and the processes for that. A slow loader steadies the figures.
const LOADERS: [(u64, usize); 2] = [(0, ROUNDS), (2, 1)];

/// What one cache did with a whole trace.
#[derive(Clone, Copy, Default)]
pub struct Outcome {
    /// Summed over the threads.
    pub busy: Duration,
    pub loads: usize,
}

pub fn row(trace: &str, micros: u64, threads: usize) -> String {
    format!("{trace}, {micros} µs, {}", threads_label(threads))
}

pub fn plan(context: &Context) -> Result<Vec<Job>> {
    let mut jobs = Vec::new();
    for (micros, rounds) in LOADERS {
        for source in context.traces(Columns::Key)? {
            let entrants = context.paired(|name| matches!(name, HERDLESS | MOKA | SCC));
            let thread_counts = context.options.threads_or(&[2]);
            jobs.push(Job::new(&source.name.clone(), rounds, move |seed| {
                let trace = source.load(REQUESTS)?;
                let measure = |&threads: &usize| {
                    // A power of two, because scc rounds its capacity up to one.
                    let capacity = (trace.distinct_keys / 20).max(256).next_power_of_two();
                    let op = Op::Load(Duration::from_micros(micros));
                    let outcomes = replay(&entrants, &trace.keys, capacity, op, threads, seed);
                    let row = row(&source.name, micros, threads);
                    let requests = trace.keys.len() as f64;
                    let (mut rates, mut loads) = (Vec::new(), Vec::new());
                    for (Entrant { name, .. }, outcome) in entrants.iter().zip(outcomes) {
                        let seconds = outcome.busy.as_secs_f64() / threads as f64;
                        rates.push((*name, vec![requests / seconds]));
                        if micros != 0 && *name != OWN_HASHER {
                            let percent = 100.0 * outcome.loads as f64 / requests;
                            loads.push(Figure::new(&format!("{LOADS} {row}"), name, percent));
                        }
                    }
                    [loads, ratios(&row, &rates)].concat()
                };
                Ok(thread_counts.iter().flat_map(measure).collect())
            }));
        }
    }
    Ok(jobs)
}

/// Sends every request to every cache, starting from empty ones.
pub fn replay(
    entrants: &[Entrant],
    requests: &[u64],
    capacity: usize,
    op: Op,
    threads: usize,
    seed: u64,
) -> Vec<Outcome> {
    let build = |entrant: &Entrant| (entrant.numbers)(capacity, hasher(seed), op);
    let caches: Vec<_> = entrants.iter().map(build).collect();
    let mut turns = Vec::new();
    for (number, segment) in requests.chunks(SEGMENT).enumerate() {
        // Odd turns run backwards, so that no cache always follows the same neighbour.
        let index = |step| if number % 2 == 0 { step } else { caches.len() - 1 - step };
        turns.extend((0..caches.len()).map(|step| (index(step), segment, AtomicUsize::new(0))));
    }
    let ready = Barrier::new(threads);
    let by_thread = on_threads(0..threads, |_| {
        let mut outcomes = vec![Outcome::default(); caches.len()];
        for (index, segment, next_batch) in &turns {
            ready.wait();
            let (start, mut loads) = (Instant::now(), 0);
            // Relaxed: the counter only shares out the batches.
            while let Some(batch) = segment.chunks(BATCH).nth(next_batch.fetch_add(1, Relaxed)) {
                loads += caches[*index].run(op, batch);
            }
            outcomes[*index].busy += start.elapsed();
            outcomes[*index].loads += loads;
        }
        outcomes
    });
    let total = |index: usize| Outcome {
        busy: by_thread.iter().map(|outcomes| outcomes[index].busy).sum(),
        loads: by_thread.iter().map(|outcomes| outcomes[index].loads).sum(),
    };
    (0..caches.len()).map(total).collect()
}

/// Adds rows for all traces together: the geometric mean of speeds, and the plain mean of loads.
pub fn with_means(mut figures: Vec<Figure>) -> Vec<Figure> {
    let mut cells = indexmap::IndexMap::<_, Vec<f64>>::new();
    for Figure { row, column, value } in &figures {
        let mut words: Vec<_> = row.rsplitn(3, ", ").take(2).collect();
        words.reverse();
        let counts_loads = row.starts_with(&format!("{LOADS} "));
        cells.entry((counts_loads, words.join(", "), column.clone())).or_default().push(*value);
    }
    for ((counts_loads, case, column), values) in cells {
        let count = values.len() as f64;
        figures.push(if counts_loads {
            let mean = values.iter().sum::<f64>() / count;
            Figure::new(&format!("{LOADS} {ALL_TRACES}, {case}"), &column, mean)
        } else {
            let mean = values.iter().product::<f64>().powf(count.recip());
            Figure::new(&format!("{ALL_TRACES}, {case}"), &column, mean)
        });
    }
    figures
}
