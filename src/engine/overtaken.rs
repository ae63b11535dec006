//! Loaders that still run after their key has moved on.
//!
//! A write, an invalidation, a mark or a takeover lets another load of the key begin, but cannot
//! stop the running loader. It lists that here first, so that the next load knows how many run.

use std::collections::HashMap;
use std::ptr;
use std::sync::Arc;

use super::Engine;
use super::striped::Striped;
use crate::raw::table::Found;
use crate::runtime::signal::Signal;
use crate::runtime::sync::{AtomicUsize, Ordering};
use crate::runtime::time::{Clock, Nanos};
use crate::value::flight::{Flight, Work};
use crate::value::history::{History, Mark, Streak};

/// How many of a key's loaders may run at once, not counting those whose lease has run out.
const LOADERS_PER_KEY: usize = 2;

/// A load that waits looks again after so long, since leases and pauses can be cut short.
const LONGEST_WAIT: Nanos = 50_000_000;

#[derive(Default)]
pub(super) struct OvertakenLoaders {
    /// How many are listed, by a few bits of the hash, so that other keys' loads need not look.
    /// Relaxed: a count rises before the CAS that overtakes the flight, and the next claim acquires that.
    counts: [AtomicUsize; 32],
    /// By hash. Keys that share one share their limit too.
    lists: Striped<HashMap<u32, Vec<OvertakenLoader>>>,
}

#[derive(Clone)]
struct OvertakenLoader {
    /// The flight's address. Its holder takes it off the list before letting go of it.
    flight: usize,
    id: u64,
    lease_end: Nanos,
    takeovers: u32,
    listed_at: Nanos,
    ended: Arc<Signal<()>>,
}

/// What a load has to wait for before its loader may begin: any of these loaders' ends, or the
/// time `until`.
pub(crate) struct Obstacle {
    pub ids: Vec<u64>,
    pub ends: Vec<Arc<Signal<()>>>,
    pub until: Nanos,
}

impl<K, V> Engine<K, V> {
    /// Must come before a CAS that gives the key the history `next`, or none. Each of its loads
    /// that is then no longer the one to wait for is listed, or stopped if it has not begun.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn before_overtaking(&self, found: Found<'_, K, V>, next: Option<&History<V>>) {
        for flight in found.live().flights() {
            let newest = next.and_then(|next| next.loads.last());
            if !newest.is_some_and(|newest| newest.is(flight) && newest.mark == Mark::None) {
                self.overtaken.stop_or_list(found.entry().hash(), flight, &self.clock);
            }
        }
    }

    /// Records that the flight's loader has returned, or will never run. Once for each flight.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn end_loader(&self, hash: u32, flight: &Flight<V>) {
        if flight.end() {
            self.overtaken.remove(hash, ptr::from_ref(flight).addr());
        }
    }

    /// Whether a key with this hash may have an [`Obstacle`].
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn has_overtaken_loaders(&self, hash: u32) -> bool {
        self.overtaken.count(hash).load(Ordering::Relaxed) > 0
    }

    /// `None` once the pause has ended, as it does early if the backend recovers.
    pub fn pause_as_obstacle(&self, pause: Streak) -> Option<Obstacle> {
        let end = Some(pause.end(self.backend_terms().recovered_at)).filter(|end| *end > 0)?;
        let now = self.clock.exact();
        let until = end.min(now + LONGEST_WAIT);
        (now < end).then(|| Obstacle { ids: Vec::new(), ends: Vec::new(), until })
    }

    /// What keeps the key's next loader from beginning. The key's loaders may hold so many
    /// `permits`. Those that hang count until they are written off, or a further lease has passed.
    /// By then their permits have gone to whoever needed them.
    pub fn obstacle(&self, hash: u32, permits: usize) -> Option<Obstacle> {
        if !self.has_overtaken_loaders(hash) {
            return None;
        }
        let mut running = Vec::new();
        self.overtaken
            .lists
            .for_each(|list| running.extend(list.get(&hash).into_iter().flatten().cloned()));
        let now = self.clock.exact();
        let terms = self.backend_terms();
        let (slow_load_time, written_off_before) =
            (self.slow_load_time(), self.written_off_before());
        let began = |it: &OvertakenLoader| {
            it.lease_end.saturating_sub(self.settings.lease_after(it.takeovers))
        };
        let lease_end = |it: &OvertakenLoader| {
            let end = it.lease_end.saturating_sub(terms.cut(it.lease_end, it.takeovers));
            end.max(began(it) + slow_load_time)
        };
        running.retain(|it| now < lease_end(it) || began(it) >= written_off_before);
        let lease_ends = running.iter().map(lease_end);
        let listed_at = running.iter().map(|it| it.listed_at);
        let written_off = lease_ends.clone().chain(listed_at).max()? + terms.first_lease();
        let lease_ends = lease_ends.filter(|end| now < *end);
        let until = if running.len() >= permits && now < written_off {
            written_off
        } else if lease_ends.clone().count() >= LOADERS_PER_KEY {
            lease_ends.min()?
        } else {
            return None;
        };
        let (ids, ends) = running.into_iter().map(|listed| (listed.id, listed.ended)).unzip();
        Some(Obstacle { ids, ends, until: until.min(now + LONGEST_WAIT) })
    }
}

impl OvertakenLoaders {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn count(&self, hash: u32) -> &AtomicUsize {
        &self.counts[(hash >> 27) as usize]
    }

    /// Waits for no lock.
    #[inline(never)]
    fn stop_or_list<V>(&self, hash: u32, flight: &Flight<V>, clock: &Clock) {
        if flight.work != Work::Loader || flight.has_ended() || flight.revoke_if_queued() {
            return;
        }
        let listed_at = clock.now();
        // The stripe is held from before the mark, so whoever sees the mark finds the record.
        self.lists.with_any(|list| {
            self.count(hash).fetch_add(1, Ordering::Relaxed);
            if flight.mark_listed() {
                let (lease_end, ended) = (flight.lease_end(), Arc::new(Signal::new()));
                let listed = OvertakenLoader {
                    flight: ptr::from_ref(flight).addr(),
                    id: flight.id,
                    lease_end,
                    takeovers: flight.takeovers,
                    listed_at,
                    ended,
                };
                list.entry(hash).or_default().push(listed);
            } else {
                self.count(hash).fetch_sub(1, Ordering::Relaxed);
            }
        });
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
impl Drop for OvertakenLoaders {
    fn drop(&mut self) {
        let mut running = Vec::new();
        self.lists.for_each(|list| running.extend(list.drain().flat_map(|(_, listed)| listed)));
        running.iter().for_each(|listed| _ = listed.ended.finish(()));
    }
}
