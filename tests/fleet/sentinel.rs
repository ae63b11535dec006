//! A primary and its replica under Sentinel.

use std::time::Duration;

use herdless::remote::Fleet;

use crate::eventually;
use crate::replica::{KEY, Replica, join, offer, offer_at};
use crate::servers::Server;

struct Group {
    primary: Server,
    replica: Server,
    sentinel: Server,
    /// First in the URL, and stopped.
    hung: Server,
}

impl Group {
    fn start() -> Self {
        let primary = Server::redis(&["--repl-diskless-sync-delay", "0"]);
        let replica = Server::redis(&["--replicaof", "127.0.0.1", &primary.port.to_string()]);
        eventually("it replicates", || primary.cli(&["info"]).contains("state=online"));
        let hung = Server::redis(&[]);
        hung.signal("-STOP");
        let settings = "requirepass s3cret\nsentinel down-after-milliseconds main 2000";
        let group = Self { sentinel: Server::sentinel(&primary, settings), primary, replica, hung };
        eventually("the replica is known", || group.ask("replicas").contains("status\nok"));
        group
    }

    fn ask(&self, command: &str) -> String {
        self.sentinel.cli(&["-a", "s3cret", "sentinel", command, "main"])
    }

    fn join(&self) -> Replica {
        let (first, second) = (self.hung.port, self.sentinel.port);
        let nodes = format!("127.0.0.1:{first}/2?node=127.0.0.1:{second}");
        let url = format!("redis+sentinel://{nodes}&primary=main&sentinel_password=s3cret");
        let cache = join(
            &Fleet::builder().recheck_window(Duration::from_secs(1)).open(&url).unwrap(),
            |cache| cache,
        );
        eventually("it has found the primary", || cache.invalidate_everywhere("probe").is_ok());
        cache
    }

    fn await_failover(&self) {
        let port = self.replica.port.to_string();
        eventually("it has failed over", || self.ask("get-master-addr-by-name").contains(&port));
    }
}

fn assert_sharing(here: &Replica, there: &Replica, round: &str) {
    let mut keys = (0..).map(|index| format!("{round} {index}"));
    eventually("loads are shared", || {
        let key = keys.next().unwrap();
        offer_at(here, &key, "first") == offer_at(there, &key, "second")
    });
    // A notice removes a copy, where a gap in the subscription only marks it.
    there.insert("witness".into(), "v".into());
    eventually("a notice arrives", || {
        here.invalidate_everywhere("witness").is_ok() && !there.mark_stale("witness")
    });
}

#[test]
#[ignore = "needs a server: run .ci/fleet"]
fn a_replica_that_missed_an_invalidation_brings_nothing_back() {
    let mut group = Group::start();
    let [here, there] = [(); 2].map(|()| group.join());
    assert_sharing(&here, &there, "before");
    offer(&here, "old");
    let size = |server: &Server| server.cli(&["-n", "2", "dbsize"]);
    eventually("it has caught up", || size(&group.replica) == size(&group.primary));
    // The replica cannot connect again. The process that invalidates is gone before the failover.
    group.replica.cli(&["config", "set", "masterauth", "wrong"]);
    group.primary.cli(&["client", "kill", "type", "replica"]);
    group.join().invalidate_everywhere(KEY).unwrap();
    group.primary.kill();
    group.await_failover();
    assert_sharing(&here, &there, "after");
    let later = group.join();
    assert_eq!((offer(&later, "new"), later.fleet_stats().leases), ("new".into(), 1));
}

#[test]
#[ignore = "needs a server: run .ci/fleet"]
fn an_invalidation_that_a_replaced_primary_confirmed_is_repeated() {
    let group = Group::start();
    let unaware = group.join();
    assert_sharing(&unaware, &group.join(), "before");
    assert_eq!(group.ask("failover"), "OK\n");
    group.await_failover();
    let aware = group.join();
    offer(&aware, "old");
    unaware.invalidate_everywhere(KEY).unwrap();
    // As Sentinel does some seconds later.
    group.primary.cli(&["replicaof", "127.0.0.1", &group.replica.port.to_string()]);
    group.primary.cli(&["client", "kill", "type", "pubsub"]);
    aware.set_capacity(0);
    eventually("it has arrived", || offer(&aware, "new") == "new");
    assert_sharing(&unaware, &group.join(), "after");
}

#[test]
#[ignore = "needs a server: run .ci/fleet"]
fn a_process_leaves_a_replaced_primary_that_still_answers() {
    let group = Group::start();
    let unaware = group.join();
    offer(&unaware, "old");
    // The Sentinel can then neither demote the old primary nor close its connections.
    group.primary.cli(&["acl", "setuser", "default", "-replicaof", "-slaveof", "-client"]);
    assert_eq!(group.ask("failover"), "OK\n");
    group.await_failover();
    group.join().invalidate_everywhere(KEY).unwrap();
    eventually("it has noticed", || offer(&unaware, "new") == "new");
    assert!(group.primary.cli(&["role"]).starts_with("master"));
}
