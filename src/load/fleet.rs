//! The two steps that a shared cache adds to a load: consulting the fleet once the lease has
//! passed the load cap, and reporting to it before the result is stored.
//!
//! An old shared value is never handed to a caller from here. It goes into the local cache and
//! everybody looks again, so the engine's rules on who may take it apply unchanged.
//!
//! The futures are boxed, so that a cache that is not shared keeps its small ones.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::hash::Hash;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;
use std::{mem, thread};

use super::bulk::Slot;
use super::tier::*;
use super::{Answer, Call, Lease, Target, Ticket, running};
use crate::engine::Accept;
use crate::runtime::park::{Caller, unless};
use crate::runtime::time::Nanos;
use crate::value::flight::{Failure, Fault, History, Outcome};
use crate::value::item::{Handling, Item, Served, Source};
use crate::value::lifetime::Terms;

/// How long callers take the old value before one asks again whether the other process is done.
const DEFERRAL: Nanos = 100_000_000;

/// The "failure" of a deferred key. No caller has this error type, so one that has no value to
/// take ignores the pause and claims the key.
struct LoadingElsewhere;

/// What one call wants of the fleet.
#[derive(Clone, Copy)]
pub(crate) struct Wish {
    /// When to stop waiting for another process's load.
    until: Nanos,
    /// True for a call's first lease only: a cache that does not keep the old value would loop.
    takes_old: bool,
}

/// In every case but `Load` the local lease has ended.
enum Consulted<K, V> {
    Load(Lease<K, V>),
    Taken(V),
    /// Another process was still loading when the time ran out.
    Late,
    LookAgain,
}

pub(super) struct Errand<K, V> {
    tier: Arc<dyn SharedTier<K, V>>,
    lease: parking_lot::Mutex<Option<SharedLease>>,
    ttl: parking_lot::Mutex<Option<Nanos>>,
}

/// How long a local lease is held for one trip to the tier.
const TRIP: Nanos = 30_000_000_000;

impl<K, V> Errand<K, V> {
    pub fn new(tier: &Arc<dyn SharedTier<K, V>>) -> Arc<Self> {
        Arc::new(Self { tier: tier.clone(), lease: None.into(), ttl: None.into() })
    }

    pub fn abandon(&self) {
        let _lease = self.lease.lock().take();
    }
}

impl<K, V> Ticket<K, V> {
    /// Keeps the lease from running out within `span`. False if it is no longer valid.
    fn extend(&self, span: Nanos) -> bool {
        self.renew() && self.flight.renew(self.flight.lease_end() + span, false)
    }

    /// While the load has the shared lease, a caller that took over could only wait for it.
    pub(super) fn match_shared_lease(&self) {
        if let Some(span) =
            self.errand.as_ref().and_then(|errand| Some(errand.lease.lock().as_ref()?.longest_hold))
        {
            self.engine.visit(|engine| {
                let end = self.flight.lease_end().max(engine.clock.exact() + span);
                self.flight.renew(end, false)
            });
        }
    }

    fn now(&self) -> Nanos {
        self.engine.visit(|engine| engine.clock.exact()).unwrap_or(Nanos::MAX)
    }
}

impl<K, V: Clone> Lease<K, V> {
    /// For a background load: the lease back if there is still a load to run.
    pub(crate) async fn consult(self, wish: Wish) -> Option<Self> {
        if self.ticket.errand.is_none() {
            return Some(self);
        }
        match running::inside(&[], Box::pin(consult_all(vec![self], wish))).await.ok()?.remove(0) {
            Consulted::Load(lease) => Some(lease),
            _ => None,
        }
    }

    /// The error gives the lease back, to wait with.
    fn take_advice(mut self, advice: Advice<V>) -> Result<Consulted<K, V>, Self> {
        Ok(match advice {
            Advice::Load(shared) => {
                *self.ticket.errand.as_ref().expect("it is shared").lease.lock() = shared;
                Consulted::Load(self)
            }
            Advice::Fresh(item) => Consulted::Taken(self.complete(item).0),
            Advice::Old(item) => {
                let Ticket { engine, hash, flight, .. } = &self.ticket;
                let key = self.key.take().expect("only publishing takes the key");
                engine.visit(|engine| engine.publish(*hash, flight, key, item, 0));
                self.step_back()
            }
            Advice::Busy if self.servable_as.is_some() => self.defer(),
            Advice::Busy => return Err(self),
        })
    }

    fn need(&self, wish: Wish) -> Need {
        let now = self.ticket.now();
        match self.ticket.flight.history.life {
            _ if self.servable_as == Some(Source::Fresh) => Need::Refresh,
            _ if !wish.takes_old => Need::Value(Staleness::Stale),
            Some(life) if life.may_revalidate(now) => Need::Value(Staleness::Stale),
            Some(life) if !life.is_gone(now) => Need::Value(Staleness::IfError),
            _ => Need::Value(Staleness::Gone),
        }
    }

    fn step_back(self) -> Consulted<K, V> {
        self.ticket.release(Outcome::Superseded);
        Consulted::LookAgain
    }

    /// Ends the lease with a short backoff, or each call on a hot key would go to the server.
    fn defer(self) -> Consulted<K, V> {
        let Ticket { engine, hash, flight, .. } = &self.ticket;
        let History { life, failure, .. } = &flight.history;
        engine.visit(|engine| {
            // A backoff opens the window for errors, which is not called for here.
            let servable_until = life.map_or(0, |life| life.stale_until);
            let failure = Some(Failure {
                fault: Fault::Error(Arc::new(LoadingElsewhere)),
                in_a_row: failure.as_ref().map_or(0, |failure| failure.in_a_row),
                retry_at: servable_until.min(engine.clock.exact() + DEFERRAL),
            });
            engine.release_with(*hash, flight, &History { life: *life, failure, overrun: None });
        });
        self.step_back()
    }
}

impl<K, V> Lease<K, V> {
    /// Shares the loader's value, or frees the shared lease if there is none.
    pub(super) async fn report<E>(
        &self,
        result: thread::Result<Result<Item<V>, E>>,
    ) -> thread::Result<Result<Item<V>, E>> {
        if self.ticket.errand.is_some() {
            let loaded = match &result {
                Ok(Ok(item)) if item.handling == Handling::Transient => Loaded::Nothing,
                Ok(Ok(item)) => Loaded::Value(&item.value, item.terms.clone()),
                _ => Loaded::Failure,
            };
            Box::pin(share(vec![(self, loaded)])).await;
        }
        result
    }

    fn as_report<'a>(&'a self, loaded: Loaded<'a, V>) -> Report<'a, K, V> {
        let Ticket { engine, errand, .. } = &self.ticket;
        let result = match loaded {
            _ if !self.ticket.extend(TRIP) => Loaded::Failure,
            Loaded::Value(value, terms) => {
                let computed =
                    || engine.visit(|e| e.settings.ttl_of.as_ref()?(self.key(), value))?;
                match catch_unwind(AssertUnwindSafe(|| terms.ttl.or_else(computed))).ok() {
                    Some(ttl) => Loaded::Value(value, Terms { ttl, ..terms }),
                    // Storing the value asks again, and reports the panic as the load's.
                    None => Loaded::Failure,
                }
            }
            other => other,
        };
        let lease = errand.as_ref().and_then(|errand| errand.lease.lock().take());
        Report { key: self.key(), lease, result }
    }

    /// Gives a value that has been shared the TTL that was settled then.
    pub(super) fn on_shared_terms(&self, mut item: Item<V>) -> Item<V> {
        let settled = self.ticket.errand.as_ref().and_then(|errand| *errand.ttl.lock());
        item.terms.ttl = settled.or(item.terms.ttl);
        item
    }
}

/// Asks about every lease until none is left waiting, or one is to be loaded. The others are
/// then given up, so that no process waits for a shared lease while it holds one.
async fn consult_all<K, V: Clone>(leases: Vec<Lease<K, V>>, wish: Wish) -> Vec<Consulted<K, V>> {
    let mut states: Vec<Result<_, _>> = leases.into_iter().map(Err).collect();
    let mut round = Round { number: 0, time_left: Duration::MAX, claims: true };
    loop {
        let hold = |lease: Lease<K, V>| {
            if lease.ticket.extend(TRIP) { Err(lease) } else { Ok(lease.step_back()) }
        };
        states = states.into_iter().map(|state| state.or_else(hold)).collect();
        let asking = {
            let waiting: Vec<_> = states.iter().filter_map(|state| state.as_ref().err()).collect();
            let keys: Vec<_> = waiting
                .iter()
                .map(|l| Inquiry { key: l.key(), hash: l.ticket.hash, need: l.need(wish) })
                .collect();
            waiting
                .first()
                .and_then(|l| l.ticket.errand.as_ref())
                .map(|e| e.tier.consult(&keys, round))
        };
        if let Some(asking) = asking {
            let mut advice = asking.await.into_iter();
            let mut take = |lease: Lease<K, V>| lease.take_advice(advice.next().expect("one each"));
            states = states.into_iter().map(|state| state.or_else(&mut take)).collect();
        }
        let waiting = states.iter().find_map(|state| state.as_ref().err());
        let left = waiting.map_or(0, |lease| wish.until.saturating_sub(lease.ticket.now()));
        if left == 0 || states.iter().any(|state| matches!(state, Ok(Consulted::Load(_)))) {
            let give_up = |lease: Lease<K, V>| match lease.step_back() {
                _ if left == 0 => Consulted::Late,
                look_again => look_again,
            };
            return states.into_iter().map(|state| state.unwrap_or_else(give_up)).collect();
        }
        (round.number, round.time_left) = (round.number + 1, Duration::from_nanos(left));
    }
}

impl<K, V: Clone> Call<'_, K, V> {
    pub fn wish(&mut self, until: Nanos) -> Wish {
        Wish { until, takes_old: !mem::replace(&mut self.has_consulted, true) }
    }

    /// The lease back if this caller is to load. Otherwise its answer, or none: claim again.
    pub(super) async fn consult<Q, E>(
        &mut self,
        target: &Target<'_, Q>,
        lease: Lease<K, V>,
    ) -> Result<Lease<K, V>, Option<Answer<V, E>>>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        if lease.ticket.errand.is_none() {
            return Ok(lease);
        }
        let (clock, options, deadline) = (&self.core.engine.clock, self.options, self.deadline());
        let has_old_value = options.accept == Accept::Stale
            && lease.ticket.flight.history.life.is_some_and(|life| !life.is_gone(clock.now()));
        let soft_timeout = options.soft_timeout.filter(|_| has_old_value);
        let until = soft_timeout.map_or(deadline, |soft| deadline.min(self.began() + soft));
        // A call's own timeout cuts a request short too. The others are for waiting only.
        let cut_off = Caller::Task.sleep(clock, options.timeout.map_or(Nanos::MAX, |_| deadline));
        let all = Box::pin(unless(cut_off, consult_all(vec![lease], self.wish(until)))).await;
        self.conclude(target, all.map_or(Consulted::Late, |mut all| all.remove(0)))
    }

    /// Answers the slots that the fleet can, and returns those to load.
    pub(super) async fn consult_many<'s, 'k, Q, E>(
        &mut self,
        slots: Vec<&'s mut Slot<'k, Q, V, E>>,
        leases: Vec<Lease<K, V>>,
    ) -> (Vec<&'s mut Slot<'k, Q, V, E>>, Vec<Lease<K, V>>)
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        if leases.iter().all(|lease| lease.ticket.errand.is_none()) {
            return (slots, leases);
        }
        let deadline = self.deadline();
        let all = Box::pin(consult_all(leases, self.wish(deadline))).await;
        let mut to_load = (Vec::new(), Vec::new());
        for (slot, consulted) in slots.into_iter().zip(all) {
            match self.conclude(&slot.target, consulted) {
                Ok(lease) => to_load.extend([(slot, lease)]),
                Err(Some(answer)) => slot.answer(answer),
                Err(None) => {}
            }
        }
        to_load
    }

    fn conclude<Q, E>(
        &mut self,
        target: &Target<'_, Q>,
        consulted: Consulted<K, V>,
    ) -> Result<Lease<K, V>, Option<Answer<V, E>>>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let engine = &self.core.engine;
        Err(match consulted {
            Consulted::Load(lease) => return Ok(lease),
            Consulted::Taken(value) => Some(Ok(Served::loaded(value))),
            Consulted::LookAgain => None,
            Consulted::Late if engine.clock.exact() >= self.deadline() => {
                Some(self.fall_back(target, self.timed_out()))
            }
            // Only the soft timeout has passed.
            Consulted::Late => {
                engine.fall_back(target.hash, target.key(), self.options.accept).map(Ok)
            }
        })
    }
}

type Rows<K, V, E> = thread::Result<Result<HashMap<K, V>, E>>;

/// As [`Lease::report`], for a bulk load.
pub(super) async fn report_many<S, K: Hash + Eq, V, E>(
    led: &mut [(S, Lease<K, V>)],
    result: Rows<K, V, E>,
) -> Rows<K, V, E> {
    let mut reports = Vec::new();
    for (_, lease) in led.iter().filter(|(_, lease)| lease.ticket.errand.is_some()) {
        reports.push((
            lease,
            match &result {
                Ok(Ok(rows)) => match rows.get(lease.key()) {
                    Some(value) => Loaded::Value(value, Terms::default()),
                    None => Loaded::Nothing,
                },
                _ => Loaded::Failure,
            },
        ));
    }
    share(reports).await;
    result
}

async fn share<K, V>(results: Vec<(&Lease<K, V>, Loaded<'_, V>)>) {
    let leases: Vec<_> = results.iter().map(|(lease, _)| *lease).collect();
    let Some(errand) = leases.first().and_then(|lease| lease.ticket.errand.as_ref()) else {
        return;
    };
    let reports = results.into_iter().map(|(lease, loaded)| lease.as_report(loaded)).collect();
    let answers = errand.tier.report(reports);
    for (keep, lease) in answers.await.into_iter().zip(leases) {
        let Ticket { engine, hash, flight, errand, .. } = &lease.ticket;
        match keep {
            Keep::Yes(ttl) => *errand.as_ref().expect("it is shared").ttl.lock() = ttl,
            Keep::No => _ = engine.visit(|engine| engine.release(*hash, flight)),
        }
    }
}
