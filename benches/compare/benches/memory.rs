//! The `memory` and `peak` parts. They have their own executable so that counting allocations
//! slows nothing timed.

#[path = "../../common/ours.rs"]
mod ours;
#[path = "shared/weighted.rs"]
mod weighted;

use std::alloc::System;

use cap::Cap;
use herdless_compare::{Instruments, Ours, common};

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

fn main() -> anyhow::Result<()> {
    let ours = Ours { entrants: vec![ours::ENTRANT], weighted: weighted::ENTRANTS.into() };
    herdless_compare::main(ours, Instruments::Heap { allocated: || HEAP.allocated() })
}
