//! The one place that names the primitives of the concurrent core, so that a
//! model checker can stand in for them.

pub(crate) use parking_lot::{Mutex, MutexGuard};
pub(crate) use std::hint::spin_loop;
pub(crate) use std::sync::atomic::{
    AtomicBool, AtomicI64, AtomicPtr, AtomicU8, AtomicU16, AtomicU64, AtomicUsize, Ordering, fence,
};
pub(crate) use std::thread::yield_now;
pub(crate) use std::thread_local;
