//! What most overwrites and evictions find: a fresh entry with no tail, in its home bucket.
//!
//! The steps are those of [`Writer::replace`] and [`Writer::remove`]. They are shorter because the
//! entry's size, its lane and its word's kind are known.

use super::generation::SlotValue;
use super::{Found, Home, QuickLookup, Writer};
use crate::raw::entry::{Content, EntryRef, Identity, PLAIN};
use crate::raw::reclaim::prefetch_to_write;
use crate::raw::state::Raced;
use crate::runtime::time::Nanos;

pub(crate) struct PlainEntry<'g, K, V> {
    writer: Writer<'g, K, V>,
    found: Found<'g, K, V>,
    home: Home<'g, K, V>,
    lane: usize,
}

impl<'g, K, V> Writer<'g, K, V> {
    /// The likeliest entry with this hash, if it is such a one.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn find_plain(self, hash: u32) -> QuickLookup<PlainEntry<'g, K, V>> {
        let home = self.home(hash);
        prefetch_to_write(home.bucket);
        match home.quick_lookup() {
            QuickLookup::Candidate(likely)
                if let Some(found) = likely.fresh_to_write()
                    // With another hash it may have another home.
                    && found.entry().hash() == hash
                    && !found.entry().has_tail() =>
            {
                QuickLookup::Candidate(PlainEntry { writer: self, found, home, lane: likely.lane })
            }
            QuickLookup::Absent => QuickLookup::Absent,
            _ => QuickLookup::Unsure,
        }
    }
}

impl<'g, K, V> PlainEntry<'g, K, V> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn entry(&self) -> EntryRef<'g, K, V> {
        self.found.entry()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn home(&self) -> Home<'g, K, V> {
        self.home
    }

    /// Built anew, so that only a caller who passes it on has to keep it in memory.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn found(&self) -> Found<'g, K, V> {
        Found { live: self.found.live, slot: self.home.slot(self.lane) }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn is_fresh_at(&self, time: Nanos) -> bool {
        self.found.live.word().is_fresh_at(time)
    }

    /// Gives the key a plain entry that is fresh `until` then, or the pair back if the word changed.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn replace(&self, (key, value): (K, V), until: Nanos, access: u16) -> Result<(), (K, V)> {
        let identity = Identity { hash: self.home.hash, id: self.entry().id(), access };
        let cell = self.writer.create(identity, key, Content::Plain(value, until));
        // SAFETY: the writer found the entry itself, and has just made that cell with a value.
        unsafe { self.writer.succeed((self.found, PLAIN), (cell, PLAIN)) }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn remove(&self) -> Result<(), Raced> {
        let Self { writer, found, home, lane } = *self;
        found.live.state_word().transition_to_removed(found.live.word())?;
        // SAFETY: we made the word lead nowhere, and a fresh one named no record.
        unsafe {
            if writer.try_swing(found.slot, found.entry(), PLAIN, SlotValue::EMPTY) {
                home.bucket.control.clear(lane);
            } else {
                writer.unlink_contended(found.slot, home.hash);
            }
        }
        Ok(())
    }
}
