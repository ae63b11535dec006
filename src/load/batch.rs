//! Merging the background loads of separate callers into one run of the loader.
//!
//! A batch's first key starts a task. That waits for the batch to fill or for its delay, and then
//! for a permit. The batch takes more keys until it is full or has that permit.
//!
//! A loader that waits for a batch cuts the delay short, or each level of nesting would add one.

use std::sync::Arc;

use parking_lot::Mutex;

use super::backend::Joiner;
use super::host::{Detached, Host, InProgress};
use super::job::Patience;
use super::permit::RunPermit;
use super::start::start_with;
use super::task::{self, BackgroundJob, OwnedLoad};
use super::waits::Link;
use crate::runtime::park::{Caller, unless};
use crate::runtime::signal::Signal;
use crate::runtime::task::Task;
use crate::runtime::time::Nanos;

pub(crate) struct Batcher<K, V, E> {
    largest: usize,
    longest_delay: Nanos,
    /// The batch that takes the next key, unless it is closed.
    latest: Mutex<Option<Arc<Batch<K, V, E>>>>,
}

struct Batch<K, V, E> {
    /// That of its first flight.
    id: u64,
    /// `None` once its task has taken them.
    jobs: Mutex<Option<Vec<BackgroundJob<K, V, E>>>>,
    /// Ends its delay.
    ready: Arc<Signal<()>>,
}

/// A task's hold on its batch. If the task is dropped, so are the jobs, and only then its count.
struct BatchGuard<K, V, E> {
    batch: Arc<Batch<K, V, E>>,
    _in_progress: InProgress<K, V>,
}

impl<K, V, E> BatchGuard<K, V, E> {
    fn close(&self) -> Vec<BackgroundJob<K, V, E>> {
        self.batch.jobs.lock().take().unwrap_or_default()
    }
}

impl<K, V, E> Drop for BatchGuard<K, V, E> {
    fn drop(&mut self) {
        self.close();
    }
}

impl<K, V, E> Batcher<K, V, E> {
    pub fn new(largest: usize, longest_delay: Nanos) -> Arc<Self> {
        Arc::new(Self { largest, longest_delay, latest: Mutex::new(None) })
    }
}

impl<K, V, E> Batcher<K, V, E>
where
    K: Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
    E: Send + Sync + 'static,
{
    /// Returns the task if the batch is new, and the signal that ends the batch's delay.
    pub(super) fn add(
        &self,
        mut job: BackgroundJob<K, V, E>,
        mut patience: Patience,
        in_progress: InProgress<K, V>,
        load: impl FnOnce() -> OwnedLoad<K, V, E>,
    ) -> (Option<Task>, Arc<Signal<()>>) {
        patience.until = patience.until.saturating_add(self.longest_delay);
        job.lease.hold_until(patience.until);
        let (host, id) = (job.lease.host.clone(), job.lease.flight.id);
        let mut latest = self.latest.lock();
        let (batch, len) = loop {
            let new = || {
                Arc::new(Batch { id, jobs: Some(Vec::new()).into(), ready: Signal::new().into() })
            };
            let batch = latest.take().unwrap_or_else(new);
            let Some(jobs) = &mut *batch.jobs.lock() else { continue };
            job.owner.batch = (batch.id != id).then(|| Link::to_batch(id, batch.id));
            jobs.push(job);
            break (batch.clone(), jobs.len());
        };
        *latest = (len < self.largest).then(|| batch.clone());
        drop(latest);

        if len > 1 {
            let stay = patience.since..patience.until;
            let joiner = || Joiner { loader: batch.id, flight: id, keys: len, stay };
            host.services().backend.caller_joined(joiner, true);
        }
        if len >= self.largest {
            batch.ready.finish(());
        }
        let due = host.services().clock.exact() + self.longest_delay;
        let ready = batch.ready.clone();
        let guard = || BatchGuard { batch, _in_progress: in_progress };
        ((len == 1).then(|| Task::new(run(host, guard(), due, patience, load()))), ready)
    }
}

async fn run<K, V, E>(
    host: Detached<K, V>,
    guard: BatchGuard<K, V, E>,
    due: Nanos,
    mut patience: Patience,
    load: OwnedLoad<K, V, E>,
) where
    K: Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
    E: Send + Sync + 'static,
{
    let (services, batch) = (host.services(), &guard.batch);
    let for_jobs = |patience: Patience, jobs: &[_]| {
        let is_nested = jobs.iter().any(|job: &BackgroundJob<K, V, E>| job.owner.is_nested);
        Patience { is_nested, ..patience }
    };
    let collect = async {
        Caller::Task.wait(&batch.ready, &services.clock, due).await;
        let queueing =
            batch.jobs.lock().as_deref().map(|jobs| for_jobs(patience, jobs).queueing(jobs))?;
        let mut permit = RunPermit::ask(services, batch.id, None, queueing);
        // With a shared tier it is worth reading first, for which the batch has to be closed.
        if let (Ok(permit), None) = (&mut permit, services.tier.get()) {
            Caller::Task.timeout(&services.clock, patience.until, permit.granted()).await;
        }
        Some(permit)
    };
    let permit = unless(services.shutdown.begun.finished(), collect).await.flatten();
    let mut jobs = guard.close();
    // A shutdown leaves only the jobs that running loaders need.
    jobs.retain(|job| permit.is_some() || job.owner.is_nested);
    if jobs.is_empty() {
        return;
    }
    patience = for_jobs(patience, &jobs);
    let permit = permit
        .unwrap_or_else(|| RunPermit::ask(services, batch.id, None, patience.queueing(&jobs)));
    task::run((&host, batch.id), start_with(services, jobs, permit, patience), patience, load)
        .await;
}
