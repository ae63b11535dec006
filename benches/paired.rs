//! The loading and plain workloads on 1 and 2 threads, as ratios to quick_cache and beside moka.
//!
//! docs/performance.md describes the workloads and the method.

#[path = "common/command.rs"]
mod command;
#[expect(dead_code, reason = "the comparison package uses the rest")]
mod common;
#[path = "common/moka.rs"]
mod moka;
#[path = "common/ours.rs"]
mod ours;

fn main() -> anyhow::Result<()> {
    use common::quick;
    command::main(&[ours::ENTRANT, moka::ENTRANT, quick::ENTRANT, quick::WITH_OWN_HASHER])
}
