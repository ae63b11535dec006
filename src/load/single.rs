//! A call for one key that brings its own loader.
//!
//! A leader that nothing holds up takes the [short path](super::short). Whatever has to wait
//! goes on in [`Call::finish`].

use std::future::{poll_fn, ready};
use std::panic::resume_unwind;
use std::pin::pin;
use std::task::Poll;

use super::Core;
use super::call::{Answer, AnswerOrFuture, Call, ClaimResult, Target};
use super::driver::{self, LeasedKey, NotRun, WaitRules};
use super::follow::Follower;
use super::holder::Holder;
use super::short::{BarePermit, BorrowedHolder, ShortLoad, load_absent};
use crate::engine::{Accept, LoadKey};
use crate::runtime::park::{Caller, block_on};
use crate::runtime::time::Nanos;
use crate::value::error::LoadError;
use crate::value::flight::Outcome;
use crate::value::item::{Item, Previous, Served, Source};

/// What a call does after its first claim.
enum FirstStep<'c, K, V, E> {
    Done(Answer<V, E>),
    Run(ShortLoad<'c, K, V>, Option<Previous<V>>),
    Wait(NextStep<'c, K, V>),
}

enum NextStep<'c, K, V> {
    Lead(Box<LeasedKey<K, V, &'c Core<K, V>, ()>>),
    Follow(Follower<V>),
}

impl<'c, K, V> NextStep<'c, K, V> {
    #[cold]
    fn lead<Q>(
        holder: BorrowedHolder<'c, K, V>,
        target: &Target<'_, Q>,
        previous: Option<Previous<V>>,
        servable_as: Option<Source>,
    ) -> Self
    where
        Q: LoadKey<K> + ?Sized,
    {
        Self::Lead(Box::new(LeasedKey::new(holder, target.key.to_key(), previous, servable_as, ())))
    }
}

impl<'c, K: Eq, V: Clone> Call<'c, K, V> {
    /// The whole of a blocking call.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn get_or_load<Q, E>(
        self,
        target: Target<'_, Q>,
        load: impl FnOnce(Option<Previous<V>>) -> Result<Item<V>, E>,
    ) -> Answer<V, E>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        let load = match self.may_lead_absent() {
            true => match load_absent(self.core, &target, self.options.accept, load) {
                Ok(answer) => return answer,
                Err(load) => load,
            },
            false => load,
        };
        self.get_or_load_by_claim(target, load)
    }

    /// As `get_or_load`, for a key that is known not to be a usual miss.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn get_or_load_by_claim<Q, E>(
        mut self,
        mut target: Target<'_, Q>,
        load: impl FnOnce(Option<Previous<V>>) -> Result<Item<V>, E>,
    ) -> Answer<V, E>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        match self.first_claim(&mut target) {
            FirstStep::Done(answer) => answer,
            FirstStep::Run(short, previous) => {
                short.run(target.key, self.options.accept, || load(previous))
            }
            FirstStep::Wait(next) => self.finish_blocking(next, target, load),
        }
    }

    #[cold]
    fn finish_blocking<Q, E>(
        self,
        next: NextStep<'c, K, V>,
        target: Target<'_, Q>,
        load: impl FnOnce(Option<Previous<V>>) -> Result<Item<V>, E>,
    ) -> Answer<V, E>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        block_on(self.finish(target, next, |previous| ready(load(previous))))
    }

    /// The answer of a task's call if there is one at once, and otherwise the rest of the call.
    /// That is boxed, so that the caller's future has no room to make for it or for the loader's.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn get_or_load_async<Q, E, F: Future>(
        self,
        mut target: Target<'_, Q>,
        load: impl FnOnce(Option<Previous<V>>) -> F,
        to_item: impl FnOnce(F::Output) -> Result<Item<V>, E>,
    ) -> AnswerOrFuture<V, E, impl Future<Output = Answer<V, E>>>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        let (key, accept) = (target.key, self.options.accept);
        let short = self.may_lead_absent().then(|| ShortLoad::of_absent(self.core, &target));
        let rest = match short.flatten() {
            Some(short) => Ok((short, None)),
            None => {
                let mut call = self;
                match call.first_claim(&mut target) {
                    FirstStep::Done(answer) => return Ok(answer),
                    FirstStep::Run(short, previous) => Ok((short, previous)),
                    FirstStep::Wait(next) => Err(Box::new((next, call, target))),
                }
            }
        };
        Err(Box::pin(async move {
            let (short, mut previous) = match rest {
                Ok(running) => running,
                Err(rules) => {
                    let load = |previous| async { to_item(load(previous).await) };
                    return Box::pin(rules.1.finish(rules.2, rules.0, load)).await;
                }
            };
            let (mut load, mut loader) = (Some(load), pin!(None));
            let result = poll_fn(|context| {
                // Built in here, so that a panic in that is the loader's too.
                short.poll_inside(|| {
                    if let Some(load) = load.take() {
                        loader.set(Some(load(previous.take())));
                    }
                    loader
                        .as_mut()
                        .as_pin_mut()
                        .map_or(Poll::Pending, |loader| loader.poll(context))
                })
            })
            .await;
            loader.set(None);
            short.end_leases(key, accept, result.map(to_item))
        }))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn may_lead_absent(&self) -> bool {
        !self.options.reloads() && (self.options.timeout.is_none() || self.caller == Caller::Thread)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn first_claim<Q, E>(&mut self, target: &mut Target<'_, Q>) -> FirstStep<'c, K, V, E>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        if let Err(recursive) = self.prepare(target) {
            return FirstStep::Done(Err(recursive));
        }
        let won = match self.claim(target) {
            ClaimResult::Done(answer) => return FirstStep::Done(answer),
            ClaimResult::Follow(follower) => return FirstStep::Wait(NextStep::Follow(follower)),
            ClaimResult::Lead(won) => won,
        };
        self.count(target, None);
        let mut holder = Holder::new(self.core, target.hash, won.flight);
        if !won.is_queued {
            match ShortLoad::begin(
                BarePermit::of(self.core, self.permit.take()),
                holder,
                self.is_nested,
            ) {
                Ok(short) => return FirstStep::Run(short, won.previous),
                Err(back) => holder = back,
            }
        }
        FirstStep::Wait(NextStep::lead(holder, target, won.previous, won.servable_as))
    }

    /// Follows and leads until there is an answer.
    async fn finish<Q, E, F>(
        mut self,
        mut target: Target<'_, Q>,
        mut next: NextStep<'c, K, V>,
        load: impl FnOnce(Option<Previous<V>>) -> F,
    ) -> Answer<V, E>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
        F: Future<Output = Result<Item<V>, E>>,
    {
        let core = self.core;
        let mut run = loop {
            let mut followed = None;
            match next {
                NextStep::Follow(mut follower) => match self.follow(&target, &mut follower).await {
                    Some(answer) => return answer,
                    None => followed = Some(follower),
                },
                NextStep::Lead(leased) => {
                    let rules = self.wait_rules(&leased.holder);
                    let has_obstacle = driver::obstacle(&leased.holder, self.is_nested).is_some();
                    if has_obstacle {
                        self.permit = None;
                    }
                    // A caller that has a value to take is served by its next claim.
                    let cleared = match has_obstacle && leased.servable_as.is_some() {
                        true => Err(NotRun::LookAgain),
                        false => driver::wait_for_key(&leased.holder, rules).await,
                    };
                    let why = match cleared {
                        Err(why) => leased.stop(why).1,
                        Ok(())
                            if has_obstacle
                                && let Some(follower) = self.hand_over(&leased.holder) =>
                        {
                            leased.holder.release(Outcome::Abandoned);
                            next = NextStep::Follow(follower);
                            continue;
                        }
                        Ok(()) => {
                            let (run, mut not_run) =
                                driver::start(&core, vec![*leased], self.permit.take(), rules)
                                    .await;
                            let Some(((), why)) = not_run.pop() else { break run };
                            why
                        }
                    };
                    if let Some(answer) = self.answer_without_loading(&target, why) {
                        return answer;
                    }
                }
            }
            next = match self.claim(&mut target) {
                ClaimResult::Done(answer) => {
                    if let Some(follower) = followed {
                        follower.moved_on();
                    }
                    return answer;
                }
                ClaimResult::Follow(follower) => NextStep::Follow(follower),
                ClaimResult::Lead(won) => {
                    NextStep::Lead(Box::new(LeasedKey::of(core, &target, won, ())))
                }
            };
            if let Some(follower) = followed {
                follower.moved_on();
            }
        };

        let (scope, previous) = (run.scope(), run.leased[0].previous.take());
        let loader = scope.run(async { load(previous).await.map(|item| vec![Some(item)]) });
        let Some(result) = Caller::Task.timeout(&core.clock, self.loader_deadline(), loader).await
        else {
            drop(run);
            return self.fall_back(&target, self.timed_out());
        };
        let (mut results, panic) = run.end_leases(result).await;
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
        self.answer_with(&target, results.remove(0).1)
    }

    /// A task that has waited for its key may have little time left. If a waiter has more, the
    /// leader is to hand the load over and follow.
    pub(super) fn hand_over(&mut self, holder: &BorrowedHolder<'c, K, V>) -> Option<Follower<V>> {
        let (flight, deadline) = (holder.flight(), self.deadline());
        let has_successor =
            self.caller == Caller::Task && flight.succession.has_later_than(deadline);
        has_successor.then(|| Follower::new(flight.clone(), deadline, false))?
    }

    /// How a call waits for the loader that it will run itself.
    pub(super) fn wait_rules(&mut self, first: &BorrowedHolder<'c, K, V>) -> WaitRules {
        let (deadline, now) = (self.deadline(), self.core.clock.now());
        let has_old_value = self.options.accept == Accept::Stale
            && !self.has_missed_old_value
            && first.flight().history.life.is_some_and(|life| !life.is_gone(now));
        let soft_deadline = self.soft_deadline().filter(|_| has_old_value);
        WaitRules {
            caller: self.caller,
            until: soft_deadline.map_or(deadline, |soft| soft.min(deadline)),
            cut_off: if self.options.timeout.is_some() { deadline } else { Nanos::MAX },
            is_nested: self.is_nested,
            always_queues: self.is_infallible,
            goes_first: first.flight().history.life.is_some_and(|life| life.may_revalidate(now)),
            takes_old: !std::mem::replace(&mut self.has_consulted, true),
        }
    }

    /// When the call's own loader is cancelled. A blocking one cannot be.
    pub(super) fn loader_deadline(&mut self) -> Nanos {
        let is_cancelled = self.caller == Caller::Task && self.options.timeout.is_some();
        if is_cancelled { self.deadline() } else { Nanos::MAX }
    }

    /// `None` means: claim again.
    pub(super) fn answer_without_loading<Q, E>(
        &mut self,
        target: &Target<'_, Q>,
        why: NotRun<V>,
    ) -> Option<Answer<V, E>>
    where
        Q: LoadKey<K> + ?Sized,
    {
        match why {
            NotRun::Taken(value) => Some(Ok(Served::loaded(value))),
            NotRun::Panicked(panic) => resume_unwind(panic),
            NotRun::LookAgain => None,
            NotRun::Overloaded => Some(self.fall_back(target, LoadError::Overloaded)),
            NotRun::Late if self.core.clock.exact() >= self.deadline() => {
                Some(self.fall_back(target, self.timed_out()))
            }
            // Only the soft timeout has passed.
            NotRun::Late => {
                let old = self.old_value(target);
                self.has_missed_old_value |= old.is_none();
                old.map(Ok)
            }
        }
    }

    /// The answer of a call whose own loader has run.
    pub(super) fn answer_with<Q, E>(
        &self,
        target: &Target<'_, Q>,
        result: Result<V, LoadError<E>>,
    ) -> Answer<V, E>
    where
        Q: LoadKey<K> + ?Sized,
    {
        match result {
            Ok(value) => Ok(Served::loaded(value)),
            Err(LoadError::NotFound) => Err(LoadError::NotFound),
            Err(error) => self.fall_back(target, error),
        }
    }
}
