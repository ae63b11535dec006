//! The state word: one atomic in each entry that decides every race on its key.
//!
//! | A word is | when | and carries |
//! |---|---|---|
//! | fresh | nobody has claimed or marked the value | the time until which a hit checks nothing more |
//! | first load | a placeholder was added, and nothing has happened to it since | its flight |
//! | unseen | the same, and no thread has read the word; [`StateWord::load`] makes it a first load's | its flight |
//! | history | the key is loading, was marked, or remembers failures | that history |
//! | replaced | the key lives on in another entry | that entry |
//! | removed | the key has left the cache | nothing |
//!
//! 1. The word changes only by compare-and-swap, through the transitions below.
//! 2. Replaced and removed are terminal. An entry that has a value keeps it, so a fresh word that
//!    comes back means what it meant before.
//! 3. A history or flight is freed or reused only after a grace period, unless nobody has seen it.
//!    So while a caller is pinned, a word that equals the one it saw names the same record.
//!
//! The word also says whether the entry is a placeholder, which has no value yet. An unseen word
//! lacks that flag though its entry is one, so [`StateWord`] never gives such a word out.
//!
//! A fresh word is its deadline and every other word is negative, so a hit is
//! one signed comparison. This module sees addresses as plain numbers, and
//! [`State`](super::entry::State) is the view of a word with its record.

use crate::runtime::sync::{AtomicU64, Ordering};
use crate::runtime::time::Nanos;

const NOT_FRESH: u64 = 1 << 63;
const TERMINAL: u64 = 1 << 62;
const PLACEHOLDER: u64 = 1 << 61;
const PAYLOAD: u64 = PLACEHOLDER - 1;
/// Entries are aligned to 8, so an address fits the payload whole.
const ALIGN_SHIFT: u32 = 3;
/// Records are aligned to this, which leaves the payload's lowest bit to tell them apart.
pub(super) const RECORD_ALIGN: usize = 16;
const LOADING: u64 = 1;
/// Only a placeholder's word names a flight, so this pattern is free.
const UNSEEN: u64 = NOT_FRESH | LOADING;

/// A snapshot of a state word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Word(u64);

impl Word {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn fresh(until: Nanos) -> Self {
        // The mask keeps any deadline from reading as an address.
        Self(until & !NOT_FRESH)
    }

    /// The first word of an entry that has a value and a history.
    pub(super) fn history(history: usize) -> Self {
        Self::with_address(0, history)
    }

    /// As `placeholder`, for an entry whose holder wants to know whether anyone has read the word.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn unseen(flight: usize) -> Self {
        Self::with_address(UNSEEN, flight)
    }

    /// The first word of an entry that has no value.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn placeholder(flight: usize) -> Self {
        Self::with_address(LOADING | PLACEHOLDER, flight)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn with_address(flags: u64, address: usize) -> Self {
        debug_assert_eq!(address % (1 << ALIGN_SHIFT), 0);
        Self(NOT_FRESH | flags | address as u64 >> ALIGN_SHIFT)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn address(self) -> usize {
        ((self.0 & PAYLOAD) << ALIGN_SHIFT) as usize
    }

    /// The deadline, if the word is fresh.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn until(self) -> Option<Nanos> {
        (self.0 & NOT_FRESH == 0).then_some(self.0)
    }

    /// Of a word that names a record: whether that is a flight.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn names_a_flight(self) -> bool {
        self.0 & LOADING != 0
    }

    /// Of a word that names a record: the address of its history or flight.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn record(self) -> usize {
        self.address() & !(RECORD_ALIGN - 1)
    }

    /// Of a terminal word: the address of the key's next entry, or 0 if it was removed.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn successor(self) -> usize {
        self.address()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn is_placeholder(self) -> bool {
        self.0 & (NOT_FRESH | PLACEHOLDER) == NOT_FRESH | PLACEHOLDER
    }

    /// True only of a fresh word, whatever `now` is.
    #[inline]
    pub fn is_fresh_at(self, now: Nanos) -> bool {
        ((now & !NOT_FRESH) as i64) < self.0 as i64
    }

    #[inline]
    pub(super) fn is_terminal(self) -> bool {
        self.0 >= NOT_FRESH | TERMINAL
    }
}

/// A word that may be unseen, and so tells only whether it is fresh or is a known one.
#[derive(Clone, Copy)]
pub(super) struct Glimpse(Word);

impl Glimpse {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn is_fresh_at(self, now: Nanos) -> bool {
        self.0.is_fresh_at(now)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn if_fresh(self) -> Option<Word> {
        self.0.until().map(|_| self.0)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn is(self, word: Word) -> bool {
        self.0 == word
    }
}

/// Another thread changed the word first; look again.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Raced;

/// Each transition starts from the word `seen`, which is not terminal. Only `raw` can name this
/// type: readers trust the addresses that it is given.
pub(super) struct StateWord(AtomicU64);

impl StateWord {
    #[inline]
    pub fn new(word: Word) -> Self {
        Self(AtomicU64::new(word.0))
    }

    /// Never an unseen word.
    #[inline]
    pub fn load(&self) -> Word {
        let Glimpse(word) = self.peek();
        let is_unseen =
            word.until().is_none() && word.0 & (TERMINAL | PLACEHOLDER | LOADING) == LOADING;
        if is_unseen { self.mark_seen(word) } else { word }
    }

    /// For a caller that wants only a fresh word, or compares with one that it knows.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn peek(&self) -> Glimpse {
        // Acquire: pairs with `exchange`, so the value, record or successor is whole.
        Glimpse(Word(self.0.load(Ordering::Acquire)))
    }

    #[cold]
    fn mark_seen(&self, unseen: Word) -> Word {
        let seen = unseen.0 | PLACEHOLDER;
        // Acquire: as in `peek`. No word that follows an unseen one is unseen.
        let result = self.0.compare_exchange(unseen.0, seen, Ordering::Acquire, Ordering::Acquire);
        Word(result.map_or_else(|next| next, |_| seen))
    }

    /// As `transition_to_fresh`, from an unseen word.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn publish_unseen(&self, unseen: Word, until: Nanos) -> Result<(), Raced> {
        // As in `exchange`. SeqCst: it also orders the deadline that follows; see `table::expiry`.
        let (fresh, order) = (Word::fresh(until).0, Ordering::SeqCst);
        self.0
            .compare_exchange(unseen.0, fresh, order, Ordering::Relaxed)
            .map(drop)
            .map_err(|_| Raced)
    }

    /// Claim, take over, fail or mark: the value stays, and the key has another history.
    #[inline]
    pub fn transition_to_history(&self, seen: Word, history: usize) -> Result<(), Raced> {
        self.transition(seen, 0, history)
    }

    /// Publish or overwrite. This one step checks the lease, supersedes any other
    /// and makes the new value visible.
    #[inline]
    pub fn transition_to_replaced(&self, seen: Word, successor: usize) -> Result<(), Raced> {
        self.transition(seen, TERMINAL, successor)
    }

    /// Invalidate, evict or expire.
    #[inline]
    pub fn transition_to_removed(&self, seen: Word) -> Result<(), Raced> {
        self.transition(seen, TERMINAL, 0)
    }

    /// Publish a placeholder's first value, which has been written into the entry itself. Or
    /// forget the history of a value.
    #[inline]
    pub fn transition_to_fresh(&self, seen: Word, until: Nanos) -> Result<(), Raced> {
        self.exchange(seen, Word::fresh(until))
    }

    /// A placeholder stays one.
    #[inline]
    fn transition(&self, seen: Word, flags: u64, address: usize) -> Result<(), Raced> {
        let placeholder = if seen.is_placeholder() { PLACEHOLDER } else { 0 };
        self.exchange(seen, Word::with_address(flags | placeholder, address))
    }

    #[inline]
    fn exchange(&self, seen: Word, next: Word) -> Result<(), Raced> {
        debug_assert!(!seen.is_terminal());
        // Release publishes the record, successor or value. `seen` was already
        // acquired, and a loser loads the word again.
        self.0
            .compare_exchange(seen.0, next.0, Ordering::Release, Ordering::Relaxed)
            .map(drop)
            .map_err(|_| Raced)
    }
}

#[cfg(all(test, not(herdless_loom)))]
mod tests {
    use super::*;

    const RECORD: usize = usize::MAX - 15;
    const ENTRY: usize = usize::MAX - 7;

    type Transition = fn(&StateWord, Word) -> Result<(), Raced>;
    type WordTest = fn(Word) -> bool;

    /// Each with a test of the word that it leaves.
    const TRANSITIONS: [(Transition, WordTest); 3] = [
        (
            |state, seen| state.transition_to_history(seen, RECORD - 16),
            |word| !word.is_terminal() && !word.names_a_flight() && word.record() == RECORD - 16,
        ),
        (
            |state, seen| state.transition_to_replaced(seen, ENTRY),
            |word| word.is_terminal() && word.successor() == ENTRY,
        ),
        (
            |state, seen| state.transition_to_removed(seen),
            |word| word.is_terminal() && word.successor() == 0,
        ),
    ];

    #[test]
    fn each_transition_wins_once_from_each_live_word_and_leaves_no_hit() {
        let starts = [
            Word::fresh(i64::MAX as u64),
            Word::with_address(0, RECORD),
            Word::with_address(LOADING, RECORD),
            Word::placeholder(RECORD),
        ];
        for start in starts {
            for (winner, is_its_word) in TRANSITIONS {
                let state = StateWord::new(start);
                assert_eq!(winner(&state, start), Ok(()));
                for (loser, _) in TRANSITIONS {
                    assert_eq!(loser(&state, start), Err(Raced));
                }
                let word = state.load();
                assert!(is_its_word(word) && word.until().is_none());
                assert_eq!(word.is_placeholder(), start == Word::placeholder(RECORD));
                assert!([0, 1 << 63, u64::MAX].iter().all(|&now| !word.is_fresh_at(now)));
            }
        }
    }

    #[test]
    fn a_placeholder_that_gets_its_value_is_a_hit_until_its_deadline() {
        let state = StateWord::new(Word::placeholder(RECORD));
        state.transition_to_fresh(state.load(), 10).unwrap();
        let word = state.load();
        assert!(!word.is_placeholder() && word.until() == Some(10));
        assert!(word.is_fresh_at(9) && !word.is_fresh_at(10));
    }

    #[test]
    fn no_deadline_reads_as_an_address() {
        let word = Word::fresh(u64::MAX);
        assert!(word.until().is_some() && !word.is_terminal() && !word.is_placeholder());
    }
}
