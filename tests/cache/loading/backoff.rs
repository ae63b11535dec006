//! A key's backoff holds whatever else goes on, and remembered errors are bounded.

use std::cell::Cell;
use std::sync::Arc;

use futures::FutureExt;
use herdless::{Cache, LoadError, MockClock};

use crate::support::*;

with_every_loader! {
    fn a_failure_counts_though_its_load_was_superseded_by_retain_or_a_mark(mode) {
        let changes: [fn(&Numbers); 2] = [|cache| cache.retain(|_, _| true), |cache| _ = cache.mark_stale(&KEY)];
        for change in changes {
            let rig = mode.rig(|cache| cache);
            for _ in 0..2 {
                let (call, query) = rig.lead(KEY);
                change(&rig.cache);
                query.fail();
                assert_eq!(call.join(), failed());
            }
            change(&rig.cache);
            rig.expect_all(KEY, 3, failed());
            assert_eq!(rig.queries(), 2);
        }
    }

    fn invalidating_a_tag_or_other_keys_keeps_the_backoff(mode) {
        let rig = mode.rig(|cache| cache);
        for _ in 0..2 {
            let (call, query) = rig.lead(KEY);
            rig.cache.invalidate_tag("unused");
            rig.cache.invalidate_keys_if(|key| *key != KEY);
            query.fail();
            assert_eq!(call.join(), failed());
        }
        rig.expect_all(KEY, 3, failed());
        assert_eq!(rig.queries(), 2);
    }
}

#[test]
fn callers_with_two_error_types_both_back_off() {
    let ((cache, _clock), loads) = (mocked(|cache| cache), Cell::new(0));
    let count = || loads.set(loads.get() + 1);
    for _ in 0..50 {
        let thread = cache.get_or_load(&KEY, || Err(Down).inspect_err(|_| count()));
        let task = cache.get_or_load_async(&KEY, || async { Err("text").inspect_err(|_| count()) });
        assert_eq!(thread, failed());
        assert_eq!(task.now_or_never(), Some(Err(LoadError::Failed("text".into()))));
    }
    assert!(loads.get() <= 4, "{} loads", loads.get());
}

#[test]
fn a_hot_keys_backoff_holds_in_a_flood_of_failing_keys() {
    let ((cache, clock), mut hot_loads) = (mocked(|cache| cache), 0);
    let mut one_offs = KEY + 1..;
    for _ in 0..500 {
        let hot = cache.get_or_load(&KEY, || {
            hot_loads += 1;
            Err(Down)
        });
        assert_eq!(hot, failed());
        one_offs.by_ref().take(100).for_each(|key| drop(cache.get_or_load(&key, || Err(Down))));
        clock.advance(millis(20));
    }
    assert!(hot_loads <= 16, "{hot_loads} loads");
}

#[test]
fn remembered_errors_are_in_proportion_to_a_capacity_in_bytes() {
    let builder = Cache::<u32, Vec<u8>>::builder(1 << 20).weigher(|_, value| value.len() as u32);
    let (cache, error) = (builder.clock(MockClock::new()).build().unwrap(), Arc::new(()));
    (0..20_000).for_each(|key| drop(cache.get_or_load(&key, || Err(error.clone()))));
    until("forgotten errors to be dropped", || {
        cache.maintain();
        Arc::strong_count(&error) - 1 <= (1 << 20) / 512
    });
    assert!(Arc::strong_count(&error) > 1_000, "the latest errors are remembered");
}
