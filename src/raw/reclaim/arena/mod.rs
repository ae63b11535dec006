//! One cache's memory: a stripe for each concurrent writer, and what the stripes share.

mod collect;

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::sync::Arc;

pub(in crate::raw) use collect::Backpressure;

use super::backlog::Backlog;
use super::hold::Holds;
use super::notice::NoticeQueue;
use super::stripe::{SharedSlabs, StripeGuard, StripeLock};
use super::{EntryHold, LazyArray, Pin, RemovalListener, StripeRef, pin};
use crate::raw::entry::{Entry, EntryRef};
use crate::runtime::sync::thread_local;
use crate::value::flight::{Flight, History};
use crate::value::lifetime::{Detail, Extras};

thread_local! {
    /// Where this thread last found a free stripe. Threads spread out as they collide.
    static LAST_STRIPE: Cell<usize> = const { Cell::new(0) };
}

pub(in crate::raw) struct Arena<K, V> {
    stripes: LazyArray<StripeLock<K, V>>,
    backlog: Backlog,
    holds: Holds,
    slabs: SharedSlabs,
    pub listener: Option<RemovalListener<K, V>>,
}

// SAFETY: a stripe is reached only through its guard, and the shared slabs only through their
// lock. They hold keys, values, records and tails, which other threads read and may drop.
unsafe impl<K: Send + Sync, V: Send + Sync> Sync for Arena<K, V> {}
// SAFETY: as above.
unsafe impl<K: Send + Sync, V: Send + Sync> Send for Arena<K, V> {}

/// Entries own these through raw pointers, which hide them from the compiler. This stops
/// compiling if one of them can no longer go to another thread.
const _: () = {
    const fn is_shareable<T: Send + Sync>() {}
    const fn check<V: Send + Sync>() {
        is_shareable::<(Flight<V>, History, Detail, Extras)>();
    }
    check::<()>();
};

impl<K, V> Arena<K, V> {
    pub fn new() -> Self {
        Self {
            stripes: LazyArray::default(),
            backlog: Backlog::new(),
            holds: Holds::default(),
            slabs: SharedSlabs::default(),
            listener: None,
        }
    }

    /// Keeps what waits to be freed in proportion to `capacity`.
    pub fn set_capacity(&self, capacity: u64) {
        self.backlog.set_capacity::<K, V>(capacity);
    }

    /// Runs `write` with a pin and a stripe. Listeners and destructors run after that pin.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn write<R>(
        &self,
        backpressure: Backpressure,
        write: impl for<'g> FnOnce(&'g Pin, StripeRef<'g, K, V>) -> R,
    ) -> R {
        let mut open =
            OpenWrite { arena: self, parts: ManuallyDrop::new((self.take_stripe(), pin())) };
        let (stripe, pin) = &mut *open.parts;
        let result = write(pin, stripe.share());
        let (stripe, pin) = open.into_parts();
        if stripe.needs_attention(&self.backlog) {
            self.end_write(stripe, pin, backpressure);
        }
        result
    }

    /// Runs `add` with a stripe and no pin, so it can allocate but has nothing to retire.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn add<R>(&self, add: impl FnOnce(StripeRef<'_, K, V>) -> R) -> R {
        add(self.take_stripe().share())
    }

    /// An unshared cell for an entry of `size`.
    ///
    /// # Safety
    /// `stripe` is of this arena, or it would be left with cells that this one frees.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub unsafe fn allocate(
        &self,
        stripe: StripeRef<'_, K, V>,
        size: usize,
    ) -> NonNull<Entry<K, V>> {
        stripe.allocate(size, &self.slabs)
    }

    /// Destroys the entry once the pins that exist now, and the holds on it, have ended.
    ///
    /// # Safety
    /// `stripe` and `entry` are of this arena. The entry is of `size`, no later pin can reach
    /// it, and it is retired once.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub unsafe fn retire(
        &self,
        stripe: StripeRef<'_, K, V>,
        entry: EntryRef<'_, K, V>,
        size: usize,
    ) {
        // SAFETY: the caller's.
        unsafe { stripe.retire(entry, size, &self.backlog) };
    }

    /// Drops or reuses a load's record once the pins that exist now have ended.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn retire_flight(&self, stripe: StripeRef<'_, K, V>, flight: Arc<Flight<V>>) {
        stripe.retire_flight(flight, &self.backlog);
    }

    /// A hold on no entry yet.
    pub fn hold(&self) -> EntryHold<'_> {
        EntryHold::new(&self.holds, LAST_STRIPE.get())
    }

    /// Names the arena while it is borrowed.
    fn address(&self) -> usize {
        ptr::from_ref(self).addr()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn take_stripe(&self) -> StripeGuard<'_, K, V> {
        let usual = self.stripes.get_near(LAST_STRIPE.get()).and_then(StripeLock::try_take);
        usual.unwrap_or_else(|| self.take_another())
    }

    /// The stripes that no writer has just now, each taken in its turn.
    fn idle_stripes(&self) -> impl Iterator<Item = StripeGuard<'_, K, V>> {
        self.stripes.iter().filter_map(StripeLock::try_take)
    }

    #[cold]
    fn take_another(&self) -> StripeGuard<'_, K, V> {
        let mut index = 0;
        loop {
            if let Some(stripe) = self.stripes.get(index).try_take() {
                LAST_STRIPE.set(index);
                return stripe;
            }
            index += 1;
        }
    }

    #[cold]
    fn end_write(&self, mut stripe: StripeGuard<'_, K, V>, pin: Pin, backpressure: Backpressure) {
        let mut notices = NoticeQueue::new(self.hold());
        if !stripe.notices.is_empty() {
            // SAFETY: the promise made to `add_notice`, under `pin`.
            unsafe { notices.take(self.address(), &mut stripe.notices) };
        }
        drop(pin);
        if self.seal_and_recycle(stripe) && notices.is_empty() {
            self.keep_within_limit(backpressure);
        }
        while !notices.is_empty() {
            let next = NoticeQueue::new(self.hold());
            // SAFETY: both are this arena's.
            notices = unsafe { notices.deliver(self.address(), self.listener.as_ref(), next) };
            self.keep_within_limit(backpressure);
        }
    }
}

/// Ends a write that unwinds. Its notices must not outlast its pin in the stripe.
struct OpenWrite<'a, K, V> {
    arena: &'a Arena<K, V>,
    parts: ManuallyDrop<(StripeGuard<'a, K, V>, Pin)>,
}

impl<'a, K, V> OpenWrite<'a, K, V> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn into_parts(self) -> (StripeGuard<'a, K, V>, Pin) {
        // SAFETY: `self` is not dropped, so they are taken once.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).parts) }
    }
}

impl<K, V> Drop for OpenWrite<'_, K, V> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn drop(&mut self) {
        // SAFETY: `self` is not used again.
        let (stripe, pin) = unsafe { ManuallyDrop::take(&mut self.parts) };
        self.arena.end_write(stripe, pin, Backpressure::Skip);
    }
}

impl<K, V> Drop for Arena<K, V> {
    fn drop(&mut self) {
        // Every stripe first: an entry may lie in a chunk of another stripe.
        for mut stripe in self.idle_stripes() {
            // SAFETY: readers and holds borrow the arena, so none is left.
            unsafe { stripe.destroy_all() };
        }
    }
}
