//! Calls that run their own loader, for one key or many.
//!
//! Only the last steps of each call are generic in the loader, so a program has one copy of the rest.

use std::collections::HashMap;
use std::hash::Hash;
use std::mem::take;
use std::panic::resume_unwind;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};

use super::call::{Call, Key, NowOrLater, Progress, Target};
use super::drive::{Driver, KeyResult};
use super::fast::FastLoad;
use super::host::Core;
use super::job::{Job, Patience};
use super::key_call::{AcceptedAbsence, Answer};
use super::lease::{Brought, brought};
use super::run::{Run, Scope, Stop};
use super::running::{self, LoaderId};
use super::start::start;
use super::waits::Wait;
use crate::engine::LoadKey;
use crate::runtime::park::{Caller, Timer, block_on};
use crate::runtime::time::Nanos;
use crate::value::error::LoadError;
use crate::value::flight::Flight;
use crate::value::item::{Item, Previous, Served};

/// How often a call leaves its loads to callers with more time. One that names a key twice can win
/// the lease back before they do, and would go on for ever.
const MOST_HAND_OVERS: u32 = 4;

/// Has the index of its key.
type OwnJob<'c, K, V> = Job<K, V, &'c Core<K, V>, usize>;

/// A run that probes a stuck backend, for keys that have old values.
struct Probe {
    /// Rings before the caller would leave.
    timer: Timer,
    keys: Vec<usize>,
}

/// Whether the time of a probe is up and its keys have taken their old values. If one of those has
/// gone, the run goes on as any other.
#[inline(never)]
fn cut_short<K, V: Clone, Q: LoadKey<K> + ?Sized, E: Send + Sync + 'static>(
    probe: &mut Option<Box<Probe>>,
    driver: &mut Driver<'_, '_, K, V, Q, E>,
    context: &mut Context<'_>,
) -> bool {
    probe.take_if(|it| it.timer.has_rung(context)).is_some_and(|it| driver.fall_back(&it.keys))
}

/// A call, and the run of its loader that is under way.
struct OwnLoads<'c, 'k, K, V, Q: ?Sized, E> {
    run: Option<Run<'c, K, V, &'c Core<K, V>, usize>>,
    /// The keys whose leases ended before that run. They wait only after it, or the other waiters
    /// of a load that was handed over would wait for this call to take it on.
    stopped: Vec<(usize, Vec<Arc<Flight<V>>>)>,
    probe: Option<Box<Probe>>,
    /// How many of its runs were given up before they began.
    hand_overs: u32,
    driver: Driver<'c, 'k, K, V, Q, E>,
}

impl<'c, 'k, K, V: Clone, Q, E> OwnLoads<'c, 'k, K, V, Q, E>
where
    Q: LoadKey<K> + ?Sized,
    E: Send + Sync + 'static,
{
    fn new(driver: Driver<'c, 'k, K, V, Q, E>) -> Box<Self> {
        Box::new(Self { run: None, stopped: Vec::new(), probe: None, hand_overs: 0, driver })
    }

    /// Waits until the caller's loader is to run. `None` once every key has its answer instead.
    async fn next_run(&mut self) -> Option<Scope> {
        let core = self.driver.call.core;
        loop {
            for (index, flights) in take(&mut self.stopped) {
                self.driver.follow_own(index, flights);
            }
            if !self.driver.has_leads().await {
                return None;
            }
            let leads = take(&mut self.driver.leads).into_iter();
            let jobs: Vec<_>;
            (self.stopped, jobs) = leads.map(|it| ((it.job.owner, it.flights), it.job)).unzip();
            let patience = self.patience(&jobs);
            let (id, permit) = (take(&mut self.driver.call.run_id), self.driver.call.permit.take());
            // So that a loader which waits for this load can lend it a permit.
            let _wait = Wait::begin(id);
            let Some(mut run) = start(&core.services, id, jobs, permit, patience).await else {
                self.hand_overs = self.hand_overs.saturating_add(1);
                continue;
            };

            run.jobs.sort_by_key(|job| job.owner);
            let is_running = |index| run.jobs.binary_search_by_key(&index, |job| job.owner).is_ok();
            self.stopped.retain(|(index, _)| !is_running(*index));
            let span = core.tracer.span(run.jobs.len());
            run.jobs.iter_mut().for_each(|job| job.lease.span = span.clone());
            // A blocking loader cannot be cancelled.
            let timer = |time: Nanos, limit: Nanos| {
                (patience.caller == Caller::Task && time < limit)
                    .then(|| Timer::new(core.clock.clone(), time))
            };
            let is_probe = run.jobs.iter().all(|job| job.facts.servable_as.is_some());
            let probe_time = core.backend.probe_time().filter(|_| is_probe);
            let keys = || run.jobs.iter().map(|job| job.owner).collect();
            self.probe = probe_time
                .and_then(|time| timer(patience.since + time, patience.cut_off))
                .map(|timer| Box::new(Probe { timer, keys: keys() }));
            self.run = Some(run);
            let timer = timer(patience.cut_off, Nanos::MAX).map(Box::new);
            return Some(Scope { loader: LoaderId { cache: core.address(), id }, span, timer });
        }
    }

    fn patience(&mut self, jobs: &[OwnJob<'c, K, V>]) -> Patience {
        let (terms, Call { core, caller, options, .. }) =
            (self.driver.call.terms(), &self.driver.call);
        // A soft timeout gives the leases up only if each key has an old value to take.
        let has_old_value = |job: &OwnJob<'c, K, V>| {
            self.driver.may_take_old_value(job.owner)
                && job.facts.life.is_some_and(|life| !life.is_gone(core.clock.now()))
        };
        let is_soft = terms.soft_deadline < terms.deadline && jobs.iter().all(has_old_value);
        let deadline_if = |applies: bool| if applies { terms.deadline } else { Nanos::MAX };
        Patience {
            caller: *caller,
            since: terms.since,
            until: if is_soft { terms.soft_deadline } else { terms.deadline },
            cut_off: deadline_if(options.timeout.is_some()),
            yields_after: deadline_if(*caller == Caller::Task && self.hand_overs < MOST_HAND_OVERS),
            is_nested: running::is_loading(),
            always_queues: terms.is_infallible,
        }
    }

    fn jobs(&mut self) -> &mut [OwnJob<'c, K, V>] {
        self.run.as_mut().map_or(&mut [], |run| &mut run.jobs)
    }

    async fn end_run(&mut self, returned: Result<Result<Vec<Brought<V, E>>, E>, Stop>) {
        self.probe = None;
        let (Some(run), call) = (self.run.take(), &self.driver.call) else { return };
        let (results, panic) = match returned {
            Ok(returned) => run.end(&call.core.services, Some(returned)).await,
            Err(Stop::Panic(panic)) => (run.end(&call.core.services, None).await.0, Some(panic)),
            Err(Stop::Timeout) => {
                let error = |index| Some((index, Err(self.driver.time_out(index)?)));
                let results = run.jobs.iter().map(|job| job.owner).filter_map(error).collect();
                drop(run);
                (results, None)
            }
        };
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
        results.into_iter().for_each(|(index, result)| self.driver.conclude(index, result));
    }
}

/// The steps of a call for one key.
impl<K, V: Clone, Q, E> OwnLoads<'_, '_, K, V, Q, E>
where
    Q: LoadKey<K> + ?Sized,
    E: Send + Sync + 'static,
{
    /// Waits until the loader is to run. The error is an answer that has come instead.
    async fn start(&mut self) -> Result<(Scope, Option<Previous<V>>), Answer<V, E>> {
        match Box::pin(self.next_run()).await {
            Some(scope) => Ok((scope, self.jobs()[0].previous.take())),
            None => Err(self.driver.take_answer()),
        }
    }

    async fn end(&mut self, brought: Result<Brought<V, E>, Stop>) -> Answer<V, E> {
        Box::pin(self.end_run(brought.map(|brought| Ok(vec![brought])))).await;
        self.driver.take_answer()
    }

    /// `load` is called once at most.
    #[inline(never)]
    fn run_blocking(
        mut self: Box<Self>,
        load: &mut dyn FnMut(Option<Previous<V>>) -> Result<Item<V>, E>,
    ) -> Answer<V, E> {
        let (scope, previous) = match block_on(self.start()) {
            Ok(started) => started,
            Err(answer) => return answer,
        };
        let brought = scope.enter(|| brought(load(previous)));
        block_on(self.end(brought))
    }
}

/// How a call for one key goes on.
enum Single<'c, 'k, K, V, Q: ?Sized, E> {
    /// Its fast load has begun.
    Fast,
    Driven(Box<OwnLoads<'c, 'k, K, V, Q, E>>),
    Answered(Answer<V, E>),
}

/// The rest of a task's call for one key.
enum Rest<A, B> {
    Fast(Pin<Box<A>>),
    Driven(Pin<Box<B>>),
}

impl<A: Future, B: Future<Output = A::Output>> Future for Rest<A, B> {
    type Output = A::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<A::Output> {
        match self.get_mut() {
            Self::Fast(rest) => rest.as_mut().poll(context),
            Self::Driven(rest) => rest.as_mut().poll(context),
        }
    }
}

impl<'c, K, V: Clone> Call<'c, K, V> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn begin_single<'k, Q, E>(
        self,
        target: Target<'k, Q>,
        fast: &mut FastLoad<'c, K, V>,
    ) -> Single<'c, 'k, K, V, Q, E>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        match target.seems_absent && self.may_be_fast() && fast.begin(target.key) {
            true => Single::Fast,
            false => self.begin_by_claim(target, fast),
        }
    }

    /// A fast load has no timer to cancel its loader.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn may_be_fast(&self) -> bool {
        self.options.timeout.is_none() || self.caller == Caller::Thread
    }

    #[inline(never)]
    fn begin_by_claim<'k, Q, E>(
        mut self,
        target: Target<'k, Q>,
        fast: &mut FastLoad<'c, K, V>,
    ) -> Single<'c, 'k, K, V, Q, E>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        let (may_be_fast, mut key) = (self.may_be_fast(), Key::new(target));
        let progress = match target.seems_absent {
            true => Progress::Absent,
            false => self.begin(&mut key, !may_be_fast),
        };
        match progress {
            Progress::Answered(answer) => Single::Answered(answer),
            Progress::Absent if may_be_fast && !target.seems_absent && fast.begin(target.key) => {
                Single::Fast
            }
            progress => Single::Driven(OwnLoads::new(Driver::of_one(self, key, progress))),
        }
    }

    /// The whole of a blocking call.
    #[inline]
    pub fn get_or_load<Q, E>(
        self,
        target: Target<'_, Q>,
        load: impl FnOnce(Option<Previous<V>>) -> Result<Item<V>, E>,
    ) -> Answer<V, E>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        let (mut fast, accept) = (FastLoad::new(self.core, target.hash), self.options.accept);
        match self.begin_single(target, &mut fast) {
            Single::Fast => fast.run((target.key, accept), || load(None), |served| served),
            Single::Driven(loads) => {
                let mut load = Some(load);
                loads.run_blocking(&mut |previous| load.take().expect("it runs once")(previous))
            }
            Single::Answered(answer) => answer,
        }
    }

    /// The answer of a task's call if there is one at once, and otherwise the rest of the call.
    /// That is boxed, so that the caller's future has no room to make for it or for the loader's.
    /// The caller gets the `part` of the answer that it wants.
    #[inline]
    pub fn get_or_load_async<Q, E, F: Future, R>(
        self,
        target: Target<'_, Q>,
        load: impl FnOnce(Option<Previous<V>>) -> F,
        to_item: impl FnOnce(F::Output) -> Result<Item<V>, E>,
        part: impl FnOnce(Served<V>) -> R,
    ) -> NowOrLater<R, E, impl Future<Output = Result<R, LoadError<E>>>>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        let (mut fast, accept) = (FastLoad::new(self.core, target.hash), self.options.accept);
        match self.begin_single(target, &mut fast) {
            Single::Fast => {
                // Allocated first, so that the future is built in place.
                let room = Box::new_uninit();
                let rest = fast.run_async((target.key, accept), || load(None), to_item, part);
                Err(Rest::Fast(Box::into_pin(Box::write(room, rest))))
            }
            Single::Driven(mut loads) => Err(Rest::Driven(Box::pin(async move {
                let (mut scope, previous) = match loads.start().await {
                    Ok(started) => started,
                    Err(answer) => return answer.map(part),
                };
                // The loader's future is built inside the scope, so that a panic in that is its own.
                let loader = async { brought(to_item(load(previous).await)) };
                let OwnLoads { probe, driver, .. } = &mut *loads;
                let brought =
                    scope.run(pin!(loader), |context| cut_short(probe, driver, context)).await;
                loads.end(brought).await.map(part)
            }))),
            Single::Answered(answer) => Ok(answer.map(part)),
        }
    }

    pub async fn get_or_load_many<Q, E, F, I, T>(
        self,
        targets: Vec<Target<'_, Q>>,
        mut load: impl FnMut(Vec<K>) -> F,
    ) -> Vec<KeyResult<V, E>>
    where
        K: Hash + Eq,
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
        F: Future<Output = Result<I, E>>,
        I: IntoIterator<Item = (K, T)>,
        T: Into<Item<V>>,
    {
        let call = self.without_previous(AcceptedAbsence::Any);
        let mut loads = OwnLoads::new(Driver::of_many(call, targets));
        while let Some(mut scope) = loads.next_run().await {
            let indices = Vec::from_iter(loads.jobs().iter().map(|job| job.owner));
            let keys = indices.into_iter().map(|index| loads.driver.key(index).to_key()).collect();
            let OwnLoads { run, probe, driver, .. } = &mut *loads;
            let loader = async {
                let rows = load(keys).await?;
                let items =
                    in_order(rows, run.iter_mut().flat_map(|run| &run.jobs).map(|job| &job.key));
                Ok(items.map(|item| item.map_or(Ok(None), |item| brought(Ok(item)))).collect())
            };
            let returned =
                scope.run(pin!(loader), |context| cut_short(probe, driver, context)).await;
            loads.end_run(returned).await;
        }
        loads.driver.into_results()
    }
}

/// The item for each of `keys`, which are distinct. Rows for other keys are dropped.
pub(crate) fn in_order<'k, K: Hash + Eq + 'k, V, T: Into<Item<V>>>(
    rows: impl IntoIterator<Item = (K, T)>,
    keys: impl Iterator<Item = &'k K>,
) -> impl Iterator<Item = Option<Item<V>>> {
    let mut rows: HashMap<K, T> = rows.into_iter().collect();
    keys.map(move |key| rows.remove(key).map(Into::into))
}
