//! The primitives under loom.
//!
//! An execution is a set-up, one race and a verdict. Only the race is explored:
//! before and after it one thread runs, and atomics are plain memory. All of a
//! model's threads are coroutines on one real thread, whose locals hold its state.

pub mod control;
mod epoch;
mod lock;
mod search;
mod statics;
mod steps;
mod word;

pub use lock::{Held, Lock, Sleepers};
use statics::LazyLock;
pub use word::Word;

/// Loom orders fences as they happen to run, so each is also a write to this word.
static FENCES: LazyLock<Word> = LazyLock::new(|| Word::new(0));

fn prepare_fences() {
    let _: &Word = &FENCES;
}

pub mod primitives {
    use std::sync::atomic::Ordering;

    pub use crossbeam_epoch::{Collector, Guard, LocalHandle};

    pub use super::epoch::frees_memory;
    pub use super::statics::{LazyLock, LocalKey};
    pub use super::word::wait_until;
    pub use crate::modelled_thread_local as thread_local;

    pub fn fence(order: Ordering) {
        if super::control::is_racing() {
            super::FENCES.modify(crate::atomic::Operation::Swap, 0, Ordering::Relaxed);
            loom::sync::atomic::fence(order);
        }
    }

    // Loom's own versions prune executions so that a spin can end. The crate's other spins
    // than `wait_until` are all bounded, and one that is not runs into the limit on steps.
    pub fn spin_loop() {}
    pub fn yield_now() {}

    pub const CAN_SLEEP: bool = false;

    pub fn sleep(_: std::time::Duration) {
        unreachable!("time does not pass in a model");
    }

    /// Stands for the plain memory beside it. Loom reports two writes that nothing orders.
    #[derive(Default)]
    pub struct PlainMemory(loom::cell::UnsafeCell<()>);

    impl PlainMemory {
        pub fn new() -> Self {
            Self::default()
        }

        pub fn write(&self) {
            if super::control::is_watching() {
                self.0.with_mut(|_| ());
            }
        }
    }
}
