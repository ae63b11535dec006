//! Whether a lease is still valid. Each step of its holder first finds the state word that names
//! its flight. If there is none, the load has been superseded.

use std::ptr;

use super::{Engine, Reader};
use crate::raw::entry::{Live, State};
use crate::raw::table::{Found, QuickLookup};
use crate::runtime::time::Nanos;
use crate::value::flight::Flight;

/// The holder keeps `flight` allocated, so its address cannot have been reused.
#[cfg_attr(not(debug_assertions), inline(always))]
fn names<K, V>(live: Live<'_, K, V>, flight: &Flight<V>) -> bool {
    matches!(live.state(), State::Loading(named) if ptr::eq(named, flight))
}

#[inline(never)]
pub(super) fn leased<'g, K, V>(
    reader: Reader<'g, K, V>,
    hash: u32,
    flight: &Flight<V>,
) -> Option<Found<'g, K, V>> {
    reader.find(hash, |live| names(live, flight))
}

/// As `leased`, with the likeliest slot tried in line.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) fn leased_at_once<'g, K, V>(
    reader: Reader<'g, K, V>,
    hash: u32,
    flight: &Flight<V>,
) -> Option<Found<'g, K, V>> {
    match reader.quick_lookup(hash) {
        QuickLookup::Candidate(likely)
            if let Some(found) = likely.resolve()
                && names(found.live(), flight) =>
        {
            Some(found)
        }
        _ => leased(reader, hash, flight),
    }
}

impl<K, V> Engine<K, V> {
    /// Starts the lease's time anew, and adds `extra`. False if it was superseded.
    pub fn renew(&self, hash: u32, flight: &Flight<V>, extra: Nanos) -> bool {
        leased(self.table.read(&self.table.pin()), hash, flight).is_some()
            && flight.renew(self.lease_end(flight.takeovers) + extra, false)
    }
}
