//! The five workloads, and the state a cache is put in before each is timed.

use std::thread;

use anyhow::{Result, bail};

use super::driver::{Build, Driver, Key, Op, hasher};
use super::keys::{self, CHUNK, Stream, Zipf};

const RESIDENT_KEYS: usize = 100_000;
const CHURN_KEYS: usize = 1_000_000;
const CHURN_CAPACITY: usize = 16_384;
const STREAM_LEN: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Workload {
    Read,
    HotKey,
    Mixed,
    Overwrite,
    Churn,
}

/// A cache in its steady state, and a key stream for each thread.
pub struct Prepared<K> {
    pub cache: Box<dyn Driver<K>>,
    pub streams: Vec<Stream<K>>,
}

impl Workload {
    pub const ALL: [Self; 5] =
        [Self::Read, Self::HotKey, Self::Mixed, Self::Overwrite, Self::Churn];

    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::HotKey => "hot-key",
            Self::Mixed => "mixed",
            Self::Overwrite => "overwrite",
            Self::Churn => "churn",
        }
    }

    pub fn op(self) -> Op {
        match self {
            Self::Read | Self::HotKey => Op::Get,
            Self::Mixed => Op::Mixed,
            Self::Overwrite => Op::Insert,
            Self::Churn => Op::GetThenInsert,
        }
    }

    pub fn prepare<K: Key>(
        self,
        build: Build<K>,
        threads: usize,
        seed: u64,
    ) -> Result<Prepared<K>> {
        if self == Self::Churn {
            let zipf = Zipf::new(CHURN_KEYS);
            let cache = build(CHURN_CAPACITY, hasher(seed));
            cache.run(Op::GetThenInsert, &zipf.keys(8 * CHURN_CAPACITY, !seed));
            let streams = streams(threads, seed, |seed| zipf.keys(STREAM_LEN, seed));
            return Ok(Prepared { cache, streams });
        }
        let streams = if self == Self::HotKey {
            streams(threads, seed, |_| vec![keys::key(0); CHUNK])
        } else {
            let zipf = Zipf::new(RESIDENT_KEYS);
            // Keys that own memory get a shorter stream, of about as many bytes.
            let len = STREAM_LEN / if size_of::<K>() > 8 { 8 } else { 1 };
            streams(threads, seed, |seed| zipf.keys(len, seed))
        };
        let cache = filled(build, RESIDENT_KEYS, seed)?;
        Ok(Prepared { cache, streams })
    }
}

/// A different stream for each thread, made in parallel.
pub fn streams<K: Key>(
    threads: usize,
    seed: u64,
    make: impl Fn(u64) -> Vec<K> + Sync,
) -> Vec<Stream<K>> {
    let mut seeds = fastrand::Rng::with_seed(seed);
    let seeds = (0..threads).map(|_| seeds.u64(..));
    on_threads(seeds, |seed| Stream::new(make(seed)))
}

/// Runs `work` on a thread for each input, all at once.
pub fn on_threads<I: Send, O: Send>(
    inputs: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> O + Sync,
) -> Vec<O> {
    thread::scope(|scope| {
        let spawn = |input| scope.spawn(|| work(input));
        let threads: Vec<_> = inputs.into_iter().map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().expect("a worker panicked")).collect()
    })
}

/// A cache checked to hold every key below `count`.
///
/// The capacity is twice `count`, or more for a cache that evicts from a full bucket even then.
pub fn filled<K: Key>(build: Build<K>, count: usize, seed: u64) -> Result<Box<dyn Driver<K>>> {
    let keys = keys::shuffled(count, seed);
    for room in [2, 4] {
        let cache = build(room * count, hasher(seed));
        cache.run(Op::Insert, &keys);
        cache.settle();
        if cache.run(Op::Get, &keys) == 0 {
            return Ok(cache);
        }
    }
    bail!("the cache lost some of {count} keys with room for four times as many")
}
