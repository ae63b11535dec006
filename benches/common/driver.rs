//! The timed loops. Each is compiled for one cache and reached by one virtual call a chunk of keys.

use std::fmt::Debug;
use std::hash::Hash;
use std::hint::black_box;
use std::time::{Duration, Instant};

/// Set on every cache that has expiry, and too long to run out in a benchmark.
pub const TTL: Duration = Duration::from_secs(3600);

/// Keys read under one pin, or in one batch.
pub const BATCH: usize = 64;

/// What a loop does with each key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    Get,
    Insert,
    /// Three gets, then an insert.
    Mixed,
    /// A get, and an insert if it missed.
    GetThenInsert,
    GetOrLoad,
    Pinned,
    Batch,
    BatchVec,
}

/// A key type made from a number.
pub trait Key: Clone + Debug + Hash + Eq + Send + Sync + 'static {
    fn from_number(number: u64) -> Self;
}

impl Key for u64 {
    fn from_number(number: u64) -> Self {
        number
    }
}

impl Key for String {
    fn from_number(number: u64) -> Self {
        format!("session:{number:016x}")
    }
}

/// A value type made from a number: `u64` or `Arc<u64>`.
pub trait Value: From<u64> + Clone + Send + Sync + 'static {}

impl<V: From<u64> + Clone + Send + Sync + 'static> Value for V {}

/// One cache behind the calls that all of them share.
pub trait Contender: Send + Sync + 'static {
    type Key: Key;
    type Value: Value;

    fn get(&self, key: &Self::Key) -> Option<Self::Value>;

    fn insert(&self, key: Self::Key, value: Self::Value);

    /// Finishes work that the cache has put off.
    fn finish_pending(&self) {}

    /// Runs an operation that only some caches have, and returns the misses.
    fn run_special(&self, op: Op, _keys: &[Self::Key]) -> usize {
        panic!("this cache has no {op:?}")
    }
}

/// A [`Contender`] with its type erased.
pub trait Driver<K>: Send + Sync {
    /// Applies `op` to each key, and returns the misses.
    fn run(&self, op: Op, keys: &[K]) -> usize;

    /// Times each get, and returns the misses.
    fn time_gets(&self, keys: &[K], times: &mut [Duration]) -> usize;

    fn time_inserts(&self, keys: &[K], times: &mut [Duration]);

    fn settle(&self);
}

/// Makes a cache of the given capacity.
pub type Build<K> = fn(usize, ahash::RandomState) -> Box<dyn Driver<K>>;

/// Gives every cache of a round the same hash function.
pub fn hasher(seed: u64) -> ahash::RandomState {
    let mut rng = fastrand::Rng::with_seed(seed);
    ahash::RandomState::with_seeds(rng.u64(..), rng.u64(..), rng.u64(..), rng.u64(..))
}

/// Keeps a result from being optimised away, and counts 1 for a miss.
#[inline(always)]
pub fn missed<V>(found: Option<V>) -> usize {
    usize::from(found.map(black_box).is_none())
}

/// The loop around `step`, kept out of line so that a profile names it.
#[inline(never)]
pub fn each<K>(keys: &[K], mut step: impl FnMut(u64, &K) -> usize) -> usize {
    let mut misses = 0;
    for (index, key) in keys.iter().enumerate() {
        misses += step(index as u64, key);
    }
    misses
}

impl<C: Contender> Driver<C::Key> for C {
    fn run(&self, op: Op, keys: &[C::Key]) -> usize {
        match op {
            Op::Get => each(keys, |_, key| missed(self.get(key))),
            Op::Insert => each(keys, |index, key| {
                self.insert(key.clone(), index.into());
                0
            }),
            Op::Mixed => each(keys, |index, key| {
                if index % 4 != 3 {
                    return missed(self.get(key));
                }
                self.insert(key.clone(), index.into());
                0
            }),
            Op::GetThenInsert => each(keys, |index, key| {
                let misses = missed(self.get(key));
                if misses != 0 {
                    self.insert(key.clone(), index.into());
                }
                misses
            }),
            Op::GetOrLoad | Op::Pinned | Op::Batch | Op::BatchVec => self.run_special(op, keys),
        }
    }

    fn time_gets(&self, keys: &[C::Key], times: &mut [Duration]) -> usize {
        let mut misses = 0;
        for (key, time) in keys.iter().zip(times) {
            let start = Instant::now();
            misses += missed(self.get(key));
            *time = start.elapsed();
        }
        misses
    }

    fn time_inserts(&self, keys: &[C::Key], times: &mut [Duration]) {
        for (key, time) in keys.iter().zip(times) {
            let start = Instant::now();
            self.insert(key.clone(), 0.into());
            *time = start.elapsed();
        }
    }

    fn settle(&self) {
        self.finish_pending();
    }
}
