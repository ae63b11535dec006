//! When values end, by each kind of clock.

mod clocks;
mod deadlines;
#[cfg(feature = "tokio")]
mod paused_time;
mod real_time;
mod uses;
