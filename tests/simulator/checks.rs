//! What must be true of a run. Each check returns the first thing that it finds wrong.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anyhow::{Result, bail, ensure};

use crate::sim::front::Build;
use crate::sim::plan::{Effect, HOT_KEY, Plan, WriteKind};
use crate::sim::report::{Call, Failure, Query, Report};
use crate::sim::{Key, Millis, peers, run};

const DEFAULT_LEASE: Millis = 5_000;
/// The default lease is never cut shorter than this, however soon callers leave.
const SOONEST_LOST: Millis = 100;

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
    let has_left = report.calls.iter().any(|call| call.answers.contains(&Err(Failure::Timeout)));
    let lost = plan.clients.timeout.start.clamp(SOONEST_LOST, DEFAULT_LEASE);
    plan.settings.lease.unwrap_or(if has_left { lost } else { DEFAULT_LEASE })
}

fn loaders_are_bounded(plan: &Plan, report: &Report) -> Result<()> {
    let overdue = overdue_after(plan, report);
    let most = report.most_loaders_of_a_key(overdue);
    ensure!(most <= 2, "loaders: one key had {most} at once");
    if let Some(cap) = plan.settings.max_concurrent_loads {
        let most = report.most_loaders(overdue);
        ensure!(most <= cap, "cap: {most} loaders ran at once, under a cap of {cap}");
    }
    Ok(())
}

/// At no moment has the backend been asked for more rows than the calls have asked for. One more
/// is allowed for each call of `refresh`, and for each takeover.
pub fn no_more_queries(plan: &Plan, report: &Report) -> Result<()> {
    let refreshes = report.writes.iter().filter(|write| write.kind == WriteKind::Refresh).count();
    let asked = report.calls.iter().flat_map(|call| call.request.keys.iter().map(|_| call.began));
    let mut allowed: Vec<_> = asked.chain(takeovers(plan, report)).collect();
    allowed.sort();
    let sent = report.queries.iter().flat_map(|query| query.keys.iter().map(|_| query.sent));
    for (index, sent) in sent.skip(refreshes).enumerate() {
        let is_matched = allowed.get(index).is_some_and(|time| *time <= sent);
        ensure!(is_matched, "queries: more than the {index} allowed by {sent} ms");
    }
    Ok(())
}

/// When a key was asked for while its last loader was overdue and still running.
fn takeovers(plan: &Plan, report: &Report) -> Vec<Millis> {
    let (overdue, mut latest) = (overdue_after(plan, report), BTreeMap::<Key, &Query>::new());
    let mut times = Vec::new();
    for query in &report.queries {
        let is_taken_over = |earlier: &&Query| {
            earlier.loader_end >= query.sent && query.sent - earlier.sent >= overdue
        };
        let earlier = query.keys.iter().filter_map(|key| latest.insert(*key, query));
        times.extend(earlier.filter(is_taken_over).map(|_| query.sent));
    }
    times
}

/// Where no query is lost, takeovers add a tenth at most, and one in each lease to find that out.
pub fn takeovers_are_few(plan: &Plan, report: &Report) -> Result<()> {
    // After a write, a second load is no takeover.
    let has_writes = report.writes.iter().any(|write| write.at > 0 && !write.kind.is_unrelated());
    if has_writes || plan.backend.faults.iter().any(|fault| fault.effect == Effect::Hang) {
        return Ok(());
    }
    let times = takeovers(plan, report);
    let trials = times.last().map_or(0, |last| 1 + (last - times[0]) / overdue_after(plan, report));
    let rows: usize = report.queries.iter().map(|query| query.keys.len()).sum();
    let (count, most) = (times.len(), rows / 10 + trials as usize);
    ensure!(count <= most, "takeovers: {count}, among {rows} rows");
    Ok(())
}

/// The requests that three of the cache's rules turn away on purpose, and that a cache without those
/// rules may serve.
fn refused_by_rule(plan: &Plan, report: &Report) -> BTreeSet<usize> {
    // A key that backs off gives its last error.
    let sent: BTreeSet<_> = report
        .queries
        .iter()
        .flat_map(|query| query.keys.iter().map(|key| (*key, query.loader_end)))
        .collect();
    let is_backed_off = |call: &Call| {
        let mut answers = call.request.keys.iter().zip(&call.answers);
        answers.any(|(key, answer)| {
            let ended_meanwhile = sent.range((*key, call.began)..=(*key, call.ended)).next();
            *answer == Err(Failure::Backend) && ended_meanwhile.is_none()
        })
    };
    // Until some load has been answered, a background load is given its whole lease.
    let first_answer = report.calls.iter().flat_map(Call::rows).filter(|row| row.is_loaded);
    let first_answer = first_answer.map(|row| row.loaded_at).min().unwrap_or(Millis::MAX);
    let has_background = plan.clients.routes.iter().any(|route| !route.loads_in_caller());
    let is_waiting_out = |call: &Call| has_background && call.ended < first_answer;
    // Each takeover doubles the lease, so a key whose queries are lost again and again waits longer.
    let queries = report.queries.iter();
    let is_lost: BTreeMap<_, _> = queries
        .flat_map(|query| {
            query.keys.iter().map(|key| ((*key, query.sent), query.answered.is_none()))
        })
        .collect();
    let is_doubled = |call: &Call, key: &Key| {
        let latest = is_lost.range((*key, 0)..=(*key, call.began)).rev().take(2);
        has_background && latest.filter(|(_, is_lost)| **is_lost).count() == 2
    };
    let refused = report.outcomes().filter(|call| !call.is_served());
    refused
        .filter(|call| {
            is_backed_off(call)
                || is_waiting_out(call)
                || call.request.keys.iter().any(|key| is_doubled(call, key))
        })
        .map(|call| call.request.id)
        .collect()
}

/// Returns the requests served, as a share of what the best of the others serves: first without
/// those that are [refused by rule](refused_by_rule), and then with them.
pub fn serves_as_many_as_the_best(plan: &Plan, report: &Report) -> Result<[f64; 2]> {
    let (served, requests) = (report.served().len() as f64, report.outcomes().count() as f64);
    // None of them could do much better, so they need not run.
    if served >= 0.98 * requests {
        return Ok([served / requests; 2]);
    }
    let others: [Build; 3] = [peers::moka, peers::quick_cache, peers::pool_alone];
    let others = others.map(|build| run(plan, build).served());
    let shares = [refused_by_rule(plan, report), BTreeSet::new()].map(|left_out| {
        let counts = others.iter().map(|served| served.difference(&left_out).count());
        served / counts.max().unwrap_or(0) as f64
    });
    let (share, others) = (shares[0], others.map(|served| served.len()));
    ensure!(share >= 0.95, "served: {share:.3}, {served} of {requests} beside {others:?}");
    Ok(shares)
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
