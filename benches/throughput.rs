//! The five workloads on 1 and 2 threads, beside quick_cache and moka.
//!
//! `cargo bench -- hot-key/herdless/2` runs one case. docs/performance.md describes the workloads.

#[expect(dead_code, reason = "the comparison package uses the rest")]
mod common;
#[path = "common/ours.rs"]
mod ours;

use std::sync::Barrier;
use std::time::{Duration, Instant};

use common::driver::Build;
use common::keys::CHUNK;
use common::rivals;
use common::workload::{Prepared, Workload, on_threads};
use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput};

const CACHES: [(&str, Build<u64>); 3] = [
    ("herdless", ours::herdless::<u64, u64>),
    ("quick_cache", rivals::quick_cache::<u64, u64>),
    ("moka", rivals::moka::<u64, u64>),
];

/// The time from the first thread's start to the last one's end, each running `chunks` chunks.
fn time(workload: Workload, prepared: &mut Prepared<u64>, chunks: u64) -> Duration {
    let Prepared { cache, streams } = prepared;
    let ready = Barrier::new(streams.len());
    let spans = on_threads(streams, |stream| {
        ready.wait();
        let start = Instant::now();
        let misses: usize =
            (0..chunks).map(|_| cache.run(workload.op(), stream.next_chunk())).sum();
        assert!(misses == 0 || workload == Workload::Churn, "a resident key missed");
        start..Instant::now()
    });
    let whole = spans.into_iter().reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
    whole.map_or(Duration::ZERO, |span| span.end - span.start)
}

fn main() {
    let mut criterion = Criterion::default()
        .sample_size(20)
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(1))
        .configure_from_args();
    for workload in Workload::ALL {
        let mut group = criterion.benchmark_group(workload.name());
        // Long, equal samples: starting the threads must not count.
        group.sampling_mode(SamplingMode::Flat);
        for threads in [1, 2] {
            group.throughput(Throughput::Elements((threads * CHUNK) as u64));
            for (name, build) in CACHES {
                // Made on first use, so that a filtered-out case costs nothing.
                let mut prepared = None;
                group.bench_function(BenchmarkId::new(name, threads), |bencher| {
                    let prepared = prepared.get_or_insert_with(|| {
                        workload.prepare(build, threads, 0).expect("the keys fit")
                    });
                    bencher.iter_custom(|chunks| time(workload, prepared, chunks));
                });
            }
        }
        group.finish();
    }
    criterion.final_summary();
}
