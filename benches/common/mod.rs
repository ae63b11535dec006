//! Keys, workloads and timed loops, shared by the criterion benchmark and the comparison.
//!
//! `ours.rs` is left out of this list: the comparison's library is built without herdless.

pub mod driver;
pub mod keys;
pub mod rivals;
pub mod workload;
