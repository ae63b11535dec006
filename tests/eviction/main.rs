//! What a full cache keeps.

mod expired;
mod pinning;
mod recency;
mod support;
mod weights;
