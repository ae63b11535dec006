//! What a queue holds for each entry.

use super::{Era, Handle};
use crate::raw::entry::ID_MASK;

// `Node::bits`, from the bottom up: the id, the veteran flag, the weight and the stamp.
const ID: u32 = (1 << 12) - 1;
const VETERAN: u32 = 1 << 12;
const WEIGHT_SHIFT: u32 = 13;
const WEIGHT: u32 = 0x1FF << WEIGHT_SHIFT;
const STAMP_SHIFT: u32 = 22;
const STAMP_MASK: u16 = (1 << (u32::BITS - STAMP_SHIFT)) - 1;
/// A weight is kept as a floating-point number with this many bits after the leading one.
const MANTISSA_BITS: u32 = 4;

const _: () = assert!(ID_MASK as u32 <= ID);

/// A handle and what the policy knows of its entry, in 8 bytes.
#[derive(Clone, Copy, Default)]
pub(super) struct Node {
    pub(super) hash: u32,
    bits: u32,
}

impl Node {
    /// A node of weight 1 and stamp 0.
    #[inline]
    pub(super) fn new(Handle { hash, id }: Handle) -> Node {
        Node { hash, bits: u32::from(id) & ID }
    }

    #[inline]
    pub(super) fn handle(self) -> Handle {
        Handle { hash: self.hash, id: (self.bits & ID) as u16 }
    }

    /// In main, the laps of credit left. Elsewhere, the era in which it came.
    #[inline]
    pub(super) fn stamp(self) -> u16 {
        (self.bits >> STAMP_SHIFT) as u16
    }

    #[inline]
    pub(super) fn with_stamp(self, stamp: u16) -> Node {
        let rest = self.bits & ((1 << STAMP_SHIFT) - 1);
        Node { bits: rest | u32::from(stamp) << STAMP_SHIFT, ..self }
    }

    /// Eras since it was stamped with one.
    #[inline]
    pub(super) fn stay(self, now: Era) -> u16 {
        now.since(self.stamp()) & STAMP_MASK
    }

    /// The number of the era of its last use. Only the recency order keeps one, in the place of
    /// all but the handle.
    pub(super) fn last_use(self) -> u16 {
        (self.bits >> WEIGHT_SHIFT) as u16
    }

    pub(super) fn with_last_use(self, era: Era) -> Node {
        Node { bits: self.bits & ID | u32::from(era.number()) << WEIGHT_SHIFT, ..self }
    }

    /// Whether the key has been hit in main, or has come back as a ghost.
    #[inline]
    pub(super) fn is_veteran(self) -> bool {
        self.bits & VETERAN != 0
    }

    #[inline]
    pub(super) fn into_veteran(self) -> Node {
        Node { bits: self.bits | VETERAN, ..self }
    }

    /// The entry's weight when the policy last saw it, less up to a sixteenth.
    #[inline]
    pub(super) fn weight(self) -> u64 {
        let code = ((self.bits & WEIGHT) >> WEIGHT_SHIFT) + 1;
        let exponent = (code >> MANTISSA_BITS).saturating_sub(1);
        u64::from(code - (exponent << MANTISSA_BITS)) << exponent
    }

    #[inline]
    pub(super) fn with_weight(self, weight: u32) -> Node {
        let weight = weight.max(1);
        let exponent = weight.ilog2().saturating_sub(MANTISSA_BITS);
        let code = (exponent << MANTISSA_BITS) + (weight >> exponent) - 1;
        Node { bits: self.bits & !WEIGHT | code << WEIGHT_SHIFT, ..self }
    }
}
