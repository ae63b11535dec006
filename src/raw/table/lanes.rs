//! Comparing seven bytes at once.

use std::num::NonZero;

pub(super) const LANES: usize = 7;
const ALL: u32 = (1 << LANES) - 1;

/// A set of lanes, a bit each. Iterates from the lowest.
pub(super) struct Lanes(u32);

impl Lanes {
    /// The lanes in which the low seven bytes of two words are the same.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn equal(left: u64, right: u64) -> Self {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 has SSE2, and these touch no memory.
        let bits = unsafe {
            use std::arch::x86_64::{_mm_cmpeq_epi8, _mm_cvtsi64_si128, _mm_movemask_epi8};
            let (left, right) = (_mm_cvtsi64_si128(left as i64), _mm_cvtsi64_si128(right as i64));
            _mm_movemask_epi8(_mm_cmpeq_epi8(left, right)) as u32
        };
        #[cfg(not(target_arch = "x86_64"))]
        let bits = equal_by_arithmetic(left, right);
        Self(bits)
    }
}

#[cfg(any(test, not(target_arch = "x86_64")))]
#[cfg_attr(not(debug_assertions), inline(always))]
fn equal_by_arithmetic(left: u64, right: u64) -> u32 {
    const LOW_SEVEN: u64 = u64::from_le_bytes([0x7f; 8]);
    // Moves the top bit of each byte into the word's top byte.
    const GATHER: u64 = 0x0002_0408_1020_4081;
    let differing = left ^ right;
    let top_bits = !(((differing & LOW_SEVEN) + LOW_SEVEN) | differing | LOW_SEVEN);
    (top_bits.wrapping_mul(GATHER) >> 56) as u32
}

impl std::ops::Not for Lanes {
    type Output = Self;

    fn not(self) -> Self {
        Self(!self.0)
    }
}

impl Iterator for Lanes {
    type Item = usize;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn next(&mut self) -> Option<usize> {
        let lanes = NonZero::new(self.0 & ALL)?;
        self.0 &= self.0 - 1;
        Some(lanes.trailing_zeros() as usize)
    }

    #[inline]
    fn count(self) -> usize {
        (self.0 & ALL).count_ones() as usize
    }
}

#[cfg(all(test, not(herdless_loom)))]
mod tests {
    use super::*;

    #[test]
    fn both_comparisons_find_exactly_the_equal_bytes() {
        let mut rng = fastrand::Rng::with_seed(7);
        let mut bytes = || std::array::from_fn(|_| [0, 1, 0x7f, 0x80, 0xff][rng.usize(..5)]);
        for _ in 0..10_000 {
            let (left, right) = (bytes(), bytes());
            let expected = || (0..LANES).filter(|&lane| left[lane] == right[lane]);
            let words = (u64::from_le_bytes(left), u64::from_le_bytes(right));
            assert!(Lanes::equal(words.0, words.1).eq(expected()));
            assert!(Lanes(equal_by_arithmetic(words.0, words.1)).eq(expected()));
        }
    }
}
