//! What becomes of a load whose holder is another real process.

use std::env;
use std::process::Command;
use std::time::Duration;

use herdless::{LoadError, LoadOptions};

use crate::PATIENCE;
use crate::peer::Peer;
use crate::replica::{KEY, contend, item, offer, offer_with, value_of};
use crate::servers::Backend;

const PLAIN: LoadOptions = LoadOptions::new();
const SHORT: Duration = Duration::from_secs(2);
/// No test outlasts this lease, so one that gets it has seen it released.
const LONG: Duration = PATIENCE.saturating_mul(10);

on_backends!([redis, memcached, cluster]:
    the_example_measures_one_load,
    a_killed_holder_is_replaced_when_its_lease_ends,
    a_holder_paused_past_its_lease_stores_nothing,
    an_invalidation_supersedes_a_load_in_another_process,
);
on_backends!([redis, memcached]:
    a_live_holder_keeps_its_lease,
    a_load_across_a_server_restart_does_not_overwrite_a_later_one,
);
on_backends!([small_redis, memcached]:
    a_failure_a_panic_or_a_huge_value_passes_the_lease_on_at_once,
);

fn the_example_measures_one_load(backend: Backend) {
    let example = env::current_exe().unwrap().parent().unwrap().with_file_name("examples/fleet");
    let output = Command::new(example).arg(&backend.url).output().expect("build the example first");
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && printed.ends_with("\nloads: 1\n"), "{output:?}");
}

fn a_killed_holder_is_replaced_when_its_lease_ends(backend: Backend) {
    let (holder, [here, there]) = (Peer::loading(&backend, SHORT), backend.replicas());
    let waiting = [contend(&here, PLAIN, "here"), contend(&there, PLAIN, "there")];
    holder.signal("-KILL");
    let [first, second] = waiting.map(value_of);
    assert_eq!((first, here.stats().loads + there.stats().loads), (second, 1));
}

fn a_holder_paused_past_its_lease_stores_nothing(backend: Backend) {
    let (mut holder, [here]) = (Peer::loading(&backend, SHORT), backend.replicas());
    holder.signal("-STOP");
    assert_eq!(offer(&here, "new"), "new");
    holder.signal("-CONT");
    assert_eq!(holder.tell("old"), "old", "its own caller gets its result");
    assert_eq!([holder.tell("get"), holder.tell("load")], ["none", "new"]);
}

fn an_invalidation_supersedes_a_load_in_another_process(backend: Backend) {
    let (mut holder, [here]) = (Peer::loading(&backend, LONG), backend.replicas());
    here.invalidate_everywhere(KEY).unwrap();
    assert_eq!([holder.tell("old"), holder.tell("get")], ["old", "none"]);
    assert_eq!([offer(&here, "new"), holder.tell("load")], ["new"; 2]);
}

fn a_live_holder_keeps_its_lease(backend: Backend) {
    let (mut holder, [here]) = (Peer::loading(&backend, SHORT), backend.replicas());
    assert_eq!(offer_with(&here, PLAIN.timeout(SHORT * 2), item("mine")), Err(LoadError::Timeout));
    assert_eq!([holder.tell("slow"), offer(&here, "mine")], ["slow"; 2]);
}

fn a_failure_a_panic_or_a_huge_value_passes_the_lease_on_at_once(backend: Backend) {
    for (ending, kept) in [("fail", "none"), ("panic", "none"), ("huge", "huge")] {
        let (mut holder, [here]) = (Peer::loading(&backend, LONG), backend.replicas());
        let next = contend(&here, PLAIN, "next");
        assert_eq!([holder.tell(ending), holder.tell("get")], [kept; 2]);
        // The release must not depend on the holder staying alive after its call.
        drop(holder);
        assert_eq!(value_of(next), "next");
        here.invalidate_everywhere(KEY).unwrap();
    }
}

fn a_load_across_a_server_restart_does_not_overwrite_a_later_one(mut backend: Backend) {
    let mut holder = Peer::loading(&backend, LONG);
    backend.servers[0].kill();
    backend.servers[0].start();
    let [here, later] = backend.replicas();
    assert_eq!([offer(&here, "new"), holder.tell("old")], ["new", "old"]);
    assert_eq!([holder.tell("get"), offer(&later, "mine")], ["none", "new"]);
    assert_eq!(holder.tell("load"), "new");
}
