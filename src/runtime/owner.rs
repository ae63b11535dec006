//! Ownership that ends when its owner says so.
//!
//! Leases and the housekeeper must reach a cache without keeping it alive, and
//! without becoming the ones who drop it.

use std::cell::Cell;
use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

/// Set in the count of visitors once the owner is being dropped.
const CLOSED: usize = 1 << (usize::BITS - 1);

thread_local! {
    static VISITS: Cell<usize> = const { Cell::new(0) };
}

/// Dropping this waits for the visitors to leave, then drops the value.
pub(crate) struct Owner<T> {
    value: Arc<T>,
    visitors: Arc<AtomicUsize>,
}

impl<T> Owner<T> {
    pub fn new(value: T) -> Self {
        Self { value: Arc::new(value), visitors: Arc::default() }
    }

    pub fn visitor(&self) -> Visitor<T> {
        Visitor { value: Arc::downgrade(&self.value), visitors: self.visitors.clone() }
    }
}

impl<T> Deref for Owner<T> {
    type Target = T;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Drop for Owner<T> {
    fn drop(&mut self) {
        // Relaxed: the one word orders this against every entry.
        self.visitors.fetch_or(CLOSED, Ordering::Relaxed);
        // A listener or destructor may drop the owner during a visit, and would
        // wait for itself. The value then goes as the last visit ends.
        // Acquire: a visitor that has left has given up its count of the value.
        while VISITS.get() == 0 && self.visitors.load(Ordering::Acquire) != CLOSED {
            thread::sleep(Duration::from_micros(50));
        }
    }
}

pub(crate) struct Visitor<T> {
    value: Weak<T>,
    visitors: Arc<AtomicUsize>,
}

impl<T> Clone for Visitor<T> {
    fn clone(&self) -> Self {
        Self { value: self.value.clone(), visitors: self.visitors.clone() }
    }
}

impl<T> Visitor<T> {
    /// `None` if the owner is gone. `work` must not wait for long.
    pub fn visit<R>(&self, work: impl FnOnce(&T) -> R) -> Option<R> {
        let enter = |word| (word & CLOSED == 0).then_some(word + 1);
        // Relaxed: the one word orders this against the closing.
        self.visitors.try_update(Ordering::Relaxed, Ordering::Relaxed, enter).ok()?;
        VISITS.set(VISITS.get() + 1);
        let _visit = Visit(&self.visitors);
        let value = self.value.upgrade()?;
        Some(work(&value))
    }
}

struct Visit<'a>(&'a AtomicUsize);

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        VISITS.set(VISITS.get() - 1);
        // Release: see `Owner::drop`.
        self.0.fetch_sub(1, Ordering::Release);
    }
}
