//! Granting a lease: on a new placeholder, or by a CAS on an entry's state word.

use std::sync::Arc;

use super::claim::{age, source};
use super::counters::Count;
use super::decide::{Licence, Wish};
use super::{Engine, Writer};
use crate::raw::entry::Content;
use crate::raw::lock::LockMode;
use crate::raw::table::{FirstLease, Found};
use crate::runtime::time::Nanos;
use crate::value::flight::{Flight, Grant, Work};
use crate::value::history::{Load, Mark, Streak};
use crate::value::item::{Previous, Served, Source};
use crate::value::lifetime::{Lifetime, Overrides};

/// A lease that has just been won. Its flight must be ended. That of a loader is still queued.
pub(crate) struct Won<V> {
    pub flight: Arc<Flight<V>>,
    /// The key's running loads whose result the caller may also take.
    pub earlier: Vec<Arc<Flight<V>>>,
    pub previous: Option<Previous<V>>,
    /// The old value's deadlines.
    pub life: Option<Lifetime>,
    /// `Some` if the caller could take the old value instead.
    pub servable_as: Option<Source>,
    /// That value, for a caller that leaves the refresh to others.
    pub served: Option<Served<V>>,
    /// Its loader may not begin before this has ended.
    pub pause: Streak,
    pub is_takeover: bool,
    /// The key's last load went wrong.
    pub has_failed: bool,
    /// No other load of the key could store a result.
    pub is_only_load: bool,
    /// The key knows nothing of this load, whose result only its own caller gets.
    pub is_apart: bool,
    /// Its answer is likely to be private, so no other load of the key would do in its place.
    pub expects_private: bool,
}

impl<V> Won<V> {
    /// Of a key that has no value and no other load.
    fn first(flight: Arc<Flight<V>>) -> Self {
        Self {
            flight,
            earlier: Vec::new(),
            previous: None,
            life: None,
            servable_as: None,
            served: None,
            has_failed: false,
            pause: Streak::default(),
            is_takeover: false,
            is_only_load: true,
            is_apart: false,
            expects_private: false,
        }
    }
}

impl<K, V> Engine<K, V> {
    /// The lease of a key that a look has just found absent. `None` if it may be there by now.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn claim_absent(&self, hash: u32, key: K, id: u64, now: Nanos) -> Option<FirstLease<V>> {
        let lease_end = now + self.settings.lease_after(0);
        let grant = Grant { id, work: Work::Loader, is_queued: false, takeovers: 0, lease_end };
        self.table
            .write(
                #[cfg_attr(not(debug_assertions), inline(always))]
                move |writer| writer.lease(hash, key, grant),
            )
            .ok()
    }

    /// Gives the key back if it has to be looked up again.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn add_placeholder(
        &self,
        writer: Writer<'_, K, V>,
        hash: u32,
        key: K,
        grant: Grant,
    ) -> Result<Arc<Flight<V>>, K> {
        let Ok(vacancy) = writer.vacancy(hash, &key, LockMode::Wait) else { return Err(key) };
        let flight = Flight::new(writer.spare_flight(), grant);
        vacancy.fill(key, Content::Placeholder(&flight), 0, Nanos::MAX);
        Ok(flight)
    }

    fn terms(&self, &Wish { id, work, .. }: &Wish, takeovers: u32) -> Grant {
        let (is_queued, lease_end) = (work == Work::Loader, self.lease_end(takeovers));
        Grant { id, work, is_queued, takeovers, lease_end }
    }

    /// The lease of a key that has no entry. `None` if it has to be looked up again.
    pub(super) fn grant_first(
        &self,
        writer: Writer<'_, K, V>,
        hash: u32,
        key: K,
        wish: &Wish,
    ) -> Option<Won<V>> {
        self.add_placeholder(writer, hash, key, self.terms(wish, 0)).ok().map(Won::first)
    }

    pub(super) fn grant_apart(&self, wish: &Wish) -> Won<V> {
        // Nobody can take it over, so its lease is the longest that there is.
        let flight = Flight::new(None, self.terms(wish, u32::MAX));
        Won { is_apart: true, expects_private: true, ..Won::first(flight) }
    }

    /// Adds a load to those of the key. `None` if another thread changed the key first.
    pub(super) fn grant<'g>(
        &self,
        writer: Writer<'g, K, V>,
        found: Found<'g, K, V>,
        wish: &Wish,
        servable: Option<Lifetime>,
    ) -> Option<Won<V>>
    where
        V: Clone,
    {
        let (entry, history, now) = (found.entry(), self.history(found.live()), self.clock.now());
        // Cloned before the CAS, so that a panic cannot strand a lease.
        let shown = history.life.filter(|life| wish.wants_previous && !life.is_withdrawn());
        let previous = found.value().zip(shown);
        let previous = previous.map(|(value, life)| Previous {
            value: value.clone(),
            age: age(&life, now),
            overrides: Overrides::of_entry(entry.detail(), entry.extras()),
        });
        let served = servable.filter(|_| wish.leaves_refresh);
        let served = served.map(|life| self.serve(found, false, &life, now));

        let tolerated = if servable.is_some() { Mark::None } else { wish.tolerated };
        let overdue = history.leader(tolerated).filter(|leader| {
            wish.licence != Licence::Alongside && !(wish.jumps_queue && leader.revoke_if_queued())
        });
        let terms = self.backend_terms();
        let follows_outage = overdue.is_some_and(|leader| terms.is_from_outage(leader));
        if overdue.is_some_and(|it| !it.revoke(self.clock.exact() + terms.cut_for(it))) {
            return None;
        }
        let is_late = |load: &Load<V>| load.is_late || overdue.is_some_and(|it| load.is(it));
        // It doubles even after a lease that ran out in the queue, or a load whose executor lags
        // by a lease would never begin.
        let last_late = history.loads.last().filter(|last| is_late(last));
        let takeovers = last_late.map_or(0, |last| last.flight.takeovers.saturating_add(1));
        // What an outage did is not held against the key.
        let takeovers = if follows_outage { takeovers.min(1) } else { takeovers };

        let flight = Flight::new(writer.spare_flight(), self.terms(wish, takeovers));
        let running = history.loads.iter().filter(|load| !load.flight.revoke_if_queued());
        let running = running.map(|load| Load { is_late: is_late(load), ..load.clone() });
        let mut next = history.with_loads(running.chain([Load::new(flight.clone())]));
        // By the clock, so that it makes no difference whether a sweep has come by.
        if next.retries.is_some() && self.clock.exact() >= self.end_of(found.live()) {
            next.retries = None;
        }
        let earlier = next.loads_up_to(wish.tolerated).filter(|load| !load.is(&flight));
        let won = Won {
            earlier: earlier.map(|load| load.flight.clone()).collect(),
            flight,
            previous,
            life: next.life,
            servable_as: servable.map(|life| source(&life, now)),
            served,
            pause: next.retries.as_ref().map_or_else(Streak::default, |s| s.abandonments),
            is_takeover: overdue.is_some_and(|leader| !leader.is_queued()),
            has_failed: next.streak() > 0,
            is_only_load: next.loads.len() == 1,
            is_apart: false,
            expects_private: wish.expects_private || history.is_private(now),
        };
        self.rewrite(writer, found, next).ok()?;
        if servable.is_some() && wish.is_use {
            self.postpone_idleness(entry);
        }
        if won.is_takeover {
            self.counters.bump(Count::Takeovers);
        }
        Some(won)
    }

    /// The time by which loads are timed. The tick will do where a lag of it cannot matter.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn load_clock(&self) -> Nanos {
        if self.times_loads_exactly { self.clock.exact() } else { self.clock.now() }
    }

    /// When a lease that starts now will end.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn lease_end(&self, takeovers: u32) -> Nanos {
        self.load_clock() + self.settings.lease_after(takeovers)
    }

    /// When a waiter should see whether it can take over. A queued lease has a
    /// far end, which comes nearer when its load begins.
    pub fn next_look(&self, flight: &Flight<V>) -> Nanos {
        let terms = self.backend_terms();
        let end = flight.lease_end().saturating_sub(terms.cut_for(flight));
        end.min(self.clock.exact() + self.settings.lease_after(flight.takeovers) - terms.lease_cut)
    }
}
