//! What a full cache keeps.

mod capacity;
mod errors;
mod expired;
mod hottest;
mod load_time;
mod pinning;
mod recency;
mod replay;
mod weights;
mod workloads;
