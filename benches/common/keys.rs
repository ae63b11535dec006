//! Key streams, all generated before any clock starts.

use super::driver::Key;

/// Keys handed to a timed loop at once.
pub const CHUNK: usize = 1024;

const ZIPF_EXPONENT: f64 = 0.99;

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
pub fn uniform(count: usize, len: usize, seed: u64) -> Vec<u64> {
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
    /// This is several times quicker than independent draws, and every round needs new streams.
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

/// One thread's keys, repeated for ever. Aligned so that two threads' cursors share no cache line.
#[repr(align(128))]
pub struct Stream<K> {
    keys: Vec<K>,
    next: usize,
}

impl<K> Stream<K> {
    pub fn new(keys: Vec<K>) -> Self {
        assert!(!keys.is_empty() && keys.len().is_multiple_of(CHUNK));
        Self { keys, next: 0 }
    }

    pub fn next_chunk(&mut self) -> &[K] {
        let start = self.next;
        self.next = (start + CHUNK) % self.keys.len();
        &self.keys[start..start + CHUNK]
    }
}
