//! Loaders that still run after their key has moved on.
//!
//! A write, an invalidation or a takeover takes a flight out of the state word, but cannot stop
//! its loader. It lists the flight here first, so that the key's next load knows how many run.

use std::collections::HashMap;
use std::ptr;
use std::sync::Arc;

use super::Engine;
use super::striped::Striped;
use crate::raw::entry::State;
use crate::raw::table::Found;
use crate::runtime::signal::Signal;
use crate::runtime::sync::{AtomicUsize, Ordering};
use crate::runtime::time::Nanos;
use crate::value::flight::Flight;

/// How many of a key's loaders may run at once, not counting those whose lease has run out.
const LOADERS_PER_KEY: usize = 2;

#[derive(Default)]
pub(super) struct SupersededLoads {
    /// How many are listed, by a few bits of the hash, so that other keys' loads need not look.
    /// Relaxed: a count rises before the CAS that supersedes the flight, and the next claim acquires that.
    counts: [AtomicUsize; 32],
    /// By hash. Keys that share one share their limit too.
    lists: Striped<HashMap<u32, Vec<SupersededLoad>>>,
}

#[derive(Clone)]
struct SupersededLoad {
    /// The flight's address. Its holder takes it off the list before letting go of it.
    flight: usize,
    lease_end: Nanos,
    ended: Arc<Signal<()>>,
}

/// What a load has to wait for before its loader may begin.
pub(crate) enum Obstacle {
    /// It has been superseded itself, and need not run at all.
    Superseded,
    /// Any of these loaders' ends, or the time `until`.
    Loaders { ends: Vec<Arc<Signal<()>>>, until: Nanos },
}

impl<K, V> Engine<K, V> {
    /// Must come before a CAS that takes a flight out of the word. Returns the flight if its
    /// loader will never run, so that the winner of the CAS has to tell its waiters.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn before_superseding<'g>(&self, found: Found<'g, K, V>) -> Option<&'g Flight<V>> {
        let State::Loading(flight) = found.state() else { return None };
        self.superseded.stop_or_list(found.entry().hash(), flight).then_some(flight)
    }

    /// Records that the flight's loader has returned, or will never run. Once for each flight.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn end_loader(&self, hash: u32, flight: &Flight<V>) {
        if flight.end() {
            self.superseded.remove(hash, ptr::from_ref(flight).addr());
        }
    }

    /// Whether a key with this hash may have an [`Obstacle`].
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn has_superseded_loads(&self, hash: u32) -> bool {
        self.superseded.count(hash).load(Ordering::Relaxed) > 0
    }

    /// Whether a superseded loader of another key is still running.
    pub fn others_are_superseded(&self, hash: u32) -> bool {
        let mut any = false;
        self.superseded.lists.for_each(|list| any |= list.keys().any(|other| *other != hash));
        any
    }

    /// What keeps the key's next loader, that of `own`, from beginning. The key's loaders may
    /// hold so many `permits`, those that hang included.
    pub fn obstacle(&self, hash: u32, own: Option<&Flight<V>>, permits: usize) -> Option<Obstacle> {
        if !self.has_superseded_loads(hash) {
            return None;
        }
        let mut running = Vec::new();
        self.superseded
            .lists
            .for_each(|list| running.extend(list.get(&hash).into_iter().flatten().cloned()));
        if own.is_some_and(|own| running.iter().any(|l| l.flight == ptr::from_ref(own).addr())) {
            return Some(Obstacle::Superseded);
        }
        let now = self.clock.exact();
        let lease_ends = running.iter().map(|listed| listed.lease_end).filter(|end| now < *end);
        let until = if running.len() >= permits {
            Nanos::MAX
        } else if lease_ends.clone().count() >= LOADERS_PER_KEY {
            lease_ends.min()?
        } else {
            return None;
        };
        Some(Obstacle::Loaders { ends: running.into_iter().map(|l| l.ended).collect(), until })
    }
}

impl SupersededLoads {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn count(&self, hash: u32) -> &AtomicUsize {
        &self.counts[(hash >> 27) as usize]
    }

    /// True if it stopped the flight. Waits for no lock.
    #[inline(never)]
    fn stop_or_list<V>(&self, hash: u32, flight: &Flight<V>) -> bool {
        if flight.is_manual || flight.has_ended() {
            return false;
        }
        if flight.revoke_if_queued() {
            return true;
        }
        // The stripe is held from before the mark, so whoever sees the mark finds the record.
        self.lists.with_any(|list| {
            self.count(hash).fetch_add(1, Ordering::Relaxed);
            if flight.mark_listed() {
                let (lease_end, ended) = (flight.lease_end(), Arc::new(Signal::new()));
                let listed =
                    SupersededLoad { flight: ptr::from_ref(flight).addr(), lease_end, ended };
                list.entry(hash).or_default().push(listed);
            } else {
                self.count(hash).fetch_sub(1, Ordering::Relaxed);
            }
        });
        false
    }

    #[cold]
    fn remove(&self, hash: u32, flight: usize) {
        let mut removed = None;
        self.lists.for_each(|list| {
            let Some(running) = list.get_mut(&hash) else { return };
            removed = running.extract_if(.., |l| l.flight == flight).last().or(removed.take());
            if running.is_empty() {
                list.remove(&hash);
            }
            if list.is_empty() {
                list.shrink_to_fit();
            }
        });
        if let Some(listed) = removed {
            self.count(hash).fetch_sub(1, Ordering::Relaxed);
            listed.ended.finish(());
        }
    }
}

/// Its loaders can no longer report their ends, so the loads that wait for them are woken now.
impl Drop for SupersededLoads {
    fn drop(&mut self) {
        let mut running = Vec::new();
        self.lists.for_each(|list| running.extend(list.drain().flat_map(|(_, listed)| listed)));
        running.iter().for_each(|listed| _ = listed.ended.finish(()));
    }
}
