//! An invalidated value stays gone, whatever the store loses or restores and the clocks say.

use std::hash::{Hash, Hasher};
use std::thread;
use std::time::Duration;

use futures::executor::block_on;
use futures::future::join_all;
use herdless::remote::Fleet;
use herdless::{Cache, LoadOptions, MockClock};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::eventually;
use crate::peer::Peer;
use crate::replica::{Held, KEY, Replica, item, join, offer, offer_at, offer_with};
use crate::servers::{Backend, Server, name_of};

on_backends!([memory, redis, three_memcached, cluster, twemproxy]:
    a_lost_record_costs_a_load_and_brings_nothing_back,
    other_tags_invalidations_cost_a_running_load_nothing,
    a_plain_invalidation_removes_the_shared_value_and_no_copy,
    a_plain_invalidation_needs_no_copy_of_the_key,
);
on_backends!([memory, redis, memcached]: a_load_that_outlasts_the_log_is_shared_the_next_time);
on_backends!([memory]: a_key_that_cannot_be_named_costs_all_values_but_not_often);
on_backends!([redis, memcached]:
    no_invalidation_depends_on_the_hosts_clock,
    a_shared_hit_takes_one_round_trip_and_a_tagged_one_two,
);
on_backends!([redis, cluster, twemproxy]: a_snapshot_brings_no_invalidated_value_back);
on_backends!([redis]:
    a_user_without_info_gets_a_bound_in_time,
    nothing_outlasts_a_month_and_a_tag_outlasts_its_values,
);

const PLAIN: LoadOptions = LoadOptions::new();

fn offer_tagged(cache: &Replica, key: &str, value: &str, tag: &str) -> String {
    cache.get_or_load_with(key, PLAIN, |_| Ok::<_, ()>(item(value).tag(tag))).unwrap().value
}

/// With no copies, each call shows what the store holds.
fn witness(backend: &Backend) -> Replica {
    let [cache] = backend.replicas();
    cache.set_capacity(0);
    cache
}

fn lose_every_record(backend: &Backend) {
    let copies = (1..8).map(|copy| name_of("all", &[copy]));
    let names = [name_of("all", b""), name_of("log", b""), name_of("tag", b"tag")];
    copies.chain(names).for_each(|name| backend.evict(&name));
}

fn a_lost_record_costs_a_load_and_brings_nothing_back(backend: Backend) {
    let (here, there) = (witness(&backend), witness(&backend));
    let changes: [fn(&Replica) -> _; 2] =
        [|cache| cache.invalidate_tag_everywhere("tag"), |cache| cache.invalidate_all_everywhere()];
    for change in changes {
        here.invalidate_everywhere(KEY).unwrap();
        assert_eq!([&here, &there].map(|it| offer_tagged(it, KEY, "old", "tag")), ["old"; 2]);
        change(&here).unwrap();
        lose_every_record(&backend);
        assert_eq!([offer_tagged(&there, KEY, "new", "tag"), offer(&here, "mine")], ["new"; 2]);

        here.invalidate_everywhere(KEY).unwrap();
        let held = Held::start(&there);
        change(&here).unwrap();
        lose_every_record(&backend);
        held.end(Ok(item("old").tag("tag"))).unwrap();
        assert_eq!(offer(&here, "new"), "new");
    }
}

#[test]
#[ignore = "needs a server: run .ci/fleet"]
fn a_server_that_evicts_by_lru_brings_none_back() {
    let settings = ["--maxmemory", "6mb", "--maxmemory-policy", "allkeys-lru"];
    let backend = Backend::of("redis", vec![Server::redis(&settings)]);
    let (server, [here, later]) = (&backend.servers[0], backend.replicas());
    let keys: Vec<_> = (0..1000).map(|key| key.to_string()).collect();
    let offer_all = |cache: &Replica, keys: &[String], value: &str| {
        let load = |key: String| (key.clone(), item(value).tag(key));
        let served = cache
            .get_or_load_many_with(keys, PLAIN, |keys| Ok::<_, ()>(keys.into_iter().map(load)));
        assert!(served.into_iter().all(|it| it.unwrap().unwrap() == value));
    };
    for keys in keys.chunks(50) {
        offer_all(&here, keys, "old");
        let sent = join_all(keys.iter().map(|tag| here.invalidate_tag_everywhere_async(tag)));
        assert!(block_on(sent).iter().all(Result::is_ok));
    }
    let count = |pattern| server.cli(&["keys", pattern]).trim().lines().count();
    let fill = "for i = 1, 100 do redis.call('SET', ARGV[1] .. i, string.rep('x', 2000)) end";
    let mut round = 0;
    while count("*:tag:*") > 600 {
        round += 1;
        server.cli(&["eval", fill, "0", &format!("{round} ")]);
    }
    assert!(count("*:entry:*") > 100, "the test needs values that outlive their tags' records");
    offer_all(&later, &keys, "new");
}

fn other_tags_invalidations_cost_a_running_load_nothing(backend: Backend) {
    let [here, there, later] = backend.replicas();
    here.invalidate_tag_everywhere("tag").unwrap();
    let held = Held::start(&here);
    (0..20).for_each(|tag| there.invalidate_tag_everywhere(&tag.to_string()).unwrap());
    held.end(Ok(item("kept").tag("tag").tag("never seen"))).unwrap();
    assert_eq!([offer(&here, "mine"), offer(&later, "mine")], ["kept"; 2]);
}

fn a_load_that_outlasts_the_log_is_shared_the_next_time(backend: Backend) {
    let [here, there, busy, later] = backend.replicas();
    let tags: Vec<_> = (0..300).map(|tag| tag.to_string()).collect();
    for (cache, value, unshared) in [(&here, "first", 1), (&there, "second", 0)] {
        let held = Held::start(cache);
        let sent =
            block_on(join_all(tags.iter().map(|tag| busy.invalidate_tag_everywhere_async(tag))));
        assert!(sent.iter().all(Result::is_ok));
        held.end(Ok(item(value).tag("tag"))).unwrap();
        assert_eq!(
            (cache.get(KEY).unwrap(), cache.fleet_stats().unshared),
            (value.into(), unshared)
        );
    }
    assert_eq!(offer(&later, "mine"), "second");
}

fn a_plain_invalidation_removes_the_shared_value_and_no_copy(backend: Backend) {
    let ways: [fn(&Replica); 8] = [
        |cache| _ = cache.invalidate(KEY),
        |cache| _ = cache.remove(KEY),
        |cache| _ = cache.invalidate_if(KEY, |_| true),
        |cache| _ = cache.entry(KEY).invalidate(),
        |cache| cache.invalidate_tag("tag"),
        |cache| cache.invalidate_all(),
        |cache| cache.invalidate_keys_if(|key| key == KEY),
        |cache| cache.retain(|_, _| false),
    ];
    for (round, invalidate) in ways.into_iter().enumerate() {
        let fleet = backend.fleet();
        let [here, there, restarted] = [fleet.clone(), backend.fleet(), fleet].map(|fleet| {
            let cache = Cache::new(10);
            fleet.share(&cache, &round.to_string()).unwrap();
            cache
        });
        assert_eq!([&here, &there].map(|it| offer_tagged(it, KEY, "old", "tag")), ["old"; 2]);
        invalidate(&here);
        eventually("it is confirmed", || here.fleet_stats().unconfirmed == 0);
        assert_eq!([&restarted, &here, &there].map(|it| offer(it, "new")), ["new", "new", "old"]);
        assert_eq!(here.stats().loads, 1, "way {round}");
    }
}

fn a_plain_invalidation_needs_no_copy_of_the_key(backend: Backend) {
    #[derive(Clone, Hash, PartialEq, Eq, Serialize, Deserialize)]
    enum Key {
        Home,
        Page { site: u64, path: String },
    }
    let ([here, writer, later], page) =
        (backend.replicas(), Key::Page { site: 7, path: "/".into() });
    assert_eq!([offer(&here, "old"), offer_at(&here, "other", "old")], ["old"; 2]);
    assert!(!writer.invalidate(KEY));
    eventually("it is confirmed", || writer.fleet_stats().unconfirmed == 0);
    assert_eq!([offer(&later, "new"), offer_at(&later, "other", "new")], ["new", "old"]);

    let [here, writer, later] = [(); 3].map(|()| in_namespace::<Key>(&backend.fleet()));
    assert_eq!([&page, &Key::Home].map(|key| here.entry(key).get_or_insert_with(|| 1)), [1, 1]);
    writer.remove(&page);
    eventually("it is confirmed", || writer.fleet_stats().unconfirmed == 0);
    assert_eq!([&page, &Key::Home].map(|key| later.entry(key).get_or_insert_with(|| 2)), [2, 1]);
}

fn in_namespace<K>(fleet: &Fleet) -> Cache<K, u32>
where
    K: Serialize + DeserializeOwned + Hash + Eq + Send + Sync + 'static,
{
    let cache = Cache::new(10);
    fleet.share(&cache, "typed").unwrap();
    cache
}

fn a_key_that_cannot_be_named_costs_all_values_but_not_often(backend: Backend) {
    /// Its hash says too little.
    #[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
    struct Key(u32);
    impl Hash for Key {
        fn hash<H: Hasher>(&self, _: &mut H) {}
    }
    let load =
        |value| in_namespace::<Key>(&backend.fleet()).entry(&Key(1)).get_or_insert_with(|| value);
    for (window, is_cleared_again) in [(Duration::from_hours(1), false), (Duration::ZERO, true)] {
        let fleet = backend.fleet_with(|fleet| fleet.recheck_window(window));
        let writer = in_namespace::<Key>(&fleet);
        assert_eq!(load(1), 1);
        writer.invalidate(&Key(1));
        eventually("it is confirmed", || writer.fleet_stats().unconfirmed == 0);
        assert_eq!(load(2), 2);
        assert!(fleet.last_error().unwrap().to_string().contains("invalidate_everywhere"));

        writer.invalidate(&Key(1));
        thread::sleep(Duration::from_millis(100));
        eventually("it is settled", || (writer.fleet_stats().unconfirmed == 0) == is_cleared_again);
        assert_eq!(load(3) == 3, is_cleared_again);
        writer.invalidate_all_everywhere().unwrap();
    }
}

fn no_invalidation_depends_on_the_hosts_clock(backend: Backend) {
    for skew in [-1, 100] {
        let mut peer = Peer::skewed(&backend, skew, "");
        for command in ["tag tag", "all", "invalidate key", "plain tag tag", "plain all"] {
            for is_loading in [false, true] {
                let here = witness(&backend);
                here.invalidate_everywhere(KEY).unwrap();
                let held = is_loading.then(|| Held::start(&here));
                if !is_loading {
                    offer_tagged(&here, KEY, "old", "tag");
                }
                peer.tell(command);
                eventually("it is confirmed", || peer.tell("stats").contains("unconfirmed: 0"));
                held.map(|held| held.end(Ok(item("old").tag("tag"))).unwrap());
                // The new value is shared at once, too. The notice may still be on its way to `here`.
                let here = witness(&backend);
                let answers = [offer_tagged(&here, KEY, "new", "tag"), offer(&here, "mine")];
                assert_eq!(answers, ["new"; 2], "{command} at {skew} s");
            }
        }
    }
    let mut behind = Peer::skewed(&backend, -100, "");
    assert_eq!([behind.tell("load key mine"), behind.tell("plain mark key")], ["new", "true"]);
    assert_eq!(
        [behind.tell("load key newer"), behind.tell("plain invalidate key")],
        ["newer", "true"]
    );
    assert_eq!(behind.tell("load key newest"), "newest");
}

fn a_snapshot_brings_no_invalidated_value_back(mut backend: Backend) {
    let changes: [fn(&Replica) -> _; 4] = [
        |cache| cache.invalidate_everywhere(KEY),
        |cache| cache.invalidate_tag_everywhere("tag"),
        |cache| cache.invalidate_all_everywhere(),
        |cache| cache.insert_everywhere(KEY.into(), "new".to_owned()),
    ];
    // The proxy is not restarted.
    let servers = if backend.has_notices { backend.servers.len() } else { 2 };
    // A Cluster takes seconds to come back.
    let changes = if servers == 3 { &changes[1..2] } else { &changes };
    for change in changes {
        let fleet = backend.fleet_with(|fleet| fleet.recheck_window(Duration::ZERO));
        let here = join(&fleet, |cache| cache);
        here.invalidate_everywhere(KEY).unwrap();
        offer_tagged(&here, KEY, "old", "tag");
        backend.servers[..servers].iter().for_each(|it| assert_eq!(it.cli(&["save"]), "OK\n"));
        change(&here).unwrap();
        assert_eq!(offer_tagged(&here, KEY, "new", "tag"), "new");
        backend.servers[..servers].iter_mut().for_each(Server::crash);
        let later = witness(&backend);
        eventually("a load is shared again", || {
            assert_eq!([offer(&later, "new"), offer(&here, "new")], ["new"; 2]);
            later.fleet_stats().hits > 0
        });
    }
}

fn a_user_without_info_gets_a_bound_in_time(mut backend: Backend) {
    backend.servers[0].cli(&["acl", "setuser", "app", "on", ">pw", "~*", "&*", "+@all", "-info"]);
    let [here] = backend.replicas();
    offer(&here, "old");
    backend.url = backend.url.replace("://", "://app:pw@");
    let (clock, short) = (MockClock::new(), Duration::from_millis(50));
    let usual = join(&backend.fleet(), |cache| cache.clock(clock.clone()));
    assert_eq!(offer(&usual, "mine"), "old");
    clock.advance(Duration::from_mins(59));
    assert!(usual.get(KEY).is_some());
    clock.advance(Duration::from_mins(2));
    assert!(usual.get(KEY).is_none());
    thread::sleep(short * 2);
    let strict = join(&backend.fleet_with(|fleet| fleet.unverified_ttl(short)), |cache| cache);
    assert_eq!(offer(&strict, "new"), "new");
}

fn nothing_outlasts_a_month_and_a_tag_outlasts_its_values(backend: Backend) {
    let [cache] = backend.replicas_with(|cache| cache.ttl(Duration::from_millis(500)));
    offer_tagged(&cache, "short", "v", "used");
    cache.invalidate_tag_everywhere("invalidated").and(cache.invalidate_all_everywhere()).unwrap();
    let server = &backend.servers[0];
    let hours = |name: &str| server.cli(&["ttl", name]).trim().parse::<f64>().unwrap() / 3600.0;
    let names = server.cli(&["keys", "*"]);
    assert!(names.lines().count() >= 4);
    assert!(names.lines().all(|name| hours(name) <= 30.0 * 24.0 && hours(name) != -1.0 / 3600.0));
    assert!(hours(&name_of("tag", b"used")) <= 2.0);

    offer_with(&cache, PLAIN, item("v").tag("used").ttl(Duration::from_hours(1000))).unwrap();
    offer_tagged(&cache, "short again", "v", "used");
    assert!([name_of("tag", b"used"), name_of("all", b"")].iter().all(|it| hours(it) > 1000.0));
}

fn a_shared_hit_takes_one_round_trip_and_a_tagged_one_two(backend: Backend) {
    let [here] = backend.replicas();
    offer(&here, "v");
    offer_tagged(&here, "tagged", "v", "tag");
    let backend = backend.delayed(Duration::ZERO);
    let there = witness(&backend);
    offer(&there, "mine");
    for (key, round_trips) in [(KEY, 1), ("tagged", 2)] {
        // A subscription's ping can add one.
        let fewest = (0..5).map(|_| {
            let before = backend.round_trips();
            assert_eq!(offer_at(&there, key, "mine"), "v");
            backend.round_trips() - before
        });
        assert_eq!(fewest.min(), Some(round_trips));
    }
}
