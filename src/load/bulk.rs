//! Loading many keys with one loader call.
//!
//! A round claims its keys, loads those that it won, and only then waits for
//! the rest. No caller waits for a key while it holds one, so batches that
//! overlap cannot deadlock.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::hash::Hash;
use std::panic::resume_unwind;
use std::sync::Arc;

use super::call::Refusal;
use super::{Answer, Call, Followed, Lease, LoadError, Step, Target, running};
use crate::flight::Fault;

type KeyResult<V, E> = Result<Option<V>, LoadError<E>>;

pub(super) struct Slot<'k, Q: ?Sized, V, E> {
    pub target: Target<'k, Q>,
    result: Option<KeyResult<V, E>>,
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
            targets.into_iter().map(|target| Slot { target, result: None }).collect();
        while slots.iter().any(|slot| slot.result.is_none()) {
            let (mut led, mut leases, mut followed) = (Vec::new(), Vec::new(), Vec::new());
            for slot in slots.iter_mut().filter(|slot| slot.result.is_none()) {
                match self.claim(&mut slot.target) {
                    Step::Done(answer) => slot.answer(answer),
                    Step::Follow(flight) => followed.push((slot, flight)),
                    Step::Lead(lease) => {
                        self.count(&mut slot.target, None);
                        led.push(slot);
                        leases.push(lease);
                    }
                }
            }
            self.lead_many(led, leases, &mut load).await;
            for (slot, flight) in followed {
                match self.follow(&slot.target, &flight).await {
                    Followed::Done(answer) => slot.answer(answer),
                    Followed::Missing => slot.result = Some(Ok(None)),
                    Followed::Abandoned | Followed::LookAgain => {}
                }
            }
        }
        slots.into_iter().filter_map(|slot| slot.result).collect()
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
        #[cfg(feature = "remote")]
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
        #[cfg(feature = "remote")]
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
