//! The timed loops. Each is compiled for one cache and reached by one virtual call a chunk of keys.

use std::convert::Infallible;
use std::hint::black_box;
use std::time::{Duration, Instant};

use ahash::RandomState;
use futures::executor::block_on;

use super::keys::Key;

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
    /// The blocking loading call, with a loader that keeps its core busy for this long.
    Load(Duration),
    /// The async loading call, with a loader that is ready at once.
    LoadAsync,
    /// A get in a cache that counts its hits.
    CountedGet,
    /// `read`, with a closure that clones the value.
    Closure,
    /// A view for each key.
    ViewEach,
    Pinned,
    Batch,
    BatchVec,
}

impl Op {
    pub const LOAD: Self = Self::Load(Duration::ZERO);

    pub fn is_loading(self) -> bool {
        matches!(self, Self::Load(_) | Self::LoadAsync)
    }
}

/// One cache behind the calls that all of them share.
pub trait Contender: Send + Sync + 'static {
    type Key: Key;

    fn get(&self, key: &Self::Key) -> Option<ValueOf<Self>>;

    fn insert(&self, key: Self::Key, value: ValueOf<Self>);

    /// A cache with no loading call gets, loads and inserts.
    #[inline(always)]
    fn load(
        &self,
        key: &Self::Key,
        loader: impl FnOnce() -> Result<ValueOf<Self>, Infallible>,
    ) -> Option<ValueOf<Self>> {
        self.get(key).or_else(|| {
            let Ok(value) = loader();
            self.insert(key.clone(), value.clone());
            Some(value)
        })
    }

    /// Finishes work that the cache has put off.
    fn finish_pending(&self) {}

    /// Runs an operation that only some caches have. The others make a get for each key.
    fn run_special(&self, op: Op, keys: &[Self::Key]) -> usize {
        assert_ne!(op, Op::LoadAsync, "this cache has no async loading call");
        get_each(self, keys)
    }
}

pub type ValueOf<C> = <<C as Contender>::Key as Key>::Value;

/// A [`Contender`] with its type erased.
pub trait Driver<K>: Send + Sync {
    /// Applies `op` to each key, and returns the misses. For a loading call those are the loads.
    fn run(&self, op: Op, keys: &[K]) -> usize;

    /// Times each get, and returns the misses.
    fn time_gets(&self, _keys: &[K], _times: &mut [Duration]) -> usize {
        panic!("this cache has no blocking get")
    }

    fn time_inserts(&self, _keys: &[K], _times: &mut [Duration]) {
        panic!("this cache has no blocking insert")
    }

    fn settle(&self);
}

/// Makes a cache of the given capacity, set up for the given operation.
pub type Build<K> = fn(usize, RandomState, Op) -> Box<dyn Driver<K>>;

/// A cache that takes part, in both shapes.
#[derive(Clone, Copy)]
pub struct Entrant {
    pub name: &'static str,
    pub numbers: Build<u64>,
    pub text: Build<String>,
}

/// Gives every cache of a process the same hash function.
pub fn hasher(seed: u64) -> RandomState {
    let mut rng = fastrand::Rng::with_seed(seed);
    RandomState::with_seeds(rng.u64(..), rng.u64(..), rng.u64(..), rng.u64(..))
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

/// The loop around an async loading call, as one task. `step` counts its loads in its second
/// argument.
#[inline(never)]
pub fn each_async<K, V>(keys: &[K], step: impl AsyncFn(&K, &mut usize) -> Option<V>) -> usize {
    block_on(async {
        let mut loads = 0;
        for key in keys {
            black_box(step(key, &mut loads).await.expect("the loader cannot fail"));
        }
        loads
    })
}

/// The loader of [`Op::LoadAsync`].
pub async fn load_async<K: Key>(loads: &mut usize) -> Result<K::Value, Infallible> {
    *loads += 1;
    Ok(K::value(0))
}

fn get_each<C: Contender + ?Sized>(cache: &C, keys: &[C::Key]) -> usize {
    each(keys, |_, key| missed(cache.get(key)))
}

#[inline(never)]
fn work_for(time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {}
}

impl<C: Contender> Driver<C::Key> for C {
    fn run(&self, op: Op, keys: &[C::Key]) -> usize {
        let value = C::Key::value;
        match op {
            Op::Get | Op::CountedGet => get_each(self, keys),
            Op::Insert => each(keys, |index, key| {
                self.insert(key.clone(), value(index));
                0
            }),
            Op::Mixed => each(keys, |index, key| {
                if index % 4 != 3 {
                    return missed(self.get(key));
                }
                self.insert(key.clone(), value(index));
                0
            }),
            Op::GetThenInsert => each(keys, |index, key| {
                let misses = missed(self.get(key));
                if misses != 0 {
                    self.insert(key.clone(), value(index));
                }
                misses
            }),
            Op::Load(work) => each(keys, |index, key| {
                let mut loads = 0;
                let found = self.load(key, || {
                    loads += 1;
                    if !work.is_zero() {
                        work_for(work);
                    }
                    Ok(value(index))
                });
                black_box(found.expect("the loader cannot fail"));
                loads
            }),
            Op::LoadAsync | Op::Closure | Op::ViewEach | Op::Pinned | Op::Batch | Op::BatchVec => {
                self.run_special(op, keys)
            }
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
            self.insert(key.clone(), C::Key::value(0));
            *time = start.elapsed();
        }
    }

    fn settle(&self) {
        self.finish_pending();
    }
}
