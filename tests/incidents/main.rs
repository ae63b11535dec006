//! What loads do under timeouts, invalidation and outages, tested through the public API.
//!
//! Time is a mock clock, and each load waits for the test to answer it.

#[macro_use]
#[allow(dead_code, unused_imports, unused_macros)]
#[path = "../behaviour/support/mod.rs"]
mod support;

mod abandonment;
mod background;
mod batches;
mod bulk;
mod cap;
mod costs;
mod early_write;
mod failures;
mod nesting;
mod races;
mod superseded;
mod tags;
mod tasks;
