//! Taking room from expired entries before any live one is evicted.
//!
//! The upkeep removes them only once a second. So writers that need room make *passes* over the
//! table's deadlines, each going on where the last one stopped, and only until it has found some.

use super::LockMode;
use crate::engine::{Engine, RemovalCause, Writer};
use crate::runtime::sync::{AtomicU64, AtomicUsize, Ordering};
use crate::runtime::time::Nanos;

/// The time from the start of one pass to the next, for each million entries or part of one.
const PAUSE: Nanos = 1_000_000;
/// The most steps that one eviction waits for. A step looks at about 40 entries.
const MAX_STEPS: usize = 512;
const NO_PASS: usize = usize::MAX;

/// Relaxed throughout: a race repeats part of a pass or puts it off, and the upkeep misses nothing.
pub(in crate::engine) struct ExpiredSearch {
    /// When the present pass began, or else when to think of the next.
    due_at: AtomicU64,
    /// The shard that the pass has reached.
    shard: AtomicUsize,
}

impl ExpiredSearch {
    pub fn new() -> Self {
        Self { due_at: AtomicU64::new(0), shard: AtomicUsize::new(NO_PASS) }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn is_due(&self, now: Nanos) -> bool {
        now >= self.due_at.load(Ordering::Relaxed)
    }

    /// False if another writer has moved the pass on.
    fn advance(&self, from: usize, to: usize) -> bool {
        self.shard.compare_exchange(from, to, Ordering::Relaxed, Ordering::Relaxed).is_ok()
    }
}

impl<K, V> Engine<K, V> {
    /// Whether a pass is under way. Begins one if an entry may have expired since the last.
    #[inline]
    pub(super) fn may_hold_expired(&self) -> bool {
        let (search, now) = (&self.budget.expired, self.clock.now());
        if !search.is_due(now) {
            return false;
        }
        if search.shard.load(Ordering::Relaxed) != NO_PASS {
            return true;
        }
        let earliest = self.table.earliest_deadline();
        // A write may bring an earlier deadline, so look again after a pause in any case.
        search.due_at.store(earliest.clamp(now, now + PAUSE), Ordering::Relaxed);
        if earliest <= now {
            search.advance(NO_PASS, 0);
        }
        earliest <= now
    }

    /// Removes a few expired entries and returns their weight, or 0 if it found none.
    pub(super) fn remove_expired<'g>(&self, writer: Writer<'g, K, V>, lock_mode: LockMode) -> i64 {
        let search = &self.budget.expired;
        let (mut removed, mut freed) = (Vec::new(), 0);
        for _ in 0..MAX_STEPS {
            if freed > 0 || !self.may_hold_expired() {
                break;
            }
            let shard = search.shard.load(Ordering::Relaxed);
            if shard == NO_PASS {
                continue;
            }
            let Some(mut locked) = lock_mode.lock(writer, shard as u32) else { break };
            let (first, now) = (locked.extra().search_from, self.clock.now());
            let next = locked.sweep_group(first, now, |found| {
                self.remove_if_expired(found, now, |found| {
                    writer.remove(found)?;
                    removed.extend(Some(found).filter(|found| !found.is_placeholder()));
                    Ok(())
                })
            });
            locked.extra().search_from = next.unwrap_or(0);
            if next.is_none() {
                self.finish_shard(shard);
            }
            // Before the lock is released, so that the next writer sees the room.
            for found in &removed {
                let weight = i64::from(found.entry().weight());
                self.charge_pins(Some(found.entry()), None);
                self.budget.charge(-weight, -1);
                freed += weight;
            }
        }
        for found in removed {
            self.announce_removal(writer, found, RemovalCause::Expired);
        }
        freed
    }

    fn finish_shard(&self, shard: usize) {
        let search = &self.budget.expired;
        if shard + 1 < self.table.shard_count() {
            search.advance(shard, shard + 1);
        } else if search.advance(shard, NO_PASS) {
            // A pass reads one deadline for every 40 entries, even if none has come.
            let pause = PAUSE * (self.len() as u64 / 1_000_000 + 1);
            search.due_at.store(search.due_at.load(Ordering::Relaxed) + pause, Ordering::Relaxed);
        }
    }
}
