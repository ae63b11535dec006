//! What a full cache keeps.

mod errors;
mod expired;
mod hottest;
mod load_time;
mod pinning;
mod recency;
mod support;
mod weights;
