//! A good answer is kept, however late it comes and whatever has been asked for since.

use std::collections::VecDeque;

use herdless::{Item, LoadOptions};

use crate::support::*;

with_every_call! {
    fn a_late_result_answers_the_waiters_until_the_takeovers_replaces_it(mode) {
        let rig = mode.rig(|cache| cache);
        let (leader, slow) = rig.lead(KEY);
        rig.clock.advance(DEFAULT_LEASE);
        let (successor, second) = rig.take_over(KEY);
        let waiters = rig.follow(KEY, 4);
        slow.answer(1);
        Rig::expect(waiters.into_iter().chain([leader]), Ok(1));
        assert_eq!(rig.cache.get(&KEY), Some(1));
        // The caller of a background load is one more waiter.
        second.answer(2);
        Rig::expect(successor, Ok(if mode.owns_loader { 1 } else { 2 }));
        rig.settle();
        assert_eq!((rig.cache.get(&KEY), rig.cache.stats().fenced), (Some(2), 0));
    }

    fn a_lone_caller_gets_the_answer_of_a_query_that_outlasts_two_leases(mode) {
        let rig = mode.rig(|cache| cache);
        let (call, slow) = rig.lead(KEY);
        let _takeovers = [5, 10].map(|lease| {
            rig.clock.advance(secs(lease));
            matches!(mode.kind, Kind::Owned | Kind::Batch).then(|| rig.query())
        });
        rig.clock.advance(secs(5));
        slow.answer(1);
        assert_eq!((call.join(), rig.cache.get(&KEY)), (Ok(1), Some(1)));
    }

    fn a_takeover_that_fails_costs_the_first_load_nothing(mode) {
        let rig = mode.rig(|cache| cache);
        let (leader, slow) = rig.lead(KEY);
        rig.clock.advance(DEFAULT_LEASE);
        let (successor, second) = rig.take_over(KEY);
        second.fail();
        Rig::expect(successor, failed());
        until("the failure", || rig.cache.stats().load_failures == 1);
        rig.clock.advance(secs(1));
        slow.answer(1);
        assert_eq!((leader.join(), rig.cache.get(&KEY)), (Ok(1), Some(1)));
    }

    fn a_first_load_that_fails_costs_the_takeovers_waiters_nothing(mode) {
        let rig = mode.rig(|cache| cache);
        let (_leader, slow) = rig.lead(KEY);
        rig.clock.advance(DEFAULT_LEASE);
        let (successor, second) = rig.take_over(KEY);
        let waiters = rig.follow(KEY, 4);
        slow.fail();
        until("the failure", || rig.cache.stats().load_failures == 1);
        second.answer(2);
        Rig::expect(waiters.into_iter().chain(successor), Ok(2));
    }

    fn a_late_value_that_is_not_kept_still_answers_the_waiters(mode) {
        let rig = mode.rig(|cache| cache.weigher(|_, value| *value));
        let (_leader, slow) = rig.lead(KEY);
        rig.clock.advance(DEFAULT_LEASE);
        let (_successor, second) = rig.take_over(KEY);
        let waiters = rig.follow(KEY, 4);
        slow.answer(u32::MAX);
        Rig::expect(waiters, Ok(u32::MAX));
        second.answer(2);
        rig.settle();
        assert_eq!(rig.cache.get(&KEY), Some(2));
    }

    fn a_reload_spoils_no_load_and_takes_only_its_own(mode) {
        let rig = mode.rig(|cache| cache);
        let (leader, older) = rig.lead(KEY);
        let (reload, newer) = (rig.value_with(KEY, LoadOptions::new().reload()), rig.query());
        let waiters = rig.follow(KEY, 4);
        older.answer(1);
        Rig::expect(waiters.into_iter().chain([leader]), Ok(1));
        assert_eq!(rig.cache.get(&KEY), Some(1));
        newer.answer(2);
        assert_eq!((reload.join(), rig.cache.get(&KEY)), (Ok(2), Some(2)));
    }

    fn a_load_that_is_marked_stale_is_stored_as_stale(mode) {
        let rig = mode.rig(serving_stale);
        let (leader, older) = rig.lead(KEY);
        rig.cache.mark_stale(&KEY);
        let (later, newer) = rig.lead(KEY);
        older.answer(1);
        assert_eq!((leader.join(), rig.cache.get(&KEY)), (Ok(1), None));
        assert_eq!(rig.call(KEY).join(), Ok(1));
        newer.answer(2);
        assert_eq!((later.join(), rig.cache.get(&KEY), rig.queries()), (Ok(2), Some(2), 2));
    }

    fn stale_windows_count_from_the_mark(mode) {
        for is_loading in [false, true] {
            let rig = mode.rig(|cache| cache.ttl(secs(3600)).stale_while_revalidate(secs(1)));
            let running = is_loading.then(|| lease(&rig.cache, KEY));
            if !is_loading {
                rig.cache.insert(KEY, 1);
            }
            rig.cache.mark_stale(&KEY);
            rig.clock.advance(secs(1));
            assert!(running.is_none_or(|running| running.publish(1)));
            let (leader, query) = rig.lead(KEY);
            let waiters = rig.follow(KEY, 2);
            query.answer(2);
            Rig::expect(waiters.into_iter().chain([leader]), Ok(2));
        }
    }
}

with_either_loader! {
    fn an_unchanged_value_keeps_its_own_ttl_and_windows(mode) {
        let rig = mode.rig(|cache| cache);
        rig.cache.insert_item(KEY, Item::new(1).ttl(TTL).stale_if_error(WINDOW));
        for _ in 0..2 {
            rig.clock.advance(TTL);
            assert_eq!(rig.cache.get(&KEY), None);
            let (call, mut query) = (rig.call_with(KEY, LoadOptions::new()), rig.query());
            let previous = query.previous.take().unwrap();
            query.reply(Reply::Item(previous.unchanged()));
            assert_eq!((call.join().unwrap().value, rig.cache.get(&KEY)), (1, Some(1)));
        }
        rig.clock.advance(TTL + WINDOW - NANO);
        rig.always(Reply::Fail);
        assert_eq!(rig.call(KEY).join(), Ok(1));
    }
}

with_owned_loader! {
    fn a_key_that_is_refreshed_faster_than_it_loads_stays_recent(mode) {
        const QUERY: u32 = 7;
        let rig = mode.rig(|cache| cache);
        rig.cache.insert(KEY, 0);
        // In half seconds. A query brings the time at which it began.
        let (mut running, mut is_wanted) = (VecDeque::<(u32, Query)>::new(), false);
        for now in 0..120 {
            if let Some((began, query)) = running.pop_front_if(|(began, _)| now == *began + QUERY) {
                query.answer(began);
                until("the value", || rig.cache.get(&KEY) == Some(began));
            }
            if now % 2 == 0 {
                // The queued load begins first, so that it is known which one the refresh finds.
                running.extend((is_wanted && running.len() < 2).then(|| (now, rig.query())));
                rig.loading().refresh(&KEY);
                is_wanted = true;
            }
            if is_wanted && running.len() < 2 {
                running.push_back((now, rig.query()));
                is_wanted = false;
            }
            assert!(now - rig.cache.get(&KEY).unwrap() <= 20, "over 10 s old");
            rig.clock.advance(millis(500));
        }
        assert_eq!(rig.most_at_once(), 2);
    }
}
