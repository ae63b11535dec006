//! Visiting every entry, a few to a pin.
//!
//! A scan goes in the order of the hashes. That order is the same in every generation, so a resize
//! between two steps neither hides an entry nor shows it twice.

use super::generation::Generation;
use super::{Found, Reader, Table};
use crate::runtime::sync::wait_until;

/// How far a scan has come.
pub(crate) struct Cursor {
    /// The lowest hash that the steps have not covered, if there is one.
    next: Option<u32>,
}

impl Default for Cursor {
    fn default() -> Self {
        Self { next: Some(0) }
    }
}

/// How many of `parts` buckets or groups one step takes. A small share, since a listener or
/// predicate may keep a step's values from being freed.
pub(super) fn step_len(parts: usize) -> usize {
    (parts / 64).clamp(1, 16)
}

impl<K, V> Table<K, V> {
    pub fn is_scanned(&self, cursor: &Cursor) -> bool {
        cursor.next.is_none()
    }
}

impl<'g, K, V> Reader<'g, K, V> {
    /// The live entries of the next few buckets, or `None` if the scan is over. A key that is
    /// there throughout the scan is listed exactly once, and any other at most once.
    ///
    /// Waits for a resize.
    pub fn scan_step(self, cursor: &mut Cursor) -> Option<Vec<Found<'g, K, V>>> {
        let from = cursor.next?;
        loop {
            let generation = self.generation(from);
            let (first, len) = (generation.home(from), generation.buckets().len());
            let end = len.min(first + step_len(len));
            let Some(mut entries) = self.entries_at_home(generation, from, end) else {
                wait_until(|| !self.is_current(generation));
                continue;
            };
            cursor.next = generation.first_hash_of(end);
            // A key that left and came back may have been met twice. Its first entry is gone now.
            entries.retain_mut(|found| found.again().map(|now| *found = now).is_some());
            return Some(entries);
        }
    }

    /// The first entry that `matches` in so many `buckets`, from the home of the hash `from` on, and
    /// a hash from which to go on. Unlike a scan it never waits, and may miss entries.
    pub fn find_nearby(
        self,
        mut from: u32,
        buckets: usize,
        mut matches: impl FnMut(Found<'g, K, V>) -> bool,
    ) -> (Option<Found<'g, K, V>>, u32) {
        for _ in 0..buckets {
            let generation = self.generation(from);
            let bucket = generation.home(from);
            let mut entries = generation.slots(bucket).filter_map(|slot| self.resolve(slot).1);
            if let Some(found) = entries.find(|&found| matches(found)) {
                return (Some(found), from);
            }
            from = generation.first_hash_of(bucket + 1).unwrap_or(0);
        }
        (None, from)
    }

    /// The entries with a hash of `from` or more whose home is before the bucket `end`. `None` if
    /// a slot has moved.
    fn entries_at_home(
        self,
        generation: &'g Generation<K, V>,
        from: u32,
        end: usize,
    ) -> Option<Vec<Found<'g, K, V>>> {
        let mut entries = Vec::new();
        for slot in generation.slots_for(generation.home(from)..end) {
            let (link, found) = self.resolve(slot);
            if link.is_moved() {
                return None;
            }
            let is_covered = |hash| hash >= from && generation.home(hash) < end;
            entries.extend(found.filter(|found| is_covered(found.entry().hash())));
        }
        Some(entries)
    }
}
