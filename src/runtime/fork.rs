//! What is done around a `fork`, whose child has none of the parent's other threads.

// Only Unix has `fork`.
#![cfg_attr(not(unix), allow(dead_code))]

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU64, Ordering};

use super::housekeeper::PausedHousekeeper;
use super::time::PausedTicker;

/// Relaxed: it changes only while the process has one thread.
static DEPTH: AtomicU64 = AtomicU64::new(0);

type Paused = (PausedHousekeeper, PausedTicker);

thread_local! {
    /// With no destructor, so that it is still there for a thread that is exiting.
    static PAUSED: Cell<Option<ManuallyDrop<Paused>>> = const { Cell::new(None) };
}

/// How many forks lie between the first process and this one. Threads that were started at
/// another depth are gone.
pub(crate) fn depth() -> u64 {
    DEPTH.load(Ordering::Relaxed)
}

pub(crate) extern "C" fn before() {
    PAUSED.set(Some(ManuallyDrop::new((PausedHousekeeper::new(), PausedTicker::new()))));
}

pub(crate) extern "C" fn in_parent() {
    drop(PAUSED.take().map(ManuallyDrop::into_inner));
}

pub(crate) extern "C" fn in_child() {
    DEPTH.fetch_add(1, Ordering::Relaxed);
    if let Some((housekeeper, ticker)) = PAUSED.take().map(ManuallyDrop::into_inner) {
        housekeeper.reset_in_child();
        ticker.reset_in_child();
    }
}
