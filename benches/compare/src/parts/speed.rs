//! The parts that time generated workloads by the paired method.

use crate::Context;
use crate::common::driver::Op;
use crate::common::workload::{self, CHURN, Keys, MIXED, OVERWRITE, PLAIN, READ, Shape, Workload};
use crate::jobs::{Job, ROUNDS};
use crate::roster::{COUNTING, HERDLESS, MOKA, SCC, is_bounded};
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
    // 1 and 2, then doubling up to the number of cores.
    let more = (2..).map(|power| 1 << power).take_while(|&count| count <= cores());
    let threads: Vec<_> = [1, 2].into_iter().chain(more).collect();
    // With more threads than cores, writers wait for readers that have lost theirs.
    let crowded = [&threads[..], &[4 * cores()]].concat();
    let job = |workload: Workload, threads: &[usize]| {
        let evicts = matches!(workload.keys, Keys::Evicting { .. });
        let is_charted = [READ, OVERWRITE, CHURN].iter().any(|one| one.name == workload.name);
        let keep = |name: &str| match name {
            COUNTING => false,
            HERDLESS | MOKA | SCC => true,
            _ => is_charted && (is_bounded(name) || !evicts),
        };
        job(context, workload, threads, keep)
    };
    let text = Workload { shape: Shape::Text, ..MIXED };
    let threads_for = |one: Workload| if one.name == OVERWRITE.name { &crowded } else { &threads };
    PLAIN.into_iter().chain([text]).map(|workload| job(workload, threads_for(workload))).collect()
}

pub fn calls(context: &Context) -> Vec<Job> {
    let counted = job(context, READ, &[1], |name| matches!(name, HERDLESS | COUNTING));
    let reads = [
        ("closure", Op::Closure),
        ("view-each", Op::ViewEach),
        ("pinned", Op::Pinned),
        ("batch", Op::Batch),
        ("batch-vec", Op::BatchVec),
    ];
    let reads = reads.map(|(name, op)| {
        job(context, Workload { name, op, ..READ }, &[1], |name| name == HERDLESS)
    });
    std::iter::once(counted).chain(reads).collect()
}

/// Beside quick_cache alone, because filling the largest cache is most of the time.
pub fn scale(context: &Context) -> Vec<Job> {
    let cases = [("read 1M", READ, 1_000_000), ("overwrite 1M", OVERWRITE, 1_000_000)];
    let job = |(name, like, entries)| {
        let workload = Workload { name, keys: Keys::Uniform(entries), ..like };
        job(context, workload, &[1, 2], |name| name == HERDLESS)
    };
    cases.map(job).into()
}
