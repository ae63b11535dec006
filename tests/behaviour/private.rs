//! Answers that only their own caller may have.

use herdless::{Item, LoadOptions};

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
fn a_private_value_that_is_inserted_is_not_stored() {
    let (cache, _) = mocked(|cache| cache);
    cache.insert(KEY, 1);
    cache.insert_item(KEY, Item::new(2).private().transient());
    assert!(cache.is_empty());
}
