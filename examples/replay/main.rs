//! Replays a trace through a cache and prints the hit ratio and throughput.
//!
//! ```text
//! cargo run --release --example replay -- trace.txt.gz --capacity 10000 --threads 2 --load-micros 2
//! ```
//!
//! With `--load-micros` each request is a `get_or_load`. Without it, each request gets its key and
//! inserts it on a miss. Keys are numbered before the clock starts, so the throughput is that of a
//! cache with `u64` keys, whatever the trace holds.

mod run;
mod trace;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::{Arg, ArgAction, Command, value_parser};

use run::Replay;
use trace::{Columns, Trace};

fn command() -> Command {
    Command::new("replay")
        .about("Replays a trace through a cache: get each key, and insert it on a miss")
        .arg(
            Arg::new("FILE")
                .help("One key a line, gzipped or not. Blank lines and spaces around a key are ignored")
                .required(true)
                .value_parser(value_parser!(PathBuf)),
        )
        .arg(
            Arg::new("capacity")
                .long("capacity")
                .value_name("N")
                .help("Entries that the cache may hold; with --sizes, their total size")
                .required(true)
                .allow_negative_numbers(true)
                .value_parser(value_parser!(u64)),
        )
        .arg(
            Arg::new("threads")
                .long("threads")
                .value_name("T")
                .help("Threads that share the requests, 1 to 1024")
                .default_value("1")
                .allow_negative_numbers(true)
                .value_parser(value_parser!(u16).range(1..=1024)),
        )
        .arg(
            Arg::new("load-micros")
                .long("load-micros")
                .value_name("M")
                .help("Call get_or_load instead, with the recommended settings and a loader that works for M microseconds, 0 to 10000000")
                .allow_negative_numbers(true)
                .value_parser(value_parser!(u64).range(..=10_000_000)),
        )
        .arg(
            Arg::new("sizes")
                .long("sizes")
                .help("Each line is a key and its value's size, separated by a space, tab, comma or semicolon")
                .action(ArgAction::SetTrue),
        )
}

fn run() -> Result<()> {
    let args = command().get_matches();
    let path: &PathBuf = args.get_one("FILE").expect("required");
    let replay = Replay {
        capacity: *args.get_one("capacity").expect("required"),
        threads: *args.get_one("threads").expect("has a default"),
        columns: if args.get_flag("sizes") { Columns::KeyAndSize } else { Columns::Key },
        load_time: args.get_one("load-micros").copied().map(Duration::from_micros),
    };
    let trace = Trace::read(path, replay.columns, usize::MAX)?;

    let cache = replay.cache()?;
    let start = Instant::now();
    let misses = replay.run(&cache, &trace)?;
    let seconds = start.elapsed().as_secs_f64();

    let requests = trace.keys.len();
    let hits = requests - misses.count;
    let mut out = io::stdout().lock();
    writeln!(out, "requests       {requests}")?;
    writeln!(out, "distinct keys  {}", trace.distinct_keys)?;
    writeln!(out, "capacity       {}", replay.capacity)?;
    writeln!(out, "threads        {}", replay.threads)?;
    writeln!(out, "hits           {hits}")?;
    writeln!(out, "hit ratio      {:.2}%", 100.0 * hits as f64 / requests as f64)?;
    if replay.columns == Columns::KeyAndSize {
        let total: u64 = trace.sizes.iter().copied().map(u64::from).sum();
        let percent = 100.0 * (total - misses.total_size) as f64 / total.max(1) as f64;
        writeln!(out, "hits by size   {percent:.2}%")?;
    }
    if replay.load_time.is_some() {
        writeln!(out, "loads          {}", misses.count)?;
        writeln!(out, "load rate      {} loads a second", rate(misses.count, seconds))?;
    }
    writeln!(out, "throughput     {} requests a second", rate(requests, seconds))?;
    Ok(())
}

/// In millions, unless a slow loader would round that to nothing.
fn rate(count: usize, seconds: f64) -> String {
    match count as f64 / seconds {
        rate @ ..100_000.0 => format!("{rate:.1}"),
        rate => format!("{:.2} million", rate / 1e6),
    }
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
