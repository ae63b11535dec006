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
    let series = if cfg!(feature = "metrics") { (30, 2_200) } else { (0, 0) };
    let most = (30 + series.0, 12_000 + series.1);
    for capacity in [1_000, 100_000] {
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
