//! The calls that a service needs to move from another cache and keep its own types.

mod clocks;
#[cfg(feature = "tokio")]
mod paused_time;
mod support;
