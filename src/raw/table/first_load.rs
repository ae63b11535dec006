//! A key's first load, while no second caller has come.
//!
//! Its placeholder names a flight as any other does, but by an *unseen* word. Whoever reads such a
//! word makes it an ordinary one before it looks at the flight. So if the holder's CAS finds the word
//! still unseen, nobody waits for the load or knows of it. The flight then needs no closing, no
//! counting and no grace period, and the thread's next miss uses it again.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;

use super::Writer;
use super::directory::look_up;
use super::vacancy::Vacancy;
use crate::raw::entry::{Content, EntryRef, UnseenFlight};
use crate::raw::state::Word;
use crate::runtime::sync::Ordering;
use crate::runtime::time::Nanos;
use crate::value::flight::{Flight, Grant};

/// The sole right to write a value into one placeholder. It gives no access to its flight.
pub(crate) struct FirstLease<V>(Arc<Flight<V>>);

impl<V> FirstLease<V> {
    /// Gives that right up, to end the load as any other.
    pub fn into_flight(self) -> Arc<Flight<V>> {
        self.0
    }
}

impl<K, V> Vacancy<'_, K, V> {
    /// Adds the key with no value, and with a lease on these terms.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn lease(self, key: K, grant: Grant) -> FirstLease<V> {
        let stripe = self.writer.stripe;
        let flight = match stripe.take_unseen_flight() {
            Some(flight) => flight.restarted(grant),
            None => UnseenFlight::new(stripe.spare_flight(), grant),
        };
        let (of_holder, of_word) = flight.split();
        self.fill(key, Content::Unseen(of_word), 0, Nanos::MAX);
        FirstLease(of_holder)
    }
}

impl<'g, K, V> Writer<'g, K, V> {
    /// Writes the value into the lease's placeholder, which then has no tail. A sweep looks at it
    /// at `due`. Gives both back if another thread has seen the placeholder.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn fill_unseen(
        self,
        hash: u32,
        (lease, value): (FirstLease<V>, V),
        access: u16,
        (until, due): (Nanos, Nanos),
    ) -> Result<EntryRef<'g, K, V>, (FirstLease<V>, V)> {
        let word = Word::unseen(Arc::as_ptr(&lease.0).addr());
        let search = self.generation(hash).probe(
            hash,
            #[cfg_attr(not(debug_assertions), inline(always))]
            |slot| {
                self.load(slot).1.filter(|entry| entry.has_word(word)).map_or(Continue(()), Break)
            },
        );
        let Break(entry) = search else { return Err((lease, value)) };
        // SAFETY: the lease keeps its flight allocated, so only the entry that was added with it
        // has had this word, and there is one lease for that.
        if let Err(value) = unsafe { entry.fill_unseen(word, value, access, until) } {
            return Err((lease, value));
        }
        // SAFETY: our CAS displaced the word, and nobody else has ever reached the flight.
        self.stripe.keep_unseen_flight(unsafe { UnseenFlight::join(lease.0, word) });
        // SAFETY: as in `generation`. SeqCst: it must follow the CAS; see `expiry`.
        let generation = unsafe { look_up(self.table.current.load(Ordering::SeqCst), hash) };
        self.lower_deadline(generation, hash, due);
        Ok(entry)
    }
}
