//! What each part measures.

pub mod hit_ratio;
mod latency;
mod memory;
pub mod overheads;
pub mod scale;
pub mod throughput;

use crate::jobs::Job;
use crate::options::Part;
use crate::{Context, Instruments};

/// The jobs of a part, in the order of its table's rows.
pub fn plan(part: Part, context: &Context) -> Vec<Job> {
    match (part, context.instruments) {
        (Part::Throughput, _) => throughput::workloads(context),
        (Part::Calls, _) => throughput::calls(context),
        (Part::Strings, _) => throughput::strings(context),
        (Part::Targets, _) => throughput::targets(context),
        (Part::Scale, _) => scale::plan(context),
        (Part::Latency, _) => latency::plan(context),
        (Part::Counting, Instruments::Timed { counting, .. }) => {
            throughput::counting(context, counting)
        }
        (Part::Overheads, Instruments::Timed { probe_lengths, .. }) => {
            overheads::plan(context, probe_lengths)
        }
        (Part::Memory, Instruments::Heap { allocated }) => memory::plan(context, allocated),
        _ => unreachable!("`{part}` has no jobs in this executable"),
    }
}
