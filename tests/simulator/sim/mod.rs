//! A traffic simulator in virtual time, on one thread and the public API.
//!
//! A [`Plan`] describes the clients, the backend and what goes wrong. [`run`] plays it through a
//! [`Front`], which is a cache or none, and returns a [`Report`] of every call and query.
//! The tests and `examples/incidents` share this folder.

pub mod backend;
pub mod executor;
pub mod front;
pub mod incidents;
pub mod peers;
pub mod plan;
pub mod report;
mod run;
pub mod schedule;

pub use run::run;

/// A point in virtual time, or a span of it.
pub type Millis = u64;

/// The position of an event in its run. It orders the events of one millisecond.
pub type Serial = u64;

pub type Key = u64;
