//! Request sequences: read from a folder, or generated.

use std::fs;
use std::path::{Path, PathBuf};

use ahash::AHashSet;
use anyhow::{Context, Result, ensure};

use crate::common::keys::{self, Zipf};
use crate::trace_file::{Columns, Trace};

const GENERATED_KEYS: usize = 100_000;
const GENERATED_LEN: usize = 1_000_000;

/// Turns a request's position and its Zipf rank into its key.
type Pattern = fn(usize, usize) -> usize;

/// Four patterns that trouble eviction policies in different ways.
const PATTERNS: [(&str, Pattern); 4] = [
    ("zipf", |_, rank| rank),
    // A tenth of the time goes to runs of keys that never return.
    ("scans", |at, rank| if at % 100_000 < 90_000 { rank } else { GENERATED_KEYS + at }),
    // Every other request belongs to a loop over 25,000 keys.
    ("loop", |at, rank| if at % 2 == 0 { rank } else { GENERATED_KEYS + at / 2 % 25_000 }),
    // The popular keys change ten times.
    ("shifting", |at, rank| (rank + at / 100_000 * 10_000) % GENERATED_KEYS),
];

/// A trace that has not been read or generated yet.
pub struct TraceSource {
    pub name: String,
    origin: Origin,
}

enum Origin {
    File(PathBuf, Columns),
    Generated(Pattern),
}

impl TraceSource {
    /// The first `limit` requests, with their keys scattered over all 64 bits.
    pub fn load(&self, limit: usize) -> Result<Trace> {
        let mut trace = match &self.origin {
            Origin::File(path, columns) => Trace::read(path, *columns, limit)?,
            Origin::Generated(pattern) => {
                let ranks = Zipf::new(GENERATED_KEYS).ranks(GENERATED_LEN, 0).into_iter();
                from_ranks(ranks.take(limit).enumerate().map(|(at, rank)| pattern(at, rank)), 1)
            }
        };
        trace.keys.iter_mut().for_each(|key| *key = keys::key(*key as usize));
        Ok(trace)
    }
}

/// A trace whose values all have one size.
pub fn from_ranks(ranks: impl IntoIterator<Item = usize>, size: u32) -> Trace {
    let keys: Vec<u64> = ranks.into_iter().map(|rank| rank as u64).collect();
    let distinct_keys = keys.iter().collect::<AHashSet<_>>().len();
    Trace { sizes: vec![size; keys.len()], keys, distinct_keys }
}

pub fn generated() -> Vec<TraceSource> {
    let source = |(name, pattern): (&str, _)| TraceSource {
        name: name.to_owned(),
        origin: Origin::Generated(pattern),
    };
    PATTERNS.map(source).into()
}

/// The `.txt` and `.gz` files of a folder, by name.
pub fn in_folder(folder: &Path, columns: Columns) -> Result<Vec<TraceSource>> {
    let entries = fs::read_dir(folder)
        .with_context(|| format!("cannot list the traces in {}", folder.display()))?;
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|end| end == "txt" || end == "gz"));
    ensure!(!paths.is_empty(), "{} has no .txt or .gz file", folder.display());
    paths.sort();
    let source = |path: PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let name = name.trim_end_matches(".gz").trim_end_matches(".txt").to_owned();
        TraceSource { name, origin: Origin::File(path, columns) }
    };
    Ok(paths.into_iter().map(source).collect())
}
