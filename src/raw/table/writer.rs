//! The lock-free changes: each is one CAS on a state word, followed by the
//! retirement of whatever that displaced.

use std::cell::RefCell;
use std::ops::{ControlFlow, Deref};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::generation::{Generation, Link, Place};
use super::{Found, Reader};
use crate::raw::entry::{Content, Entry, EntryRef, Identity, Step};
use crate::raw::reclaim::{Retired, Stock};
use crate::raw::state::{Phase, Raced, StateWord, Word};
use crate::runtime::sync::Ordering;
use crate::value::flight::{Flight, History};
use crate::value::lifetime::Stamp;

/// A reader that may also allocate and retire.
pub(crate) struct Writer<'g, K, V, L> {
    reader: Reader<'g, K, V, L>,
    pub(super) stock: &'g RefCell<Stock<K, V>>,
}

impl<K, V, L> Clone for Writer<'_, K, V, L> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K, V, L> Copy for Writer<'_, K, V, L> {}

impl<'g, K, V, L> Deref for Writer<'g, K, V, L> {
    type Target = Reader<'g, K, V, L>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.reader
    }
}

/// The count of a record that `word` owned.
///
/// # Safety
/// `word` came from an entry with values `V`, and the caller took over its count.
pub(super) unsafe fn record_of<V>(word: Word) -> Option<Retired> {
    // SAFETY: the caller's. Both addresses came from `Arc::into_raw`.
    unsafe {
        match word.phase() {
            Phase::Stale { history } => {
                Some(Retired::new::<History>(ptr::with_exposed_provenance(history)))
            }
            Phase::Loading { flight } => {
                Some(Retired::new::<Flight<V>>(ptr::with_exposed_provenance(flight)))
            }
            _ => None,
        }
    }
}

impl<'g, K, V, L> Writer<'g, K, V, L> {
    #[inline(always)]
    pub(super) fn new(reader: Reader<'g, K, V, L>, stock: &'g RefCell<Stock<K, V>>) -> Self {
        Self { reader, stock }
    }

    /// Makes `flight` the key's only valid lease.
    pub fn claim(self, found: Found<'g, K, V>, flight: Arc<Flight<V>>) -> Result<(), Raced> {
        self.install(found, flight, StateWord::claim)
    }

    /// Leaves the key with its value, `history` and no valid lease.
    pub fn rest(self, found: Found<'g, K, V>, history: History) -> Result<(), Raced> {
        self.install(found, Arc::new(history), StateWord::rest)
    }

    /// `transition` stores an address as the phase whose record type is `T`.
    fn install<T>(
        self,
        found: Found<'g, K, V>,
        record: Arc<T>,
        transition: fn(&StateWord, Word, usize) -> Result<(), Raced>,
    ) -> Result<(), Raced> {
        let record = Arc::into_raw(record);
        let result =
            transition(found.live.state_word(), found.live.word(), record.expose_provenance());
        match result {
            Ok(()) => self.retire_record(found.live.word()),
            // SAFETY: the word never took this count.
            Err(Raced) => drop(unsafe { Arc::from_raw(record) }),
        }
        result
    }

    /// Gives the key a new entry, or the key and value back if the word changed.
    #[inline(always)]
    pub fn replace(
        self,
        found: Found<'g, K, V>,
        (key, value): (K, V),
        stamp: &Stamp,
        access: u16,
    ) -> Result<EntryRef<'g, K, V>, (K, V)> {
        let (old, old_size) = (found.entry(), found.entry().size());
        let content = Content::Value(value, stamp);
        let size = content.size();
        let cell = self.create(Identity { hash: old.hash(), id: old.id(), access }, key, content);
        let successor = cell.as_ptr().expose_provenance();
        if found.live.state_word().replace(found.live.word(), successor).is_err() {
            // SAFETY: written just above with a value, and never shared.
            unsafe {
                let pair = Entry::unwrite(cell);
                self.stock.borrow_mut().free(cell, size);
                return Err(pair);
            }
        }
        self.retire_record(found.live.word());
        self.unlink(found, old_size, Link::to(cell));
        // SAFETY: published under our pin.
        Ok(unsafe { EntryRef::new(cell) })
    }

    #[inline(always)]
    pub fn remove(self, found: Found<'g, K, V>) -> Result<(), Raced> {
        found.live.state_word().remove(found.live.word())?;
        self.retire_record(found.live.word());
        self.unlink(found, found.entry().size(), Link::EMPTY);
        Ok(())
    }

    /// Frees retired entries sooner, as `entries` more of them would.
    pub fn hurry(self, entries: usize) {
        self.stock.borrow_mut().hurry(entries);
    }

    /// A new entry that nothing links yet.
    #[inline(always)]
    pub(super) fn create(
        self,
        identity: Identity,
        key: K,
        content: Content<'_, V>,
    ) -> NonNull<Entry<K, V>> {
        let cell = self.table.arena.allocate(&mut self.stock.borrow_mut(), content.size());
        // SAFETY: a free cell of the content's size.
        unsafe { Entry::write(cell, identity, key, content) };
        cell
    }

    /// A load record that no reader can see any more, though a lease may still hold it.
    #[inline(always)]
    pub fn spare_flight(self) -> Option<Arc<Flight<V>>> {
        self.stock.borrow_mut().spare_flights.pop()
    }

    /// For the winner of the CAS that displaced `word`.
    #[inline(always)]
    fn retire_record(self, word: Word) {
        #[cold]
        fn retire<K, V, L>(writer: Writer<'_, K, V, L>, word: Word) {
            writer.retire_named_by(word);
        }
        if !matches!(word.phase(), Phase::Fresh { .. }) {
            retire(self, word);
        }
    }

    /// As `retire_record`, where the word is unlikely to be fresh.
    #[inline(always)]
    pub(super) fn retire_named_by(self, word: Word) {
        let mut stock = self.stock.borrow_mut();
        // SAFETY: one CAS displaces a word, and its winner calls this once. So it takes over
        // the word's count, which came from `Arc::into_raw`.
        unsafe {
            if let Phase::Loading { flight } = word.phase() {
                stock.retire_flight(Arc::from_raw(ptr::with_exposed_provenance(flight)));
            } else if let Some(record) = record_of::<V>(word) {
                stock.retire_record(record);
            }
        }
    }

    /// Moves the slot past an entry that we made terminal, to `next`.
    #[inline(always)]
    fn unlink(self, found: Found<'g, K, V>, size: usize, next: Link<K, V>) {
        if !self.swing(found.place, found.entry(), size, next) {
            self.unlink_contended(found.place, found.entry().hash());
        }
    }

    /// `next` is what `entry`'s terminal word leads to, and `size` is its size.
    #[inline(always)]
    fn swing(
        self,
        place: Place<'g, K, V>,
        entry: EntryRef<'g, K, V>,
        size: usize,
        next: Link<K, V>,
    ) -> bool {
        if !place.slot.swing(Link::to(entry.cell()), next) {
            return false;
        }
        if next.thawed_cell().is_none() {
            place.vacate(entry.hash());
            // Release: see `Shard::occupied`.
            self.table.shard(entry.hash()).departures.fetch_add(1, Ordering::Release);
        }
        // SAFETY: an entry has one link that is not frozen, and our CAS removed
        // it. Entries before it in the chain were unlinked earlier.
        unsafe { self.stock.borrow_mut().retire(entry.cell(), size) };
        true
    }

    #[cold]
    fn unlink_contended(self, place: Place<'g, K, V>, hash: u32) {
        let mut generation: &Generation<K, V> = place.generation;
        let mut moved = self.tidy(place);
        while moved && let Some(next) = generation.next() {
            (generation, moved) = (next, false);
            let _: ControlFlow<()> = next.probe(hash, |place| {
                moved |= self.tidy(place);
                ControlFlow::Continue(())
            });
        }
    }

    /// Moves a slot past all terminal entries. True if it has moved to the next
    /// generation, where the work is still to do.
    pub(super) fn tidy(self, place: Place<'g, K, V>) -> bool {
        loop {
            let link = place.slot.load();
            let Some(entry) = self.entry(link) else { return link.is_moved() };
            let next = match entry.step() {
                Step::Live(_) => return false,
                Step::Replaced(successor) => Link::to(successor.cell()),
                Step::Removed => Link::EMPTY,
            };
            if link.thawed_cell().is_some() {
                self.swing(place, entry, entry.size(), next);
            } else if place.slot.swing(link, link) {
                // The resizer's next swap acquires this write, so it sees the
                // terminal word when it tidies the slot.
                return false;
            }
        }
    }
}
