//! The wait queue: a result set once, which threads and tasks wait for alike.
//!
//! Both register a `Waker`. Finishing takes the lock only if somebody has.

use std::sync::OnceLock;
use std::task::Waker;

use crate::runtime::sync::{AtomicU8, Mutex, Ordering};
use crate::runtime::util::contain_panic;

/// Somebody wants the result.
const JOINED: u8 = 1;
/// A waker may be registered.
const PARKED: u8 = 2;
/// A finisher has been chosen, and nobody else may join.
const CLOSED: u8 = 4;
/// The result can be read.
const DONE: u8 = 8;

pub(crate) struct Signal<T> {
    flags: AtomicU8,
    /// Only the chosen finisher sets this, so it never blocks.
    result: OnceLock<T>,
    wakers: Mutex<Wakers>,
}

#[derive(Default)]
struct Wakers {
    seats: Vec<Option<Waker>>,
    vacated: Vec<usize>,
}

impl<T> Signal<T> {
    pub fn new() -> Self {
        Self { flags: AtomicU8::new(0), result: OnceLock::new(), wakers: Mutex::default() }
    }

    /// Asks for the result. False if it is too late: the finisher saw nobody.
    pub fn join(&self) -> bool {
        // Acquire: a late joiner sees what the finisher did before it closed.
        self.flags.fetch_or(JOINED, Ordering::Acquire) & CLOSED == 0
    }

    pub fn is_closed(&self) -> bool {
        // Relaxed: callers only skip work that `finish_with` would refuse.
        self.flags.load(Ordering::Relaxed) & CLOSED != 0
    }

    pub fn result(&self) -> Option<&T> {
        // Acquire: pairs with the finisher's setting of DONE.
        if self.flags.load(Ordering::Acquire) & DONE == 0 { None } else { self.result.get() }
    }

    /// Sets the result and wakes every waiter, unless another call got here
    /// first: then false. `result` learns whether anybody joined, and must not panic.
    pub fn finish_with(&self, result: impl FnOnce(bool) -> T) -> bool {
        // Release: see `join`.
        let before = self.flags.fetch_or(CLOSED, Ordering::Release);
        if before & CLOSED != 0 {
            return false;
        }
        self.result.get_or_init(|| result(before & JOINED != 0));
        // Release publishes the result. Acquire: a waiter that set PARKED holds
        // the lock before we ask for it.
        if self.flags.fetch_or(DONE, Ordering::AcqRel) & PARKED != 0 {
            let parked = std::mem::take(&mut *self.wakers.lock());
            for waker in parked.seats.into_iter().flatten() {
                contain_panic(|| waker.wake());
            }
        }
        true
    }

    pub fn finish(&self, result: T) -> bool {
        self.finish_with(|_| result)
    }

    /// Registers `waker` for the finish. `None` if the result is there already.
    pub fn park(&self, waker: Waker) -> Option<Seat<'_, T>> {
        let mut wakers = self.wakers.lock();
        // One word orders this against the finisher: either it sees PARKED, or
        // we see DONE. Release pairs with its Acquire.
        if self.flags.fetch_or(PARKED, Ordering::Release) & DONE != 0 {
            return None;
        }
        let index = wakers.vacated.pop().unwrap_or_else(|| {
            wakers.seats.push(None);
            wakers.seats.len() - 1
        });
        wakers.seats[index] = Some(waker);
        Some(Seat { signal: self, index })
    }
}

/// A registered waker. Dropping it leaves the queue.
pub(crate) struct Seat<'a, T> {
    signal: &'a Signal<T>,
    index: usize,
}

impl<T> Drop for Seat<'_, T> {
    fn drop(&mut self) {
        if self.signal.result().is_some() {
            return;
        }
        let mut wakers = self.signal.wakers.lock();
        let waker = wakers.seats.get_mut(self.index).and_then(Option::take);
        if waker.is_some() {
            wakers.vacated.push(self.index);
        }
        // A waker's destructor is user code.
        drop(wakers);
    }
}
