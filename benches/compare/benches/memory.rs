//! The `memory` part. It has its own executable so that counting allocations slows nothing timed.

#[path = "../../common/ours.rs"]
mod ours;

use std::alloc::System;

use cap::Cap;
use herdless_compare::{Instruments, Ours, common};

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

fn main() -> anyhow::Result<()> {
    let ours = Ours { numbers: ours::herdless::<u64, u64>, strings: None };
    herdless_compare::main(ours, Instruments::Heap { allocated: || HEAP.allocated() })
}
