//! One loading call: claim, then serve, lead or follow, until there is an answer.

use std::borrow::Borrow;
use std::panic::resume_unwind;
use std::sync::Arc;

use super::{Core, Lease, LoadError, LoadOptions, Place, address, running};
use crate::engine::counters::Count;
use crate::engine::{Accept, Mark, Request, Verdict};
use crate::runtime::park::{Caller, unless};
use crate::runtime::signal::Signal;
use crate::runtime::time::Nanos;
use crate::value::flight::{Fault, Flight, Outcome};
use crate::value::item::{Item, Previous, Served, Source};

pub(crate) type Answer<V, E> = Result<Served<V>, LoadError<E>>;

/// One key of a call.
pub(crate) struct Target<'k, Q: ?Sized> {
    pub(super) hash: u32,
    key: &'k Q,
    /// A call counts once, however often it claims.
    is_counted: bool,
    has_followed: bool,
}

impl<'k, Q: ?Sized> Target<'k, Q> {
    pub fn new(hash: u32, key: &'k Q) -> Self {
        Self { hash, key, is_counted: false, has_followed: false }
    }

    /// For work that is no read of the user's.
    pub fn uncounted(hash: u32, key: &'k Q) -> Self {
        Self { hash, key, is_counted: true, has_followed: true }
    }

    pub(super) fn key(&self) -> &'k Q {
        self.key
    }
}

pub(crate) enum Step<K, V, E> {
    Done(Answer<V, E>),
    Lead(Lease<K, V>),
    Follow(Arc<Flight<V>>),
}

pub(crate) enum Followed<V, E> {
    Done(Answer<V, E>),
    Missing,
    Abandoned,
    LookAgain,
}

/// Why a load may not start.
pub(super) enum Refusal<V, E> {
    Error(LoadError<E>),
    /// The soft timeout passed, and this will do.
    Stale(Served<V>),
}

pub(crate) struct Call<'c, K, V> {
    pub(super) core: &'c Core<K, V>,
    caller: Caller,
    pub(super) options: LoadOptions,
    /// The caller is one of this cache's loaders, and may be holding the cap.
    pub is_nested: bool,
    /// Read when first needed, so that a stale hit reads no exact time.
    began: Option<Nanos>,
    pub(super) has_consulted: bool,
}

impl<'c, K, V: Clone> Call<'c, K, V> {
    pub fn new(core: &'c Core<K, V>, caller: Caller, options: LoadOptions) -> Self {
        let is_nested = core.gate.is_some() && running::is_loading_for(address(&core.engine));
        Self { core, caller, options, is_nested, began: None, has_consulted: false }
    }

    pub(super) fn began(&mut self) -> Nanos {
        *self.began.get_or_insert_with(|| self.core.engine.clock.exact())
    }

    pub fn deadline(&mut self) -> Nanos {
        self.began() + self.options.timeout.unwrap_or(self.core.engine.settings.wait_timeout)
    }

    /// Must come before the first claim.
    pub fn prepare<Q, E>(&self, target: &Target<'_, Q>) -> Result<(), LoadError<E>>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        if self.options.reloads() {
            // The mark would fence the caller's own load, and so hide it from the claim.
            if self.core.engine.flight_id(target.hash, target.key).is_some_and(running::is_running)
            {
                return Err(LoadError::Recursive);
            }
            self.core.before_change(super::tier::Change::Key {
                hash: target.hash,
                grace: self.options.reload_grace,
            });
            self.core.engine.mark(target.hash, target.key, Mark::Due);
        }
        Ok(())
    }

    /// Does not wait. The caller counts a lease's read, with [`count`](Self::count).
    pub fn claim<Q, E>(&mut self, target: &mut Target<'_, Q>) -> Step<K, V, E>
    where
        K: Borrow<Q>,
        Q: Eq + ToOwned<Owned = K> + ?Sized,
        E: Send + Sync + 'static,
    {
        let (engine, gate) = (&*self.core.engine, self.core.gate.as_ref());
        let waits_first =
            self.options.accept == Accept::Stale && self.options.soft_timeout.is_some();
        let request = Request {
            accept: if waits_first { Accept::Fresh } else { self.options.accept },
            may_refresh: gate.is_none_or(|gate| !gate.is_full()),
            will_queue: gate.is_some() && !self.is_nested,
            jumps_queue: self.is_nested,
            is_running: running::is_running,
            understands: |fault| !matches!(fault, Fault::Error(error) if !error.is::<E>()),
        };
        let step = match engine.claim(target.hash, target.key, &request) {
            Verdict::Lead(won) => return Step::Lead(Lease::new(self.core, target.hash, won)),
            Verdict::Serve(served) => Step::Done(Ok(served)),
            Verdict::Recursive => Step::Done(Err(LoadError::Recursive)),
            Verdict::BackOff(failure) => {
                let error = LoadError::from_fault(&failure.fault).expect("it was understood");
                Step::Done(self.fall_back(target, error))
            }
            Verdict::Follow(flight) => {
                // The wait starts before the statistics show it, so that whoever
                // then moves a mock clock moves it towards the deadline.
                self.began();
                let is_first = !std::mem::replace(&mut target.has_followed, true);
                engine.counters.add(Count::Coalesced, is_first.into());
                Step::Follow(flight)
            }
        };
        self.count(
            target,
            if let Step::Done(Ok(served)) = &step { Some(served.source) } else { None },
        );
        step
    }

    /// Counts the read, as a miss if nothing was served at once.
    pub fn count<Q: ?Sized>(&self, target: &mut Target<'_, Q>, served: Option<Source>) {
        if !std::mem::replace(&mut target.is_counted, true) {
            self.core.engine.count_read(match served {
                Some(Source::Fresh) => Count::Hits,
                Some(Source::Stale) => Count::StaleHits,
                _ => Count::Misses,
            });
        }
    }

    /// A stored value that the caller will take instead of `error`, or the error.
    pub fn fall_back<Q, E>(&self, target: &Target<'_, Q>, error: LoadError<E>) -> Answer<V, E>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        self.core.engine.fall_back(target.hash, target.key, self.options.accept).ok_or(error)
    }

    pub(super) fn timed_out<E>(&self) -> LoadError<E> {
        self.core.engine.counters.bump(Count::Timeouts);
        self.core.tracer.timed_out();
        LoadError::Timeout
    }

    /// Waits for `signal` until `until`. The error is a value taken at the soft timeout.
    async fn wait<'s, Q, T>(
        &mut self,
        target: &Target<'_, Q>,
        signal: &'s Signal<T>,
        until: Nanos,
    ) -> Result<Option<&'s T>, Served<V>>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let engine = &*self.core.engine;
        let soft_deadline = self.options.soft_timeout.map(|timeout| self.began() + timeout);
        if let Some(soft_deadline) = soft_deadline.filter(|soft| *soft <= until)
            && self.caller.wait(signal, &engine.clock, soft_deadline).await.is_none()
            && let Some(served) = engine.fall_back(target.hash, target.key, self.options.accept)
        {
            return Err(served);
        }
        Ok(self.caller.wait(signal, &engine.clock, until).await)
    }

    /// Waits for a flight that the caller has joined, while its lease lasts.
    pub async fn follow<Q, E>(
        &mut self,
        target: &Target<'_, Q>,
        flight: &Flight<V>,
    ) -> Followed<V, E>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
        E: Send + Sync + 'static,
    {
        let (deadline, next_look) = (self.deadline(), self.core.engine.next_look(flight));
        let error = match self.wait(target, &flight.outcome, deadline.min(next_look)).await {
            Err(stale) => return Followed::Done(Ok(stale)),
            Ok(Some(Outcome::Loaded(value))) => {
                let served =
                    Served { coalesced: target.has_followed, ..Served::loaded(value.clone()) };
                return Followed::Done(Ok(served));
            }
            Ok(Some(Outcome::Missing)) => return Followed::Missing,
            Ok(Some(Outcome::Abandoned)) => return Followed::Abandoned,
            // A caller that is out of time must not start another load.
            Ok(Some(Outcome::Superseded)) => {
                (self.core.engine.clock.exact() >= deadline).then(|| self.timed_out())
            }
            Ok(Some(Outcome::Failed(fault))) => LoadError::from_fault(fault),
            Ok(None) => (deadline < next_look).then(|| self.timed_out()),
        };
        error.map_or(Followed::LookAgain, |error| Followed::Done(self.fall_back(target, error)))
    }

    /// Takes a place at the load cap, if there is a cap. A refresh that nobody
    /// `needs` never queues, and a loader's own loads use the loader's place.
    pub fn reserve<E>(&mut self, is_needed: bool) -> Result<Option<Place>, LoadError<E>> {
        let Some(gate) = self.core.gate.as_ref().filter(|_| !(self.is_nested && is_needed)) else {
            return Ok(None);
        };
        self.began();
        gate.enter(is_needed).map(Some).ok_or_else(|| {
            if is_needed {
                self.core.engine.counters.bump(Count::Overloads);
                self.core.tracer.overloaded();
            }
            LoadError::Overloaded
        })
    }

    /// Waits until one loader may run for `leases`.
    pub(super) async fn enter<Q, E>(
        &mut self,
        target: &Target<'_, Q>,
        leases: &[Lease<K, V>],
    ) -> Result<Option<Place>, Refusal<V, E>>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let is_needed = leases.iter().any(|lease| lease.servable_as.is_none());
        let place = self.reserve(is_needed).map_err(Refusal::Error)?;
        if let Some(turn) = place.as_ref().and_then(Place::turn) {
            let deadline = self.deadline();
            leases.iter().for_each(|lease| lease.hold_until(deadline));
            if self.wait(target, turn, deadline).await.map_err(Refusal::Stale)?.is_none() {
                return Err(Refusal::Error(self.timed_out()));
            }
        }
        Ok(place)
    }

    /// The whole of a call that brings its own loader.
    pub async fn get_or_load<Q, E, F>(
        mut self,
        mut target: Target<'_, Q>,
        load: impl FnOnce(Option<Previous<V>>) -> F,
    ) -> Answer<V, E>
    where
        K: Borrow<Q>,
        Q: Eq + ToOwned<Owned = K> + ?Sized,
        E: Send + Sync + 'static,
        F: Future<Output = Result<Item<V>, E>>,
    {
        self.prepare(&target)?;
        loop {
            match self.claim(&mut target) {
                Step::Done(answer) => return answer,
                Step::Follow(flight) => {
                    if let Followed::Done(answer) = self.follow(&target, &flight).await {
                        return answer;
                    }
                }
                Step::Lead(mut lease) => {
                    self.count(&mut target, None);
                    let place = match self.enter(&target, std::slice::from_ref(&lease)).await {
                        Ok(place) => place,
                        Err(Refusal::Stale(served)) => return Ok(served),
                        Err(Refusal::Error(error)) => return self.fall_back(&target, error),
                    };
                    match self.consult(&target, lease).await {
                        Ok(still_to_load) => lease = still_to_load,
                        Err(Some(answer)) => return answer,
                        Err(None) => continue,
                    }
                    if lease.begin() {
                        return self.lead(&target, lease, place, load).await;
                    }
                }
            }
        }
    }

    async fn lead<Q, E, F>(
        mut self,
        target: &Target<'_, Q>,
        mut lease: Lease<K, V>,
        place: Option<Place>,
        load: impl FnOnce(Option<Previous<V>>) -> F,
    ) -> Answer<V, E>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
        E: Send + Sync + 'static,
        F: Future<Output = Result<Item<V>, E>>,
    {
        let (caller, clock) = (self.caller, &self.core.engine.clock);
        let deadline =
            (caller == Caller::Task && self.options.timeout.is_some()).then(|| self.deadline());
        let too_late = async {
            match deadline {
                Some(deadline) => caller.sleep(clock, deadline).await,
                None => std::future::pending().await,
            }
        };
        let result = unless(too_late, lease.run(Vec::new(), load)).await;
        drop(place);
        match result {
            Some(Ok(Ok(item))) => Ok(Served::loaded(lease.complete(item).0)),
            Some(Ok(Err(error))) => {
                let error = Arc::new(error);
                lease.end_with(Fault::Error(error.clone()), true);
                self.fall_back(target, LoadError::Failed(error))
            }
            // The next caller brings another loader, so a panic causes no backoff.
            Some(Err(panic)) => {
                lease.end_with(Fault::Panicked, false);
                resume_unwind(panic)
            }
            None => self.fall_back(target, self.timed_out()),
        }
    }
}
