//! The contract of `Store`, run against every store.

use std::ops::ControlFlow;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use herdless::remote::{Event, Store};

use crate::servers::Backend;
use crate::{PATIENCE, eventually};

const NAME: &str = "herdless:test:entry:{1}";
const LONG: Duration = Duration::from_secs(600);
const SHORT: Duration = Duration::from_millis(300);

on_backends!([memory, redis, memcached, cluster, twemproxy]:
    only_the_owner_can_use_a_lease,
    one_of_many_racers_wins,
    a_lease_runs_out_no_sooner_than_asked_and_supersedes_its_owner,
    invalidating_removes_the_value_and_supersedes_the_owner,
    values_are_kept_whole_for_any_time,
);
on_backends!([memory, redis, memcached]:
    a_renewed_lease_outlasts_its_first_term,
    a_value_expires_without_taking_a_lease_with_it,
);
on_backends!([redis, cluster]: notices_reach_listeners_whichever_node_has_the_key);

fn put(store: &dyn Store, name: &str, value: &[u8], keep: Duration) {
    assert!(store.acquire(name, 99, LONG).unwrap());
    assert!(store.publish(name, 99, value, keep).unwrap());
}

#[track_caller]
fn assert_powerless(store: &dyn Store, owner: u128) {
    let before = store.get(NAME).unwrap();
    assert!(!store.renew(NAME, owner, LONG).unwrap());
    assert!(!store.publish(NAME, owner, b"forged", LONG).unwrap());
    assert!(!store.release(NAME, owner).unwrap());
    assert_eq!(store.get(NAME).unwrap(), before);
}

fn only_the_owner_can_use_a_lease(backend: Backend) {
    let store = &*backend.store();
    assert_powerless(store, 1);
    assert!(store.acquire(NAME, 1, LONG).unwrap());
    assert_eq!(store.get(NAME).unwrap(), None);
    assert_powerless(store, 2);
    assert!(!store.acquire(NAME, 2, LONG).unwrap());
    assert!(store.publish(NAME, 1, b"one", LONG).unwrap());
    assert_powerless(store, 1);

    assert!(store.acquire(NAME, 2, LONG).unwrap(), "publishing frees the lease");
    assert!(store.renew(NAME, 2, LONG).unwrap());
    assert_eq!(store.get(NAME).unwrap().unwrap(), b"one");
    assert!(store.release(NAME, 2).unwrap());
    assert_eq!(store.get(NAME).unwrap().unwrap(), b"one");
    assert!(store.acquire(NAME, 3, LONG).unwrap(), "releasing frees the lease");
}

fn one_of_many_racers_wins(backend: Backend) {
    let store = &*backend.store();
    // The first round races for a missing item, and the others for one with a value.
    for _ in 0..20 {
        let start = &Barrier::new(8);
        let winners: Vec<u128> = thread::scope(|scope| {
            let race = |owner| {
                scope.spawn(move || {
                    start.wait();
                    store.acquire(NAME, owner, LONG).unwrap().then_some(owner)
                })
            };
            let racers: Vec<_> = (1..=8).map(race).collect();
            racers.into_iter().filter_map(|racer| racer.join().unwrap()).collect()
        });
        assert_eq!(winners.len(), 1);
        assert!(store.publish(NAME, winners[0], b"value", LONG).unwrap());
    }
}

fn a_lease_runs_out_no_sooner_than_asked_and_supersedes_its_owner(backend: Backend) {
    let store = &*backend.store();
    put(store, NAME, b"old", Duration::MAX);
    let start = Instant::now();
    assert!(store.acquire(NAME, 1, SHORT).unwrap());
    eventually("the lease has run out", || store.acquire(NAME, 2, LONG).unwrap());
    assert!(start.elapsed() >= SHORT);
    assert_powerless(store, 1);
    assert_eq!(store.get(NAME).unwrap().unwrap(), b"old");
    assert!(store.publish(NAME, 2, b"new", LONG).unwrap());
}

fn a_renewed_lease_outlasts_its_first_term(backend: Backend) {
    let store = &*backend.store();
    assert!(store.acquire(NAME, 1, Duration::from_secs(1)).unwrap());
    assert!(store.renew(NAME, 1, LONG).unwrap());
    assert!(store.acquire("witness", 1, Duration::from_secs(2)).unwrap());
    eventually("a longer lease has run out", || store.acquire("witness", 2, LONG).unwrap());
    assert!(!store.acquire(NAME, 2, LONG).unwrap());
}

fn a_value_expires_without_taking_a_lease_with_it(backend: Backend) {
    let store = &*backend.store();
    put(store, NAME, b"old", SHORT);
    assert!(store.acquire(NAME, 1, LONG).unwrap());
    let start = Instant::now();
    put(store, "witness", b"old", SHORT);
    eventually("the value has expired", || store.get("witness").unwrap().is_none());
    assert!(start.elapsed() >= SHORT);
    assert!(store.publish(NAME, 1, b"new", LONG).unwrap());
}

fn invalidating_removes_the_value_and_supersedes_the_owner(backend: Backend) {
    let store = &*backend.store();
    store.invalidate(NAME, "channel", b"missing is fine").unwrap();
    put(store, NAME, b"old", LONG);
    assert!(store.acquire(NAME, 1, LONG).unwrap());
    store.invalidate(NAME, "channel", b"notice").unwrap();
    assert_eq!(store.get(NAME).unwrap(), None);
    assert_powerless(store, 1);
    assert!(store.acquire(NAME, 2, LONG).unwrap());
    assert_powerless(store, 1);
}

fn values_are_kept_whole_for_any_time(backend: Backend) {
    let store = &*backend.store();
    let value: Vec<u8> = (0..=255).chain(*b"\r\nEND\r\n").cycle().take(500_000).collect();
    let day = Duration::from_hours(24);
    for (index, keep) in [day * 30, day * 31, day * 36_500, Duration::MAX].into_iter().enumerate() {
        let name = format!("{{{index}}}{}", "x".repeat(197));
        put(store, &name, &value, keep);
        assert!(store.acquire(&name, 1, day).unwrap());
        assert!(store.get(&name).unwrap() == Some(value.clone()), "kept for {keep:?}");
    }
}

fn notices_reach_listeners_whichever_node_has_the_key(backend: Backend) {
    let (store, start) = (backend.store(), Instant::now());
    let sent: Vec<Vec<u8>> = (0..30).map(|index| vec![index, 0, 0xff, b'\n']).collect();
    let (mut heard, mut unsent) = (Vec::new(), true);
    let mut listener = |event: Event<'_>| {
        assert!(start.elapsed() < PATIENCE);
        if let Event::Notice(notice) = event {
            heard.push(notice.to_vec());
        } else if std::mem::take(&mut unsent) {
            store.invalidate(NAME, "other", b"not for us").unwrap();
            for notice in &sent {
                store.invalidate(&format!("{{{}}}", notice[0]), "channel", notice).unwrap();
            }
        }
        if heard.len() < sent.len() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    };
    store.listen("channel", &mut listener).unwrap();
    heard.sort();
    assert_eq!(heard, sent);
}
