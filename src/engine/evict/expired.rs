//! Taking room from expired entries before any live one is evicted.
//!
//! The upkeep removes them only once a second. So writers that need room make *passes* over the
//! table's deadlines, each going on where the last one stopped, and only until it has found some.

use crate::engine::{Engine, RemovalCause, Writer};
use crate::raw::lock::{LockMode, SpinLock};
use crate::runtime::sync::{AtomicBool, AtomicU64, Ordering};
use crate::runtime::time::Nanos;

/// The time from the start of one pass to the next, for each million entries or part of one.
pub(super) const PAUSE: Nanos = 1_000_000;
/// The most steps that one eviction waits for. A step looks at about 40 entries.
const MAX_STEPS: usize = 512;

/// Mostly Relaxed: a race repeats part of a pass or puts it off, and the upkeep misses nothing.
pub(in crate::engine) struct ExpiredSearch {
    /// When the present pass began, or else when to think of the next.
    due_at: AtomicU64,
    is_under_way: AtomicBool,
    /// The hash that the pass has reached.
    position: SpinLock<u32>,
}

impl ExpiredSearch {
    pub fn new() -> Self {
        Self {
            due_at: AtomicU64::new(0),
            is_under_way: AtomicBool::new(false),
            position: SpinLock::new(0),
        }
    }

    /// Ask this before the budget, or a pass that ends between the two would have made room unseen.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn is_due(&self, now: Nanos) -> bool {
        // Acquire: pairs with the end of a pass, and so shows what that has charged.
        now >= self.due_at.load(Ordering::Acquire)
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
        if search.is_under_way.load(Ordering::Relaxed) {
            return true;
        }
        let earliest = self.table.earliest_deadline();
        // A write may bring an earlier deadline, so look again after a pause in any case.
        search.due_at.store(earliest.clamp(now, now + PAUSE), Ordering::Relaxed);
        if earliest <= now {
            search.is_under_way.store(true, Ordering::Relaxed);
        }
        earliest <= now
    }

    /// Removes a few expired entries and returns their weight, or 0 if it found none.
    pub(super) fn remove_expired(&self, writer: Writer<'_, K, V>, mode: LockMode) -> i64 {
        let (search, mut freed) = (&self.budget.expired, 0);
        if !self.may_hold_expired() {
            return 0;
        }
        // Held until the room is charged, so that the next writer sees it.
        let Some(mut position) = search.position.lock(mode) else { return 0 };
        for _ in 0..MAX_STEPS {
            if freed > 0 || !self.may_hold_expired() {
                break;
            }
            let now = self.clock.now();
            let next = writer.sweep_step(*position, 1, now, |found| {
                self.remove_if_expired(found, now, |found| {
                    writer.remove(found)?;
                    if !found.is_placeholder() {
                        let weight = i64::from(found.entry().weight());
                        self.charge_pins(Some(found.entry()), None);
                        self.budget.charge(-weight, -1);
                        self.announce_removal(writer, found, RemovalCause::Expired);
                        freed += weight;
                    }
                    Ok(())
                })
            });
            *position = next.unwrap_or(0);
            if next.is_none() {
                // A pass reads one deadline for every 40 entries, even if none has come.
                let pause = PAUSE * (self.len() as u64 / 1_000_000 + 1);
                let next_pass = search.due_at.load(Ordering::Relaxed) + pause;
                // Release: see `is_due`.
                search.due_at.store(next_pass, Ordering::Release);
                search.is_under_way.store(false, Ordering::Relaxed);
            }
        }
        freed
    }
}
