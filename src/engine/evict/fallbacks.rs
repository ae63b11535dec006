//! Taking room from *fallbacks*, values that are kept only in case a load fails, or for their
//! next loader.
//!
//! While the backend is healthy they are worth less than any value that can be served. They can
//! stay for a long time, so no deadline leads to them. Writers that need room go round the table
//! instead, for as long as they keep finding some nearby, and otherwise look again after a pause.

// Outside the shim, and Relaxed: a race repeats a look or puts one off.
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use super::expired::PAUSE;
use super::residents::is_pinned;
use crate::engine::{Engine, Writer};
use crate::raw::entry::State;
use crate::raw::table::Found;
use crate::runtime::time::Nanos;

/// How many buckets one eviction looks at, which is about 30 entries.
const REACH: usize = 8;

pub(in crate::engine) struct FallbackSearch {
    /// Never, in a cache that has had no value with such a window.
    due_at: AtomicU64,
    /// The hash that the search has reached.
    position: AtomicU32,
}

impl FallbackSearch {
    pub fn new() -> Self {
        Self { due_at: Nanos::MAX.into(), position: Default::default() }
    }

    /// Says that a value has these two windows, and is `kept` for so long after them.
    #[inline]
    pub fn note_windows(&self, revalidate: Nanos, if_error: Nanos, kept: Nanos) {
        if (if_error > revalidate || kept > 0) && self.due_at.load(Ordering::Relaxed) == Nanos::MAX
        {
            self.due_at.store(0, Ordering::Relaxed);
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn is_due(&self, now: Nanos) -> bool {
        now >= self.due_at.load(Ordering::Relaxed)
    }
}

impl<K, V> Engine<K, V> {
    /// Removes a fallback, if one is near. The caller charges and announces it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn evict_fallback<'g>(&self, writer: Writer<'g, K, V>) -> Option<Found<'g, K, V>> {
        let now = self.clock.now();
        self.budget.fallbacks.is_due(now).then(|| self.search_fallback(writer, now))?
    }

    #[inline(never)]
    fn search_fallback<'g>(&self, writer: Writer<'g, K, V>, now: Nanos) -> Option<Found<'g, K, V>> {
        let search = &self.budget.fallbacks;
        let mut victim = None;
        if !self.is_backend_ailing() {
            let from = search.position.load(Ordering::Relaxed);
            let evict = |found| self.is_fallback(found, now) && writer.remove(found).is_ok();
            let next;
            (victim, next) = writer.find_nearby(from, REACH, evict);
            // Every admission reads this line.
            if next != from {
                search.position.store(next, Ordering::Relaxed);
            }
        }
        if victim.is_none() {
            search.due_at.store(now + PAUSE, Ordering::Relaxed);
        }
        victim
    }

    fn is_fallback(&self, found: Found<'_, K, V>, now: Nanos) -> bool {
        let is_idle = match found.state() {
            State::Fresh { until } => until <= now,
            // A key that is loading or failing may need its old value at any moment.
            State::History(history) => history.loads.is_empty() && history.retries.is_none(),
            State::FirstLoad(_) => false,
        };
        is_idle
            && !is_pinned(found.entry())
            && self.life(found.live()).is_some_and(|life| !life.may_revalidate(now))
    }
}
