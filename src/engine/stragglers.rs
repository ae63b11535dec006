//! Loads that begin while an invalidation visits every key.
//!
//! Such a load may read a value that the visit has not reached, and store what it makes of it
//! under a key that the visit has passed. So each leaves its hash here, and the invalidation comes
//! back for it. During the last of those rounds, a load that begins stores nothing.

use std::mem::take;

use super::Engine;
use super::release::Release;
use crate::runtime::sync::{AtomicUsize, Mutex, Ordering, fence, spin_loop};
use crate::value::flight::Flight;

/// An invalidation remembers so many loads in one round. Further ones store nothing.
const MOST_STRAGGLERS: usize = 1 << 20;
/// A load that cannot take the lock in so many tries stores nothing, and so waits for nobody.
const TRIES: u32 = if cfg!(herdless_loom) { 1 } else { 10_000 };

#[derive(Default)]
pub(super) struct Stragglers {
    /// How many invalidations are running. Ordered by the fences in this file.
    running: AtomicUsize,
    /// One for each of those, and vacant ones.
    rounds: Mutex<Vec<Option<Round>>>,
}

#[derive(Default)]
struct Round {
    hashes: Vec<u32>,
    is_last: bool,
}

/// One running invalidation.
pub(super) struct StragglerWatch<'s> {
    stragglers: &'s Stragglers,
    index: usize,
}

impl Stragglers {
    /// Must come before the first visit.
    pub fn watch(&self) -> StragglerWatch<'_> {
        let mut rounds = self.rounds.lock();
        let index = rounds.iter().position(Option::is_none).unwrap_or(rounds.len());
        if index == rounds.len() {
            rounds.push(None);
        }
        rounds[index] = Some(Round::default());
        self.running.fetch_add(1, Ordering::Relaxed);
        drop(rounds);
        // Pairs with the fence in `may_be_straggler`: either the load sees the count, or the visit
        // finds the load.
        fence(Ordering::SeqCst);
        StragglerWatch { stragglers: self, index }
    }

    /// False if some invalidation will not come back for it.
    #[cold]
    fn note(&self, hash: u32) -> bool {
        let lock = |_| self.rounds.try_lock().ok_or_else(spin_loop).ok();
        (0..TRIES).find_map(lock).is_some_and(|mut rounds| {
            rounds.iter_mut().flatten().all(|round| {
                let has_room = !round.is_last && round.hashes.len() < MOST_STRAGGLERS;
                round.hashes.extend(has_room.then_some(hash));
                has_room
            })
        })
    }
}

impl StragglerWatch<'_> {
    /// Begins another round, and returns the hashes of the loads that began during the one before.
    pub fn next_round(&self, is_last: bool) -> Vec<u32> {
        let mut hashes = {
            let mut rounds = self.stragglers.rounds.lock();
            let round = rounds[self.index].get_or_insert_default();
            round.is_last = is_last && !round.hashes.is_empty();
            take(&mut round.hashes)
        };
        hashes.sort_unstable();
        hashes.dedup();
        hashes
    }
}

impl Drop for StragglerWatch<'_> {
    fn drop(&mut self) {
        self.stragglers.rounds.lock()[self.index] = None;
        // Release: a load that sees the count fall also sees all that was invalidated.
        self.stragglers.running.fetch_sub(1, Ordering::Release);
    }
}

impl<K, V> Engine<K, V> {
    /// Must come between a load's claim and its first read of anything. Returns the tag generation.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn begin_reading(&self, hash: u32, flight: &Flight<V>) -> u64 {
        if self.may_be_straggler() && !self.stragglers.note(hash) {
            self.release(hash, flight, Release::Quietly);
        }
        self.tag_generation()
    }

    /// Whether an invalidation is visiting every key. Must come after the load's claim.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn may_be_straggler(&self) -> bool {
        // See `Stragglers::watch`.
        fence(Ordering::SeqCst);
        // Acquire: see the drop of `StragglerWatch`.
        self.stragglers.running.load(Ordering::Acquire) != 0
    }
}
