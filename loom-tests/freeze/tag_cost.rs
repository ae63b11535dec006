//! What invalidating a tag costs, counted in atomic steps.

use std::cell::Cell;
use std::rc::Rc;

use herdless::{Cache, Item};
use herdless_shim::with_hook;

fn steps_to_invalidate(tagged: u32, others: u32) -> u32 {
    let cache = Cache::new(100_000);
    for key in 0..tagged + others {
        cache.insert_item(key, Item::new(key).tag(if key < tagged { "red" } else { "blue" }));
    }
    cache.maintain();
    let steps = Rc::new(Cell::new(0));
    let counted = steps.clone();
    with_hook(move |_| counted.set(counted.get() + 1), || cache.invalidate_tag("red"));
    assert_eq!(cache.len(), others as usize);
    steps.get()
}

#[test]
fn invalidating_a_tag_costs_in_proportion_to_its_entries() {
    for tagged in [0, 10, 1_000] {
        let steps = steps_to_invalidate(tagged, 20_000);
        println!("{steps} steps to invalidate {tagged} entries beside 20,000 others");
        assert!((tagged..=1_000 + 100 * tagged).contains(&steps));
    }
}
