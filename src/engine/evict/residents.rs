//! The policy's view of the table.

use crate::engine::Reader;
use crate::policy::{Access, Handle, Residents};
use crate::raw::entry::{EntryRef, State};
use crate::raw::table::{Found, Glance};

#[inline(always)]
pub(in crate::engine) fn handle<K, V>(entry: EntryRef<'_, K, V>) -> Handle {
    Handle { hash: entry.hash(), id: entry.id() }
}

#[inline(always)]
pub(super) fn is_pinned<K, V>(entry: EntryRef<'_, K, V>) -> bool {
    entry.extras().is_some_and(|extras| extras.is_pinned)
}

/// `IS_PLAIN` is as [`Residents::IS_PLAIN`].
pub(super) struct Entries<'g, K, V, const IS_PLAIN: bool>(Reader<'g, K, V>);

pub(super) type PlainEntries<'g, K, V> = Entries<'g, K, V, true>;
pub(super) type AnyEntries<'g, K, V> = Entries<'g, K, V, false>;

impl<'g, K, V, const IS_PLAIN: bool> Entries<'g, K, V, IS_PLAIN> {
    #[inline(always)]
    pub fn new(reader: Reader<'g, K, V>) -> Self {
        Self(reader)
    }
}

impl<'g, K, V, const IS_PLAIN: bool> Residents for Entries<'g, K, V, IS_PLAIN> {
    type Entry = Found<'g, K, V>;

    const IS_PLAIN: bool = IS_PLAIN;

    #[inline(always)]
    fn find(&mut self, handle: Handle) -> Option<Self::Entry> {
        self.find_fresh(handle).or_else(|| search(self.0, handle))
    }

    #[inline(always)]
    fn find_fresh(&mut self, handle: Handle) -> Option<Self::Entry> {
        let Glance::Candidate(likely) = self.0.glance(handle.hash) else { return None };
        likely.fresh_to_write().filter(|found| self::handle(found.entry()) == handle)
    }

    #[inline(always)]
    fn access(&self, found: Self::Entry) -> Access {
        Access(found.entry().access())
    }

    #[inline(always)]
    fn set_access(&mut self, found: Self::Entry, access: Access) {
        found.entry().set_access(access.0);
    }

    #[inline(always)]
    fn weight(&self, found: Self::Entry) -> u32 {
        found.entry().weight()
    }

    #[inline(always)]
    fn is_loading(&self, found: Self::Entry) -> bool {
        matches!(found.state(), State::Loading(_))
    }

    #[inline(always)]
    fn is_pinned(&self, found: Self::Entry) -> bool {
        is_pinned(found.entry())
    }

    #[inline(always)]
    fn prefetch(&self, handle: Handle) {
        self.0.prefetch_bucket(handle.hash);
    }
}

#[inline(never)]
fn search<'g, K, V>(reader: Reader<'g, K, V>, handle: Handle) -> Option<Found<'g, K, V>> {
    reader.find(handle.hash, |live| live.entry().id() == handle.id && !live.is_placeholder())
}
