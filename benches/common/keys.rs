//! The two shapes of key and value, and streams of keys.

use std::borrow::Borrow;
use std::fmt::Debug;
use std::hash::Hash;
use std::sync::Arc;

/// Keys handed to a timed loop at once.
pub const CHUNK: usize = 512;

const ZIPF_EXPONENT: f64 = 0.99;

/// A key type, with the form that it is looked up by and the value that goes with it.
pub trait Key: Borrow<Self::Borrowed> + Clone + Debug + Hash + Eq + Send + Sync + 'static {
    type Borrowed: Hash + Eq + ToOwned<Owned = Self> + ?Sized;
    type Value: Clone + Send + Sync + 'static;

    fn from_number(number: u64) -> Self;

    fn value(number: u64) -> Self::Value;

    /// Replaces the low half of each key's number.
    fn set_low_half(keys: &mut [Self], low: u32);

    #[inline(always)]
    fn borrowed(&self) -> &Self::Borrowed {
        self.borrow()
    }
}

impl Key for u64 {
    type Borrowed = u64;
    type Value = u64;

    fn from_number(number: u64) -> Self {
        number
    }

    #[inline(always)]
    fn value(number: u64) -> u64 {
        number
    }

    fn set_low_half(keys: &mut [Self], low: u32) {
        for key in keys {
            *key = *key >> 32 << 32 | u64::from(low);
        }
    }
}

impl Key for String {
    type Borrowed = str;
    type Value = Arc<[u64; 8]>;

    fn from_number(number: u64) -> Self {
        format!("session:{number:016x}")
    }

    #[inline(always)]
    fn value(number: u64) -> Self::Value {
        Arc::new([number; 8])
    }

    fn set_low_half(keys: &mut [Self], low: u32) {
        let digits = format!("{low:08x}");
        for key in keys {
            key.truncate(16);
            key.push_str(&digits[..8]);
        }
    }
}

/// The key of a popularity rank. An odd multiplier keeps keys distinct and scatters them.
pub fn key<K: Key>(rank: usize) -> K {
    K::from_number((rank as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

/// Every key below `count`, shuffled so that popular entries are not neighbours in memory.
pub fn shuffled<K: Key>(count: usize, seed: u64) -> Vec<K> {
    let mut ranks: Vec<usize> = (0..count).collect();
    fastrand::Rng::with_seed(seed).shuffle(&mut ranks);
    ranks.into_iter().map(key).collect()
}

/// `len` keys below `count`, each equally likely.
pub fn uniform<K: Key>(count: usize, len: usize, seed: u64) -> Vec<K> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| key(rng.usize(..count))).collect()
}

/// The Zipf(0.99) distribution over a number of ranks.
pub struct Zipf {
    weights: Vec<f64>,
}

impl Zipf {
    pub fn new(count: usize) -> Self {
        let weights = (1..=count).map(|rank| (rank as f64).powf(-ZIPF_EXPONENT));
        Self { weights: weights.collect() }
    }

    /// Deals each rank its share of `len` places, rounded at random, then shuffles.
    /// This is several times quicker than independent draws.
    pub fn ranks(&self, len: usize, seed: u64) -> Vec<usize> {
        let mut rng = fastrand::Rng::with_seed(seed);
        let scale = len as f64 / self.weights.iter().sum::<f64>();
        let mut ranks = Vec::with_capacity(len + 1);
        let mut dealt = rng.f64();
        for (rank, weight) in self.weights.iter().enumerate() {
            dealt += weight * scale;
            ranks.resize(dealt as usize, rank);
        }
        ranks.resize(len, 0);
        rng.shuffle(&mut ranks);
        ranks
    }

    pub fn keys<K: Key>(&self, len: usize, seed: u64) -> Vec<K> {
        self.ranks(len, seed).into_iter().map(key).collect()
    }
}

/// One thread's endless keys. A clone gives the same keys again, for another cache.
///
/// Aligned so that two threads' streams share no cache line.
#[derive(Clone)]
#[repr(align(128))]
pub enum Stream<K> {
    /// Keys made before any clock starts, and then repeated.
    Repeated { keys: Arc<[K]>, next: usize },
    /// No key twice: one chunk, changed in place before each use.
    Unique { keys: Vec<K>, uses: u32 },
}

impl<K: Key> Stream<K> {
    pub fn repeated(keys: Vec<K>) -> Self {
        assert!(!keys.is_empty() && keys.len().is_multiple_of(CHUNK));
        Self::Repeated { keys: keys.into(), next: 0 }
    }

    /// Streams of different threads share no key.
    pub fn unique(thread: usize) -> Self {
        let numbers = (thread * CHUNK..).take(CHUNK).map(|index| (index as u64) << 32);
        Self::Unique { keys: numbers.map(K::from_number).collect(), uses: 0 }
    }

    pub fn next_chunk(&mut self) -> &[K] {
        match self {
            Self::Repeated { keys, next } => {
                let start = *next;
                *next = (start + CHUNK) % keys.len();
                &keys[start..start + CHUNK]
            }
            Self::Unique { keys, uses } => {
                *uses += 1;
                K::set_low_half(keys, *uses);
                keys
            }
        }
    }
}
