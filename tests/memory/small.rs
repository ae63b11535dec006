//! A small, short-lived cache is cheap.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use crate::support::turn;

thread_local! {
    /// This thread's allocations, and their bytes.
    static ASKED: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
}

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let (count, bytes) = ASKED.get();
        ASKED.set((count + 1, bytes + layout.size()));
        // SAFETY: the caller's promises are the ones that `System` asks for.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: `block` came from `System`, with this layout.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The least of a few runs, since the first also starts threads and joins a collector.
fn cost(build_and_use: impl Fn()) -> (usize, usize) {
    let once = |_| {
        ASKED.take();
        build_and_use();
        ASKED.take()
    };
    (0..5).map(once).min().unwrap()
}

#[test]
fn five_inserts_take_a_few_allocations_whatever_the_capacity() {
    let _turn = turn();
    // Each series that a cache registers with the recorder owns its label.
    let series = if cfg!(feature = "metrics") { (40, 2_000) } else { (0, 0) };
    for (capacity, count, bytes) in [(1_000, 24, 9_000), (100_000, 48, 24_000)] {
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
