//! Real threads, racing on a few keys.
//!
//! `STRESS_ROUNDS` sets the number of rounds, and `STRESS_SEED` the seed of the first. A seed
//! fixes each thread's calls, but not how the threads interleave.

mod checker;
mod histories;
mod history;
mod switching_ttl;

use std::ops::Range;

fn seeds() -> Range<u64> {
    let setting = |name: &str, default| match std::env::var(name) {
        Ok(text) => text.parse().unwrap_or_else(|error| panic!("{name}={text}: {error}")),
        Err(_) => default,
    };
    let first = setting("STRESS_SEED", 0);
    first..first + setting("STRESS_ROUNDS", 16)
}
