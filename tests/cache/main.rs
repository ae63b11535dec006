//! What the cache promises, tested through its public API alone.
//!
//! Time is a mock clock, and each load waits for the test to answer it, so every
//! interleaving is chosen and nothing sleeps. Only `expiry::real_time` waits for the real clocks.

#[macro_use]
mod support;

mod allocation;
mod backend;
mod entries;
mod eviction;
mod expiry;
mod invalidation;
mod loading;
#[cfg(feature = "snapshot")]
mod snapshot;
mod user_code;
