//! Hit ratios on one thread: with equal entries, with a capacity in bytes, and of recent writes.

use ahash::AHashMap;
use anyhow::Result;
use rayon::prelude::*;

use crate::Context;
use crate::common::driver::{Op, hasher};
use crate::common::figures::{Figure, grouped};
use crate::common::keys::{self, Zipf};
use crate::roster::{HERDLESS, LRU, MOKA, QUICK_CACHE, RECENCY, SCC, is_bounded};
use crate::trace_file::{Columns, Trace};
use crate::traces;
use crate::weighted::{Blob, Setup, WeightedCache};

pub const MEAN: &str = "mean";

const SMALLEST_CAPACITY: usize = 250;
const CORES: [usize; 2] = [2, 16];
const LARGE_VALUE: u32 = 4_000_000;

fn percent(hits: usize, requests: usize) -> f64 {
    100.0 * hits as f64 / requests as f64
}

/// 1%, 5% and 20% of the distinct keys, less those that the minimum makes equal.
pub fn capacities(distinct_keys: usize) -> Vec<usize> {
    let capacity = |percent: usize| (distinct_keys * percent / 100).max(SMALLEST_CAPACITY);
    let mut capacities = [1, 5, 20].map(capacity).to_vec();
    capacities.dedup();
    capacities
}

fn load_all(context: &Context, columns: Columns) -> Result<Vec<(String, Trace)>> {
    let sources = context.traces(columns)?.into_par_iter();
    sources.map(|source| Ok((source.name.clone(), source.load(usize::MAX)?))).collect()
}

pub fn unweighted(context: &Context) -> Result<Vec<Figure>> {
    let traces = load_all(context, Columns::Key)?;
    // scc rounds its capacity up to a power of two, which would give it up to twice the room.
    let entrants = context.entrants(|name| is_bounded(name) && name != SCC);
    let mut replays = Vec::new();
    for (name, trace) in &traces {
        for capacity in capacities(trace.distinct_keys) {
            replays.extend(entrants.iter().map(|entrant| (name, &trace.keys, capacity, entrant)));
        }
    }
    let replays = replays.into_par_iter().with_max_len(1);
    let mut figures: Vec<_> = replays
        .map(|(name, keys, capacity, entrant)| {
            let op = Op::GetThenInsert;
            let misses = (entrant.numbers)(capacity, hasher(0), op).run(op, keys);
            let row = format!("{name}, {} entries", grouped(capacity));
            Figure::new(&row, entrant.name, percent(keys.len() - misses, keys.len()))
        })
        .collect();
    for entrant in entrants.iter().filter(|_| !traces.is_empty()) {
        let own = || figures.iter().filter(|figure| figure.column == entrant.name);
        let mean = own().map(|figure| figure.value).sum::<f64>() / own().count() as f64;
        figures.push(Figure::new(MEAN, entrant.name, mean));
    }
    Ok(figures)
}

/// Makes a case's calls, and returns the percent of reads that hit.
type Play<'a> = Box<dyn Fn(&dyn WeightedCache) -> f64 + Sync + 'a>;

/// A capacity and a sequence of calls, which every cache plays at each number of cores.
struct Case<'a> {
    name: String,
    capacity: u64,
    mean_weight: u64,
    play: Play<'a>,
}

fn play_all(context: &Context, cases: &[Case], caches: &[&str]) -> Vec<Figure> {
    let entrants = context.weighted(caches);
    let mut plays = Vec::new();
    for case in cases {
        for cores in CORES {
            plays.extend(entrants.iter().map(|entrant| (case, cores, entrant)));
        }
    }
    let plays = plays.into_par_iter().with_max_len(1);
    plays
        .map(|(case, cores, entrant)| {
            let Case { name, capacity, mean_weight, play } = case;
            let setup =
                Setup { capacity: *capacity, mean_weight: *mean_weight, cores, hasher: hasher(0) };
            let hits = play(&*(entrant.build)(setup));
            Figure::new(&format!("{name}, {cores} cores"), entrant.name, hits)
        })
        .collect()
}

/// Gets each key, and inserts it on a miss.
pub fn replay(cache: &dyn WeightedCache, trace: &Trace) -> f64 {
    let mut hits = 0;
    for (&key, &size) in trace.keys.iter().zip(&trace.sizes) {
        if cache.get(key) {
            hits += 1;
        } else {
            cache.insert(key, Blob::weighing(size));
        }
    }
    percent(hits, trace.keys.len())
}

pub fn weighted(context: &Context) -> Result<Vec<Figure>> {
    let large = traces::from_ranks(Zipf::new(10_000).ranks(200_000, 0), LARGE_VALUE);
    let traces = load_all(context, Columns::KeyAndSize)?;
    let mut cases = Vec::new();
    for room in [25, 100, 250].into_iter().filter(|_| context.options.wants_workload("room")) {
        cases.push(Case {
            name: format!("room for {room}"),
            capacity: room * u64::from(LARGE_VALUE),
            mean_weight: LARGE_VALUE.into(),
            play: Box::new(|cache| replay(cache, &large)),
        });
    }
    for (name, trace) in &traces {
        let sizes: AHashMap<_, _> = trace.keys.iter().zip(&trace.sizes).collect();
        let total: u64 = sizes.values().map(|&&size| u64::from(size)).sum();
        for thousandths in [1, 10, 50, 200] {
            cases.push(Case {
                name: format!("{name}, {}%", thousandths as f64 / 10.0),
                capacity: total * thousandths / 1000,
                mean_weight: total / sizes.len() as u64,
                play: Box::new(move |cache| replay(cache, trace)),
            });
        }
    }
    Ok(play_all(context, &cases, &[HERDLESS, QUICK_CACHE, MOKA, LRU]))
}

/// Writes each key once, and reads it once `delay` writes later. A miss inserts nothing.
pub fn redeem(cache: &dyn WeightedCache, delay: usize) -> f64 {
    const WRITES: usize = 100_000;
    let mut hits = 0;
    for rank in 0..WRITES {
        cache.insert(keys::key(rank), Blob::weighing(1));
        hits += usize::from(rank >= delay && cache.get(keys::key(rank - delay)));
    }
    percent(hits, WRITES - delay)
}

pub fn recency(context: &Context) -> Vec<Figure> {
    let case = |delay: usize| Case {
        name: format!("redeem after {delay}"),
        capacity: 1_000,
        mean_weight: 1,
        play: Box::new(move |cache| redeem(cache, delay)),
    };
    let delays = [20, 200].into_iter().filter(|_| context.options.wants_workload("redeem"));
    let cases: Vec<_> = delays.map(case).collect();
    play_all(context, &cases, &[HERDLESS, RECENCY, QUICK_CACHE, MOKA, LRU])
}
