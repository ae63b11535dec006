//! The parts that time generated workloads by the paired method.

use crate::Context;
use crate::common::driver::Op;
use crate::common::workload::{
    self, HOT_KEY, Keys, MIXED, OVERWRITE, PLAIN, READ, Shape, Workload,
};
use crate::jobs::{Job, ROUNDS};
use crate::roster::{COUNTING, DASHMAP, HERDLESS, MOKA, PAPAYA, is_bounded};
use crate::table::cores;

fn job(
    context: &Context,
    workload: Workload,
    threads: &[usize],
    keep: impl Fn(&str) -> bool,
) -> Job {
    let (entrants, threads) = (context.paired(keep), context.options.threads_or(threads));
    let window = context.options.window();
    let first_word = workload.name.split(' ').next().unwrap_or_default();
    Job::new(first_word, ROUNDS, move |seed| workload.measure(&entrants, &threads, window, seed))
}

pub fn loading(context: &Context) -> Vec<Job> {
    let keep = |name: &str| matches!(name, HERDLESS | MOKA);
    workload::loading().into_iter().map(|one| job(context, one, &[1, 2], keep)).collect()
}

pub fn plain(context: &Context) -> Vec<Job> {
    // 1, 2 and 8, then doubling up to the number of cores.
    let more = (4..).map(|power| 1 << power).take_while(|&count| count <= cores());
    let threads: Vec<_> = [1, 2, 8].into_iter().chain(more).collect();
    let job = |workload: Workload, threads: &[usize]| {
        let evicts = matches!(workload.keys, Keys::Evicting { .. });
        job(context, workload, threads, |name| name != COUNTING && (is_bounded(name) || !evicts))
    };
    let text = [READ, MIXED].map(|workload| Workload { shape: Shape::Text, ..workload });
    let numbers = PLAIN.map(|workload| job(workload, &threads));
    numbers.into_iter().chain(text.map(|workload| job(workload, &[1, 2]))).collect()
}

pub fn calls(context: &Context) -> Vec<Job> {
    let counted = [READ, HOT_KEY]
        .map(|one| job(context, one, &[1, 2], |name| matches!(name, HERDLESS | COUNTING)));
    let reads = [("pinned", Op::Pinned), ("batch", Op::Batch), ("batch-vec", Op::BatchVec)];
    let reads = reads.map(|(name, op)| {
        let workload = Workload { name, op, ..READ };
        job(context, workload, &[1, 2], |name| matches!(name, HERDLESS | PAPAYA | DASHMAP))
    });
    counted.into_iter().chain(reads).collect()
}

/// Beside quick_cache alone, because filling the largest cache is most of the time.
pub fn scale(context: &Context) -> Vec<Job> {
    let cases = [
        ("read 10k", READ, 10_000),
        ("read 1M", READ, 1_000_000),
        ("read 5M", READ, 5_000_000),
        ("overwrite 10k", OVERWRITE, 10_000),
        ("overwrite 1M", OVERWRITE, 1_000_000),
    ];
    let job = |(name, like, entries)| {
        let workload = Workload { name, keys: Keys::Uniform(entries), ..like };
        job(context, workload, &[1, 2], |name| name == HERDLESS)
    };
    cases.map(job).into()
}
