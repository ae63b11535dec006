//! Invalidation by tag: an index of the entries that carry each tag, and a log for the loads
//! in flight, whose tags nobody knows yet.
//!
//! The end of each invalidation is a new *generation*. A load notes the generation when its loader
//! begins. Its result is not stored if the log shows a later one for any of its tags, or if one is
//! being invalidated: the loader may have read a value that had yet to go.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;
use std::sync::{Arc, Weak};

use super::striped::Striped;
use super::write::WriteAttempt;
use super::{Engine, RemovalCause, Writer};
use crate::raw::entry::Live;
use crate::runtime::housekeeper::note_progress;
use crate::runtime::sync::{AtomicU64, AtomicUsize, Mutex, Ordering, fence};
use crate::runtime::time::Nanos;
use crate::value::lifetime::{Stamp, Tags};

/// The log remembers at least so many different tags, for at least so long. A tagged load that
/// outlasts it is not stored, as if one of its tags had been invalidated.
const LOGGED_TAGS: usize = 200_000;
const LOGGED_FOR: Nanos = 600_000_000_000;
/// How many entries an invalidation removes under one pin.
const REMOVALS_PER_PIN: usize = 64;
/// The members of entries that have gone are purged in steps of this many, so that no call is
/// held up for long. Writers take a step for every half as many that they add.
const PURGE_STEP: usize = 128;
/// The upkeep goes through an index once in so many rounds, and faster while it finds much.
const UPKEEPS_PER_PURGE: usize = 60;

#[derive(Default)]
pub(crate) struct TagIndex {
    /// Written under the log's lock. Ordered by the fences in this file, and Relaxed otherwise:
    /// see `tag_generation`.
    generation: AtomicU64,
    /// How many invalidations are running. Written under the same lock.
    running: AtomicUsize,
    log: Mutex<Option<Box<InvalidationLog>>>,
    index: Striped<IndexStripe>,
    /// Tags are known by their hashes. A collision can only remove too much.
    hasher: ahash::RandomState,
}

#[derive(Default)]
struct InvalidationLog {
    /// The latest generation of each tag's hash, in a newer and an older half.
    halves: [HashMap<u64, u64, ahash::RandomState>; 2],
    /// The hashes of the tags that are being invalidated.
    running: Vec<u64>,
    /// When the newer half was begun, and the generation then.
    turned_at: (Nanos, u64),
    /// Invalidations up to this generation may have been forgotten.
    forgotten: u64,
}

impl InvalidationLog {
    fn turn(&mut self, now: Nanos, generation: u64) {
        self.halves = [HashMap::default(), std::mem::take(&mut self.halves[0])];
        self.forgotten = std::mem::replace(&mut self.turned_at, (now, generation)).1;
    }
}

/// A tag's hash, and a serial number.
type MemberKey = (u64, u64);

#[derive(Default)]
struct IndexStripe {
    /// A tree, since that grows a node at a time where a hash map or a list is copied whole.
    members: BTreeMap<MemberKey, TaggedEntry>,
    serial: u64,
    /// Where the next step of the purge begins.
    purge_from: MemberKey,
}

impl IndexStripe {
    fn add(&mut self, tag_hash: u64, member: TaggedEntry) {
        self.serial += 1;
        self.members.insert((tag_hash, self.serial), member);
        if self.serial.is_multiple_of(PURGE_STEP as u64 / 2) {
            self.purge_step();
        }
    }

    /// Returns how many it removed.
    fn purge_step(&mut self) -> usize {
        let next = self.members.range(self.purge_from..).nth(PURGE_STEP).map(|(key, _)| *key);
        let step =
            (Bound::Included(self.purge_from), next.map_or(Bound::Unbounded, Bound::Excluded));
        self.purge_from = next.unwrap_or_default();
        self.members.extract_if(step, |_, member| !member.is_alive()).count()
    }
}

struct TaggedEntry {
    hash: u32,
    /// The load that is publishing the entry, or 0.
    flight: u64,
    /// Each entry has tags of its own, so this dies with the entry.
    tags: Weak<Tags>,
}

impl TaggedEntry {
    fn is_alive(&self) -> bool {
        self.tags.strong_count() > 0
    }
}

#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) fn stamp_tags(stamp: &Stamp) -> Option<&Arc<Tags>> {
    stamp.tail.as_ref()?.1.as_ref()?.tags.as_ref()
}

/// An invalidation that is running. Dropping it logs its generation.
struct TagInvalidation<'t> {
    index: &'t TagIndex,
    hash: u64,
    now: Nanos,
}

impl Drop for TagInvalidation<'_> {
    fn drop(&mut self) {
        let Self { index, hash, now } = *self;
        let Some(log) = &mut *index.log.lock() else { return };
        let generation = index.generation.load(Ordering::Relaxed);
        if log.halves[0].len() >= LOGGED_TAGS {
            log.turn(now, generation);
        }
        log.halves[0].insert(hash, generation + 1);
        log.running.extract_if(.., |running| *running == hash).next();
        // Release: see `tag_generation`.
        index.generation.store(generation + 1, Ordering::Release);
        // Release: see `invalidated_since`.
        index.running.store(log.running.len(), Ordering::Release);
    }
}

impl TagIndex {
    fn begin_invalidation(&self, tag: &str, now: Nanos) -> TagInvalidation<'_> {
        let mut log = self.log.lock();
        let log = log.get_or_insert_with(|| {
            Box::new(InvalidationLog { turned_at: (now, 0), ..InvalidationLog::default() })
        });
        let hash = self.hasher.hash_one(tag);
        log.running.push(hash);
        self.running.store(log.running.len(), Ordering::Relaxed);
        TagInvalidation { index: self, hash, now }
    }

    /// Whether any of `tags` is being invalidated, or has been after `generation`.
    pub fn invalidated_since(&self, tags: &Tags, generation: u64) -> bool {
        // Pairs with the fence in `invalidate_tag`: either it finds the member that the caller
        // has added, or we see that it has begun.
        fence(Ordering::SeqCst);
        // Acquire: an invalidation that has ended has raised the generation.
        if self.running.load(Ordering::Acquire) == 0
            && self.generation.load(Ordering::Relaxed) == generation
        {
            return false;
        }
        self.log.lock().as_ref().is_some_and(|log| {
            let is_outdated = |hash| {
                let latest = log.halves.iter().find_map(|half| half.get(&hash));
                log.running.contains(&hash) || latest.is_some_and(|&at| at > generation)
            };
            generation < log.forgotten
                || tags.iter().map(|tag| self.hasher.hash_one(&**tag)).any(is_outdated)
        })
    }

    #[inline(never)]
    pub(super) fn add(&self, hash: u32, flight: u64, tags: &Arc<Tags>) {
        self.index.with_any(|index| {
            for tag in tags.iter() {
                let member = TaggedEntry { hash, flight, tags: Arc::downgrade(tags) };
                index.add(self.hasher.hash_one(&**tag), member);
            }
        });
    }

    /// Drops the members of entries that have gone, and what is old in the log.
    pub fn maintain(&self, now: Nanos) {
        if let Some(log) = &mut *self.log.lock()
            && now >= log.turned_at.0 + LOGGED_FOR
        {
            log.turn(now, self.generation.load(Ordering::Relaxed));
        }
        // The lock is let go between the steps, for an invalidation that may be waiting.
        let (mut step, mut has_more) = (0, true);
        while std::mem::take(&mut has_more) {
            note_progress();
            self.index.for_each(|index| {
                let steps = index.members.len().div_ceil(PURGE_STEP * UPKEEPS_PER_PURGE);
                has_more |= index.purge_step() > PURGE_STEP / 4 || step + 1 < steps;
            });
            step += 1;
        }
    }
}

impl<K, V> Engine<K, V> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn tag_generation(&self) -> u64 {
        // Acquire: a loader that notes a generation sees what its invalidations were for.
        self.tags.generation.load(Ordering::Acquire)
    }

    /// Must come before the entry is stored. Does nothing the second time for an attempt.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn index_tags(&self, stamp: &Stamp, flight: u64, attempt: &mut WriteAttempt<V>) {
        if let Some(tags) = stamp_tags(stamp)
            && std::mem::replace(&mut attempt.indexed, Arc::downgrade(tags)).as_ptr()
                != Arc::as_ptr(tags)
        {
            self.tags.add(attempt.hash, flight, tags);
        }
    }

    pub fn invalidate_tag(&self, tag: &str) {
        self.restores.before_tag_change(tag);
        let tag_hash = self.tags.hasher.hash_one(tag);
        let _running = self.tags.begin_invalidation(tag, self.clock.now());
        // See `invalidated_since`.
        fence(Ordering::SeqCst);

        let mut members = Vec::new();
        // The pin keeps alive the member of an entry that is replaced meanwhile, since that of
        // its successor may go into a stripe that we have passed.
        let pinned = self.table.pin();
        self.tags.index.for_each(|index| {
            let is_dead = |_: &MemberKey, member: &mut TaggedEntry| {
                let is_alive = member.is_alive();
                members.extend(is_alive.then_some((member.hash, member.flight)));
                !is_alive
            };
            index.members.extract_if((tag_hash, 0)..=(tag_hash, u64::MAX), is_dead).for_each(drop);
        });
        drop(pinned);
        for some in members.chunks(REMOVALS_PER_PIN) {
            self.table.write(|writer| {
                some.iter()
                    .for_each(|&(hash, flight)| self.remove_member(writer, tag, hash, flight));
            });
        }
    }

    /// Removes the entries with this hash and tag, and stops the load that is about to store one.
    /// It goes on after the first, which may be another key's.
    fn remove_member(&self, writer: Writer<'_, K, V>, tag: &str, hash: u32, flight: u64) {
        let has_tag = |live: Live<'_, K, V>| {
            let tags = live.entry().extras().and_then(|extras| extras.tags.as_deref());
            let history = self.history(live);
            let of_finding = history.finding().and_then(|finding| finding.tags.as_deref());
            tags.into_iter().chain(of_finding).flatten().any(|own| **own == *tag)
        };
        let is_publishing = |live: Live<'_, K, V>| live.flights().any(|load| load.id == flight);
        while let Some(found) = writer.find(hash, |live| has_tag(live) || is_publishing(live)) {
            let _ = if has_tag(found.live()) {
                self.discard(writer, found, RemovalCause::Invalidated)
            } else {
                let history = self.history(found.live());
                let others = history.loads.iter().filter(|load| load.flight.id != flight);
                self.rewrite(writer, found, history.with_loads(others.cloned()))
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn members(index: &TagIndex) -> usize {
        let mut count = 0;
        index.index.for_each(|stripe| count += stripe.members.len());
        count
    }

    #[test]
    fn the_index_follows_the_live_entries_whether_or_not_they_share_a_tag() {
        const LIVE: usize = 2_000;
        for different_tags in [1, 7, u32::MAX] {
            let (index, mut live) = (TagIndex::default(), std::collections::VecDeque::new());
            for key in 0..30_000 {
                let tags = Arc::new(vec![(key % different_tags).to_string().into()]);
                index.add(key, 0, &tags);
                live.push_back(tags);
                live.drain(..live.len().saturating_sub(LIVE));
                assert!((live.len()..3 * LIVE).contains(&members(&index)));
            }
            live.clear();
            (0..2).for_each(|_| index.maintain(0));
            assert_eq!(members(&index), 0);
        }
    }
}
