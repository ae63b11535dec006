//! Answers that only their own caller may have.

use std::sync::{Arc, OnceLock};

use herdless::{Cache, Item, LoadError, LoadOptions, Loader, LoadingCache, MockClock};

use crate::support::*;

const CALLERS: u32 = 50;

fn private(value: u32) -> Reply {
    Reply::Item(Item::new(value).private())
}

/// Answers so many queries, which must all be running at once, each with a value of its own.
fn answer_each(rig: &Rig, calls: Vec<Call<Value>>) {
    let queries: Vec<_> = calls.iter().map(|_| rig.query()).collect();
    (1..).zip(queries).for_each(|(value, query)| query.reply(private(value)));
    let mut values: Vec<_> = calls.into_iter().map(|call| call.join().unwrap()).collect();
    values.sort_unstable();
    assert!(values.into_iter().eq(1..=CALLERS), "a private value was shared");
}

fn calls(rig: &Rig) -> Vec<Call<Value>> {
    (0..CALLERS).map(|_| rig.value_with(KEY, LoadOptions::new())).collect()
}

with_every_call! {
    fn the_waiters_for_a_private_answer_load_together_and_later_callers_do_not_wait(mode) {
        let rig = mode.rig(|cache| cache.ttl(TTL).stale_if_error(WINDOW).max_concurrent_loads(99));
        rig.expire_a_value();
        let (leader, query) = (rig.value_with(KEY, LoadOptions::new()), rig.query());
        let waiters = rig.joining(CALLERS.into(), || calls(&rig));
        query.reply(private(0));
        assert_eq!(leader.join(), Ok(0));
        answer_each(&rig, waiters);
        answer_each(&rig, calls(&rig));
        let stats = rig.cache.stats();
        assert_eq!((rig.cache.get(&KEY), stats.coalesced, stats.fenced), (None, CALLERS.into(), 0));
        rig.always(Reply::Fail);
        assert_eq!(rig.call(KEY).join(), failed(), "the old value is gone");
    }

    fn the_waiters_load_together_even_if_the_cache_is_not_to_remember(mode) {
        let rig = mode.rig(|cache| cache.max_concurrent_loads(99));
        let held = lease(&rig.cache, KEY);
        let waiters = rig.joining(CALLERS.into(), || calls(&rig));
        assert!(!held.publish(Item::new(0).private().ttl(secs(0))));
        let queries: Vec<_> = waiters.iter().map(|_| rig.query()).collect();
        queries.into_iter().for_each(|query| query.reply(private(1)));
        Rig::expect(waiters, Ok(1));
    }

    fn a_private_error_reaches_nobody_else_and_pauses_nobody(mode) {
        let rig = mode.rig(|cache| cache);
        let (leader, query) = (rig.value_with(KEY, LoadOptions::new()), rig.query());
        let waiter = rig.joining(1, || rig.value_with(KEY, LoadOptions::new()));
        query.reply(Reply::Item(Item::failed(Down).private()));
        rig.query().reply(private(1));
        assert_eq!((leader.join(), waiter.join()), (failed(), Ok(1)));
        for reply in [Reply::Fail, Reply::Fail, Reply::Fail, private(2)] {
            let call = rig.value_with(KEY, LoadOptions::new());
            rig.query().reply(reply);
            drop(call.join());
        }
    }

    fn a_hung_load_of_a_private_key_is_taken_over(mode) {
        let rig = mode.rig(|cache| cache.lease(secs(1)));
        lease(&rig.cache, KEY).publish(Item::new(0).private());
        let _hung = lease(&rig.cache, KEY);
        rig.clock.advance(secs(1));
        let (call, query) = rig.lead(KEY);
        query.answer(2);
        assert_eq!((call.join(), rig.cache.get(&KEY)), (Ok(2), Some(2)));
    }

    fn callers_share_loads_again_after_a_while_or_a_public_answer(mode) {
        for is_answered in [false, true] {
            let rig = mode.rig(|cache| cache.ttl(secs(1)));
            lease(&rig.cache, KEY).publish(Item::new(0).private().ttl(TTL));
            assert!(!is_answered || lease(&rig.cache, KEY).publish(1));
            rig.clock.advance(if is_answered { secs(1) } else { TTL });
            let (leader, query) = rig.lead(KEY);
            let waiters = rig.follow(KEY, 4);
            query.answer(2);
            Rig::expect(waiters.into_iter().chain([leader]), Ok(2));
        }
    }
}

#[test]
fn loaders_of_private_keys_that_need_each_other_are_told() {
    let own = Arc::new(OnceLock::<LoadingCache<u32, u32, Down>>::new());
    let handle = Arc::downgrade(&own);
    let loader = Loader::blocking(move |key, _| {
        let other = handle.upgrade().unwrap().get().unwrap().get(&(1 - key));
        ok(Item::new(other.unwrap_or_else(|error| (error == LoadError::Recursive).into()))
            .private())
    });
    let builder = Cache::builder(10).clock(MockClock::new());
    let loading = own.get_or_init(|| builder.build_loading(loader).unwrap());
    for key in [0, 1] {
        lease(loading.cache(), key).publish(Item::new(0).private());
    }
    assert_eq!(loading.get(&0), Ok(1));
    assert!(loading.cache().stats().loads < 10);
}

#[test]
fn a_private_value_that_is_inserted_is_not_stored() {
    let (cache, _) = mocked(|cache| cache);
    cache.insert(KEY, 1);
    cache.insert_item(KEY, Item::new(2).private().transient());
    assert!(cache.is_empty());
}
