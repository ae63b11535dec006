//! The steps that a shared tier adds to a load: asking it before the loader runs, and reporting
//! to it before the result is stored.
//!
//! An old shared value is never handed to a caller from here. It goes into the local cache and
//! everybody looks again, so the engine's rules on who may take it apply unchanged.

use std::mem::take;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use super::host::Host;
use super::job::{Job, JobFacts, Patience, stop_some};
use super::lease::{Brought, Ending};
use super::tier::{Advice, Inquiry, Keep, Loaded, Need, Report, Round, SharedTier, Staleness};
use crate::engine::Release;
use crate::runtime::park::Caller;
use crate::runtime::time::{Clock, Nanos};
use crate::runtime::util::contain_panic;
use crate::value::backend::ErrorMeaning;
use crate::value::error::LoadError;
use crate::value::item::{Item, Source, StoreMode};
use crate::value::lifetime::Overrides;

/// How long callers take the old value before one asks again whether the other process is done.
const DEFERRAL: Nanos = 100_000_000;
/// How long a local lease is held for one trip to the tier, which a backlog can make slow.
const LONGEST_TRIP: Nanos = 600_000_000_000;

fn need(JobFacts { life, servable_as, takes_old, .. }: JobFacts, now: Nanos) -> Need {
    match life {
        _ if servable_as == Some(Source::Fresh) => Need::Refresh,
        _ if !takes_old => Need::Value(Staleness::Stale),
        Some(life) if life.may_revalidate(now) => Need::Value(Staleness::Stale),
        Some(life) if !life.is_gone(now) => Need::Value(Staleness::IfError),
        _ => Need::Value(Staleness::Gone),
    }
}

/// One trip. `None` if it was cut off.
fn ask<'c, K, V, H: Host<K, V>, T>(
    (tier, clock): (&dyn SharedTier<K, V>, &'c Clock),
    jobs: &[Job<K, V, H, T>],
    cut_off: Nanos,
    round: Round,
) -> impl Future<Output = Option<Vec<Advice<V>>>> + use<'c, K, V, H, T> {
    let now = clock.exact();
    let keys: Vec<_> = jobs
        .iter()
        .map(|job| Inquiry { key: &job.key, hash: job.lease.hash, need: need(job.facts, now) })
        .collect();
    Caller::Task.timeout(clock, cut_off, tier.consult(&keys, round))
}

/// Stores a shared value in place of a load.
fn store<K, V: Clone, H: Host<K, V>, T>(job: Job<K, V, H, T>, item: Item<V>, is_fresh: bool) {
    let Job { mut lease, key, .. } = job;
    let is_background = lease.is_background;
    let store = || match item.into_parts() {
        // Joined, since the caller that won the lease takes the value as a waiter does.
        (Some(value), overrides, mode) if is_fresh && lease.flight.outcome.join() => {
            lease.publish(|| key, value, overrides, mode);
        }
        (Some(value), overrides, _) if !is_fresh => lease.publish_old(key, value, overrides),
        _ => _ = lease.end(Ending::Released),
    };
    // The executor is the user's, and a panic could end its other tasks.
    if is_background { contain_panic(store) } else { store() }
}

/// For jobs that queue at the cap: takes the values that the tier has already.
pub(super) async fn read<K, V: Clone, H: Host<K, V>, T>(
    source: (&dyn SharedTier<K, V>, &Clock),
    jobs: &mut Vec<Job<K, V, H, T>>,
    patience: Patience,
) {
    let round = Round { number: 0, time_left: Duration::ZERO, claims: false };
    jobs.iter_mut().for_each(|job| job.lease.begin_reading());
    let Some(advice) = ask(source, jobs, patience.until, round).await else { return };
    for (job, advice) in take(jobs).into_iter().zip(advice) {
        // Queued, it is spared by invalidations, which may have come after the read.
        let is_spared = || job.lease.flight.was_spared();
        match advice {
            Advice::Fresh(_) | Advice::Old(_) if is_spared() => jobs.push(job),
            Advice::Fresh(_) | Advice::Old(_) if !job.lease.renew(0) || is_spared() => {
                job.stop(Ending::Released);
            }
            Advice::Fresh(item) => store(job, item, true),
            Advice::Old(item) => store(job, item, false),
            Advice::Busy | Advice::Load(_) | Advice::TakeOver(_) => jobs.push(job),
        }
    }
}

/// Asks about every job until none is left waiting, or one is to be loaded. The others are
/// then given up, so that no process waits for a shared lease while it holds one.
pub(super) async fn claim<K, V: Clone, H: Host<K, V>, T>(
    source: (&dyn SharedTier<K, V>, &Clock),
    to_load: &mut Vec<Job<K, V, H, T>>,
    patience: Patience,
) {
    let mut busy = take(to_load);
    let mut round = Round { number: 0, time_left: Duration::MAX, claims: true };
    loop {
        stop_some(&mut busy, |job| (!job.lease.renew(LONGEST_TRIP)).then_some(Ending::Released));
        if busy.is_empty() {
            return;
        }
        busy.iter_mut().for_each(|job| job.lease.begin_reading());
        let Some(advice) = ask(source, &busy, patience.cut_off, round).await else {
            return stop_some(&mut busy, |_| Some(Ending::HandedOver));
        };
        let now = source.1.exact();
        for (mut job, advice) in take(&mut busy).into_iter().zip(advice) {
            job.facts.is_takeover |= matches!(advice, Advice::TakeOver(_));
            match advice {
                Advice::Fresh(item) => store(job, item, true),
                Advice::Old(item) => store(job, item, false),
                Advice::Load(shared_lease) | Advice::TakeOver(shared_lease) => {
                    job.shared_lease = shared_lease;
                    to_load.push(job);
                }
                // Without a pause each call on a hot key would go to the server.
                Advice::Busy if job.facts.servable_as.is_some() => {
                    job.stop(Ending::Deferred(now + DEFERRAL));
                }
                Advice::Busy => busy.push(job),
            }
        }
        let time_left = patience.until.saturating_sub(now);
        if time_left == 0 || !to_load.is_empty() {
            let ending = || if time_left == 0 { Ending::HandedOver } else { Ending::Released };
            return stop_some(&mut busy, |_| Some(ending()));
        }
        (round.number, round.time_left) = (round.number + 1, Duration::from_nanos(time_left));
    }
}

/// Shares what the loader brought, and frees the shared leases. What outdates a load on either
/// side does so on both.
pub(super) async fn report<K, V, E: 'static, H: Host<K, V>, T>(
    tier: &dyn SharedTier<K, V>,
    jobs: &mut [Job<K, V, H, T>],
    brought: &mut [Brought<V, E>],
) {
    let answers = {
        let reports = jobs.iter_mut().zip(&*brought).map(|(job, brought)| Report {
            lease: job.shared_lease.take(),
            result: match brought {
                Ok(item) => loaded(job, item.as_ref()),
                // Other processes must not serve the old value either.
                Err(LoadError::Failed(error))
                    if job.lease.host.services().meaning(&**error) == ErrorMeaning::Final =>
                {
                    loaded(job, None)
                }
                Err(_) => Loaded::Failure,
            },
        });
        tier.report(reports.collect())
    };
    for ((keep, Job { lease, .. }), brought) in answers.await.into_iter().zip(jobs).zip(brought) {
        match (keep, brought) {
            (Keep::Yes(terms), Ok(Some(item))) => item.overrides = terms,
            (Keep::Limited(limit), Ok(Some(item))) => item.overrides.limit = limit,
            (Keep::Yes(_) | Keep::Limited(_), _) => {}
            (Keep::No, _) => {
                lease.host.engine(|e| e.release(lease.hash, &lease.flight, Release::Quietly));
            }
        }
    }
}

fn loaded<'a, K, V, H: Host<K, V>, T>(
    Job { lease, key, .. }: &Job<K, V, H, T>,
    item: Option<&'a Item<V>>,
) -> Loaded<'a, V> {
    lease.renew(LONGEST_TRIP);
    if !lease.is_up_to_date(item.map_or(&Overrides::default(), |item| &item.overrides)) {
        return Loaded::Failure;
    }
    let Some(Item { value: Some(value), overrides, .. }) =
        item.filter(|item| item.mode < StoreMode::Transient)
    else {
        return Loaded::Nothing;
    };
    let computed = || lease.host.engine(|e| e.settings.ttl_of.as_ref()?(key, value))?;
    // After a panic, storing the value asks again and reports the panic as the load's.
    catch_unwind(AssertUnwindSafe(|| overrides.ttl.or_else(computed)))
        .map_or(Loaded::Failure, |ttl| Loaded::Value(value, Overrides { ttl, ..overrides.clone() }))
}
