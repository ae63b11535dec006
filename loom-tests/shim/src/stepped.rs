//! Real primitives that tell the calling thread's hook of each step before they take it.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::atomic::Operation;
use control::Step;

pub mod primitives {
    pub use std::hint::spin_loop;
    pub use std::sync::LazyLock;
    pub use std::sync::atomic::fence;
    pub use std::thread::yield_now;
    pub use std::thread_local;

    pub use crossbeam_epoch::{Collector, Guard, LocalHandle};

    pub const CAN_SLEEP: bool = true;

    pub fn sleep(span: std::time::Duration) {
        super::report(super::Step::Wait);
        std::thread::sleep(span);
    }

    pub fn wait_until(mut is_ready: impl FnMut() -> bool) {
        while !is_ready() {
            super::report(super::Step::Wait);
            std::thread::yield_now();
        }
    }

    pub fn frees_memory() -> bool {
        true
    }

    #[derive(Default)]
    pub struct PlainMemory;

    impl PlainMemory {
        pub fn new() -> Self {
            Self
        }

        pub fn write(&self) {}
    }
}

pub mod control {
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub enum Step {
        Load,
        Write,
        Lock,
        TryLock,
        /// The thread is about to sleep, or to wait for a lock that is taken.
        Wait,
        Unlock,
    }

    /// Runs `work`, and calls `hook` before each of its steps on this thread.
    pub fn with_hook<R>(hook: impl FnMut(Step) + 'static, work: impl FnOnce() -> R) -> R {
        super::HOOK.set(Some(Box::new(hook)));
        let result = work();
        super::HOOK.take();
        result
    }
}

type Hook = Box<dyn FnMut(Step)>;

thread_local! {
    static HOOK: Cell<Option<Hook>> = const { Cell::new(None) };
}

fn report(step: Step) {
    if let Ok(Some(mut hook)) = HOOK.try_with(Cell::take) {
        hook(step);
        HOOK.set(Some(hook));
    }
}

pub struct Word(AtomicU64);

impl Word {
    pub fn new(bits: u64) -> Self {
        Self(bits.into())
    }

    pub fn load(&self, order: Ordering) -> u64 {
        report(Step::Load);
        self.0.load(order)
    }

    pub(crate) fn modify(&self, operation: Operation, operand: u64, order: Ordering) -> u64 {
        report(Step::Write);
        self.0.update(order, Ordering::Relaxed, |old| operation.apply(old, operand))
    }

    pub fn compare_exchange(
        &self,
        old: u64,
        new: u64,
        won: Ordering,
        lost: Ordering,
    ) -> Result<u64, u64> {
        report(Step::Write);
        self.0.compare_exchange(old, new, won, lost)
    }
}

#[derive(Default)]
pub struct Lock(parking_lot::Mutex<()>);

pub struct Held<'a>(parking_lot::MutexGuard<'a, ()>);

impl Lock {
    pub fn lock(&self) -> Held<'_> {
        report(Step::Lock);
        Held(self.0.try_lock().unwrap_or_else(|| {
            report(Step::Wait);
            self.0.lock()
        }))
    }

    pub fn try_lock(&self) -> Option<Held<'_>> {
        report(Step::TryLock);
        self.0.try_lock().map(Held)
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        report(Step::Unlock);
    }
}

#[derive(Default)]
pub struct Sleepers(parking_lot::Condvar);

impl Sleepers {
    pub fn wait<'a>(&self, mut held: Held<'a>, at_most: Duration) -> Held<'a> {
        report(Step::Wait);
        self.0.wait_for(&mut held.0, at_most);
        held
    }

    pub fn notify_one(&self) -> bool {
        self.0.notify_one()
    }
}
