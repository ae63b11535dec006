//! What each kind of invalidation reaches.

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use futures::FutureExt;
use futures::executor::block_on;
use herdless::remote::Fleet;
use herdless::{Cache, LoadOptions, MockClock, Update};

use crate::replica::{Held, KEY, Replica, item, join, offer, offer_at, offer_with};
use crate::servers::Backend;
use crate::{PATIENCE, eventually};

on_backends!([redis, cluster]: a_notice_removes_that_key_from_every_replica);
on_backends!([memory, memcached]: without_notices_the_local_ttl_bounds_the_delay);
on_backends!([redis]:
    a_lost_subscription_marks_copies_stale,
    a_replica_that_may_not_subscribe_falls_back_on_the_local_ttl,
    a_replica_that_may_not_subscribe_keeps_no_fallback_past_the_local_ttl,
    an_unreadable_notice_marks_copies_stale,
    dropping_a_cache_ends_its_subscription,
    each_database_hears_only_its_own_notices,
    dropping_the_fleet_too_closes_every_connection,
    a_cancelled_invalidation_still_takes_effect,
    the_listeners_of_cancelled_invalidations_hold_up_no_request,
);
on_backends!([redis, memcached]: a_listener_may_invalidate_another_key_everywhere);
on_backends!([memory]:
    the_store_does_not_undo_a_local_invalidation,
    the_store_does_not_undo_a_local_write,
    replicas_that_each_invalidate_locally_share_one_reload,
    a_cache_is_shared_once,
);

fn a_notice_removes_that_key_from_every_replica(backend: Backend) {
    let [here, there] = backend.replicas();
    for cache in [&here, &there] {
        assert_eq!([offer(cache, "old"), offer_at(cache, "other", "kept")], ["old", "kept"]);
    }
    block_on(here.invalidate_everywhere_async(KEY)).unwrap();
    assert_eq!(offer(&here, "new"), "new");
    eventually("the notice has arrived", || there.get(KEY).is_none());
    assert_eq!((offer(&there, "mine"), there.get("other")), ("new".into(), Some("kept".into())));
}

fn without_notices_the_local_ttl_bounds_the_delay(backend: Backend) {
    let (clock, second) = (MockClock::new(), Duration::from_secs(1));
    let [here, usual] = backend.replicas_with(|cache| cache.clock(clock.clone()));
    let fleet = backend.fleet_with(|fleet| fleet.local_ttl(second));
    let prompt = join(&fleet, |cache| cache.clock(clock.clone()));
    assert_eq!([offer(&usual, "old"), offer(&prompt, "mine")], ["old"; 2]);
    here.invalidate_everywhere(KEY).unwrap();
    clock.advance(second * 9);
    assert_eq!([offer(&prompt, "new"), offer(&usual, "mine")], ["new", "old"]);
    clock.advance(second);
    assert_eq!(offer(&usual, "mine"), "new");
}

fn a_replica_that_may_not_subscribe_falls_back_on_the_local_ttl(backend: Backend) {
    backend.servers[0].cli(&["acl", "setuser", "default", "-subscribe"]);
    let (fleet, clock) = (backend.fleet(), MockClock::new());
    let (deaf, [there]) = (join(&fleet, |cache| cache.clock(clock.clone())), backend.replicas());
    offer(&deaf, "old");
    there.invalidate_everywhere(KEY).unwrap();
    clock.advance(Duration::from_secs(10));
    assert_eq!(offer(&deaf, "new"), "new");
    assert!(fleet.last_error().unwrap().to_string().contains("subscribe"));
}

fn a_replica_that_may_not_subscribe_keeps_no_fallback_past_the_local_ttl(backend: Backend) {
    let allow = |rule| backend.servers[0].cli(&["acl", "setuser", "default", "-subscribe", rule]);
    allow("-get");
    let clock = MockClock::new();
    let [deaf, there] = backend.replicas_with(|cache| cache.clock(clock.clone()));
    assert_eq!((offer(&deaf, "old"), deaf.fleet_stats().fallbacks), ("old".into(), 1));
    allow("+get");
    there.invalidate_everywhere(KEY).unwrap();
    clock.advance(Duration::from_secs(10));
    assert_eq!(offer(&deaf, "new"), "new");
}

fn a_listener_may_invalidate_another_key_everywhere(backend: Backend) {
    let fleet = backend.fleet_with(|fleet| fleet.threads(1));
    let (pages, (report, reports)) = (Cache::new(10), mpsc::channel());
    fleet.share(&pages, "pages").unwrap();
    offer(&pages, "page");
    let cascade = move |key: &String, _: &_, _| _ = report.send(pages.invalidate_everywhere(key));
    let users = join(&fleet, |cache| cache.removal_listener(cascade));
    offer(&users, "user");
    users.invalidate_everywhere(KEY).unwrap();
    reports.try_recv().unwrap().unwrap();
}

fn a_cancelled_invalidation_still_takes_effect(backend: Backend) {
    let [here] = backend.replicas();
    offer(&here, "old");
    backend.servers[0].signal("-STOP");
    assert!(here.invalidate_everywhere_async(KEY).now_or_never().is_none());
    backend.servers[0].signal("-CONT");
    eventually("the copy is gone", || here.is_empty());
    assert_eq!(offer(&here, "new"), "new");
}

fn the_listeners_of_cancelled_invalidations_hold_up_no_request(backend: Backend) {
    let fleet = backend.fleet_with(|fleet| fleet.threads(1).timeout(PATIENCE));
    let (gate, (report, reports)) = (Arc::new(Mutex::new(())), mpsc::channel());
    let own_gate = gate.clone();
    let wait_at_gate = move |_: &_, _: &_, _| drop((report.send(()), own_gate.lock()));
    let here = join(&fleet, |cache| cache.removal_listener(wait_at_gate));
    let keys = ["a", "b", "c"];
    keys.iter().for_each(|key| _ = offer_at(&here, key, "old"));
    let closed = gate.lock().unwrap();
    backend.servers[0].signal("-STOP");
    for key in keys {
        assert!(here.invalidate_everywhere_async(key).now_or_never().is_none());
    }
    backend.servers[0].signal("-CONT");
    reports.recv_timeout(PATIENCE).unwrap();
    assert_eq!(offer(&here, "loaded"), "loaded");
    drop(closed);
    eventually("the copies are gone", || keys.iter().all(|key| here.get(*key).is_none()));
}

fn copies_go_stale_after(backend: &Backend, upset: impl FnOnce()) {
    let [cache] = backend.replicas();
    offer(&cache, "v");
    upset();
    eventually("the copy is stale", || cache.get(KEY).is_none());
    assert_eq!((cache.len(), offer(&cache, "mine")), (1, "v".into()));
}

fn a_lost_subscription_marks_copies_stale(backend: Backend) {
    let server = &backend.servers[0];
    copies_go_stale_after(&backend, || drop(server.cli(&["client", "kill", "type", "pubsub"])));
}

fn an_unreadable_notice_marks_copies_stale(backend: Backend) {
    let server = &backend.servers[0];
    copies_go_stale_after(&backend, || {
        server.cli(&[
            "publish",
            server.cli(&["pubsub", "channels"]).trim(),
            "from a later version",
        ]);
    });
}

fn each_database_hears_only_its_own_notices(backend: Backend) {
    let [here, there, apart, its_peer] = [1, 1, 2, 2].map(|database| {
        let url = backend.url.replace('?', &format!("/{database}"));
        join(&Fleet::builder().timeout(PATIENCE).open(&url).unwrap(), |cache| cache)
    });
    assert_eq!([offer(&there, "one"), offer(&apart, "two")], ["one", "two"]);
    offer_at(&apart, "witness", "v");
    here.invalidate_everywhere(KEY).and(here.invalidate_all_everywhere()).unwrap();
    // Notices arrive in order.
    its_peer.invalidate_everywhere("witness").unwrap();
    eventually("each has heard its own", || there.is_empty() && apart.get("witness").is_none());
    assert_eq!(apart.get(KEY).unwrap(), "two");
}

fn dropping_a_cache_ends_its_subscription(backend: Backend) {
    let channels = || backend.servers[0].cli(&["pubsub", "channels"]).trim().to_owned();
    let fleet = backend.fleet();
    let cache = join(&fleet, |cache| cache);
    eventually("the cache listens", || !channels().is_empty());
    drop(cache);
    eventually("it has stopped", || channels().is_empty());
}

fn dropping_the_fleet_too_closes_every_connection(backend: Backend) {
    let others = || backend.servers[0].cli(&["client", "list"]).lines().count() - 1;
    let cache = join(&backend.fleet_with(|it| it.lease(Duration::from_secs(3))), |cache| cache);
    offer(&cache, "v");
    assert!(others() >= 2);
    drop(cache);
    eventually("they are closed", || others() == 0);
}

fn the_store_does_not_undo_a_local_invalidation(backend: Backend) {
    let ways: [fn(&Replica); 7] = [
        |cache| _ = cache.invalidate(KEY),
        |cache| _ = cache.remove(KEY),
        |cache| _ = cache.invalidate_if(KEY, |_| true),
        |cache| _ = cache.mark_stale(KEY),
        |cache| cache.invalidate_all(),
        |cache| cache.retain(|_, _| false),
        |cache| {
            cache.set_capacity(0);
            // The cache no longer knows which keys have it.
            cache.invalidate_tag("tag");
        },
    ];
    for invalidate in ways {
        let [here, there, later] = backend.replicas();
        here.invalidate_everywhere(KEY).unwrap();
        offer_with(&there, LoadOptions::new(), item("old").tag("tag")).unwrap();
        assert_eq!([offer(&there, "mine"), offer(&here, "mine")], ["old"; 2]);
        invalidate(&here);
        assert_eq!([&here, &there, &later].map(|it| offer(it, "new")), ["new", "old", "new"]);
        assert_eq!(later.stats().loads, 0);
    }
}

fn the_store_does_not_undo_a_local_write(backend: Backend) {
    let ways: [fn(&Replica, String, String); 5] = [
        |cache, key, value| cache.insert(key, value),
        |cache, key, value| cache.insert_item(key, value.into()),
        |cache, key, value| cache.try_insert(key, value).unwrap(),
        |cache, key, value| _ = cache.insert_if_absent(key, value),
        |cache, key, value| _ = cache.update(key, |_| Update::Set(value.clone())),
    ];
    for write in ways {
        let [here, there] = backend.replicas();
        offer(&there, "old");
        write(&here, KEY.into(), "written".into());
        here.set_capacity(0);
        assert_eq!(offer(&here, "loaded"), "loaded");
        here.invalidate_everywhere(KEY).unwrap();
    }
}

fn replicas_that_each_invalidate_locally_share_one_reload(backend: Backend) {
    let [early, here, there] = backend.replicas();
    let held = Held::start(&early);
    assert!(!here.invalidate(KEY) && !there.invalidate(KEY));
    held.give("begun before");
    assert_eq!([offer(&here, "new"), offer(&there, "mine")], ["new"; 2]);
}

fn a_cache_is_shared_once(backend: Backend) {
    let (fleet, cache) = (backend.fleet(), Cache::new(10));
    offer(&cache, "v");
    cache.invalidate_everywhere(KEY).unwrap();
    assert!(cache.is_empty());
    fleet.share(&cache, "one").unwrap();
    assert!(fleet.share(&cache, "two").unwrap_err().to_string().contains("shared already"));
}
