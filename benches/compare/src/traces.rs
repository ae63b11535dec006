//! Request sequences for the hit ratio: read from a folder, or generated.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use ahash::AHashMap;
use anyhow::{Context, Result, ensure};
use flate2::read::MultiGzDecoder;

use crate::common::keys::{self, Zipf};

const SMALLEST_CAPACITY: usize = 250;

pub struct Trace {
    pub name: String,
    pub requests: Vec<u64>,
    distinct: usize,
}

impl Trace {
    fn new(name: &str, requests: impl IntoIterator<Item = usize>) -> Self {
        let requests: Vec<u64> = requests.into_iter().map(keys::key).collect();
        let distinct = requests.iter().collect::<ahash::AHashSet<_>>().len();
        Self { name: name.to_owned(), requests, distinct }
    }

    /// 1%, 5% and 20% of the distinct keys, less those that the minimum makes equal.
    pub fn capacities(&self) -> Vec<usize> {
        let capacity = |percent: usize| (self.distinct * percent / 100).max(SMALLEST_CAPACITY);
        let mut capacities = [1, 5, 20].map(capacity).to_vec();
        capacities.dedup();
        capacities
    }
}

/// The `.txt` and `.gz` files of a folder, by name.
pub fn files(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder)
        .with_context(|| format!("cannot list the traces in {}", folder.display()))?;
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|end| end == "txt" || end == "gz"));
    ensure!(!paths.is_empty(), "{} has no .txt or .gz file", folder.display());
    paths.sort();
    Ok(paths)
}

pub fn name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.trim_end_matches(".gz").trim_end_matches(".txt").to_owned()
}

pub fn read(path: &Path) -> Result<Trace> {
    let open = || match path.extension() {
        Some(end) if end == "gz" => parse(&name(path), MultiGzDecoder::new(File::open(path)?)),
        _ => parse(&name(path), File::open(path)?),
    };
    open().with_context(|| format!("cannot read the trace {}", path.display()))
}

/// Numbers each distinct line, so that a key may be any text.
fn parse(name: &str, text: impl Read) -> Result<Trace> {
    let mut numbers = AHashMap::new();
    let mut requests = Vec::new();
    for line in BufReader::new(text).split(b'\n') {
        let key = line?.trim_ascii().to_vec();
        if !key.is_empty() {
            let next = numbers.len();
            requests.push(*numbers.entry(key).or_insert(next));
        }
    }
    ensure!(!requests.is_empty(), "it has no keys");
    Ok(Trace::new(name, requests))
}

/// Four patterns that trouble eviction policies in different ways.
pub fn generated() -> Vec<Trace> {
    const KEYS: usize = 100_000;
    const LEN: usize = 1_000_000;
    let zipf = Zipf::new(KEYS).ranks(LEN, 0);
    let mixed = |pick: fn(usize, usize) -> usize| {
        zipf.iter().enumerate().map(move |(at, &rank)| pick(at, rank))
    };
    vec![
        Trace::new("zipf", mixed(|_, rank| rank)),
        // A tenth of the time goes to runs of keys that never return.
        Trace::new("scans", mixed(|at, rank| if at % 100_000 < 90_000 { rank } else { KEYS + at })),
        // Every other request belongs to a loop over 25,000 keys.
        Trace::new(
            "loop",
            mixed(|at, rank| if at % 2 == 0 { rank } else { KEYS + at / 2 % 25_000 }),
        ),
        // The popular keys change ten times.
        Trace::new("shifting", mixed(|at, rank| (rank + at / 100_000 * 10_000) % KEYS)),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn line_ends_and_blank_lines_do_not_change_a_trace() {
        let clean = parse("", &b"a\nb c\na\n"[..]).unwrap();
        let saved = parse("", &b"a\r\n\r\nb c\r\na"[..]).unwrap();
        assert_eq!(clean.requests, saved.requests);
        assert_eq!((clean.requests.len(), clean.distinct), (3, 2));
        assert!(parse("", &b"\n"[..]).is_err());
    }

    #[test]
    fn capacities_are_shares_of_the_distinct_keys() {
        assert_eq!(Trace::new("", 0..2_529).capacities(), [250, 505]);
        assert_eq!(Trace::new("", 0..30_000).capacities(), [300, 1_500, 6_000]);
    }
}
