//! A call whose loads run in the background. It follows them as any other waiter does.

use std::sync::Arc;

use super::batch::Batcher;
use super::call::{Answer, AnswerOrFuture, Call, ClaimResult, Runner, Target};
use super::driver::{self, LeasedKey, NotRun, WaitRules};
use super::follow::Follower;
use super::job::{FailureReporter, Job, Load, OnFailure, run_alone};
use super::limiter::Permit;
use crate::engine::{LoadKey, Mark, Won};
use crate::runtime::park::{Caller, block_on};
use crate::runtime::pool::is_pool_thread;
use crate::runtime::task::Task;
use crate::runtime::time::Nanos;
use crate::value::error::LoadError;
use crate::value::item::{Previous, Served};

/// Where a call's loads go.
pub(crate) trait Background<K, V, E> {
    type Loader: Load<K, V, E>;

    fn loader(&self) -> Self::Loader;

    /// Hands the task to an executor, without waiting for it.
    fn spawn(&self, task: Task);

    /// Whether its tasks share a bounded pool of threads that block.
    fn blocks(&self) -> bool {
        false
    }

    /// Who is told if the key's load fails.
    fn on_failure(&self, _key: &K) -> Option<OnFailure<E>> {
        None
    }

    /// `Some` if one run of the loader serves many callers' keys.
    fn batcher(&self) -> Option<&Arc<Batcher<K, V, E>>> {
        None
    }
}

impl Runner {
    pub(super) fn of<K, V, E>(background: &impl Background<K, V, E>) -> Self {
        if background.batcher().is_some() { Self::Batch } else { Self::Background }
    }
}

impl<K, V> Call<'_, K, V>
where
    K: Eq + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    /// The answer of a call if there is one at once, and otherwise the rest of the call, boxed.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn get_in_background<Q, E>(
        mut self,
        mut target: Target<'_, Q>,
        background: impl Background<K, V, E>,
    ) -> AnswerOrFuture<V, E, impl Future<Output = Answer<V, E>>>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        self.runner = Runner::of(&background);
        let first = self
            .prepare(&target)
            .map_err(Err)
            .and_then(|()| self.follow_own_or_other(&mut target, &background));
        let mut follower = match first {
            Ok(follower) => follower,
            Err(answer) => return Ok(answer),
        };
        Err(Box::pin(async move {
            loop {
                if let Some(answer) = self.follow(&target, &mut follower).await {
                    return answer;
                }
                if self.waits_out(&follower) {
                    continue;
                }
                let next = self.follow_own_or_other(&mut target, &background);
                follower.moved_on();
                follower = match next {
                    Ok(follower) => follower,
                    Err(answer) => return answer,
                };
            }
        }))
    }

    fn follow_own_or_other<Q, E>(
        &mut self,
        target: &mut Target<'_, Q>,
        background: &impl Background<K, V, E>,
    ) -> Result<Follower<V>, Answer<V, E>>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        loop {
            let next = match self.claim(target) {
                ClaimResult::Done(answer) => Some(Err(answer)),
                ClaimResult::Follow(follower) => Some(Ok(follower)),
                ClaimResult::Lead(won) => self.send_to_background(target, won, background),
            };
            if let Some(next) = next {
                return next;
            }
        }
    }

    /// Starts a load of the key in place of any in flight, and does not wait for it.
    pub fn refresh<Q, E>(mut self, mut target: Target<'_, Q>, background: &impl Background<K, V, E>)
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        // Nobody waits for this load, so it has no claim on a loader's permit.
        (self.runner, self.is_nested) = (Runner::of(background), false);
        self.core.before_key_change(target.hash);
        self.core.engine.mark(target.hash, target.key, Mark::Due);
        if let ClaimResult::<V, E>::Lead(won) = self.claim(&mut target) {
            let job = self.job(&target, won, false, background);
            self.submit(job, false, background);
        }
    }

    /// Starts the load. The error is the call's answer, if it need not wait. `None` means: claim
    /// again.
    pub(super) fn send_to_background<Q, E>(
        &mut self,
        target: &mut Target<'_, Q>,
        won: Won<V>,
        background: &impl Background<K, V, E>,
    ) -> Option<Result<Follower<V>, Answer<V, E>>>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        self.count(target, won.servable_as);
        let is_awaited = won.servable_as.is_none();
        let job = self.job(target, won, is_awaited, background);
        let next = match job.servable_as.zip(job.previous.as_ref()) {
            Some((source, Previous { value, age, .. })) => {
                Err(Ok(Served { value: value.clone(), source, age: *age, coalesced: false }))
            }
            None => {
                if self.is_use {
                    job.holder.flight().note_user();
                }
                // A write has superseded the flight already, so it may never have an outcome.
                if !job.holder.flight().outcome.join() {
                    drop(job.stop(NotRun::LookAgain));
                    return None;
                }
                // Before the loader can run, so that it is the one to find a cycle.
                Follower::new(job.holder.flight().clone(), self.deadline(), true)
                    .ok_or(Err(LoadError::Recursive))
            }
        };
        self.submit(job, is_awaited, background);
        Some(next)
    }

    fn job<Q: LoadKey<K> + ?Sized, E>(
        &self,
        target: &Target<'_, Q>,
        won: Won<V>,
        is_awaited: bool,
        background: &impl Background<K, V, E>,
    ) -> Job<K, V, E> {
        let may_go_unseen = !is_awaited || won.previous.is_some();
        let mut job = LeasedKey::of(
            self.core.detach(),
            target,
            won,
            FailureReporter { on_failure: None, may_go_unseen },
        );
        job.owner.on_failure = background.on_failure(&job.key);
        job.holder.lease.is_background = true;
        job.holder.lease.span = self.core.tracer.background_span(is_awaited);
        job
    }

    /// Dropping the job, here or later, tells its caller that it could not run.
    fn submit<E, B>(&mut self, job: Job<K, V, E>, is_awaited: bool, background: &B)
    where
        E: Send + Sync + 'static,
        B: Background<K, V, E>,
    {
        let (core, is_nested) = (self.core, self.is_nested && is_awaited);
        let mut permit = self.permit.take().map(Permit::detach);
        let Some(in_progress) = core.services.start_task(is_nested) else { return };
        // The load keeps its place in the queue even if this caller is in a hurry.
        let until = self.deadline().max(core.clock.exact() + core.engine.settings.wait_timeout);
        let takes_old = !std::mem::replace(&mut self.has_consulted, true);
        let (life, now) = (job.holder.flight().history.life, core.clock.now());
        let rules = WaitRules {
            caller: Caller::Task,
            until,
            cut_off: Nanos::MAX,
            is_nested,
            always_queues: false,
            goes_first: life.is_some_and(|life| life.may_revalidate(now)),
            takes_old,
        };

        let is_clear = driver::obstacle(&job.holder, is_nested).is_none();
        if let Some(batcher) =
            background.batcher().filter(|_| is_clear && !is_nested && permit.is_none())
        {
            return batcher.add(job, rules, in_progress, background);
        }
        if !is_clear {
            permit = None;
        } else if permit.is_none() {
            let Ok(entered) = driver::enter(&core, rules) else {
                return drop(job.stop(NotRun::Overloaded));
            };
            permit = entered.map(Permit::detach);
        }
        if !is_clear || permit.as_ref().is_some_and(|permit| permit.turn().is_some()) {
            job.holder.hold_until(until);
        }
        let task = run_alone(job, permit, rules, background.loader(), in_progress);
        // The pool may have no thread left but this one.
        if is_nested && background.blocks() && (self.caller == Caller::Thread || is_pool_thread()) {
            block_on(task);
        } else {
            background.spawn(Task::new(task));
        }
    }
}
