//! herdless alone under criterion, to compare a change with a saved baseline or to profile it.
//!
//! `cargo bench --bench throughput -- miss/u64/herdless/2` runs one case. Ratios to other caches
//! come from the `paired` benchmark, because speeds taken seconds apart do not compare well.

#[expect(dead_code, reason = "the other benchmarks use the rest")]
mod common;
#[path = "common/ours.rs"]
mod ours;

use std::sync::Barrier;
use std::time::{Duration, Instant};

use common::driver::Build;
use common::keys::{CHUNK, Key};
use common::paired::{Prepared, on_threads};
use common::workload::{self, Shape, Workload};
use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput};

/// The time from the first thread's start to the last one's end, each running `chunks` chunks.
fn time<K: Key>(workload: &Workload, prepared: &mut Prepared<K>, chunks: u64) -> Duration {
    let Prepared { name, cache, streams } = prepared;
    let ready = Barrier::new(streams.len());
    let spans = on_threads(streams, |stream| {
        ready.wait();
        let start = Instant::now();
        let misses = (0..chunks).map(|_| cache.run(workload.op, stream.next_chunk())).sum();
        workload.check(name, chunks as usize * CHUNK, misses).expect("the workload is as named");
        start..Instant::now()
    });
    let whole = spans.into_iter().reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
    whole.map_or(Duration::ZERO, |span| span.end - span.start)
}

fn group<K: Key>(criterion: &mut Criterion, workload: &Workload, build: Build<K>) {
    let name = ours::ENTRANT.name;
    let mut group = criterion.benchmark_group(workload.title().replace(", ", "/"));
    // Long, equal samples: starting the threads must not count.
    group.sampling_mode(SamplingMode::Flat);
    for threads in [1, 2] {
        group.throughput(Throughput::Elements((threads * CHUNK) as u64));
        // Made on first use, so that a filtered-out case costs nothing.
        let mut caches = None;
        group.bench_function(BenchmarkId::new(name, threads), |bencher| {
            let caches = caches.get_or_insert_with(|| {
                workload.prepare(&[(name, build)], threads, 0).expect("the keys fit")
            });
            workload.with_sleepers(caches, |caches| {
                bencher.iter_custom(|chunks| time(workload, &mut caches[0], chunks));
            });
        });
    }
    group.finish();
}

fn main() {
    let mut criterion = Criterion::default()
        .sample_size(20)
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(1))
        .configure_from_args();
    for workload in workload::PLAIN.into_iter().chain(workload::loading()) {
        match workload.shape {
            Shape::Numbers => group(&mut criterion, &workload, ours::ENTRANT.numbers),
            Shape::Text => group(&mut criterion, &workload, ours::ENTRANT.text),
        }
    }
    criterion.final_summary();
}
