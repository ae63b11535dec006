//! A shared value's deadlines, and what a call's options make of them.

use std::thread;
use std::time::Duration;

use futures::executor::block_on;
use herdless::{Cache, LoadOptions, Loader, MockClock, Source};

use crate::eventually;
use crate::replica::{
    Held, KEY, Replica, contend, item, join, offer, offer_at, offer_with, value_of,
};
use crate::servers::Backend;

const PLAIN: LoadOptions = LoadOptions::new();
const MINUTE: Duration = Duration::from_secs(60);
const NONE: Duration = Duration::ZERO;

on_backends!([memory, redis, memcached]:
    every_key_of_a_bulk_call_falls_back_on_its_shared_value,
    a_stale_shared_value_is_served_while_one_process_reloads,
    a_value_past_every_window_is_not_served,
    the_longest_and_shortest_durations_work,
);
on_backends!([memory]:
    a_copy_has_the_values_own_deadlines_and_tags,
    a_copy_gets_only_the_time_that_is_left,
    a_copy_has_the_values_age_and_its_whole_ttl,
    an_old_copy_is_not_due_at_once,
    a_readers_shorter_ttl_bounds_a_value_that_has_none_of_its_own,
    a_shared_value_stands_in_for_an_error_but_not_for_a_wait,
    a_cache_that_keeps_nothing_waits_for_the_new_value,
    one_process_refreshes_ahead,
    a_reload_takes_no_load_that_began_before_it,
    unchanged_renews_the_shared_value,
    a_transient_value_is_not_shared_and_removes_the_old_one,
);

fn a_stale_shared_value_is_served_while_one_process_reloads(backend: Backend) {
    let clock = MockClock::new();
    let [here, there, strict] = backend.replicas_with(|cache| cache.clock(clock.clone()));
    offer_with(&here, PLAIN, item("old").ttl(NONE).stale_while_revalidate(MINUTE)).unwrap();
    let held = Held::start(&here);
    for _ in 0..100 {
        let served = offer_with(&there, PLAIN, item("mine")).unwrap();
        assert_eq!((&*served.value, served.source), ("old", Source::Stale));
    }
    assert_eq!(there.fleet_stats().contended, 1, "a hot key does not hammer the server");
    let waiting = contend(&strict, PLAIN.fresh_only(), "mine");
    held.give("new");
    assert_eq!(value_of(waiting), "new");
    clock.advance(Duration::from_millis(100));
    assert_eq!(offer(&there, "mine"), "new");
}

fn a_value_past_every_window_is_not_served(backend: Backend) {
    let short = Duration::from_millis(20);
    let [here, there] = backend.replicas_with(|cache| cache.ttl(short).stale_if_error(short));
    offer(&here, "old");
    // memcached keeps the item for two seconds.
    thread::sleep(short * 2);
    assert!(there.get_or_load(KEY, || Err("down")).is_err());
}

fn the_longest_and_shortest_durations_work(backend: Backend) {
    for (span, second_answer) in [(NONE, "mine"), (Duration::MAX, "v")] {
        let [here, there] = [(); 2].map(|()| {
            let fleet = backend.fleet_with(|fleet| fleet.renewal_limit(span).local_ttl(span));
            join(&fleet, |cache| {
                let cache = cache.ttl(span).stale_while_revalidate(span).stale_if_error(span);
                cache.lease(span).wait_timeout(span).jitter(0.5).refresh_ahead(0.5)
            })
        });
        assert_eq!([offer(&here, "v"), offer(&there, "mine")], ["v", second_answer]);
        assert_eq!(here.fleet_stats().fallbacks + there.fleet_stats().fallbacks, 0);
    }
}

fn a_copy_has_the_values_own_deadlines_and_tags(backend: Backend) {
    let clock = MockClock::new();
    let [here] = backend.replicas_with(|cache| cache.ttl_from(|_, _| Some(MINUTE * 10)));
    let [there, tagged] = [(); 2].map(|()| {
        let fleet = backend.fleet_with(|fleet| fleet.local_ttl(Duration::MAX));
        join(&fleet, |cache| cache.ttl(MINUTE).clock(clock.clone()))
    });
    offer_with(&here, PLAIN, item("v").stale_while_revalidate(MINUTE * 5).tag("é")).unwrap();
    assert_eq!([offer(&there, "mine"), offer(&tagged, "mine")], ["v"; 2]);
    tagged.invalidate_tag("é");
    assert!(tagged.is_empty());
    for (minutes, is_fresh, is_kept) in [(9, true, true), (1, false, true), (5, false, false)] {
        clock.advance(MINUTE * minutes);
        there.maintain();
        assert_eq!((there.get(KEY).is_some(), !there.is_empty()), (is_fresh, is_kept));
    }
}

fn a_copy_gets_only_the_time_that_is_left(backend: Backend) {
    let (clock, ttl, age) = (MockClock::new(), Duration::from_secs(9), Duration::from_millis(50));
    let [here, there] = backend.replicas_with(|cache| cache.ttl(ttl).clock(clock.clone()));
    offer(&here, "v");
    thread::sleep(age);
    assert_eq!(offer(&there, "mine"), "v");
    clock.advance(ttl - age);
    assert_eq!((here.get(KEY), there.get(KEY)), (Some("v".into()), None));
}

fn a_copy_has_the_values_age_and_its_whole_ttl(backend: Backend) {
    let (clock, age) = (MockClock::new(), Duration::from_millis(100));
    let [here, there] = backend.replicas_with(|cache| cache.clock(clock.clone()));
    offer_with(&here, PLAIN, item("v").ttl(MINUTE * 30)).unwrap();
    thread::sleep(age);
    for source in [Source::Loaded, Source::Fresh] {
        let served = offer_with(&there, PLAIN, item("mine")).unwrap();
        assert!(
            served.source == source && (age * 9 / 10..MINUTE).contains(&served.age),
            "{served:?}"
        );
    }
    // The local TTL, 10 s on this store, does not become the value's.
    let unchanged =
        there.get_or_load_with(KEY, PLAIN.reload(), |old| old.map(|it| it.unchanged()).ok_or(()));
    assert_eq!(unchanged.unwrap().value, "v");
    let later =
        join(&backend.fleet_with(|it| it.local_ttl(Duration::MAX)), |it| it.clock(clock.clone()));
    assert_eq!(offer(&later, "mine"), "v");
    for (minutes, is_fresh) in [(29, true), (1, false)] {
        clock.advance(MINUTE * minutes);
        assert_eq!((later.get(KEY).is_some(), there.get(KEY)), (is_fresh, None));
    }
}

fn an_old_copy_is_not_due_at_once(backend: Backend) {
    let (clock, local_ttl) = (MockClock::new(), Duration::from_millis(10));
    let fleet = backend.fleet_with(|fleet| fleet.local_ttl(local_ttl));
    let [here, there] =
        [(); 2].map(|()| join(&fleet, |it| it.refresh_ahead(0.5).clock(clock.clone())));
    offer(&here, "v");
    thread::sleep(local_ttl * 5);
    for hits in 1..3 {
        (0..10).for_each(|_| assert_eq!(offer(&there, "mine"), "v"));
        assert_eq!(there.fleet_stats().hits, hits);
        clock.advance(local_ttl / 2);
    }
}

fn a_readers_shorter_ttl_bounds_a_value_that_has_none_of_its_own(backend: Backend) {
    let (clock, ttl) = (MockClock::new(), Duration::from_millis(200));
    let [before] = backend.replicas();
    let [after] = backend.replicas_with(|cache| cache.ttl(ttl));
    let [longer] = backend.replicas_with(|cache| cache.ttl(ttl * 40).clock(clock.clone()));
    before.insert_everywhere("own".into(), item("old").ttl(MINUTE)).unwrap();
    offer(&before, "old");
    thread::sleep(ttl);
    assert_eq!(offer(&longer, "mine"), "old");
    clock.advance(ttl * 39 + Duration::from_millis(1));
    assert_eq!(longer.get(KEY), None, "the reader's TTL counts from the load");
    assert_eq!([offer(&after, "new"), offer_at(&after, "own", "new")], ["new", "old"]);
}

fn a_shared_value_stands_in_for_an_error_but_not_for_a_wait(backend: Backend) {
    let clock = MockClock::new();
    let [here, failing, patient, hasty] = backend.replicas_with(|it| it.clock(clock.clone()));
    offer_with(&here, PLAIN, item("old").ttl(NONE).stale_if_error(MINUTE)).unwrap();
    assert_eq!(failing.get_or_load(KEY, || Err("down")).unwrap(), "old");
    let held = Held::start(&here);
    let soft = Duration::from_secs(1);
    let (waiting, hurrying) =
        (contend(&patient, PLAIN, "mine"), contend(&hasty, PLAIN.soft_timeout(soft), "mine"));
    clock.advance(soft);
    assert_eq!(value_of(hurrying), "old");
    held.give("new");
    assert_eq!(value_of(waiting), "new");
}

fn every_key_of_a_bulk_call_falls_back_on_its_shared_value(backend: Backend) {
    let ([here], keys) = (backend.replicas(), ["a", "b", "c"]);
    for key in keys {
        here.insert_everywhere(key.into(), item(key).ttl(NONE).stale_if_error(MINUTE)).unwrap();
    }
    let old = keys.map(|key| Ok(Some(key.to_owned())));
    let loaders: [fn() -> _; 2] = [
        || Loader::blocking(|_: &String, _| Err("down")),
        || {
            Loader::blocking_batch(10, NONE, |_: Vec<String>| {
                Err::<Vec<(String, herdless::Item<String>)>, _>("down")
            })
        },
    ];
    for (loader, is_async) in loaders.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let cache = Cache::builder(10).build_loading(loader()).unwrap();
        backend.fleet().share(cache.cache(), "test").unwrap();
        let got =
            if is_async { block_on(cache.get_many_async(keys)) } else { cache.get_many(keys) };
        assert_eq!(got, old);
    }
    let [plain] = backend.replicas();
    assert_eq!(plain.get_or_load_many(keys, |_| Err::<Vec<(String, String)>, _>("down")), old);
}

fn a_cache_that_keeps_nothing_waits_for_the_new_value(backend: Backend) {
    let [here, there] = backend.replicas();
    there.set_capacity(0);
    offer_with(&here, PLAIN, item("old").ttl(NONE).stale_while_revalidate(MINUTE)).unwrap();
    let (held, waiting) = (Held::start(&here), contend(&there, PLAIN, "mine"));
    held.give("new");
    assert_eq!(value_of(waiting), "new");
}

fn one_process_refreshes_ahead(backend: Backend) {
    let [here, there] = backend.replicas_with(|cache| cache.refresh_ahead(0.99));
    offer_with(&here, PLAIN, item("old").ttl(Duration::from_secs(9))).unwrap();
    assert_eq!(offer(&there, "mine"), "old");
    let renewed = |cache: &Replica, value| {
        offer_with(cache, PLAIN, item(value).ttl(MINUTE * 100)).unwrap().value != "old"
    };
    eventually("one has refreshed", || renewed(&here, "new"));
    eventually("the other has too", || renewed(&there, "mine"));
    assert_eq!((there.get(KEY).unwrap(), there.stats().loads), ("new".into(), 0));
}

fn a_reload_takes_no_load_that_began_before_it(backend: Backend) {
    let [here, there, later] = backend.replicas();
    let (held, reloading) = (Held::start(&here), contend(&there, PLAIN.reload(), "second"));
    held.give("first");
    assert_eq!(value_of(reloading), "second");
    assert_eq!(offer_with(&here, PLAIN.reload(), item("third")).unwrap().value, "third");
    assert_eq!(offer(&later, "mine"), "third");
}

fn unchanged_renews_the_shared_value(backend: Backend) {
    let [here, there] = backend.replicas();
    offer_with(&here, PLAIN, item("v").ttl(NONE).stale_if_error(MINUTE)).unwrap();
    // This replica never loaded the key, and still has a value to revalidate.
    there
        .get_or_load_with(KEY, PLAIN, |old| old.map(|it| it.unchanged().ttl(MINUTE)).ok_or(()))
        .unwrap();
    assert_eq!(offer(&here, "mine"), "v");
}

fn a_transient_value_is_not_shared_and_removes_the_old_one(backend: Backend) {
    let [here, there] = backend.replicas();
    offer(&here, "old");
    assert_eq!(offer_with(&here, PLAIN.reload(), item("once").transient()).unwrap().value, "once");
    assert_eq!((here.get(KEY), offer(&there, "mine")), (None, "mine".into()));
    assert_eq!(there.fleet_stats().unreadable + there.fleet_stats().contended, 0);
}
