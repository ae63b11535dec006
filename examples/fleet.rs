//! Five processes of 100 callers each ask for one cold key, and count their loads.
//!
//! ```sh
//! cargo run --release --features redis,memcached --example fleet -- redis://127.0.0.1
//! ```

use std::io::{BufRead, BufReader, stdin};
use std::process::{self, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, SystemTime};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use herdless::Cache;
use herdless::remote::Fleet;

const PROCESSES: usize = 5;
const CALLERS: usize = 100;
const LOAD_TIME: Duration = Duration::from_millis(200);

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    match &arguments[..] {
        [url] => conduct(url),
        [url, flag, key] if flag == "--replica" => replica(url, key),
        _ => bail!("usage: fleet URL, such as redis://127.0.0.1 or memcache://127.0.0.1"),
    }
}

fn open(url: &str) -> Result<Fleet> {
    // Generous, because 500 threads start on one machine while the connections are made.
    Ok(Fleet::builder().timeout(Duration::from_secs(5)).open(url)?)
}

fn conduct(url: &str) -> Result<()> {
    let key = format!("report {:?}", SystemTime::UNIX_EPOCH.elapsed()?);
    // Loads would hide a bad server by falling back, so try it first.
    if let Some(lock) = open(url)?.lock(&key, Duration::from_secs(1), Duration::ZERO)? {
        lock.release()?;
    }

    let mut replicas = Vec::new();
    for _ in 0..PROCESSES {
        let mut child = Command::new(env::current_exe()?)
            .args([url, "--replica", &key])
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
        println!("process {}: {CALLERS} callers got {value:?}, and {own} loaded", child.id());
        loads += own.parse::<u32>()?;
    }
    println!("loads: {loads}");
    Ok(())
}

fn replica(url: &str, key: &str) -> Result<()> {
    let fleet = open(url)?;
    let cache: Cache<String, String> = Cache::builder(100).ttl(Duration::from_secs(60)).build()?;
    fleet.share(&cache, "example")?;
    println!("ready");
    stdin().read_line(&mut String::new())?;

    let loads = AtomicU32::new(0);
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
    if let Some(error) = fleet.last_error() {
        eprintln!("process {}: {error}", process::id());
    }
    println!("{} {}", loads.into_inner(), values[0]);
    Ok(())
}
