//! Calls that are made while a snapshot is written or read.

use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use herdless::{Item, Update};

use super::*;

/// A reader that is empty, and does something when it is asked.
struct Meanwhile<F>(Option<F>);

impl<F: FnOnce()> Read for Meanwhile<F> {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        self.0.take().into_iter().for_each(|call| call());
        Ok(0)
    }
}

#[test]
fn a_restore_undoes_no_change_that_is_made_while_it_runs() {
    type Change = fn(&Cache);
    fn load(cache: &Cache, item: Item<String>) {
        _ = cache.get_or_load_with(&1, LoadOptions::new(), |_| Ok::<_, ()>(item));
    }
    let of_one_key: [(&str, Change); 13] = [
        ("insert", |cache| cache.insert(1, "new".into())),
        ("invalidate", |cache| _ = cache.invalidate(&1)),
        ("invalidate_if", |cache| _ = cache.invalidate_if(&1, |_| true)),
        ("invalidate_tag", |cache| cache.invalidate_tag("one")),
        ("remove", |cache| _ = cache.remove(&1)),
        ("mark_stale", |cache| _ = cache.mark_stale(&1)),
        ("update", |cache| _ = cache.update(1, |_| Update::Remove)),
        ("insert nothing", |cache| cache.insert_item(1, Item::absent())),
        ("insert a transient", |cache| cache.insert_item(1, Item::new("new".into()).transient())),
        ("load", |cache| load(cache, Item::new("new".into()))),
        ("load nothing", |cache| load(cache, Item::absent())),
        ("load a transient", |cache| load(cache, Item::new("new".into()).transient())),
        ("load what expires", |cache| {
            load(cache, Item::new("new".into()).ttl(Duration::ZERO));
            cache.maintain();
        }),
    ];
    let of_any_key: [(&str, Change); 3] = [
        ("invalidate_all", Cache::invalidate_all),
        ("invalidate_keys_if", |cache| cache.invalidate_keys_if(|key| *key == 1)),
        ("retain", |cache| cache.retain(|key, _| *key != 1)),
    ];
    let clock = MockClock::new();
    let before = filled(builder(&clock), 1);
    before.insert_item(1, Item::new("old".into()).tag("one"));
    let snapshot = saved(&before);
    for (changes, spares_others) in [(&of_one_key[..], true), (&of_any_key, false)] {
        for (name, change) in changes {
            let cache = builder(&clock).build().unwrap();
            let reader = Meanwhile(Some(|| change(&cache))).chain(&snapshot[..]);
            cache.restore(reader, Restore::AsSaved).unwrap();
            assert_ne!(cache.get(&1).as_deref(), Some("old"), "{name}");
            assert_eq!(cache.contains_key(&0), spares_others, "{name}");
        }
    }
}

#[test]
fn a_key_with_a_value_or_a_load_is_left_alone() {
    let clock = MockClock::new();
    let (snapshot, cache) = (saved(&filled(builder(&clock), 3)), builder(&clock).build().unwrap());
    cache.insert(0, "present".into());
    let herdless::Claim::Lease(lease) = cache.claim(&1) else { panic!("the key is cold") };
    assert_eq!(cache.restore(&snapshot[..], Restore::AsSaved).unwrap(), 1);
    assert!(lease.publish("loaded".to_owned()));
    assert_eq!([0, 1, 2].map(|key| cache.get(&key).unwrap()), ["present", "loaded", "2"]);
}

#[test]
fn a_key_is_never_seen_once_its_invalidation_has_returned() {
    const KEYS: u32 = 2_000;
    let clock = MockClock::new();
    let snapshot = saved(&filled(builder(&clock), KEYS));
    for _ in 0..10 {
        let cache = builder(&clock).build().unwrap();
        thread::scope(|scope| {
            let restore = scope.spawn(|| cache.restore(&snapshot[..], Restore::AsSaved).unwrap());
            while cache.is_empty() && !restore.is_finished() {
                thread::yield_now();
            }
            for key in 0..KEYS {
                cache.invalidate(&key);
                assert_eq!(cache.get(&key), None);
            }
        });
        assert!(cache.is_empty());
    }
}

#[test]
fn keys_that_are_read_and_overwritten_during_a_save_are_each_saved_once() {
    const KEYS: u32 = 40_000;
    let (clock, is_done) = (MockClock::new(), AtomicBool::new(false));
    let (cache, mut snapshot) = (filled(builder(&clock), KEYS), Vec::new());
    let count = thread::scope(|scope| {
        scope.spawn(|| {
            for key in (0..KEYS).cycle().take_while(|_| !is_done.load(Ordering::Relaxed)) {
                cache.insert(key, cache.get(&key).unwrap());
            }
        });
        let count = cache.save(&mut snapshot);
        is_done.store(true, Ordering::Relaxed);
        count
    });
    assert_eq!(count.unwrap(), KEYS as usize);
    assert_eq!(restored(builder(&clock), &snapshot, Restore::AsSaved).len(), KEYS as usize);
}

#[test]
fn a_writer_that_blocks_holds_back_no_other_value() {
    struct Churning<'a>(&'a herdless::Cache<u32, Vec<u8>>, usize);
    impl Write for Churning<'_> {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            let churn = || {
                (0..100).for_each(|_| self.0.insert(0, vec![0; 10_000]));
                self.0.maintain();
            };
            self.1 = self.1.max(allocation_counter::measure(churn).bytes_current.max(0) as usize);
            Ok(bytes.len())
        }
        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let cache = herdless::Cache::new(1_000);
    (0..20).for_each(|key| cache.insert(key, vec![0; 10_000]));
    let mut writer = Churning(&cache, 0);
    assert_eq!(cache.save(&mut writer).unwrap(), 20);
    assert!(writer.1 < 500_000, "{} bytes were held back", writer.1);
}
