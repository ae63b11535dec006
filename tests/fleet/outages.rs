//! Servers that are down, hung or full.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use herdless::LoadOptions;
use herdless::remote::{Error, ErrorKind, Fleet, Store};

use crate::eventually;
use crate::replica::{KEY, Replica, item, join, offer, offer_at, offer_with};
use crate::servers::Backend;

const TIMEOUT: Duration = Duration::from_millis(300);

on_backends!([redis, memcached, cluster]:
    replicas_load_for_themselves_until_a_killed_server_is_back,
    replicas_load_for_themselves_until_a_hung_server_answers,
);
on_backends!([redis]: a_full_server_costs_only_the_sharing);

fn impatient(backend: &Backend) -> [Replica; 2] {
    let fleet = || Fleet::builder().timeout(TIMEOUT).open(&backend.url).unwrap();
    [(); 2].map(|()| join(&fleet(), |cache| cache))
}

fn assert_sharing(replicas: &[Replica; 2], round: &str) {
    let mut keys = (0..).map(|index| format!("{round} {index}"));
    eventually("loads are shared", || {
        let key = keys.next().unwrap();
        offer_at(&replicas[0], &key, "first") == offer_at(&replicas[1], &key, "second")
    });
}

fn assert_on_their_own(replicas: &[Replica; 2]) {
    for cache in replicas {
        let before = (cache.stats(), cache.fleet_stats().fallbacks);
        thread::scope(|scope| {
            for _ in 0..20 {
                scope.spawn(|| assert_eq!(offer(cache, "own"), "own"));
            }
        });
        // Noticing the lost subscription marks the value stale, once.
        let loads = cache.stats().loads - before.0.loads;
        assert!(loads <= 2 && cache.fleet_stats().fallbacks - before.1 == loads);
        assert_eq!(cache.invalidate_everywhere(KEY).unwrap_err().kind(), ErrorKind::Unavailable);
        assert_eq!(cache.get(KEY), None);
    }
}

fn replicas_load_for_themselves_until_a_killed_server_is_back(mut backend: Backend) {
    let replicas = impatient(&backend);
    assert_sharing(&replicas, "before");
    backend.servers.iter_mut().for_each(|server| server.kill());
    assert_on_their_own(&replicas);
    let started_meanwhile = impatient(&backend);
    assert_on_their_own(&started_meanwhile);
    backend.servers.iter_mut().for_each(|server| server.start());
    assert_sharing(&replicas, "after");
    assert_sharing(&started_meanwhile, "at last");
    assert_notices_arrive(&backend, &replicas);
}

fn replicas_load_for_themselves_until_a_hung_server_answers(backend: Backend) {
    let replicas = impatient(&backend);
    assert_sharing(&replicas, "before");
    replicas[0].insert("witness".into(), "fresh".into());
    backend.servers.iter().for_each(|server| server.signal("-STOP"));
    assert_on_their_own(&replicas);
    if backend.has_notices {
        eventually("the silence is noticed", || replicas[0].get("witness").is_none());
    }
    backend.servers.iter().for_each(|server| server.signal("-CONT"));
    assert_sharing(&replicas, "after");
    assert_notices_arrive(&backend, &replicas);
}

/// A notice removes a copy, where a gap in the subscription only marks it.
fn assert_notices_arrive(backend: &Backend, [here, there]: &[Replica; 2]) {
    there.invalidate_all();
    there.insert(KEY.into(), "v".into());
    eventually("a notice has arrived", || {
        here.invalidate_everywhere(KEY).is_ok() && (there.is_empty() || !backend.has_notices)
    });
}

fn a_full_server_costs_only_the_sharing(backend: Backend) {
    let fleet = backend.fleet();
    let (cache, [there]) = (join(&fleet, |cache| cache), backend.replicas());
    offer_at(&cache, "earlier", "shared");
    backend.servers[0].cli(&["config", "set", "maxmemory", "1"]);
    for key in ["a", "b", "c", "d"] {
        assert_eq!(offer_at(&cache, key, "own"), "own");
    }
    assert!(fleet.last_error().unwrap().to_string().contains("maxmemory"));
    assert_eq!(offer_at(&there, "earlier", "mine"), "shared");
    cache.invalidate_everywhere("earlier").unwrap();
}

/// Counts its reads, and lets each time out.
#[derive(Default)]
struct Silent(AtomicU32);

impl Store for Silent {
    fn get(&self, _: &str) -> Result<Option<Vec<u8>>, Error> {
        self.0.fetch_add(1, SeqCst);
        thread::sleep(TIMEOUT);
        Err(Error::new(ErrorKind::Unavailable, "silence"))
    }
    fn acquire(&self, _: &str, _: u128, _: Duration) -> Result<bool, Error> {
        unreachable!("no read succeeds")
    }
    fn renew(&self, _: &str, _: u128, _: Duration) -> Result<bool, Error> {
        unreachable!("no lease is given")
    }
    fn release(&self, _: &str, _: u128) -> Result<bool, Error> {
        unreachable!("no lease is given")
    }
    fn publish(&self, _: &str, _: u128, _: &[u8], _: Duration) -> Result<bool, Error> {
        unreachable!("no lease is given")
    }
    fn invalidate(&self, _: &str, _: &str, _: &[u8]) -> Result<(), Error> {
        panic!("this store is meant to panic")
    }
}

fn on_a_silent_store() -> (Arc<Silent>, Replica) {
    let store = Arc::new(Silent::default());
    let fleet = Fleet::builder().timeout(TIMEOUT).with_store(store.clone()).unwrap();
    (store, join(&fleet, |cache| cache))
}

#[test]
fn the_breaker_spares_most_loads_the_timeout() {
    let (store, cache) = on_a_silent_store();
    (0..200).for_each(|key| assert_eq!(offer_at(&cache, &key.to_string(), "own"), "own"));
    assert!((3..20).contains(&store.0.load(SeqCst)));
    assert_eq!(cache.fleet_stats().fallbacks, 200);
    assert_eq!(cache.invalidate_everywhere("0").unwrap_err().kind(), ErrorKind::Unavailable);
}

#[test]
fn calls_that_give_up_sooner_than_the_store_still_open_the_breaker() {
    let (_, cache) = on_a_silent_store();
    let hasty = LoadOptions::new().timeout(TIMEOUT / 10);
    eventually("a call falls back", || offer_with(&cache, hasty, item("own")).is_ok());
}
