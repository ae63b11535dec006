//! A lock and a condition variable, each one word.
//!
//! Loom's own mutex blocks a thread that is only about to try it.

use std::cell::{Cell, RefCell};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use loom::thread::{self, Thread};

use super::search::Event;
use super::{Word, steps};
use crate::atomic::Operation;

#[derive(Default)]
pub(super) struct Parked(RefCell<Vec<Thread>>);

impl Parked {
    pub fn park(&self) {
        self.0.borrow_mut().push(thread::current());
        steps::record(Event::Stop);
        thread::park();
        steps::record(Event::Resume);
    }

    /// For those that a failed model has left behind.
    pub fn forget(&self) {
        self.0.take();
    }

    pub fn wake_all(&self) {
        self.0.take().iter().for_each(Thread::unpark);
    }
}

pub struct Lock {
    is_held: Word,
    parked: Parked,
}

// SAFETY: all of a model's threads are coroutines on one real thread.
unsafe impl Sync for Lock {}

impl Default for Lock {
    fn default() -> Self {
        Self { is_held: Word::new(0), parked: Parked::default() }
    }
}

impl Lock {
    pub fn lock(&self) -> Held<'_> {
        while self.is_held.change(Acquire, None, |held| (held == 0).then_some(1)).is_err() {
            self.parked.park();
        }
        Held(self)
    }

    pub fn try_lock(&self) -> Option<Held<'_>> {
        self.is_held.compare_exchange(0, 1, Acquire, Relaxed).ok().map(|_| Held(self))
    }
}

pub struct Held<'a>(&'a Lock);

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.0.is_held.modify(Operation::Swap, 0, Release);
        self.0.parked.wake_all();
    }
}

/// For one sleeper at a time.
pub struct Sleepers {
    /// Orders each wait against each notification.
    turn: Word,
    is_waiting: Cell<bool>,
    parked: Parked,
}

// SAFETY: as for `Lock`.
unsafe impl Sync for Sleepers {}

impl Default for Sleepers {
    fn default() -> Self {
        Self { turn: Word::new(0), is_waiting: Cell::new(false), parked: Parked::default() }
    }
}

impl Sleepers {
    /// Never times out, so a lost wake-up is a deadlock that loom reports.
    pub fn wait<'a>(&self, held: Held<'a>, _at_most: Duration) -> Held<'a> {
        let lock = held.0;
        self.turn.modify(Operation::Swap, 0, Relaxed);
        assert!(!self.is_waiting.replace(true));
        drop(held);
        if self.is_waiting.get() {
            self.parked.park();
        }
        lock.lock()
    }

    pub fn notify_one(&self) -> bool {
        self.turn.modify(Operation::Swap, 0, Relaxed);
        self.parked.wake_all();
        self.is_waiting.take()
    }
}
