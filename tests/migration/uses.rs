//! A use is a call that gives the user the value or stores theirs. The cache's own work is none.

use herdless::Update;

use crate::support::*;

const IDLE: std::time::Duration = secs(25);

/// Each expects `KEY` to have a fresh value.
const USES: [fn(&Numbers); 6] = [
    |cache| assert!(cache.insert_if_absent(KEY, 2).is_some()),
    |cache| assert!(cache.update(KEY, |_| Update::Keep).is_some()),
    |cache| _ = cache.update(KEY, |old| Update::Set(*old.unwrap())),
    |cache| _ = cache.update(KEY, |old| Update::SetKeepingDeadline(*old.unwrap())),
    |cache| assert!(matches!(cache.claim(&KEY), herdless::Claim::Fresh(_))),
    |cache| assert_eq!(cache.get_or_load_many(&[KEY], |_| ok([]))[0], Ok(Some(1))),
];

const NO_USES: [fn(&Numbers); 6] = [
    |cache| _ = cache.contains_key(&KEY),
    |cache| _ = cache.peek(&KEY),
    |cache| _ = cache.hottest_keys(1),
    |cache| _ = cache.invalidate_if(&KEY, |_| false),
    |cache| cache.retain(|_, _| true),
    |cache| cache.maintain(),
];

#[test]
fn each_use_postpones_idleness() {
    for (number, call) in USES.iter().enumerate() {
        let (cache, clock) = mocked(|cache| cache.time_to_idle(IDLE));
        cache.insert(KEY, 1);
        for _ in 0..6 {
            clock.advance(secs(10));
            cache.maintain();
            call(&cache);
        }
        clock.advance(IDLE - NANO);
        assert_eq!(cache.peek(&KEY), Some(1), "use {number}");
        clock.advance(NANO);
        assert_eq!(cache.peek(&KEY), None, "use {number}");
    }
}

#[test]
fn other_calls_do_not_postpone_idleness() {
    for (number, call) in NO_USES.iter().enumerate() {
        let (cache, clock) = mocked(|cache| cache.time_to_idle(IDLE));
        cache.insert(KEY, 1);
        clock.advance(IDLE - NANO);
        call(&cache);
        clock.advance(NANO);
        assert_eq!(cache.peek(&KEY), None, "call {number}");
    }
}

#[test]
fn each_use_counts_for_eviction() {
    for (number, call) in USES.iter().enumerate() {
        let (cache, _) = mocked(|cache| cache);
        (0..50).for_each(|key| cache.insert(key, 1));
        call(&cache);
        assert_eq!(cache.hottest_keys(1), [KEY], "use {number}");
    }
}
