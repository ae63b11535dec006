//! Plays incidents through herdless, moka, quick_cache and no cache, in virtual time.
//!
//! ```text
//! cargo run --release --example incidents
//! cargo run --release --example incidents -- hiccup outage --charts docs/incidents
//! ```

mod chart;
mod peers;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/simulator/sim/mod.rs"]
mod sim;
mod table;

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::{Arg, Command, value_parser};

use sim::backend::Backend;
use sim::front::{Front, herdless, no_cache};
use sim::incidents;
use sim::plan::{HOT_KEY, Plan, Route, WriteKind};
use sim::report::Report;

/// The keys whose calls and queries an incident is about.
#[derive(Clone, Copy)]
enum Subject {
    AllKeys,
    HotKey,
    OtherKeys,
}

struct Incident {
    name: &'static str,
    title: &'static str,
    subject: Subject,
    plan: Plan,
}

/// One contender's run of an incident.
struct Outcome {
    contender: &'static str,
    report: Report,
}

type Build = fn(&Plan, Arc<Backend>) -> Arc<dyn Front>;

const CONTENDERS: [(&str, Route, Build); 5] = [
    ("herdless, closure", Route::Closure, herdless),
    ("herdless, own loader", Route::Loading, herdless),
    ("moka", Route::Closure, peers::moka),
    ("quick_cache", Route::Closure, peers::quick_cache),
    ("no cache", Route::Closure, no_cache),
];

fn all_incidents() -> Vec<Incident> {
    use Subject::{AllKeys, HotKey, OtherKeys};
    let writes = incidents::write_before_each_request;
    let list = [
        ("hiccup", "A hiccup, and clients that give up", AllKeys, incidents::hiccup()),
        ("cold-start", "A busy service starts cold", AllKeys, incidents::cold_start()),
        ("outage", "A busy service's backend is down", AllKeys, incidents::outage()),
        ("slowdown", "A busy service's backend slows down", AllKeys, incidents::slowdown()),
        ("unused-tag", "An unused tag is invalidated", AllKeys, writes(WriteKind::UnusedTag)),
        ("changing-key", "A key changes without pause", AllKeys, writes(WriteKind::Invalidate)),
        ("full-cap", "A hot key, while cold keys fill the cap", HotKey, incidents::full_cap()),
        ("hung-key", "The other keys, while one hangs", OtherKeys, incidents::hung_key()),
        ("error-types", "Two error types in turn", AllKeys, incidents::two_error_types()),
        ("flood", "A hot key in a flood of failures", HotKey, incidents::flood_of_failures(2e4)),
        ("cycle", "Two loaders need each other's key", AllKeys, incidents::cycle()),
        ("mass-expiry", "1,000 keys expire together", AllKeys, incidents::mass_expiry()),
    ];
    list.map(|(name, title, subject, plan)| Incident { name, title, subject, plan }).into()
}

fn play(incident: &Incident) -> [Outcome; CONTENDERS.len()] {
    let is_subject = |keys: &[sim::Key]| match incident.subject {
        Subject::AllKeys => true,
        Subject::HotKey => keys.contains(&HOT_KEY),
        Subject::OtherKeys => !keys.contains(&HOT_KEY),
    };
    CONTENDERS.map(|(contender, route, build)| {
        let has_batches = route == Route::Loading && incident.plan.clients.routes == [Route::Batch];
        let route = if has_batches { Route::Batch } else { route };
        let mut report = sim::run(&incident.plan.clone().by(route), build);
        report.calls.retain(|call| is_subject(&call.request.keys));
        report.queries.retain(|query| is_subject(&query.keys));
        Outcome { contender, report }
    })
}

fn main() -> Result<()> {
    let incidents = all_incidents();
    let names: Vec<_> = incidents.iter().map(|incident| incident.name).collect();
    let arguments = Command::new("incidents")
        .about("Simulates outages and stampedes with herdless, moka, quick_cache and no cache")
        .arg(
            Arg::new("incident")
                .num_args(0..)
                .value_parser(names)
                .help("The incidents to run. Default: all"),
        )
        .arg(
            Arg::new("charts")
                .long("charts")
                .value_name("FOLDER")
                .value_parser(value_parser!(PathBuf))
                .help("Also writes an SVG chart of each incident there"),
        )
        .get_matches();
    let chosen: Vec<&String> = arguments.get_many("incident").into_iter().flatten().collect();
    let folder = arguments.get_one::<PathBuf>("charts");
    if let Some(folder) = folder {
        fs::create_dir_all(folder).with_context(|| format!("cannot create {folder:?}"))?;
    }

    for incident in incidents {
        if !chosen.is_empty() && !chosen.iter().any(|name| *name == incident.name) {
            continue;
        }
        let outcomes = play(&incident);
        println!("{}: {}\n\n{}", incident.name, incident.title, table::of(&outcomes));
        if let Some(folder) = folder {
            let path = folder.join(incident.name).with_extension("svg");
            fs::write(&path, chart::of(&incident, &outcomes)?)
                .with_context(|| format!("cannot write {path:?}"))?;
        }
    }
    Ok(())
}
