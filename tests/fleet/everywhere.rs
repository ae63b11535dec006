//! Tags, whole namespaces and writes across the fleet, and changes that were not confirmed.

use std::thread;
use std::time::Duration;

use futures::executor::block_on;
use herdless::remote::ErrorKind;
use herdless::{Cache, Item, LoadOptions, MockClock};

use crate::eventually;
use crate::replica::{Held, KEY, Replica, item, join, loads_for, numbers, offer, offer_at};
use crate::servers::Backend;

on_backends!([memory, redis, three_memcached, cluster, twemproxy]:
    running_and_later_replicas_honour_each_change,
    each_change_outlasts_a_load_that_is_running_elsewhere,
    a_tag_costs_other_keys_no_load,
);
on_backends!([redis, memcached]:
    an_unconfirmed_change_is_reported_and_retried,
    a_write_that_arrives_late_does_not_replace_a_later_one,
);
on_backends!([small_redis, memcached]: a_value_too_large_to_write_invalidates_the_old_one);
on_backends!([redis]:
    racing_writers_leave_no_copy_that_differs_from_the_store,
    replicas_that_hear_of_a_tag_share_one_reload,
    a_notice_that_is_refused_is_reported_and_repeats_no_change,
    a_change_that_is_refused_for_good_is_given_up,
);
on_backends!([memory]: a_written_item_keeps_its_terms, a_cache_that_is_not_shared_changes_itself);

type Change = fn(&Replica) -> Result<(), herdless::remote::Error>;

/// Each with the value that a call which offers "new" then gets.
const CHANGES: [(Change, &str); 4] = [
    (|cache| cache.invalidate_everywhere(KEY), "new"),
    (|cache| cache.invalidate_tag_everywhere("tag é"), "new"),
    (|cache| block_on(cache.invalidate_all_everywhere_async()), "new"),
    (|cache| cache.insert_everywhere(KEY.into(), "written".to_owned()), "written"),
];

fn tagged(value: &str) -> Item<String> {
    item(value).tag("other").tag("tag é")
}

fn offer_tagged(cache: &Replica, key: &str, value: &str) -> String {
    cache.get_or_load_with(key, LoadOptions::new(), |_| Ok::<_, ()>(tagged(value))).unwrap().value
}

/// Replicas in a namespace that no earlier round has used.
fn replicas<const N: usize>(backend: &Backend, round: usize, clock: &MockClock) -> [Replica; N] {
    [(); N].map(|()| {
        let cache = Cache::builder(100).clock(clock.clone()).build().unwrap();
        backend.fleet().share(&cache, &round.to_string()).unwrap();
        cache
    })
}

fn running_and_later_replicas_honour_each_change(backend: Backend) {
    for (round, (change, expected)) in CHANGES.into_iter().enumerate() {
        let clock = MockClock::new();
        let [here, there] = replicas(&backend, round, &clock);
        assert_eq!([&here, &there].map(|it| offer_tagged(it, KEY, "old")), ["old"; 2]);
        change(&here).unwrap();
        assert_eq!(here.get(KEY).as_deref(), (expected == "written").then_some(expected));
        if !backend.has_notices {
            clock.advance(Duration::from_secs(10));
        }
        eventually("the other copy is gone", || there.get(KEY).is_none());
        let [later] = replicas(&backend, round, &clock);
        assert_eq!(offer_tagged(&later, KEY, "new"), expected);
        assert_eq!([&here, &there].map(|it| offer(it, "mine")), [expected; 2]);
    }
}

fn each_change_outlasts_a_load_that_is_running_elsewhere(backend: Backend) {
    for (round, (change, expected)) in CHANGES.into_iter().enumerate() {
        let [here, there, later] = replicas(&backend, round, &MockClock::new());
        let held = Held::start(&there);
        change(&here).unwrap();
        assert_eq!(held.end(Ok(tagged("old"))).unwrap().value, "old");
        assert_eq!(there.get(KEY), None);
        assert_eq!(offer(&later, "new"), expected);
    }
}

fn a_tag_costs_other_keys_no_load(backend: Backend) {
    let [first, second, third] = [(); 3].map(|()| numbers(&backend.fleet()));
    assert_eq!(loads_for(&first, 0..500), 500);
    second.invalidate_tag("nothing has it");
    assert_eq!(loads_for(&second, 0..500), 0);

    // Enough keys to reach every server.
    let [here, later] = backend.replicas();
    let keys: Vec<_> = (0..30).map(|key| format!("key {key}")).collect();
    keys.iter().for_each(|key| _ = offer_tagged(&here, key, "old"));
    here.insert_everywhere("spared".into(), item("old").tag("other")).unwrap();
    here.invalidate_tag_everywhere("tag é").unwrap();
    assert!(keys.iter().all(|key| offer_at(&later, key, "new") == "new"));
    assert_eq!((offer_at(&later, "spared", "new"), loads_for(&third, 0..500)), ("old".into(), 0));
}

fn replicas_that_hear_of_a_tag_share_one_reload(backend: Backend) {
    let [here] = backend.replicas();
    // Its notice arrives after the reload has begun.
    let backend = backend.delayed(Duration::from_millis(200));
    let [far] = backend.replicas();
    assert_eq!([&here, &far].map(|it| offer_tagged(it, KEY, "old")), ["old"; 2]);
    here.invalidate_tag_everywhere("tag é").unwrap();
    offer_tagged(&here, KEY, "new");
    eventually("the notice has arrived", || far.get(KEY).is_none());
    assert_eq!(offer(&far, "mine"), "new");
}

fn an_unconfirmed_change_is_reported_and_retried(backend: Backend) {
    let backend = backend.delayed(Duration::ZERO);
    for (round, (change, _)) in CHANGES.into_iter().enumerate() {
        let [here] = replicas(&backend, round, &MockClock::new());
        offer_tagged(&here, KEY, "old");
        backend.relays[0].cut();
        assert_eq!(change(&here).unwrap_err().kind(), ErrorKind::Unavailable);
        assert_ne!(here.get(KEY).as_deref(), Some("old"));
        assert_eq!(here.fleet_stats().unconfirmed, 1);
        backend.relays[0].mend();
        eventually("it is confirmed", || here.fleet_stats().unconfirmed == 0);
        let [later] = replicas(&backend, round, &MockClock::new());
        assert_eq!(offer(&later, "new"), "new");
    }
}

fn a_write_that_arrives_late_does_not_replace_a_later_one(backend: Backend) {
    let backend = backend.delayed(Duration::ZERO);
    let (relay, [other]) = (&backend.relays[0], backend.replicas());
    let here = join(&backend.fleet_with(|it| it.timeout(Duration::from_millis(500))), |it| it);
    // Its first step is held up, or the one with the value.
    for (text, writer) in [(":entry:", &here), ("outdated", &here), ("outdated", &other)] {
        let late = relay.hold_up(text);
        let error = here.insert_everywhere(KEY.into(), "outdated".to_owned()).unwrap_err();
        assert!(relay.disarm() && error.kind() == ErrorKind::Unavailable);
        if std::ptr::eq(writer, &other) {
            eventually("the retry is confirmed", || here.fleet_stats().unconfirmed == 0);
        }
        eventually("it is written", || {
            writer.insert_everywhere(KEY.into(), "new".to_owned()).is_ok()
        });
        late.deliver();
        // Long enough for a retry too.
        thread::sleep(Duration::from_millis(300));
        let [later] = backend.replicas();
        assert_eq!([&later, writer].map(|it| offer(it, "loaded")), ["new"; 2], "{text}");
    }
}

fn a_notice_that_is_refused_is_reported_and_repeats_no_change(mut backend: Backend) {
    backend.servers[0].cli(&["acl", "setuser", "app", "on", ">pw", "~*", "+@all"]);
    backend.url = backend.url.replace("://", "://app:pw@");
    for (round, (change, expected)) in CHANGES.into_iter().enumerate() {
        let [here, later] = replicas(&backend, round, &MockClock::new());
        offer_tagged(&here, KEY, "old");
        let error = change(&here).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Refused && error.to_string().contains("notice"),
            "{error}"
        );
        // This load runs through every retry.
        let slow = here.get_or_load_with(KEY, LoadOptions::new(), |_| {
            eventually("the notice is given up", || here.fleet_stats().unconfirmed == 0);
            Ok::<_, ()>(tagged("new"))
        });
        assert_eq!(
            [slow.unwrap().value, offer(&here, "mine"), offer(&later, "mine")],
            [expected; 3]
        );
    }
}

fn a_change_that_is_refused_for_good_is_given_up(backend: Backend) {
    let [here] = backend.replicas();
    offer(&here, "old");
    backend.servers[0].cli(&["acl", "setuser", "default", "-del"]);
    assert_eq!(here.invalidate_everywhere(KEY).unwrap_err().kind(), ErrorKind::Refused);
    eventually("it is given up", || here.fleet_stats().unconfirmed == 0);
    assert_eq!((here.fleet_stats().refused, offer(&here, "new")), (1, "new".into()));

    // The store keeps the value, but this process must not take it back.
    let [there] = backend.replicas();
    backend.servers[0].cli(&["acl", "setuser", "default", "+del"]);
    here.insert_everywhere("tagged".into(), item("old").tag("tag")).unwrap();
    assert_eq!(offer_at(&there, "tagged", "mine"), "old");
    backend.servers[0].cli(&["acl", "setuser", "default", "-set"]);
    there.invalidate_tag("tag");
    eventually("it is given up", || there.fleet_stats().unconfirmed == 0);
    assert_eq!((there.fleet_stats().refused, offer_at(&there, "tagged", "new")), (1, "new".into()));
}

fn a_value_too_large_to_write_invalidates_the_old_one(backend: Backend) {
    let [here, later] = backend.replicas();
    offer(&here, "old");
    let error = here.insert_everywhere(KEY.into(), "huge ".repeat(500_000)).unwrap_err();
    assert_eq!((error.kind(), here.get(KEY).unwrap().len()), (ErrorKind::Refused, 2_500_000));
    eventually("the invalidation is confirmed", || here.fleet_stats().unconfirmed == 0);
    assert_eq!(offer(&later, "new"), "new");
}

fn racing_writers_leave_no_copy_that_differs_from_the_store(backend: Backend) {
    let ([witness], replicas) = (backend.replicas(), backend.replicas::<2>());
    witness.set_capacity(0);
    for round in 0..50 {
        thread::scope(|scope| {
            for (index, cache) in replicas.iter().cycle().take(4).enumerate() {
                scope.spawn(move || {
                    cache.insert_everywhere(KEY.into(), format!("{round} {index}")).unwrap();
                    // A load would replace the shared value, and send no notice.
                    let _ = cache.get_or_load(KEY, || Err(()));
                });
            }
        });
        eventually("all agree", || {
            let stored = offer(&witness, "loaded");
            replicas.iter().all(|cache| cache.get(KEY).is_none_or(|copy| copy == stored))
        });
    }
}

fn a_written_item_keeps_its_terms(backend: Backend) {
    let (clock, minute) = (MockClock::new(), Duration::from_secs(60));
    let fleet = || backend.fleet_with(|fleet| fleet.local_ttl(Duration::MAX));
    let [here, there] = [(); 2].map(|()| join(&fleet(), |cache| cache.clock(clock.clone())));
    here.insert_everywhere(KEY.into(), item("written").ttl(minute)).unwrap();
    assert_eq!(offer(&there, "mine"), "written");
    clock.advance(minute);
    assert_eq!([here.get(KEY), there.get(KEY)], [None, None]);
    // By the wall clock it is still fresh, and the writer too may take it back.
    assert_eq!(offer(&here, "mine"), "written");
    here.insert_everywhere(KEY.into(), item("once").transient()).unwrap();
    assert_eq!((here.get(KEY), offer(&there, "mine")), (None, "mine".into()));
}

fn a_cache_that_is_not_shared_changes_itself(_: Backend) {
    for (change, expected) in CHANGES {
        let cache = Cache::new(10);
        offer_tagged(&cache, KEY, "old");
        change(&cache).unwrap();
        assert_eq!(offer(&cache, "new"), expected);
    }
}
