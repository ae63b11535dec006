//! Replays a trace through a cache and prints the hit ratio and throughput.
//!
//! ```text
//! cargo run --release --example replay -- trace.txt.gz --capacity 10000 --threads 2
//! ```
//!
//! Each request gets its key, and inserts it on a miss. Keys are numbered before the clock starts,
//! so the throughput is that of a cache with `u64` keys, whatever the trace holds.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Instant;

use ahash::AHashMap;
use anyhow::{Context, Result, ensure};
use clap::{Arg, Command, value_parser};
use flate2::bufread::MultiGzDecoder;
use herdless::Cache;

/// Requests that a thread takes at a time: few, so that threads keep close to the trace's order.
const BATCH: usize = 128;

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const UTF8_BOM: &[u8] = b"\xef\xbb\xbf";

struct Trace {
    requests: Vec<u64>,
    distinct_keys: usize,
}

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
                .help("Entries that the cache may hold")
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
}

fn read_trace(path: &Path) -> Result<Trace> {
    let mut file = BufReader::new(File::open(path)?);
    if file.fill_buf()?.starts_with(GZIP_MAGIC) {
        number_keys(BufReader::new(MultiGzDecoder::new(file))).context("in its gzip data")
    } else {
        number_keys(file)
    }
}

fn number_keys(input: impl BufRead) -> Result<Trace> {
    let mut numbers = AHashMap::<Vec<u8>, u64>::new();
    let mut requests = Vec::new();
    for (number, line) in (1u64..).zip(input.split(b'\n')) {
        let line = line?;
        // Any other bytes make a key, so binary data would replay and give a wrong answer.
        ensure!(
            !line.contains(&0),
            "line {number} holds a NUL byte: save UTF-16 as UTF-8, and unpack any archive but gzip"
        );
        // On any line, because traces get concatenated.
        let line = line.strip_prefix(UTF8_BOM).unwrap_or(&line);
        let keys = line.split(|&byte| byte == b'\r').map(<[u8]>::trim_ascii);
        for key in keys.filter(|key| !key.is_empty()) {
            let next = numbers.len() as u64;
            requests.push(*numbers.entry(key.to_vec()).or_insert(next));
        }
    }
    ensure!(!requests.is_empty(), "it holds no keys; a trace has one key a line");
    Ok(Trace { requests, distinct_keys: numbers.len() })
}

/// Returns the number of hits.
fn replay(cache: &Cache<u64, u64>, requests: &[u64], threads: u16) -> Result<usize> {
    let next_batch = AtomicUsize::new(0);
    let work = || {
        let mut hits = 0;
        // Relaxed: the counter only shares out the batches.
        while let Some(batch) =
            requests.chunks(BATCH).nth(next_batch.fetch_add(1, Ordering::Relaxed))
        {
            for &key in batch {
                match cache.get(&key) {
                    Some(_) => hits += 1,
                    None => cache.insert(key, key),
                }
            }
        }
        hits
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads)
            .map(|_| thread::Builder::new().spawn_scoped(scope, work))
            .collect::<io::Result<_>>()
            .with_context(|| format!("cannot start {threads} threads"))?;
        Ok(workers.into_iter().map(|worker| worker.join().expect("a replay thread panicked")).sum())
    })
}

fn run() -> Result<()> {
    let args = command().get_matches();
    let path: &PathBuf = args.get_one("FILE").expect("required");
    let capacity: u64 = *args.get_one("capacity").expect("required");
    let threads: u16 = *args.get_one("threads").expect("has a default");
    let trace = read_trace(path).with_context(|| format!("cannot read {}", path.display()))?;

    let cache = Cache::new(capacity);
    let start = Instant::now();
    let hits = replay(&cache, &trace.requests, threads)?;
    let seconds = start.elapsed().as_secs_f64();

    let requests = trace.requests.len();
    let hit_ratio = 100.0 * hits as f64 / requests as f64;
    let throughput = requests as f64 / seconds / 1e6;
    let mut out = io::stdout().lock();
    writeln!(out, "requests       {requests}")?;
    writeln!(out, "distinct keys  {}", trace.distinct_keys)?;
    writeln!(out, "capacity       {capacity}")?;
    writeln!(out, "threads        {threads}")?;
    writeln!(out, "hits           {hits}")?;
    writeln!(out, "hit ratio      {hit_ratio:.2}%")?;
    writeln!(out, "throughput     {throughput:.2} million requests a second")?;
    Ok(())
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
