//! A loading call's first look at its key, which is all that a hit needs.

use equivalent::Equivalent;

use super::counters::Count;
use super::{Engine, find};
use crate::raw::entry::State;
use crate::raw::table::QuickLookup;
use crate::value::history::{History, Mark};

pub(crate) enum Lookup<V> {
    Hit(V),
    Absent,
    /// It takes a claim to tell.
    Unsure,
}

impl<K, V: Clone> Engine<K, V> {
    /// A hit, if the likeliest slot and its state word alone show one.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn look<Q: Equivalent<K> + ?Sized>(&self, hash: u32, key: &Q) -> Lookup<V> {
        let pin = self.table.pin();
        match self.table.read(&pin).home(hash).quick_lookup() {
            QuickLookup::Candidate(likely) if let Some(value) = self.hit_on(&likely, key) => {
                let value = value.clone();
                // First, so that the pin need not be kept across a call.
                drop(pin);
                self.count_hit(hash);
                Lookup::Hit(value)
            }
            QuickLookup::Absent => Lookup::Absent,
            _ => Lookup::Unsure,
        }
    }

    /// For a caller that `look` has left unsure. It also gives the old value of a key that is being
    /// refreshed, if the caller `takes_stale` from the flight with that id.
    #[cold]
    #[inline(never)]
    pub fn search<Q>(&self, hash: u32, key: &Q, takes_stale: impl Fn(u64) -> bool) -> Lookup<V>
    where
        Q: Equivalent<K> + ?Sized,
    {
        let pin = self.table.pin();
        let Some(found) = find(self.table.read(&pin), hash, key) else { return Lookup::Absent };
        let Some(value) = found.value() else { return Lookup::Unsure };
        let count = match found.state() {
            State::Fresh { until } if self.clock.now_for(until) < until => Count::Hits,
            State::History(history @ History { life: Some(life), .. })
                if let Some(flight) = history.leader(Mark::None)
                    && let now = self.clock.now_for(life.stale_until)
                    && life.may_revalidate(now)
                    && self.settings.expiry.idle.is_none()
                    && !flight.has_run_out(now)
                    && history.loads.iter().all(|load| takes_stale(load.flight.id)) =>
            {
                if life.is_fresh(now) { Count::Hits } else { Count::StaleHits }
            }
            _ => return Lookup::Unsure,
        };
        self.note_use(found.entry());
        self.count_read(count);
        Lookup::Hit(value.clone())
    }
}
