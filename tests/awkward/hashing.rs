//! Hashers that tell nothing, and keys that lie.

use std::hash::{BuildHasherDefault, Hash, Hasher};

use herdless::Cache;

use crate::assert_sound;
use crate::census::{Census, Token};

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
