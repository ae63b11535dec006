//! The `paired` benchmark beside quick_cache alone, which is quicker to build and to run.
//!
//! `cargo bench --bench targets -- miss/u64 churn/1` runs some of its cases.

#[path = "common/command.rs"]
mod command;
#[expect(dead_code, reason = "the comparison package uses the rest")]
mod common;
#[path = "common/ours.rs"]
mod ours;

fn main() -> anyhow::Result<()> {
    command::main(&[ours::ENTRANT, common::quick::ENTRANT, common::quick::WITH_OWN_HASHER])
}
