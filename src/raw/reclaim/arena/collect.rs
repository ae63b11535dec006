//! Freeing retired entries: a little after each full batch, whatever it takes when the backlog
//! is over its limit, and all that can be during the upkeep.

use std::time::{Duration, Instant};

use super::Arena;
use crate::raw::entry::Entry;
use crate::raw::reclaim::callback;
use crate::raw::reclaim::epoch::{GracePeriod, may_be_pinned};
use crate::raw::reclaim::stripe::StripeGuard;
use crate::runtime::sync::{CAN_SLEEP, frees_memory, sleep};

/// More than one, so that a backlog shrinks; few, so that no write is slow.
const BATCHES_A_WRITE: usize = 2;
/// A grace period is two advances of the epoch, if no thread is pinned for long.
const ROUNDS_BEFORE_SLEEPING: usize = 4;
/// Each advance delivers only a few signals, other caches' among them.
const ROUNDS_OF_UPKEEP: usize = if cfg!(herdless_loom) { 2 } else { 16 };

const SHORTEST_SLEEP: Duration = Duration::from_micros(20);
const LONGEST_SLEEP: Duration = Duration::from_millis(4);
/// With nothing freed for this long, the cause is no thread that merely lost its core.
const STALL: Duration = Duration::from_millis(250);

/// What a write does if it cannot bring the backlog under its limit at once.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::raw) enum Backpressure {
    Sleep,
    Skip,
}

impl<K, V> Arena<K, V> {
    /// Seals a full batch, and frees older ones. False if the backlog has not grown.
    pub(super) fn seal_and_recycle(&self, mut stripe: StripeGuard<'_, K, V>) -> bool {
        if stripe.mark_busy(&self.backlog) && frees_memory() {
            // Batches are smaller from now on, and idle stripes may have larger ones open.
            self.idle_stripes().for_each(|mut other| other.seal(&self.backlog));
        }
        if !frees_memory() || !stripe.has_full_batch(&self.backlog) {
            return false;
        }
        stripe.seal(&self.backlog);
        let queue = &mut stripe.sealed;
        match queue.uncovered() {
            Some(batch) if queue.is_worth_a_grace_period() || self.backlog.is_half_full() => {
                // SAFETY: the batch is sealed, and the period begins now.
                unsafe { queue.cover(batch, GracePeriod::start()) };
            }
            _ => queue.advance(),
        }
        if !callback::is_inside(self.address()) {
            self.recycle(&mut stripe, BATCHES_A_WRITE);
        }
        true
    }

    fn recycle(&self, stripe: &mut StripeGuard<'_, K, V>, batches: usize) {
        // SAFETY: the stripe is one of ours.
        let destroy = || unsafe { stripe.recycle(batches, &self.holds, &self.backlog) };
        callback::run(self.address(), None, destroy);
        stripe.share_spare_cells(&self.slabs);
    }

    /// One round over the idle stripes, which frees up to `batches` in each. True if any
    /// still has a batch that waits.
    fn collect(&self, batches: usize) -> bool {
        let (mut uncovered, mut has_waiting) = (Vec::new(), false);
        for mut stripe in self.idle_stripes() {
            stripe.seal(&self.backlog);
            stripe.sealed.advance();
            self.recycle(&mut stripe, batches);
            uncovered.extend(stripe.sealed.uncovered().map(|batch| (stripe.lock(), batch)));
            has_waiting |= !stripe.sealed.is_empty();
        }
        if !uncovered.is_empty() {
            let period = GracePeriod::start();
            for (lock, batch) in uncovered {
                if let Some(mut stripe) = lock.try_take() {
                    // SAFETY: this stripe gave us the number before the period began.
                    unsafe { stripe.sealed.cover(batch, period.clone()) };
                }
            }
        }
        has_waiting
    }

    /// What user code holds is in its thread's hands, and no wait would free it.
    fn excess(&self, sealed: u64) -> u64 {
        match self.backlog.excess(sealed) {
            0 => 0,
            excess => excess.saturating_sub(self.holds.cost()),
        }
    }

    /// A writer answers only for what was sealed before it came, so later ones cannot starve it.
    pub(super) fn keep_within_limit(&self, backpressure: Backpressure) {
        if !frees_memory() {
            return;
        }
        let sealed = self.backlog.sealed();
        if self.excess(sealed) == 0 {
            self.backlog.size_batches();
        } else if !callback::is_inside(self.address())
            && !self.collect_excess(sealed)
            && CAN_SLEEP
            && backpressure == Backpressure::Sleep
            && !may_be_pinned()
        {
            self.sleep_until_freed(sealed);
        }
    }

    /// Collects for as long as that helps. True if no excess is left.
    #[cold]
    fn collect_excess(&self, sealed: u64) -> bool {
        let (mut least, mut idle_rounds) = (self.excess(sealed), 0);
        while least > 0 && idle_rounds < ROUNDS_BEFORE_SLEEPING {
            self.collect(BATCHES_A_WRITE);
            let excess = self.excess(sealed);
            idle_rounds = if excess < least { 0 } else { idle_rounds + 1 };
            least = least.min(excess);
        }
        least == 0
    }

    /// The likely cause is a pinned thread that has lost its core, and sleeping gives it one.
    #[cold]
    fn sleep_until_freed(&self, sealed: u64) {
        let (mut freed, mut last_progress, mut attempts) =
            (self.backlog.freed(), Instant::now(), 0);
        while self.excess(sealed) > 0 && self.backlog.is_worth_a_wait(sealed) {
            self.backlog.stop_batching();
            let stalled_for = last_progress.elapsed();
            sleep((stalled_for / 4).clamp(SHORTEST_SLEEP, LONGEST_SLEEP));
            let has_failed = self.backlog.takes_turn(&mut attempts) && !self.collect_excess(sealed);
            if self.backlog.freed() != freed {
                (freed, last_progress) = (self.backlog.freed(), Instant::now());
            } else if has_failed && stalled_for >= STALL {
                self.backlog.give_up();
            }
        }
    }

    /// Destroys what idle writers left behind, and returns unused chunks.
    pub fn reclaim(&self) {
        if !frees_memory() || callback::is_inside(self.address()) {
            return;
        }
        for _ in 0..ROUNDS_OF_UPKEEP {
            if !self.collect(usize::MAX) {
                break;
            }
        }
        self.idle_stripes().for_each(|mut stripe| stripe.shrink(&self.slabs, &self.backlog));
        self.holds.shrink();
        for (slab, layout) in self.slabs.lock().iter_mut().zip(Entry::<K, V>::LAYOUTS) {
            // SAFETY: each slab has the cells of one size, and gets a cell once it is destroyed.
            unsafe { slab.trim(layout) };
        }
    }
}
