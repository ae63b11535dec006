//! A load that hangs, or is only slow, in one process of several.

use std::sync::RwLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use herdless::remote::Fleet;
use herdless::{LoadError, LoadOptions, MockClock};

use crate::replica::{
    Held, KEY, Replica, contend, item, join, offer, offer_at, offer_with, value_of,
};
use crate::servers::Backend;
use crate::wrapped::wrap;
use crate::{PATIENCE, eventually};

const PLAIN: LoadOptions = LoadOptions::new();
/// A cache's default.
const LEASE: Duration = Duration::from_secs(5);

on_backends!([memory, redis, memcached, cluster]:
    a_hung_load_is_taken_over_when_a_lone_caches_would_be,
    calls_that_give_up_sooner_add_up_to_a_takeover,
);
on_backends!([redis, memcached]:
    one_process_takes_over_and_the_next_waits_twice_as_long,
    the_first_good_answer_is_shared,
    an_invalidation_supersedes_both_loads,
    a_backend_that_is_merely_slow_gets_few_takeovers,
);
on_backends!([memory]:
    a_slow_store_is_not_taken_for_a_slow_backend,
    a_process_that_works_off_a_backlog_is_left_to_it,
);

fn replicas<const N: usize>(backend: &Backend) -> (MockClock, [Replica; N]) {
    let clock = MockClock::new();
    (clock.clone(), backend.replicas_with(|cache| cache.clock(clock.clone())))
}

/// A load by `cache` beside another process's, which `clock` makes overdue.
fn take_over(cache: &Replica, clock: &MockClock) -> Held {
    thread::scope(|scope| {
        let held = scope.spawn(|| Held::start(cache));
        eventually("it waits", || cache.fleet_stats().contended > 0);
        clock.advance(LEASE);
        held.join().unwrap()
    })
}

fn a_hung_load_is_taken_over_when_a_lone_caches_would_be(backend: Backend) {
    let ((clock, [there]), [here]) = (replicas(&backend), backend.replicas());
    let (hung, waiting) = (Held::start(&here), contend(&there, PLAIN, "next"));
    clock.advance(LEASE * 9 / 10);
    thread::sleep(Duration::from_millis(300));
    assert!(!waiting.is_finished());
    clock.advance(LEASE / 10);
    assert_eq!((value_of(waiting), there.get(KEY)), ("next".into(), Some("next".into())));
    assert_eq!((there.fleet_stats().takeovers, there.fleet_stats().fallbacks), (1, 0));
    hung.give("late");
}

fn calls_that_give_up_sooner_add_up_to_a_takeover(backend: Backend) {
    // A lease that is set is not cut short when the first call leaves.
    let (clock, [here]) = (MockClock::new(), backend.replicas());
    let [there] = backend.replicas_with(|cache| cache.clock(clock.clone()).lease(LEASE));
    let hung = Held::start(&here);
    let first = contend(&there, PLAIN.timeout(LEASE / 2), "mine");
    clock.advance(LEASE / 2);
    assert_eq!(first.join().unwrap(), Err(LoadError::Timeout));
    clock.advance(LEASE / 2);
    assert_eq!(offer_with(&there, PLAIN.timeout(LEASE / 2), item("next")).unwrap().value, "next");
    hung.give("late");
}

fn one_process_takes_over_and_the_next_waits_twice_as_long(backend: Backend) {
    let ((clock, [second]), (late_clock, [third])) = (replicas(&backend), replicas(&backend));
    let [first, later] = backend.replicas();
    let (hung, waiting) = (Held::start(&first), contend(&third, PLAIN, "third"));
    late_clock.advance(LEASE * 9 / 10);
    let also_hung = take_over(&second, &clock);
    for _ in 0..2 {
        thread::sleep(Duration::from_millis(500));
        assert!(!waiting.is_finished());
        late_clock.advance(LEASE);
    }
    assert_eq!(value_of(waiting), "third");
    [hung, also_hung].into_iter().for_each(|held| held.give("late"));
    assert_eq!([&first, &second, &later].map(|it| offer(it, "mine")), ["third"; 3]);
}

fn the_first_good_answer_is_shared(backend: Backend) {
    let ((clock, [second]), [first, waiter, later]) = (replicas(&backend), backend.replicas());
    let (slow, slower) = (Held::start(&first), take_over(&second, &clock));
    let waiting = contend(&waiter, PLAIN, "mine");
    slow.give("first");
    assert_eq!((value_of(waiting), first.get(KEY)), ("first".into(), Some("first".into())));
    slower.give("began later");
    assert_eq!(offer(&later, "mine"), "began later");
}

fn a_backend_that_is_merely_slow_gets_few_takeovers(backend: Backend) {
    let ((clock, [there]), [here]) = (replicas(&backend), backend.replicas());
    let (keys, slow) = ((0..20).map(|key| key.to_string()).collect::<Vec<_>>(), RwLock::new(()));
    let load = |cache: &Replica, key| {
        cache.get_or_load(key, || slow.read().map(|_| "v".into()).map_err(drop))
    };
    thread::scope(|scope| {
        let _until_the_end = slow.write();
        keys.iter().for_each(|key| _ = scope.spawn(|| load(&here, key.as_str())));
        eventually("all are loading", || here.fleet_stats().leases == 20);
        keys.iter().for_each(|key| _ = scope.spawn(|| load(&there, key.as_str())));
        eventually("all are waiting", || there.fleet_stats().contended == 20);
        clock.advance(LEASE);
        eventually("one is tried", || there.fleet_stats().takeovers > 0);
        thread::sleep(Duration::from_millis(300));
        assert_eq!(there.fleet_stats().takeovers, 1);
    });
}

fn a_slow_store_is_not_taken_for_a_slow_backend(backend: Backend) {
    let (clock, [here]) = (MockClock::new(), backend.replicas());
    let (hung, store_clock) = (Held::start(&here), clock.clone());
    let slow_calls = AtomicUsize::new(0);
    let store = wrap(&backend, move |method| {
        if method == "acquire" && slow_calls.fetch_add(1, SeqCst) < 3 {
            store_clock.advance(LEASE * 4 / 5);
        }
    });
    let fleet = Fleet::builder().timeout(PATIENCE).with_store(store).unwrap();
    let there = join(&fleet, |cache| cache.clock(clock.clone()));
    ["a", "b", "c"].into_iter().for_each(|key| _ = offer_at(&there, key, "prompt"));
    // A backend that took four seconds would be given eight.
    let waiting = contend(&there, PLAIN, "next");
    clock.advance(LEASE);
    eventually("it has taken over", || waiting.is_finished());
    hung.give("late");
}

fn a_process_that_works_off_a_backlog_is_left_to_it(backend: Backend) {
    let ((clock, [there]), [here], late) =
        (replicas(&backend), backend.replicas(), RwLock::new(()));
    let (hung, waiting) = (Held::start(&here), contend(&there, PLAIN, "next"));
    thread::scope(|scope| {
        let _until_the_end = late.write();
        scope.spawn(|| here.get_or_load("late", || late.read().map(|_| "v".into()).map_err(drop)));
        eventually("it is loading", || here.fleet_stats().leases == 2);
        scope.spawn(|| assert_eq!(offer_at(&there, "late", "mine"), "v"));
        eventually("it is waiting", || there.fleet_stats().contended == 2);
        clock.advance(LEASE * 9 / 10);
    });
    clock.advance(LEASE / 10);
    thread::sleep(Duration::from_millis(300));
    assert!(!waiting.is_finished());
    clock.advance(LEASE / 4);
    assert_eq!(value_of(waiting), "next");
    hung.give("late");
}

fn an_invalidation_supersedes_both_loads(backend: Backend) {
    let ((clock, [second]), [first, later]) = (replicas(&backend), backend.replicas());
    let loads = [Held::start(&first), take_over(&second, &clock)];
    later.invalidate_everywhere(KEY).unwrap();
    loads.into_iter().for_each(|held| held.give("old"));
    assert_eq!([&later, &first, &second].map(|it| offer(it, "new")), ["new"; 3]);
}
