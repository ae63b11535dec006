//! The workloads, and the state that a cache is put in before each is timed.

use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::driver::{Build, Driver, Entrant, Op, hasher};
use super::figures::Figure;
use super::keys::{self, CHUNK, Key, Stream, Zipf};
use super::paired::{Prepared, faster_hasher, on_threads, ratios, ratios_by_distance, take_turns};

const RESIDENT_KEYS: usize = 100_000;
const MANY_KEYS: usize = 1_000_000;
const SMALL_CAPACITY: usize = 16_384;
const STREAM_LEN: usize = 1 << 20;
const SLEEPERS: usize = 512;

/// Which keys are asked for, in a cache of what size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Keys {
    /// Zipf over 100,000 keys that are all in the cache.
    Resident,
    /// The same, beside threads that have used the cache and now sleep.
    Crowded,
    /// One of those keys.
    Hot,
    /// This many keys, all in the cache and equally likely.
    Uniform(usize),
    /// Zipf over this many keys, at a smaller capacity.
    Evicting { count: usize, capacity: usize },
    /// No key twice, at a full cache.
    Unique,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Numbers,
    Text,
}

#[derive(Clone, Copy, Debug)]
pub struct Workload {
    pub name: &'static str,
    pub keys: Keys,
    pub op: Op,
    pub shape: Shape,
}

pub const READ: Workload = Workload::new("read", Keys::Resident, Op::Get);
pub const HOT_KEY: Workload = Workload::new("hot-key", Keys::Hot, Op::Get);
pub const MIXED: Workload = Workload::new("mixed", Keys::Resident, Op::Mixed);
pub const OVERWRITE: Workload = Workload::new("overwrite", Keys::Resident, Op::Insert);
pub const CHURN: Workload = Workload::new(
    "churn",
    Keys::Evicting { count: MANY_KEYS, capacity: SMALL_CAPACITY },
    Op::GetThenInsert,
);

pub const PLAIN: [Workload; 5] = [READ, HOT_KEY, MIXED, OVERWRITE, CHURN];

/// Each loading workload in both shapes, and async on `u64` keys.
pub fn loading() -> Vec<Workload> {
    // `crowd` is last, so that what its threads leave behind slows no other workload.
    let kinds = [
        ("hit", Keys::Resident),
        ("serve", Keys::Evicting { count: MANY_KEYS, capacity: RESIDENT_KEYS }),
        ("miss", Keys::Unique),
        ("small", Keys::Evicting { count: 10_000, capacity: 512 }),
        ("crowd", Keys::Crowded),
    ];
    let forms =
        [(Shape::Numbers, Op::LOAD), (Shape::Numbers, Op::LoadAsync), (Shape::Text, Op::LOAD)];
    let in_each_form = |(name, keys)| forms.map(|(shape, op)| Workload { name, keys, op, shape });
    kinds.into_iter().flat_map(in_each_form).collect()
}

pub fn threads_label(threads: usize) -> String {
    format!("{threads} thread{}", if threads == 1 { "" } else { "s" })
}

impl Workload {
    pub const fn new(name: &'static str, keys: Keys, op: Op) -> Self {
        Self { name, keys, op, shape: Shape::Numbers }
    }

    /// The name with its shape and call, which plain workloads on `u64` keys leave out.
    pub fn title(&self) -> String {
        let shape = match self.shape {
            Shape::Text => ", text",
            Shape::Numbers if self.op.is_loading() => ", u64",
            Shape::Numbers => "",
        };
        format!("{}{shape}{}", self.name, if self.op == Op::LoadAsync { ", async" } else { "" })
    }

    pub fn row(&self, threads: usize) -> String {
        format!("{}, {}", self.title(), threads_label(threads))
    }

    /// Times the entrants beside each other at each thread count. herdless must be the first.
    pub fn measure(
        &self,
        entrants: &[Entrant],
        threads: &[usize],
        window: Duration,
        seed: u64,
    ) -> Result<Vec<Figure>> {
        match self.shape {
            Shape::Numbers => {
                let builds: Vec<_> = entrants.iter().map(|one| (one.name, one.numbers)).collect();
                self.measure_shape(&builds, threads, window, seed)
            }
            Shape::Text => {
                let builds: Vec<_> = entrants.iter().map(|one| (one.name, one.text)).collect();
                self.measure_shape(&builds, threads, window, seed)
            }
        }
    }

    fn measure_shape<K: Key>(
        &self,
        builds: &[(&'static str, Build<K>)],
        threads: &[usize],
        window: Duration,
        seed: u64,
    ) -> Result<Vec<Figure>> {
        let Some(&most) = threads.iter().max() else {
            return Ok(Vec::new());
        };
        let mut caches = self.prepare(builds, most, seed)?;
        let mut figures = Vec::new();
        for &threads in threads {
            let turns = self
                .with_sleepers(&mut caches, |caches| take_turns(caches, self.op, threads, window));
            let mut rates = Vec::new();
            for (cache, turns) in caches.iter().zip(&turns) {
                self.check(cache.name, turns.calls, turns.misses)?;
                rates.push((cache.name, turns.rates.clone()));
            }
            let (row, faster) = (self.row(threads), faster_hasher(&rates));
            let baseline = caches.iter().position(|cache| cache.name == faster).expect("it ran");
            figures.extend(ratios(&row, &rates));
            if baseline > 0 {
                figures.extend(ratios_by_distance(&row, &turns[0], &turns[baseline]));
            }
        }
        Ok(figures)
    }

    /// Fails unless the calls hit or missed as the workload means them to.
    pub fn check(&self, cache: &str, calls: usize, misses: usize) -> Result<()> {
        let as_meant = match self.keys {
            Keys::Unique => misses == calls,
            Keys::Evicting { .. } => 0 < misses && misses < calls,
            _ => misses == 0,
        };
        ensure!(as_meant, "{cache} missed {misses} of {calls} calls in `{}`", self.title());
        Ok(())
    }

    /// Every cache in its steady state, each with its own copy of the same streams.
    pub fn prepare<K: Key>(
        &self,
        builds: &[(&'static str, Build<K>)],
        threads: usize,
        seed: u64,
    ) -> Result<Vec<Prepared<K>>> {
        let streams = self.streams(threads, seed);
        let (capacity, earlier) = match self.keys {
            Keys::Evicting { count, capacity } => {
                (Some(capacity), Zipf::new(count).keys(5 * capacity, !seed))
            }
            Keys::Unique => {
                // A stream of its own, so that the timed threads meet none of these keys.
                let mut stream = Stream::unique(threads);
                let chunks = 0..4 * SMALL_CAPACITY / CHUNK;
                (Some(SMALL_CAPACITY), chunks.flat_map(|_| stream.next_chunk().to_vec()).collect())
            }
            Keys::Uniform(count) => (None, keys::shuffled(count, seed)),
            _ => (None, keys::shuffled(RESIDENT_KEYS, seed)),
        };
        let prepare = |&(name, build): &(&'static str, Build<K>)| {
            let cache = match capacity {
                None => self.filled(name, build, &earlier, seed)?,
                Some(capacity) => {
                    let cache = build(capacity, hasher(seed), self.op);
                    cache.run(self.op, &earlier);
                    cache
                }
            };
            Ok(Prepared { name, cache: cache.into(), streams: streams.clone() })
        };
        builds.iter().map(prepare).collect()
    }

    /// A different stream for each thread, made in parallel.
    fn streams<K: Key>(&self, threads: usize, seed: u64) -> Vec<Stream<K>> {
        // Keys that own memory get a shorter stream, of about as many bytes.
        let resident_len = STREAM_LEN / if self.shape == Shape::Text { 8 } else { 1 };
        on_threads(0..threads, |thread| {
            let seed = fastrand::Rng::with_seed(seed << 32 | thread as u64).u64(..);
            Stream::repeated(match self.keys {
                Keys::Unique => return Stream::unique(thread),
                Keys::Hot => vec![keys::key(0); CHUNK],
                Keys::Resident | Keys::Crowded => Zipf::new(RESIDENT_KEYS).keys(resident_len, seed),
                Keys::Evicting { count, .. } => Zipf::new(count).keys(STREAM_LEN, seed),
                Keys::Uniform(count) => {
                    let len = (4 * count).min(4 * STREAM_LEN).next_multiple_of(CHUNK);
                    keys::uniform(count, len, seed)
                }
            })
        })
    }

    /// A cache checked to hold every key.
    ///
    /// It has room for twice as many, or more if it evicts from a full bucket even then.
    fn filled<K: Key>(
        &self,
        name: &str,
        build: Build<K>,
        keys: &[K],
        seed: u64,
    ) -> Result<Box<dyn Driver<K>>> {
        let (write, read) =
            if self.op.is_loading() { (self.op, self.op) } else { (Op::Insert, Op::Get) };
        for room in [2, 4] {
            let cache = build(room * keys.len(), hasher(seed), self.op);
            cache.run(write, keys);
            cache.settle();
            if cache.run(read, keys) == 0 {
                return Ok(cache);
            }
        }
        bail!("{name} lost some of {} keys with room for four times as many", keys.len())
    }

    /// Runs `time` beside the sleeping threads of `crowd`, or alone for any other workload.
    pub fn with_sleepers<K: Key, T>(
        &self,
        caches: &mut [Prepared<K>],
        time: impl FnOnce(&mut [Prepared<K>]) -> T,
    ) -> T {
        if self.keys != Keys::Crowded {
            return time(caches);
        }
        let meeting = Arc::new(Barrier::new(SLEEPERS + 1));
        let sleep = |rank| {
            let caches: Vec<_> = caches.iter().map(|one| Arc::clone(&one.cache)).collect();
            let (meeting, op) = (Arc::clone(&meeting), self.op);
            thread::spawn(move || {
                for cache in caches {
                    cache.run(op, &[keys::key(rank)]);
                }
                meeting.wait();
                meeting.wait();
            })
        };
        let sleepers: Vec<_> = (0..SLEEPERS).map(sleep).collect();
        meeting.wait();
        let result = time(caches);
        meeting.wait();
        sleepers.into_iter().for_each(|sleeper| sleeper.join().expect("a sleeper panicked"));
        result
    }
}
