//! The decision at the heart of every loading call: serve, lead, follow or fail.

use std::sync::Arc;
use std::time::Duration;

use equivalent::Equivalent;

use super::claimant::{Accept, Claimant};
use super::grant::Won;
use super::read::note_use;
use super::{Engine, LoadKey, find};
use crate::raw::entry::State;
use crate::raw::table::{Absence, Found};
use crate::runtime::time::Nanos;
use crate::value::flight::{Fault, Flight};
use crate::value::history::RetryState;
use crate::value::item::{Served, Source};
use crate::value::lifetime::Lifetime;

pub(crate) enum Verdict<V> {
    Serve(Served<V>),
    Lead(Won<V>),
    /// The caller has joined this flight.
    Follow(Arc<Flight<V>>),
    /// No load may begin before `until`. Only a manual claim gets this without a fault.
    BackOff {
        fault: Option<Fault>,
        until: Nanos,
    },
    Recursive,
}

enum Decision<V> {
    Done(Verdict<V>),
    Claim { servable_as: Option<Source> },
    LookAgain,
}

impl<K, V: Clone> Engine<K, V> {
    /// Never waits for a load. Only a key with no entry at all takes the shard's lock.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn claim<Q, C>(&self, hash: u32, key: &Q, claimant: &mut C) -> Verdict<V>
    where
        Q: LoadKey<K> + ?Sized,
        C: Claimant,
    {
        let (mut draw, mut due) = (None, None);
        // Most callers only read, and must run no destructor.
        if let Some(found) = find(self.table.read(&self.table.pin()), hash, key) {
            match self.decide(found, claimant, &mut draw) {
                Decision::Done(verdict) => return verdict,
                Decision::Claim { servable_as } => {
                    due = plain_deadline(found).map(|until| (until, servable_as))
                }
                Decision::LookAgain => {}
            }
        }
        self.claim_by_writing(hash, key, claimant, draw, due)
    }

    /// `due` is the deadline of a plain entry that the caller has decided to claim, and its verdict.
    #[inline(never)]
    fn claim_by_writing<Q, C>(
        &self,
        hash: u32,
        key: &Q,
        claimant: &mut C,
        mut draw: Option<f64>,
        mut due: Option<(Nanos, Option<Source>)>,
    ) -> Verdict<V>
    where
        Q: LoadKey<K> + ?Sized,
        C: Claimant,
    {
        let mut absence = Absence::default();
        self.table.write(|writer| {
            loop {
                let won = match find(*writer, hash, key) {
                    None => {
                        let grant = self.first_grant(claimant);
                        let flight =
                            self.add_placeholder(writer, hash, key.to_key(), grant, &mut absence);
                        flight.ok().map(|flight| Won::first(flight, grant))
                    }
                    Some(found)
                        if let Some((until, servable_as)) = due.take()
                            && plain_deadline(found) == Some(until) =>
                    {
                        self.claim_found(writer, found, claimant, servable_as)
                    }
                    Some(found) => match self.decide(found, claimant, &mut draw) {
                        Decision::Done(verdict) => return verdict,
                        Decision::LookAgain => None,
                        Decision::Claim { servable_as } => {
                            self.claim_found(writer, found, claimant, servable_as)
                        }
                    },
                };
                if let Some(won) = won {
                    return Verdict::Lead(won);
                }
            }
        })
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn decide<C: Claimant>(
        &self,
        found: Found<'_, K, V>,
        claimant: &mut C,
        draw: &mut Option<f64>,
    ) -> Decision<V> {
        let (now, accept, state) = (self.clock.checked(), claimant.accept(), found.state());
        if matches!(state, State::Loading(flight) if claimant.is_running(flight.id)) {
            return Decision::Done(Verdict::Recursive);
        }
        if let Some(stamped) = self.stamped_life(found.live()) {
            let life = self.unless_used(found.live(), stamped);
            if accept.at_once(&life, now) {
                let is_open = match state {
                    State::Loading(flight) => flight.can_be_taken(now, false),
                    State::Stale(history) => history.retries.as_ref().is_none_or(|s| {
                        s.failures.until.max(s.abandonments.until).max(s.deferred_until) <= now
                    }),
                    State::Fresh { .. } => true,
                };
                // Due by its TTL, and not by the idle deadline, which this very call postpones.
                if is_open
                    && stamped.is_due(now, draw)
                    && claimant.may_refresh(found.entry().hash(), &life, now)
                {
                    return Decision::Claim { servable_as: Some(source(&life, now)) };
                }
                return self.decide_to_serve(found, claimant.is_use(), &life, now);
            }
        }
        self.decide_without_value(found, claimant, now)
    }

    /// For a caller that has nothing to take at once.
    #[inline(never)]
    fn decide_without_value<C: Claimant>(
        &self,
        found: Found<'_, K, V>,
        claimant: &C,
        now: Nanos,
    ) -> Decision<V> {
        let in_need = self.life(found.live()).filter(|life| claimant.accept().in_need(life, now));
        match found.state() {
            State::Loading(flight)
                if !(claimant.may_take_over()
                    && flight.can_be_taken(self.clock.exact(), claimant.jumps_queue())) =>
            {
                // In an outage only the caller that retries should wait for the backend.
                if let Some(life) = in_need.filter(|_| flight.history.streak() > 1) {
                    return self.decide_to_serve(found, claimant.is_use(), &life, now);
                }
                if claimant.is_use() && !flight.is_manual {
                    flight.note_user();
                }
                match found.live().share_flight() {
                    Some(flight) if flight.outcome.join() => {
                        Decision::Done(Verdict::Follow(flight))
                    }
                    // A flight closes only after the word has let go of it.
                    _ => Decision::LookAgain,
                }
            }
            State::Stale(history) if let Some(retries) = &history.retries => {
                let RetryState { failures, abandonments, faults, .. } = &**retries;
                let exact = self.clock.exact();
                let is_paused = exact < failures.until.max(abandonments.until);
                if let Some(life) = in_need.filter(|_| is_paused) {
                    return self.decide_to_serve(found, claimant.is_use(), &life, now);
                }
                if found.is_placeholder() {
                    self.note_error_used(found.entry());
                }
                let fault = faults.iter().find(|fault| claimant.understands(fault));
                if exact < failures.until && fault.is_some() {
                    Decision::Done(Verdict::BackOff {
                        fault: fault.cloned(),
                        until: failures.until,
                    })
                } else if exact < abandonments.until && C::IS_MANUAL {
                    Decision::Done(Verdict::BackOff { fault: None, until: abandonments.until })
                } else {
                    Decision::Claim { servable_as: None }
                }
            }
            _ => Decision::Claim { servable_as: None },
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn decide_to_serve(
        &self,
        found: Found<'_, K, V>,
        is_use: bool,
        life: &Lifetime,
        now: Nanos,
    ) -> Decision<V> {
        match self.serve(found, is_use, life, now) {
            Some(served) => Decision::Done(Verdict::Serve(served)),
            None => Decision::LookAgain,
        }
    }

    /// The id of the flight that has the key's lease.
    pub fn flight_id<Q: Equivalent<K> + ?Sized>(&self, hash: u32, key: &Q) -> Option<u64> {
        let pin = self.table.pin();
        let state = find(self.table.read(&pin), hash, key)?.state();
        if let State::Loading(flight) = state { Some(flight.id) } else { None }
    }

    /// What the key has now for a caller whose load failed or is late.
    pub fn fall_back<Q>(
        &self,
        hash: u32,
        key: &Q,
        accept: Accept,
        is_use: bool,
    ) -> Option<Served<V>>
    where
        Q: Equivalent<K> + ?Sized,
    {
        let pin = self.table.pin();
        let found = find(self.table.read(&pin), hash, key)?;
        let now = self.clock.checked();
        self.serve(
            found,
            is_use,
            &self.life(found.live()).filter(|life| accept.in_need(life, now))?,
            now,
        )
    }

    /// The caller counts the read, once for its whole call.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn serve(
        &self,
        found: Found<'_, K, V>,
        is_use: bool,
        life: &Lifetime,
        now: Nanos,
    ) -> Option<Served<V>> {
        let entry = found.entry();
        if is_use {
            note_use(entry, found.era());
            self.postpone_idleness(entry);
        }
        Some(Served {
            value: found.value()?.clone(),
            source: source(life, now),
            age: age(life, now),
            coalesced: false,
        })
    }
}

/// All that a decision on an entry depends on, if it has no tail and is in the fresh phase.
#[cfg_attr(not(debug_assertions), inline(always))]
fn plain_deadline<K, V>(found: Found<'_, K, V>) -> Option<Nanos> {
    match found.state() {
        State::Fresh { until } if found.entry().detail().is_none() => Some(until),
        _ => None,
    }
}

#[inline]
fn source(life: &Lifetime, now: Nanos) -> Source {
    if life.is_fresh(now) { Source::Fresh } else { Source::Stale }
}

#[inline]
pub(super) fn age(life: &Lifetime, now: Nanos) -> Duration {
    Duration::from_nanos(now.saturating_sub(life.born))
}
