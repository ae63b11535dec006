//! One server of several that fails, a server that only refuses, and a lost subscription.

use std::time::{Duration, Instant};

use herdless::remote::{ErrorKind, Fleet};

use crate::eventually;
use crate::replica::{KEY, join, loads_for, numbers, offer};
use crate::servers::{Backend, Server};

const DELAY: Duration = Duration::from_millis(20);

on_backends!([three_memcached]: a_dead_server_costs_only_its_own_keys, so_does_a_hung_one);
on_backends!([redis]:
    reloads_are_spread_out_when_redis_dies,
    a_notice_that_was_missed_is_made_up_for,
    a_full_server_still_serves_reads_and_gets_few_connections,
    a_read_only_server_still_serves_reads_and_gets_few_connections,
);

fn items_of(server: &Server) -> usize {
    use std::io::{BufRead, BufReader, Write};
    let mut stream = std::net::TcpStream::connect(("127.0.0.1", server.port)).unwrap();
    stream.write_all(b"stats\r\n").unwrap();
    let mut lines = BufReader::new(stream).lines().map(Result::unwrap);
    lines.find_map(|line| line.strip_prefix("STAT curr_items ")?.parse().ok()).unwrap()
}

fn one_of_three_fails(mut backend: Backend, fail: fn(&mut Server)) {
    backend = backend.delayed(DELAY);
    assert_eq!(loads_for(&numbers(&backend.fleet()), 0..900), 900);
    // Each server also has the namespace's generation and log.
    let lost = items_of(&backend.servers[1]) - 2;
    assert!((230..370).contains(&lost));
    fail(&mut backend.servers[1]);
    let fleet = Fleet::builder().timeout(Duration::from_secs(2)).open(&backend.url).unwrap();
    // The second cache starts with the breaker open.
    for _ in 0..2 {
        assert_eq!(loads_for(&numbers(&fleet), 0..900), lost);
    }
}

fn a_dead_server_costs_only_its_own_keys(backend: Backend) {
    one_of_three_fails(backend, Server::kill);
}

fn so_does_a_hung_one(backend: Backend) {
    one_of_three_fails(backend, |server| server.signal("-STOP"));
}

fn reloads_are_spread_out_when_redis_dies(mut backend: Backend) {
    let replicas = [(); 5].map(|()| numbers(&backend.fleet()));
    let loads = || replicas.iter().map(|cache| loads_for(cache, 0..200)).sum::<usize>();
    assert_eq!(loads(), 200);
    let (start, mut reloads) = (Instant::now(), 0);
    backend.servers[0].kill();
    eventually("every copy has been checked", || {
        reloads += loads();
        // A tenth a second, and a margin for the luck of the hashes.
        let allowed = 150.0 + 100.0 * start.elapsed().as_secs_f64();
        assert!(reloads as f64 <= allowed, "{reloads} reloads in {:?}", start.elapsed());
        reloads >= 1000
    });
}

fn a_notice_that_was_missed_is_made_up_for(backend: Backend) {
    let [there] = backend.replicas();
    let backend = backend.delayed(Duration::ZERO);
    let fleet = backend.fleet_with(|fleet| fleet.recheck_window(Duration::from_millis(100)));
    let here = join(&fleet, |cache| cache);
    offer(&here, "before the gap");
    backend.relays[0].cut();
    eventually("the copy is loaded anew", || offer(&here, "in the gap") == "in the gap");
    there.insert_everywhere(KEY.into(), "missed".to_owned()).unwrap();
    backend.relays[0].mend();
    eventually("it is checked again", || here.get(KEY).is_none());
    // Until a request has been answered, the breaker may still be open.
    eventually("the store answers", || fleet.lock("probe", DELAY, Duration::ZERO).is_ok());
    assert_eq!(offer(&here, "mine"), "missed");
}

/// Makes the server refuse writes with `cause` by the command `refuse`, until `accept`.
fn refuses_writes(backend: Backend, [refuse, accept]: [&str; 2], cause: &str) {
    let backend = backend.delayed(Duration::ZERO);
    let run = |command: &str| backend.servers[0].cli(&command.split(' ').collect::<Vec<_>>());
    assert_eq!(loads_for(&numbers(&backend.fleet()), 0..100), 100);
    assert_eq!(run(refuse), "OK\n");
    let (fleet, before, start) = (backend.fleet(), backend.connections(), Instant::now());
    let cache = numbers(&fleet);
    assert_eq!((100..1100).map(|key| loads_for(&cache, key..key + 1)).sum::<usize>(), 1000);
    assert_eq!((loads_for(&cache, 0..1100), cache.fleet_stats().fallbacks), (0, 1000));
    let connections = (backend.connections() - before) as u64;
    assert!(connections <= 7 + 3 * start.elapsed().as_secs(), "{connections} connections");
    assert!(fleet.last_error().unwrap().to_string().contains(cause), "{:?}", fleet.last_error());

    assert_eq!(cache.invalidate_all_everywhere().unwrap_err().kind(), ErrorKind::Refused);
    assert_eq!(run(accept), "OK\n");
    eventually("the invalidation is confirmed", || cache.fleet_stats().unconfirmed == 0);
    assert_eq!(loads_for(&numbers(&backend.fleet()), 0..100), 100);
}

fn a_full_server_still_serves_reads_and_gets_few_connections(backend: Backend) {
    refuses_writes(backend, ["config set maxmemory 1", "config set maxmemory 0"], "maxmemory");
}

fn a_read_only_server_still_serves_reads_and_gets_few_connections(backend: Backend) {
    // A primary that is stopped never sends the data that would replace the replica's.
    let primary = Server::redis(&[]);
    primary.signal("-STOP");
    let demote = format!("replicaof 127.0.0.1 {}", primary.port);
    refuses_writes(backend, [&demote, "replicaof no one"], "read only");
}
