//! Lookups, which write nothing.

use std::ops::ControlFlow::{Break, Continue};

use super::Table;
use super::control::Fingerprint;
use super::generation::{Generation, SlotRef, SlotValue};
use crate::raw::entry::{EntryRef, Live, State};
use crate::raw::reclaim::{Pin, prefetch, prefetch_to_write};
use crate::runtime::sync::Ordering;

/// A table, and a pin that lasts for `'g`.
pub(crate) struct Reader<'g, K, V, L> {
    pub(super) table: &'g Table<K, V, L>,
}

impl<K, V, L> Clone for Reader<'_, K, V, L> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K, V, L> Copy for Reader<'_, K, V, L> {}

/// A key's current entry as it was seen, and the slot that leads to it.
pub(crate) struct Found<'g, K, V> {
    pub(super) live: Live<'g, K, V>,
    pub(super) slot: SlotRef<'g, K, V>,
}

impl<K, V> Clone for Found<'_, K, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K, V> Copy for Found<'_, K, V> {}

impl<'g, K, V> Found<'g, K, V> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn live(self) -> Live<'g, K, V> {
        self.live
    }

    /// As [`Reader::era`].
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn era(self) -> u16 {
        self.slot.generation.era.load(Ordering::Relaxed)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn entry(self) -> EntryRef<'g, K, V> {
        self.live.entry()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn state(self) -> State<'g, V> {
        self.live.state()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn is_placeholder(self) -> bool {
        self.live.is_placeholder()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn value(self) -> Option<&'g V> {
        self.live.value()
    }

    /// The same key as it is now, or `None` if it has been removed.
    pub fn again(self) -> Option<Self> {
        Some(Self { live: self.entry().resolve()?, slot: self.slot })
    }
}

/// What the likeliest slot alone tells about a hash.
pub(crate) enum QuickLookup<'g, K, V> {
    Candidate(Candidate<'g, K, V>),
    Absent,
    Unsure,
}

/// Probably the key's entry, though perhaps a replaced one.
pub(crate) struct Candidate<'g, K, V> {
    entry: EntryRef<'g, K, V>,
    slot: SlotRef<'g, K, V>,
}

impl<'g, K, V> Candidate<'g, K, V> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn entry(&self) -> EntryRef<'g, K, V> {
        self.entry
    }

    /// As [`Reader::era`].
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn era(&self) -> u16 {
        self.slot.generation.era.load(Ordering::Relaxed)
    }

    /// The key's current entry, or `None` if it was removed.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn resolve(&self) -> Option<Found<'g, K, V>> {
        Some(Found { live: self.entry.resolve()?, slot: self.slot })
    }

    /// The entry, if its state word is fresh, for a caller that will change it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn fresh_to_write(&self) -> Option<Found<'g, K, V>> {
        prefetch_to_write(self.entry.cell().as_ptr());
        Some(Found { live: self.entry.if_fresh()?, slot: self.slot })
    }
}

impl<'g, K, V, L> Reader<'g, K, V, L> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn new(table: &'g Table<K, V, L>, _pin: &'g Pin) -> Self {
        Self { table }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn generation(self, hash: u32) -> &'g Generation<K, V> {
        // SAFETY: a generation is retired only after it stops being current,
        // and we are pinned. Acquire pairs with the Release that made it current.
        unsafe { &*self.table.current(hash).load(Ordering::Acquire) }
    }

    /// What the slot holds now, and the entry that it links, frozen or not.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn load(
        self,
        slot: SlotRef<'g, K, V>,
    ) -> (SlotValue<K, V>, Option<EntryRef<'g, K, V>>) {
        let link = slot.load();
        // SAFETY: we are pinned, and an entry is retired only once no slot links it.
        (link, link.cell().map(|cell| unsafe { EntryRef::new(cell) }))
    }

    /// As `load`, but follows the chain to the key's current entry.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn resolve(
        self,
        slot: SlotRef<'g, K, V>,
    ) -> (SlotValue<K, V>, Option<Found<'g, K, V>>) {
        let (link, entry) = self.load(slot);
        (link, entry.and_then(EntryRef::resolve).map(|live| Found { live, slot }))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn quick_lookup(self, hash: u32) -> QuickLookup<'g, K, V> {
        let generation = self.generation(hash);
        let bucket = generation.home_bucket(hash);
        let control = bucket.control.load();
        let Some(lane) = control.matching(Fingerprint::of(hash)).next() else {
            return if control.has_overflowed() {
                QuickLookup::Unsure
            } else {
                QuickLookup::Absent
            };
        };
        let slot = &bucket.slots[lane];
        let Some(cell) = slot.load().unfrozen_cell() else { return QuickLookup::Unsure };
        // SAFETY: as in `load`.
        let entry = unsafe { EntryRef::new(cell) };
        QuickLookup::Candidate(Candidate { entry, slot: SlotRef { generation, slot } })
    }

    /// The live entry with this hash that `matches`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn find(
        self,
        hash: u32,
        mut matches: impl FnMut(Live<'g, K, V>) -> bool,
    ) -> Option<Found<'g, K, V>> {
        let mut generation = self.generation(hash);
        loop {
            let mut moved = false;
            let search = generation.probe(
                hash,
                #[cfg_attr(not(debug_assertions), inline(always))]
                |slot| {
                    let (link, found) = self.resolve(slot);
                    match found {
                        Some(found) if found.entry().hash() == hash && matches(found.live) => {
                            return Break(found);
                        }
                        _ => moved |= link.is_moved(),
                    }
                    Continue(())
                },
            );
            match search {
                Break(found) => return Some(found),
                Continue(()) if moved => generation = generation.next()?,
                Continue(()) => return None,
            }
        }
    }

    /// The era of the shard of `hash`, as [`show_era`](Self::show_era) left it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn era(self, hash: u32) -> u16 {
        self.generation(hash).era.load(Ordering::Relaxed)
    }

    /// Shows readers the era of the shard of `hash`. A resize may lose it, which costs only
    /// accuracy.
    #[inline]
    pub fn show_era(self, hash: u32, era: u16) {
        self.generation(hash).era.store(era, Ordering::Relaxed);
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn prefetch_bucket(self, hash: u32) {
        prefetch(self.generation(hash).home_bucket(hash));
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn prefetch_bucket_to_write(self, hash: u32) {
        prefetch_to_write(self.generation(hash).home_bucket(hash));
    }

    /// The buckets that a lookup visits, summed over a shard's entries and over
    /// its buckets as the home of a miss, each with the number of cases.
    #[cfg(feature = "internals")]
    pub fn probe_lengths(self, shard: u32) -> [(usize, usize); 2] {
        let generation = self.generation(shard);
        let buckets = generation.buckets();
        let (mut hits, mut misses) = ((0, 0), (0, buckets.len()));
        for index in 0..buckets.len() {
            for entry in generation.slots(index).filter_map(|slot| self.load(slot).1) {
                hits.0 +=
                    1 + (index + buckets.len() - generation.home(entry.hash())) % buckets.len();
                hits.1 += 1;
            }
            let onward = buckets[index..].iter().chain(&buckets[..index]);
            misses.0 += 1 + onward.take_while(|b| b.control.load().has_overflowed()).count();
        }
        [hits, misses]
    }
}
