//! Seeded runs over random settings.
//!
//! `HERDLESS_SEEDS=0..5000` runs more seeds, and `HERDLESS_SEEDS=17` runs one and prints all of it.

use std::ops::Range;
use std::panic::catch_unwind;

use anyhow::{Result, anyhow};

use crate::checks;
use crate::random_plan::{RandomPlan, limit, random_plan, time_to_recover};
use crate::sim::front::herdless;
use crate::sim::plan::{Plan, WriteKind};
use crate::sim::report::{Report, View};
use crate::sim::{Millis, run};

const USUAL_SEEDS: Range<u64> = 0..8;

/// How long traffic goes on at least, after recovery is due.
const WATCH: Millis = 1_000;

/// A run in which the backend is left with more work than this fails.
fn longest_backlog(plan: &Plan) -> Millis {
    // With no cap, a flood reaches the backend until the first loads show the harm. If it does less
    // the more it is sent, one second of that takes it minutes.
    let is_flooded = plan.settings.max_concurrent_loads.is_none() && plan.backend.thrashes();
    if is_flooded { 300_000 } else { 120_000 }
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("HERDLESS_SEEDS") else { return USUAL_SEEDS };
    let number = |text: &str| -> u64 {
        text.trim().parse().expect("HERDLESS_SEEDS must be a seed or a range, such as 17 or 0..500")
    };
    let seeds = match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    };
    assert!(!seeds.is_empty(), "HERDLESS_SEEDS={text} names no seed");
    seeds
}

fn print_in_full(plan: &Plan, report: &Report) {
    println!("{plan:?}");
    let calls = report.calls.iter().map(|call| (call.serial, format!("{call:?}")));
    let writes = report.writes.iter().map(|write| (write.serial, format!("{write:?}")));
    let queries =
        report.queries.iter().map(|query| (query.loader_serials.start, format!("{query:?}")));
    let mut lines: Vec<_> = calls.chain(writes).chain(queries).collect();
    lines.sort();
    lines.iter().for_each(|(_, line)| println!("{line}"));
    for View { at, state, limit } in &report.views {
        println!("at {at} ms: {state:?} with a limit of {limit:?}");
    }
}

/// An incident is over when its faults are, and the backend has worked off what it was sent
/// meanwhile, since no cache can take a query back. Half as long again is allowed for that,
/// because new queries keep coming.
fn incident_end(report: &Report, faults_end: Millis) -> Millis {
    let sent_meanwhile = report.queries.iter().filter(|query| query.sent <= faults_end);
    let answered = sent_meanwhile.filter_map(|query| query.answered).fold(faults_end, Millis::max);
    faults_end + (answered - faults_end) * 3 / 2
}

/// The seed's run, with traffic that goes on after recovery is due, and the end of its incident.
fn run_to_recovery(seed: u64) -> (RandomPlan, Report, Millis) {
    let mut extra = 2 * WATCH;
    loop {
        let random = random_plan(seed, extra);
        let report = run(&random.plan, herdless);
        let end = incident_end(&report, random.faults_end);
        let longest = longest_backlog(&random.plan);
        if end + WATCH <= random.faults_end + extra || extra == longest {
            return (random, report, end);
        }
        extra = (end - random.faults_end + 2 * WATCH).min(longest);
    }
}

struct Figures {
    served: checks::Share,
    /// In steady overload, the share of the backend's limit that reached callers.
    used: Option<f64>,
    /// How long calls went on failing after the incident.
    recovery: Millis,
}

fn check_seed(seed: u64, is_verbose: bool) -> Result<Figures> {
    let (RandomPlan { plan, steady_overload, excused, .. }, report, incident_end) =
        run_to_recovery(seed);
    if is_verbose {
        print_in_full(&plan, &report);
    }
    checks::always(&plan, &report)?;
    checks::no_more_queries(&plan, &report)?;
    checks::takeovers_are_few(&plan, &report)?;
    checks::abandoned_queries_count(&plan, &report)?;
    checks::old_values_come_at_once(&plan, &report)?;
    // A backend that does less the more it is sent reaches its limit at one exact number of queries.
    let used = match steady_overload.clone().filter(|_| !plan.backend.thrashes()) {
        Some(during) => checks::keeps_up(&report, during, limit(&plan))?,
        None => None,
    };
    let served = checks::serves_as_many_as_the_best(&plan, &report)?;
    checks::recovers_by(&report, incident_end + time_to_recover(&plan), excused)?;
    checks::hot_key_is_refreshed_in_time(&plan, &report)?;

    let mut undisturbed = plan.clone();
    undisturbed.streams.retain(|stream| !stream.write.is_some_and(WriteKind::is_unrelated));
    // If a load's own tag is invalidated, all who joined it after any invalidation load again.
    let has = |kind| plan.streams.iter().any(|stream| stream.write == Some(kind));
    let mixes_tags = has(WriteKind::UnusedTag) && has(WriteKind::InvalidateTag);
    if undisturbed.streams.len() < plan.streams.len() && !mixes_tags && steady_overload.is_none() {
        checks::unrelated_writes_cost_nothing(&report, &run(&undisturbed, herdless))?;
    }
    let recovery = report.last_failure().map_or(0, |call| call.began.saturating_sub(incident_end));
    Ok(Figures { served, used, recovery })
}

/// `figures` has each seed's figure with the seed.
fn print_spread(name: &str, figures: impl Iterator<Item = (f64, u64)>) {
    let mut figures: Vec<_> = figures.collect();
    figures.sort_by(|one, other| one.0.total_cmp(&other.0));
    if let (Some((least, first)), Some((most, last))) = (figures.first(), figures.last()) {
        let (count, (median, _)) = (figures.len(), figures[figures.len() / 2]);
        println!(
            "{name}, in {count} seeds: least {least:.3} (seed {first}), median {median:.3}, \
             most {most:.3} (seed {last})"
        );
    }
}

#[test]
fn random_incidents_are_made_no_worse() {
    let seeds = seeds();
    let count = seeds.clone().count();
    let mut passed = Vec::new();
    for seed in seeds {
        let result = catch_unwind(|| check_seed(seed, count == 1));
        match result.unwrap_or_else(|_| Err(anyhow!("panic: see above"))) {
            Ok(figures) => passed.push((figures, seed)),
            Err(error) => println!("seed {seed}: {error}"),
        }
    }
    let of = |figure: fn(&Figures) -> Option<f64>| {
        passed.iter().filter_map(move |(figures, seed)| Some((figure(figures)?, *seed)))
    };
    print_spread(
        "served, against the best of the others",
        of(|figures| Some(figures.served.of_all)),
    );
    print_spread("the same, without paused keys", of(|figures| Some(figures.served.unpaused)));
    let short = of(|figures| Some(figures.served.of_all).filter(|share| *share < checks::BAR));
    println!(
        "below the bar only by paused keys: {:?}",
        Vec::from_iter(short.map(|(_, seed)| seed))
    );
    print_spread("share of the limit in steady overload", of(|figures| figures.used));
    print_spread("seconds to recover", of(|figures| Some(figures.recovery as f64 / 1e3)));
    let failed = count - passed.len();
    assert!(failed == 0, "{failed} of {count} seeds failed; HERDLESS_SEEDS=<seed> shows one");
}

/// The real upkeep thread may visit the cache at any moment of a run. The run stays
/// deterministic because upkeep changes no answer, whenever it comes.
#[test]
fn a_run_is_the_same_whenever_the_upkeep_comes() {
    for seed in seeds().step_by(10) {
        let plan = random_plan(seed, 0).plan;
        let [never, often] = [None, Some(7)]
            .map(|upkeep_every| run(&Plan { upkeep_every, ..plan.clone() }, herdless));
        let difference = never.calls.iter().zip(&often.calls).find(|(one, other)| one != other);
        assert_eq!(difference, None, "seed {seed}");
        assert!(never == often, "seed {seed}");
    }
}
