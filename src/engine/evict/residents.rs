//! The policy's view of the table.

use crate::engine::{Engine, Reader};
use crate::policy::{Access, Handle, Residents};
use crate::raw::entry::EntryRef;
use crate::raw::table::{Found, GhostSet, QuickLookup};
use crate::runtime::time::Nanos;

#[cfg_attr(not(debug_assertions), inline(always))]
pub(in crate::engine) fn handle<K, V>(entry: EntryRef<'_, K, V>) -> Handle {
    Handle { hash: entry.hash(), id: entry.id() }
}

#[cfg_attr(not(debug_assertions), inline(always))]
pub(in crate::engine) fn is_pinned<K, V>(entry: EntryRef<'_, K, V>) -> bool {
    entry.extras().is_some_and(|extras| extras.is_pinned)
}

/// `IS_PLAIN` is as [`Residents::IS_PLAIN`].
pub(super) struct Entries<'e, 'g, K, V, const IS_PLAIN: bool> {
    engine: &'e Engine<K, V>,
    reader: Reader<'g, K, V>,
}

pub(super) type PlainEntries<'e, 'g, K, V> = Entries<'e, 'g, K, V, true>;
pub(super) type AnyEntries<'e, 'g, K, V> = Entries<'e, 'g, K, V, false>;

impl<'e, 'g, K, V, const IS_PLAIN: bool> Entries<'e, 'g, K, V, IS_PLAIN> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn new(engine: &'e Engine<K, V>, reader: Reader<'g, K, V>) -> Self {
        Self { engine, reader }
    }
}

impl<'g, K, V, const IS_PLAIN: bool> Residents for Entries<'_, 'g, K, V, IS_PLAIN> {
    type Entry = Found<'g, K, V>;

    const IS_PLAIN: bool = IS_PLAIN;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn find(&mut self, handle: Handle) -> Option<Self::Entry> {
        if let QuickLookup::Candidate(likely) = self.reader.home(handle.hash).quick_lookup()
            && let Some(found) = likely.fresh_to_write()
            && self::handle(found.entry()) == handle
        {
            return Some(found);
        }
        search(self.reader, handle)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn access(&self, found: Self::Entry) -> Access {
        Access(found.entry().access())
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn set_access(&mut self, found: Self::Entry, access: Access) {
        found.entry().set_access(access.0);
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn weight(&self, found: Self::Entry) -> u32 {
        found.entry().weight()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn is_loading(&self, found: Self::Entry) -> bool {
        found.live().is_loading()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn is_pinned(&self, found: Self::Entry) -> bool {
        is_pinned(found.entry())
    }

    fn expires_at(&self, found: Self::Entry) -> Nanos {
        self.engine.end_of(found.live())
    }

    fn now(&self) -> Nanos {
        self.engine.clock.now()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn prefetch(&self, handle: Handle) {
        self.reader.home(handle.hash).prefetch();
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn prefetch_victim(&self, handle: Handle) {
        self.reader.home(handle.hash).prefetch_to_evict();
    }

    fn len(&self) -> u64 {
        self.engine.len() as u64
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn ghosts(&self, hash: u32) -> Option<&GhostSet> {
        self.reader.home(hash).ghosts()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn ghosts_for(&self, found: Self::Entry) -> &GhostSet {
        found.ghosts()
    }
}

#[inline(never)]
fn search<'g, K, V>(reader: Reader<'g, K, V>, handle: Handle) -> Option<Found<'g, K, V>> {
    reader.find(handle.hash, |live| live.entry().id() == handle.id && !live.is_placeholder())
}
