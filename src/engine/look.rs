//! A loading call's first look at its key, which is all that a hit needs.

use equivalent::Equivalent;

use super::counters::Count;
use super::{Engine, Reader, find};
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
    /// A hit, if the state word alone shows one. Also the old value of a key that is being refreshed,
    /// if the caller `takes_stale` from the flight with that id.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn look<Q: Equivalent<K> + ?Sized>(
        &self,
        hash: u32,
        key: &Q,
        takes_stale: impl Fn(u64) -> bool,
    ) -> Lookup<V> {
        let pin = self.table.pin();
        let reader = self.table.read(&pin);
        let value = match reader.quick_lookup(hash) {
            QuickLookup::Candidate(likely) if let Some(value) = self.hit_on(&likely, key) => value,
            QuickLookup::Absent => return Lookup::Absent,
            _ => match self.look_by_search(reader, hash, key, takes_stale) {
                Lookup::Hit(value) => value,
                Lookup::Absent => return Lookup::Absent,
                Lookup::Unsure => return Lookup::Unsure,
            },
        };
        Lookup::Hit(value.clone())
    }

    #[inline(never)]
    fn look_by_search<'g, Q>(
        &self,
        reader: Reader<'g, K, V>,
        hash: u32,
        key: &Q,
        takes_stale: impl Fn(u64) -> bool,
    ) -> Lookup<&'g V>
    where
        Q: Equivalent<K> + ?Sized,
    {
        let Some(found) = find(reader, hash, key) else { return Lookup::Absent };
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
        Lookup::Hit(value)
    }
}
