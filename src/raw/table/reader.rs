//! Lookups. They write nothing, unless they meet a compaction or an unseen placeholder.

use std::ops::ControlFlow::{Break, Continue};

use super::directory::look_up;
use super::generation::{Generation, SlotRef, SlotValue};
use super::{GhostSet, Home, Table};
use crate::raw::entry::{EntryRef, Live, State};
use crate::raw::reclaim::Pin;
use crate::runtime::sync::Ordering;

/// A table, and a pin that lasts for `'g`.
pub(crate) struct Reader<'g, K, V> {
    pub(super) table: &'g Table<K, V>,
}

impl<K, V> Clone for Reader<'_, K, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K, V> Copy for Reader<'_, K, V> {}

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

    /// The ghosts of the entry's home bucket. This makes its shard's if there are none yet.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn ghosts(self) -> &'g GhostSet {
        // SAFETY: it was found under a pin.
        unsafe { Home::new(self.slot.generation, self.entry().hash()) }.ghosts_or_new()
    }

    /// The same key as it is now, or `None` if it has been removed.
    pub fn again(self) -> Option<Self> {
        Some(Self { live: self.entry().resolve()?, slot: self.slot })
    }
}

impl<'g, K, V> Reader<'g, K, V> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn new(table: &'g Table<K, V>, _pin: &'g Pin) -> Self {
        Self { table }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn generation(self, hash: u32) -> &'g Generation<K, V> {
        // SAFETY: a directory is retired only after it stops being current, and we are pinned.
        // Acquire pairs with the store that made it current.
        unsafe { look_up(self.table.current.load(Ordering::Acquire), hash) }
    }

    pub(super) fn is_current(self, generation: &Generation<K, V>) -> bool {
        std::ptr::eq(self.generation(generation.first_hash()), generation)
    }

    pub(super) fn shards(self) -> impl Iterator<Item = &'g Generation<K, V>> {
        std::iter::successors(Some(self.generation(0)), move |shard| {
            Some(self.generation(shard.first_hash_of(shard.buckets().len())?))
        })
    }

    /// What the slot holds now, and the entry that it links, frozen or not.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn load(
        self,
        slot: SlotRef<'g, K, V>,
    ) -> (SlotValue<K, V>, Option<EntryRef<'g, K, V>>) {
        let link = slot.load();
        let link = if link.is_compacting() { self.settle_link(slot) } else { link };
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
    pub fn home(self, hash: u32) -> Home<'g, K, V> {
        // SAFETY: we are pinned.
        unsafe { Home::new(self.generation(hash), hash) }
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
                Continue(()) if moved => generation = generation.next(hash)?,
                Continue(()) => return None,
            }
        }
    }

    /// The mean number of buckets that a hit visits, and that a miss does.
    #[cfg(feature = "internals")]
    pub fn probe_lengths(self) -> (f64, f64) {
        let (mut hits, mut misses) = ((0, 0), (0, 0));
        for generation in self.shards() {
            let buckets = generation.buckets();
            for index in 0..buckets.len() {
                for entry in generation.slots(index).filter_map(|slot| self.load(slot).1) {
                    let home = generation.home(entry.hash());
                    hits =
                        (hits.0 + 1 + (index + buckets.len() - home) % buckets.len(), hits.1 + 1);
                }
                let onward = buckets[index..].iter().chain(&buckets[..index]);
                let passed = onward.take_while(|b| b.control.load().has_overflowed()).count();
                misses = (misses.0 + 1 + passed, misses.1 + 1);
            }
        }
        (hits.0 as f64 / hits.1 as f64, misses.0 as f64 / misses.1 as f64)
    }
}
