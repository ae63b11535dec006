//! A seeded mix of changes, evictions, crashes, late requests and wrong clocks, over real processes.
//!
//! A value is the version of the source that it was loaded from. Once a change is confirmed, a
//! process without copies may serve no earlier version, and one with copies only for `LOCAL_TTL`.

use std::env;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::eventually;
use crate::peer::Peer;
use crate::relay::HeldUp;
use crate::servers::{Backend, name_of};

on_backends!([redis, three_memcached, cluster]: no_invalidated_value_is_served_past_the_bound);

const KEYS: usize = 6;
const TAGS: usize = 3;
const STEPS: usize = 500;
const LOCAL_TTL: Duration = Duration::from_millis(100);
/// The first processes keep copies, and the others none.
const SKEWS: [i32; 5] = [0, -30, 30, -1, 1];
const WITH_COPIES: usize = 2;

struct World {
    backend: Backend,
    random: Rng,
    peers: Vec<Peer>,
    /// For each key, when the change that made each version from 1 on was confirmed.
    versions: [Vec<Instant>; KEYS],
    /// A load that is running: its process, its key, and the version that it has read.
    loading: Option<(usize, usize, usize)>,
    held_up: Vec<HeldUp>,
    history: Vec<String>,
    reads_without_a_load: usize,
}

impl World {
    fn tell(&mut self, peer: usize, line: &str) -> String {
        let reply = self.peers[peer].tell(line);
        self.history.push(format!("{peer}: {line} -> {reply}"));
        reply
    }

    fn idle_peer(&mut self) -> usize {
        let busy = self.loading.map(|(peer, ..)| peer);
        let idle: Vec<_> = (0..SKEWS.len()).filter(|&peer| Some(peer) != busy).collect();
        self.random.choice(idle).unwrap()
    }

    fn read(&mut self, key: usize) {
        // It would wait for that load.
        if self.loading.is_some_and(|(_, loading, _)| loading == key) {
            return self.end_load();
        }
        let (peer, current, start) = (self.idle_peer(), self.versions[key].len(), Instant::now());
        let reply = self.tell(peer, &format!("load {key} ? {}", key % TAGS));
        if reply == "loading" {
            let may_linger = peer >= WITH_COPIES && self.loading.is_none() && self.random.bool();
            match may_linger {
                true => self.loading = Some((peer, key, current)),
                false => _ = self.tell(peer, &format!("v{current}")),
            }
            return;
        }
        self.reads_without_a_load += 1;
        let version: usize = reply.trim_start_matches('v').parse().expect(&reply);
        if let Some(replaced) = self.versions[key].get(version) {
            // The margin is for the cache's coarse clock.
            let is_in_time = peer < WITH_COPIES && start < *replaced + LOCAL_TTL * 2;
            assert!(is_in_time, "an invalidated value, after:\n{}", self.history.join("\n"));
        }
    }

    fn end_load(&mut self) {
        if let Some((peer, _, version)) = self.loading.take() {
            self.tell(peer, &format!("v{version}"));
        }
    }

    fn change(&mut self, key: usize) {
        let (peer, tag, next) = (self.idle_peer(), key % TAGS, self.versions[key].len() + 1);
        let (command, covered): (_, Vec<_>) = match self.random.u8(..10) {
            0..2 => (format!("invalidate {key}"), vec![key]),
            2 => (format!("plain invalidate {key}"), vec![key]),
            3..6 => (format!("write {key} v{next} {tag}"), vec![key]),
            6..8 => (format!("tag {tag}"), (tag..KEYS).step_by(TAGS).collect()),
            8 => (format!("plain tag {tag}"), (tag..KEYS).step_by(TAGS).collect()),
            _ => ("all".into(), (0..KEYS).collect()),
        };
        if self.random.u8(..12) == 0 {
            let texts = ["herdless:test".into(), ":tag:".into(), format!("v{next}")];
            let text = self.random.choice(texts).unwrap();
            self.history.push(format!("hold up {text}"));
            self.held_up.extend(self.backend.relays.iter().map(|relay| relay.hold_up(&text)));
        }
        self.tell(peer, &command);
        self.backend.relays.iter().for_each(|relay| _ = relay.disarm());
        let peer = &mut self.peers[peer];
        eventually("it is confirmed", || peer.tell("stats").contains("refused: 0, unconfirmed: 0"));
        covered.into_iter().for_each(|key| self.versions[key].push(Instant::now()));
    }

    fn evict(&mut self, key: usize) {
        let copy = [self.random.u8(1..8)];
        let names = [
            name_of("entry", &[0xa1, b'0' + key as u8]),
            name_of("tag", (key % TAGS).to_string().as_bytes()),
            name_of("log", b""),
            name_of("all", if self.backend.url.contains("cluster") { &copy } else { b"" }),
        ];
        let name = self.random.choice(names).unwrap();
        self.backend.evict(&name);
        self.history.push(format!("evict {name}"));
    }

    fn save_or_crash(&mut self) {
        let index = self.random.usize(..self.backend.servers.len());
        let (server, port) = (&mut self.backend.servers[index], self.backend.relays[index].port);
        let is_cluster = self.backend.url.contains("cluster");
        // A Cluster takes seconds to come back.
        if self.random.u8(..if is_cluster { 8 } else { 2 }) > 0 {
            if self.backend.has_notices {
                server.cli(&["save"]);
                self.history.push(format!("save {index}"));
            }
            return;
        }
        server.crash();
        if is_cluster {
            server.cli(&["config", "set", "cluster-announce-port", &port.to_string()]);
            eventually("it is back", || server.cli(&["cluster", "info"]).contains("state:ok"));
        }
        self.history.push(format!("crash {index}"));
    }
}

fn no_invalidated_value_is_served_past_the_bound(backend: Backend) {
    let seed = env::var("HERDLESS_SEED").map_or(24, |seed| seed.parse().unwrap());
    let backend = backend.delayed(Duration::ZERO);
    let settings = format!("300 {}", LOCAL_TTL.as_millis());
    let mut peers: Vec<_> = SKEWS.map(|skew| Peer::skewed(&backend, skew, &settings)).into();
    peers[WITH_COPIES..].iter_mut().for_each(|peer| _ = peer.tell("capacity 0"));
    let (versions, loading, held_up, history) = Default::default();
    let random = Rng::with_seed(seed);
    let mut world = World {
        backend,
        random,
        peers,
        versions,
        loading,
        held_up,
        history,
        reads_without_a_load: 0,
    };
    for _ in 0..STEPS {
        let key = world.random.usize(..KEYS);
        match world.random.u8(..100) {
            0..66 => world.read(key),
            66..84 => world.change(key),
            84..92 => world.evict(key),
            92..96 => world.save_or_crash(),
            _ => {
                world.history.push("deliver".into());
                world.held_up.drain(..).for_each(HeldUp::deliver);
            }
        }
    }
    // A fleet that shared nothing would pass too.
    assert!(world.reads_without_a_load > STEPS / 10, "{}", world.reads_without_a_load);
}
