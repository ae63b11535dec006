//! A bucket's control word: seven one-byte fingerprints, a lock and an overflow count.
//!
//! The count says how many entries were placed beyond this bucket on their way
//! from it or from an earlier one. Removal lowers it again, so churn leaves no
//! tombstones. At 127 it sticks until the table is rebuilt.
//!
//! The lock keeps out new keys whose home this bucket is, and nothing else.

pub(super) use super::lanes::LANES;
use super::lanes::Lanes;
use crate::runtime::sync::{AtomicU64, Ordering};

const LOCKED: u64 = 1 << 56;
const OVERFLOW_SHIFT: u32 = 57;
const STUCK: u64 = 0x7f;

/// The low eight bits of a hash. Never zero.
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
        FINGERPRINTS[usize::from(hash as u8)]
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn in_lane(self, lane: usize) -> u64 {
        (self.0 & 0xff) << (lane * 8)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Control(u64);

impl Control {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn matching(self, fingerprint: Fingerprint) -> Lanes {
        Lanes::equal(self.0, fingerprint.0)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn first_vacant(self) -> Option<usize> {
        Lanes::equal(self.0, 0).next()
    }

    pub fn taken(self) -> Lanes {
        !Lanes::equal(self.0, 0)
    }

    pub fn is_locked(self) -> bool {
        self.0 & LOCKED != 0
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

/// Setting a lane's fingerprint gives a thread the sole right to fill that lane's slot.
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

    /// Takes a lane, if this word alone shows that no key of this home has the fingerprint.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn take_if_absent(&self, fingerprint: Fingerprint) -> Option<usize> {
        // Relaxed: the CAS checks it.
        let seen = Control(self.0.load(Ordering::Relaxed));
        if seen.0 >= LOCKED || seen.matching(fingerprint).next().is_some() {
            return None;
        }
        let lane = seen.first_vacant()?;
        let taken = seen.0 | fingerprint.in_lane(lane);
        // As in `take`. SeqCst: it also orders the deadline that follows; see `expiry`.
        self.0.compare_exchange(seen.0, taken, Ordering::SeqCst, Ordering::Relaxed).ok()?;
        Some(lane)
    }

    /// Takes any vacant lane.
    #[inline]
    pub fn take(&self, fingerprint: Fingerprint) -> Option<usize> {
        let take = |word| Some(word | fingerprint.in_lane(Control(word).first_vacant()?));
        // Acquire: the slot was emptied before we fill it. Release: see `load`.
        Control(self.0.try_update(Ordering::AcqRel, Ordering::Relaxed, take).ok()?).first_vacant()
    }

    #[inline]
    pub fn clear(&self, lane: usize) {
        // Release: see `load`.
        self.0.fetch_and((!0xff_u64).rotate_left(lane as u32 * 8), Ordering::Release);
    }

    #[inline]
    pub fn try_lock(&self) -> bool {
        // Acquire: shows the keys that earlier holders added, wherever they went.
        self.0.fetch_or(LOCKED, Ordering::Acquire) & LOCKED == 0
    }

    #[inline]
    pub fn unlock(&self) {
        // Release: see `try_lock`.
        self.0.fetch_and(!LOCKED, Ordering::Release);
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
            (0..fingerprint.0 as u8 / 2).for_each(|_| control.raise_overflow());
            assert!(fingerprint.0 & 1 == 0 || control.try_lock());
            for lane in 0..LANES {
                assert_eq!(control.take(fingerprint), Some(lane));
                assert!(control.load().matching(fingerprint).eq(0..=lane));
                assert!(control.load().taken().eq(0..=lane));
            }
            assert_eq!(control.take(fingerprint), None);
            control.clear(3);
            assert_eq!(control.load().first_vacant(), Some(3));
        }
    }

    #[test]
    fn the_count_returns_to_zero_unless_it_stuck() {
        for (raises, stuck) in [(126, false), (300, true)] {
            let control = AtomicControl::new();
            (0..raises).for_each(|_| control.raise_overflow());
            (0..raises).for_each(|_| control.lower_overflow());
            assert_eq!(control.load().has_overflowed(), stuck);
            assert!(!control.load().is_locked());
        }
    }
}
