//! The cap on running loads, and its queue.

mod gate;
mod limiter;

pub(crate) use limiter::{Limiter, Permit};
