//! A key's TTL is switched on and off while it is read and removed. Entries with and without a
//! TTL differ in size, so a mistake here would free a cell into the wrong slab.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use herdless::{Cache, Item, MockClock};

const CALLS: u64 = 1_500;

/// Every word is the same, and the `Arc` counts the values alive.
type Value = (Vec<u64>, Arc<()>);

fn assert_whole((words, _): &Value) {
    assert_eq!(*words, [words[0]; 4], "a value changed under its reader");
}

/// The threads share nothing but the cache and its clock, so nothing hides a race from
/// ThreadSanitizer.
#[test]
fn a_ttl_is_switched_on_and_off_during_reads_and_removals() {
    for seed in crate::seeds() {
        let (clock, alive) = (MockClock::new(), Arc::new(()));
        // So small a cache recycles each entry as soon as it may.
        let cache = Cache::builder(2).clock(clock.clone()).build().unwrap();

        let write = |rng: &mut Rng| {
            let value = (vec![rng.u64(..); 4], alive.clone());
            let ttl = Duration::from_millis(rng.u64(..3));
            match rng.u8(..3) {
                0 => cache.insert(0, value),
                1 => cache.insert_with_ttl(0, value, ttl),
                _ => cache.insert_item(0, Item::new(value).ttl(ttl).tag("tag")),
            }
        };
        let read = |rng: &mut Rng| {
            let view = cache.pin();
            let value = view.get(&0);
            if rng.u8(..) == 0 {
                thread::yield_now();
            }
            value.into_iter().for_each(assert_whole);
        };
        let remove = |rng: &mut Rng| match rng.u8(..8) {
            0 => cache.invalidate_tag("tag"),
            1 => cache.maintain(),
            2 => _ = cache.mark_stale(&0),
            3 => cache.remove(&0).iter().for_each(assert_whole),
            _ => clock.advance(Duration::from_micros(500)),
        };
        let roles: [&(dyn Fn(&mut Rng) + Sync); 5] = [&write, &write, &read, &read, &remove];
        let mut rng = Rng::with_seed(seed);
        thread::scope(|scope| {
            for role in roles {
                let mut rng = rng.fork();
                scope.spawn(move || (0..CALLS).for_each(|_| role(&mut rng)));
            }
        });

        #[cfg(feature = "internals")]
        cache.check_invariants(|_, value| value.into_iter().for_each(assert_whole));
        drop(cache);
        assert_eq!(Arc::strong_count(&alive), 1, "seed {seed}: leaked, or dropped twice");
    }
}
