//! Small helpers that every layer needs.

use std::any::Any;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Keeps a value off its neighbours' cache lines. Two lines, because some
/// processors fetch them in pairs.
#[derive(Debug, Default)]
#[repr(align(128))]
pub(crate) struct Padded<T>(pub T);

impl<T> Deref for Padded<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

/// Takes one of the standard library's locks. No user code runs under those, so none is poisoned.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs user code whose panic is no fault of the current caller: a destructor,
/// a listener or a waker. The panic hook has reported it by the time we resume.
#[inline]
pub(crate) fn contain_panic(user_code: impl FnOnce()) {
    if let Err(payload) = catch_unwind(AssertUnwindSafe(user_code)) {
        discard(payload);
    }
}

/// A payload's destructor is user code too.
#[cold]
fn discard(mut payload: Box<dyn Any + Send>) {
    while let Err(next) = catch_unwind(AssertUnwindSafe(|| drop(payload))) {
        payload = next;
    }
}

/// `None`, on a path that is seldom taken. The compiler otherwise takes each early return to be as
/// likely as not, and so stops inlining what comes after a few of them.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) fn unusual<T>() -> Option<T> {
    std::hint::cold_path();
    None
}
