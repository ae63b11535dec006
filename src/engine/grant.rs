//! Granting a lease: on a new placeholder, or by a CAS on an entry's state word.

use std::sync::Arc;

use super::claim::age;
use super::claimant::Claimant;
use super::counters::Count;
use super::{Engine, Writer};
use crate::raw::entry::{Content, State};
use crate::raw::table::{Absence, Found};
use crate::runtime::time::Nanos;
use crate::value::flight::{Flight, Grant, History};
use crate::value::item::{Previous, Source};

/// A lease that has just been won. Its flight must be ended.
pub(crate) struct Won<V> {
    pub flight: Arc<Flight<V>>,
    pub previous: Option<Previous<V>>,
    /// `Some` if the caller could take the old value instead.
    pub servable_as: Option<Source>,
    /// Its loader may not begin yet.
    pub is_queued: bool,
    pub is_takeover: bool,
}

impl<V> Won<V> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn first(flight: Arc<Flight<V>>, Grant { is_queued, .. }: Grant) -> Self {
        Self { flight, previous: None, servable_as: None, is_queued, is_takeover: false }
    }
}

impl<K, V> Engine<K, V> {
    /// The lease of a key that a look has just found absent. `None` if it may be there by now.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn claim_absent(&self, hash: u32, key: K, id: u64, now: Nanos) -> Option<Arc<Flight<V>>> {
        let lease_end = now + self.settings.lease_after(0);
        let grant = Grant {
            id,
            is_manual: false,
            is_queued: false,
            is_nested: false,
            takeovers: 0,
            lease_end,
        };
        let added = self.table.try_add_placeholder(
            hash,
            key,
            #[cfg_attr(not(debug_assertions), inline(always))]
            |spare| Flight::new(spare, grant, History::default()),
        );
        added.map_or_else(|key| self.claim_absent_pinned(hash, key, grant), Some)
    }

    /// For when the shard has to grow, or another key has the same fingerprint.
    #[cold]
    fn claim_absent_pinned(&self, hash: u32, key: K, grant: Grant) -> Option<Arc<Flight<V>>> {
        let absence = &mut Absence::default();
        self.table.write(|writer| self.add_placeholder(writer, hash, key, grant, absence)).ok()
    }

    pub(super) fn first_grant<C: Claimant>(&self, claimant: &mut C) -> Grant {
        let (id, is_queued) = claimant.prepare_to_lead();
        let (is_nested, lease_end) = (claimant.jumps_queue(), self.lease_end(0));
        Grant { id, is_manual: C::IS_MANUAL, is_queued, is_nested, takeovers: 0, lease_end }
    }

    /// Gives the key back if it has to be looked up again.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn add_placeholder(
        &self,
        writer: Writer<'_, K, V>,
        hash: u32,
        key: K,
        grant: Grant,
        absence: &mut Absence,
    ) -> Result<Arc<Flight<V>>, K> {
        let flight = Flight::new(writer.spare_flight(), grant, History::default());
        let mut locked = writer.lock(hash);
        if !locked.confirm(absence) {
            return Err(key);
        }
        locked.admit(key, Content::Placeholder(&flight), 0, Nanos::MAX);
        Ok(flight)
    }

    /// `None` if another thread changed the key first.
    pub(super) fn claim_found<'g, C: Claimant>(
        &self,
        writer: Writer<'g, K, V>,
        found: Found<'g, K, V>,
        claimant: &mut C,
        servable_as: Option<Source>,
    ) -> Option<Won<V>>
    where
        V: Clone,
    {
        let (entry, mut history) = (found.entry(), self.history(found.live()));
        // Cloned before the CAS, so that a panic cannot strand a lease.
        let previous = found.value().filter(|_| claimant.wants_previous()).zip(history.life);
        let previous = previous.map(|(value, life)| Previous {
            value: value.clone(),
            age: age(&life, self.clock.now()),
            tags: entry.extras().and_then(|extras| extras.tags.clone()),
            is_pinned: entry.extras().is_some_and(|extras| extras.is_pinned),
        });
        let (mut takeovers, mut is_paused, mut ran_out) = (0, false, false);
        if let Some(retries) = &history.retries {
            let now = self.clock.exact();
            takeovers = if now < retries.takeovers.until { retries.takeovers.count } else { 0 };
            is_paused = now < retries.abandonments.until && !C::IS_MANUAL;
            // By the clock, so that it makes no difference whether a sweep has come by.
            if now >= self.end_of(found.live()) {
                history.retries = None;
            }
        }
        let holder = if let State::Loading(holder) = found.state() { Some(holder) } else { None };
        if let Some(holder) = holder {
            let now = self.clock.exact();
            let had_ended = holder.lease_end() <= now;
            if !holder.revoke(now, claimant.jumps_queue()) {
                return None;
            }
            // A lease that was revoked in the queue has no loader that could have been slow.
            ran_out = self.before_superseding(found).is_none() && had_ended;
            // It doubles all the same, or a load whose executor lags by a lease would never begin.
            takeovers = holder.takeovers.saturating_add(had_ended.into());
        }
        let (id, must_wait) = claimant.prepare_to_lead();
        let (is_queued, lease_end) = (must_wait || is_paused, self.lease_end(takeovers));
        // A loader does not wait for a refresh in the background, which may so have to queue.
        let is_nested = claimant.jumps_queue() && servable_as.is_none();
        let grant =
            Grant { id, is_manual: C::IS_MANUAL, is_queued, is_nested, takeovers, lease_end };
        let flight = Flight::new(writer.spare_flight(), grant, history);
        writer.claim(found, flight.clone()).ok()?;
        if servable_as.is_some() && claimant.is_use() {
            self.postpone_idleness(entry);
        }
        if let Some(holder) = holder {
            self.counters.add(Count::Takeovers, ran_out.into());
            holder.supersede();
        }
        Some(Won { flight, previous, servable_as, is_queued, is_takeover: ran_out })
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
        flight.lease_end().min(self.clock.exact() + self.settings.lease_after(flight.takeovers))
    }
}
