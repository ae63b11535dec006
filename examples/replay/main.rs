//! Replays a trace through a cache and prints the hit ratio and throughput.
//!
//! ```text
//! cargo run --release --example replay -- trace.txt.gz --capacity 10000 --threads 2 --load-micros 2
//! cargo run --release --example replay -- requests.csv --key url --capacity 1000,10000,100000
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

use anyhow::{Result, ensure};
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};

use run::Replay;
use trace::{Column, Columns, Layout, Separator, Trace};

fn command() -> Command {
    Command::new("replay")
        .about("Replays a trace through a cache: get each key, and insert it on a miss")
        .arg(
            Arg::new("FILE")
                .help("One request a line, gzipped or not. With several columns, --key says which is the key")
                .required(true)
                .value_parser(value_parser!(PathBuf)),
        )
        .arg(
            Arg::new("capacity")
                .long("capacity")
                .value_name("N")
                .help("Entries that the cache may hold, or with sizes their total size. Give several, as in 100,1000, to compare them")
                .required(true)
                .action(ArgAction::Append)
                .value_delimiter(',')
                .allow_negative_numbers(true)
                .value_parser(capacity),
        )
        .arg(
            Arg::new("key")
                .long("key")
                .value_name("COLUMN")
                .help("The key's column: its name in the header, or its number from 1")
                .allow_negative_numbers(true)
                .value_parser(value_parser!(Column)),
        )
        .arg(
            Arg::new("size")
                .long("size")
                .value_name("COLUMN")
                .help("The column of the value's size, by name or number")
                .requires("key")
                .allow_negative_numbers(true)
                .value_parser(value_parser!(Column)),
        )
        .arg(
            Arg::new("separator")
                .long("separator")
                .value_name("NAME")
                .help("comma, semicolon, tab, space, or none to take whole lines [default: found from the first lines]")
                .value_parser(value_parser!(Separator)),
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
                .help("Each line is a key and its value's size, and nothing else")
                .conflicts_with_all(["key", "size"])
                .action(ArgAction::SetTrue),
        )
}

fn capacity(text: &str) -> Result<u64> {
    let is_part = text.len() > 1 && text.starts_with('0');
    ensure!(!is_part, "a comma separates capacities, so write ten thousand as 10000");
    Ok(text.trim().parse()?)
}

fn layout(args: &ArgMatches) -> Layout {
    let separator = args.get_one("separator").copied();
    let only = if args.get_flag("sizes") { Columns::KeyAndSize } else { Columns::Key };
    match args.get_one("key").cloned() {
        Some(key) => {
            Layout { key, size: args.get_one("size").cloned(), has_others: true, separator }
        }
        None => Layout { separator, ..only.into() },
    }
}

fn run() -> Result<()> {
    let args = command().get_matches();
    let (path, layout) = (args.get_one::<PathBuf>("FILE").expect("required"), layout(&args));
    let has_sizes = layout.size.is_some();
    let trace = Trace::read(path, layout, usize::MAX)?;

    let mut out = io::stdout().lock();
    writeln!(out, "requests       {}", trace.keys.len())?;
    writeln!(out, "distinct keys  {}", trace.distinct_keys)?;
    let capacities = args.get_many("capacity").expect("required");
    let gap = if capacities.len() > 1 { "\n" } else { "" };
    for &capacity in capacities {
        let replay = Replay {
            capacity,
            threads: *args.get_one("threads").expect("has a default"),
            has_sizes,
            load_time: args.get_one("load-micros").copied().map(Duration::from_micros),
        };
        write!(out, "{gap}")?;
        report(&replay, &trace, &mut out)?;
    }
    Ok(())
}

fn report(replay: &Replay, trace: &Trace, out: &mut impl Write) -> Result<()> {
    let cache = replay.cache()?;
    let start = Instant::now();
    let misses = replay.run(&cache, trace)?;
    let seconds = start.elapsed().as_secs_f64();

    let requests = trace.keys.len();
    let hits = requests - misses.count;
    writeln!(out, "capacity       {}", replay.capacity)?;
    writeln!(out, "threads        {}", replay.threads)?;
    writeln!(out, "hits           {hits}")?;
    writeln!(out, "hit ratio      {:.2}%", 100.0 * hits as f64 / requests as f64)?;
    if replay.has_sizes {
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
