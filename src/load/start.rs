//! All that stands between a claim and its loader: the key's turn, a permit, memory for the result,
//! and other processes.
//!
//! A job that does not get through has its lease ended here, and its caller learns why as any
//! waiter does.

use super::backend::{self, Permit, Request};
use super::consult;
use super::host::{Host, Services};
use super::job::{Job, Patience, stop_some};
use super::lease::Ending;
use super::permit::{Overloaded, Queueing, RunPermit};
use super::run::Run;
use super::waits::Link;
use crate::engine::{Engine, MemoryWait, Obstacle};
use crate::runtime::park::{any_of, unless};
use crate::runtime::time::Nanos;

impl Patience {
    pub fn queueing<K, V, H: Host<K, V>, T>(&self, jobs: &[Job<K, V, H, T>]) -> Queueing {
        let request = Request {
            since: self.since,
            deadline: self.until,
            outlives_caller: jobs.iter().all(|job| job.lease.is_background),
            yields: self.yields_after != Nanos::MAX && !self.is_nested,
            keys: jobs.len(),
            goes_first: jobs.iter().any(Job::is_served_stale),
            always_queues: self.always_queues,
            ..Request::default()
        };
        Queueing { is_nested: self.is_nested, request }
    }
}

/// Brings the jobs of the loader `id` to the point where it begins. They may have a `permit`
/// already, or a position in the queue for one.
pub(super) async fn start<'c, K: 'c, V: Clone + 'c, H: Host<K, V>, T>(
    services: &'c Services<K, V>,
    id: u64,
    mut jobs: Vec<Job<K, V, H, T>>,
    mut permit: Option<Permit<'c>>,
    patience: Patience,
) -> Option<Run<'c, K, V, H, T>> {
    if jobs.iter().any(|job| job.obstacle().is_some()) {
        Box::pin(wait_for_keys(services, &mut jobs, &mut permit, patience)).await;
    }
    jobs.first()?;
    let permit = RunPermit::ask(services, id, permit, patience.queueing(&jobs));
    start_with(services, jobs, permit, patience).await
}

/// The same, for jobs that have no obstacle and have asked for their permit.
pub(super) async fn start_with<'c, K: 'c, V: Clone + 'c, H: Host<K, V>, T>(
    services: &'c Services<K, V>,
    mut jobs: Vec<Job<K, V, H, T>>,
    permit: Result<RunPermit<'c>, Overloaded>,
    patience: Patience,
) -> Option<Run<'c, K, V, H, T>> {
    let Ok(mut permit) = permit else {
        stop_some(&mut jobs, |_| Some(Ending::Overloaded));
        return None;
    };
    if permit.is_queued() {
        Box::pin(wait_for_permit(services, &mut jobs, &mut permit, patience)).await;
    }
    // A background load whose callers have all left gives its permit to those who still wait.
    if permit.is_in_demand() {
        stop_some(&mut jobs, |Job { lease, .. }| {
            (lease.is_background && lease.flight.is_deserted()).then_some(Ending::Released)
        });
    }
    if jobs.first()?.lease.host.engine(Engine::is_over_memory_limit) == Some(true) {
        Box::pin(wait_for_memory(&jobs, patience)).await;
    }
    if let Some(tier) = services.tier.get() {
        let apart = Vec::from_iter(jobs.extract_if(.., |job| job.facts.expects_private));
        Box::pin(consult::claim((&**tier, &services.clock), &mut jobs, patience)).await;
        jobs.extend(apart);
        jobs.first()?;
        permit.restart();
    }
    stop_some(&mut jobs, |job| (!job.lease.leave_queue(0)).then_some(Ending::Released));
    jobs.first()?;
    jobs.iter_mut().for_each(|job| job.lease.begin());
    permit.set_ending(backend::Ending::Abandoned);
    Some(Run { permit, jobs })
}

/// Leaves only jobs that have no obstacle. It waits only while there is none, since one loader
/// runs for all.
async fn wait_for_keys<K, V, H: Host<K, V>, T>(
    services: &Services<K, V>,
    jobs: &mut Vec<Job<K, V, H, T>>,
    permit: &mut Option<Permit<'_>>,
    patience: Patience,
) {
    let (clock, mut queued) = (&services.clock, None);
    loop {
        let mut held = Vec::from_iter(jobs.extract_if(.., |job| job.obstacle().is_some()));
        if queued.is_some() {
            stop_some(jobs, |job| {
                let has_successor =
                    job.lease.flight.succession.has_later_than(patience.yields_after);
                has_successor.then_some(Ending::HandedOver)
            });
        }
        // A caller that has a value to take is served by its next claim.
        let gives_up = !jobs.is_empty()
            || clock.exact() >= patience.until
            || held.iter().any(|job| job.facts.servable_as.is_some() && !job.lease.is_background);
        stop_some(&mut held, |job| match job.lease.flight.outcome.join() {
            true => gives_up.then_some(Ending::HandedOver),
            false => Some(Ending::Released),
        });
        let Some(first) = held.first() else { return };
        *permit = None;
        held.iter().for_each(|job| job.lease.hold_until(patience.until));
        queued.get_or_insert_with(|| services.held_loads.count_for_now());
        if let Some(Obstacle { ids, ends, until }) = first.obstacle() {
            let link = |earlier| Link::to_earlier(first.lease.flight.id, earlier);
            if let Some(_links) = ids.into_iter().map(link).collect::<Option<Vec<_>>>() {
                let change = unless(first.lease.flight.outcome.finished(), any_of(&ends));
                patience.caller.timeout(clock, until.min(patience.until), change).await;
            } else {
                held[0].facts.runs_alongside = true;
            }
        }
        *jobs = held;
    }
}

async fn wait_for_permit<K, V: Clone, H: Host<K, V>, T>(
    services: &Services<K, V>,
    jobs: &mut Vec<Job<K, V, H, T>>,
    permit: &mut RunPermit<'_>,
    patience: Patience,
) {
    let Patience { caller, until, .. } = patience;
    jobs.iter().for_each(|job| job.lease.hold_until(until));
    // What other processes have loaded needs no permit.
    if let Some(tier) = services.tier.get() {
        consult::read((&**tier, &services.clock), jobs, patience).await;
    }
    // A load that nobody needs any more leaves the queue at once.
    let all_answered = async {
        for Job { lease, .. } in &*jobs {
            if lease.flight.outcome.join() {
                lease.flight.outcome.finished().await;
            }
        }
    };
    match caller.timeout(&services.clock, until, unless(all_answered, permit.granted())).await {
        Some(Some(true)) => {}
        Some(None) => stop_some(jobs, |_| Some(Ending::Released)),
        Some(Some(false)) | None => stop_some(jobs, |_| Some(Ending::HandedOver)),
    }
}

/// Waits while too many removed values have yet to be dropped. At its deadline a load goes on.
async fn wait_for_memory<K, V, H: Host<K, V>, T>(jobs: &[Job<K, V, H, T>], patience: Patience) {
    let (host, mut wait) = (&jobs[0].lease.host, MemoryWait::default());
    jobs.iter().for_each(|job| job.lease.hold_until(patience.until));
    while host.services().clock.exact() < patience.until
        && let Some(pause) = host.engine(|engine| engine.next_pause(&mut wait)).flatten()
    {
        patience.caller.pause(pause).await;
    }
}
