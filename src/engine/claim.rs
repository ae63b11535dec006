//! The decision at the heart of every loading call: serve, lead, follow or fail.

use std::sync::Arc;
use std::time::Duration;

use equivalent::Equivalent;

use super::read::note_use;
use super::{Engine, Writer, find};
use crate::engine::counters::Count;
use crate::raw::entry::{Content, State};
use crate::raw::reclaim::pin;
use crate::raw::table::{Absence, Found};
use crate::runtime::time::Nanos;
use crate::value::flight::{Failure, Fault, Flight, History, Outcome};
use crate::value::item::{Previous, Served, Source};
use crate::value::lifetime::Lifetime;

/// Which stored values a caller will take.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Accept {
    #[default]
    Stale,
    Fresh,
    /// Only one stored after the caller marked the key due.
    Reloaded,
}

impl Accept {
    /// Without waiting for a load.
    fn at_once(self, life: &Lifetime, now: Nanos) -> bool {
        match self {
            Self::Stale => life.may_revalidate(now),
            Self::Fresh => life.is_fresh(now),
            Self::Reloaded => life.is_fresh(now) && !life.is_marked(),
        }
    }

    /// When a load has failed, or takes too long.
    fn in_need(self, life: &Lifetime, now: Nanos) -> bool {
        if self == Self::Stale { !life.is_gone(now) } else { self.at_once(life, now) }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub accept: Accept,
    /// False when the load cap is reached: a caller with a value just takes it.
    pub may_refresh: bool,
    /// The lease will have to pass the load cap before its load begins.
    pub will_queue: bool,
    /// The caller is a loader, which must not wait behind the cap that it holds.
    pub jumps_queue: bool,
    /// Whether the caller is running the flight with this id.
    pub is_running: fn(u64) -> bool,
    /// Whether the caller can return this fault. If not, it ignores the backoff.
    pub understands: fn(&Fault) -> bool,
}

impl Request {
    /// For a caller that runs no loader, and knows of no cap.
    pub const PLAIN: Self = Self {
        accept: Accept::Stale,
        may_refresh: true,
        will_queue: false,
        jumps_queue: false,
        is_running: |_| false,
        understands: |_| true,
    };
}

pub(crate) enum Verdict<K, V> {
    Serve(Served<V>),
    Lead(Won<K, V>),
    /// The caller has joined this flight.
    Follow(Arc<Flight<V>>),
    BackOff(Failure),
    Recursive,
}

/// A lease that has just been won. Its flight must be ended.
pub(crate) struct Won<K, V> {
    pub flight: Arc<Flight<V>>,
    pub key: K,
    pub previous: Option<Previous<V>>,
    /// `Some` if the caller could take the previous value instead.
    pub servable_as: Option<Source>,
    pub is_takeover: bool,
}

enum Decision<K, V> {
    Done(Verdict<K, V>),
    Claim { servable_as: Option<Source> },
    LookAgain,
}

impl<K, V: Clone> Engine<K, V> {
    /// Never waits for a load. Only a key with no entry at all takes the shard's lock.
    pub fn claim<Q>(&self, hash: u32, key: &Q, request: &Request) -> Verdict<K, V>
    where
        Q: Equivalent<K> + ToOwned<Owned = K> + ?Sized,
    {
        let mut luck = None;
        // Most callers only read, and must run no destructor.
        {
            let pin = pin();
            if let Some(found) = find(self.table.read(&pin), hash, key)
                && let Decision::Done(verdict) = self.decide(found, request, &mut luck)
            {
                return verdict;
            }
        }
        let mut absence = Absence::default();
        self.table.write(|writer| {
            loop {
                let won = match find(*writer, hash, key) {
                    None => self.claim_absent(writer, hash, key, request, &mut absence),
                    Some(found) => match self.decide(found, request, &mut luck) {
                        Decision::Done(verdict) => return verdict,
                        Decision::LookAgain => None,
                        Decision::Claim { servable_as } => {
                            self.claim_found(writer, found, key.to_owned(), request, servable_as)
                        }
                    },
                };
                if let Some(won) = won {
                    return Verdict::Lead(won);
                }
            }
        })
    }

    fn decide(
        &self,
        found: Found<'_, K, V>,
        request: &Request,
        luck: &mut Option<f64>,
    ) -> Decision<K, V> {
        let live = found.live;
        let (now, life) = (self.clock.now(), self.life(live));
        let at_once = life.filter(|life| request.accept.at_once(life, now));
        let in_need = life.filter(|life| request.accept.in_need(life, now));
        let serve = |life: Lifetime| match self.serve(found, &life, now) {
            Some(served) => Decision::Done(Verdict::Serve(served)),
            None => Decision::LookAgain,
        };

        let state = live.state();
        if matches!(state, State::Loading(flight) if (request.is_running)(flight.id)) {
            return Decision::Done(Verdict::Recursive);
        }
        // Not by the idle deadline, which this very call postpones.
        let mut is_due = || self.stamped_life(live).is_none_or(|life| life.is_due(now, luck));
        if let Some(life) = at_once
            && !(request.may_refresh && is_due())
        {
            return serve(life);
        }
        let jumps_queue = request.jumps_queue && at_once.is_none();
        match state {
            State::Loading(flight) if !flight.can_be_taken(self.clock.exact(), jumps_queue) => {
                // In an outage only the caller that retries should wait for the backend.
                let is_outage = flight.history.failure.as_ref().is_some_and(|f| f.in_a_row > 1);
                match at_once.or(in_need.filter(|_| is_outage)) {
                    Some(life) => serve(life),
                    None => match live.share_flight() {
                        Some(flight) if flight.outcome.join() => {
                            Decision::Done(Verdict::Follow(flight))
                        }
                        // A flight closes only after the word has let go of it.
                        _ => Decision::LookAgain,
                    },
                }
            }
            State::Stale(History { failure: Some(failure), .. })
                if self.clock.exact() < failure.retry_at =>
            {
                match in_need {
                    Some(life) => serve(life),
                    None if (request.understands)(&failure.fault) => {
                        Decision::Done(Verdict::BackOff(failure.clone()))
                    }
                    None => Decision::Claim { servable_as: None },
                }
            }
            _ => Decision::Claim { servable_as: at_once.map(|life| source(&life, now)) },
        }
    }

    fn claim_found<'g>(
        &self,
        writer: Writer<'g, K, V>,
        found: Found<'g, K, V>,
        key: K,
        request: &Request,
        servable_as: Option<Source>,
    ) -> Option<Won<K, V>> {
        let (entry, mut history) = (found.entry(), self.history(found.live));
        // Cloned before the CAS, so that a panic cannot strand a lease.
        let previous = found.value().zip(history.life).map(|(value, life)| Previous {
            value: value.clone(),
            age: age(&life, self.clock.now()),
            tags: entry.extras().and_then(|extras| extras.tags.clone()),
            is_pinned: entry.extras().is_some_and(|extras| extras.is_pinned),
        });
        let now = self.clock.exact();
        let holder = if let State::Loading(holder) = found.state() { Some(holder) } else { None };
        let ran_out = holder.is_some_and(|holder| holder.lease_end() <= now);
        if holder.is_some_and(|holder| !holder.revoke(now, request.jumps_queue)) {
            return None;
        }
        let overrun = history.overrun.take().filter(|overrun| now < overrun.until);
        let takeovers = match holder {
            Some(holder) => holder.takeovers.saturating_add(ran_out.into()),
            None => overrun.map_or(0, |overrun| overrun.takeovers),
        };
        let flight = Flight::new(history, takeovers, self.lease_end(takeovers), request.will_queue);
        writer.claim(found, flight.clone()).ok()?;
        if servable_as.is_some() {
            self.postpone_idleness(entry);
        }
        if let Some(holder) = holder {
            self.counters.add(Count::Takeovers, ran_out.into());
            holder.outcome.finish(Outcome::Superseded);
        }
        Some(Won { flight, key, previous, servable_as, is_takeover: ran_out })
    }

    fn claim_absent<Q>(
        &self,
        writer: Writer<'_, K, V>,
        hash: u32,
        key: &Q,
        request: &Request,
        absence: &mut Absence,
    ) -> Option<Won<K, V>>
    where
        Q: ToOwned<Owned = K> + ?Sized,
    {
        // Declared before the lock, so that unused keys are dropped after it.
        let (for_placeholder, key) = (key.to_owned(), key.to_owned());
        let flight = Flight::new(History::default(), 0, self.lease_end(0), request.will_queue);
        let mut locked = writer.lock(hash);
        if !locked.confirm(absence) {
            return None;
        }
        locked.admit(for_placeholder, Content::Placeholder(&flight), 0, Nanos::MAX);
        Some(Won { flight, key, previous: None, servable_as: None, is_takeover: false })
    }

    /// The id of the flight that has the key's lease.
    pub fn flight_id<Q>(&self, hash: u32, key: &Q) -> Option<u64>
    where
        Q: Equivalent<K> + ?Sized,
    {
        let pin = pin();
        let state = find(self.table.read(&pin), hash, key)?.state();
        if let State::Loading(flight) = state { Some(flight.id) } else { None }
    }

    /// What the key has now for a caller whose load failed or is late.
    pub fn fall_back<Q>(&self, hash: u32, key: &Q, accept: Accept) -> Option<Served<V>>
    where
        Q: Equivalent<K> + ?Sized,
    {
        let pin = pin();
        let found = find(self.table.read(&pin), hash, key)?;
        let now = self.clock.now();
        self.serve(found, &self.life(found.live).filter(|life| accept.in_need(life, now))?, now)
    }

    /// The caller counts the read, once for its whole call.
    fn serve(&self, found: Found<'_, K, V>, life: &Lifetime, now: Nanos) -> Option<Served<V>> {
        let entry = found.entry();
        note_use(entry, found.era());
        self.postpone_idleness(entry);
        Some(Served {
            value: found.value()?.clone(),
            source: source(life, now),
            age: age(life, now),
            coalesced: false,
        })
    }
}

fn source(life: &Lifetime, now: Nanos) -> Source {
    if life.is_fresh(now) { Source::Fresh } else { Source::Stale }
}

fn age(life: &Lifetime, now: Nanos) -> Duration {
    Duration::from_nanos(now.saturating_sub(life.born))
}
