//! The lock-free changes: each is one CAS on a state word, followed by the
//! retirement of whatever that displaced.

use std::mem::{ManuallyDrop, needs_drop};
use std::ops::{ControlFlow, Deref};
use std::ptr::NonNull;
use std::sync::Arc;

use super::generation::{Generation, SlotRef, SlotValue};
use super::{Found, Reader};
use crate::raw::entry::{
    ChainStep, Content, Entry, EntryRef, Identity, Record, into_record, take_record, with_rank,
};
use crate::raw::reclaim::{RemovalNotice, RetiredRecord, StripeRef};
use crate::raw::state::{Raced, Word};
use crate::runtime::time::Nanos;
use crate::value::flight::Flight;
use crate::value::history::History;
use crate::value::lifetime::Stamp;
use crate::value::removal::RemovalCause;

/// A reader that may also allocate and retire. It panics if given an entry of another table.
pub(crate) struct Writer<'g, K, V> {
    reader: Reader<'g, K, V>,
    pub(super) stripe: StripeRef<'g, K, V>,
}

impl<K, V> Clone for Writer<'_, K, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K, V> Copy for Writer<'_, K, V> {}

impl<'g, K, V> Deref for Writer<'g, K, V> {
    type Target = Reader<'g, K, V>;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn deref(&self) -> &Self::Target {
        &self.reader
    }
}

impl<'g, K, V> Writer<'g, K, V> {
    /// # Safety
    /// `stripe` is of the arena of the reader's table.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) unsafe fn new(reader: Reader<'g, K, V>, stripe: StripeRef<'g, K, V>) -> Self {
        Self { reader, stripe }
    }

    /// Leaves the key with its value, if it has one, and `history`.
    pub fn set_history(self, found: Found<'g, K, V>, history: History<V>) -> Result<(), Raced> {
        self.table.assert_owns(found);
        let record = into_record(Arc::new(history));
        let result = found.live.state_word().transition_to_history(found.live.word(), record);
        // SAFETY: either we displaced the word, or it never took our count.
        unsafe {
            match result {
                Ok(()) => self.retire_record(found.live.word()),
                Err(Raced) => self.retire_named_by(Word::history(record)),
            }
        }
        result
    }

    /// Leaves the key with its value and no history.
    ///
    /// # Panics
    /// If it has no value.
    pub fn make_fresh(self, found: Found<'g, K, V>, until: Nanos) -> Result<(), Raced> {
        self.table.assert_owns(found);
        assert!(!found.is_placeholder());
        found.live.state_word().transition_to_fresh(found.live.word(), until)?;
        // SAFETY: we displaced the word.
        unsafe { self.retire_record(found.live.word()) };
        Ok(())
    }

    /// Gives the key a new entry, or the key and value back if the word changed. The entry is
    /// fresh, unless it is given a `history`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn replace(
        self,
        found: Found<'g, K, V>,
        pair: (K, V),
        stamp: &Stamp,
        access: u16,
        history: Option<&History<V>>,
    ) -> Result<EntryRef<'g, K, V>, (K, V)> {
        self.replace_ranked(found, pair, stamp, (access, None), history)
    }

    /// As `replace`, and puts any `rank` in the new entry's id.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn replace_ranked(
        self,
        found: Found<'g, K, V>,
        (key, value): (K, V),
        stamp: &Stamp,
        (access, rank): (u16, Option<u8>),
        history: Option<&History<V>>,
    ) -> Result<EntryRef<'g, K, V>, (K, V)> {
        self.table.assert_owns(found);
        let (old, old_size) = (found.entry(), found.entry().size());
        let content = Content::Value(value, stamp);
        let size = content.size();
        let identity = Identity { hash: old.hash(), id: with_rank(old.id(), rank), access };
        let cell = self.create(identity, key, content);
        let record = history.map(|history| into_record(Arc::new(history.clone())));
        if let Some(record) = record {
            // SAFETY: written just above with a value, and not shared yet.
            unsafe { Entry::write_history(cell, record) };
        }
        // SAFETY: the cell was written just above. If it is never shared, its record is still ours.
        unsafe {
            if let Err(pair) = self.succeed((found, old_size), (cell, size)) {
                record.inspect(|&record| self.retire_named_by(Word::history(record)));
                return Err(pair);
            }
            Ok(EntryRef::new(cell))
        }
    }

    /// Puts a new entry in the place of the one `found`, or takes it apart again if the word changed.
    ///
    /// # Safety
    /// Both are of this table and of these sizes. The new one has a value, and is unshared.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) unsafe fn succeed(
        self,
        (found, old_size): (Found<'g, K, V>, usize),
        (cell, size): (NonNull<Entry<K, V>>, usize),
    ) -> Result<(), (K, V)> {
        let successor = cell.as_ptr().expose_provenance();
        if found.live.state_word().transition_to_replaced(found.live.word(), successor).is_err() {
            // SAFETY: the caller's, and it has not been shared since.
            unsafe {
                let pair = Entry::unwrite(cell);
                self.stripe.free(cell, size);
                return Err(pair);
            }
        }
        // SAFETY: we made the word lead to `cell`, and did so under our pin.
        unsafe {
            self.retire_record(found.live.word());
            if !self.try_swing(found.slot, found.entry(), old_size, SlotValue::to(cell)) {
                self.unlink_contended(found.slot, found.entry().hash());
            }
        }
        Ok(())
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn remove(self, found: Found<'g, K, V>) -> Result<(), Raced> {
        self.table.assert_owns(found);
        found.live.state_word().transition_to_removed(found.live.word())?;
        // SAFETY: we made the word lead nowhere.
        unsafe {
            self.retire_record(found.live.word());
            if !self.try_unlink(found.slot, found.entry(), SlotValue::EMPTY) {
                self.unlink_contended(found.slot, found.entry().hash());
            }
        }
        Ok(())
    }

    /// Shows the entry's key and value to the table's listener, once this write has ended.
    #[inline]
    pub fn tell_listener(self, found: Found<'g, K, V>, cause: RemovalCause) {
        if self.table.listener().is_some() && !found.is_placeholder() {
            self.table.assert_owns(found);
            // SAFETY: it is ours and has a value. It was found during this write, whose pin
            // protects it, or earlier, under a pin that the write's closure borrows.
            unsafe { self.stripe.add_notice(RemovalNotice::Removed(found.entry().cell(), cause)) };
        }
    }

    /// Drops a pair once this write has ended. With a `cause`, the listener sees it first.
    pub fn drop_after_write(self, pair: (K, V), cause: Option<RemovalCause>) {
        if needs_drop::<(K, V)>() || (cause.is_some() && self.table.listener().is_some()) {
            // SAFETY: it names no entry.
            unsafe { self.stripe.add_notice(RemovalNotice::Unstored(Box::new(pair), cause)) };
        }
    }

    /// A new entry that nothing links yet.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn create(
        self,
        identity: Identity,
        key: K,
        content: Content<'_, V>,
    ) -> NonNull<Entry<K, V>> {
        // An allocation does not unwind, but allowing for that would keep both in memory.
        let (size, parts) = (content.size(), ManuallyDrop::new((key, content)));
        // SAFETY: the promise made to `new`.
        let cell = unsafe { self.table.arena.allocate(self.stripe, size) };
        let (key, content) = ManuallyDrop::into_inner(parts);
        if let Content::Value(_, Stamp { tail: Some((detail, _)), .. }) = content {
            self.stripe.note_weight(detail.weight);
        }
        // SAFETY: a free cell of the content's size.
        unsafe { Entry::write(cell, identity, key, content) };
        cell
    }

    /// A load record that no reader can see any more, though a lease may still hold it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn spare_flight(self) -> Option<Arc<Flight<V>>> {
        self.stripe.spare_flight()
    }

    /// # Safety
    /// The caller's CAS displaced `word` from an entry of this table, and it calls this once.
    #[cfg_attr(not(debug_assertions), inline(always))]
    unsafe fn retire_record(self, word: Word) {
        /// # Safety
        /// As for `retire_record`.
        #[cold]
        unsafe fn retire<K, V>(writer: Writer<'_, K, V>, word: Word) {
            // SAFETY: the caller's.
            unsafe { writer.retire_named_by(word) };
        }
        if word.until().is_none() {
            // SAFETY: the caller's.
            unsafe { retire(self, word) };
        }
    }

    /// # Safety
    /// As for `retire_record`, or `word` was never stored. It is not fresh.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) unsafe fn retire_named_by(self, word: Word) {
        // SAFETY: the caller's.
        match unsafe { take_record::<V>(word) } {
            Record::Flight(flight) => self.table.arena.retire_flight(self.stripe, flight),
            Record::History(history) => {
                // Each flight may hold a value for its waiters, which has to be accounted for.
                for load in history.loads.iter().filter(|load| !load.flight.is_reusable()) {
                    self.table.arena.retire_flight(self.stripe, load.flight.clone());
                }
                // SAFETY: a history may be dropped wherever and whenever its table's values may.
                self.stripe.retire_record(unsafe { RetiredRecord::new(history) }, 1);
            }
        }
    }

    /// Moves the slot past an entry and retires that. False if the slot does not link it plainly.
    /// If it empties the slot, the caller must vacate that.
    ///
    /// # Safety
    /// `slot` and `entry` are of this table. The entry is of `size`, and its word is terminal
    /// and leads to `next`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) unsafe fn try_swing(
        self,
        slot: SlotRef<'g, K, V>,
        entry: EntryRef<'g, K, V>,
        size: usize,
        next: SlotValue<K, V>,
    ) -> bool {
        // SAFETY: it is an entry, and by the caller's promise its word leads to `next`.
        if !unsafe { slot.swing(SlotValue::to(entry.cell()), next) } {
            return false;
        }
        // SAFETY: an entry has one link that is not frozen, and our CAS removed
        // it. Entries before it in the chain were unlinked earlier.
        unsafe { self.table.arena.retire(self.stripe, entry, size) };
        true
    }

    /// As `try_swing`, and vacates the slot if need be.
    ///
    /// # Safety
    /// As for `try_swing`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    unsafe fn try_unlink(
        self,
        slot: SlotRef<'g, K, V>,
        entry: EntryRef<'g, K, V>,
        next: SlotValue<K, V>,
    ) -> bool {
        // SAFETY: the caller's.
        let has_swung = unsafe { self.try_swing(slot, entry, entry.size(), next) };
        if has_swung && next.is_empty() {
            slot.vacate(entry.hash());
        }
        has_swung
    }

    /// # Safety
    /// `slot` is of this table.
    #[cold]
    pub(super) unsafe fn unlink_contended(self, slot: SlotRef<'g, K, V>, hash: u32) {
        let mut generation: &Generation<K, V> = slot.generation;
        // SAFETY: the caller's.
        let mut moved = unsafe { self.help_unlink(slot) };
        while moved && let Some(next) = generation.next(hash) {
            (generation, moved) = (next, false);
            let _: ControlFlow<()> = next.probe(hash, |slot| {
                // SAFETY: a later generation of the same table.
                moved |= unsafe { self.help_unlink(slot) };
                ControlFlow::Continue(())
            });
        }
    }

    /// Moves a slot past all terminal entries. True if it has moved to the next
    /// generation, where the work is still to do.
    ///
    /// # Safety
    /// `slot` is of this table.
    pub(super) unsafe fn help_unlink(self, slot: SlotRef<'g, K, V>) -> bool {
        loop {
            let (link, entry) = self.load(slot);
            let Some(entry) = entry else { return link.is_moved() };
            let next = match entry.step() {
                ChainStep::Live(_) => return false,
                // SAFETY: it is an entry.
                ChainStep::Replaced(successor) => unsafe { SlotValue::to(successor.cell()) },
                ChainStep::Removed => SlotValue::EMPTY,
            };
            if link.unfrozen_cell().is_some() {
                // SAFETY: the caller's, and `next` is from the entry's terminal word.
                unsafe { self.try_unlink(slot, entry, next) };
                continue;
            }
            // SAFETY: it changes nothing.
            if unsafe { slot.swing(link, link) } {
                // The resizer's next swap acquires this write, so it sees the terminal word and
                // unlinks the entry itself.
                return false;
            }
        }
    }
}
