//! What each part measures.

pub mod hit_ratio;
mod latency;
pub mod memory;
pub mod overheads;
pub mod replay;
mod speed;

use anyhow::Result;

use crate::common::figures::Figure;
use crate::jobs::{self, Job};
use crate::options::Part;
use crate::{Context, Instruments};

/// The figures of a part, which is at `index` among those on the command line.
pub fn measure(part: Part, index: usize, context: &Context) -> Result<Vec<Figure>> {
    let in_processes = || jobs::run_all(index, &plan(part, context)?, &context.options);
    match part {
        // Hit ratios are not timed, so they share this process and all its cores.
        Part::HitRatio => hit_ratio::unweighted(context),
        Part::Weighted => hit_ratio::weighted(context),
        Part::Recency => Ok(hit_ratio::recency(context)),
        Part::Replay => in_processes().map(replay::with_means),
        _ => in_processes(),
    }
}

/// The jobs of a part, in the order of its table's rows.
pub fn plan(part: Part, context: &Context) -> Result<Vec<Job>> {
    Ok(match (part, context.instruments) {
        (Part::Loading, _) => speed::loading(context),
        (Part::Replay, _) => replay::plan(context)?,
        (Part::Plain, _) => speed::plain(context),
        (Part::Calls, _) => speed::calls(context),
        (Part::Scale, _) => speed::scale(context),
        (Part::Latency, _) => latency::plan(context),
        (Part::Overheads, Instruments::Timed { probe_lengths }) => {
            overheads::plan(context, probe_lengths)
        }
        (Part::Memory, Instruments::Heap { allocated }) => memory::plan(context, allocated),
        (Part::Peak, Instruments::Heap { allocated }) => memory::plan_peak(context, allocated),
        _ => unreachable!("`{part}` has no jobs in this executable"),
    })
}
