//! Five processes of 100 callers each ask for one cold key, and count their loads.
//!
//! ```sh
//! cargo run --release --features redis,memcached --example fleet -- redis://127.0.0.1
//! ```
//!
//! With `--keys 10000`, each process asks for so many cold keys at once. See `--help`.

use std::io::{BufRead, BufReader, stdin};
use std::process::{self, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant, SystemTime};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use clap::{Arg, ArgAction, value_parser};
use futures::future::join_all;
use herdless::Cache;
use herdless::remote::Fleet;

const CALLERS: usize = 100;
const LOAD_TIME: Duration = Duration::from_millis(200);
const TTL: Duration = Duration::from_secs(300);

type Reports = Cache<String, String>;

struct Options {
    url: String,
    keys: Option<u32>,
    is_bulk: bool,
    processes: u32,
    timeout: Duration,
    lease: Duration,
}

fn main() -> Result<()> {
    let number = |name| Arg::new(name).long(name).value_parser(value_parser!(u32).range(1..));
    let mut matches = clap::Command::new("fleet")
        .about("Counts the loads of several processes that share a cache")
        .args([
            Arg::new("url")
                .required(true)
                .help("Such as redis://127.0.0.1 or memcache://127.0.0.1"),
            number("keys").help("Ask for so many keys at once, each in a call of its own"),
            (Arg::new("bulk").long("bulk").action(ArgAction::SetTrue).requires("keys"))
                .help("Ask for them in one bulk call"),
            number("processes").default_value("5").help("How many processes ask"),
            // Generous, because 500 threads start on one machine while the connections are made.
            number("timeout-ms").default_value("5000").help("The fleet's timeout"),
            number("lease-ms").default_value("5000").help("The fleet's lease, and the cache's"),
            Arg::new("name")
                .long("name")
                .help("Names the keys, so that a second run finds them warm"),
            Arg::new("replica").long("replica").hide(true),
        ])
        .get_matches();
    let millis =
        |name| Duration::from_millis(matches.get_one::<u32>(name).map_or(0, |&ms| ms.into()));
    let (timeout, lease) = (millis("timeout-ms"), millis("lease-ms"));
    let options = Options {
        url: matches.remove_one("url").context("it is required")?,
        keys: matches.remove_one("keys"),
        is_bulk: matches.get_flag("bulk"),
        processes: matches.remove_one("processes").context("it has a default")?,
        timeout,
        lease,
    };
    match matches.remove_one::<String>("replica") {
        Some(key) => replica(&options, &key),
        None => {
            let unique = format!("report {:?}", SystemTime::UNIX_EPOCH.elapsed()?);
            conduct(&options, &matches.remove_one("name").unwrap_or(unique))
        }
    }
}

fn open(options: &Options) -> Result<Fleet> {
    Ok(Fleet::builder().timeout(options.timeout).lease(options.lease).open(&options.url)?)
}

fn conduct(options: &Options, key: &str) -> Result<()> {
    // Loads would hide a bad server by falling back, so try it first.
    if let Some(lock) = open(options)?.lock(key, Duration::from_secs(1), Duration::ZERO)? {
        lock.release()?;
    }

    let mut replicas = Vec::new();
    for _ in 0..options.processes {
        let mut child = Command::new(env::current_exe()?)
            .args(env::args_os().skip(1))
            .arg(format!("--replica={key}"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let mut lines = BufReader::new(child.stdout.take().context("no pipe")?).lines();
        lines.next().context("a replica did not start")??;
        replicas.push((child, lines));
    }
    // The end of its input is each replica's signal to start.
    replicas.iter_mut().for_each(|(child, _)| drop(child.stdin.take()));

    let mut loads = 0;
    for (mut child, mut lines) in replicas {
        ensure!(child.wait()?.success(), "a replica failed");
        let line = lines.next().context("a replica did not report")??;
        let (own, value) = line.split_once(' ').context("a replica's report has no value")?;
        match options.keys {
            None => println!(
                "process {}: {CALLERS} callers got {value:?}, and {own} loaded",
                child.id()
            ),
            Some(keys) => {
                println!("process {}: got {keys} keys {value}, and loaded {own}", child.id())
            }
        }
        loads += own.parse::<u32>()?;
    }
    println!("loads: {loads}");
    Ok(())
}

fn replica(options: &Options, key: &str) -> Result<()> {
    let (fleet, capacity) = (open(options)?, options.keys.unwrap_or(100));
    let cache = Cache::builder(capacity.into()).ttl(TTL).wait_timeout(TTL).lease(options.lease);
    let cache: Reports = cache.build()?;
    fleet.share(&cache, "example")?;
    println!("ready");
    stdin().read_line(&mut String::new())?;

    let loads = AtomicU32::new(0);
    let summary = match options.keys {
        None => one_key(&cache, key, &loads)?,
        Some(count) => {
            let keys: Vec<_> = (0..count).map(|index| format!("{key} {index}")).collect();
            let start = Instant::now();
            many_keys(&cache, &keys, options.is_bulk, &loads)?;
            format!("in {:.2?}", start.elapsed())
        }
    };
    if let Some(error) = fleet.last_error() {
        eprintln!("process {}: {error}", process::id());
    }
    println!("{} {summary}", loads.into_inner());
    Ok(())
}

fn one_key(cache: &Reports, key: &str, loads: &AtomicU32) -> Result<String> {
    let call = || {
        cache.get_or_load(key, || {
            loads.fetch_add(1, Ordering::Relaxed);
            thread::sleep(LOAD_TIME);
            anyhow::Ok(format!("built by process {}", process::id()))
        })
    };
    let values = thread::scope(|scope| {
        let callers: Vec<_> = (0..CALLERS).map(|_| scope.spawn(call)).collect();
        let join = |caller: thread::ScopedJoinHandle<_>| caller.join().expect("no caller panics");
        callers.into_iter().map(join).collect::<Result<Vec<_>, _>>()
    })?;
    ensure!(values.iter().all(|value| *value == values[0]), "the callers got different values");
    Ok(values[0].clone())
}

/// Each key's value is the key itself.
#[tokio::main(flavor = "current_thread")]
async fn many_keys(
    cache: &Reports,
    keys: &[String],
    is_bulk: bool,
    loads: &AtomicU32,
) -> Result<()> {
    let query = async |count: usize| {
        loads.fetch_add(count as u32, Ordering::Relaxed);
        tokio::time::sleep(LOAD_TIME).await;
    };
    let values = if is_bulk {
        let load = |keys: Vec<String>| async move {
            query(keys.len()).await;
            anyhow::Ok(keys.into_iter().map(|key| (key.clone(), key)))
        };
        cache.get_or_load_many_async(keys, load).await
    } else {
        let call = async |key: &String| {
            let load = || async {
                query(1).await;
                anyhow::Ok(key.clone())
            };
            cache.get_or_load_async(key, load).await.map(Some)
        };
        // All the calls are one task to tokio, whose budget would let only 128 timers end a turn.
        tokio::task::coop::unconstrained(join_all(keys.iter().map(call))).await
    };
    for (key, value) in keys.iter().zip(values) {
        ensure!(value?.as_ref() == Some(key), "{key} got another's value");
    }
    Ok(())
}
