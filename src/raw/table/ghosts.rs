//! Room beside each bucket for the eviction policy's notes on keys that have left it.

use std::sync::atomic::{AtomicU64, Ordering};

/// Relaxed, and outside the shim: a lost or torn note costs only accuracy.
#[derive(Default)]
#[repr(align(32))]
pub(crate) struct GhostSet([AtomicU64; 4]);

impl GhostSet {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn load(&self, word: usize) -> u64 {
        self.0[word].load(Ordering::Relaxed)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn store(&self, word: usize, bits: u64) {
        self.0[word].store(bits, Ordering::Relaxed);
    }
}

impl Clone for GhostSet {
    fn clone(&self) -> Self {
        Self(std::array::from_fn(|word| self.load(word).into()))
    }
}
