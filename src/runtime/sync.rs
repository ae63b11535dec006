//! The atomics and locks that `loom-tests` replaces with its own.
//!
//! Code that takes them from here is model-checked. Plain counters, the background threads, the
//! shutdown and the shared tier take theirs from `std` or `parking_lot`, and are not.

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

    /// Waits for another thread to end a short step. If that takes long, the other thread has
    /// probably lost its core, so this one offers its own.
    #[cold]
    pub(crate) fn wait_until(mut is_ready: impl FnMut() -> bool) {
        let mut tries = 0_u32;
        while !is_ready() {
            match tries {
                ..64 => spin_loop(),
                64..1024 => std::thread::yield_now(),
                // A yield does not let a thread of lower priority run.
                _ => std::thread::sleep(std::time::Duration::from_micros(50)),
            }
            tries = tries.saturating_add(1);
        }
    }

    /// False under loom, where time does not pass.
    pub(crate) const CAN_SLEEP: bool = true;

    /// False in the models that free nothing, since the fences would hide weak orderings.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn frees_memory() -> bool {
        true
    }

    /// Stands for the plain memory beside it, so that loom can check who touches that when.
    pub(crate) struct PlainMemory;

    impl PlainMemory {
        pub(crate) fn new() -> Self {
            Self
        }

        #[cfg_attr(not(debug_assertions), inline(always))]
        pub(crate) fn write(&self) {}
    }
}
