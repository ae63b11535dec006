//! Many keys at once, through a relay that delays every answer.

use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use herdless::remote::Fleet;

use crate::replica::{bulk_loads_for, loads_for, numbers};
use crate::servers::Backend;
use crate::wrapped::wrap;

const DELAY: Duration = Duration::from_millis(20);

on_backends!([redis, memcached, cluster]:
    a_bulk_load_takes_a_handful_of_round_trips,
    five_processes_load_each_key_once_and_a_later_one_loads_none,
);
on_backends!([redis, memcached]: ten_thousand_leases_stay_renewed);

fn a_bulk_load_takes_a_handful_of_round_trips(backend: Backend) {
    let backend = backend.delayed(DELAY);
    let [here, later] = [(); 2].map(|()| numbers(&backend.fleet()));
    for (cache, loads) in [(&here, 1000), (&later, 0)] {
        let before = backend.round_trips();
        assert_eq!(bulk_loads_for(cache, 0..1000, || ()), loads);
        // Even one after another, these would take a second.
        let round_trips = backend.round_trips() - before;
        assert!(round_trips <= 50, "{round_trips} round trips");
        assert_eq!(cache.len(), 1000);
    }
    assert_eq!((here.fleet_stats().lost_leases, later.fleet_stats().hits), (0, 1000));
}

/// Runs `examples/fleet`, and gives the loads that it counted in its loaders.
fn example(backend: &Backend, arguments: &str) -> usize {
    let mut folder = env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned();
    if let Some(profile) = env::var_os("HERDLESS_PROFILE") {
        folder.set_file_name(profile);
    }
    let example = folder.join("examples/fleet");
    let output = Command::new(example).arg(&backend.url).args(arguments.split(' ')).output();
    let output = output.expect("build the example first");
    assert!(output.status.success(), "{output:?}");
    let printed = String::from_utf8(output.stdout).unwrap();
    printed.rsplit_once("loads: ").unwrap().1.trim().parse().unwrap()
}

fn five_processes_load_each_key_once_and_a_later_one_loads_none(backend: Backend) {
    let backend = backend.delayed(DELAY);
    // A debug build on a busy machine can be starved of CPU for longer than the default lease.
    // It needs so much of that, too, that only one store gets the full number of keys.
    let keys = if backend.url.starts_with("redis:") { 10_000 } else { 2000 };
    let arguments = format!("--keys {keys} --name deploy --lease-ms 600000");
    let loads = example(&backend, &arguments);
    assert!((keys..=keys + keys / 100).contains(&loads), "{loads} loads");
    assert_eq!(example(&backend, &format!("{arguments} --processes 1")), 0);
    // Six processes and the example's two checks, each with six workers and a subscription.
    assert!(backend.connections() <= 8 * 7 * backend.servers.len());
}

fn ten_thousand_leases_stay_renewed(backend: Backend) {
    let (backend, lease) = (backend.delayed(DELAY), Duration::from_secs(5));
    let cache = numbers(&backend.fleet_with(|fleet| fleet.lease(lease)));
    // memcached may add a second to a lease.
    assert_eq!(bulk_loads_for(&cache, 0..10_000, || thread::sleep(lease * 3 / 2)), 10_000);
    let stats = cache.fleet_stats();
    assert_eq!((stats.leases, stats.lost_leases, cache.len()), (10_000, 0, 10_000));
}

#[test]
#[ignore = "slow: run .ci/fleet"]
fn a_backlog_of_many_timeouts_sends_nobody_to_the_backend() {
    let backend = Backend::memory();
    assert_eq!(loads_for(&numbers(&backend.fleet()), 0..300), 300);
    // The last read waits for twelve default timeouts, and longer than a local lease.
    let slow = wrap(&backend, |method| {
        if method == "get" {
            thread::sleep(DELAY);
        }
    });
    let fleet = Fleet::builder().threads(1).with_store(slow).unwrap();
    assert_eq!(loads_for(&numbers(&fleet), 0..300), 0);
}

/// `docs/fleet-format.md` describes what this prints.
#[test]
#[ignore = "prints figures: run .ci/fleet figures"]
fn figures() {
    let backends: [(_, fn() -> _); 3] = [
        ("Redis", Backend::redis),
        ("Cluster of 3", Backend::cluster),
        ("memcached", Backend::memcached),
    ];
    for (name, start) in backends {
        for delay in [0, 2, 20] {
            let backend = start().delayed(Duration::from_millis(delay));
            let runs = [
                "--keys 1000 --bulk --processes 1",
                "--keys 10000 --name deploy",
                "--keys 10000 --name deploy --processes 1",
            ];
            let cells = runs.map(|arguments| {
                let before = backend.round_trips();
                let loads = example(&backend, &format!("{arguments} --timeout-ms 500"));
                format!("{loads} / {}", backend.round_trips() - before)
            });
            println!("| {name} | {delay} ms | {} |", cells.join(" | "));
        }
    }
}
