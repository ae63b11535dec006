//! Two helpers that every layer needs.

use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};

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

/// Runs user code whose panic is no fault of the current caller: a destructor,
/// a listener or a waker. The panic hook has reported it by the time we resume.
#[inline]
pub(crate) fn contain_panic(user_code: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(user_code));
}
