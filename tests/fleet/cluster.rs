//! A Cluster that moves a slot, loses a node and fails over, while it is in use.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::thread;

use crate::eventually;
use crate::replica::{Held, KEY, Replica, bulk_loads_for, loads_for, numbers, offer};
use crate::servers::{Backend, Server};

on_backends!([cluster]:
    every_call_works_at_each_stage_of_a_slots_move,
    no_invalidated_value_comes_back_while_its_slot_moves_to_and_fro,
);

fn id(node: &Server) -> String {
    node.cli(&["cluster", "myid"]).trim().to_owned()
}

/// The move of the slot that has the cluster's only key.
struct Move<'a> {
    backend: &'a Backend,
    slot: String,
    name: String,
    from: &'a Server,
    to: &'a Server,
}

impl<'a> Move<'a> {
    fn plan(backend: &'a Backend) -> Self {
        let name_on = |node: &Server| node.cli(&["keys", "*:entry:*}"]).trim().to_owned();
        let index = backend.servers.iter().position(|node| !name_on(node).is_empty()).unwrap();
        let (from, to) = (&backend.servers[index], &backend.servers[(index + 1) % 3]);
        let name = name_on(from);
        Self {
            backend,
            slot: from.cli(&["cluster", "keyslot", &name]).trim().into(),
            name,
            from,
            to,
        }
    }

    fn set(&self, node: &Server, state: &str, other: &Server) {
        assert_eq!(node.cli(&["cluster", "setslot", &self.slot, state, &id(other)]), "OK\n");
    }

    fn begin(&self) {
        self.set(self.to, "importing", self.from);
        self.set(self.from, "migrating", self.to);
    }

    /// Moves the value, or with `":lease"` the lease.
    fn carry(&self, suffix: &str) {
        let (port, key) = (self.to.port.to_string(), format!("{}{suffix}", self.name));
        let moved = self.from.cli(&["migrate", "127.0.0.1", &port, &key, "0", "20000"]);
        assert!(["OK\n", "NOKEY\n"].contains(&&*moved), "{moved}");
    }

    fn finish(self) -> Self {
        while self.from.cli(&["cluster", "countkeysinslot", &self.slot]) != "0\n" {
            self.carry("");
            self.carry(":lease");
        }
        self.set(self.to, "node", self.to);
        self.backend.servers.iter().for_each(|node| self.set(node, "node", self.to));
        Self { from: self.to, to: self.from, ..self }
    }
}

fn assert_every_call_works([here, there]: &[Replica; 2]) {
    there.invalidate_everywhere(KEY).unwrap();
    assert_eq!([offer(there, "loaded"), offer(here, "mine")], ["loaded"; 2]);
    there.insert_everywhere(KEY.into(), "written".to_owned()).unwrap();
    assert_eq!(offer(here, "mine"), "written");
    there.invalidate_everywhere(KEY).unwrap();
    let held = Held::start(there);
    here.invalidate_everywhere(KEY).unwrap();
    held.give("invalidated");
    assert!(here.get_or_load(KEY, || Err(())).is_err());
    assert_eq!(offer(there, "last"), "last");
}

fn every_call_works_at_each_stage_of_a_slots_move(backend: Backend) {
    // With no copies, each call shows what the store holds.
    let replicas = backend.replicas_with(|cache| cache);
    replicas.iter().for_each(|cache| cache.set_capacity(0));
    let [here, there] = &replicas;
    offer(here, "first");
    let mut slot = Move::plan(&backend);
    for carried in [&[][..], &[""], &[":lease"], &["", ":lease"]] {
        here.invalidate_everywhere(KEY).unwrap();
        let held = Held::start(here);
        slot.begin();
        carried.iter().for_each(|suffix| slot.carry(suffix));
        held.give("across the move");
        // On another node, nothing shows that the value is valid.
        let next = offer(there, "loaded again");
        assert!(next == "loaded again" || next == "across the move" && !carried.contains(&""));
        assert_eq!(offer(here, "mine"), next, "with {carried:?} moved");
        assert_every_call_works(&replicas);
        slot = slot.finish();
        assert_every_call_works(&replicas);
    }
    assert!(
        replicas
            .iter()
            .all(|cache| cache.fleet_stats().fallbacks + cache.fleet_stats().unshared == 0)
    );
}

fn no_invalidated_value_comes_back_while_its_slot_moves_to_and_fro(backend: Backend) {
    let (source, is_over) = (AtomicU32::new(0), AtomicBool::new(false));
    let read = |cache: &Replica| {
        cache.get_or_load(KEY, || Ok::<_, ()>(source.load(SeqCst).to_string())).unwrap()
    };
    let replicas = backend.replicas::<3>();
    replicas.iter().for_each(|cache| cache.set_capacity(0));
    read(&replicas[0]);
    let mut slot = Move::plan(&backend);
    thread::scope(|scope| {
        for cache in &replicas[1..] {
            scope.spawn(|| {
                while !is_over.load(SeqCst) {
                    read(cache);
                }
            });
        }
        scope.spawn(|| {
            while !is_over.load(SeqCst) {
                let version = source.fetch_add(1, SeqCst) + 1;
                replicas[0].invalidate_everywhere(KEY).unwrap();
                assert_eq!(read(&replicas[0]), version.to_string());
            }
        });
        let mover = scope.spawn(move || {
            for _ in 0..6 {
                slot.begin();
                slot = slot.finish();
            }
        });
        let moved = mover.join();
        is_over.store(true, SeqCst);
        moved.unwrap();
    });
    assert!(replicas.iter().all(|cache| cache.fleet_stats().fallbacks == 0));
}

#[test]
#[ignore = "needs a server: run .ci/fleet"]
fn a_dead_primary_costs_only_its_own_keys_until_its_replica_takes_over() {
    let settings = "--cluster-require-full-coverage no --cluster-node-timeout 3000 \
                    --cluster-replica-no-failover yes --repl-diskless-sync-delay 0";
    let mut backend = Backend::cluster_of(6, &settings.split_whitespace().collect::<Vec<_>>());
    for (primary, replica) in backend.servers[..3].iter().zip(&backend.servers[3..]) {
        eventually("it replicates", || {
            replica.cli(&["cluster", "replicate", &id(primary)]) == "OK\n"
        });
    }
    let is_in_step = |node: &Server| node.cli(&["role"]).contains("connected");
    eventually("they are in step", || backend.servers[3..].iter().all(is_in_step));
    let [first, during, after] = [(); 3].map(|()| numbers(&backend.fleet()));
    assert_eq!(loads_for(&first, 0..900), 900);
    assert_eq!([loads_for(&during, 0..1), loads_for(&after, 0..1)], [0, 0]);
    let size = |node: &Server| node.cli(&["dbsize"]).trim().parse::<usize>().unwrap();
    let lost = backend.servers[0].cli(&["keys", "*:entry:*"]).lines().count();
    eventually("it has caught up", || size(&backend.servers[3]) == size(&backend.servers[0]));

    // It is also the node that the subscriptions are on.
    backend.servers[0].kill();
    during.set_capacity(0);
    assert_eq!(loads_for(&during, 0..900), lost);

    // The failover itself comes while 300 loads hold their leases or have fallen back.
    let replica = &backend.servers[3];
    let fail_over = || {
        replica.cli(&["config", "set", "cluster-replica-no-failover", "no"]);
        eventually("the replica has taken over", || replica.cli(&["role"]).starts_with("master"));
    };
    assert_eq!(bulk_loads_for(&after, 1000..1300, fail_over), 300);
    assert_eq!(after.fleet_stats().lost_leases, 0);
    // The replica may have missed an invalidation, so its values are loaded again, once.
    let former = backend.servers[0].port.to_string();
    let is_told = |node: &Server| node.cli(&["cluster", "slots"]).lines().all(|it| it != former);
    eventually("every node knows", || backend.servers[1..].iter().all(is_told));
    assert_eq!(loads_for(&numbers(&backend.fleet()), 0..900), lost);
    eventually("every key is found again", || loads_for(&during, 0..900) == 0);

    assert_eq!(loads_for(&first, 0..900), 0);
    eventually("notices arrive again", || {
        during.invalidate_all_everywhere().is_ok() && first.is_empty()
    });
}

#[test]
#[ignore = "needs a server: run .ci/fleet"]
fn a_node_that_has_lost_its_slots_is_left_no_connection() {
    let backend = Backend::cluster_of(4, &["--repl-diskless-sync-delay", "0"]);
    let [.., old, new] = &backend.servers[..] else { unreachable!() };
    eventually("it replicates", || new.cli(&["cluster", "replicate", &id(old)]) == "OK\n");
    let cache = numbers(&backend.fleet());
    assert_eq!(loads_for(&cache, 0..100), 100);
    // One of them is the connection that asks.
    let connections = || old.cli(&["client", "list", "type", "normal"]).trim().lines().count();
    assert!(connections() > 1);

    new.cli(&["cluster", "failover", "takeover"]);
    let has_heard = |node: &Server| node.cli(&["cluster", "replicas", &id(new)]).contains(&id(old));
    eventually("the roles have changed", || {
        old.cli(&["role"]).starts_with("slave") && backend.servers.iter().all(has_heard)
    });
    assert_eq!(loads_for(&cache, 100..200), 100);
    eventually("its connections are closed", || connections() == 1);
}

#[test]
#[ignore = "needs a server: run .ci/fleet"]
fn notices_go_on_when_the_node_that_carried_them_is_removed() {
    let backend = Backend::cluster();
    let ([here, there], [gone, heir, _]) = (backend.replicas(), &backend.servers[..]) else {
        unreachable!()
    };
    eventually("they listen there", || gone.cli(&["client", "list"]).matches("sub=1").count() == 2);
    let slots = ["cluster", "delslotsrange", "0", "5460"];
    backend.servers.iter().for_each(|node| _ = node.cli(&slots));
    assert_eq!(heir.cli(&["cluster", "addslotsrange", "0", "5460"]), "OK\n");
    heir.cli(&["cluster", "bumpepoch"]);
    let address = format!("127.0.0.1:{}", heir.port);
    eventually("it is removed", || {
        heir.cli(&["--cluster", "del-node", &address, &id(gone)]).contains("RESET SOFT")
    });
    there.insert(KEY.into(), "old".into());
    eventually("a notice arrives", || here.invalidate_everywhere(KEY).is_ok() && there.is_empty());
    eventually("nobody listens there", || !gone.cli(&["client", "list"]).contains("sub=1"));
}

#[test]
#[ignore = "needs a server: run .ci/fleet"]
fn a_new_process_needs_no_one_node_to_honour_an_invalidation_of_all() {
    let mut backend = Backend::cluster_of(3, &["--cluster-require-full-coverage", "no"]);
    let first = numbers(&backend.fleet());
    assert_eq!(loads_for(&first, 0..300), 300);
    first.invalidate_all_everywhere().unwrap();
    assert_eq!(loads_for(&first, 300..600), 300);
    let name =
        "herdless:test:all:{09a7d352412717c7e0b93286eb544f83ddf6da4260b795e90aa44e8e58f5dadd}";
    let index = backend.servers.iter().position(|node| node.cli(&["exists", name]) == "1\n");
    backend.servers[index.unwrap()].kill();

    let later = numbers(&backend.fleet());
    assert_eq!(loads_for(&later, 0..300), 300);
    let loads = loads_for(&later, 300..600);
    assert!((60..140).contains(&loads), "{loads} loads");
}
