//! Loads that run apart from their callers, who follow them as any other waiter does.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Wake;

use super::batch::Batcher;
use super::call::{Answer, AnswerOrFuture, Call, ClaimResult, Runner, Target};
use super::consult::SharedLeaseSlot;
use super::driver::{self, LeasedKey, LoaderRun, NotRun, WaitRules};
use super::follow::Follower;
use super::holder::LeaseRef;
use super::limiter::Permit;
use super::shutdown::InProgress;
use super::{Detached, Host};
use crate::engine::{LoadKey, Mark, Won};
use crate::runtime::park::{Caller, block_on, unless};
use crate::runtime::pool::is_pool_thread;
use crate::runtime::signal::Signal;
use crate::runtime::task::{Boxed, Task};
use crate::runtime::time::Nanos;
use crate::value::error::LoadError;
use crate::value::flight::{Fault, Outcome};
use crate::value::item::{Item, Previous, Served};

/// The items for a loader's keys, in their order.
pub(crate) type Loading<V, E> = Boxed<Result<Vec<Item<V>>, E>>;
pub(crate) type OnFailure<E> = Arc<dyn Fn(&LoadError<E>) + Send + Sync>;

/// A loader that a background task can own.
pub(crate) trait Load<K, V, E>: Send + 'static {
    /// How long it may run.
    fn timeout(&self) -> Nanos;

    /// Is given each key with its old value.
    fn load(self, keys: Vec<(&K, Option<Previous<V>>)>) -> Loading<V, E>;
}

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

/// Who learns of a background load's failure, beside its waiters.
pub(super) struct FailureReporter<E> {
    on_failure: Option<OnFailure<E>>,
    /// Its callers may all take an old value.
    may_go_unseen: bool,
}

impl<E> Clone for FailureReporter<E> {
    fn clone(&self) -> Self {
        Self { on_failure: self.on_failure.clone(), ..*self }
    }
}

impl<E> FailureReporter<E> {
    fn tell<K, V>(&self, host: &Detached<K, V>, error: &LoadError<E>) {
        match &self.on_failure {
            Some(report) => report(error),
            None if self.may_go_unseen => host.services.notice.refresh_failed(error),
            None => {}
        }
    }
}

/// One key's background load.
pub(super) type Job<K, V, E> = LeasedKey<K, V, Detached<K, V>, FailureReporter<E>>;

impl<K, V> Call<'_, K, V>
where
    K: Eq + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    /// The answer of a call if there is one at once, and otherwise the rest of the call, boxed.
    #[inline(always)]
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
        match self.claim(target) {
            ClaimResult::Done(answer) => Err(answer),
            ClaimResult::Follow(follower) => Ok(follower),
            ClaimResult::Lead(won) => self.send_to_background(target, won, background),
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

    /// Starts the load. The error is the call's answer, if it need not wait.
    pub(super) fn send_to_background<Q, E>(
        &mut self,
        target: &mut Target<'_, Q>,
        won: Won<V>,
        background: &impl Background<K, V, E>,
    ) -> Result<Follower<V>, Answer<V, E>>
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
                job.holder.flight().outcome.join();
                // Before the loader can run, so that it is the one to find a cycle.
                Follower::new(job.holder.flight().clone(), self.deadline(), true)
                    .ok_or(Err(LoadError::Recursive))
            }
        };
        self.submit(job, is_awaited, background);
        next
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

fn run_alone<K, V, E>(
    job: Job<K, V, E>,
    permit: Option<Permit<'static>>,
    rules: WaitRules,
    loader: impl Load<K, V, E>,
    in_progress: InProgress<K, V>,
) -> impl Future<Output = ()>
where
    K: Eq + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
    E: Send + Sync + 'static,
{
    // One value, dropped in this order even if the task is never polled.
    let parts = (permit, job, in_progress);
    async move {
        let parts = parts;
        let host = parts.1.holder.lease.host.clone();
        let cleared = driver::wait_for_key(&parts.1.holder, rules);
        match unless(shutdown(&host, rules), cleared).await {
            Some(Ok(())) => run(&host, vec![parts.1], parts.0, rules, loader).await,
            Some(Err(why)) => drop(parts.1.stop(why)),
            None => {}
        }
    }
}

/// Ends when loads that have not begun are to be dropped. A running loader's own loads go on.
pub(super) async fn shutdown<K, V>(host: &Detached<K, V>, rules: WaitRules) {
    if rules.is_nested {
        std::future::pending::<()>().await;
    }
    host.services.shutdown_begun().finished().await;
}

/// Takes jobs whose keys have no obstacle to their end.
pub(super) async fn run<K, V, E>(
    host: &Detached<K, V>,
    jobs: Vec<Job<K, V, E>>,
    permit: Option<Permit<'static>>,
    rules: WaitRules,
    loader: impl Load<K, V, E>,
) where
    K: Eq + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
    E: Send + Sync + 'static,
{
    let started = driver::start(host, jobs, permit, rules);
    let Some((mut run, _)) = unless(shutdown(host, rules), started).await else { return };
    if run.leased.is_empty() {
        return;
    }
    let clock = &host.services().clock;
    let watchdog = Watchdog::of(&run);
    let _alarm = clock.alarm(clock.exact() + loader.timeout(), watchdog.clone().into());
    let scope = run.scope();
    let previous: Vec<_> = run.leased.iter_mut().map(|job| job.previous.take()).collect();
    let loading = scope.run(async {
        let loading = loader.load(run.leased.iter().map(|job| &job.key).zip(previous).collect());
        loading.await.map(|items| items.into_iter().map(Some).collect())
    });
    let result = unless(watchdog.ended.finished(), loading).await;
    let Some(result) = result.filter(|_| watchdog.ended.finish(())) else {
        // The watchdog is ending the leases, and may not be done yet.
        run.loader_returned();
        return run.leased.into_iter().for_each(|job| job.holder.leave_to_watchdog());
    };
    // The executor is the user's, and a panic could end its other tasks.
    let (results, panic) = run.end_leases(result).await;
    let _ = catch_unwind(AssertUnwindSafe(|| drop(panic)));
    for (reporter, result) in results {
        if let Err(error @ (LoadError::Failed(_) | LoadError::Panicked)) = result {
            reporter.tell(host, &error);
        }
    }
}

/// Fails a load that runs too long. It is a waker, because the task of a
/// blocking loader cannot be polled meanwhile.
struct Watchdog<K, V, E> {
    loads: Vec<Watched<K, V, E>>,
    /// Whichever of the loader and the alarm finishes this ends the leases.
    ended: Signal<()>,
}

type Watched<K, V, E> = (LeaseRef<K, V, Detached<K, V>>, SharedLeaseSlot, FailureReporter<E>);

impl<K, V, E> Watchdog<K, V, E> {
    fn of(run: &LoaderRun<'_, K, V, Detached<K, V>, FailureReporter<E>>) -> Arc<Self> {
        let watched = |job: &Job<K, V, E>| {
            (job.holder.lease.clone(), job.shared_lease.clone(), job.owner.clone())
        };
        Arc::new(Self { loads: run.leased.iter().map(watched).collect(), ended: Signal::new() })
    }
}

impl<K, V, E> Wake for Watchdog<K, V, E> {
    fn wake(self: Arc<Self>) {
        if !self.ended.finish(()) {
            return;
        }
        for (lease, shared_lease, reporter) in &self.loads {
            drop(shared_lease.take());
            lease.record_failure(&Fault::Timeout, true);
            lease.flight.finish(Outcome::Failed(Fault::Timeout));
            reporter.tell(&lease.host, &LoadError::Timeout);
        }
    }
}
