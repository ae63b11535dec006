//! Plays incidents through herdless, moka, quick_cache and no cache, in virtual time.
//!
//! ```text
//! cargo run --release --example incidents
//! cargo run --release --example incidents -- overload hang --charts docs/incidents
//! ```

mod chart;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/simulator/sim/mod.rs"]
mod sim;
mod table;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Arg, Command, value_parser};

use sim::front::{Build, herdless, no_cache};
use sim::plan::{Arrivals, Plan, Route, WriteKind};
use sim::report::Report;
use sim::{incidents, peers};

struct Incident {
    name: &'static str,
    title: &'static str,
    plan: Plan,
}

/// One contender's run of an incident.
struct Outcome {
    contender: &'static str,
    report: Report,
}

const CONTENDERS: [(&str, Route, Build); 5] = [
    ("herdless, closure", Route::Closure, herdless),
    ("herdless, own loader", Route::Loading, herdless),
    ("moka", Route::Closure, peers::moka),
    ("quick_cache", Route::Closure, peers::quick_cache),
    ("no cache", Route::Closure, no_cache),
];

fn all_incidents() -> Vec<Incident> {
    let mut overload = incidents::overload(30_000);
    (overload.backend.workers, overload.streams[0].arrivals) = (32, Arrivals::Every(2));
    let changing_key = incidents::write_before_each_request(WriteKind::Invalidate);
    let list = [
        ("overload", "More cold keys than the backend can answer", overload),
        ("hang", "Every query hangs", incidents::hang(100.0, 5_000..25_000)),
        ("slow-start", "A slow start, with no cap", incidents::slow_start(20_000)),
        ("outage", "A busy service's backend is down", incidents::outage()),
        ("hiccup", "A hiccup, and clients that give up", incidents::hiccup()),
        ("changing-key", "A key changes without pause", changing_key),
    ];
    list.map(|(name, title, plan)| Incident { name, title, plan }).into()
}

fn play(incident: &Incident) -> [Outcome; CONTENDERS.len()] {
    CONTENDERS.map(|(contender, route, build)| Outcome {
        contender,
        report: sim::run(&incident.plan.clone().by(route), build),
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
