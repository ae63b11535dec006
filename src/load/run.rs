//! One run of a loader, for one key or many: what it runs inside of, and how its jobs end.

use std::any::Any;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::task::{Context, Poll};

use super::backend::Ending;
use super::consult;
use super::host::{Host, Services};
use super::job::Job;
use super::lease::Brought;
use super::permit::RunPermit;
use super::running::{self, LoaderId};
use crate::observe::LoadSpan;
use crate::runtime::park::Timer;
use crate::value::error::LoadError;
use crate::value::item::Served;

pub(super) type Panic = Box<dyn Any + Send>;

/// Why a loader did not return.
pub(super) enum Stop {
    Panic(Panic),
    /// Its caller's timeout has passed.
    Timeout,
}

/// What a loader runs inside of.
pub(super) struct Scope {
    pub loader: LoaderId,
    pub span: LoadSpan,
    /// Cancels an async loader.
    pub timer: Option<Box<Timer>>,
}

impl Scope {
    /// Runs a blocking loader inside, or one poll of an async one.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> Result<T, Stop> {
        running::inside(self.loader, || self.span.in_scope(work)).map_err(Stop::Panic)
    }

    /// Only this much is compiled for each async loader. It times out early if it `is_cut_short`.
    pub fn run<F: Future>(
        &mut self,
        mut loader: Pin<&mut F>,
        mut is_cut_short: impl FnMut(&mut Context<'_>) -> bool,
    ) -> impl Future<Output = Result<F::Output, Stop>> {
        poll_fn(move |context| {
            let mut output = None;
            let stop = self.poll(context, &mut |context| {
                loader.as_mut().poll(context).map(|ready| output = Some(ready))
            });
            let stop = || stop.or_else(|| is_cut_short(context).then_some(Stop::Timeout));
            output.map(Ok).or_else(|| stop().map(Err)).map_or(Poll::Pending, Poll::Ready)
        })
    }

    #[inline(never)]
    fn poll(
        &mut self,
        context: &mut Context<'_>,
        loader: &mut dyn FnMut(&mut Context<'_>) -> Poll<()>,
    ) -> Option<Stop> {
        match self.enter(|| loader(context)) {
            Ok(Poll::Pending) if self.timer.as_mut()?.has_rung(context) => Some(Stop::Timeout),
            polled => polled.err(),
        }
    }
}

/// Jobs whose loader has begun. There is one at least.
pub(super) struct Run<'c, K, V, H: Host<K, V>, T> {
    /// First, so that an abandoned load's successor finds its permit free.
    pub permit: RunPermit<'c>,
    pub jobs: Vec<Job<K, V, H, T>>,
}

/// What became of each job of a run, and a panic that its caller is to see.
pub(super) type RunResults<T, V, E> = (Vec<(T, Result<Served<V>, LoadError<E>>)>, Option<Panic>);

impl<K, V: Clone, H: Host<K, V>, T> Run<'_, K, V, H, T> {
    /// Ends each job with what the loader brought for it. `None` means that it panicked.
    pub async fn end<E: Send + Sync + 'static>(
        self,
        services: &Services<K, V>,
        brought: Option<Result<Vec<Brought<V, E>>, E>>,
    ) -> RunResults<T, V, E> {
        let Self { mut permit, mut jobs } = self;
        let brought = brought.map_or(Err(LoadError::Panicked), |returned| {
            returned.map_err(|error| LoadError::Failed(error.into()))
        });
        let mut brought =
            brought.unwrap_or_else(|error| jobs.iter().map(|_| Err(error.clone())).collect());
        permit.set_ending(ending(services, &jobs, &brought));
        drop(permit);
        jobs.iter_mut().for_each(|job| job.lease.loader_returned());
        if let Some(tier) = services.tier.get() {
            Box::pin(consult::report(&**tier, &mut jobs, &mut brought)).await;
        }
        let mut panic = None;
        let end = |(Job { lease, key, owner, .. }, brought): (Job<K, V, H, T>, _)| {
            let result = catch_unwind(AssertUnwindSafe(|| lease.conclude(|| key, brought)));
            let panicked = |own| {
                panic.get_or_insert(own);
                Err(LoadError::Panicked)
            };
            (owner, result.unwrap_or_else(panicked))
        };
        (jobs.into_iter().zip(brought).map(end).collect(), panic)
    }
}

/// What a run says of the backend. One key that was answered is enough.
fn ending<K, V, H: Host<K, V>, T, E: 'static>(
    services: &Services<K, V>,
    jobs: &[Job<K, V, H, T>],
    brought: &[Brought<V, E>],
) -> Ending {
    let error = brought.iter().map(|one| one.as_ref().err()).reduce(|first, next| next.and(first));
    let is_news = error.flatten().is_some() && {
        let now = services.clock.now();
        let has_value =
            |job: &Job<K, V, H, T>| job.facts.life.is_some_and(|life| !life.is_gone(now));
        jobs.iter().any(|job| has_value(job) && !job.facts.has_failed)
    };
    let ending = services.ending(error.flatten(), jobs[0].lease.hash, is_news);
    let takeover = jobs.iter().find(|job| job.facts.is_takeover && !job.lease.is_apart);
    if let (Ending::Answered, Some(began)) = (ending, takeover.and_then(|job| job.lease.began)) {
        services.backend.takeover_answered(began);
    }
    ending
}
