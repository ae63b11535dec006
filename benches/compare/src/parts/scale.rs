//! The cost of an operation as the table outgrows the processor's caches.

use std::mem::ManuallyDrop;
use std::time::Duration;

use anyhow::Result;

use super::throughput::{rate, row};
use crate::Context;
use crate::common::driver::Build;
use crate::common::keys::{self, CHUNK};
use crate::common::workload::{Workload, filled, streams};
use crate::jobs::{Figures, Job};

/// Each size with its name and rounds. Filling the large ones takes most of this part's time.
pub const SIZES: [(usize, &str, usize); 4] =
    [(10_000, "10k", 2), (100_000, "100k", 2), (1_000_000, "1M", 1), (10_000_000, "10M", 1)];

pub const CASES: [(Workload, usize); 3] =
    [(Workload::Read, 1), (Workload::Read, 2), (Workload::Overwrite, 1)];

const WINDOWS: usize = 3;

pub fn sized_row(size: &str, workload: Workload, threads: usize) -> String {
    format!("{size} entries, {}", row(workload.name(), threads))
}

pub fn plan(context: &Context) -> Vec<Job> {
    let window = context.options.window() / 3;
    let mut jobs = Vec::new();
    for (entries, size, rounds) in SIZES {
        for &entrant in &context.entrants {
            let measure =
                Box::new(move |seed| measure(entrant.numbers, entries, size, window, seed));
            jobs.push(Job { cache: entrant.name, workload: size, rounds, measure });
        }
    }
    jobs
}

fn measure(
    build: Build<u64>,
    entries: usize,
    size: &str,
    window: Duration,
    seed: u64,
) -> Result<Figures> {
    // Never dropped: the process is about to end.
    let cache = ManuallyDrop::new(filled(build, entries, seed)?);
    let len = (4 * entries).min(1 << 22).next_multiple_of(CHUNK);
    let mut streams = streams(2, seed, |seed| keys::uniform(entries, len, seed));
    let mut figures = Figures::new();
    for (workload, threads) in CASES {
        for _ in 0..WINDOWS {
            let rate = rate(&**cache, workload.op(), &mut streams[..threads], window / 4, window)?;
            figures.push((sized_row(size, workload, threads), 1e9 * threads as f64 / rate));
        }
    }
    Ok(figures)
}
