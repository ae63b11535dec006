//! A bucket's control word: seven one-byte fingerprints and an overflow count.
//!
//! The count says how many entries were placed beyond this bucket on their way
//! from it or from an earlier one. Removal lowers it again, so churn leaves no
//! tombstones. At 255 it sticks until the table is rebuilt.

pub(super) use super::lanes::LANES;
use super::lanes::Lanes;
use crate::runtime::sync::{AtomicU64, Ordering};

const OVERFLOW_SHIFT: u32 = 56;
const STUCK: u64 = 0xff;

/// Eight bits of a hash, above those that pick the shard. Never zero.
#[derive(Clone, Copy)]
pub(super) struct Fingerprint(
    /// The same byte eight times.
    u64,
);

/// A load from here takes fewer instructions than the arithmetic.
const FINGERPRINTS: &[Fingerprint; 256] = &{
    let (mut fingerprints, mut byte) = ([Fingerprint(u64::from_le_bytes([1; 8])); 256], 1);
    while byte < 256 {
        fingerprints[byte] = Fingerprint(u64::from_le_bytes([byte as u8; 8]));
        byte += 1;
    }
    fingerprints
};

impl Fingerprint {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn of(hash: u32) -> Self {
        FINGERPRINTS[usize::from((hash >> super::SHARD_BITS) as u8)]
    }
}

#[derive(Clone, Copy)]
pub(super) struct Control(u64);

impl Control {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn matching(self, fingerprint: Fingerprint) -> Lanes {
        Lanes::equal(self.0, fingerprint.0)
    }

    #[inline]
    pub fn first_vacant(self) -> Option<usize> {
        Lanes::equal(self.0, 0).next()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn has_overflowed(self) -> bool {
        self.overflow() != 0
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn overflow(self) -> u64 {
        self.0 >> OVERFLOW_SHIFT
    }
}

#[cfg(feature = "internals")]
impl Control {
    pub fn lane_holds(self, lane: usize, fingerprint: Option<Fingerprint>) -> bool {
        self.0.to_le_bytes()[lane] == fingerprint.map_or(0, |fingerprint| fingerprint.0 as u8)
    }

    /// Whether the count is right for a bucket that so many entries have `passed`.
    pub fn counts(self, passed: u64) -> bool {
        [passed, STUCK].contains(&self.overflow())
    }
}

/// Only the holder of the shard's lock sets fingerprints and raises the count. Any
/// thread may clear a fingerprint and lower the count.
pub(super) struct AtomicControl(AtomicU64);

impl AtomicControl {
    pub fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn load(&self) -> Control {
        // Acquire: a clear fingerprint shows its slot emptied, and a new fingerprint shows no older entry.
        Control(self.0.load(Ordering::Acquire))
    }

    #[inline]
    pub fn set(&self, lane: usize, fingerprint: Fingerprint) {
        // Release: see `load`.
        self.0.fetch_or((fingerprint.0 & 0xff) << (lane * 8), Ordering::Release);
    }

    #[inline]
    pub fn clear(&self, lane: usize) {
        // Release: see `load`.
        self.0.fetch_and(!(0xff << (lane * 8)), Ordering::Release);
    }

    pub fn raise_overflow(&self) {
        self.change_overflow(|word| word + (1 << OVERFLOW_SHIFT));
    }

    pub fn lower_overflow(&self) {
        self.change_overflow(|word| word - (1 << OVERFLOW_SHIFT));
    }

    fn change_overflow(&self, change: fn(u64) -> u64) {
        // Release: a reader that stops here because the count fell also sees
        // the removal, or the move, that lowered it.
        let _ = self.0.try_update(Ordering::Release, Ordering::Relaxed, |word| {
            (Control(word).overflow() != STUCK).then(|| change(word))
        });
    }
}

#[cfg(all(test, not(herdless_loom)))]
mod tests {
    use super::*;

    #[test]
    fn every_tag_is_found_in_every_lane_and_never_in_the_count() {
        for &fingerprint in FINGERPRINTS {
            let control = AtomicControl::new();
            (0..fingerprint.0 as u8).for_each(|_| control.raise_overflow());
            for lane in 0..LANES {
                assert_eq!(control.load().first_vacant(), Some(lane));
                control.set(lane, fingerprint);
                assert!(control.load().matching(fingerprint).eq(0..=lane));
            }
            assert_eq!(control.load().first_vacant(), None);
            control.clear(3);
            assert_eq!(control.load().first_vacant(), Some(3));
        }
    }

    #[test]
    fn the_count_returns_to_zero_unless_it_stuck() {
        for (raises, stuck) in [(254, false), (300, true)] {
            let control = AtomicControl::new();
            (0..raises).for_each(|_| control.raise_overflow());
            (0..raises).for_each(|_| control.lower_overflow());
            assert_eq!(control.load().has_overflowed(), stuck);
        }
    }
}
