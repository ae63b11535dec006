//! The command line and the output of the `paired` and `targets` benchmarks.

#[path = "targets.rs"]
mod targets;

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Arg, ArgAction, Command, value_parser};

use crate::common::driver::{Entrant, Op};
use crate::common::figures::{self, Figure, markdown, number};
use crate::common::paired::{BASELINE, FAR, NEAR, WINDOW};
use crate::common::quick::{OWN_HASHER, QUICK_CACHE};
use crate::common::workload::{self, Shape, Workload};

fn command() -> Command {
    let option = |name: &'static str| Arg::new(name).long(name).value_name("N");
    let positive = || value_parser!(u64).range(1..);
    Command::new("cargo bench --")
        .about("Prints speeds as multiples of quick_cache's, from paired windows")
        .arg(Arg::new("FILTER").num_args(0..).help(
            "Words joined by slashes, as in miss/u64/blocking/2. A case runs if it has all the \
             words of any filter. The words are a workload's name, loading or plain, u64 or text, \
             blocking or async, and 1 or 2 for the threads",
        ))
        .arg(
            option("rounds")
                .help("Processes to take the median of")
                .default_value("3")
                .value_parser(positive()),
        )
        .arg(option("millis").help("The timed window [default: 12]").value_parser(positive()))
        .arg(option("seed").hide(true).value_parser(value_parser!(u64)))
        // `cargo bench` passes this, and `cargo test` does not.
        .arg(Arg::new("bench").long("bench").hide(true).action(ArgAction::SetTrue))
}

fn is_wanted(
    filters: &[&String],
    entrants: &[Entrant],
    workload: &Workload,
    threads: usize,
) -> bool {
    let words = [
        workload.name,
        if workload.op.is_loading() { "loading" } else { "plain" },
        if workload.shape == Shape::Text { "text" } else { "u64" },
        if workload.op == Op::LoadAsync { "async" } else { "blocking" },
        &threads.to_string(),
    ];
    // Every cache runs in every case, so its name matches them all.
    let has = |word| words.contains(&word) || entrants.iter().any(|entrant| entrant.name == word);
    filters.is_empty() || filters.iter().any(|filter| filter.split('/').all(has))
}

/// herdless must be the first entrant.
pub fn main(entrants: &[Entrant]) -> Result<()> {
    let args = command().get_matches();
    if !args.get_flag("bench") {
        eprintln!("nothing measured: use `cargo bench`, or pass --bench");
        return Ok(());
    }
    if let Some(&seed) = args.get_one("seed") {
        let filters: Vec<&String> = args.get_many("FILTER").unwrap_or_default().collect();
        let window = args.get_one("millis").copied().map_or(WINDOW, Duration::from_millis);
        for workload in workload::PLAIN.into_iter().chain(workload::loading()) {
            let mut threads = vec![1, 2];
            threads.retain(|&threads| is_wanted(&filters, entrants, &workload, threads));
            figures::report_to_parent(&workload.measure(entrants, &threads, window, seed)?);
        }
        return Ok(());
    }
    let mut samples = Vec::new();
    for seed in 0..*args.get_one::<u64>("rounds").expect("has a default") {
        samples.extend(figures::from_child(&["--seed", &seed.to_string()])?);
    }
    ensure!(!samples.is_empty(), "no case matches the filter; --help lists the words");
    println!("Speed as a multiple of quick_cache's; higher is better.\n");
    println!("{}", table(entrants, &figures::medians(&samples)));
    Ok(())
}

fn table(entrants: &[Entrant], figures: &[Figure]) -> String {
    let names = entrants.iter().map(|entrant| entrant.name);
    let mut columns: Vec<_> =
        names.filter(|name| ![QUICK_CACHE, OWN_HASHER].contains(name)).collect();
    columns.splice(1..1, [NEAR, FAR]);
    columns.push(BASELINE);
    let line = |ours: &Figure| {
        let cell = |column: &&str| {
            let figure = figures.iter().find(|it| it.row == ours.row && it.column == *column);
            figure.map_or(String::new(), |figure| number(figure.value))
        };
        let mut cells = vec![ours.row.clone()];
        cells.extend(columns.iter().map(cell));
        cells.splice(2..2, targets::cells(&ours.row, ours.value));
        cells
    };
    let header = [&["case", columns[0], "target", "stretch goal"], &columns[1..]].concat();
    markdown(&header, figures.iter().filter(|it| it.column == columns[0]).map(line).collect())
}
