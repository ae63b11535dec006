//! An unbounded array whose elements appear on first use, without a lock.

use std::marker::PhantomData;
use std::ptr;
use std::sync::Arc;

use crate::runtime::sync::{AtomicPtr, Ordering};

const NEAR: usize = 32;

pub(crate) struct LazyArray<T> {
    near: [Lazy<T>; NEAR],
    far: Lazy<Block<T>>,
}

/// Each is twice as long as the one before, so an element is few steps away whatever its index.
struct Block<T> {
    elements: Box<[Lazy<T>]>,
    next: Lazy<Block<T>>,
}

impl<T> Block<T> {
    fn new(len: usize) -> Self {
        Self { elements: (0..len).map(|_| Lazy::default()).collect(), next: Lazy::default() }
    }
}

impl<T> Default for LazyArray<T> {
    fn default() -> Self {
        Self { near: std::array::from_fn(|_| Lazy::default()), far: Lazy::default() }
    }
}

impl<T: Default> LazyArray<T> {
    #[inline]
    pub fn get(&self, index: usize) -> &T {
        self.get_near(index).unwrap_or_else(|| self.get_far_or_new(index))
    }

    #[cold]
    fn get_far_or_new(&self, mut index: usize) -> &T {
        let (mut elements, mut next) = (&self.near[..], &self.far);
        while index >= elements.len() {
            let block = next.get_or_init(|| Block::new(2 * elements.len()));
            index -= elements.len();
            (elements, next) = (&block.elements, &block.next);
        }
        elements[index].get_or_default()
    }
}

impl<T> LazyArray<T> {
    /// The element, if it exists and is among the first few.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn get_near(&self, index: usize) -> Option<&T> {
        self.near.get(index)?.get()
    }

    /// The elements that exist.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        let far = std::iter::successors(self.far.get(), |block| block.next.get());
        self.near.iter().chain(far.flat_map(|block| &block.elements)).filter_map(Lazy::get)
    }
}

/// An `Arc` that is set once. Unlike with `OnceLock`, racing threads do not wait.
pub(crate) struct Lazy<T>(AtomicPtr<T>, PhantomData<std::sync::OnceLock<Arc<T>>>);

impl<T> Default for Lazy<T> {
    fn default() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }
}

impl<T> Lazy<T> {
    /// Null, or a count of an `Arc` that is ours until `self` drops.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn load(&self) -> *const T {
        // Acquire: pairs with the Release that stored it.
        self.0.load(Ordering::Acquire)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn get(&self) -> Option<&T> {
        // SAFETY: see `load`.
        unsafe { self.load().as_ref() }
    }

    pub fn share(&self) -> Option<Arc<T>> {
        let value = self.load();
        // SAFETY: see `load`. The new count is the caller's.
        (!value.is_null()).then(|| unsafe {
            Arc::increment_strong_count(value);
            Arc::from_raw(value)
        })
    }

    #[inline]
    pub fn get_or_default(&self) -> &T
    where
        T: Default,
    {
        self.get_or_init(T::default)
    }

    #[inline]
    pub fn get_or_init(&self, init: impl FnOnce() -> T) -> &T {
        self.get().unwrap_or_else(|| self.set(init))
    }

    #[cold]
    fn set(&self, init: impl FnOnce() -> T) -> &T {
        let ours = Arc::into_raw(Arc::new(init())).cast_mut();
        // Release publishes our value; Acquire takes the winner's.
        match self.0.compare_exchange(ptr::null_mut(), ours, Ordering::AcqRel, Ordering::Acquire) {
            // SAFETY: the value now lives until `self` drops.
            Ok(_) => unsafe { &*ours },
            // SAFETY: nobody saw our value, and the winner's lives until `self` drops.
            Err(winner) => unsafe {
                drop(Arc::from_raw(ours));
                &*winner
            },
        }
    }
}

impl<T> Drop for Lazy<T> {
    fn drop(&mut self) {
        let value = self.load();
        if !value.is_null() {
            // SAFETY: it came from `Arc::into_raw`, and no borrow of `self` is left.
            drop(unsafe { Arc::from_raw(value) });
        }
    }
}
