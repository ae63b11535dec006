//! A key's first load, while no second caller has come.
//!
//! Its placeholder names a flight as any other does, but by an *unseen* word. Whoever reads such a
//! word makes it an ordinary one before it looks at the flight. So if the holder's CAS finds the word
//! still unseen, nobody waits for the load or knows of it. The flight then needs no closing, no
//! counting and no grace period, and the thread's next miss uses it again.

use std::hint::cold_path;
use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;

use super::directory::look_up;
use super::{Added, Home, QuickLookup, Writer};
use crate::raw::entry::{Content, EntryRef, UnseenFlight};
use crate::raw::lock::LockMode;
use crate::raw::state::Word;
use crate::runtime::sync::Ordering;
use crate::runtime::time::Nanos;
use crate::value::flight::{Flight, Grant};

/// The sole right to write a value into one placeholder.
pub(crate) struct FirstLease<V> {
    flight: Arc<Flight<V>>,
    /// The placeholder's, or one that no entry has once that right is given up.
    word: Word,
}

impl<V> FirstLease<V> {
    /// Gives that right up, for a look at the flight.
    pub fn share(&mut self) -> &Flight<V> {
        self.word = Word::unseen(0);
        &self.flight
    }

    /// Gives that right up, to end the load as any other.
    pub fn into_flight(self) -> Arc<Flight<V>> {
        self.flight
    }
}

impl<'g, K, V> Writer<'g, K, V> {
    /// Adds the key with no value, and with a lease on these terms. Gives it back if it is present.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn lease(self, hash: u32, key: K, grant: Grant) -> Result<FirstLease<V>, K> {
        // Before the vacancy, since others may wait for that.
        let flight = self.stripe.take_unseen_flight().restarted(grant);
        let Ok(vacancy) = self.vacancy(hash, &key, LockMode::Wait) else {
            cold_path();
            self.stripe.keep_unseen_flight(flight);
            return Err(key);
        };
        let (flight, of_word) = flight.split();
        let word = Word::unseen(Arc::as_ptr(&flight).addr());
        vacancy.fill(key, Content::Unseen(of_word), 0, Nanos::MAX);
        Ok(FirstLease { flight, word })
    }

    /// Writes the value into the lease's placeholder, which then has no tail, and takes the lease.
    /// A sweep looks at it at `due`. Gives the value back if another thread has seen the placeholder.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn fill_unseen(
        self,
        hash: u32,
        (lease, value): (&mut Option<FirstLease<V>>, V),
        access: u16,
        (until, due): (Nanos, Nanos),
    ) -> Result<Added<'g, K, V>, V> {
        let Some(FirstLease { word, .. }) = *lease else { return Err(value) };
        let entry = match self.home(hash).quick_lookup() {
            QuickLookup::Candidate(likely) if likely.entry().has_word(word) => likely.entry(),
            _ if let Some(entry) = self.search_word(hash, word) => entry,
            _ => return Err(value),
        };
        // SAFETY: the lease keeps its flight allocated, so no later entry has this word. Each earlier
        // one lost it by a CAS that came before this lease, through the stripe that kept the flight.
        // So this is the entry that was added with the lease, and there is one lease for it.
        unsafe { entry.fill_unseen(word, value, access, until) }?;
        if let Some(FirstLease { flight, .. }) = lease.take() {
            // SAFETY: our CAS displaced the word, and nobody else has ever reached the flight.
            self.stripe.keep_unseen_flight(unsafe { UnseenFlight::join(flight) });
        }
        // SAFETY: as in `generation`. SeqCst: it must follow the CAS; see `expiry`.
        let home =
            unsafe { Home::new(look_up(self.table.current.load(Ordering::SeqCst), hash), hash) };
        self.lower_deadline(home, due);
        Ok(Added { entry, home })
    }

    /// It misses an entry that a resize has moved.
    #[cold]
    #[inline(never)]
    fn search_word(self, hash: u32, word: Word) -> Option<EntryRef<'g, K, V>> {
        let has_word = |slot| self.load(slot).1.filter(|entry| entry.has_word(word));
        self.generation(hash)
            .probe(hash, |slot| has_word(slot).map_or(Continue(()), Break))
            .break_value()
    }
}
