//! An unbounded array whose elements appear on first use, without a lock.

use std::marker::PhantomData;
use std::ptr;

use crate::runtime::sync::{AtomicPtr, Ordering};

const BLOCK: usize = 32;

pub(crate) struct LazyArray<T> {
    elements: [Lazy<T>; BLOCK],
    rest: Lazy<LazyArray<T>>,
}

impl<T> Default for LazyArray<T> {
    fn default() -> Self {
        Self { elements: std::array::from_fn(|_| Lazy::default()), rest: Lazy::default() }
    }
}

impl<T: Default> LazyArray<T> {
    #[inline]
    pub fn get(&self, index: usize) -> &T {
        self.get_near(index).unwrap_or_else(|| self.get_far_or_new(index))
    }

    #[cold]
    fn get_far_or_new(&self, index: usize) -> &T {
        let block = (0..index / BLOCK).fold(self, |block, _| block.rest.get_or_default());
        block.elements[index % BLOCK].get_or_default()
    }
}

impl<T> LazyArray<T> {
    /// The element, if it exists and is among the first few.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn get_near(&self, index: usize) -> Option<&T> {
        self.elements.get(index)?.get()
    }

    /// The elements that exist.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        std::iter::successors(Some(self), |block| block.rest.get())
            .flat_map(|block| block.elements.iter().filter_map(Lazy::get))
    }
}

/// A box that is set once. Unlike with `OnceLock`, racing threads do not wait.
pub(super) struct Lazy<T>(AtomicPtr<T>, PhantomData<std::sync::OnceLock<Box<T>>>);

impl<T> Default for Lazy<T> {
    fn default() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }
}

impl<T> Lazy<T> {
    #[inline]
    fn get(&self) -> Option<&T> {
        // SAFETY: null, or a box that lives until `self` drops. Acquire pairs
        // with the Release that stored it.
        unsafe { self.0.load(Ordering::Acquire).as_ref() }
    }

    pub fn get_or_default(&self) -> &T
    where
        T: Default,
    {
        if let Some(value) = self.get() {
            return value;
        }
        let ours = Box::into_raw(Box::default());
        // Release publishes our box; Acquire takes the winner's.
        match self.0.compare_exchange(ptr::null_mut(), ours, Ordering::AcqRel, Ordering::Acquire) {
            // SAFETY: the box now lives until `self` drops.
            Ok(_) => unsafe { &*ours },
            // SAFETY: nobody saw our box, and the winner's lives until `self` drops.
            Err(winner) => unsafe {
                drop(Box::from_raw(ours));
                &*winner
            },
        }
    }
}

impl<T> Drop for Lazy<T> {
    fn drop(&mut self) {
        // Relaxed: `&mut self` is exclusive.
        let boxed = self.0.load(Ordering::Relaxed);
        if !boxed.is_null() {
            // SAFETY: it came from `Box::into_raw`, and no borrow of it is left.
            drop(unsafe { Box::from_raw(boxed) });
        }
    }
}
