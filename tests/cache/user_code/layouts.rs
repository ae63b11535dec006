//! Sizes and alignments at the edges of what the slabs hold.

use std::fmt::Debug;
use std::hash::Hash;
use std::sync::atomic::{AtomicIsize, Ordering};
use std::time::Duration;
use std::{ptr, thread};

use herdless::{Cache, Item};

use super::assert_sound;

/// Stores in every size of entry and through a placeholder, with eviction and recycling.
fn exercise<K, V>(rounds: u8, key: impl Fn(u8) -> K, value: impl Fn(u8) -> V)
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: PartialEq + Clone + Debug + Send + Sync + 'static,
{
    let (cache, hour) = (Cache::new(8), Duration::from_secs(3600));
    for round in 0..rounds {
        let (key, value) = (key(round % 11), value(round));
        match round % 4 {
            0 => cache.insert(key.clone(), value.clone()),
            1 => cache.insert_with_ttl(key.clone(), value.clone(), hour),
            2 => cache.insert_item(key.clone(), Item::new(value.clone()).tag("tag")),
            _ => {
                cache.invalidate(&key);
                assert!(cache.get_or_load(&key, || Ok::<_, ()>(value.clone())).is_ok());
            }
        }
        let view = cache.pin();
        let stored = view.get(&key).expect("it was just stored");
        assert!(*stored == value && ptr::from_ref(stored).is_aligned(), "round {round}");
        drop(view);
        cache.retain(|key, _| ptr::from_ref(key).is_aligned() || panic!("a misaligned key"));
        if round % 16 == 15 {
            cache.maintain();
        }
    }
    assert_sound(&cache);
}

#[test]
fn zero_sized_keys_and_values() {
    exercise(100, |_| (), |_| ());
    exercise(100, |n| n, |_| ());
}

#[test]
fn a_zero_sized_value_is_dropped_once() {
    static ALIVE: AtomicIsize = AtomicIsize::new(0);

    #[derive(Debug, PartialEq)]
    struct Counted;

    impl Counted {
        fn new() -> Self {
            ALIVE.fetch_add(1, Ordering::Relaxed);
            Self
        }
    }

    impl Clone for Counted {
        fn clone(&self) -> Self {
            Self::new()
        }
    }

    impl Drop for Counted {
        fn drop(&mut self) {
            ALIVE.fetch_sub(1, Ordering::Relaxed);
        }
    }

    exercise(100, |n| n, |_| Counted::new());
    assert_eq!(ALIVE.load(Ordering::Relaxed), 0);
}

#[test]
fn over_aligned_keys_and_values() {
    #[derive(Clone, Debug, PartialEq, Eq, Hash)]
    #[repr(align(4096))]
    struct Page<T>(T);

    with_a_large_stack(|| {
        exercise(100, Page, |n| n);
        exercise(100, |n| n, Page);
        exercise(100, |n| n, |_| Page(()));
    });
}

#[test]
fn values_of_a_mebibyte_held_inline() {
    with_a_large_stack(|| exercise(24, |n| n, |n| [n; 1 << 20]));
}

/// An unoptimised build copies a key and value at each call that passes them on.
fn with_a_large_stack(work: fn()) {
    thread::Builder::new().stack_size(1 << 30).spawn(work).unwrap().join().unwrap();
}
