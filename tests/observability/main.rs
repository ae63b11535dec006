//! What the cache reports. These tests have a program of their own, since a tracing subscriber is
//! the whole process's.

mod metrics;
mod stderr;
mod tracing;
