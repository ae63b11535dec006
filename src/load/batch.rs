//! Merging the background loads of separate callers into one run of the loader.
//!
//! A batch's first key starts a task. That waits for the batch to fill or for its delay, and then
//! for a permit. The batch takes more keys until it is full or has that permit.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Detached;
use super::background::Background;
use super::driver::{self, NotRun, WaitRules};
use super::job::{self, Job, Load};
use super::limiter::Permit;
use super::shutdown::InProgress;
use crate::runtime::park::{Caller, unless};
use crate::runtime::signal::Signal;
use crate::runtime::task::Task;
use crate::runtime::time::Nanos;

pub(crate) struct Batcher<K, V, E> {
    largest: usize,
    longest_delay: Nanos,
    /// The batch that takes the next key, unless it is closed.
    latest: Mutex<Option<Arc<KeyBatch<K, V, E>>>>,
}

struct KeyBatch<K, V, E> {
    /// `None` once its task has taken them.
    jobs: Mutex<Option<Vec<Job<K, V, E>>>>,
    full: Signal<()>,
}

/// A task's hold on its batch. If the task is dropped, so are the jobs, and only then its count.
struct BatchGuard<K, V, E>(Arc<KeyBatch<K, V, E>>, #[expect(dead_code)] InProgress<K, V>);

impl<K, V, E> BatchGuard<K, V, E> {
    fn take(&self) -> Vec<Job<K, V, E>> {
        self.0.jobs.lock().take().unwrap_or_default()
    }
}

impl<K, V, E> Drop for BatchGuard<K, V, E> {
    fn drop(&mut self) {
        self.take();
    }
}

impl<K, V, E> Batcher<K, V, E> {
    pub fn new(largest: usize, longest_delay: Nanos) -> Arc<Self> {
        Arc::new(Self { largest, longest_delay, latest: Mutex::new(None) })
    }
}

impl<K, V, E> Batcher<K, V, E>
where
    K: Eq + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
    E: Send + Sync + 'static,
{
    pub(super) fn add(
        &self,
        job: Job<K, V, E>,
        rules: WaitRules,
        in_progress: InProgress<K, V>,
        background: &impl Background<K, V, E>,
    ) {
        let rules = WaitRules { until: rules.until.saturating_add(self.longest_delay), ..rules };
        job.holder.hold_until(rules.until);
        let (host, mut job) = (job.holder.lease.host.clone(), Some(job));
        let mut latest = self.latest.lock();
        let joined = latest.as_ref().and_then(|batch| {
            let mut jobs = batch.jobs.lock();
            let jobs = jobs.as_mut()?;
            jobs.extend(job.take());
            Some((batch.clone(), jobs.len()))
        });
        let (batch, len) = joined.unwrap_or_else(|| {
            let jobs = Mutex::new(Some(job.take().into_iter().collect()));
            (Arc::new(KeyBatch { jobs, full: Signal::new() }), 1)
        });
        *latest = (len < self.largest).then(|| batch.clone());
        drop(latest);

        if len >= self.largest {
            batch.full.finish(());
        }
        if len == 1 {
            let due = host.services.clock.exact() + self.longest_delay;
            let task = run(host, BatchGuard(batch, in_progress), due, rules, background.loader());
            background.spawn(Task::new(task));
        }
    }
}

async fn run<K, V, E>(
    host: Detached<K, V>,
    guard: BatchGuard<K, V, E>,
    due: Nanos,
    rules: WaitRules,
    loader: impl Load<K, V, E>,
) where
    K: Eq + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
    E: Send + Sync + 'static,
{
    let clock = &host.services.clock;
    let permit = async {
        Caller::Task.wait(&guard.0.full, clock, due).await;
        let permit = driver::enter(&host, rules)?.map(Permit::detach);
        // With a shared tier it is worth reading first, for which the batch has to be closed.
        if let Some(turn) =
            permit.as_ref().and_then(Permit::turn).filter(|_| host.services.tier.get().is_none())
        {
            Caller::Task.wait(turn, clock, rules.until).await;
        }
        Ok(permit)
    };
    match unless(job::shutdown(&host, rules), permit).await {
        Some(Ok(permit)) => job::run(&host, guard.take(), permit, rules, loader).await,
        Some(Err(())) => {
            guard.take().into_iter().for_each(|job| drop(job.stop(NotRun::Overloaded)))
        }
        None => {}
    }
}
