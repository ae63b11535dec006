//! Measures herdless beside other Rust caches. docs/performance.md gives the method and commands.
//!
//! A part plans jobs, each job runs in a few processes, and the medians make one table.

#[path = "../../common/mod.rs"]
pub mod common;
mod jobs;
#[path = "../../common/moka.rs"]
mod moka_contender;
mod options;
mod parts;
mod peers;
mod report;
mod roster;
mod table;
#[cfg(test)]
mod tests;
#[path = "../../../examples/replay/trace.rs"]
mod trace_file;
mod traces;
pub mod weighted;

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;

use common::driver::Entrant;
use options::Options;
use roster::QUICK_CACHE;
pub use roster::{COUNTING, RECENCY};
use table::{Results, Table};
use trace_file::Columns;
use traces::TraceSource;
use weighted::WeightedEntrant;

/// How to make herdless caches. The executables supply it.
pub struct Ours {
    pub entrants: Vec<Entrant>,
    pub weighted: Vec<WeightedEntrant>,
}

/// What an executable can measure, which decides the parts it runs.
#[derive(Clone, Copy)]
pub enum Instruments {
    Timed {
        /// Takes a capacity and how many capacities to churn through; measures before and after.
        probe_lengths: fn(usize, usize) -> [ProbeLengths; 2],
    },
    Heap {
        /// The bytes allocated and not yet freed.
        allocated: fn() -> usize,
    },
}

/// The mean number of buckets that a lookup visits.
pub struct ProbeLengths {
    pub hit: f64,
    pub miss: f64,
}

/// Everything a part needs to plan its jobs.
struct Context {
    options: Options,
    ours: Ours,
    instruments: Instruments,
}

impl Context {
    fn all_entrants(&self) -> impl Iterator<Item = Entrant> {
        self.ours.entrants.iter().copied().chain(roster::PEERS)
    }

    /// The caches that both a part and the command line want, each in its usual setup.
    fn entrants(&self, keep: impl Fn(&str) -> bool) -> Vec<Entrant> {
        let wanted = |name| name != COUNTING && keep(name) && self.options.wants_cache(name);
        self.all_entrants().filter(|entrant| wanted(entrant.name)).collect()
    }

    /// The caches of a paired measurement, which always has quick_cache, with both hashers.
    fn paired(&self, keep: impl Fn(&str) -> bool) -> Vec<Entrant> {
        let wanted = |name| name == QUICK_CACHE || keep(name) && self.options.wants_cache(name);
        let entrants = self.all_entrants().filter(|entrant| wanted(entrant.name));
        entrants.chain([common::quick::WITH_OWN_HASHER]).collect()
    }

    fn weighted(&self, names: &[&str]) -> Vec<WeightedEntrant> {
        let all = self.ours.weighted.iter().copied().chain(weighted::PEERS);
        all.filter(|one| names.contains(&one.name) && self.options.wants_cache(one.name)).collect()
    }

    /// Cargo runs a benchmark in its package's folder, so a relative path starts at the root.
    fn traces(&self, columns: Columns) -> Result<Vec<TraceSource>> {
        let mut sources = match (columns, &self.options.traces, &self.options.sized_traces) {
            (Columns::Key, Some(folder), _) | (Columns::KeyAndSize, _, Some(folder)) => {
                traces::in_folder(&repository().join(folder), columns)?
            }
            (Columns::Key, None, _) => traces::generated(),
            (Columns::KeyAndSize, _, None) => Vec::new(),
        };
        sources.retain(|source| self.options.wants_workload(&source.name));
        Ok(sources)
    }
}

fn repository() -> &'static Path {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    package.ancestors().nth(2).expect("the package is two folders deep")
}

/// Runs the parts named on the command line that these instruments serve.
pub fn main(ours: Ours, instruments: Instruments) -> Result<()> {
    let context = Context { options: Options::parse(), ours, instruments };
    let options = &context.options;
    if !options.bench {
        // Under `cargo test --all-targets` the build is unoptimised.
        eprintln!("nothing measured: use `cargo bench`, or pass --bench");
        return Ok(());
    }
    if options.redraw {
        return report::write(Results::new());
    }
    if let [part, job, round] = options.job[..] {
        return parts::plan(options.parts()[part], &context)?[job].run_here(round);
    }
    // A wrong folder is reported now, not minutes into the run.
    context.traces(Columns::Key)?;
    context.traces(Columns::KeyAndSize)?;

    let mut results = Results::new();
    for (index, part) in options.parts().into_iter().enumerate() {
        if part.counts_heap() != matches!(instruments, Instruments::Heap { .. }) {
            continue;
        }
        let start = Instant::now();
        let table = Table::measured_here(parts::measure(part, index, &context)?)?;
        if table.rows.is_empty() {
            ensure!(!options.names(part), "nothing in `{part}` matches --cache and --workload");
            continue;
        }
        println!("\n{part} ({:.0?})\n\n{}", start.elapsed(), report::tables(part, &table));
        if options.write {
            report::write([(part.to_string(), table.clone())].into())?;
        }
        results.insert(part.to_string(), table);
    }
    print!("{}", report::targets::measured(&results));
    Ok(())
}
