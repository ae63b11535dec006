//! An approximate memory of recent evictions, four bytes each.
//!
//! Ghosts live in sets of eight, half a cache line, newest first. A set is chosen by the top bits
//! of the hash and a ghost is recognised by a fingerprint, so about one new key in a thousand is
//! mistaken for one. That costs a little accuracy and nothing else.

use super::Era;
use crate::raw::reclaim::prefetch_to_write;

const WAYS: usize = 8;
/// One eviction in this many pushes a ghost into its set's last way. That way thus keeps a sample
/// for much longer, which is how a loop of up to about ten times the policy's size gets noticed.
const LONG_MEMORY_PERIOD: u8 = 16;

// A ghost, from the top bit down. An empty way is 0.
const FINGERPRINT: u32 = !0 << 19;
const FROM_MAIN: u32 = 1 << 18;
const VETERAN: u32 = 1 << 17;
const LAST_USE_SHIFT: u32 = DEPTH_BITS;
const LAST_USE_MASK: u16 = (1 << 10) - 1;
const DEPTH_BITS: u32 = 7;
const DEPTH_MASK: u32 = (1 << DEPTH_BITS) - 1;

/// The [`Ghost::depth`] reached after as many evictions as the policy has entries.
pub(super) const FULL_DEPTH: u32 = 32;
/// Policies smaller than this count depth as if they were this large, so that low depths occur.
const MIN_DEPTH_SCALE: u32 = 64;
/// Eras after which a probation ghost's depth may have wrapped.
const DEPTH_WRAP_ERAS: u16 = 192;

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

/// The ghosts of one policy, two and a half for each entry.
#[repr(C)]
pub(super) struct Ghosts {
    /// Evictions from probation and from main, scaled so that the top bits count in depths.
    clocks: [u32; 2],
    recorded: u8,
    clock_step: u32,
    sized_for: u32,
    sets: Box<[GhostSet]>,
}

#[derive(Clone, Copy)]
#[repr(align(32))]
struct GhostSet([u32; WAYS]);

#[inline]
fn fingerprint(hash: u32) -> u32 {
    // The product's top bits depend on the whole hash, not only on the bits that chose the set.
    hash.wrapping_mul(0x9E37_79B1) & FINGERPRINT
}

impl Ghosts {
    /// Remembers nothing and allocates nothing.
    pub(super) fn none() -> Ghosts {
        Ghosts { clocks: [0; 2], recorded: 0, clock_step: 0, sized_for: 0, sets: Box::default() }
    }

    /// Takes the size that suits `entries`. Each new set copies the old one that most of its hashes
    /// had, so some ghosts are lost.
    pub(super) fn resize(&mut self, entries: u32) {
        let (old, new) = (self.sets.len() as u64, u64::from(entries / 4 + entries / 16 + 2));
        let inherit = |index: u64| self.sets.get(((2 * index + 1) * old / (2 * new)) as usize);
        self.sets = (0..new).map(|index| *inherit(index).unwrap_or(&GhostSet([0; WAYS]))).collect();
        self.clock_step = (FULL_DEPTH << (u32::BITS - DEPTH_BITS)) / entries.max(MIN_DEPTH_SCALE);
        self.sized_for = entries;
    }

    /// Whether the size is about right for `entries`. The margin is wider than the swing that dead
    /// handles and purges cause.
    #[inline]
    pub(super) fn suit(&self, entries: u32) -> bool {
        let smaller = entries.min(self.sized_for);
        !self.sets.is_empty() && entries.abs_diff(self.sized_for) <= smaller / 2 + 8
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn index(&self, hash: u32) -> usize {
        ((u64::from(hash) * self.sets.len() as u64) >> 32) as usize
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn set(&mut self, hash: u32) -> Option<&mut [u32; WAYS]> {
        Some(&mut self.sets.get_mut(self.index(hash))?.0)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn prefetch(&self, hash: u32) {
        prefetch_to_write(self.sets.as_ptr().wrapping_add(self.index(hash)));
    }

    #[inline]
    fn clock(&self, from_main: bool) -> u32 {
        self.clocks[usize::from(from_main)] >> (u32::BITS - DEPTH_BITS)
    }

    /// Remembers an entry that was last used `idle` eras before `now`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn record(
        &mut self,
        hash: u32,
        now: Era,
        idle: u16,
        from_main: bool,
        veteran: bool,
    ) {
        let clock = &mut self.clocks[usize::from(from_main)];
        *clock = clock.wrapping_add(self.clock_step);
        self.recorded = self.recorded.wrapping_add(1);
        let shift_all = self.recorded.is_multiple_of(LONG_MEMORY_PERIOD);
        // The cap leaves half the range for the ghost to age in before it wraps.
        let last_use = now.number().wrapping_sub(idle.min(LAST_USE_MASK / 2)) & LAST_USE_MASK;
        let word = fingerprint(hash)
            | if from_main { FROM_MAIN } else { 0 }
            | if veteran { VETERAN } else { 0 }
            | u32::from(last_use) << LAST_USE_SHIFT
            | self.clock(from_main);
        if let Some(set) = self.set(hash) {
            if shift_all {
                set[WAYS - 1] = set[WAYS - 2];
            }
            set.copy_within(..WAYS - 2, 1);
            set[0] = word;
        }
    }

    /// False if `hash` has no ghost, as most have not.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn may_hold(&mut self, hash: u32) -> bool {
        let fingerprint = fingerprint(hash);
        // Without branches, so that it is vectorised.
        let matches = |any, word: &u32| any | (word & FINGERPRINT == fingerprint);
        self.set(hash).is_some_and(|set| set.iter().fold(false, matches))
    }

    /// Removes and returns the ghost of `hash`.
    pub(super) fn take(&mut self, hash: u32, now: Era) -> Option<Ghost> {
        let set = self.set(hash)?;
        let way =
            set.iter().position(|&word| word & FINGERPRINT == fingerprint(hash) && word != 0)?;
        let word = set[way];
        set.copy_within(way + 1.., way);
        set[WAYS - 1] = 0;

        let from_main = word & FROM_MAIN != 0;
        let idle = now.number().wrapping_sub((word >> LAST_USE_SHIFT) as u16) & LAST_USE_MASK;
        let depth = if from_main || idle < DEPTH_WRAP_ERAS {
            self.clock(from_main).wrapping_sub(word) & DEPTH_MASK
        } else {
            DEPTH_MASK
        };
        Some(Ghost { idle, depth, from_main, veteran: word & VETERAN != 0 })
    }

    #[cfg(test)]
    pub(super) fn heap_bytes(&self) -> usize {
        size_of_val(&*self.sets)
    }
}
