//! A sample of recent hits, from which the hottest keys are told.
//!
//! An entry counts no more than three hits, so that repeated ones write nothing. Here one hit in
//! about 128 leaves its hash in a random place, and so pushes an older one out.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::OnceLock;
// Outside the shim, and Relaxed: a lost sample costs only accuracy.
use std::sync::atomic::{AtomicU32, Ordering};

/// The entries from which a cache keeps a sample of each size.
const SIZES: [(usize, usize); 2] = [(10, 256), (200, 2048)];

thread_local! {
    static HITS_TO_NEXT_SAMPLE: Cell<u32> = const { Cell::new(1) };
    /// A generator of its own, so that reads do not change what a seeded program draws.
    static SEED: Cell<u64> = const { Cell::new(0) };
}

/// Writers allocate the samples, so a hit never does.
#[derive(Default)]
pub(super) struct Popularity([OnceLock<Box<[AtomicU32]>>; 2]);

impl Popularity {
    #[inline]
    pub fn follow_len(&self, len: usize) {
        for (sample, (entries, size)) in self.0.iter().zip(SIZES) {
            if len >= entries && sample.get().is_none() {
                let _ = sample.set((0..size).map(|_| AtomicU32::new(0)).collect());
            }
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn note_hit(&self, hash: impl FnOnce() -> u32) {
        let left = HITS_TO_NEXT_SAMPLE.get().wrapping_sub(1);
        HITS_TO_NEXT_SAMPLE.set(left);
        if left == 0 {
            self.take_sample(hash());
        }
    }

    #[cold]
    fn take_sample(&self, hash: u32) {
        // Threads start from the same seed, and their hashes set them apart.
        let draw = fastrand::Rng::with_seed(SEED.get() ^ u64::from(hash)).u64(..);
        SEED.set(draw);
        // Not at fixed intervals, which could keep step with a pattern of requests.
        HITS_TO_NEXT_SAMPLE.set(1 + u32::from(draw as u8));
        if let Some(sample) = self.largest() {
            sample[(draw >> 8) as usize % sample.len()].store(hash, Ordering::Relaxed);
        }
    }

    fn largest(&self) -> Option<&[AtomicU32]> {
        self.0.iter().rev().find_map(|sample| Some(&**sample.get()?))
    }

    /// How often each hash is in the sample.
    pub fn counts(&self) -> HashMap<u32, u32> {
        let mut counts = HashMap::new();
        for hash in self.largest().into_iter().flatten() {
            *counts.entry(hash.load(Ordering::Relaxed)).or_default() += 1;
        }
        // An empty place holds 0.
        counts.remove(&0);
        counts
    }
}
