//! What a lease's holder can do. Each step first finds the word that names its
//! flight; if there is none, the lease has been fenced.

use std::ptr;

use super::write::Attempt;
use super::{Engine, Reader};
use crate::engine::counters::Count;
use crate::raw::entry::State;
use crate::raw::reclaim::pin;
use crate::raw::table::Found;
use crate::runtime::time::Nanos;
use crate::value::flight::{Failure, Fault, Flight, History, Overrun};
use crate::value::item::Item;

/// The holder keeps `flight` allocated, so its address cannot have been reused.
fn leased<'g, K, V>(
    reader: Reader<'g, K, V>,
    hash: u32,
    flight: &Flight<V>,
) -> Option<Found<'g, K, V>> {
    reader
        .find(hash, |live| matches!(live.state(), State::Loading(named) if ptr::eq(named, flight)))
}

impl<K, V> Engine<K, V> {
    /// Stores a load's result. False if the lease was fenced.
    pub fn publish(
        &self,
        hash: u32,
        flight: &Flight<V>,
        key: K,
        item: Item<V>,
        load_time: Nanos,
    ) -> bool {
        let stamp = self.stamp_for(hash, &key, &item.value, item.terms, load_time);
        let (mut pair, mut attempt) = ((key, item.value), Attempt::new(hash, item.handling));
        self.table.write(|writer| {
            while let Some(found) = leased(*writer, hash, flight) {
                match self.store(writer, Some(found), pair, &stamp, &mut attempt) {
                    Ok(()) => return true,
                    Err(back) => pair = back,
                }
            }
            self.counters.bump(Count::Fenced);
            false
        })
    }

    /// Ends a lease with a fault that counts towards the key's backoff.
    pub fn fail(&self, hash: u32, flight: &Flight<V>, fault: &Fault) {
        let backoff = self.settings.backoff;
        let before = flight.history.failure.as_ref().map_or(0, |failure| failure.in_a_row);
        let failure = (!backoff.is_off()).then(|| {
            let in_a_row = before.saturating_add(1);
            let retry_at = self.clock.exact() + backoff.pause(in_a_row);
            Failure { fault: fault.clone(), in_a_row, retry_at }
        });
        let is_first_error = before == 0 && failure.is_some();
        let history = History { life: flight.history.life, failure, overrun: None };
        self.table.write(|writer| {
            while let Some(found) = leased(*writer, hash, flight) {
                if self.rest(writer, found, history.clone()).is_ok() {
                    if is_first_error && found.is_placeholder() {
                        self.remember_error(writer, found.entry());
                    }
                    return;
                }
            }
        });
    }

    /// Ends a lease and leaves the key with the value and the failure that the claim found.
    pub fn release(&self, hash: u32, flight: &Flight<V>) {
        let takeovers = flight.takeovers;
        let overrun = (takeovers > 0 && flight.is_queued())
            .then(|| Overrun { takeovers, until: self.lease_end(takeovers) });
        self.release_with(hash, flight, &History { overrun, ..flight.history.clone() });
    }

    pub fn release_with(&self, hash: u32, flight: &Flight<V>, history: &History) {
        self.table.write(|writer| {
            while let Some(found) = leased(*writer, hash, flight)
                && self.rest(writer, found, history.clone()).is_err()
            {}
        });
    }

    /// Ends a lease whose load found that the key has no value.
    pub fn publish_absence(&self, hash: u32, flight: &Flight<V>) {
        self.table.write(|writer| {
            while let Some(found) = leased(*writer, hash, flight)
                && self.discard(writer, found, super::RemovalCause::Invalidated).is_err()
            {
            }
        });
    }

    /// Starts the lease's time anew. False if it was fenced.
    pub fn renew(&self, hash: u32, flight: &Flight<V>) -> bool {
        leased(self.table.read(&pin()), hash, flight).is_some()
            && flight.renew(self.lease_end(flight.takeovers), false)
    }

    /// When a waiter should see whether it can take over. A queued lease has a
    /// far end, which comes nearer when its load begins.
    pub fn next_look(&self, flight: &Flight<V>) -> Nanos {
        flight.lease_end().min(self.lease_end(flight.takeovers))
    }

    /// When a lease that starts now will end.
    pub fn lease_end(&self, takeovers: u32) -> Nanos {
        self.clock.exact() + self.settings.lease_after(takeovers)
    }
}
