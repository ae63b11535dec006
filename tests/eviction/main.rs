//! What a full cache keeps.

mod expired;
mod recency;
mod support;
mod weights;
