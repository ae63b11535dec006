//! One loading call: what it asks of the engine, its deadline, and its counts.

use super::follow::Follower;
use super::limiter::Permit;
use super::tier::Change;
use super::{Core, LoadOptions, running};
use crate::engine::counters::Count;
use crate::engine::{Accept, Claimant, LoadKey, Mark, Verdict, Won};
use crate::runtime::park::Caller;
use crate::runtime::time::Nanos;
use crate::value::error::LoadError;
use crate::value::flight::Fault;
use crate::value::item::{Served, Source};
use crate::value::lifetime::Lifetime;

pub(crate) type Answer<V, E> = Result<Served<V>, LoadError<E>>;

/// An answer, or the rest of a call that has to wait or load.
pub(crate) type AnswerOrFuture<V, E, Rest> = Result<Answer<V, E>, std::pin::Pin<Box<Rest>>>;

/// One key of a call.
pub(crate) struct Target<'k, Q: ?Sized> {
    pub(super) hash: u32,
    pub(super) key: &'k Q,
    /// A call counts once, however often it claims.
    is_counted: bool,
    pub(super) has_followed: bool,
    /// The call has just looked the key up, and found no entry.
    pub(super) seems_absent: bool,
}

impl<'k, Q: ?Sized> Target<'k, Q> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn new(hash: u32, key: &'k Q, seems_absent: bool) -> Self {
        Self { hash, key, is_counted: false, has_followed: false, seems_absent }
    }
}

/// Which reports that a key has no value a call accepts from other callers' loads.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum AcceptedAbsence {
    /// Its own loader has to give a value.
    None,
    /// Only a loader's own word for it.
    Stated,
    /// Also a bulk loader's leaving the key out.
    Any,
}

/// Who runs the loads that a call leads.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Runner {
    /// The caller, at once if nothing holds it up.
    Caller,
    /// The caller, after it has claimed its other keys too.
    BulkCaller,
    Background,
    /// In the background, with one permit for many callers' keys.
    Batch,
}

pub(super) enum ClaimResult<V, E> {
    Done(Answer<V, E>),
    Lead(Won<V>),
    Follow(Follower<V>),
}

pub(crate) struct Call<'c, K, V> {
    pub(super) core: &'c Core<K, V>,
    pub(super) caller: Caller,
    pub(super) options: LoadOptions,
    pub(super) runner: Runner,
    pub(super) absence: AcceptedAbsence,
    wants_previous: bool,
    /// The call has no error to return, so nothing but a value ends its wait.
    pub(super) is_infallible: bool,
    /// False for the cache's own work, which is no read of the user's.
    pub(super) is_use: bool,
    /// The caller is one of this cache's loaders, and may be holding the cap.
    pub(super) is_nested: bool,
    pub(super) has_consulted: bool,
    /// It gave a lease up at its soft timeout, and then found no old value to take.
    pub(super) has_missed_old_value: bool,
    /// False once the call has chosen to wait out a load that it started in the background.
    pub(super) may_take_over: bool,
    /// Taken for the load that the call is about to lead.
    pub(super) permit: Option<Permit<'c>>,
    /// The id of the flights of a bulk call's round.
    pub(super) round_id: u64,
    /// The time and the tag generation at its start. Read when first needed, which is early enough.
    start: Option<(Nanos, u64)>,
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
            is_nested: running::is_loading_for(core.address()),
            has_consulted: false,
            has_missed_old_value: false,
            may_take_over: true,
            permit: None,
            round_id: 0,
            start: None,
        }
    }

    /// For a loader that is not shown the old value.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn plain(mut self, absence: AcceptedAbsence) -> Self {
        (self.absence, self.wants_previous) = (absence, false);
        self
    }

    /// For a loader that cannot fail. The only error left is `Recursive`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn infallible(mut self) -> Self {
        (self.is_infallible, self.options.timeout) = (true, None);
        self.plain(AcceptedAbsence::None)
    }

    /// For the cache's own work, such as a warm-up.
    pub fn unasked(mut self) -> Self {
        self.is_use = false;
        self
    }

    fn start(&mut self) -> (Nanos, u64) {
        let engine = &self.core.engine;
        *self.start.get_or_insert_with(|| (engine.clock.exact(), engine.tag_generation()))
    }

    pub(super) fn tag_generation(&mut self) -> u64 {
        self.start().1
    }

    pub(super) fn deadline(&mut self) -> Nanos {
        let timeout = self.options.timeout.unwrap_or(self.core.engine.settings.wait_timeout);
        let deadline = self.start().0 + timeout;
        if self.is_infallible { Nanos::MAX } else { deadline }
    }

    pub(super) fn soft_deadline(&mut self) -> Option<Nanos> {
        self.options.soft_timeout.map(|timeout| self.start().0 + timeout)
    }

    /// Must come before the first claim.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn prepare<Q: LoadKey<K> + ?Sized, E>(
        &self,
        target: &Target<'_, Q>,
    ) -> Result<(), LoadError<E>> {
        if self.options.reloads() && !self.mark_due(target) {
            Err(LoadError::Recursive)
        } else {
            Ok(())
        }
    }

    #[cold]
    fn mark_due<Q: LoadKey<K> + ?Sized>(&self, &Target { hash, key, .. }: &Target<'_, Q>) -> bool {
        // The mark would supersede the caller's own load, and so hide it from the claim.
        if self.core.engine.flight_id(hash, key).is_some_and(running::is_running) {
            return false;
        }
        self.core.before_change(Change::Key { hash, grace: self.options.reload_grace });
        self.core.engine.mark(hash, key, Mark::Due);
        true
    }

    /// Does not wait. The caller counts a lease's read, with [`count`](Self::count).
    #[inline(never)]
    pub(super) fn claim<Q, E>(&mut self, target: &mut Target<'_, Q>) -> ClaimResult<V, E>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        let core = self.core;
        let understands = |fault: &Fault| !matches!(fault, Fault::Error(error) if !error.is::<E>());
        let mut claimant = CallClaimant { call: self, understands };
        match core.engine.claim(target.hash, target.key, &mut claimant) {
            Verdict::Serve(served) => {
                self.count(target, Some(served.source));
                ClaimResult::Done(Ok(served))
            }
            Verdict::Lead(won) => {
                if won.is_takeover {
                    core.tracer.took_over(won.flight.takeovers);
                }
                ClaimResult::Lead(won)
            }
            other => self.neither_serve_nor_lead(target, other),
        }
    }

    #[cold]
    fn neither_serve_nor_lead<Q, E>(
        &mut self,
        target: &mut Target<'_, Q>,
        verdict: Verdict<V>,
    ) -> ClaimResult<V, E>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        if self.runner != Runner::BulkCaller {
            self.permit = None;
        }
        let step = match verdict {
            // The wait starts before the statistics show it, so that whoever
            // then moves a mock clock moves it towards the deadline.
            Verdict::Follow(flight)
                if let Some(follower) = Follower::new(flight.clone(), self.deadline(), false) =>
            {
                let is_first = self.is_use && !std::mem::replace(&mut target.has_followed, true);
                self.core.engine.counters.add(Count::Coalesced, is_first.into());
                ClaimResult::Follow(follower)
            }
            Verdict::BackOff { fault: Some(fault), .. }
                if let Some(error) = LoadError::from_fault(&fault) =>
            {
                ClaimResult::Done(self.fall_back(target, error))
            }
            _ => ClaimResult::Done(Err(LoadError::Recursive)),
        };
        self.count(
            target,
            if let ClaimResult::Done(Ok(served)) = &step { Some(served.source) } else { None },
        );
        step
    }

    /// Counts the read, as a miss if nothing was served at once.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn count<Q: ?Sized>(&self, target: &mut Target<'_, Q>, served: Option<Source>) {
        if !std::mem::replace(&mut target.is_counted, true) && self.is_use {
            self.core.engine.count_read(match served {
                Some(Source::Fresh) => Count::Hits,
                Some(Source::Stale) => Count::StaleHits,
                _ => Count::Misses,
            });
        }
    }

    /// A stored value that the caller will take when its load has failed or is late.
    pub(super) fn old_value<Q: LoadKey<K> + ?Sized>(
        &self,
        target: &Target<'_, Q>,
    ) -> Option<Served<V>> {
        self.core.engine.fall_back(target.hash, target.key, self.options.accept, self.is_use)
    }

    pub(super) fn fall_back<Q: LoadKey<K> + ?Sized, E>(
        &self,
        target: &Target<'_, Q>,
        error: LoadError<E>,
    ) -> Answer<V, E> {
        self.old_value(target).ok_or(error)
    }

    pub(super) fn timed_out<E>(&self) -> LoadError<E> {
        self.core.engine.counters.bump(Count::Timeouts);
        self.core.tracer.timed_out();
        LoadError::Timeout
    }

    /// Whether the call needs nothing of the driver, if its key and the cap let its loader begin.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn suits_short_path(&self) -> bool {
        self.runner == Runner::Caller
            && (self.options.timeout.is_none() || self.caller == Caller::Thread)
            && self.core.tier.get().is_none()
    }

    /// Whether the caller's loader may begin at once, as far as the call and the cap go.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn is_clear_to_run(&mut self) -> bool {
        let needs_no_driver = self.suits_short_path();
        if let Some(limiter) = &self.core.services.limiter
            && needs_no_driver
            && self.permit.is_none()
            && !self.is_nested
        {
            self.permit = limiter.try_enter();
            return self.permit.is_some();
        }
        needs_no_driver
    }
}

/// A call as the engine sees it.
struct CallClaimant<'a, 'c, K, V, U> {
    call: &'a mut Call<'c, K, V>,
    understands: U,
}

impl<K, V: Clone, U: Fn(&Fault) -> bool> Claimant for CallClaimant<'_, '_, K, V, U> {
    const IS_MANUAL: bool = false;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn accept(&self) -> Accept {
        let LoadOptions { accept, soft_timeout, .. } = self.call.options;
        // With a soft timeout the call waits for a new value first.
        if accept == Accept::Stale && soft_timeout.is_some() { Accept::Fresh } else { accept }
    }

    fn may_refresh(&mut self, hash: u32, life: &Lifetime, now: Nanos) -> bool {
        let Call { core, runner, permit, .. } = &mut *self.call;
        let is_background = matches!(runner, Runner::Background | Runner::Batch);
        if is_background && core.is_shutting_down() {
            return false;
        }
        // A background load can wait for the key's other loaders, and its caller need not.
        if core.engine.has_superseded_loads(hash)
            && core.engine.obstacle(hash, None, core.permits_per_key(false)).is_some()
        {
            return is_background;
        }
        match &core.services.limiter {
            // A batch takes its own permit, but the newest may be at the end of a long queue.
            Some(limiter)
                if permit.is_none() && (*runner != Runner::Batch || limiter.queued() > 0) =>
            {
                *permit = limiter.enter_to_refresh(hash, life, now);
                permit.is_some()
            }
            _ => true,
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn prepare_to_lead(&mut self) -> (u64, bool) {
        let id = if self.call.runner == Runner::BulkCaller {
            self.call.round_id
        } else {
            running::new_id()
        };
        (id, !self.call.is_clear_to_run())
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn is_use(&self) -> bool {
        self.call.is_use
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn wants_previous(&self) -> bool {
        self.call.wants_previous
    }

    fn may_take_over(&self) -> bool {
        self.call.may_take_over
    }

    fn jumps_queue(&self) -> bool {
        self.call.is_nested && self.call.core.services.limiter.is_some()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn is_running(&self, id: u64) -> bool {
        running::is_running(id)
    }

    fn understands(&self, fault: &Fault) -> bool {
        !self.call.is_infallible && (self.understands)(fault)
    }
}
