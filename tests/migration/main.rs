//! The calls that a service needs to move from another cache and keep its own types.

mod clocks;
mod key_forms;
#[cfg(feature = "tokio")]
mod paused_time;
mod support;
mod updates;
mod uses;
