//! What a loading call asks for, and the steps that one of its keys can take without waiting:
//! claiming it, and then leading a load, following one or answering.

use std::any::TypeId;
use std::mem::replace;
use std::sync::Arc;

use super::backend::{Joiner, Permit, Refresh};
use super::host::Core;
use super::job::{Job, JobFacts};
use super::key_call::{AcceptedAbsence, Action, Answer, Joined, KeyCall, Terms};
use super::lease::LeaseGuard;
use super::options::LoadOptions;
use super::running;
use super::tier::Change;
use super::waits::{self, Cycle, Wait, is_deeply_nested};
use crate::engine::counters::Count;
use crate::engine::{Accept, Licence, LoadKey, Understands, Verdict, Wish, Won};
use crate::runtime::park::Caller;
use crate::runtime::time::{Nanos, nanos};
use crate::value::error::LoadError;
use crate::value::flight::{Flight, Outcome, Work};
use crate::value::history::Mark;
use crate::value::item::{Served, Source};
use crate::value::lifetime::Lifetime;

/// An answer, or the rest of a call that has to wait or load.
pub(crate) type NowOrLater<T, E, Rest> = Result<Result<T, LoadError<E>>, Rest>;
pub(crate) type AnswerOrFuture<V, E, Rest> = NowOrLater<Served<V>, E, Rest>;

/// One key of a call.
pub(crate) struct Target<'k, Q: ?Sized> {
    pub(super) hash: u32,
    pub(super) key: &'k Q,
    /// The call has just looked the key up, and found no entry.
    pub(super) seems_absent: bool,
}

impl<Q: ?Sized> Clone for Target<'_, Q> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<Q: ?Sized> Copy for Target<'_, Q> {}

impl<'k, Q: ?Sized> Target<'k, Q> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn new(hash: u32, key: &'k Q, seems_absent: bool) -> Self {
        Self { hash, key, seems_absent }
    }
}

/// Who runs the loads that a call leads.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Runner {
    Caller,
    Background,
    /// In the background, with one permit for many callers' keys.
    Batch,
}

/// What a call asks for, whatever its keys.
pub(crate) struct Call<'c, K, V> {
    pub(super) core: &'c Core<K, V>,
    pub(super) caller: Caller,
    pub(super) options: LoadOptions,
    pub(super) runner: Runner,
    pub(super) absence: AcceptedAbsence,
    wants_previous: bool,
    is_infallible: bool,
    /// False for the cache's own work, which is no read of the user's.
    is_use: bool,
    /// The strongest mark on a load that it will wait for.
    pub(super) tolerated: Mark,
    /// Read when first needed, which is early enough.
    terms: Option<Terms>,
    /// Taken for the refresh that the call is about to lead.
    pub(super) permit: Option<Permit<'c>>,
    /// The id of the flights that the caller's next run of its loader is for.
    pub(super) run_id: u64,
    /// Will have the result of the load that the call has started, if it can start only one.
    pub(super) reply: Option<Arc<Flight<V>>>,
    /// The backend has been told that the caller gave up.
    has_left: bool,
    /// The last run of its loader that was allowed to take a load over.
    takeover_run: u64,
}

/// Where one key of a call stands.
pub(super) struct Key<'k, Q: ?Sized, V, E> {
    pub target: Target<'k, Q>,
    pub state: KeyCall<V>,
    pub answer: Option<Answer<V, E>>,
    /// When its next step is due, while it waits.
    pub timer: Option<Nanos>,
    /// A call counts once, however often it claims.
    is_counted: bool,
    has_led: bool,
}

/// A lease that a call has won, with the index of its key.
pub(super) struct Lead<'c, K, V> {
    pub job: Job<K, V, &'c Core<K, V>, usize>,
    pub permit: Option<Permit<'c>>,
    /// The loads that the call may take a result from, with its own last.
    pub flights: Vec<Arc<Flight<V>>>,
}

/// How far a key has got without waiting.
pub(super) enum Progress<'c, K, V, E> {
    Answered(Answer<V, E>),
    Waits(Nanos),
    /// With the old value, if the call returns that and leaves the refresh to others.
    Leads(Box<Lead<'c, K, V>>, Option<Served<V>>),
    /// The key has no entry, and the call did not ask to add one.
    Absent,
}

impl<'k, Q: ?Sized, V, E> Key<'k, Q, V, E> {
    #[inline]
    pub fn new(target: Target<'k, Q>) -> Self {
        let state = KeyCall::default();
        Self { target, state, answer: None, timer: None, is_counted: false, has_led: false }
    }
}

impl<'c, K, V: Clone> Call<'c, K, V> {
    /// For a loader that is shown the old value, and may answer that there is no new one.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn new(core: &'c Core<K, V>, caller: Caller, options: LoadOptions) -> Self {
        Self {
            core,
            caller,
            options,
            runner: Runner::Caller,
            absence: AcceptedAbsence::Stated,
            wants_previous: true,
            is_infallible: false,
            is_use: true,
            tolerated: if options.reloads() { Mark::None } else { Mark::Due },
            terms: None,
            permit: None,
            run_id: 0,
            reply: None,
            has_left: false,
            takeover_run: 0,
        }
    }

    /// For a loader that is not shown the old value.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn without_previous(mut self, absence: AcceptedAbsence) -> Self {
        (self.absence, self.wants_previous) = (absence, false);
        self
    }

    /// For a loader that cannot fail. The only error left is `Recursive`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn infallible(mut self) -> Self {
        (self.is_infallible, self.options.timeout) = (true, None);
        self.without_previous(AcceptedAbsence::None)
    }

    /// For the cache's own work, such as a warm-up.
    pub fn unasked(mut self) -> Self {
        self.is_use = false;
        self
    }

    pub(super) fn terms(&mut self) -> Terms {
        let (engine, options) = (&self.core.engine, self.options);
        *self.terms.get_or_insert_with(|| {
            let now = engine.clock.exact();
            let deadline = now + options.timeout.unwrap_or(engine.settings.wait_timeout);
            Terms {
                since: now,
                deadline: if self.is_infallible { Nanos::MAX } else { deadline },
                soft_deadline: options.soft_timeout.map_or(Nanos::MAX, |timeout| now + timeout),
                tag_generation: engine.tag_generation(),
                absence: self.absence,
                max_age: options.max_age.unwrap_or(Nanos::MAX),
                is_infallible: self.is_infallible,
            }
        })
    }

    /// The load that has used the call's loader up, or may yet.
    pub(super) fn spent_load(&self) -> Option<&Arc<Flight<V>>> {
        self.reply.as_ref().filter(|it| !matches!(it.outcome.result(), Some(Outcome::LookAgain)))
    }

    /// Has the next claim of the key want a load that begins after now.
    #[cold]
    pub(super) fn mark_due<Q: LoadKey<K> + ?Sized>(&self, target: &Target<'_, Q>) {
        self.core
            .before_change(Change::Key { hash: target.hash, grace: self.options.reload_grace });
        self.core.engine.mark(target.hash, target.key, Mark::Due);
    }

    /// A key's first steps. Unless it `adds_key`, it stops at a key that has no entry.
    #[inline]
    pub(super) fn begin<Q, E>(
        &mut self,
        key: &mut Key<'_, Q, V, E>,
        adds_key: bool,
    ) -> Progress<'c, K, V, E>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        if self.options.reloads() {
            self.mark_due(&key.target);
        }
        self.claim(key, adds_key).unwrap_or_else(|action| self.advance(key, action))
    }

    /// Carries out actions until the key has to wait or to load, or has its answer.
    #[inline(never)]
    pub(super) fn advance<Q, E>(
        &mut self,
        key: &mut Key<'_, Q, V, E>,
        mut action: Action<V, E>,
    ) -> Progress<'c, K, V, E>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        loop {
            action = match action {
                Action::Claim => match self.claim(key, true) {
                    Ok(progress) => return progress,
                    Err(action) => action,
                },
                Action::Wait(until) => return Progress::Waits(until),
                Action::TryOldValue => match self.old_value(&key.target, false) {
                    Some(served) => Action::Answer(Ok(served)),
                    None => self.step(key),
                },
                Action::TimeOut => {
                    self.leave(key);
                    Action::Fail(self.timed_out())
                }
                Action::Fail(error) => {
                    Action::Answer(self.old_value(&key.target, true).ok_or(error))
                }
                Action::Answer(answer) => {
                    self.count(key, answer.as_ref().ok().map(|served| served.source));
                    return Progress::Answered(answer);
                }
            }
        }
    }

    pub(super) fn step<Q: ?Sized, E>(&mut self, key: &mut Key<'_, Q, V, E>) -> Action<V, E>
    where
        E: Send + Sync + 'static,
    {
        key.state.step(&self.terms(), self.core.clock.exact())
    }

    /// The error is what to do next.
    #[inline(never)]
    fn claim<Q, E>(
        &mut self,
        key: &mut Key<'_, Q, V, E>,
        adds_key: bool,
    ) -> Result<Progress<'c, K, V, E>, Action<V, E>>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        let (core, hash, mut wish) = (self.core, key.target.hash, self.wish::<E>(adds_key));
        // A loader that brings its own for the key need not rely on a caller in the queue. Only
        // once, or two such loaders would take the lease from each other for ever.
        wish.jumps_queue = self.runner == Runner::Caller
            && !key.has_led
            && running::is_loading_for(core.address());
        wish.expects_private = key.state.expects_private;
        let next = loop {
            wish.licence = match core.engine.claim(hash, key.target.key, &mut wish) {
                Verdict::Serve(served) => {
                    self.count(key, Some(served.source));
                    self.count_fallback(&served);
                    break Ok(Progress::Answered(Ok(served)));
                }
                Verdict::NotFound => break Err(Action::Answer(Err(LoadError::NotFound))),
                Verdict::Absent => break Ok(Progress::Absent),
                Verdict::Due { life, has_failed, overdue_since } => licence(
                    self.may_refresh(hash, &life, has_failed)
                        && overdue_since.is_none_or(|began| self.may_take_over(began)),
                ),
                Verdict::Overdue(began) => {
                    licence(self.spent_load().is_none() && self.may_take_over(began))
                }
                Verdict::Lead(won) => break Ok(self.lead(key, won, wish.licence)),
                Verdict::Follow(flights) => match Wait::begin(flights[flights.len() - 1].id) {
                    Ok(wait) => {
                        key.state.moved_on();
                        self.follow(key, flights, wait, wish.licence);
                        return Err(self.step(key));
                    }
                    Err(Cycle::Imposed) => Licence::Alongside,
                    Err(Cycle::OfLoaders) => break Err(Action::Answer(Err(LoadError::Recursive))),
                },
                Verdict::Recursive(id) => match Wait::begin(id) {
                    Err(Cycle::Imposed) => Licence::Alongside,
                    _ => break Err(Action::Answer(Err(LoadError::Recursive))),
                },
                Verdict::BackOff { fault, .. } => {
                    let error = fault.as_ref().and_then(LoadError::from_fault);
                    break Err(Action::Fail(error.expect("a call gets only faults that it knows")));
                }
            }
        };
        key.state.moved_on();
        next
    }

    #[inline]
    fn wish<E: 'static>(&mut self, adds_key: bool) -> Wish {
        if self.run_id == 0 || self.runner != Runner::Caller {
            self.run_id = running::new_id();
        }
        let LoadOptions { accept, soft_timeout, .. } = self.options;
        let prefers_old = self.core.backend.prefers_old_values();
        Wish {
            id: self.run_id,
            work: Work::Loader,
            // With a soft timeout the call waits for a new value first.
            accept: match accept {
                Accept::Stale if soft_timeout.is_some() && !prefers_old => Accept::Fresh,
                accept => accept,
            },
            prefers_old,
            tolerated: self.tolerated,
            licence: Licence::Ask,
            understands: match self.is_infallible {
                true => Understands::Nothing,
                false => Understands::ErrorsOf(TypeId::of::<E>()),
            },
            max_age: self.options.max_age.unwrap_or(Nanos::MAX),
            takes_absence: self.absence >= AcceptedAbsence::Stated,
            expects_private: false,
            jumps_queue: false,
            adds_key,
            is_use: self.is_use,
            wants_previous: self.wants_previous,
            leaves_refresh: self.runner != Runner::Caller,
            is_running: running::is_running,
            is_deeply_nested,
            draw: None,
        }
    }

    /// Whether to reload a value that the caller could take as it is. Such a caller never waits.
    fn may_refresh(&mut self, hash: u32, life: &Lifetime, has_failed: bool) -> bool {
        let (core, is_background) = (self.core, self.runner != Runner::Caller);
        let (backend, now) = (&core.services.backend, core.clock.now());
        // A refresh that the user asks for is no probe.
        let is_asked_for = self.tolerated == Mark::None;
        if (is_background && core.shutdown.begun.is_closed())
            || !(is_asked_for || backend.is_refresh_wanted(life.is_fresh(now), has_failed, now))
        {
            return false;
        }
        // A background load can wait for the key's other loaders, and its caller need not.
        if core.engine.obstacle(hash, core.permits_per_key()).is_some() {
            return is_background;
        }
        let is_batched = self.runner == Runner::Batch;
        if self.permit.is_some() || (is_batched && backend.has_free_permit()) {
            return true;
        }
        let needed_by = if life.may_revalidate(now) { life.stale_until } else { life.gone_at };
        let due_since = (!life.is_marked()).then_some(life.refresh_at);
        let Some(permit) = backend.enter_to_refresh(Refresh { hash, due_since, needed_by }, now)
        else {
            return false;
        };
        // A batch takes its own permit, but the newest may be at the end of a long queue.
        self.permit = (!is_batched || backend.is_in_demand()).then_some(permit);
        true
    }

    /// One run of a loader is one query, however many keys it takes over.
    fn may_take_over(&mut self, began: Nanos) -> bool {
        if self.takeover_run != self.run_id && self.core.backend.allows_takeover(began) {
            self.takeover_run = self.run_id;
        }
        self.takeover_run == self.run_id
    }

    fn lead<Q: LoadKey<K> + ?Sized, E>(
        &mut self,
        key: &mut Key<'_, Q, V, E>,
        won: Won<V>,
        licence: Licence,
    ) -> Progress<'c, K, V, E> {
        let Won { flight, earlier: mut flights, life, servable_as, .. } = won;
        let core = self.core;
        // First, so that a panic below ends the lease.
        let mut lease = LeaseGuard::new(core, key.target.hash, flight.clone(), life.is_some());
        lease.is_apart = won.is_apart;
        if let Some(grace) = self.options.max_age {
            core.before_change(Change::Key { hash: key.target.hash, grace });
        }
        if won.is_takeover {
            core.tracer.took_over(flight.takeovers);
        }
        flights.push(flight);
        self.count(key, won.served.as_ref().map(|served| served.source));
        won.served.iter().for_each(|served| self.count_fallback(served));
        // A loader that waits for its own cache holds a permit, and must not wait for more.
        let is_inside = servable_as.is_none() && running::is_loading_for(core.address());
        let facts = JobFacts {
            life,
            servable_as,
            has_failed: won.has_failed,
            is_takeover: lease.flight.takeovers > 0,
            pause: won.pause,
            permits_per_key: if is_inside { usize::MAX } else { core.permits_per_key() },
            runs_alongside: licence == Licence::Alongside || won.expects_private,
            expects_private: won.expects_private,
            takes_old: !replace(&mut key.has_led, true) && won.is_only_load,
        };
        let (key, previous) = (key.target.key.to_key(), won.previous);
        let job = Job { lease, key, previous, facts, shared_lease: None, owner: 0 };
        // A caller's loader runs once for all its keys, and so under one permit.
        let permit = self.permit.take_if(|_| self.runner != Runner::Caller);
        Progress::Leads(Box::new(Lead { job, permit, flights }), won.served)
    }

    fn follow<Q: ?Sized, E>(
        &mut self,
        key: &mut Key<'_, Q, V, E>,
        flights: Vec<Arc<Flight<V>>>,
        wait: Wait,
        licence: Licence,
    ) {
        let (engine, last) = (&self.core.engine, &flights[flights.len() - 1]);
        let next_look = match licence {
            Licence::Refused => self.core.backend.next_takeover_try(),
            _ => engine.next_look(last),
        };
        let is_new = key.state.awaited().is_none_or(|awaited| !Arc::ptr_eq(awaited, last));
        if is_new && last.is_queued() {
            let Terms { since, deadline, .. } = self.terms();
            let (flight, stay) = (last.id, since..deadline);
            let joiner = || Joiner { loader: waits::loader_of(flight), flight, keys: 1, stay };
            self.core.backend.caller_joined(joiner, last.is_deserted());
        }
        let had_followed = key.state.has_followed;
        self.join(key, Joined { flights, is_own: false, wait, next_look });
        // The wait starts before the statistics show it, so that whoever then moves a mock clock
        // moves it towards the deadline.
        if self.is_use && !had_followed && key.state.has_followed {
            engine.counters.bump(Count::Coalesced);
        }
        self.count(key, None);
    }

    pub(super) fn join<Q: ?Sized, E>(&mut self, key: &mut Key<'_, Q, V, E>, joined: Joined<V>) {
        if self.is_use {
            joined.flights.iter().for_each(|flight| flight.note_user());
        }
        key.state.join(joined, &self.terms());
    }

    /// Counts the read, as a miss if nothing was served at once.
    #[inline]
    fn count<Q: ?Sized, E>(&self, key: &mut Key<'_, Q, V, E>, served: Option<Source>) {
        if !replace(&mut key.is_counted, true) && self.is_use {
            self.core.engine.count_read(match served {
                Some(Source::Fresh) => Count::Hits,
                Some(Source::Stale) => Count::StaleHits,
                _ => Count::Misses,
            });
        }
    }

    #[inline]
    fn count_fallback(&self, served: &Served<V>) {
        if served.is_fallback && self.is_use {
            self.core.engine.counters.bump(Count::Fallbacks);
        }
    }

    /// A stored value that the caller will take when its load `has_failed`, or else is late.
    pub(super) fn old_value<Q: LoadKey<K> + ?Sized>(
        &self,
        target: &Target<'_, Q>,
        has_failed: bool,
    ) -> Option<Served<V>> {
        let (engine, LoadOptions { accept, max_age, .. }) = (&self.core.engine, self.options);
        let old = engine.fall_back(target.hash, target.key, accept, self.is_use, has_failed)?;
        max_age.is_none_or(|max_age| nanos(old.age) <= max_age).then_some(old)
    }

    pub(super) fn timed_out<E>(&self) -> LoadError<E> {
        self.core.engine.counters.bump(Count::Timeouts);
        self.core.tracer.timed_out();
        LoadError::Timeout
    }
}

impl<K, V> Call<'_, K, V> {
    /// The caller gives up on a key that has no answer. That is how the cache learns how long
    /// callers stay.
    #[cold]
    pub(super) fn leave<Q: ?Sized, E>(&mut self, key: &mut Key<'_, Q, V, E>) {
        let (backend, Some(terms)) = (&self.core.services.backend, self.terms) else { return };
        if !replace(&mut self.has_left, true) {
            backend.caller_left(key.target.hash, terms.since);
        }
        let queued = key.state.awaited().filter(|flight| flight.is_queued()).cloned();
        key.state = KeyCall::default();
        if let Some(flight) = queued.filter(|flight| flight.is_deserted()) {
            backend.deserted(waits::loader_of(flight.id), flight.id);
        }
    }
}

fn licence(is_granted: bool) -> Licence {
    if is_granted { Licence::Granted } else { Licence::Refused }
}
