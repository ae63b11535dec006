//! One cache's memory: its pins, a stripe for each writer, and what the stripes share.

mod collect;
mod compaction;

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::Arc;

pub(crate) use collect::MemoryWait;
pub(in crate::raw) use compaction::Compaction;
use compaction::Withheld;

use super::backlog::Backlog;
use super::epoch::Epochs;
use super::hold::Holds;
use super::lazy_array::Lazy;
use super::notice::NoticeQueue;
use super::slots::{Slot, Slots, Taken};
use super::stripe::{SharedSlabs, Stripe};
use super::views::{ViewGuard, Views};
use super::{EntryHold, RemovalListener, StripeRef};
use crate::raw::entry::{Entry, EntryRef};
use crate::runtime::sync::Mutex;
use crate::value::flight::Flight;
use crate::value::history::History;
use crate::value::lifetime::{Detail, Extras};

/// While this is borrowed, its arena frees nothing that was retired after the pin began.
pub(crate) struct Pin {
    arena: *const (),
}

/// The pin of one call.
pub(crate) struct BriefPin<'a> {
    pin: Pin,
    _slot: Taken<(), &'a Slot<()>>,
}

/// The pin of a view. Its destructor needs nothing of the arena, which may be dropped first.
pub(crate) struct ViewPin<'a> {
    pin: Pin,
    _guard: ViewGuard,
    arena: PhantomData<&'a ()>,
}

impl Deref for BriefPin<'_> {
    type Target = Pin;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn deref(&self) -> &Pin {
        &self.pin
    }
}

impl Deref for ViewPin<'_> {
    type Target = Pin;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn deref(&self) -> &Pin {
        &self.pin
    }
}

type TakenStripe<'a, K, V> = Taken<Stripe<K, V>, &'a Slot<Stripe<K, V>>>;

pub(in crate::raw) struct Arena<K, V> {
    epochs: Epochs,
    readers: Slots<()>,
    /// A writer's slot is its pin and the lock of its stripe in one.
    stripes: Slots<Stripe<K, V>>,
    views: Lazy<Views>,
    cores: usize,
    backlog: Backlog,
    holds: Holds,
    slabs: SharedSlabs,
    withheld: Mutex<Withheld>,
    pub listener: Option<RemovalListener<K, V>>,
}

// SAFETY: a stripe is reached only through its slot, and the shared slabs only through their
// lock. They hold keys, values, records and tails, which other threads read and may drop.
unsafe impl<K: Send + Sync, V: Send + Sync> Sync for Arena<K, V> {}
// SAFETY: as above.
unsafe impl<K: Send + Sync, V: Send + Sync> Send for Arena<K, V> {}

/// Entries own these through raw pointers, which hide them from the compiler. This stops
/// compiling if one of them can no longer go to another thread.
const _: () = {
    const fn is_shareable<T: Send + Sync>() {}
    const fn check<V: Send + Sync>() {
        is_shareable::<(Flight<V>, History<V>, Detail, Extras)>();
    }
    check::<()>();
};

impl<K, V> Arena<K, V> {
    pub fn new(cores: usize) -> Self {
        Self {
            epochs: Epochs::default(),
            readers: Slots::new(cores),
            stripes: Slots::new(cores),
            views: Lazy::default(),
            cores,
            backlog: Backlog::new(),
            holds: Holds::default(),
            slabs: SharedSlabs::default(),
            withheld: Mutex::default(),
            listener: None,
        }
    }

    /// Keeps what waits to be freed in proportion to `capacity`.
    pub fn set_capacity(&self, capacity: u64) {
        self.backlog.set_capacity::<K, V>(capacity);
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn pin(&self) -> BriefPin<'_> {
        BriefPin { pin: self.name_in_pin(), _slot: self.epochs.pin(&self.readers) }
    }

    #[inline]
    pub fn pin_view(&self) -> ViewPin<'_> {
        let guard = self.views.get_or_init(|| Views::new(self.cores)).pin();
        ViewPin { pin: self.name_in_pin(), _guard: guard, arena: PhantomData }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn name_in_pin(&self) -> Pin {
        Pin { arena: ptr::from_ref(self).cast() }
    }

    /// A pin borrows its arena, so no other can have the same address.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn is_pinned_by(&self, pin: &Pin) -> bool {
        pin.arena.addr() == self.address()
    }

    /// Runs `write` with a pin and a stripe. Listeners and destructors run after that pin.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn write<R>(&self, write: impl for<'g> FnOnce(&'g Pin, StripeRef<'g, K, V>) -> R) -> R {
        let mut open =
            OpenWrite { arena: self, stripe: ManuallyDrop::new(self.epochs.pin(&self.stripes)) };
        let result = write(&self.name_in_pin(), open.stripe.share());
        let stripe = open.into_stripe();
        if stripe.needs_attention(&self.backlog) {
            self.end_write_slowly(stripe);
        } else if stripe.has_dying() {
            self.end_write(stripe);
        }
        result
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
        EntryHold::new(&self.holds, self.stripes.home())
    }

    /// Names the arena while it is borrowed.
    fn address(&self) -> usize {
        ptr::from_ref(self).addr()
    }

    #[inline(never)]
    fn end_write(&self, mut stripe: TakenStripe<'_, K, V>) {
        stripe.unpin();
        self.destroy_one(&mut stripe);
    }

    #[cold]
    fn end_write_slowly(&self, mut stripe: TakenStripe<'_, K, V>) {
        let mut notices = NoticeQueue::new(self.hold());
        if !stripe.notices.is_empty() {
            // SAFETY: the promise made to `add_notice`, and the stripe is still pinned.
            unsafe { notices.take(self.address(), &mut stripe.notices) };
        }
        stripe.unpin();
        let has_sealed = self.seal_and_recycle(&mut stripe);
        self.destroy_one(&mut stripe);
        drop(stripe);
        if has_sealed && notices.is_empty() {
            self.keep_within_limit();
        }
        while !notices.is_empty() {
            let next = NoticeQueue::new(self.hold());
            // SAFETY: both are this arena's.
            notices = unsafe { notices.deliver(self.address(), self.listener.as_ref(), next) };
            self.keep_within_limit();
        }
    }
}

/// Ends a write that unwinds. Its notices must not outlast its pin in the stripe.
struct OpenWrite<'a, K, V> {
    arena: &'a Arena<K, V>,
    stripe: ManuallyDrop<TakenStripe<'a, K, V>>,
}

impl<'a, K, V> OpenWrite<'a, K, V> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn into_stripe(self) -> TakenStripe<'a, K, V> {
        // SAFETY: `self` is not dropped, so it is taken once.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).stripe) }
    }
}

impl<K, V> Drop for OpenWrite<'_, K, V> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn drop(&mut self) {
        // SAFETY: `self` is not used again.
        self.arena.end_write_slowly(unsafe { ManuallyDrop::take(&mut self.stripe) });
    }
}

impl<K, V> Drop for Arena<K, V> {
    fn drop(&mut self) {
        // Every stripe first: an entry may lie in a chunk of another stripe. A closed one is empty.
        for mut visit in self.stripes.visit() {
            // SAFETY: readers and holds borrow the arena, so none is left.
            unsafe { visit.taken.destroy_all(&self.backlog) };
        }
    }
}
