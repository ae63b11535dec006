//! An entry together with one reading of its state word.

use std::ptr;
use std::sync::Arc;

use super::{BEGAN_UNSEEN, Entry, EntryRef};
use crate::raw::state::{StateWord, Word};
use crate::runtime::time::Nanos;
use crate::value::flight::Flight;
use crate::value::history::History;

/// An entry, with a word read from it that is not terminal.
pub(crate) struct Live<'g, K, V> {
    entry: EntryRef<'g, K, V>,
    word: Word,
}

impl<K, V> Clone for Live<'_, K, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K, V> Copy for Live<'_, K, V> {}

/// A live word, with the record that it names.
pub(crate) enum State<'g, V> {
    Fresh {
        until: Nanos,
    },
    /// A placeholder that nothing has happened to since this flight added it.
    FirstLoad(&'g Flight<V>),
    History(&'g History<V>),
}

impl<'g, K, V> Live<'g, K, V> {
    /// # Safety
    /// `word` was loaded through `entry`, and is not terminal.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) unsafe fn new(entry: EntryRef<'g, K, V>, word: Word) -> Self {
        Self { entry, word }
    }

    #[inline]
    pub fn entry(self) -> EntryRef<'g, K, V> {
        self.entry
    }

    #[inline]
    pub fn word(self) -> Word {
        self.word
    }

    #[inline]
    pub fn is_placeholder(self) -> bool {
        self.word.is_placeholder()
    }

    #[inline]
    pub fn value(self) -> Option<&'g V> {
        // SAFETY: the word was loaded from this entry.
        (!self.is_placeholder()).then(|| unsafe { self.entry.value() })
    }

    /// Gives a placeholder its value, or gives the value back if the word has changed.
    ///
    /// # Safety
    /// The caller holds the lock of the entry's home bucket.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(in crate::raw) unsafe fn fill(self, value: V, until: Nanos) -> Result<(), V> {
        let Entry { state, value: cell, info, .. } = self.entry.get();
        // The snapshot may be from before another thread filled it.
        if !self.is_placeholder() || info & BEGAN_UNSEEN != 0 || state.load() != self.word {
            return Err(value);
        }
        // SAFETY: nobody reads a placeholder's value, and the lock keeps other fillers out.
        // If the CAS fails, the entry is still a placeholder and never saw the value.
        unsafe {
            (*cell.get()).write(value);
            state
                .transition_to_fresh(self.word, until)
                .map_err(|_| (*cell.get()).assume_init_read())
        }
    }

    /// For the table's writer, which owns what a transition displaces.
    #[inline]
    pub(in crate::raw) fn state_word(self) -> &'g StateWord {
        &self.entry.get().state
    }

    #[inline]
    pub fn state(self) -> State<'g, V> {
        if let Some(until) = self.word.until() {
            return State::Fresh { until };
        }
        // SAFETY: the word owns a count of the record that it names, and that
        // count is retired only after the word changes: during our pin at the earliest.
        unsafe {
            if self.word.names_a_flight() {
                State::FirstLoad(&*ptr::with_exposed_provenance(self.word.record()))
            } else {
                State::History(&*ptr::with_exposed_provenance(self.word.record()))
            }
        }
    }

    /// The key's running loads, oldest first.
    #[inline]
    pub fn flights(self) -> impl Iterator<Item = &'g Flight<V>> {
        let (first, loads) = match self.state() {
            State::Fresh { .. } => (None, &[][..]),
            State::FirstLoad(flight) => (Some(flight), &[][..]),
            State::History(history) => (None, &history.loads[..]),
        };
        first.into_iter().chain(loads.iter().map(|load| &*load.flight))
    }

    #[inline]
    pub fn is_loading(self) -> bool {
        self.flights().next().is_some()
    }

    /// A handle on a placeholder's first load that outlasts the pin.
    pub fn share_flight(self) -> Option<Arc<Flight<V>>> {
        let State::FirstLoad(_) = self.state() else { return None };
        let flight = ptr::with_exposed_provenance::<Flight<V>>(self.word.record());
        // SAFETY: the address came from `Arc::into_raw`, and is alive as in `state`.
        unsafe {
            Arc::increment_strong_count(flight);
            Some(Arc::from_raw(flight))
        }
    }
}
