//! The one place that names the primitives of the concurrent core, so that the
//! checks in `loom-tests` can stand in for them.

#[cfg(herdless_loom)]
pub(crate) use herdless_shim::sync::*;
#[cfg(not(herdless_loom))]
pub(crate) use real::*;

#[cfg(not(herdless_loom))]
mod real {
    pub(crate) use crossbeam_epoch::{Collector, Guard, LocalHandle};
    pub(crate) use parking_lot::{Condvar, Mutex, MutexGuard};
    pub(crate) use std::hint::spin_loop;
    pub(crate) use std::sync::LazyLock;
    pub(crate) use std::sync::atomic::{
        AtomicBool, AtomicI64, AtomicPtr, AtomicU8, AtomicU16, AtomicU64, AtomicUsize, Ordering,
        fence,
    };
    pub(crate) use std::thread::sleep;
    pub(crate) use std::thread_local;

    /// False under loom, where time does not pass.
    pub(crate) const CAN_SLEEP: bool = true;

    /// False in the models that free nothing, since the fences would hide weak orderings.
    #[inline(always)]
    pub(crate) fn frees_memory() -> bool {
        true
    }

    /// Stands for the plain memory beside it, so that loom can check who touches that when.
    pub(crate) struct PlainMemory;

    impl PlainMemory {
        pub(crate) fn new() -> Self {
            Self
        }

        #[inline(always)]
        pub(crate) fn write(&self) {}
    }
}
