//! Keys, workloads and the paired method, shared by `cargo bench` and the comparison.
//!
//! `ours.rs`, `moka.rs` and `command.rs` are left out of this list. The comparison's library is built without
//! herdless, and the `targets` benchmark without moka.

pub mod distance;
pub mod driver;
pub mod figures;
pub mod keys;
pub mod paired;
pub mod quick;
pub mod workload;
