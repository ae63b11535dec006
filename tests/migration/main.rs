//! The calls that a service needs to move from another cache and keep its own types.

mod async_updates;
mod clocks;
mod costs;
mod key_forms;
mod loaders;
#[cfg(feature = "tokio")]
mod paused_time;
mod support;
mod updates;
mod uses;
