//! What one call may ask for, and what it is told.

use std::time::Duration;

use herdless::{Item, LoadError, LoadOptions, Served, Source};

use crate::support::*;

const PLAIN: LoadOptions = LoadOptions::new();

#[track_caller]
fn told(call: Call<Result<Served<u32>, LoadError<Down>>>) -> (u32, Source, Duration) {
    let served = call.join().unwrap();
    (served.value, served.source, served.age)
}

with_every_loader! {
    fn a_caller_learns_its_values_source_and_age(mode) {
        let rig = mode.rig(serving_stale);
        let (leader, query) = (rig.call_with(KEY, PLAIN), rig.query());
        let follower = rig.joining(1, || rig.call_with(KEY, PLAIN));
        rig.clock.advance(secs(1));
        query.answer(1);
        for (call, coalesced) in [(leader, false), (follower, true)] {
            let served = call.join().unwrap();
            assert_eq!((served.source, served.age), (Source::Loaded, Duration::ZERO));
            assert_eq!(served.coalesced, coalesced);
        }

        rig.clock.advance(secs(10));
        assert_eq!(told(rig.call_with(KEY, PLAIN)), (1, Source::Fresh, secs(10)));
        rig.clock.advance(TTL);
        let _refresh = lease(&rig.cache, KEY);
        assert_eq!(told(rig.call_with(KEY, PLAIN)), (1, Source::Stale, secs(70)));
    }

    fn a_caller_learns_how_long_its_value_stays_fresh(mode) {
        let rig = mode.rig(serving_stale);
        let fresh_for = |call: Call<Result<Served<u32>, _>>| call.join().unwrap().fresh_for;
        let own_ttl = Item::new(1).ttl(secs(7));
        let items = [(Item::new(1).transient(), secs(0)), (own_ttl, secs(7)), (1.into(), TTL)];
        for (item, ttl) in items {
            rig.cache.invalidate(&KEY);
            let (leader, query) = (rig.call_with(KEY, PLAIN), rig.query());
            let follower = rig.joining(1, || rig.call_with(KEY, PLAIN));
            query.reply(Reply::Item(item));
            assert_eq!([leader, follower].map(fresh_for), [ttl; 2]);
        }
        rig.clock.advance(secs(10));
        assert_eq!(fresh_for(rig.call_with(KEY, PLAIN)), secs(50));
        rig.clock.advance(secs(51));
        let _refresh = lease(&rig.cache, KEY);
        assert_eq!(fresh_for(rig.call_with(KEY, PLAIN)), secs(0));
    }

    fn max_age_reloads_only_an_older_value_and_shares_that_load(mode) {
        let rig = mode.rig(|cache| cache);
        let recent = || rig.value_with(KEY, PLAIN.max_age(secs(10)));
        rig.cache.insert(KEY, 1);
        rig.clock.advance(secs(10));
        assert_eq!(recent().join(), Ok(1));
        rig.clock.advance(NANO);
        for reply in [Reply::Fail, Reply::Value(2)] {
            let expected = if matches!(reply, Reply::Fail) { failed() } else { Ok(2) };
            let calls: Vec<_> = rig.joining(9, || (0..10).map(|_| recent()).collect());
            assert_eq!(rig.call(KEY).join(), Ok(1));
            rig.query().reply(reply);
            Rig::expect(calls, expected);
        }
        assert_eq!((recent().join(), rig.queries()), (Ok(2), 2));
    }

    fn a_calls_own_timeout_may_be_shorter_or_longer_than_the_caches(mode) {
        let rig = mode.rig(|cache| cache.wait_timeout(secs(2)));
        let held = lease(&rig.cache, KEY);
        let within = |timeout| rig.joining(1, || rig.call_with(KEY, PLAIN.timeout(secs(timeout))));
        assert_eq!(within(0).join(), Err(LoadError::Timeout));
        let (short, long) = (within(1), within(4));
        rig.clock.advance(secs(1));
        assert_eq!(short.join(), Err(LoadError::Timeout));
        rig.clock.advance(secs(2));
        held.publish(1);
        assert_eq!(told(long).0, 1);
    }

    fn a_renewed_lease_does_not_extend_a_deadline(mode) {
        let rig = mode.rig(|cache| cache.lease(secs(2)));
        let first = lease(&rig.cache, KEY);
        let call = rig.joining(1, || rig.call_with(KEY, PLAIN.timeout(secs(3))));
        rig.clock.advance(secs(1));
        first.renew();
        rig.clock.advance(secs(1));
        first.renew();
        rig.clock.advance(secs(1));
        assert_eq!((call.join(), rig.queries()), (Err(LoadError::Timeout), 0));
    }

    fn fresh_only_waits_for_the_refresh_and_gets_its_error(mode) {
        let rig = mode.rig(|cache| serving_stale(cache).stale_if_error(WINDOW));
        rig.expire_a_value();
        let strict = || rig.call_with(KEY, PLAIN.fresh_only());
        for _ in 0..2 {
            let (leader, query) = (strict(), rig.query());
            let follower = rig.joining(1, strict);
            assert_eq!(rig.call(KEY).join(), Ok(1));
            query.fail();
            assert_eq!((leader.join(), follower.join()), (failed(), failed()));
        }
        assert_eq!((strict().join(), rig.queries()), (failed(), 2));

        rig.clock.advance(secs(1));
        rig.always(Reply::Value(2));
        assert_eq!(told(strict()), (2, Source::Loaded, Duration::ZERO));
    }

    fn a_soft_timeout_prefers_the_new_value_and_settles_for_the_old(mode) {
        let rig = mode.rig(serving_stale);
        rig.expire_a_value();
        let refresh = lease(&rig.cache, KEY);
        let soft = |wait| rig.joining(1, || rig.call_with(KEY, PLAIN.soft_timeout(secs(wait))));
        let (hasty, patient) = (soft(1), soft(2));
        rig.clock.advance(secs(1));
        assert_eq!(told(hasty), (1, Source::Stale, secs(61)));
        refresh.publish(2);
        assert_eq!(told(patient), (2, Source::Loaded, Duration::ZERO));
    }

    fn a_soft_timeout_goes_on_waiting_when_there_is_nothing_to_take(mode) {
        let rig = mode.rig(|cache| cache.ttl(TTL).stale_while_revalidate(secs(1)));
        rig.expire_a_value();
        let refresh = lease(&rig.cache, KEY);
        let call = rig.joining(1, || rig.call_with(KEY, PLAIN.soft_timeout(secs(1))));
        rig.clock.advance(secs(1));
        refresh.publish(2);
        assert_eq!(told(call).0, 2);
    }

    fn reload_replaces_a_fresh_value_that_others_go_on_taking(mode) {
        let rig = mode.rig(|cache| cache);
        rig.cache.insert(KEY, 1);
        let (call, query) = (rig.call_with(KEY, PLAIN.reload()), rig.query());
        assert_eq!((rig.call(KEY).join(), rig.cache.get(&KEY)), (Ok(1), Some(1)));
        query.answer(2);
        assert_eq!((told(call).0, rig.cache.get(&KEY)), (2, Some(2)));

        rig.always(Reply::Fail);
        assert_eq!(rig.call_with(KEY, PLAIN.reload()).join(), failed());
        assert_eq!(rig.cache.get(&KEY), Some(2));
    }

    fn reload_overtakes_a_load_in_flight_and_a_backoff(mode) {
        let rig = mode.rig(|cache| cache);
        rig.always(Reply::Value(2));
        let older = lease(&rig.cache, KEY);
        (0..2).for_each(|_| lease(&rig.cache, 0).fail(Down));
        for key in [KEY, 0] {
            assert_eq!(told(rig.call_with(key, PLAIN.reload().fresh_only())).0, 2);
        }
        assert!(!older.publish(1));
    }
}

with_either_loader! {
    fn a_value_that_is_kept_as_previous_is_shown_to_its_loader_and_to_nobody_else(mode) {
        for is_own in [false, true] {
            let rig = mode.rig(|cache| if is_own { cache } else { cache.keep_as_previous(WINDOW) });
            let item = Item::new(1).ttl(secs(0));
            rig.cache.insert_item(KEY, if is_own { item.keep_as_previous(WINDOW) } else { item });
            for (step, expected) in [(WINDOW - NANO, Some(1)), (secs(10), None)] {
                rig.clock.advance(step);
                rig.cache.maintain();
                let (call, query) = (rig.value_with(KEY, PLAIN), rig.query());
                assert_eq!(query.previous.as_ref().map(|old| *old.value()), expected);
                query.fail();
                assert_eq!((call.join(), rig.cache.get(&KEY)), (failed(), None));
            }
        }
    }
}

with_owned_loader! {
    fn the_caller_that_starts_a_refresh_has_its_soft_timeout_too(mode) {
        let rig = mode.rig(serving_stale);
        rig.expire_a_value();
        let (call, query) = (rig.call_with(KEY, PLAIN.soft_timeout(secs(1))), rig.query());
        rig.clock.advance(secs(1));
        assert_eq!(told(call), (1, Source::Stale, secs(61)));
        query.answer(2);
        rig.settle();
        assert_eq!(rig.cache.get(&KEY), Some(2));
    }
}

with_callers_loader! {
    fn a_timeout_cancels_the_calls_own_loader_only_if_that_is_async(mode) {
        let rig = mode.rig(|cache| cache);
        let (leader, query) = (rig.call_with(KEY, PLAIN.timeout(secs(1))), rig.query());
        let waiters = rig.follow(KEY, 4);
        rig.clock.advance(secs(1));
        if mode.has_threads() {
            query.answer(1);
            assert_eq!(told(leader).0, 1);
        } else {
            assert_eq!((leader.join(), query.is_cancelled()), (Err(LoadError::Timeout), true));
            rig.query().answer(1);
        }
        Rig::expect(waiters, Ok(1));
    }
}
