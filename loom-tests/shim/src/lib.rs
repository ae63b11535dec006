//! What `src/runtime/sync.rs` exports under `--cfg herdless_loom`.
//!
//! With the `loom` feature the primitives are loom's. Without it they are the
//! real ones, and report each step to a hook.

mod atomic;
mod mutex;

#[cfg_attr(feature = "loom", path = "model/mod.rs")]
#[cfg_attr(not(feature = "loom"), path = "stepped.rs")]
mod backend;

pub use backend::control::*;

pub mod sync {
    pub use std::sync::atomic::Ordering;

    pub use crate::atomic::*;
    pub use crate::backend::primitives::*;
    pub use crate::mutex::{Condvar, Mutex, MutexGuard};
}
