//! Entries that user code may look at for as long as it likes, under no pin.

use std::ptr::NonNull;

use super::{Found, Reader, Table};
use crate::raw::entry::{Entry, with_rank};
use crate::raw::reclaim::EntryHold;

/// Keeps these entries allocated, and delays the freeing of no others.
pub(crate) struct HeldEntries<'t, K, V> {
    entries: Vec<HeldEntry<K, V>>,
    _hold: EntryHold<'t>,
}

/// An entry as it was when the hold began. Only ever lent, by its [`HeldEntries`].
pub(crate) struct HeldEntry<K, V> {
    cell: NonNull<Entry<K, V>>,
    key: NonNull<K>,
    value: Option<NonNull<V>>,
    hash: u32,
    id: u16,
    was_loading: bool,
}

impl<K, V> Table<K, V> {
    /// # Panics
    /// If an entry is of another table.
    pub fn hold(&self, entries: &[Found<'_, K, V>]) -> HeldEntries<'_, K, V> {
        entries.iter().for_each(|found| self.assert_owns(*found));
        let mut hold = self.arena.hold();
        hold.add(entries.iter().map(|found| found.entry()));
        let held = |found: &Found<'_, K, V>| HeldEntry {
            cell: found.entry().cell(),
            key: found.entry().key().into(),
            value: found.value().map(Into::into),
            hash: found.entry().hash(),
            id: found.entry().id(),
            was_loading: found.live().is_loading(),
        };
        HeldEntries { entries: entries.iter().map(held).collect(), _hold: hold }
    }
}

impl<K, V> HeldEntries<'_, K, V> {
    pub fn entries(&self) -> &[HeldEntry<K, V>] {
        &self.entries
    }
}

impl<K, V> HeldEntry<K, V> {
    pub fn key(&self) -> &K {
        // SAFETY: we are borrowed from the hold, and a key never changes.
        unsafe { self.key.as_ref() }
    }

    pub fn value(&self) -> Option<&V> {
        // SAFETY: as in `key`. A value never changes once there is one.
        self.value.map(|value| unsafe { value.as_ref() })
    }

    pub fn was_loading(&self) -> bool {
        self.was_loading
    }
}

impl<'g, K, V> Reader<'g, K, V> {
    /// The entry, if it is still its key's and has gained no value.
    pub fn find_unchanged(self, held: &HeldEntry<K, V>) -> Option<Found<'g, K, V>> {
        // The hold keeps the cell from being reused.
        self.find(held.hash, |live| {
            live.entry().cell() == held.cell && live.is_placeholder() == held.value.is_none()
        })
    }

    /// Adds to `entries` the one that has taken the place of `held`. Since ids repeat, it may
    /// add others too.
    pub fn find_successor(self, held: &HeldEntry<K, V>, entries: &mut Vec<Found<'g, K, V>>) {
        while let Some(found) = self.find(held.hash, |live| {
            let entry = live.entry();
            with_rank(entry.id(), Some(0)) == with_rank(held.id, Some(0))
                && entries.iter().all(|seen| seen.entry().cell() != entry.cell())
        }) {
            entries.push(found);
        }
    }
}
