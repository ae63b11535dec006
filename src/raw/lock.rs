//! A lock for sections that are short and seldom contended.
//!
//! It costs one atomic step where a parking mutex costs two, because nobody has to be woken.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use crate::runtime::sync::{AtomicBool, Ordering, PlainMemory, wait_until};

/// Whether a write may wait for another thread.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LockMode {
    Wait,
    Try,
}

impl LockMode {
    /// Waits until `is_ready`. False if the mode forbids it.
    #[cold]
    pub fn wait_until(self, is_ready: impl FnMut() -> bool) -> bool {
        if self == Self::Wait {
            wait_until(is_ready);
        }
        self == Self::Wait
    }
}

pub(crate) struct SpinLock<T> {
    is_held: AtomicBool,
    memory: PlainMemory,
    data: UnsafeCell<T>,
}

// SAFETY: the data is reached only through a guard, and there is one at a time.
unsafe impl<T: Send> Sync for SpinLock<T> {}

impl<T: Default> Default for SpinLock<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> SpinLock<T> {
    pub fn new(data: T) -> Self {
        Self { is_held: AtomicBool::new(false), memory: PlainMemory::new(), data: data.into() }
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.data.get_mut()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn try_lock(&self) -> Option<SpinGuard<'_, T>> {
        // Acquire: pairs with the guard's drop, and so shows the last holder's writes.
        if self.is_held.swap(true, Ordering::Acquire) {
            return None;
        }
        self.memory.write();
        Some(SpinGuard(self, PhantomData))
    }

    /// `None` only if `mode` forbids waiting.
    #[inline]
    pub fn lock(&self, mode: LockMode) -> Option<SpinGuard<'_, T>> {
        loop {
            match self.try_lock() {
                // Relaxed: only the swap takes the lock.
                None if mode.wait_until(|| !self.is_held.load(Ordering::Relaxed)) => {}
                guard => return guard,
            }
        }
    }
}

pub(crate) struct SpinGuard<'a, T>(&'a SpinLock<T>, PhantomData<&'a mut T>);

impl<T> SpinGuard<'_, T> {
    /// Runs `work` without the lock, and then waits for it again.
    pub fn unlocked(&mut self, work: impl FnOnce()) {
        /// The guard must hold the lock again even if `work` panics.
        struct Relock<'a, T>(&'a SpinLock<T>);

        impl<T> Drop for Relock<'_, T> {
            fn drop(&mut self) {
                std::mem::forget(self.0.lock(LockMode::Wait));
            }
        }

        let _relock = Relock(self.0);
        drop(SpinGuard(self.0, PhantomData));
        work();
    }
}

impl<T> Deref for SpinGuard<'_, T> {
    type Target = T;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn deref(&self) -> &T {
        // SAFETY: we hold the lock.
        unsafe { &*self.0.data.get() }
    }
}

impl<T> DerefMut for SpinGuard<'_, T> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: we hold the lock.
        unsafe { &mut *self.0.data.get() }
    }
}

impl<T> Drop for SpinGuard<'_, T> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn drop(&mut self) {
        self.0.memory.write();
        // Release: see `try_lock`.
        self.0.is_held.store(false, Ordering::Release);
    }
}
