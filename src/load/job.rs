//! A background load from its task's first poll to its end, with its timeout.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Wake;

use super::consult::SharedLeaseSlot;
use super::driver::{self, LeasedKey, LoaderRun, WaitRules};
use super::holder::LeaseRef;
use super::limiter::Permit;
use super::shutdown::InProgress;
use super::{Detached, Host};
use crate::runtime::park::unless;
use crate::runtime::signal::Signal;
use crate::runtime::task::Boxed;
use crate::runtime::time::Nanos;
use crate::value::error::LoadError;
use crate::value::flight::{Fault, Outcome};
use crate::value::item::{Item, Previous};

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

/// Who learns of a background load's failure, beside its waiters.
pub(super) struct FailureReporter<E> {
    pub on_failure: Option<OnFailure<E>>,
    /// Its callers may all take an old value.
    pub may_go_unseen: bool,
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

/// The task of a job that is in no batch.
pub(super) fn run_alone<K, V, E>(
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
