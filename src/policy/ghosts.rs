//! An approximate memory of recent evictions, four bytes each.
//!
//! Each bucket of the table has eight ghosts beside it, newest first, so they grow and shrink with
//! it. A ghost is recognised by a fingerprint, and about one new key in a thousand is mistaken for
//! one. Writers race on them. Both cost a little accuracy and nothing else.
//!
//! Each queue has a clock that counts its evictions, scaled so that the top bits count in depths.

use super::Era;
use super::hand::Hand;
use crate::raw::table::GhostSet;

/// One eviction in this many pushes a ghost into its set's last way. That way thus keeps a sample
/// for much longer, which is how a loop of up to about ten times the cache's size gets noticed.
const LONG_MEMORY_PERIOD: u8 = 16;

// A ghost, from the top bit down. An empty way is 0.
const FINGERPRINT: u32 = !0 << 19;
const FROM_MAIN: u32 = 1 << 18;
const VETERAN: u32 = 1 << 17;
const LAST_USE_SHIFT: u32 = DEPTH_BITS;
const LAST_USE_MASK: u16 = (1 << 10) - 1;
const DEPTH_BITS: u32 = 7;
const DEPTH_MASK: u32 = (1 << DEPTH_BITS) - 1;

/// The [`Ghost::depth`] reached after as many evictions as the cache has entries.
pub(super) const FULL_DEPTH: u32 = 32;
/// Caches smaller than this count depth as if they were this large, so that low depths occur.
const MIN_DEPTH_SCALE: u64 = 64;
/// Eras after which a probation ghost's depth may have wrapped.
const DEPTH_WRAP_ERAS: u16 = 192;
/// How far another hand's clock may be ahead, in depths.
const SKEW: u32 = 2;

/// What is remembered of an evicted entry.
#[derive(Clone, Copy)]
pub(super) struct Ghost {
    /// Eras since its last use.
    pub(super) idle: u16,
    /// Later evictions from the same queue: how much longer that queue needed to be to keep it.
    pub(super) depth: u32,
    pub(super) from_main: bool,
    pub(super) veteran: bool,
}

pub(super) fn clock_step(entries: u64) -> u32 {
    let step = u64::from(FULL_DEPTH << (u32::BITS - DEPTH_BITS)) / entries.max(MIN_DEPTH_SCALE);
    step.max(1) as u32
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn fingerprint(hash: u32) -> u32 {
    // The product's top bits depend on the whole hash, not only on the bits that chose the bucket.
    hash.wrapping_mul(0x9E37_79B1) & FINGERPRINT
}

/// The way of the ghost of `hash`. Most have none.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) fn find(set: &GhostSet, hash: u32) -> Option<u32> {
    set.upper.find((FINGERPRINT >> 16) as u16, (fingerprint(hash) >> 16) as u16)
}

impl Hand {
    #[inline]
    fn clock(&self, from_main: bool) -> u32 {
        self.tally.clocks[usize::from(from_main)] >> (u32::BITS - DEPTH_BITS)
    }

    /// Remembers an entry that was last used `idle` eras before `now`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn record_ghost(
        &mut self,
        (set, hash): (&GhostSet, u32),
        now: Era,
        idle: u16,
        from_main: bool,
        veteran: bool,
    ) {
        let clock = &mut self.tally.clocks[usize::from(from_main)];
        *clock = clock.wrapping_add(self.clock_step);
        self.evictions = self.evictions.wrapping_add(1);
        // The cap leaves half the range for the ghost to age in before it wraps.
        let last_use = now.number().wrapping_sub(idle.min(LAST_USE_MASK / 2)) & LAST_USE_MASK;
        let ghost = fingerprint(hash)
            | if from_main { FROM_MAIN } else { 0 }
            | if veteran { VETERAN } else { 0 }
            | u32::from(last_use) << LAST_USE_SHIFT
            | self.clock(from_main);
        let keeps_last = !self.evictions.is_multiple_of(LONG_MEMORY_PERIOD);
        set.upper.push((ghost >> 16) as u16, keeps_last);
        set.lower.push(ghost as u16, keeps_last);
    }

    /// Removes and returns the ghost of `hash`.
    pub(super) fn take_ghost(&self, set: &GhostSet, hash: u32, now: Era) -> Option<Ghost> {
        let way = find(set, hash)?;
        let ghost = u32::from(set.upper.remove(way)) << 16 | u32::from(set.lower.remove(way));
        if ghost == 0 {
            return None;
        }
        let from_main = ghost & FROM_MAIN != 0;
        let idle = now.number().wrapping_sub((ghost >> LAST_USE_SHIFT) as u16) & LAST_USE_MASK;
        let depth = if from_main || idle < DEPTH_WRAP_ERAS {
            ((self.clock(from_main) + SKEW).wrapping_sub(ghost) & DEPTH_MASK).saturating_sub(SKEW)
        } else {
            DEPTH_MASK
        };
        Some(Ghost { idle, depth, from_main, veteran: ghost & VETERAN != 0 })
    }
}
