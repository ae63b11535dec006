//! Hashers that tell nothing, and keys that lie.

use std::hash::{BuildHasherDefault, Hash, Hasher};

use herdless::{Cache, Item};

use super::assert_sound;
use super::census::{Census, Token};

#[derive(Default)]
pub struct Constant;

impl Hasher for Constant {
    fn write(&mut self, _: &[u8]) {}

    fn finish(&self) -> u64 {
        7
    }
}

fn colliding(capacity: u64) -> Cache<u32, u32, BuildHasherDefault<Constant>> {
    Cache::builder(capacity).hasher(BuildHasherDefault::default()).build().unwrap()
}

/// More keys than a bucket's overflow count can tell.
#[test]
fn a_constant_hasher_loses_nothing() {
    let cache = colliding(100_000);
    (0..400).for_each(|key| cache.insert(key, key));
    (0..400).step_by(2).for_each(|key| assert!(cache.invalidate(&key)));
    for key in 0..400 {
        assert_eq!(cache.get(&key), (key % 2 == 1).then_some(key));
    }
    assert_sound(&cache);
}

/// More admissions than there are ids to tell one hash's entries apart.
#[test]
fn a_constant_hasher_keeps_to_the_capacity() {
    let cache = colliding(8);
    for key in 0..10_000 {
        assert_eq!(cache.get_or_load(&key, || Ok::<_, ()>(key)), Ok(key));
        assert!(cache.get(&1).is_none_or(|value| value == 1));
        assert_eq!(cache.len(), 8.min(key as usize + 1));
    }
    assert_sound(&cache);
}

#[test]
fn keys_whose_hash_and_equality_are_random_are_bounded_and_dropped() {
    #[derive(Clone)]
    struct Liar(#[expect(dead_code)] Token);

    impl Hash for Liar {
        fn hash<H: Hasher>(&self, hasher: &mut H) {
            fastrand::u8(..4).hash(hasher);
        }
    }

    impl PartialEq for Liar {
        fn eq(&self, _: &Self) -> bool {
            fastrand::u8(..8) == 0
        }
    }

    impl Eq for Liar {}

    fastrand::seed(1);
    let (cache, census) = (Cache::new(16), Census::default());
    for _ in 0..3_000 {
        let key = Liar(census.token());
        match fastrand::u8(..4) {
            0 => drop(cache.remove(&key)),
            1 => drop(cache.get_or_load(&key, || Ok::<_, ()>(census.token()))),
            _ => cache.insert(key, census.token()),
        }
        assert!(cache.len() <= 16);
    }
    drop(cache);
    census.assert_each_dropped_once();
}

#[test]
fn a_key_that_leaves_and_returns_during_a_scan_is_listed_once() {
    const LAST: u32 = 100;
    let hasher = BuildHasherDefault::<Constant>::default();
    let cache = Cache::builder(1000).hasher(hasher).build().unwrap();
    (0..=LAST).for_each(|key| cache.insert(key, ()));
    std::thread::scope(|scope| {
        let swapper = scope.spawn(|| {
            for pair in [[LAST, 0], [0, LAST]].into_iter().cycle().take(5000) {
                pair.iter().for_each(|key| assert!(cache.invalidate(key)));
                pair.iter().for_each(|key| cache.insert(*key, ()));
            }
        });
        while !swapper.is_finished() {
            let movers: Vec<_> = cache.iter().filter(|(key, ())| key % LAST == 0).collect();
            assert!(movers.len() < 2 || movers[0] != movers[1], "{movers:?}");
        }
    });
}

#[test]
fn the_capacity_holds_beside_pinned_values_of_the_same_hash() {
    let builder = Cache::<u32, u32>::builder(3).weigher(|_, weight| *weight);
    let cache = builder.hasher(BuildHasherDefault::<Constant>::default()).build().unwrap();
    (0..3).for_each(|key| cache.insert(key, 1));
    cache.insert_item(2, Item::new(3).pinned());
    assert_eq!((cache.weight(), cache.get(&2)), (3, Some(3)));

    // Either order of the two in their bucket.
    for (unpinned, pinned) in [(2, 0), (0, 2)] {
        cache.invalidate_all();
        [2, 0].into_iter().for_each(|key| cache.insert_item(key, Item::new(3).pinned()));
        cache.insert(unpinned, 1);
        assert_eq!((cache.weight(), cache.get(&pinned)), (3, Some(3)));
    }
}
