//! Every part but `memory`, on the system allocator.

#[path = "../../common/ours.rs"]
mod ours;

use std::sync::Arc;

use herdless_compare::common::driver::{Driver, Op, hasher};
use herdless_compare::common::{self, keys};
use herdless_compare::{Instruments, Ours, ProbeLengths};
use ours::Herdless;

/// Probe lengths when a cache first fills, and after `capacities` times as many new keys.
fn probe_lengths(capacity: usize, capacities: usize) -> [ProbeLengths; 2] {
    let cache = Herdless::<u64, u64>::new(capacity, hasher(0), false);
    [0..1, 1..capacities + 1].map(|passes| {
        for pass in passes {
            let ranks = pass * capacity..(pass + 1) * capacity;
            cache.run(Op::Insert, &ranks.map(keys::key).collect::<Vec<u64>>());
        }
        let (hit, miss) = cache.0.probe_lengths();
        ProbeLengths { hit, miss }
    })
}

fn main() -> anyhow::Result<()> {
    let ours = Ours {
        numbers: ours::herdless::<u64, u64>,
        strings: Some(ours::herdless::<String, Arc<u64>>),
    };
    let instruments = Instruments::Timed {
        counting: |capacity, hasher| Box::new(Herdless::<u64, u64>::new(capacity, hasher, true)),
        probe_lengths,
    };
    herdless_compare::main(ours, instruments)
}
