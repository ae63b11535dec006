//! Hit ratios: get each key of a trace on one thread, and insert it on a miss.

use anyhow::Result;
use rayon::prelude::*;

use crate::Context;
use crate::common::driver::{Op, hasher};
use crate::roster::{SCC, is_bounded};
use crate::table::{Table, grouped};
use crate::traces::{self, Trace};

pub const MEAN: &str = "mean";

fn traces(context: &Context) -> Result<Vec<Trace>> {
    let options = &context.options;
    let Some(folder) = options.trace_folder() else {
        let mut traces = traces::generated();
        traces.retain(|trace| options.wants_workload(&trace.name));
        return Ok(traces);
    };
    let mut paths = traces::files(&folder)?;
    paths.retain(|path| options.wants_workload(&traces::name(path)));
    paths.par_iter().map(|path| traces::read(path)).collect()
}

/// Nothing here is timed, so the replays share this process and all its cores.
pub fn measure(context: &Context) -> Result<Table> {
    let traces = traces(context)?;
    let mut entrants = context.entrants.clone();
    // scc rounds its capacity up to a power of two, which would give it up to twice the room.
    entrants.retain(|entrant| is_bounded(entrant.name) && entrant.name != SCC);
    entrants.retain(|entrant| context.options.wants_cache(entrant.name));

    let mut replays = Vec::new();
    for trace in &traces {
        for capacity in trace.capacities() {
            replays.extend(entrants.iter().map(|entrant| (trace, capacity, entrant)));
        }
    }
    let percents: Vec<f64> = replays
        .par_iter()
        .with_max_len(1)
        .map(|&(trace, capacity, entrant)| {
            let misses =
                (entrant.numbers)(capacity, hasher(0)).run(Op::GetThenInsert, &trace.requests);
            100.0 * (1.0 - misses as f64 / trace.requests.len() as f64)
        })
        .collect();

    let mut table = Table::on_this_machine()?;
    for ((trace, capacity, entrant), percent) in replays.into_iter().zip(percents) {
        table.set(format!("{}, {} entries", trace.name, grouped(capacity)), entrant.name, percent);
    }
    let cases = table.rows.clone();
    for cache in table.caches() {
        let sum: f64 = cases.values().map(|row| row[cache]).sum();
        table.set(MEAN.to_owned(), cache, sum / cases.len() as f64);
    }
    Ok(table)
}
