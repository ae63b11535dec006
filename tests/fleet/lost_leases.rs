//! A lease that is gone when its load ends.

use std::time::Duration;

use herdless::remote::Fleet;

use crate::eventually;
use crate::replica::{Held, KEY, Replica, join, offer};
use crate::servers::{Backend, Server};

on_backends!([redis, memcached, cluster]:
    a_value_whose_lease_ran_out_is_kept_and_shared,
    a_value_whose_key_was_invalidated_after_its_lease_ran_out_is_not,
);
on_backends!([memory]: a_store_that_cannot_rule_out_an_invalidation_reports_the_loss);

/// A running load whose lease has run out.
fn lapsed(backend: &Backend) -> (Fleet, Replica, Held) {
    let span = Duration::from_millis(100);
    let fleet = backend.fleet_with(|fleet| fleet.lease(span).renewal_limit(Duration::ZERO));
    let cache = join(&fleet, |cache| cache);
    let held = Held::start(&cache);
    // This load gets the lease, and gives it back with no value.
    let [failing] = backend.replicas();
    assert!(failing.get_or_load(KEY, || Err(())).is_err());
    (fleet, cache, held)
}

#[track_caller]
fn assert_reported(fleet: &Fleet, cache: &Replica) {
    assert_eq!(cache.fleet_stats().lost_leases, 1);
    assert!(fleet.last_error().unwrap().to_string().contains("lost its lease"));
}

fn a_value_whose_lease_ran_out_is_kept_and_shared(backend: Backend) {
    let ((fleet, here, held), [there]) = (lapsed(&backend), backend.replicas());
    held.give("late");
    assert_eq!((here.get(KEY), offer(&there, "mine")), (Some("late".into()), "late".into()));
    assert_reported(&fleet, &here);
}

fn a_value_whose_key_was_invalidated_after_its_lease_ran_out_is_not(backend: Backend) {
    let ((fleet, here, held), [there]) = (lapsed(&backend), backend.replicas());
    there.invalidate_everywhere(KEY).unwrap();
    let next = Held::start(&there);
    held.give("late");
    assert_eq!(here.get(KEY), None);
    assert_reported(&fleet, &here);
    next.give("new");
    assert_eq!(offer(&here, "mine"), "new");
}

fn a_store_that_cannot_rule_out_an_invalidation_reports_the_loss(backend: Backend) {
    let (fleet, here, held) = lapsed(&backend);
    held.give("late");
    assert_eq!(here.get(KEY), None);
    assert_reported(&fleet, &here);
}

#[test]
#[ignore = "needs a server: run .ci/fleet"]
fn a_server_that_evicts_leases_first_costs_no_value() {
    let policy = ["--maxmemory-policy", "volatile-ttl", "--maxmemory-samples", "64"];
    let backend = Backend::of("redis", vec![Server::redis(&policy)]);
    let (server, fleet) = (&backend.servers[0], backend.fleet());
    let (here, [there]) = (join(&fleet, |cache| cache), backend.replicas());
    let held = Held::start(&here);
    let fill = "for i = 1, 40 do redis.call('SET', i, string.rep('x', 1e5), 'EX', 3600) end";
    server.cli(&["eval", fill, "0"]);
    server.cli(&["config", "set", "maxmemory", "4mb"]);
    eventually("the lease is evicted", || server.cli(&["keys", "*:lease"]).trim().is_empty());
    held.give("kept");
    assert_eq!((here.get(KEY), offer(&there, "mine")), (Some("kept".into()), "kept".into()));
    assert_reported(&fleet, &here);
}
