//! Every part but `memory` and `peak`, on the system allocator.

#[path = "../../common/ours.rs"]
mod ours;
#[path = "shared/weighted.rs"]
mod weighted;

use herdless::Cache;
use herdless_compare::common::driver::{Entrant, Op, TTL, hasher};
use herdless_compare::common::{self, keys};
use herdless_compare::{COUNTING, Instruments, Ours, ProbeLengths};

const COUNTING_HITS: Entrant = Entrant {
    name: COUNTING,
    numbers: |capacity, hasher, _| (ours::ENTRANT.numbers)(capacity, hasher, Op::CountedGet),
    text: |capacity, hasher, _| (ours::ENTRANT.text)(capacity, hasher, Op::CountedGet),
};

/// Probe lengths when a cache first fills, and after `capacities` times as many new keys.
fn probe_lengths(capacity: usize, capacities: usize) -> [ProbeLengths; 2] {
    let builder = Cache::<u64, u64>::builder(capacity as u64).ttl(TTL).hasher(hasher(0));
    let cache = builder.build().expect("the settings are valid");
    [0..capacity, capacity..(capacities + 1) * capacity].map(|ranks| {
        ranks.for_each(|rank| cache.insert(keys::key(rank), 0));
        let (hit, miss) = cache.probe_lengths();
        ProbeLengths { hit, miss }
    })
}

fn main() -> anyhow::Result<()> {
    let entrants = vec![ours::ENTRANT, COUNTING_HITS];
    let ours = Ours { entrants, weighted: weighted::ENTRANTS.into() };
    herdless_compare::main(ours, Instruments::Timed { probe_lengths })
}
