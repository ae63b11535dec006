//! Freeing retired entries: one for each write, whatever it takes when the backlog is over its
//! limit, and all that can be during the upkeep.

use std::time::{Duration, Instant};

use super::Arena;
use crate::raw::entry::Entry;
use crate::raw::reclaim::callback;
use crate::raw::reclaim::stripe::Stripe;
use crate::runtime::sync::{CAN_SLEEP, frees_memory};

/// A stripe with more safe batches than this destroys one at once, so that a backlog shrinks.
const SAFE_BATCHES_KEPT: usize = 2;
/// Few, so that no write is slow.
const BATCHES_A_ROUND: usize = 2;
/// A pinned thread that is running has left its pin by then.
const ROUNDS_BEFORE_WAITING: usize = if cfg!(herdless_loom) { 1 } else { 4 };
const ROUNDS_OF_UPKEEP: usize = if cfg!(herdless_loom) { 1 } else { 16 };

const SHORTEST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(4);
/// With nothing freed for this long, the cause is no thread that merely lost its core.
const STALL: Duration = Duration::from_millis(250);

/// One call's wait for retired entries to be freed.
#[derive(Default)]
pub(crate) struct MemoryWait(Option<Progress>);

struct Progress {
    /// A call answers only for what was sealed before it came, so later ones cannot starve it.
    sealed: u64,
    freed: u64,
    last_freed_at: Instant,
    attempts: u64,
}

impl<K, V> Arena<K, V> {
    /// Seals a full batch, and starts on an older one. False if the backlog has not grown.
    pub(super) fn seal_and_recycle(&self, stripe: &mut Stripe<K, V>) -> bool {
        if stripe.mark_busy(&self.backlog) && frees_memory() {
            // Batches are smaller from now on, and idle stripes may have larger ones open.
            self.seal_idle_stripes();
            // So that the thread's first hit has nothing to allocate.
            drop(self.pin());
        }
        if !frees_memory() || !stripe.has_full_batch(&self.backlog) {
            return false;
        }
        stripe.seal(&self.epochs, &self.backlog);
        if stripe.safe_batches(&self.epochs) == 0 {
            self.advance();
        }
        if !callback::is_inside(self.address()) {
            let at_once = usize::from(stripe.safe_batches(&self.epochs) > SAFE_BATCHES_KEPT);
            self.recycle(stripe, at_once);
        }
        true
    }

    pub(super) fn advance(&self) {
        let oldest_pin = |epoch| {
            let oldest_view = self.views.get().map_or(epoch, |views| views.oldest(epoch));
            oldest_view.min(self.readers.oldest_pin()).min(self.stripes.oldest_pin())
        };
        // SAFETY: those are all the pins of this arena.
        unsafe { self.epochs.advance(oldest_pin) };
    }

    /// Destroys up to `batches` safe batches, and leaves the next to the writes that follow.
    fn recycle(&self, stripe: &mut Stripe<K, V>, batches: usize) {
        // SAFETY: the stripe is one of ours.
        let destroy =
            || unsafe { stripe.recycle(batches, &self.epochs, &self.holds, &self.backlog) };
        callback::run(self.address(), None, destroy);
        stripe.share_spare_cells(&self.slabs);
    }

    /// Destroys one entry of a safe batch. The allocator then has that entry's memory at hand for
    /// the next write, where a whole batch at once would overflow its caches.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn destroy_one(&self, stripe: &mut Stripe<K, V>) {
        if stripe.has_dying() && !callback::is_inside(self.address()) {
            callback::run(self.address(), None, || stripe.destroy_one(&self.backlog));
        }
    }

    fn seal_idle_stripes(&self) {
        self.stripes.visit().for_each(|mut visit| visit.taken.seal(&self.epochs, &self.backlog));
    }

    /// One round over the idle stripes, which destroys about `batches` in each. True if any still
    /// has a batch that waits.
    fn collect(&self, batches: usize) -> bool {
        self.seal_idle_stripes();
        self.advance();
        self.stripes.visit().fold(false, |has_waiting, mut visit| {
            self.recycle(&mut visit.taken, batches);
            has_waiting | visit.taken.has_sealed()
        })
    }

    /// What user code holds is in its thread's hands, and no wait would free it.
    fn excess(&self, sealed: u64) -> u64 {
        match self.backlog.excess(sealed) {
            0 => 0,
            excess => excess.saturating_sub(self.holds.cost()),
        }
    }

    fn is_worth_a_wait(&self, sealed: u64) -> bool {
        self.excess(sealed) > 0 && self.backlog.is_worth_a_wait(sealed)
    }

    /// Tells the calls that add a value whether to wait.
    fn show_pressure(&self) {
        // Again after a change, which may have undone another thread's later one.
        while self.backlog.set_over_limit(self.is_worth_a_wait(self.backlog.sealed())) {}
    }

    /// Frees what it can of a backlog that is over its limit, and never waits.
    pub(super) fn keep_within_limit(&self) {
        if !frees_memory() {
            return;
        }
        self.show_pressure();
        let sealed = self.backlog.sealed();
        if self.excess(sealed) > 0 && !callback::is_inside(self.address()) {
            self.collect_excess(sealed);
        }
    }

    /// Collects for as long as that helps. True if no excess is left.
    #[cold]
    fn collect_excess(&self, sealed: u64) -> bool {
        let (mut least, mut idle_rounds) = (self.excess(sealed), 0);
        while least > 0 && idle_rounds < ROUNDS_BEFORE_WAITING {
            self.collect(BATCHES_A_ROUND);
            let excess = self.excess(sealed);
            idle_rounds = if excess < least { 0 } else { idle_rounds + 1 };
            least = least.min(excess);
        }
        self.show_pressure();
        least == 0
    }

    /// Whether a call that adds a value should ask `next_pause`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn is_over_limit(&self) -> bool {
        self.backlog.is_over_limit()
    }

    /// How long the caller should sleep or yield before it asks again, or `None` if it may go on.
    /// The likely cause is a pinned thread that has lost its core, and a pause gives it one.
    #[cold]
    pub fn next_pause(&self, wait: &mut MemoryWait) -> Option<Duration> {
        if !CAN_SLEEP || self.may_wait_for_this_thread() {
            return None;
        }
        let progress = wait.0.get_or_insert_with(|| Progress {
            sealed: self.backlog.sealed(),
            freed: self.backlog.freed(),
            last_freed_at: Instant::now(),
            attempts: 0,
        });
        // Before the attempt, so that time spent off the core never ends a wait untried.
        let mut stalled_for = progress.last_freed_at.elapsed();
        let has_failed = self.backlog.takes_turn(&mut progress.attempts)
            && !self.collect_excess(progress.sealed);
        if self.backlog.freed() != progress.freed {
            (progress.freed, progress.last_freed_at) = (self.backlog.freed(), Instant::now());
            stalled_for = Duration::ZERO;
        } else if has_failed && stalled_for >= STALL {
            self.backlog.give_up();
        }
        self.show_pressure();
        let pause = (stalled_for / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        self.is_worth_a_wait(progress.sealed).then_some(pause)
    }

    pub(super) fn may_wait_for_this_thread(&self) -> bool {
        callback::is_inside(self.address())
            || self.readers.is_any_pinned_by_this_thread()
            || self.stripes.is_any_pinned_by_this_thread()
            || self.views.get().is_some_and(|views| views.is_open_on_this_thread())
    }

    /// Destroys what idle writers left behind, closes the idle slots and returns unused chunks.
    pub fn reclaim(&self) {
        if !frees_memory() || callback::is_inside(self.address()) {
            return;
        }
        for _ in 0..ROUNDS_OF_UPKEEP {
            if !self.collect(usize::MAX) {
                break;
            }
        }
        self.show_pressure();
        for mut visit in self.stripes.visit() {
            if visit.taken.shrink(&self.slabs, &self.backlog) {
                visit.close();
            }
        }
        self.readers.visit().for_each(|visit| visit.close());
        self.views.get().inspect(|views| views.close_idle());
        self.holds.shrink();
        self.end_compaction();
        for (slab, layout) in self.slabs.lock().iter_mut().zip(Entry::<K, V>::LAYOUTS) {
            // SAFETY: each slab has the cells of one size, and gets a cell once it is destroyed.
            unsafe { slab.trim(layout) };
        }
    }
}
