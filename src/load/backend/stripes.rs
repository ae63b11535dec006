//! The permits that a load can take and return without a lock.
//!
//! They are spread over a few stripes, and a thread tries its own first. A stripe is one word: a
//! generation in its upper half, and its free permits in the lower. Closing the stripes starts a
//! new generation, so whoever returns an older permit learns that it has to tell the gate.

use crate::runtime::sync::{AtomicU64, Ordering};
use crate::runtime::util::Padded;

const MOST_STRIPES: usize = 16;

/// In place of a count of free permits: loads need none.
const UNLIMITED: u32 = u32::MAX;
/// The most permits that the stripes hold. No process runs more loads at once.
pub(super) const MOST_PERMITS: usize = i32::MAX as usize;

pub(super) type Generation = u32;

/// What a load got from the stripes: the stripe that its permit goes back to, or `UNLIMITED`, above
/// the generation. One word, so that it stays in a register.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Taken(u64);

impl Taken {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn new(stripe: usize, seen: u64) -> Self {
        Self((stripe as u64) << 32 | u64::from(generation_of(seen)))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn stripe(self) -> usize {
        (self.0 >> 32) as usize
    }

    /// That of its permit, or `None` if it needed none.
    pub fn generation(self) -> Option<Generation> {
        (self.stripe() != UNLIMITED as usize).then_some(self.0 as Generation)
    }
}

/// A power of two of them. Taking acquires and returning releases, so that a loader follows the one
/// that it replaces. Only the holder of the gate's lock closes or fills them.
pub(super) struct Stripes(Box<[Padded<AtomicU64>]>);

fn word(generation: Generation, free: u32) -> u64 {
    u64::from(generation) << 32 | u64::from(free)
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn generation_of(word: u64) -> Generation {
    (word >> 32) as Generation
}

impl Stripes {
    /// They start closed, in generation zero.
    pub fn new(cores: usize) -> Self {
        let count = 1 << cores.clamp(1, MOST_STRIPES).ilog2();
        Self((0..count).map(|_| Padded(AtomicU64::new(0))).collect())
    }

    /// It may miss a permit that is returned meanwhile.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn take(&self, home: usize) -> Option<Taken> {
        let home = home & (self.0.len() - 1);
        self.take_from(home, home).or_else(|| self.take_from_any(home))
    }

    #[cold]
    fn take_from_any(&self, home: usize) -> Option<Taken> {
        (0..self.0.len()).find_map(|stripe| self.take_from(stripe, home))
    }

    /// The permit will go back to `home`. Otherwise a stripe that the gate has emptied would stay so.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn take_from(&self, stripe: usize, home: usize) -> Option<Taken> {
        let less = |word: u64| (word as i32 > 0).then(|| word - 1);
        match self.0[stripe].try_update(Ordering::Acquire, Ordering::Relaxed, less) {
            Ok(seen) => Some(Taken::new(home, seen)),
            Err(seen) => (seen as u32 == UNLIMITED).then(|| Taken::new(UNLIMITED as usize, seen)),
        }
    }

    /// False if the stripes have been closed since the permit was taken.
    #[cfg_attr(not(debug_assertions), inline(always))]
    #[must_use]
    pub fn put_back(&self, taken: Taken) -> bool {
        let Some(stripe) = self.0.get(taken.stripe()) else { return true };
        let more = |word| (generation_of(word) == taken.0 as Generation).then(|| word + 1);
        stripe.try_update(Ordering::Release, Ordering::Relaxed, more).is_ok()
    }

    /// Empties the stripes, and returns how many permits were in them.
    pub fn close(&self, next: Generation) -> usize {
        self.0.iter().map(|stripe| count(stripe.swap(word(next, 0), Ordering::Acquire))).sum()
    }

    /// For stripes that are closed, or that count permits.
    pub fn add(&self, permits: usize) {
        let stripes = self.0.len();
        for (index, stripe) in self.0.iter().enumerate().take(permits) {
            let share = permits / stripes + usize::from(index < permits % stripes);
            stripe.fetch_add(share as u64, Ordering::Release);
        }
    }

    /// For stripes that are closed.
    pub fn open_unlimited(&self, generation: Generation) {
        for stripe in &self.0 {
            stripe.store(word(generation, UNLIMITED), Ordering::Release);
        }
    }

    /// An estimate, since loads take and return permits meanwhile.
    pub fn free(&self) -> usize {
        self.0.iter().map(|stripe| count(stripe.load(Ordering::Relaxed))).sum()
    }
}

fn count(word: u64) -> usize {
    (word as i32).max(0) as usize
}
