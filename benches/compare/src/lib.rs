//! Measures herdless beside other Rust caches. docs/performance.md gives the method and commands.
//!
//! A part plans jobs, each job runs in a process of its own, and the medians make one table.

#[path = "../../common/mod.rs"]
pub mod common;
mod jobs;
mod options;
mod parts;
mod peers;
mod report;
mod roster;
mod table;
mod traces;

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, bail};
use clap::Parser;

use common::driver::Build;
use options::{Options, Part};
use roster::Entrant;

/// How to make a herdless cache. The executables supply it.
pub struct Ours {
    pub numbers: Build<u64>,
    pub strings: Option<Build<String>>,
}

/// What an executable can measure, which decides the parts it runs.
#[derive(Clone, Copy)]
pub enum Instruments {
    Timed {
        /// Makes a herdless cache with `count_hits` on.
        counting: Build<u64>,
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
    entrants: Vec<Entrant>,
    instruments: Instruments,
}

fn repository() -> &'static Path {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    package.ancestors().nth(2).expect("the package is two folders deep")
}

/// Runs the parts named on the command line that these instruments serve.
pub fn main(ours: Ours, instruments: Instruments) -> Result<()> {
    let context = Context { options: Options::parse(), entrants: roster::all(ours), instruments };
    let options = &context.options;
    if !options.bench {
        // Under `cargo test --all-targets` the build is unoptimised.
        eprintln!("nothing measured: use `cargo bench`, or pass --bench");
        return Ok(());
    }
    if let [part, job, round] = options.job[..] {
        return jobs::run_here(&parts::plan(options.parts()[part], &context)[job], round);
    }
    // A wrong folder is reported now, not minutes into the run.
    options.trace_folder().as_deref().map(traces::files).transpose()?;

    let counts_heap = matches!(instruments, Instruments::Heap { .. });
    let mut results = table::Results::new();
    for (index, part) in options.parts().into_iter().enumerate() {
        if (part == Part::Memory) != counts_heap {
            continue;
        }
        let start = Instant::now();
        let table = match part {
            Part::HitRatio => parts::hit_ratio::measure(&context)?,
            Part::Report => {
                report::write(table::Results::new())?;
                continue;
            }
            _ => jobs::run_all(index, &parts::plan(part, &context), options)?,
        };
        if table.rows.is_empty() {
            if options.names(part) {
                bail!("nothing in `{part}` matches --cache, --workload and --threads");
            }
            continue;
        }
        println!("\n{part} ({:.0?}): {}\n\n{}", start.elapsed(), part.unit(), table.markdown());
        if options.write {
            report::write([(part.to_string(), table.clone())].into())?;
        }
        results.insert(part.to_string(), table);
    }
    let targets = report::targets::measured(&results);
    if !targets.is_empty() {
        println!("{targets}");
    }
    Ok(())
}
