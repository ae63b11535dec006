//! A background load from its task's first poll to its end, with its timeout.

use std::future::pending;
use std::mem::take;
use std::pin::pin;
use std::sync::Arc;
use std::task::Wake;

use parking_lot::Mutex;

use super::host::{Detached, Host};
use super::job::{Job, Patience};
use super::lease::brought;
use super::run::{Run, Scope, Stop};
use super::running::LoaderId;
use super::waits::Link;
use crate::runtime::park::unless;
use crate::runtime::signal::Signal;
use crate::runtime::task::Boxed;
use crate::runtime::time::{FOREVER, Nanos};
use crate::runtime::util::contain_panic;
use crate::value::error::LoadError;
use crate::value::flight::{Fault, Flight, Grant, Outcome, Work};
use crate::value::item::{Item, Previous, Served};

/// The items for a loader's keys, in their order.
pub(crate) type Loading<V, E> = Boxed<Result<Vec<Item<V>>, E>>;
pub(crate) type OnFailure<E> = Arc<dyn Fn(&LoadError<E>) + Send + Sync>;

/// Is given each key with its old value. It must leave all the loading to its future.
type Prepare<K, V, E> = dyn FnOnce(Vec<(&K, Option<Previous<V>>)>) -> Loading<V, E> + Send;

/// A loader that a background task can own.
pub(crate) struct OwnedLoad<K, V, E> {
    /// How long it may run.
    pub timeout: Nanos,
    pub prepare: Box<Prepare<K, V, E>>,
}

/// Who learns of a background load's failure, beside its waiters.
pub(super) struct Reporter<E> {
    pub on_failure: Option<OnFailure<E>>,
    /// Its callers may all take an old value.
    pub may_go_unseen: bool,
}

impl<E> Reporter<E> {
    fn tell<K, V>(self, host: &Detached<K, V>, error: &LoadError<E>) {
        match &self.on_failure {
            Some(report) => report(error),
            None if self.may_go_unseen => host.services().notice.refresh_failed(error),
            None => {}
        }
    }
}

/// What a background job has beside its lease.
pub(super) struct Errand<V, E> {
    /// `None` once it has been told.
    pub reporter: Option<Reporter<E>>,
    /// A loader waits for it.
    pub is_nested: bool,
    pub batch: Option<Link>,
    pub reply: Option<Reply<V>>,
}

/// Takes a load's result to the call that started it, whatever becomes of the key. A call whose
/// loader runs once needs that, since it cannot load the key again.
pub(super) struct Reply<V> {
    pub flight: Arc<Flight<V>>,
    has_begun: bool,
}

impl<V> Reply<V> {
    pub fn new(id: u64) -> Self {
        let (work, lease_end) = (Work::Manual, FOREVER);
        let grant = Grant { id, work, is_queued: false, takeovers: 0, lease_end };
        Self { flight: Flight::new(None, grant), has_begun: false }
    }

    fn send<E: Send + Sync + 'static>(&self, result: Result<Served<V>, LoadError<E>>) {
        self.flight.outcome.finish(match result {
            Ok(Served { value, .. }) => {
                Outcome::Loaded { value, fresh_until: 0, good_through: u64::MAX, age: 0 }
            }
            Err(LoadError::NotFound) => Outcome::Absent,
            Err(error) => Outcome::Failed(error.to_fault()),
        });
    }
}

impl<V> Drop for Reply<V> {
    fn drop(&mut self) {
        self.flight.outcome.finish(if self.has_begun {
            Outcome::ShutDown
        } else {
            Outcome::LookAgain
        });
    }
}

pub(super) type BackgroundJob<K, V, E> = Job<K, V, Detached<K, V>, Errand<V, E>>;
type BackgroundRun<'c, K, V, E> = Run<'c, K, V, Detached<K, V>, Errand<V, E>>;

/// Takes the jobs that `start` brings to their end. A shutdown drops those that have not begun,
/// unless a running loader needs them.
pub(super) async fn run<'c, K, V, E>(
    (host, id): (&'c Detached<K, V>, u64),
    start: impl Future<Output = Option<BackgroundRun<'c, K, V, E>>>,
    patience: Patience,
    load: OwnedLoad<K, V, E>,
) where
    K: Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
    E: Send + Sync + 'static,
{
    let services = host.services();
    let shutdown = async {
        if patience.is_nested { pending().await } else { services.shutdown.begun.finished().await }
    };
    let Some(Run { permit, mut jobs }) = unless(shutdown, start).await.flatten() else { return };
    jobs.iter_mut().flat_map(|job| &mut job.owner.reply).for_each(|reply| reply.has_begun = true);
    let (loader, span) = (LoaderId { cache: services.address(), id }, jobs[0].lease.span.clone());
    let watchdog = Arc::new(Watchdog { jobs: Mutex::new(jobs), has_rung: Signal::new() });
    let deadline = services.clock.exact() + load.timeout;
    let alarm = services.clock.alarm(deadline, watchdog.clone().into());

    let loading = pin!(async {
        let loading = {
            let mut jobs = watchdog.jobs.lock();
            (load.prepare)(jobs.iter_mut().map(|job| (&job.key, job.previous.take())).collect())
        };
        Ok(loading.await?.into_iter().map(|item| brought(Ok(item))).collect())
    });
    let mut scope = Scope { loader, span, timer: None };
    let returned = unless(watchdog.has_rung.finished(), scope.run(loading, |_| false)).await;
    drop(alarm);
    let run = Run { permit, jobs: take(&mut *watchdog.jobs.lock()) };
    let (results, panic) = match returned {
        Some(Ok(returned)) => run.end(services, Some(returned)).await,
        Some(Err(Stop::Panic(panic))) => (run.end(services, None).await.0, Some(panic)),
        Some(Err(Stop::Timeout)) | None => return,
    };
    // The executor is the user's, and a panic could end its other tasks.
    contain_panic(|| drop(panic));
    for (Errand { reporter, reply, .. }, result) in results {
        let error = result.as_ref().err().cloned();
        if let Some(reply) = reply {
            reply.send(result);
        }
        if let Some((reporter, error)) = reporter.zip(error)
            && !matches!(error, LoadError::NotFound)
        {
            reporter.tell(host, &error);
        }
    }
}

/// Has a running loader's jobs, and fails them if it runs too long. It is a waker, because the task
/// of a blocking loader cannot be polled meanwhile.
struct Watchdog<K, V, E> {
    jobs: Mutex<Vec<BackgroundJob<K, V, E>>>,
    has_rung: Signal<()>,
}

impl<K, V, E> Wake for Watchdog<K, V, E> {
    fn wake(self: Arc<Self>) {
        let time_out = |job: &mut BackgroundJob<K, V, E>| {
            job.shared_lease = None;
            job.lease.time_out();
            job.owner
                .reply
                .iter()
                .for_each(|reply| _ = reply.flight.outcome.finish(Outcome::Failed(Fault::Timeout)));
            Some((job.owner.reporter.take()?, job.lease.host.clone()))
        };
        let reporters: Vec<_> = self.jobs.lock().iter_mut().filter_map(time_out).collect();
        self.has_rung.finish(());
        reporters
            .into_iter()
            .for_each(|(reporter, host)| reporter.tell(&host, &LoadError::Timeout));
    }
}
