//! Scans pin for a few buckets at a time, and still see each key once.

use std::collections::BTreeSet;
use std::hash::{BuildHasherDefault, Hasher};

use herdless::Cache;

use crate::support::*;

const STAYING: u32 = 500;

/// Makes the table grow several times, or shrink back.
fn resize(cache: &Cache<u32, u32>, round: usize) {
    match round % 100 {
        0 => (STAYING..20 * STAYING).for_each(|key| cache.insert(key, key)),
        50 => {
            (STAYING..20 * STAYING).for_each(|key| _ = cache.invalidate(&key));
            cache.maintain();
        }
        _ => {}
    }
}

#[test]
fn a_scan_meets_each_key_once_while_the_table_grows_and_shrinks() {
    type Scan = fn(&Cache<u32, u32>, &mut dyn FnMut(u32));
    let scans: [Scan; 2] = [
        |cache, meet| cache.iter().for_each(|(key, _)| meet(key)),
        |cache, meet| {
            cache.retain(|key, _| {
                meet(*key);
                true
            });
        },
    ];
    let _turn = turn();
    for scan in scans {
        let (cache, mut met, mut staying) = (Cache::new(100_000), BTreeSet::new(), 0);
        (0..STAYING).for_each(|key| cache.insert(key, key));
        scan(&cache, &mut |key| {
            assert!(met.insert(key), "{key} came twice");
            if key < STAYING {
                resize(&cache, staying);
                staying += 1;
            }
        });
        assert_eq!(staying, STAYING as usize);
    }
}

#[test]
fn keys_of_one_hash_are_all_asked_about() {
    #[derive(Default)]
    struct Constant;
    impl Hasher for Constant {
        fn write(&mut self, _: &[u8]) {}
        fn finish(&self) -> u64 {
            u64::MAX
        }
    }
    let hasher = BuildHasherDefault::<Constant>::default();
    let cache = Cache::builder(1_000).hasher(hasher).build().unwrap();
    (0..300).for_each(|key| cache.insert(key, key));
    cache.retain(|key, _| key % 3 == 0);
    assert!(
        cache
            .iter()
            .map(|(key, _)| key)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .eq((0..300).step_by(3))
    );
}

#[test]
fn a_predicate_is_asked_again_about_a_value_that_came_meanwhile() {
    type Remove = fn(&Cache<u32, u32>, &mut dyn FnMut(u32) -> bool);
    let calls: [Remove; 2] = [
        |cache, matches| cache.retain(|_, value| !matches(*value)),
        |cache, matches| _ = cache.invalidate_if(&0, |value| matches(*value)),
    ];
    for remove in calls {
        for (new_matches, left) in [(false, Some(2)), (true, None)] {
            let (cache, mut asked) = (Cache::new(10), Vec::new());
            cache.insert(0, 1);
            remove(&cache, &mut |value| {
                asked.push(value);
                if value == 1 {
                    cache.insert(0, 2);
                }
                value == 1 || new_matches
            });
            assert_eq!((asked, cache.get(&0)), (vec![1, 2], left));
        }
    }
}

#[test]
fn what_a_scan_removes_is_freed_along_the_way() {
    let _turn = turn();
    let (cache, census) = (Cache::new(1_000), Census::default());
    (0..1_000).for_each(|key| cache.insert(key, census.value()));
    let mut alive_at_last = 0;
    cache.retain(|_, _| {
        alive_at_last = census.alive();
        false
    });
    assert!(alive_at_last <= 500, "{alive_at_last} values were still alive");
}
