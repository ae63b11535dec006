//! A key's running loads: finding one, and changing them. Each step of a lease's holder first
//! finds the state word that leads to its flight. If there is none, its result would be wrong or
//! older than the stored one.

use std::ptr;

use super::{Engine, Reader, RemovalCause, Writer};
use crate::raw::entry::{Live, State};
use crate::raw::state::Raced;
use crate::raw::table::Found;
use crate::runtime::time::Nanos;
use crate::value::flight::Flight;
use crate::value::history::{History, Mark};

/// The holder keeps `flight` allocated, so its address cannot have been reused.
#[inline(never)]
pub(super) fn leased<'g, K, V>(
    reader: Reader<'g, K, V>,
    hash: u32,
    flight: &Flight<V>,
) -> Option<Found<'g, K, V>> {
    reader.find(hash, |live| live.flights().any(|named| ptr::eq(named, flight)))
}

/// Whether the entry is a placeholder that nothing has happened to since `flight` added it.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) fn is_first_load<K, V>(live: Live<'_, K, V>, flight: &Flight<V>) -> bool {
    matches!(live.state(), State::FirstLoad(named) if ptr::eq(named, flight))
}

impl<K, V> Engine<K, V> {
    /// What has been asked of the key since the load began.
    pub fn mark_on(&self, hash: u32, flight: &Flight<V>) -> Mark {
        let pin = self.table.pin();
        let Some(found) = leased(self.table.read(&pin), hash, flight) else { return Mark::Void };
        let history = self.history(found.live());
        history.loads.iter().find(|load| load.is(flight)).map_or(Mark::Void, |load| load.mark)
    }

    /// Starts the lease's time anew, and adds `extra`. False if another caller may load the key.
    pub fn renew(&self, hash: u32, flight: &Flight<V>, extra: Nanos) -> bool {
        self.mark_on(hash, flight) <= Mark::Due
            && flight.renew(self.lease_end(flight.takeovers) + extra, false)
    }

    /// Gives exactly what was `found` another history. A key that has nothing to remember goes
    /// back to a fresh word, or is removed if it has no value either.
    pub(super) fn rewrite<'g>(
        &self,
        writer: Writer<'g, K, V>,
        found: Found<'g, K, V>,
        next: History<V>,
    ) -> Result<(), Raced> {
        let is_loading = !next.loads.is_empty();
        let is_quiet = !is_loading && next.retries.is_none();
        if is_quiet && next.life.is_none() {
            return self.discard(writer, found, RemovalCause::Invalidated);
        }
        let is_new_error = found.is_placeholder()
            && next.retries.is_some()
            && !matches!(found.state(), State::History(History { retries: Some(_), .. }));
        self.before_overtaking(found, Some(&next));
        match next.life.filter(|life| is_quiet && !life.is_marked()) {
            Some(life) => writer.make_fresh(found, self.settings.expiry.quiet_until(&life))?,
            None => writer.set_history(found, next)?,
        }
        // A sweep passes over a key that is loading, so have it look again.
        if !is_loading && let Some(found) = found.again() {
            writer.ends_sooner(found.entry().hash(), self.end_of(found.live()));
        }
        if is_new_error {
            self.remember_error(writer, found.entry());
        }
        dismiss_stopped(found);
        Ok(())
    }
}

/// Tells the waiters of the loads that a change of `found` has kept from beginning.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) fn dismiss_stopped<K, V>(found: Found<'_, K, V>) {
    found.live().flights().filter(|flight| flight.is_stopped()).for_each(Flight::dismiss_waiters);
}
