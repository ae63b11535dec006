//! What the cache makes of its backend as a whole, and what the user can tell it.

use std::future::pending;

use futures::FutureExt;
use herdless::{BackendState, Cache, ErrorMeaning, LoadOptions, MockClock, Source};

use crate::support::*;

fn keeping_old_values(builder: Builder) -> Builder {
    builder.ttl(TTL).stale_if_error(secs(3600))
}

fn meaning(meaning: ErrorMeaning) -> impl FnOnce(Builder) -> Builder {
    move |builder| keeping_old_values(builder).classify_errors(move |_: &Down| meaning)
}

/// Gives the keys from 0 to 99 the value 1, and moves to the end of their TTL.
fn expire_values(rig: &Rig) {
    (0..100).for_each(|key| rig.cache.insert(key, 1));
    rig.clock.advance(TTL);
}

/// A second of failures, of ten keys that have old values.
fn fail_many_keys(rig: &Rig) {
    rig.always(Reply::Fail);
    for key in 10..20 {
        _ = rig.call(key).join();
        rig.settle();
        rig.clock.advance(millis(100));
    }
}

with_every_call! {
    fn a_final_error_ends_a_value_that_is_served_during_its_refresh(mode) {
        let rig = mode.rig(|cache| serving_stale(meaning(ErrorMeaning::Final)(cache)));
        rig.expire_a_value();
        rig.always(Reply::Fail);
        _ = rig.call(KEY).join();
        until("the value to go", || rig.cache.is_empty());
        assert_eq!(rig.call(KEY).join(), failed());
    }

    fn an_ordinary_error_backs_nothing_off_and_blames_nobody(mode) {
        let rig = mode.rig(meaning(ErrorMeaning::Ordinary));
        expire_values(&rig);
        fail_many_keys(&rig);
        (0..10).for_each(|_| assert_eq!(rig.call(500).join(), failed()));
        assert_eq!((rig.queries(), rig.cache.stats().backend), (20, BackendState::Healthy));
    }

    fn an_old_value_says_whether_it_stands_in_for_an_error(mode) {
        let rig = mode.rig(|cache| keeping_old_values(serving_stale(cache)));
        let served = || {
            let served = rig.call_with(KEY, LoadOptions::new()).join().unwrap();
            (served.source, served.is_fallback, rig.cache.stats().fallbacks)
        };
        rig.expire_a_value();
        let refresh = lease(&rig.cache, KEY);
        assert_eq!(served(), (Source::Stale, false, 0));
        drop(refresh);
        rig.clock.advance(WINDOW);
        rig.always(Reply::Fail);
        // The last is served at once, during the backoff.
        (1..=3).for_each(|count| assert_eq!(served(), (Source::Stale, true, count)));
        assert_eq!(rig.queries(), 2);
    }

    fn keys_that_have_never_loaded_do_not_count_against_the_backend(mode) {
        let rig = mode.rig(keeping_old_values);
        rig.expire_a_value();
        fail_many_keys(&rig);
        rig.always(Reply::Value(2));
        assert_eq!((rig.cache.stats().backend, rig.call(KEY).join()), (BackendState::Healthy, Ok(2)));
    }
}

with_every_loader! {
    fn a_final_error_ends_the_old_value(mode) {
        let rig = mode.rig(meaning(ErrorMeaning::Final));
        rig.expire_a_value();
        let (leader, query) = rig.lead(KEY);
        let waiters = rig.follow(KEY, 3);
        query.fail();
        Rig::expect(waiters.into_iter().chain([leader]), failed());
        rig.always(Reply::Fail);
        (0..10).for_each(|_| assert_eq!(rig.call(KEY).join(), failed()));
        assert_eq!((rig.queries(), rig.cache.len(), rig.cache.stats().fallbacks), (3, 0, 0));
    }

    fn an_error_can_name_its_own_pause(mode) {
        let pause = ErrorMeaning::RetryAfter(secs(30));
        let rig = mode.rig(|cache| meaning(pause)(cache).backoff(secs(0), secs(0)));
        rig.always(Reply::Fail);
        (0..3).for_each(|key| assert_eq!(rig.call(key).join(), failed()));
        rig.always(Reply::Value(2));
        rig.clock.advance(secs(30) - NANO);
        // Not even a backend that has recovered ends it.
        assert_eq!((rig.call(KEY).join(), rig.call(0).join()), (Ok(2), failed()));
        rig.clock.advance(NANO);
        assert_eq!((rig.call(0).join(), rig.queries()), (Ok(2), 5));
    }

    fn old_values_are_served_without_a_load_until_a_probe_succeeds(mode) {
        let rig = mode.rig(keeping_old_values);
        expire_values(&rig);
        fail_many_keys(&rig);
        assert_eq!(rig.cache.stats().backend, BackendState::Down);
        (20..100).for_each(|key| assert_eq!(rig.call(key).join(), Ok(1)));
        rig.settle();
        assert!(rig.queries() <= 11, "{} queries", rig.queries());
        // A caller that takes no old value still loads.
        assert_eq!(rig.call_with(99, LoadOptions::new().fresh_only()).join(), failed());

        rig.always(Reply::Value(2));
        rig.clock.advance(secs(1));
        _ = rig.call(KEY).join();
        until("the probe", || rig.cache.get(&KEY) == Some(2));
        assert_eq!(rig.cache.stats().backend, BackendState::Healthy);
        assert_eq!(rig.call(50).join(), Ok(2));
    }

    fn the_end_of_an_outage_ends_the_backoffs_that_it_caused(mode) {
        let rig = mode.rig(|cache| cache.backoff(secs(60), secs(60)));
        fail_many_keys(&rig);
        fail_many_keys(&rig);
        rig.always(Reply::Value(2));
        assert_eq!([10, KEY, 10].map(|key| rig.call(key).join()), [failed(), Ok(2), Ok(2)]);
    }

    fn callers_get_old_values_once_loads_that_nobody_leaves_are_overdue(mode) {
        let rig = mode.rig(keeping_old_values);
        expire_values(&rig);
        let _hung: Vec<_> = (0..8).map(|key| rig.lead(key)).collect();
        rig.clock.advance(DEFAULT_LEASE + NANO);
        // The next load to begin shows it, and one more goes through as a probe.
        let _cold = rig.call(500);
        until("the verdict", || rig.cache.stats().backend == BackendState::Down);
        let _probe = rig.call(8);
        let calls: Vec<_> = (10..50).map(|key| rig.call(key)).collect();
        until("the old values", || rig.cache.stats().fallbacks >= 40);
        assert!(rig.queries() <= 12, "{} queries", rig.queries());
        drop(calls);
    }

    fn loads_that_nobody_leaves_hold_others_back_only_past_a_lease_that_was_set(mode) {
        for (has_lease, is_on) in [(true, true), (true, false), (false, true)] {
            let leased = |cache: Builder| if has_lease { cache.lease(DEFAULT_LEASE) } else { cache };
            let rig = mode.rig(|cache| leased(cache).congestion_control(is_on));
            let holds_back = has_lease && is_on;
            let _hung: Vec<_> = (0..8).map(|key| rig.lead(key)).collect();
            rig.clock.advance(DEFAULT_LEASE + NANO);
            let _calls: Vec<_> = (10..30).map(|key| rig.call(key)).collect();
            until("the verdict", || rig.cache.stats().backend == BackendState::Down);
            assert_eq!(rig.cache.stats().load_limit.is_some_and(|limit| limit < 8), holds_back);
            // A takeover may add to them.
            until("every load to begin", || holds_back || rig.queries() >= 28);
        }
    }

    fn the_cap_can_be_changed_while_loads_run(mode) {
        let rig = mode.rig(|cache| cache.max_concurrent_loads(1));
        let (first, query) = rig.lead(0);
        let queued: Vec<_> = (1..5).map(|key| rig.queueing(|| rig.call(key))).collect();
        rig.cache.set_max_concurrent_loads(3).unwrap();
        let running = [query, rig.query(), rig.query()];

        rig.cache.set_max_concurrent_loads(1).unwrap();
        assert!(rig.cache.set_max_concurrent_loads(0).is_err());
        running.into_iter().for_each(|query| query.answer(1));
        let alone = rig.query();
        let stats = rig.cache.stats();
        assert_eq!((stats.load_limit, stats.loads_queued, rig.queries()), (Some(1), 1, 4));

        rig.cache.set_max_concurrent_loads(usize::MAX).unwrap();
        [rig.query(), alone].into_iter().for_each(|query| query.answer(1));
        Rig::expect(queued.into_iter().chain([first]), Ok(1));
        assert_eq!((rig.most_at_once(), rig.cache.stats().load_limit), (3, None));
    }

    fn a_cap_can_be_set_on_a_cache_that_had_none(mode) {
        let rig = mode.rig(|cache| cache);
        rig.cache.set_max_concurrent_loads(1).unwrap();
        let (_first, query) = rig.lead(0);
        let second = rig.queueing(|| rig.call(1));
        query.answer(0);
        rig.query().answer(1);
        assert_eq!((second.join(), rig.most_at_once()), (Ok(1), 1));
    }
}

with_either_loader! {
    fn the_permits_of_lost_loads_come_back(mode) {
        let rig = mode.rig(|cache| cache.max_concurrent_loads(4).wait_timeout(secs(3600)));
        // Nobody waits for these but their own loaders' callers.
        let _lost: Vec<_> = (0..4).map(|key| match mode.owns_loader {
            true => (rig.loading().refresh(&key), None, rig.query()),
            false => ((), Some(rig.call(key)), rig.query()),
        }).collect();
        let calls: Vec<_> = (10..14).map(|key| rig.queueing(|| rig.call(key))).collect();
        rig.clock.advance(DEFAULT_LEASE + NANO);
        let probe = rig.query();
        assert_eq!((rig.queries(), rig.cache.stats().loads_queued), (5, 3));

        probe.answer(1);
        let rest: Vec<_> = (0..3).map(|_| rig.query()).collect();
        assert_eq!(rig.cache.stats().loads_written_off, 4);
        rest.into_iter().for_each(|query| query.answer(1));
        Rig::expect(calls, Ok(1));
    }
}

#[test]
fn each_error_type_has_its_own_classifier_and_one_that_panics_says_nothing() {
    let (cache, clock) = mocked(|cache| {
        meaning(ErrorMeaning::Final)(cache).classify_errors(|_: &u8| panic_quietly())
    });
    cache.insert(KEY, 1);
    clock.advance(TTL);
    assert_eq!(cache.get_or_load(&KEY, || Err(0_u8)), Ok(1));
    assert_eq!(cache.get_or_load(&KEY, || Err(Down)), failed());
}

#[test]
fn a_probe_whose_old_value_has_gone_is_not_cut_short() {
    let clock = MockClock::new();
    let builder = Cache::<u32, u32>::builder(1_000).clock(clock.clone());
    let cache = builder.ttl(secs(60)).stale_if_error(secs(3600)).build().unwrap();
    (0..100).for_each(|key| cache.insert(key, 1));
    clock.advance(secs(60));
    let call = |key| cache.entry(key).get_or_insert_with_async(pending).boxed();
    let mut left = Vec::from_iter((0..10).map(call));
    left.iter_mut().for_each(|call| assert_eq!(call.now_or_never(), None));
    clock.advance(secs(1));
    drop(left);
    assert_eq!(cache.stats().backend, BackendState::Down);

    clock.advance(secs(2));
    let mut probe = call(50);
    assert_eq!((&mut probe).now_or_never(), None);
    cache.invalidate(&50);
    clock.advance(secs(10));
    assert_eq!(probe.now_or_never(), None);
}
