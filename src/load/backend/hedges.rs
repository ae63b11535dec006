//! Which loads may be taken over when their lease runs out.
//!
//! A takeover is a second query, so it needs a sign that one would do better: a load that began
//! later has been answered promptly. It also spends from a budget of under a tenth of the loads. With no
//! sign or no budget, one takeover in each lease goes ahead, to find out.
//!
//! A takeover waits for no lock, so all of this is in atomics. Relaxed: none publishes anything.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::runtime::time::Nanos;

/// What a takeover costs. Each answer earns 1, up to `SAVINGS`.
const COST: u64 = 16;
const SAVINGS: u64 = 8 * COST;
/// What a takeover earns that is answered promptly, so that lost loads are all replaced soon.
const REWARD: u64 = 16 * COST;

#[derive(Default)]
pub(super) struct Hedges {
    budget: AtomicU64,
    /// When the newest load that was answered promptly began.
    newest_prompt: AtomicU64,
    /// Until then the backend counts as merely slow, since a load was answered after its lease.
    slow_until: AtomicU64,
    /// The times of the last few answers, or zero.
    load_times: [AtomicU64; 3],
    next_trial: AtomicU64,
}

impl Hedges {
    pub fn answered(&self, began: Nanos, now: Nanos, lease: Nanos) {
        let mut time = now.saturating_sub(began).max(1);
        if time <= lease / 2 {
            self.newest_prompt.fetch_max(began, Relaxed);
        } else if time > lease {
            self.slow_until.store(now + time, Relaxed);
            self.budget.fetch_min(SAVINGS, Relaxed);
        }
        self.load_times.iter().for_each(|older| time = older.swap(time, Relaxed));
        _ = self.budget.try_update(Relaxed, Relaxed, |left| (left < SAVINGS).then_some(left + 1));
    }

    pub fn takeover_answered(&self, began: Nanos, now: Nanos, lease: Nanos) {
        if now.saturating_sub(began) <= lease / 2 {
            self.newest_prompt.fetch_max(began, Relaxed);
            if now >= self.slow_until.load(Relaxed) {
                self.budget.fetch_add(REWARD, Relaxed);
            }
        }
    }

    /// A load that is younger is not late for a backend that is this slow. Zero until a few
    /// have been answered.
    pub fn least_age(&self) -> Nanos {
        let quickest = self.load_times.iter().map(|time| time.load(Relaxed)).min().unwrap_or(0);
        quickest.saturating_add(quickest / 2)
    }

    /// Whether the load that began then, and whose lease has run out, may be taken over now.
    pub fn allow(&self, began: Nanos, now: Nanos, lease: Nanos) -> bool {
        if now.saturating_sub(began) < self.least_age() {
            return false;
        }
        let has_sign = self.newest_prompt.load(Relaxed) > began;
        let spend = || self.budget.try_update(Relaxed, Relaxed, |left| left.checked_sub(COST));
        let postponed = |due| (due <= now).then_some(now + lease);
        (has_sign && spend().is_ok())
            || self.next_trial.try_update(Relaxed, Relaxed, postponed).is_ok()
    }
}
