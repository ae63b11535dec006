//! A call for one key that brings its own loader.
//!
//! A leader that nothing holds up takes the [short path](super::short). Whatever has to wait
//! goes on in [`Call::finish`].

use std::future::{poll_fn, ready};
use std::panic::resume_unwind;
use std::pin::pin;
use std::task::Poll;

use super::Core;
use super::call::{Answer, Begun, Call, Step, Target};
use super::driver::{self, Led, NotRun, Waiting};
use super::follow::Follower;
use super::holder::Holder;
use super::short::{Borrowing, Place, ShortLoad, load_absent};
use crate::engine::{Accept, LoadKey};
use crate::runtime::park::{Caller, block_on};
use crate::runtime::time::Nanos;
use crate::value::error::LoadError;
use crate::value::flight::Outcome;
use crate::value::item::{Item, Previous, Served, Source};

/// What a call does after its first claim.
enum First<'c, K, V, E> {
    Done(Answer<V, E>),
    Run(ShortLoad<'c, K, V>, Option<Previous<V>>),
    Wait(Next<'c, K, V>),
}

enum Next<'c, K, V> {
    Lead(Box<Led<K, V, &'c Core<K, V>, ()>>),
    Follow(Follower<V>),
}

impl<'c, K, V> Next<'c, K, V> {
    #[cold]
    fn lead<Q>(
        holder: Borrowing<'c, K, V>,
        target: &Target<'_, Q>,
        previous: Option<Previous<V>>,
        servable_as: Option<Source>,
    ) -> Self
    where
        Q: LoadKey<K> + ?Sized,
    {
        Self::Lead(Box::new(Led::new(holder, target.key.to_key(), previous, servable_as, ())))
    }
}

impl<'c, K: Eq, V: Clone> Call<'c, K, V> {
    /// The whole of a blocking call.
    #[inline(always)]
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
    #[inline(always)]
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
            First::Done(answer) => answer,
            First::Run(short, previous) => {
                short.run(target.key, self.options.accept, || load(previous))
            }
            First::Wait(next) => self.finish_blocking(next, target, load),
        }
    }

    #[cold]
    fn finish_blocking<Q, E>(
        self,
        next: Next<'c, K, V>,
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
    #[inline(always)]
    pub fn get_or_load_async<Q, E, F: Future>(
        self,
        mut target: Target<'_, Q>,
        load: impl FnOnce(Option<Previous<V>>) -> F,
        to_item: impl FnOnce(F::Output) -> Result<Item<V>, E>,
    ) -> Begun<V, E, impl Future<Output = Answer<V, E>>>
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
                    First::Done(answer) => return Ok(answer),
                    First::Run(short, previous) => Ok((short, previous)),
                    First::Wait(next) => Err(Box::new((next, call, target))),
                }
            }
        };
        Err(Box::pin(async move {
            let (short, mut previous) = match rest {
                Ok(running) => running,
                Err(waiting) => {
                    let load = |previous| async { to_item(load(previous).await) };
                    return Box::pin(waiting.1.finish(waiting.2, waiting.0, load)).await;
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
            short.settle(key, accept, result.map(to_item))
        }))
    }

    #[inline(always)]
    fn may_lead_absent(&self) -> bool {
        !self.options.reloads() && (self.options.timeout.is_none() || self.caller == Caller::Thread)
    }

    #[inline(always)]
    fn first_claim<Q, E>(&mut self, target: &mut Target<'_, Q>) -> First<'c, K, V, E>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        if let Err(recursive) = self.prepare(target) {
            return First::Done(Err(recursive));
        }
        let won = match self.claim(target) {
            Step::Done(answer) => return First::Done(answer),
            Step::Follow(follower) => return First::Wait(Next::Follow(follower)),
            Step::Lead(won) => won,
        };
        self.count(target, None);
        let mut holder = Holder::new(self.core, target.hash, won.flight);
        if !won.is_queued {
            match ShortLoad::begin(Place::of(self.core, self.permit.take()), holder, self.is_nested)
            {
                Ok(short) => return First::Run(short, won.previous),
                Err(back) => holder = back,
            }
        }
        First::Wait(Next::lead(holder, target, won.previous, won.servable_as))
    }

    /// Follows and leads until there is an answer.
    async fn finish<Q, E, F>(
        mut self,
        mut target: Target<'_, Q>,
        mut next: Next<'c, K, V>,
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
                Next::Follow(mut follower) => match self.follow(&target, &mut follower).await {
                    Some(answer) => return answer,
                    None => followed = Some(follower),
                },
                Next::Lead(led) => {
                    let waiting = self.waiting(&led.holder);
                    let has_obstacle = driver::obstacle(&led.holder, self.is_nested).is_some();
                    if has_obstacle {
                        self.permit = None;
                    }
                    // A caller that has a value to take is served by its next claim.
                    let cleared = match has_obstacle && led.servable_as.is_some() {
                        true => Err(NotRun::LookAgain),
                        false => driver::wait_for_key(&led.holder, waiting).await,
                    };
                    let why = match cleared {
                        Err(why) => led.stop(why).1,
                        Ok(())
                            if has_obstacle && let Some(follower) = self.make_way(&led.holder) =>
                        {
                            led.holder.release(Outcome::Abandoned);
                            next = Next::Follow(follower);
                            continue;
                        }
                        Ok(()) => {
                            let (run, mut not_run) =
                                driver::start(&core, vec![*led], self.permit.take(), waiting).await;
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
                Step::Done(answer) => {
                    if let Some(follower) = followed {
                        follower.moved_on();
                    }
                    return answer;
                }
                Step::Follow(follower) => Next::Follow(follower),
                Step::Lead(won) => Next::Lead(Box::new(Led::of(core, &target, won, ()))),
            };
            if let Some(follower) = followed {
                follower.moved_on();
            }
        };

        let (scope, previous) = (run.scope(), run.led[0].previous.take());
        let loader = scope.run(async { load(previous).await.map(|item| vec![Some(item)]) });
        let Some(result) = Caller::Task.timeout(&core.clock, self.loader_deadline(), loader).await
        else {
            drop(run);
            return self.fall_back(&target, self.timed_out());
        };
        let (mut results, panic) = run.settle(result).await;
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
        self.answer_with(&target, results.remove(0).1)
    }

    /// A task that has waited for its key may have little time left. If a waiter has more, the
    /// leader is to hand the load over and follow.
    pub(super) fn make_way(&mut self, holder: &Borrowing<'c, K, V>) -> Option<Follower<V>> {
        let (flight, deadline) = (holder.flight(), self.deadline());
        let has_heir = self.caller == Caller::Task && flight.succession.has_later_than(deadline);
        has_heir.then(|| Follower::new(flight.clone(), deadline, false))?
    }

    /// How a call waits for the loader that it will run itself.
    pub(super) fn waiting(&mut self, first: &Borrowing<'c, K, V>) -> Waiting {
        let (deadline, now) = (self.deadline(), self.core.clock.now());
        let has_old_value = self.options.accept == Accept::Stale
            && !self.has_missed_old_value
            && first.flight().history.life.is_some_and(|life| !life.is_gone(now));
        let soft_deadline = self.soft_deadline().filter(|_| has_old_value);
        Waiting {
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
