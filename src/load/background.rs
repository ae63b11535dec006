//! Calls whose loads run in the background. They wait for those as for anybody's.

use std::mem::take;
use std::sync::Arc;

use super::backend::Permit;
use super::batch::Batcher;
use super::call::{AnswerOrFuture, Call, Key, Lead, Progress, Runner, Target};
use super::drive::{Driver, KeyResult};
use super::host::Host;
use super::job::Patience;
use super::key_call::{AcceptedAbsence, Answer};
use super::lease::Ending;
use super::permit::enter;
use super::running;
use super::start::start;
use super::task::{self, Errand, OnFailure, OwnedLoad, Reply, Reporter};
use crate::engine::LoadKey;
use crate::runtime::park::Caller;
use crate::runtime::signal::Signal;
use crate::runtime::task::Task;
use crate::runtime::time::Nanos;
use crate::value::history::Mark;

/// Where a call's loads go.
pub(crate) trait Background<K, V, E> {
    fn load(&self) -> OwnedLoad<K, V, E>;

    /// Whether only one of its loads may begin.
    fn runs_once(&self) -> bool {
        false
    }

    /// Hands the task to an executor, without waiting for it.
    fn spawn(&self, task: Task);

    /// Who is told if the key's load fails.
    fn on_failure(&self, _key: &K) -> Option<OnFailure<E>> {
        None
    }

    /// `Some` if one run of the loader serves many callers' keys.
    fn batcher(&self) -> Option<&Arc<Batcher<K, V, E>>> {
        None
    }
}

impl<'c, K, V> Call<'c, K, V>
where
    K: Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    fn in_background<E>(&mut self, background: &dyn Background<K, V, E>) {
        self.runner =
            if background.batcher().is_some() { Runner::Batch } else { Runner::Background };
    }

    /// The answer of a call if there is one at once, and otherwise the rest of the call, boxed.
    #[inline]
    pub fn get_in_background<Q, E>(
        self,
        target: Target<'_, Q>,
        background: impl Background<K, V, E>,
    ) -> AnswerOrFuture<V, E, impl Future<Output = Answer<V, E>>>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        let mut driver = match self.begin_in_background(target, &background) {
            Ok(driver) => driver,
            Err(answer) => return Ok(answer),
        };
        Err(Box::pin(async move {
            while driver.has_leads().await {
                driver.submit(&background);
            }
            driver.take_answer()
        }))
    }

    #[inline(never)]
    fn begin_in_background<'k, Q, E>(
        mut self,
        target: Target<'k, Q>,
        background: &dyn Background<K, V, E>,
    ) -> Result<Driver<'c, 'k, K, V, Q, E>, Answer<V, E>>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        self.in_background(background);
        let mut key = Key::new(target);
        let mut driver = match self.begin(&mut key, true) {
            Progress::Answered(answer) => return Err(answer),
            progress => Driver::of_one(self, key, progress),
        };
        driver.submit(background);
        if driver.is_done() { Err(driver.take_answer()) } else { Ok(driver) }
    }

    pub async fn get_many_in_background<Q, E>(
        mut self,
        targets: Vec<Target<'_, Q>>,
        background: &impl Background<K, V, E>,
    ) -> Vec<KeyResult<V, E>>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        self.in_background(background);
        self.absence = AcceptedAbsence::Any;
        let mut driver = Driver::of_many(self, targets);
        while driver.has_leads().await {
            driver.submit(background);
        }
        driver.into_results()
    }

    /// Has a load of the key begin after now, and does not wait for it.
    pub fn refresh<Q, E>(mut self, target: Target<'_, Q>, background: &dyn Background<K, V, E>)
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        self.in_background(background);
        self.mark_due(&target);
        self.tolerated = Mark::None;
        let mut key = Key::<_, _, E>::new(target);
        if let Progress::Leads(lead, _) = self.begin(&mut key, true) {
            lead.job.lease.flight.note_asked_for();
            self.submit(*lead, false, background);
        }
        key.state.awaited().inspect(|flight| flight.note_asked_for());
    }

    /// Dropping the job, here or later, tells its waiters that it could not run. Returns the
    /// signal that sends its batch, if a loader waits for that.
    fn submit<E: Send + Sync + 'static>(
        &mut self,
        Lead { job, permit, .. }: Lead<'c, K, V>,
        is_awaited: bool,
        background: &dyn Background<K, V, E>,
    ) -> Option<Arc<Signal<()>>> {
        let (core, is_nested) = (self.core, is_awaited && running::is_loading());
        let may_go_unseen = !is_awaited || job.previous.is_some();
        let reporter =
            Some(Reporter { on_failure: background.on_failure(&job.key), may_go_unseen });
        let reply = background.runs_once().then(|| Reply::new(job.lease.flight.id));
        self.reply = reply.as_ref().map(|reply| reply.flight.clone());
        let mut job = job.detach(Errand { reporter, is_nested, batch: None, reply });
        (job.lease.is_background, job.lease.span) = (true, core.tracer.background_span(is_awaited));
        let in_progress = core.services.start_task(is_nested)?;
        // The load keeps its place in the queue even if this caller is in a hurry.
        let usual_deadline = core.clock.exact() + core.engine.settings.wait_timeout;
        let patience = Patience {
            caller: Caller::Task,
            since: self.terms().since,
            until: self.terms().deadline.max(usual_deadline),
            cut_off: Nanos::MAX,
            yields_after: Nanos::MAX,
            is_nested,
            always_queues: false,
        };

        let is_clear = job.obstacle().is_none();
        let may_be_batched = is_clear && permit.is_none() && !job.facts.runs_alongside;
        if let Some(batcher) = background.batcher().filter(|_| may_be_batched) {
            let (task, ready) = batcher.add(job, patience, in_progress, || background.load());
            task.into_iter().for_each(|task| background.spawn(task));
            return is_nested.then_some(ready);
        }
        // Entered here, so that loads queue in the order of their calls.
        let permit = match permit.filter(|_| is_clear) {
            None if is_clear && !is_nested => {
                let queueing = patience.queueing(std::slice::from_ref(&job));
                match enter(&core.services, job.lease.flight.id, queueing) {
                    Ok(entered) => Some(entered),
                    Err(_) => {
                        job.stop(Ending::Overloaded);
                        return None;
                    }
                }
            }
            given => given,
        };
        if !is_clear || permit.as_ref().is_some_and(|permit| permit.turn().is_some()) {
            job.lease.hold_until(patience.until);
        }
        // One value, dropped in this order even if the task is never polled.
        let (parts, load) = ((permit.map(Permit::detach), job, in_progress), background.load());
        background.spawn(Task::new(async move {
            let parts = parts;
            let (host, id) = (parts.1.lease.host.clone(), parts.1.lease.flight.id);
            let start = start(host.services(), id, vec![parts.1], parts.0, patience);
            task::run((&host, id), start, patience, load).await;
        }));
        None
    }
}

impl<K, V, Q, E> Driver<'_, '_, K, V, Q, E>
where
    K: Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
    Q: LoadKey<K> + ?Sized,
    E: Send + Sync + 'static,
{
    #[inline(never)]
    fn submit(&mut self, background: &dyn Background<K, V, E>) {
        for mut lead in take(&mut self.leads) {
            if let Some(reply) = self.call.spent_load().cloned() {
                self.follow_own(lead.job.owner, vec![reply]);
                continue;
            }
            // Before the loader can run, so that it is the one to find a cycle.
            let is_awaited = self.follow_own(lead.job.owner, take(&mut lead.flights));
            self.before_waiting.extend(self.call.submit(lead, is_awaited, background));
        }
        // Taken for a refresh that another caller has won.
        self.call.permit = None;
    }
}
