//! What must be true of a run. Each check returns the first thing that it finds wrong.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};

use crate::sim::plan::{HOT_KEY, Plan, WriteKind};
use crate::sim::report::{Failure, Query, Report};
use crate::sim::{Key, Millis};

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
                        Failure::Overloaded => settings.max_concurrent_loads.is_some(),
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

fn loaders_are_bounded(plan: &Plan, report: &Report) -> Result<()> {
    // A loader that has outlasted its lease may have been taken over.
    let most = report.most_loaders_of_a_key(plan.settings.lease);
    ensure!(most <= 2, "loaders: one key had {most} at once");
    if let Some(cap) = plan.settings.max_concurrent_loads {
        let most = report.most_loaders();
        ensure!(most <= cap, "cap: {most} loaders ran at once, under a cap of {cap}");
    }
    Ok(())
}

/// At no moment has the backend been asked for more rows than it would have been with no cache.
/// One more is allowed for each call of `refresh`, and for each [lone takeover](lone_takeovers).
pub fn no_more_queries(plan: &Plan, report: &Report, uncached: &Report) -> Result<()> {
    let sending_times = |queries: &[Query]| -> Vec<Millis> {
        queries.iter().flat_map(|query| query.keys.iter().map(|_| query.sent)).collect()
    };
    let refreshes = report.writes.iter().filter(|write| write.kind == WriteKind::Refresh).count();
    let mut allowed = [sending_times(&uncached.queries), lone_takeovers(plan, report)].concat();
    allowed.sort();
    for (index, sent) in sending_times(&report.queries).into_iter().skip(refreshes).enumerate() {
        let is_matched = allowed.get(index).is_some_and(|time| *time <= sent);
        ensure!(is_matched, "queries: more than the {index} allowed by {sent} ms");
    }
    Ok(())
}

/// When a background load was taken over, while no other key had a loader that had been. Only
/// then may a call take over the load that it started itself, and so cause a second query.
fn lone_takeovers(plan: &Plan, report: &Report) -> Vec<Millis> {
    if plan.clients.routes.iter().all(|route| route.loads_in_caller()) {
        return Vec::new();
    }
    let mut latest = BTreeMap::<Key, &Query>::new();
    let (mut taken_over, mut times) = (Vec::<(Key, &Query)>::new(), Vec::new());
    for query in &report.queries {
        for &key in &query.keys {
            let is_taken_over = |earlier: &&Query| {
                earlier.loader_end >= query.sent && query.sent - earlier.sent >= plan.settings.lease
            };
            if let Some(earlier) = latest.insert(key, query).filter(is_taken_over) {
                taken_over.retain(|(_, other)| other.loader_end > query.sent);
                if taken_over.iter().all(|(other, _)| *other == key) {
                    times.push(query.sent);
                }
                taken_over.push((key, earlier));
            }
        }
    }
    times
}

/// Every call that begins at `time` or later is served.
pub fn recovers_by(report: &Report, time: Millis) -> Result<()> {
    ensure!(report.calls.last().is_some_and(|call| call.began > time), "the run is too short");
    match report.last_failure() {
        Some(call) if call.began >= time => bail!("recovery: due by {time} ms, but {call:?}"),
        _ => Ok(()),
    }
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
