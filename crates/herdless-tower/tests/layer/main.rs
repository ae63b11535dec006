//! The layer, as a client and a service see it.

mod bodies;
mod conditions;
mod expiry;
mod privacy;
mod purging;
mod races;
mod servers;
mod sharing;
#[cfg(feature = "snapshot")]
mod snapshots;
mod support;
mod variants;
