//! What comes back, and for how long.

use std::collections::HashSet;
use std::hash::{BuildHasherDefault, Hasher};
use std::thread;

use herdless::{Claim, Clock, Item, Update};

use super::*;

fn fresh_keys(cache: &Cache) -> HashSet<u32> {
    cache.iter().map(|(key, _)| key).collect()
}

#[test]
fn every_value_is_saved_once_and_comes_back() {
    // More than are put in order.
    for keys in [0, 1, 40_000] {
        let (clock, mut snapshot) = (MockClock::new(), Vec::new());
        assert_eq!(filled(builder(&clock), keys).save(&mut snapshot).unwrap(), keys as usize);
        let cache = restored(builder(&clock), &snapshot, Restore::AsSaved);
        assert!((0..keys).all(|key| cache.get(&key) == Some(key.to_string())));
    }
}

#[test]
fn keys_that_share_a_hash_are_each_saved_once() {
    #[derive(Default)]
    struct Constant;
    impl Hasher for Constant {
        fn write(&mut self, _: &[u8]) {}
        fn finish(&self) -> u64 {
            7
        }
    }
    let build =
        || Cache::builder(100).hasher(BuildHasherDefault::<Constant>::new()).build().unwrap();
    let (before, after, mut snapshot) = (build(), build(), Vec::new());
    (0..50).for_each(|key| before.insert(key, key.to_string()));
    assert_eq!(before.save(&mut snapshot).unwrap(), 50);
    assert_eq!(after.restore(&snapshot[..], Restore::AsSaved).unwrap(), 50);
}

#[test]
fn a_value_keeps_its_age_and_deadlines_while_time_passes() {
    let clock = MockClock::new();
    let settings = || builder(&clock).stale_while_revalidate(SECOND).stale_if_error(10 * SECOND);
    let before = filled(settings(), 1);
    before.insert_item(1, Item::new("own".into()).ttl(2 * TTL).stale_if_error(TTL));
    before.insert_with_ttl(2, "stale".into(), 15 * SECOND);
    before.insert_with_ttl(3, "gone".into(), 11 * SECOND);
    clock.advance(20 * SECOND);
    let snapshot = saved(&before);
    clock.advance(2 * SECOND);

    let cache = restored(settings(), &snapshot, Restore::AsSaved);
    let (fresh, stale) = (Some((Source::Fresh, 22 * SECOND)), Some((Source::Stale, 22 * SECOND)));
    assert_eq!([0, 1, 2, 3].map(|key| served(&cache, key)), [fresh, fresh, stale, None]);
    let mut age = 22;
    for (key, at, source) in [
        (0, 59, Some(Source::Fresh)),
        (0, 60, Some(Source::Stale)),
        (0, 69, Some(Source::Stale)),
        (0, 70, None),
        (1, 119, Some(Source::Fresh)),
        (1, 179, Some(Source::Stale)),
        (1, 180, None),
    ] {
        clock.advance((at - std::mem::replace(&mut age, at)) * SECOND);
        assert_eq!(served(&cache, key), source.map(|source| (source, at * SECOND)), "at {at} s");
    }
}

#[test]
fn a_value_is_kept_as_previous_for_as_long_as_it_would_have_been() {
    for (age, is_kept) in [(2 * TTL - SECOND, true), (2 * TTL + SECOND, false)] {
        let clock = MockClock::new();
        let before = filled(builder(&clock), 0);
        before.insert_item(1, Item::new("etag".into()).keep_as_previous(TTL));
        let cache = restored(builder(&clock), &saved(&before), Restore::AsSaved);
        clock.advance(age);
        cache.maintain();
        let reloaded = cache.get_or_load_with(&1, LoadOptions::new(), |previous| {
            previous.map(|previous| previous.unchanged()).ok_or(())
        });
        assert_eq!(reloaded.is_ok(), is_kept);
    }
}

#[test]
fn a_value_can_be_older_than_the_clock_that_restores_it() {
    const DAY: Duration = Duration::from_secs(86_400);
    for days in [1, 5_000] {
        let (clock, later) = (MockClock::new(), MockClock::new());
        let before = filled(builder(&clock).ttl((days + 1) * DAY), 1);
        clock.advance(days * DAY);
        let cache = restored(builder(&later).ttl(Duration::MAX), &saved(&before), Restore::AsSaved);
        assert!(served(&cache, 0).unwrap().1 >= days.min(1_000) * DAY);
        later.advance(DAY - SECOND);
        assert!(cache.contains_key(&0));
        later.advance(SECOND);
        assert!(!cache.contains_key(&0));
    }
}

#[test]
fn real_time_passes_while_the_process_is_down() {
    // The second stands for a clock that starts again with each process.
    for clock in [Clock::coarse, || Clock::from_fn(|| Duration::ZERO)] {
        let before = filled(Cache::builder(10).clock(clock()), 1);
        before.insert_with_ttl(1, "brief".into(), Duration::from_millis(20));
        let snapshot = saved(&before);
        thread::sleep(Duration::from_millis(25));
        let cache = restored(Cache::builder(10).clock(clock()), &snapshot, Restore::AsSaved);
        assert_eq!(fresh_keys(&cache), [0].into());
    }
}

#[test]
fn jitter_is_not_drawn_again() {
    let clock = MockClock::new();
    let settings = || builder(&clock).jitter(0.2).refresh_ahead(0.1);
    let before = filled(settings(), 300);
    let cache = restored(settings(), &saved(&before), Restore::AsSaved);
    for _ in 0..75 {
        clock.advance(SECOND);
        assert_eq!(fresh_keys(&cache), fresh_keys(&before));
    }
}

#[test]
fn a_shorter_ttl_bounds_every_value_and_a_longer_one_extends_none() {
    let clock = MockClock::new();
    let before = filled(builder(&clock), 1);
    before.insert_with_ttl(1, "own".into(), 2 * TTL);
    clock.advance(10 * SECOND);
    let restore = |builder| restored(builder, &saved(&before), Restore::AsSaved);
    assert!(restore(builder(&clock).ttl(10 * SECOND)).is_empty());
    let shorter = restore(builder(&clock).ttl(11 * SECOND));
    let by_value = restore(builder(&clock).ttl_from(|_, _| Some(11 * SECOND)));
    let longer = restore(builder(&clock).ttl(Duration::MAX));
    assert_eq!([&shorter, &by_value].map(fresh_keys), [[0, 1].into(), [0, 1].into()]);
    clock.advance(SECOND);
    assert_eq!([&shorter, &by_value].map(fresh_keys), [[].into(), [1].into()]);
    clock.advance(TTL - 11 * SECOND);
    assert_eq!(fresh_keys(&longer), [1].into());
}

#[test]
fn idle_time_goes_on_counting() {
    let clock = MockClock::new();
    let settings = || builder(&clock).time_to_idle(10 * SECOND);
    let before = filled(settings(), 2);
    for _ in 0..3 {
        clock.advance(8 * SECOND);
        before.get(&1);
    }
    let snapshot = saved(&before);
    clock.advance(8 * SECOND);
    let cache = restored(settings(), &snapshot, Restore::AsSaved);
    assert_eq!(fresh_keys(&cache), [1].into());
    clock.advance(3 * SECOND);
    assert_eq!(fresh_keys(&cache), [].into());
}

#[test]
fn tags_pins_and_marks_come_back() {
    let clock = MockClock::new();
    let before = filled(builder(&clock), 1);
    before.mark_stale(&0);
    before.insert_item(1, Item::new("tagged".into()).tag("red").tag("blue"));
    before.insert_item(2, Item::new("pinned".into()).pinned());
    let cache = restored(builder(&clock), &saved(&before), Restore::AsSaved);
    assert_eq!(served(&cache, 0), Some((Source::Stale, Duration::ZERO)));
    assert_eq!(fresh_keys(&cache), [1, 2].into());
    cache.invalidate_tag("blue");
    assert_eq!(fresh_keys(&cache), [2].into());
    cache.set_capacity(1);
    (3..100).for_each(|key| cache.insert(key, String::new()));
    assert_eq!(fresh_keys(&cache), [2].into());
}

#[test]
fn a_stale_restore_serves_each_value_while_it_reloads() {
    let clock = MockClock::new();
    let settings = || builder(&clock).stale_while_revalidate(SECOND);
    let cache = restored(settings(), &saved(&filled(settings(), 3)), Restore::AsStale);
    clock.advance(30 * SECOND);
    assert_eq!(cache.get(&0), None);
    let Claim::Lease(lease) = cache.claim(&0) else { panic!("the value is due") };
    assert_eq!(cache.get_or_load(&0, || Ok::<_, ()>("second load".into())).unwrap(), "0");
    assert!(lease.publish("new".to_owned()));
    assert_eq!(cache.get(&0).unwrap(), "new");

    let unchanged = |old: Option<herdless::Previous<_>>| Ok::<_, ()>(old.unwrap().unchanged());
    cache.get_or_load_with(&1, LoadOptions::new(), unchanged).unwrap();
    assert_eq!(cache.update(2, |old| Update::Set(format!("{old:?}"))).unwrap(), "None");
    assert_eq!(fresh_keys(&cache), [0, 1, 2].into());
}

#[test]
fn a_stale_value_stays_stale_and_ends_on_time_through_further_restarts() {
    let clock = MockClock::new();
    let first = restored(builder(&clock), &saved(&filled(builder(&clock), 1)), Restore::AsStale);
    let second = restored(builder(&clock), &saved(&first), Restore::AsSaved);
    clock.advance(TTL - SECOND);
    assert_eq!(served(&second, 0), Some((Source::Stale, TTL - SECOND)));
    clock.advance(SECOND);
    assert_eq!(served(&second, 0), None);
}

#[test]
fn a_smaller_cache_takes_the_hottest_and_evicts_nothing() {
    const KEYS: u32 = 80_000;
    let clock = MockClock::new();
    let before = filled(builder(&clock), KEYS);
    // More than are put in order.
    let hot = || (0..KEYS).step_by(2);
    (0..3).for_each(|_| hot().for_each(|key| drop(before.get(&key))));
    let snapshot = saved(&before);
    for unit in [1, 100] {
        let builder = Cache::builder(u64::from(unit) * 45_000).weigher(move |_, _| unit);
        let cache = builder.clock(clock.clone()).build().unwrap();
        cache.insert(KEYS, "present".into());
        cache.restore(&snapshot[..], Restore::AsSaved).unwrap();
        assert!(hot().chain([KEYS]).all(|key| cache.contains_key(&key)));
        assert_eq!((cache.len(), cache.stats().evictions), (45_000, 0));
    }
}

#[test]
fn the_hottest_come_first() {
    let clock = MockClock::new();
    let before = filled(builder(&clock), 10_000);
    (0..3).for_each(|_| (5_000..5_100).for_each(|key| drop(before.get(&key))));
    let (snapshot, cache) = (saved(&before), builder(&clock).build().unwrap());
    cache.restore(&snapshot[..snapshot.len() / 3], Restore::AsSaved).unwrap_err();
    assert!(cache.len() < 5_000 && (5_000..5_100).all(|key| cache.contains_key(&key)));
}

#[test]
fn a_restarted_cache_loads_about_as_often_as_one_that_kept_running() {
    const CAPACITY: u64 = 2_000;
    fn loads(cache: &Cache, seed: u64, requests: u64) -> u64 {
        let (mut rng, before) = (fastrand::Rng::with_seed(seed), cache.stats().loads);
        for _ in 0..requests {
            // About Zipf(1) over 20,000 keys.
            let key = 20_000f64.powf(rng.f64()) as u32;
            cache.get_or_load(&key, || Ok::<_, ()>(String::new())).unwrap();
        }
        cache.stats().loads - before
    }
    let running = Cache::new(CAPACITY);
    loads(&running, 1, 40 * CAPACITY);
    let restarted = restored(Cache::builder(CAPACITY), &saved(&running), Restore::AsSaved);
    let [running, restarted, cold] =
        [running, restarted, Cache::new(CAPACITY)].map(|cache| loads(&cache, 2, 5 * CAPACITY));
    println!("loads: {running} running, {restarted} restarted, {cold} cold");
    assert!(restarted * 100 <= running * 105 && cold * 100 > running * 120);
}

#[test]
fn a_restarted_cache_still_knows_which_keys_are_slow() {
    const CAPACITY: u64 = 1_000;
    /// One key in twenty is a hundred times as slow.
    fn spent(cache: &Cache, seed: u64, requests: u64) -> u64 {
        let (mut rng, mut spent) = (fastrand::Rng::with_seed(seed), 0);
        for _ in 0..requests {
            let key = 20_000f64.powf(rng.f64()) as u32;
            if cache.get(&key).is_none() {
                let millis = if key % 20 == 19 { 200 } else { 2 };
                cache
                    .insert_item(key, Item::new(String::new()).cost(Duration::from_millis(millis)));
                spent += millis;
            }
        }
        spent
    }
    let builder = || Cache::builder(CAPACITY).eviction_policy(herdless::EvictionPolicy::LoadTime);
    let running = builder().build().unwrap();
    spent(&running, 1, 60 * CAPACITY);
    let restarted = restored(builder(), &saved(&running), Restore::AsSaved);
    // A cache that goes by no cost saves none.
    let blind = restored(Cache::builder(CAPACITY), &saved(&running), Restore::AsSaved);
    let forgetful = restored(builder(), &saved(&blind), Restore::AsSaved);
    let [running, restarted, forgetful] =
        [running, restarted, forgetful].map(|cache| spent(&cache, 2, 20 * CAPACITY));
    println!("ms: {running} running, {restarted} restarted, {forgetful} without costs");
    assert!(restarted * 100 <= running * 105 && forgetful * 100 > running * 115);
}

#[test]
fn memory_does_not_grow_with_the_snapshot() {
    let (clock, file) = (MockClock::new(), tempfile::tempfile().unwrap());
    let before = builder(&clock).build().unwrap();
    (0..400).for_each(|key| before.insert(key, "x".repeat(50_000)));
    let saving = allocation_counter::measure(|| _ = before.save(&file).unwrap());
    std::io::Seek::rewind(&mut &file).unwrap();
    let small = Cache::new(10);
    let restore = || assert_eq!(small.restore(&file, Restore::AsSaved).unwrap(), 10);
    let restoring = allocation_counter::measure(restore);
    assert!(
        saving.bytes_max < 1 << 20 && restoring.bytes_max < 3 << 20,
        "{saving:?} {restoring:?}"
    );
}
