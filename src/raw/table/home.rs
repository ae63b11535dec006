//! The bucket at which the search for a hash begins, and what lies beside it.

use std::marker::PhantomData;
use std::ptr;

use super::control::Fingerprint;
use super::generation::{Bucket, GROUP, Generation, SlotRef};
use super::{Found, GhostSet};
use crate::raw::entry::EntryRef;
use crate::raw::reclaim::{prefetch, prefetch_to_write};
use crate::runtime::sync::AtomicU64;

/// Worked out once for all the steps of a call that concern one hash.
pub(crate) struct Home<'g, K, V> {
    pub(super) generation: &'g Generation<K, V>,
    pub(super) bucket: &'g Bucket<K, V>,
    /// The bucket's.
    index: usize,
    pub(super) hash: u32,
    /// It leads to keys and values, so it must stay on its pin's thread.
    entries: PhantomData<EntryRef<'g, K, V>>,
}

impl<K, V> Clone for Home<'_, K, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K, V> Copy for Home<'_, K, V> {}

/// What the likeliest slot alone tells about a hash.
pub(crate) enum QuickLookup<T> {
    Candidate(T),
    Absent,
    Unsure,
}

/// Probably the key's entry, though perhaps a replaced one.
pub(crate) struct Candidate<'g, K, V> {
    entry: EntryRef<'g, K, V>,
    pub(super) home: Home<'g, K, V>,
    pub(super) lane: usize,
}

impl<'g, K, V> Home<'g, K, V> {
    /// # Safety
    /// `generation` was reached under a pin that lasts for `'g`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) unsafe fn new(generation: &'g Generation<K, V>, hash: u32) -> Self {
        let (index, bucket) = (generation.home(hash), generation.home_bucket(hash));
        Self { generation, bucket, index, hash, entries: PhantomData }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn slot(self, lane: usize) -> SlotRef<'g, K, V> {
        SlotRef { generation: self.generation, slot: &self.bucket.slots[lane] }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn quick_lookup(self) -> QuickLookup<Candidate<'g, K, V>> {
        let control = self.bucket.control.load();
        let Some(lane) = control.matching(Fingerprint::of(self.hash)).next() else {
            return match control.has_overflowed() {
                true => QuickLookup::Unsure,
                false => QuickLookup::Absent,
            };
        };
        let Some(cell) = self.slot(lane).load().unfrozen_cell() else { return QuickLookup::Unsure };
        // SAFETY: we are pinned, and an entry is retired only once no slot links it.
        let entry = unsafe { EntryRef::new(cell) };
        QuickLookup::Candidate(Candidate { entry, home: self, lane })
    }

    /// The bucket's ghosts, unless its shard has none yet.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn ghosts(self) -> Option<&'g GhostSet> {
        // SAFETY: there is a set for each bucket.
        self.generation.ghosts().map(|sets| unsafe { sets.get_unchecked(self.index) })
    }

    /// As `ghosts`, but makes the shard's if need be.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn ghosts_or_new(self) -> &'g GhostSet {
        self.ghosts().unwrap_or_else(|| &self.generation.new_ghosts()[self.index])
    }

    /// The deadline of the bucket's group.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn due(self) -> &'g AtomicU64 {
        // SAFETY: there is one for each group of buckets.
        unsafe { self.generation.due().get_unchecked(self.index / GROUP) }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn prefetch(self) {
        prefetch(self.bucket);
    }

    /// Starts to fetch what evicting a key of this home will write.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn prefetch_to_evict(self) {
        prefetch_to_write(self.bucket);
        self.ghosts().inspect(|set| prefetch_to_write(ptr::from_ref(*set)));
    }
}

impl<'g, K, V> Candidate<'g, K, V> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn entry(&self) -> EntryRef<'g, K, V> {
        self.entry
    }

    /// The key's current entry, or `None` if it was removed.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn resolve(&self) -> Option<Found<'g, K, V>> {
        Some(Found { live: self.entry.resolve()?, slot: self.home.slot(self.lane) })
    }

    /// The entry, if its state word is fresh, for a caller that will change it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn fresh_to_write(&self) -> Option<Found<'g, K, V>> {
        prefetch_to_write(self.entry.cell().as_ptr());
        Some(Found { live: self.entry.if_fresh()?, slot: self.home.slot(self.lane) })
    }
}
