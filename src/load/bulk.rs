//! Loading many keys with one loader call.
//!
//! A round claims its keys, loads those that it won, and only then waits for
//! the rest. No caller waits for a key while it holds one, so batches that
//! overlap cannot deadlock.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::future::poll_fn;
use std::hash::Hash;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::task::{Poll, Waker};

use super::call::Refusal;
use super::{Answer, Call, Followed, Lease, LoadError, Step, Target, running};
use crate::runtime::park::{Caller, unless};
use crate::value::flight::{Fault, Flight, Outcome};

type KeyResult<V, E> = Result<Option<V>, LoadError<E>>;

pub(super) struct Slot<'k, Q: ?Sized, V, E> {
    pub target: Target<'k, Q>,
    result: Option<KeyResult<V, E>>,
    joined: Option<Arc<Flight<V>>>,
}

impl<Q: ?Sized, V, E> Slot<'_, Q, V, E> {
    pub fn answer(&mut self, answer: Answer<V, E>) {
        self.result = Some(answer.map(|served| Some(served.value)));
    }
}

impl<K: Hash + Eq, V: Clone> Call<'_, K, V> {
    pub async fn get_or_load_many<Q, E, F, I>(
        mut self,
        targets: Vec<Target<'_, Q>>,
        mut load: impl FnMut(Vec<K>) -> F,
    ) -> Vec<KeyResult<V, E>>
    where
        K: Borrow<Q>,
        Q: Eq + ToOwned<Owned = K> + ?Sized,
        E: Send + Sync + 'static,
        F: Future<Output = Result<I, E>>,
        I: IntoIterator<Item = (K, V)>,
    {
        let mut slots: Vec<_> =
            targets.into_iter().map(|target| Slot { target, result: None, joined: None }).collect();
        while slots.iter().any(|slot| slot.result.is_none()) {
            let (mut led, mut leases) = (Vec::new(), Vec::new());
            for slot in slots.iter_mut().filter(|s| s.result.is_none() && s.joined.is_none()) {
                match self.claim(&mut slot.target) {
                    Step::Done(answer) => slot.answer(answer),
                    Step::Follow(flight) => slot.joined = Some(flight),
                    Step::Lead(lease) => {
                        self.count(&mut slot.target, None);
                        led.push(slot);
                        leases.push(lease);
                    }
                }
            }
            self.lead_many(led, leases, &mut load).await;
            self.follow_many(&mut slots).await;
        }
        slots.into_iter().filter_map(|slot| slot.result).collect()
    }

    /// Waits until every joined flight has ended, or one needs taking over.
    async fn follow_many<Q, E>(&mut self, slots: &mut [Slot<'_, Q, V, E>])
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
        E: Send + Sync + 'static,
    {
        let engine = &*self.core.engine;
        let flights: Vec<_> = slots.iter().filter_map(|slot| slot.joined.as_deref()).collect();
        let Some(next_look) = flights.iter().map(|flight| engine.next_look(flight)).min() else {
            return;
        };
        let deadline = self.deadline();
        let time_is_up = Caller::Task.sleep(&engine.clock, deadline.min(next_look));
        unless(time_is_up, all_answered_or_any_not(&flights)).await;

        let now = engine.clock.exact();
        let needs_no_wait = |flight: &mut Arc<Flight<V>>| {
            flight.outcome.result().is_some() || deadline.min(flight.lease_end()) <= now
        };
        for slot in slots {
            let Some(flight) = slot.joined.take_if(needs_no_wait) else { continue };
            match self.follow(&slot.target, &flight).await {
                Followed::Done(answer) => slot.answer(answer),
                Followed::Missing => slot.result = Some(Ok(None)),
                Followed::Abandoned | Followed::LookAgain => {}
            }
        }
    }

    async fn lead_many<Q, E, F, I>(
        &mut self,
        slots: Vec<&mut Slot<'_, Q, V, E>>,
        leases: Vec<Lease<K, V>>,
        load: &mut impl FnMut(Vec<K>) -> F,
    ) where
        K: Borrow<Q>,
        Q: Eq + ToOwned<Owned = K> + ?Sized,
        E: Send + Sync + 'static,
        F: Future<Output = Result<I, E>>,
        I: IntoIterator<Item = (K, V)>,
    {
        let Some(first) = slots.first() else { return };
        let place = match self.enter(&first.target, &leases).await {
            Ok(place) => place,
            Err(Refusal::Stale(_)) => unreachable!("a bulk call has no soft timeout"),
            Err(Refusal::Error(error)) => {
                return slots
                    .into_iter()
                    .for_each(|slot| slot.answer(self.fall_back(&slot.target, error.clone())));
            }
        };
        let (slots, leases) = self.consult_many(slots, leases).await;
        let mut led: Vec<_> = slots.into_iter().zip(leases).collect();
        led.retain_mut(|(_, lease)| lease.begin());
        if led.is_empty() {
            return;
        }

        let keys = led.iter().map(|(slot, _)| slot.target.key().to_owned()).collect();
        let loads: Vec<_> = led.iter().map(|(_, lease)| lease.as_running()).collect();
        let rows = async { load(keys).await.map(HashMap::<K, V>::from_iter) };
        let result =
            running::inside(&loads, self.core.tracer.clone().around(led.len(), rows)).await;
        let result = super::fleet::report_many(&mut led, result).await;
        drop(place);
        match result {
            Ok(Ok(rows)) => {
                for (slot, lease) in led {
                    slot.result = Some(Ok(match rows.get::<K>(lease.key()) {
                        Some(value) => Some(lease.complete(value.clone().into()).0),
                        None => {
                            lease.complete_as_missing();
                            None
                        }
                    }));
                }
            }
            Ok(Err(error)) => {
                let error = Arc::new(error);
                for (slot, lease) in led {
                    lease.end_with(Fault::Error(error.clone()), true);
                    slot.answer(self.fall_back(&slot.target, LoadError::Failed(error.clone())));
                }
            }
            Err(panic) => {
                led.into_iter().for_each(|(_, lease)| lease.end_with(Fault::Panicked, false));
                resume_unwind(panic)
            }
        }
    }
}

/// Ends once every flight has an answer for its key, or any has ended without one.
async fn all_answered_or_any_not<V>(flights: &[&Flight<V>]) {
    let mut registered: Option<(Waker, Vec<_>)> = None;
    poll_fn(|context| {
        let waker = context.waker();
        if !registered.as_ref().is_some_and(|(known, _)| known.will_wake(waker)) {
            let seats = flights.iter().filter_map(|flight| flight.outcome.park(waker.clone()));
            registered = Some((waker.clone(), seats.collect()));
        }
        let mut all = Poll::Ready(());
        for flight in flights {
            match flight.outcome.result() {
                Some(Outcome::Loaded(_) | Outcome::Missing) => {}
                Some(_) => return Poll::Ready(()),
                None => all = Poll::Pending,
            }
        }
        all
    })
    .await;
}
