//! What must be true of a run. Each check returns the first thing that it finds wrong.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anyhow::{Result, bail, ensure};

use crate::sim::front::Build;
use crate::sim::plan::{BackendPlan, Effect, Fault, HOT_KEY, Plan, Victims, WriteKind};
use crate::sim::report::{Call, Failure, Query, Report, Write};
use crate::sim::schedule::Request;
use crate::sim::{Key, Millis, peers, run};

/// How many queries the cache may send to a silent backend, in the longest fault of a seed.
const PROBES: usize = 40;
/// The share of the best other contender's requests that herdless must serve.
pub const BAR: f64 = 0.95;
/// So few keys say nothing of the backend as a whole.
const FEW_KEYS: usize = 4;
const FIRST_PAUSE: Millis = 50;
const DEFAULT_LEASE: Millis = 5_000;
/// The default lease is never cut shorter than this, however soon callers leave.
const SOONEST_LOST: Millis = 100;
/// While callers leave, the default lease outlasts them by this at most.
const LEASE_BEYOND_CALLERS: Millis = 250;
/// So many loads must have been lost before another is taken for lost within its lease.
const FEWEST_LOST: usize = 3;

/// The checks that hold whatever the plan.
pub fn always(plan: &Plan, report: &Report) -> Result<()> {
    answers_are_right(plan, report)?;
    if let Some((call, write)) = report.outdated().next() {
        bail!("invalidation: {call:?} got a value from before {write:?}");
    }
    loaders_are_bounded(plan, report)
}

fn answers_are_right(plan: &Plan, report: &Report) -> Result<()> {
    let settings = &plan.settings;
    for call in &report.calls {
        let request = &call.request;
        ensure!(call.latency() <= request.timeout, "timeout: {call:?} overran");
        ensure!(call.answers.len() == request.keys.len(), "answers: {call:?} lacks some");
        let window = if request.is_fresh_only {
            0
        } else {
            settings.stale_while_revalidate.max(settings.stale_if_error)
        };
        let oldest = settings.ttl.map(|ttl| (ttl as f64 * (1.0 + settings.jitter)) as u64 + window);
        for (key, answer) in request.keys.iter().zip(&call.answers) {
            match answer {
                Ok(row) => {
                    ensure!(row.key == *key, "answers: {call:?} got another key's value");
                    let age = call.began.saturating_sub(row.loaded_at);
                    ensure!(oldest.is_none_or(|oldest| age <= oldest), "expiry: {call:?}");
                }
                Err(failure) => {
                    let has_cause = match failure {
                        Failure::Backend => !plan.backend.faults.is_empty(),
                        Failure::Timeout => true,
                        Failure::Overloaded => report.calls.len() > settings.max_queued_loads,
                        Failure::Recursive => !plan.backend.dependencies.is_empty(),
                        Failure::Unexpected => false,
                    };
                    ensure!(has_cause, "answers: {call:?} failed without cause");
                }
            }
        }
    }
    Ok(())
}

/// The least age at which a load can be overdue, and so be taken over or lose its permit.
fn overdue_after(plan: &Plan, report: &Report) -> Millis {
    let has_left = report.calls.iter().any(|call| call.latency() >= call.request.timeout);
    let lost = plan.clients.timeout.start.clamp(SOONEST_LOST, DEFAULT_LEASE);
    plan.settings.lease.unwrap_or(if has_left { lost } else { DEFAULT_LEASE })
}

fn loaders_are_bounded(plan: &Plan, report: &Report) -> Result<()> {
    let overdue = overdue_after(plan, report);
    let most = report.most_loaders_of_a_key(overdue);
    ensure!(most <= 2, "loaders: one key had {most} at once");
    if let Some(cap) = plan.settings.max_concurrent_loads {
        // Once loads are being lost, one that takes twice as long as an answer can is taken for lost.
        let BackendPlan { query_time, spread, .. } = plan.backend;
        let lost = (2.0 * query_time as f64 * (1.0 - spread)) as Millis;
        let is_late = |query: &&Query| query.answered.is_none_or(|end| end - query.sent >= lost);
        let losses = report.queries.iter().filter(is_late).nth(FEWEST_LOST - 1);
        let is_struck = |fault: &Fault| !matches!(fault.effect, Effect::Fail(_));
        let can_lose = plan.settings.lease.is_none() && plan.backend.faults.iter().any(is_struck);
        let losing_from =
            losses.filter(|_| can_lose).map_or(Millis::MAX, |query| query.sent + lost);
        let most = report.most_loaders(|now| if now < losing_from { overdue } else { lost });
        ensure!(most <= cap, "cap: {most} loaders ran at once, under a cap of {cap}");
    }
    Ok(())
}

/// At no moment has the backend been asked for more rows than the calls have asked for. One more
/// is allowed for each call of `refresh`, and for each takeover.
pub fn no_more_queries(plan: &Plan, report: &Report) -> Result<()> {
    let refreshes = report.writes.iter().filter(|write| write.kind == WriteKind::Refresh).count();
    let asked = report.calls.iter().flat_map(|call| call.request.keys.iter().map(|_| call.began));
    let mut allowed: Vec<_> = asked.chain(takeovers(report, overdue_after(plan, report))).collect();
    allowed.sort();
    let sent = report.queries.iter().flat_map(|query| query.keys.iter().map(|_| query.sent));
    for (index, sent) in sent.skip(refreshes).enumerate() {
        let is_matched = allowed.get(index).is_some_and(|time| *time <= sent);
        ensure!(is_matched, "queries: more than the {index} allowed by {sent} ms");
    }
    Ok(())
}

/// When a key was asked for while its last loader was still running, and at least `overdue` old.
fn takeovers(report: &Report, overdue: Millis) -> Vec<Millis> {
    let (mut latest, mut times) = (BTreeMap::<Key, &Query>::new(), Vec::new());
    for query in &report.queries {
        let is_taken_over =
            |earlier: &&Query| earlier.runs_beside(query) && query.sent - earlier.sent >= overdue;
        let earlier = query.keys.iter().filter_map(|key| latest.insert(*key, query));
        times.extend(earlier.filter(is_taken_over).map(|_| query.sent));
    }
    times
}

/// Where no query is lost, takeovers add a tenth at most, and one in each lease to find that out.
pub fn takeovers_are_few(plan: &Plan, report: &Report) -> Result<()> {
    // After a write, a second load is no takeover.
    if has_writes(report) || plan.backend.faults.iter().any(|fault| fault.effect == Effect::Hang) {
        return Ok(());
    }
    let times = takeovers(report, 0);
    let trials = times.last().map_or(0, |last| 1 + (last - times[0]) / overdue_after(plan, report));
    let rows: usize = report.queries.iter().map(|query| query.keys.len()).sum();
    let (count, most) = (times.len(), rows / 10 + trials as usize);
    ensure!(count <= most, "takeovers: {count}, among {rows} rows");
    Ok(())
}

/// The requests that failed while one of their keys sat out the pause that its own trouble earned.
///
/// A key whose queries go wrong again and again is tried at doubling intervals, by its backoff or by
/// its lease, so it may stay paused for about as long again as it has been in trouble. No cache can
/// both spare a failing key and notice at once that it works.
fn paused(plan: &Plan, report: &Report) -> BTreeSet<usize> {
    let lease = plan.settings.lease.unwrap_or(plan.clients.timeout.end + LEASE_BEYOND_CALLERS);
    let doubled = |time: Millis, times: usize| time << times.min(32);
    let is_paused = |call: &Call, key: Key| {
        let earlier = &report.queries[..report.queries.partition_point(|it| it.sent <= call.began)];
        let own = earlier.iter().rev().filter(|query| query.keys.contains(&key));
        let streak = Vec::from_iter(own.take_while(|query| query.victims.is_some()));
        let [last, .., first] = streak[..] else { return false };
        let pause_end = if call.began < last.loader_end {
            let taken_over = streak[1..].iter().filter(|query| query.runs_beside(last)).count();
            last.sent + doubled(lease, taken_over)
        } else {
            let pause = doubled(FIRST_PAUSE, streak.len() - 2);
            last.loader_end + pause.min(plan.settings.longest_backoff)
        };
        call.began <= pause_end.min(last.sent + 2 * (last.sent - first.sent) + FIRST_PAUSE)
            && !(last.victims == Some(Victims::All) && could_know_better(report, call, last.sent))
    };
    let failed = report.outcomes().filter(|call| !call.is_served());
    let paused = failed.filter(|call| call.request.keys.iter().any(|key| is_paused(call, *key)));
    paused.map(|call| call.request.id).collect()
}

/// Whether other keys have shown `since` then that the backend is back, or could have shown it while
/// the call waited.
fn could_know_better(report: &Report, call: &Call, since: Millis) -> bool {
    let later = &report.queries[report.queries.partition_point(|it| it.sent < since)..];
    let mut good = later.iter().filter(|query| query.victims.is_none());
    let until = |time| report.calls.partition_point(|other| other.began <= time);
    let meanwhile = &report.calls[until(call.began)..until(call.ended)];
    let keys: BTreeSet<_> = meanwhile.iter().flat_map(|other| &other.request.keys).collect();
    good.any(|query| query.loader_end < call.began && query.answered == Some(query.loader_end))
        || (keys.len() > FEW_KEYS && call.latency() >= call.request.timeout)
}

/// The requests served, as a share of what the best of the others serves.
pub struct Share {
    pub of_all: f64,
    /// Leaving out those that were [paused].
    pub unpaused: f64,
}

pub fn serves_as_many_as_the_best(plan: &Plan, report: &Report) -> Result<Share> {
    let (served, requests) = (report.served().len() as f64, report.outcomes().count() as f64);
    // None of them could do much better, so they need not run.
    if served >= 0.98 * requests {
        return Ok(Share { of_all: served / requests, unpaused: served / requests });
    }
    let others: [Build; 3] = [peers::moka, peers::quick_cache, peers::pool_alone];
    let others = others.map(|build| run(plan, build).served());
    let [of_all, unpaused] = [BTreeSet::new(), paused(plan, report)].map(|left_out| {
        let counts = others.iter().map(|served| served.difference(&left_out).count());
        served / counts.fold(1, usize::max) as f64
    });
    let others = others.map(|served| served.len());
    ensure!(
        unpaused >= BAR,
        "served: {unpaused:.3} ({of_all:.3} with paused keys), {served} of {requests} beside {others:?}"
    );
    Ok(Share { of_all, unpaused })
}

/// The queries that clients leave behind count against the cap, but for probes.
pub fn abandoned_queries_count(plan: &Plan, report: &Report) -> Result<()> {
    // They count for a lease, and a lost one has no end.
    let has_hang = plan.backend.faults.iter().any(|fault| fault.effect == Effect::Hang);
    let cap =
        plan.settings.max_concurrent_loads.filter(|_| plan.settings.lease.is_none() && !has_hang);
    let Some(cap) = cap else { return Ok(()) };
    let most = report.most_queries();
    ensure!(most <= 2 * cap + PROBES, "abandoned: {most} queries at once, under a cap of {cap}");
    Ok(())
}

/// Once the clients of many keys have left a backend that hangs, those that may take an old value
/// get it at once, but for probes.
pub fn old_values_come_at_once(plan: &Plan, report: &Report) -> Result<()> {
    let [Fault { effect: Effect::Hang, victims: Victims::All, during }] = &plan.backend.faults[..]
    else {
        return Ok(());
    };
    if plan.settings.stale_if_error < plan.duration() || has_writes(report) {
        return Ok(());
    }
    let mut keys = BTreeSet::new();
    let mut left =
        report.calls.iter().filter(|call| call.began >= during.start && !call.is_served());
    let Some(shown) = left.find(|call| keys.insert(call.request.keys[0]) && keys.len() == 20)
    else {
        return Ok(());
    };
    let earlier = report.calls.iter().filter(|call| call.ended < during.start);
    let stored: BTreeSet<_> = earlier.flat_map(Call::rows).map(|row| row.key).collect();
    let waits = report.calls.iter().filter(|call| {
        let Request { keys, is_fresh_only, .. } = &call.request;
        (shown.ended + 1..during.end).contains(&call.began)
            && call.latency() > 0
            && !is_fresh_only
            && keys.iter().all(|key| stored.contains(key))
    });
    let (waits, probes) = (waits.count(), 2 + 3 * during.end.saturating_sub(shown.ended) / 1_000);
    ensure!(waits as u64 <= probes, "old values: {waits} calls waited, where {probes} may probe");
    Ok(())
}

fn has_writes(report: &Report) -> bool {
    let is_warm_up = |write: &Write| write.at == 0 && write.kind == WriteKind::Insert;
    report.writes.iter().any(|write| !is_warm_up(write) && !write.kind.is_unrelated())
}

/// Either nearly every request is served, or nine tenths of `limit` queries a second reach a
/// caller. Returns that share of the limit, in the second case.
pub fn keeps_up(report: &Report, during: Range<Millis>, limit: f64) -> Result<Option<f64>> {
    if report.share_served(during.clone()) >= 0.95 {
        return Ok(None);
    }
    let possible = limit * (during.end - during.start) as f64 / 1e3;
    let share = report.useful_queries(during) as f64 / possible;
    ensure!(share >= 0.9, "overload: {share:.3} of the backend's limit reached callers");
    Ok(Some(share))
}

/// The calls that begin at `time` or later are served, but for a share that is `excused`.
pub fn recovers_by(report: &Report, time: Millis, excused: f64) -> Result<()> {
    let later = || report.calls.iter().filter(|call| call.began >= time);
    ensure!(later().next().is_some(), "recovery: the run is too short");
    let failed = later().filter(|call| !call.is_served()).count();
    let is_normal = failed as f64 <= excused * later().count() as f64;
    ensure!(is_normal, "recovery: due by {time} ms, but {:?}", report.last_failure());
    Ok(())
}

/// `undisturbed` is the same run without the writes that concern no key in use.
pub fn unrelated_writes_cost_nothing(report: &Report, undisturbed: &Report) -> Result<()> {
    let (with, without) = (report.queries.len(), undisturbed.queries.len());
    ensure!(with == without, "isolation: {with} queries with unrelated writes, {without} without");
    Ok(())
}

/// While the backend keeps up, nobody waits for a hot key that has a long enough stale window.
pub fn hot_key_is_refreshed_in_time(plan: &Plan, report: &Report) -> Result<()> {
    let (window, query_time) = (plan.settings.stale_while_revalidate, plan.backend.query_time);
    if plan.settings.ttl.is_none() || window < 3 * query_time + 100 {
        return Ok(());
    }
    let first_fault = plan.backend.faults.iter().map(|fault| fault.during.start).min();
    let first_delay = report.queries.iter().find(|query| {
        let is_late = query.answered != Some(query.sent + query_time);
        is_late || (query.keys.contains(&HOT_KEY) && Some(query.loader_end) < query.answered)
    });
    let healthy_until = first_fault.into_iter().chain(first_delay.map(|query| query.sent)).min();

    let mut last_read = None;
    for call in report.calls_for(HOT_KEY).filter(|call| call.request.keys.len() == 1) {
        if healthy_until.is_some_and(|until| call.began >= until) {
            break;
        }
        if call.latency() == 0 {
            last_read = call.rows().next().map(|row| row.read);
        } else if let Some(read) = last_read
            && call.has_waited()
            && !call.request.is_fresh_only
            && healthy_until.is_none_or(|until| call.ended < until)
        {
            // `retain` stops the loads of every key, since it cannot know their values.
            let is_disturbed = report.writes_in(read + 1..call.serial).any(|write| {
                write.kind == WriteKind::Retain || write.kind.covers(write.key, HOT_KEY)
            });
            ensure!(is_disturbed, "hot key: {call:?} had to wait");
        }
    }
    Ok(())
}
