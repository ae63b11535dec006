//! A small, short-lived cache is cheap.

use crate::support::turn;

/// The least of a few runs, since the first also starts threads.
fn cost(build_and_use: impl Fn()) -> (u64, u64) {
    let runs = (0..5).map(|_| allocation_counter::measure(&build_and_use));
    runs.map(|run| (run.count_total, run.bytes_total)).min().unwrap()
}

#[test]
fn five_inserts_take_a_few_allocations_whatever_the_capacity() {
    let _turn = turn();
    // Each series that a cache registers with the recorder owns its label.
    let series = if cfg!(feature = "metrics") { (30, 2_600) } else { (0, 0) };
    for (capacity, count, bytes) in [(1_000, 28, 10_700), (100_000, 48, 24_000)] {
        let most = (count + series.0, bytes + series.1);
        let ours = cost(|| {
            let cache = herdless::Cache::new(capacity);
            (0..5u64).for_each(|key| cache.insert(key, key));
        });
        let quick = cost(|| {
            let cache = quick_cache::sync::Cache::new(capacity as usize);
            (0..5u64).for_each(|key| cache.insert(key, key));
        });
        println!("capacity {capacity}: (allocations, bytes) {ours:?}, and quick_cache {quick:?}");
        assert!(ours.0 <= most.0 && ours.1 <= most.1, "more than {most:?}");
    }
}
