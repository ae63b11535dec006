//! Invalidating a tag concerns only the entries and the loads that carry it.

use herdless::{Item, LoadOptions};

use crate::support::*;

fn tagged(value: u32, tag: &str) -> Reply {
    Reply::Item(Item::new(value).tag(tag))
}

fn value(call: Call<Result<herdless::Served<u32>, herdless::LoadError<Down>>>) -> u32 {
    call.join().unwrap().value
}

with_every_call! {
    fn a_load_without_the_tag_is_shared_and_stored(mode) {
        for reply in [Reply::Value(1), tagged(1, "other")] {
            let rig = mode.rig(|cache| cache);
            let call = || rig.call_with(KEY, LoadOptions::new());
            let (mut calls, query) = (vec![call()], rig.query());
            for _ in 0..5 {
                rig.cache.invalidate_tag("red");
                calls.push(rig.joining(1, call));
            }
            query.reply(reply);
            calls.into_iter().for_each(|call| assert_eq!(value(call), 1));
            assert_eq!((rig.cache.get(&KEY), rig.queries()), (Some(1), 1));
        }
    }

    fn a_result_with_the_tag_goes_only_to_those_who_came_before(mode) {
        let rig = mode.rig(|cache| cache);
        let call = || rig.call_with(KEY, LoadOptions::new());
        let (leader, query) = (call(), rig.query());
        let early = rig.joining(1, call);
        rig.cache.invalidate_tag("red");
        let late = [(); 3].map(|()| rig.joining(1, call));
        query.reply(tagged(1, "red"));
        assert_eq!([leader, early].map(value), [1, 1]);
        let again = rig.query();
        assert_eq!(rig.cache.get(&KEY), None);
        again.reply(tagged(2, "red"));
        assert_eq!(late.map(value), [2; 3]);
        assert_eq!((rig.cache.get(&KEY), rig.queries()), (Some(2), 2));
    }

    fn a_refresh_of_a_tagged_value_is_not_stored(mode) {
        let rig = mode.rig(serving_stale);
        rig.cache.insert_item(KEY, Item::new(1).tag("red"));
        rig.clock.advance(TTL);
        let (_call, query) = rig.lead(KEY);
        rig.cache.invalidate_tag("red");
        query.answer(2);
        rig.settle();
        assert_eq!((rig.cache.get(&KEY), rig.cache.len()), (None, 0));
    }
}

with_every_loader! {
    fn a_load_that_begins_after_the_invalidation_is_stored(mode) {
        let rig = mode.rig(|cache| cache.max_concurrent_loads(1));
        let (_call, running) = rig.lead(1);
        let queued = rig.queueing(|| rig.call_with(KEY, LoadOptions::new()));
        rig.cache.invalidate_tag("red");
        running.answer(1);
        rig.query().reply(tagged(2, "red"));
        assert_eq!((value(queued), rig.cache.get(&KEY)), (2, Some(2)));
    }
}

with_callers_loader! {
    fn a_bulk_call_that_joins_after_the_invalidation_loads_again(mode) {
        let rig = mode.rig(|cache| cache);
        let [red, blue] = [1, 2].map(|key| lease(&rig.cache, key));
        rig.cache.invalidate_tag("red");
        let call = rig.joining(2, || rig.call_many(&[1, 2]));
        assert!(blue.publish(Item::new(20).tag("blue")));
        assert!(!red.publish(Item::new(10).tag("red")));
        rig.query().answer(11);
        assert_eq!(call.join(), [Ok(Some(11)), Ok(Some(20))]);
    }
}

#[test]
fn a_waiter_that_joins_after_the_invalidation_is_told_to_claim_again() {
    let (cache, _clock) = mocked(|cache| cache);
    let (lease, early) = (lease(&cache, KEY), waiter(&cache, KEY));
    cache.invalidate_tag("red");
    let late = waiter(&cache, KEY);
    assert!(!lease.publish(Item::new(1).tag("blue").tag("red")));
    assert_eq!((early.wait(), late.wait()), (Some(1), None));
}

#[test]
fn a_tag_belongs_to_the_value_and_not_to_the_key() {
    let (cache, _clock) = mocked(|cache| cache);
    (1..=3).for_each(|key| cache.insert_item(key, Item::new(key).tag("red")));
    cache.insert(1, 10);
    cache.insert_item(2, Item::new(20).tag("blue"));
    cache.invalidate_tag("red");
    assert_eq!([1, 2, 3].map(|key| cache.get(&key)), [Some(10), Some(20), None]);
}

#[test]
fn a_tagged_load_that_outlasts_the_log_is_not_stored() {
    let (cache, clock) = mocked(|cache| cache);
    let [red, plain] = [1, 2].map(|key| lease(&cache, key));
    cache.invalidate_tag("red");
    for _ in 0..3 {
        clock.advance(secs(600));
        cache.maintain();
    }
    assert!(!red.publish(Item::new(1).tag("red")));
    assert!(plain.publish(2));
    assert!(lease(&cache, 1).publish(Item::new(1).tag("red")));
}
