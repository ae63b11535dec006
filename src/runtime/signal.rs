//! The wait queue: a result set once, which threads and tasks wait for alike.
//!
//! Both register a `Waker`. Finishing takes the lock only if somebody has.

use std::pin::Pin;
use std::sync::OnceLock;
use std::task::{Context, Poll, Waker};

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
    #[must_use]
    pub fn join(&self) -> bool {
        // Acquire: a late joiner sees what the finisher did before it closed.
        self.flags.fetch_or(JOINED, Ordering::Acquire) & CLOSED == 0
    }

    /// Whether nobody has asked for a result, and none has been set.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn is_unwanted(&self) -> bool {
        // Relaxed: whoever acts on this has waited for every possible joiner by other means.
        self.flags.load(Ordering::Relaxed) & !CLOSED == 0
    }

    /// Makes a signal that [is unwanted](Self::is_unwanted) as new.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn reopen(&mut self) {
        self.flags = AtomicU8::new(0);
    }

    pub fn is_closed(&self) -> bool {
        // Relaxed: callers only skip work that `finish` would refuse.
        self.flags.load(Ordering::Relaxed) & CLOSED != 0
    }

    pub fn result(&self) -> Option<&T> {
        // Acquire: pairs with the finisher's setting of DONE.
        if self.flags.load(Ordering::Acquire) & DONE == 0 { None } else { self.result.get() }
    }

    /// Sets the result and wakes every waiter, unless another call got here first: then false.
    pub fn finish(&self, result: T) -> bool {
        let is_first = self.close() & CLOSED == 0;
        if is_first {
            self.deliver(|| result);
        }
        is_first
    }

    /// As `finish`, but sets no result if nobody has joined. `result` must not panic.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn finish_if_wanted(&self, result: impl FnOnce() -> T) {
        if self.close() & (CLOSED | JOINED) == JOINED {
            self.deliver(result);
        }
    }

    /// Returns the flags from before.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn close(&self) -> u8 {
        // Release: see `join`.
        self.flags.fetch_or(CLOSED, Ordering::Release)
    }

    #[cold]
    fn deliver(&self, result: impl FnOnce() -> T) {
        self.result.get_or_init(result);
        // Release publishes the result. Acquire: a waiter that set PARKED holds
        // the lock before we ask for it.
        if self.flags.fetch_or(DONE, Ordering::AcqRel) & PARKED != 0 {
            let parked = std::mem::take(&mut *self.wakers.lock());
            for waker in parked.seats.into_iter().flatten() {
                contain_panic(|| waker.wake());
            }
        }
    }

    /// The result, or else has `waker` woken for it. `seat` is the waiter's place in the queue:
    /// `None` at first, and to be given to [`leave`](Self::leave) at the end.
    pub fn poll(&self, seat: &mut Option<usize>, waker: &Waker) -> Option<&T> {
        if let Some(result) = self.result() {
            return Some(result);
        }
        // Declared before the lock, because a waker's clone and destructor are user code.
        let mut waker = Some(waker.clone());
        let mut wakers = self.wakers.lock();
        // One word orders this against the finisher: either it sees PARKED, or
        // we see DONE. Release pairs with its Acquire.
        if self.flags.fetch_or(PARKED, Ordering::Release) & DONE != 0 {
            return self.result();
        }
        let index = *seat.get_or_insert_with(|| {
            wakers.vacated.pop().unwrap_or_else(|| {
                wakers.seats.push(None);
                wakers.seats.len() - 1
            })
        });
        std::mem::swap(&mut wakers.seats[index], &mut waker);
        None
    }

    pub fn leave(&self, seat: Option<usize>) {
        let Some(index) = seat.filter(|_| self.result().is_none()) else { return };
        let mut wakers = self.wakers.lock();
        let waker = wakers.seats.get_mut(index).and_then(Option::take);
        if waker.is_some() {
            wakers.vacated.push(index);
        }
        // A waker's destructor is user code.
        drop(wakers);
    }

    /// Waits for the result.
    pub fn finished(&self) -> Finished<'_, T> {
        Finished { signal: self, seat: None }
    }
}

/// Dropping it leaves the queue.
pub(crate) struct Finished<'a, T> {
    signal: &'a Signal<T>,
    seat: Option<usize>,
}

impl<'a, T> Future for Finished<'a, T> {
    type Output = &'a T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<&'a T> {
        self.signal.poll(&mut self.seat, context.waker()).map_or(Poll::Pending, Poll::Ready)
    }
}

impl<T> Drop for Finished<'_, T> {
    fn drop(&mut self) {
        self.signal.leave(self.seat);
    }
}
