//! Operations a second: the five workloads, and their variations.

use std::mem::ManuallyDrop;
use std::sync::{Barrier, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::Context;
use crate::common::driver::{Build, Driver, Key, Op};
use crate::common::keys::{CHUNK, Stream};
use crate::common::workload::{Workload, on_threads};
use crate::jobs::Job;
use crate::roster::{COUNTING, DASHMAP, Entrant, HERDLESS, MOKA, PAPAYA, QUICK_CACHE};
use crate::table::cores;

const ROUNDS: usize = 7;

/// A workload's keys, and the call made with them.
#[derive(Clone, Copy)]
struct Case {
    name: &'static str,
    workload: Workload,
    op: Op,
}

impl Case {
    const GET_OR_LOAD: Self = Self::read_by("get_or_load", Op::GetOrLoad);
    const PINNED: Self = Self::read_by("pinned", Op::Pinned);
    const BATCH: Self = Self::read_by("batch", Op::Batch);
    const BATCH_VEC: Self = Self::read_by("batch-vec", Op::BatchVec);

    const fn read_by(name: &'static str, op: Op) -> Self {
        Self { name, workload: Workload::Read, op }
    }

    fn of(workload: Workload) -> Self {
        Self { name: workload.name(), workload, op: workload.op() }
    }

    fn job<K: Key>(
        self,
        cache: &'static str,
        build: Build<K>,
        threads: usize,
        window: Duration,
    ) -> Job {
        let measure = move |seed| {
            // Never dropped: the process is about to end.
            let mut prepared = ManuallyDrop::new(self.workload.prepare(build, threads, seed)?);
            let prepared = &mut *prepared;
            // Long enough for the first few hits on each key, which write in most caches.
            let warm_up = window * 2;
            let rate = rate(&*prepared.cache, self.op, &mut prepared.streams, warm_up, window)?;
            Ok(vec![(row(self.name, threads), rate / 1e6)])
        };
        Job { cache, workload: self.name, rounds: ROUNDS, measure: Box::new(measure) }
    }
}

pub fn row(name: &str, threads: usize) -> String {
    format!("{name}, {threads} thread{}", if threads == 1 { "" } else { "s" })
}

/// Operations a second over all threads, in a window that follows a warm-up.
///
/// The threads share one window, so those that wait for a core are not credited with extra time.
pub fn rate<K: Key>(
    cache: &dyn Driver<K>,
    op: Op,
    streams: &mut [Stream<K>],
    warm_up: Duration,
    window: Duration,
) -> Result<f64> {
    let ready = Barrier::new(streams.len());
    let opens = OnceLock::new();
    let counts = on_threads(&mut *streams, |stream| {
        ready.wait();
        let opens = *opens.get_or_init(|| Instant::now() + warm_up);
        let closes = opens + window;
        let (mut done, mut misses) = (0, 0);
        loop {
            misses += cache.run(op, stream.next_chunk());
            let now = Instant::now();
            if now >= closes {
                return (done, misses);
            }
            if now >= opens {
                done += CHUNK;
            }
        }
    });
    let misses: usize = counts.iter().map(|(_, misses)| misses).sum();
    ensure!(misses == 0 || op == Op::GetThenInsert, "{misses} reads of resident keys missed");
    match counts.iter().map(|(done, _)| done).sum::<usize>() {
        // A slow cache on a busy machine can miss a short window altogether.
        0 => rate(cache, op, streams, warm_up, window * 2),
        done => Ok(done as f64 / window.as_secs_f64()),
    }
}

/// 1, 2 and 8, then doubling up to the number of cores.
fn thread_counts() -> Vec<usize> {
    let more = (4..).map(|power| 1 << power).take_while(|&count| count <= cores());
    [1, 2, 8].into_iter().chain(more).collect()
}

/// A job for each case, thread count and entrant that `build` gives a cache for.
fn grid<K: Key>(
    context: &Context,
    cases: &[Case],
    threads: &[usize],
    build: impl Fn(&Entrant) -> Option<Build<K>>,
) -> Vec<Job> {
    let mut jobs = Vec::new();
    for case in cases {
        for threads in context.options.threads_or(threads) {
            for entrant in context.entrants.iter().filter(|entrant| entrant.supports(case.op)) {
                let job = |build| case.job(entrant.name, build, threads, context.options.window());
                jobs.extend(build(entrant).map(job));
            }
        }
    }
    jobs
}

fn only(names: &'static [&str]) -> impl Fn(&Entrant) -> Option<Build<u64>> {
    |entrant| names.contains(&entrant.name).then_some(entrant.numbers)
}

pub fn workloads(context: &Context) -> Vec<Job> {
    grid(context, &Workload::ALL.map(Case::of), &thread_counts(), |entrant| Some(entrant.numbers))
}

pub fn calls(context: &Context) -> Vec<Job> {
    let cases =
        [Case::of(Workload::Read), Case::GET_OR_LOAD, Case::PINNED, Case::BATCH, Case::BATCH_VEC];
    grid(context, &cases, &[1, 2], only(&[HERDLESS, QUICK_CACHE, MOKA, PAPAYA, DASHMAP]))
}

pub fn strings(context: &Context) -> Vec<Job> {
    let cases = [Workload::Read, Workload::Mixed].map(Case::of);
    let jobs = grid(context, &cases, &[1, 2], |entrant| entrant.strings);
    jobs.into_iter().map(|job| Job { rounds: 3, ..job }).collect()
}

pub fn counting(context: &Context, counting: Build<u64>) -> Vec<Job> {
    let cases = [Workload::Read, Workload::HotKey].map(Case::of);
    let off = grid(context, &cases, &[1, 2], only(&[HERDLESS]));
    let on =
        grid(context, &cases, &[1, 2], |entrant| (entrant.name == HERDLESS).then_some(counting));
    let pairs = off.into_iter().zip(on).flat_map(|(off, on)| [off, Job { cache: COUNTING, ..on }]);
    // A difference of a few percent needs more rounds to show.
    pairs.map(|job| Job { rounds: 11, ..job }).collect()
}

pub fn targets(context: &Context) -> Vec<Job> {
    let [read, others @ ..] = Workload::ALL.map(Case::of);
    let both = || only(&[HERDLESS, QUICK_CACHE]);
    let mut jobs = grid(context, &[read], &[1, 2], both());
    jobs.extend(grid(context, &[Case::GET_OR_LOAD, Case::BATCH], &[1], only(&[HERDLESS])));
    jobs.extend(grid(context, &others, &[2], both()));
    jobs
}
