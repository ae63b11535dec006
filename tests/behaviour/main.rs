//! What the cache promises, tested through its public API alone.
//!
//! Time is a mock clock, and each load waits for the test to answer it, so every
//! interleaving is chosen and nothing sleeps. Only `real_time` uses the real clocks.

#[macro_use]
mod support;

mod absence;
mod allocation;
mod backend_health;
mod bulk;
mod capacity;
mod claim;
mod errors;
mod expiry;
mod failure;
mod late_results;
mod leases;
mod listener;
mod load_cap;
mod options;
mod owned_loader;
mod private;
mod progress;
mod reads_and_writes;
mod real_time;
mod refresh;
mod settings;
mod sharing;
mod stats;
mod superseding;
mod warm_up;
