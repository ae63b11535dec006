//! What calls cost, counted in atomic steps.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Barrier;
use std::thread;

use herdless::{Cache, Item};
use herdless_shim::with_hook;

fn steps_of(work: impl FnOnce()) -> u32 {
    let steps = Rc::new(Cell::new(0));
    let counted = steps.clone();
    with_hook(move |_| counted.set(counted.get() + 1), work);
    steps.get()
}

fn steps_to_invalidate(tagged: u32, others: u32) -> u32 {
    let cache = Cache::new(100_000);
    for key in 0..tagged + others {
        cache.insert_item(key, Item::new(key).tag(if key < tagged { "red" } else { "blue" }));
    }
    cache.maintain();
    let steps = steps_of(|| cache.invalidate_tag("red"));
    assert_eq!(cache.len(), others as usize);
    steps
}

#[test]
fn invalidating_a_tag_costs_in_proportion_to_its_entries() {
    for tagged in [0, 10, 1_000] {
        let steps = steps_to_invalidate(tagged, 20_000);
        println!("{steps} steps to invalidate {tagged} entries beside 20,000 others");
        assert!((tagged..=1_000 + 100 * tagged).contains(&steps));
    }
}

/// Steps for each insert into a tiny cache, beside threads that have used it in every way and now
/// sleep: at once, and after an upkeep.
fn steps_to_insert(sleepers: u32) -> [u32; 2] {
    const INSERTS: u32 = 1_000;
    let cache = Cache::builder(10).assume_cores(2).build().unwrap();
    let (has_used, done) = (Barrier::new(2), Barrier::new(sleepers as usize + 1));
    let insert_all = || (0..INSERTS).for_each(|key| cache.insert(key, String::from("value")));
    thread::scope(|scope| {
        for _ in 0..sleepers {
            scope.spawn(|| {
                cache.insert(0, String::new());
                drop((cache.get(&0), cache.pin()));
                has_used.wait();
                done.wait();
            });
            has_used.wait();
        }
        let at_once = steps_of(insert_all);
        cache.maintain();
        let later = steps_of(insert_all);
        done.wait();
        [at_once / INSERTS, later / INSERTS]
    })
}

#[test]
fn idle_threads_cost_a_small_cache_next_to_nothing() {
    let [alone, _] = steps_to_insert(0);
    for sleepers in [16, 512] {
        let [at_once, later] = steps_to_insert(sleepers);
        println!("{at_once}, then {later} steps beside {sleepers} sleepers, and {alone} alone");
        assert!(at_once <= alone + 64 && later <= alone + 8);
    }
}
