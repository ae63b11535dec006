//! What one writer at a time works from: free cells and retired batches.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem::{needs_drop, replace, take};
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use super::backlog::{BATCH, Backlog, cost};
use super::batch::{BatchQueue, RetiredBatch, RetiredRecord};
use super::hold::Holds;
use super::slab::{self, CellPtr, Slab};
use super::{RemovalNotice, prefetch_to_write};
use crate::raw::entry::{EXTENDED, Entry, EntryRef, PLAIN, SIZES};
use crate::runtime::sync::{AtomicBool, Mutex, Ordering, PlainMemory};
use crate::runtime::util::contain_panic;
use crate::value::flight::Flight;

/// Free cells beyond this go to the shared slabs, for other stripes.
const SPARE_CELLS: usize = 8 * BATCH;
/// More than the batches of one write give back.
const SPARE_FLIGHTS: usize = 3 * BATCH;
/// Set in `Stripe::pending` to send the write's end down its slow path.
const ATTENTION: usize = 1 << (usize::BITS - 1);

/// The slabs that an arena's stripes share. Writers only ever try this lock.
pub(super) type SharedSlabs = Mutex<[Slab; SIZES]>;

pub(super) struct Stripe<K, V> {
    open: RetiredBatch<V>,
    /// How many entries and records the open batch counts as, and `ATTENTION`.
    pending: usize,
    slabs: [Slab; SIZES],
    /// Load records past their grace period, which spare a miss the allocator.
    spare_flights: Vec<Arc<Flight<V>>>,
    /// What the last entry with a tail that was made here costs: a guess at a load's result.
    typical_cost: u64,
    /// Empty between writes.
    pub notices: Vec<RemovalNotice<K, V>>,
    pub sealed: BatchQueue<V>,
    /// Entries past their grace period that were held when it ended.
    held: RetiredBatch<V>,
    /// An emptied batch, kept for its buffers.
    spare: RetiredBatch<V>,
    /// Whether the backlog counts this stripe as busy.
    is_busy: bool,
    entries: PhantomData<*mut Entry<K, V>>,
}

impl<K, V> Stripe<K, V> {
    /// Whether the write that is ending has more to do than to unpin.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn needs_attention(&self, backlog: &Backlog) -> bool {
        self.pending >= backlog.batch_len()
    }

    /// Has the backlog count this stripe as busy. True if it did not before.
    pub fn mark_busy(&mut self, backlog: &Backlog) -> bool {
        self.pending &= !ATTENTION;
        let was_idle = !replace(&mut self.is_busy, true);
        if was_idle {
            backlog.add_busy_stripe();
        }
        was_idle
    }

    pub fn has_full_batch(&self, backlog: &Backlog) -> bool {
        self.pending >= backlog.batch_len() || self.open.cost() >= backlog.batch_cost()
    }

    /// Moves the open batch, unless it is empty, to the backlog.
    pub fn seal(&mut self, backlog: &Backlog) {
        if !self.open.is_empty() {
            self.pending &= ATTENTION;
            backlog.add_sealed(self.open.cost());
            self.sealed.push(replace(&mut self.open, take(&mut self.spare)));
        }
    }

    /// Destroys up to `most` batches whose grace period is over, and the entries that are no
    /// longer held.
    ///
    /// # Safety
    /// `holds` are those of this stripe's arena.
    pub unsafe fn recycle(&mut self, most: usize, holds: &Holds, backlog: &Backlog) {
        let safe = self.sealed.count_safe().min(most);
        let was_held = self.held.cost() > 0;
        if safe == 0 && !was_held {
            return;
        }
        // Only now that the grace period is over is every hold on these batches to be seen.
        let Some(held) = holds.addresses() else { return };
        let mut earlier = was_held.then(|| take(&mut self.held));
        for _ in 0..safe + usize::from(was_held) {
            let Some(mut batch) = earlier.take().or_else(|| self.sealed.pop()) else { break };
            if !held.is_empty() {
                self.set_aside(&mut batch, &held);
            }
            let cost = batch.cost();
            // SAFETY: every pin that could reach the batch has ended, and the rest is not held.
            unsafe { self.destroy(&mut batch) };
            backlog.add_freed(cost);
            self.spare = batch;
        }
    }

    fn set_aside(&mut self, batch: &mut RetiredBatch<V>, held: &[usize]) {
        let is_held = |cell: &mut CellPtr| held.binary_search(&cell.addr().get()).is_ok();
        for (cells, aside) in batch.cells.iter_mut().zip(&mut self.held.cells) {
            for cell in cells.extract_if(.., is_held) {
                // SAFETY: the entry is ours to destroy, and we have not.
                let extra = cost::<K, V>(unsafe { Entry::<K, V>::weight(cell.cast()) }) - 1;
                batch.extra_cost -= extra;
                self.held.extra_cost += extra;
                aside.push(cell);
            }
        }
    }

    /// # Safety
    /// No thread can reach anything in `batch`.
    unsafe fn destroy(&mut self, batch: &mut RetiredBatch<V>) {
        for (size, cells) in batch.cells.iter_mut().enumerate() {
            for &cell in cells.iter() {
                // Plain data is recycled without being touched.
                if needs_drop::<(K, V)>() || size == EXTENDED {
                    // SAFETY: the caller's, and the promise made to `retire`.
                    unsafe { Entry::<K, V>::destroy(cell.cast()) };
                }
                slab::poison(cell, Entry::<K, V>::LAYOUTS[size].size());
            }
            self.slabs[size].free.append(cells);
        }
        batch.extra_cost = 0;
        batch.records.clear();
        for flight in batch.flights.extract_if(.., |flight| !flight.is_reusable()) {
            contain_panic(|| drop(flight));
        }
        self.spare_flights.append(&mut batch.flights);
        contain_panic(|| self.spare_flights.truncate(SPARE_FLIGHTS));
    }

    /// # Safety
    /// No thread can reach anything retired here.
    pub unsafe fn destroy_all(&mut self) {
        let mut unsealed = [take(&mut self.open), take(&mut self.held)].into_iter();
        while let Some(mut batch) = self.sealed.pop().or_else(|| unsealed.next()) {
            // SAFETY: the caller's.
            unsafe { self.destroy(&mut batch) };
        }
    }

    /// Lets other stripes have the free cells that this one does not need.
    pub fn share_spare_cells(&mut self, shared: &SharedSlabs) {
        for (size, slab) in self.slabs.iter_mut().enumerate() {
            if slab.free.len() > SPARE_CELLS
                && let Some(mut shared) = shared.try_lock()
            {
                slab.give(slab.free.len() - SPARE_CELLS / 2, &mut shared[size]);
            }
        }
    }

    /// Gives up the slabs, and if nothing waits to be freed, the buffers too.
    pub fn shrink(&mut self, shared: &SharedSlabs, backlog: &Backlog) {
        for (slab, shared) in self.slabs.iter_mut().zip(shared.lock().iter_mut()) {
            slab.give_all(shared);
        }
        if self.open.is_empty() && self.sealed.is_empty() {
            (self.open, self.spare, self.spare_flights, self.notices) = Default::default();
            self.sealed.shrink_to_fit();
            self.pending = ATTENTION;
            if take(&mut self.is_busy) {
                backlog.remove_busy_stripe();
            }
        }
    }

    #[cold]
    fn refill(&mut self, size: usize, shared: &SharedSlabs) -> CellPtr {
        let slab = &mut self.slabs[size];
        let held = shared.try_lock().map_or(0, |mut shared| {
            shared[size].give(BATCH, slab);
            shared[size].bytes()
        });
        if slab.free.is_empty() {
            slab.grow(Entry::<K, V>::LAYOUTS[size], held);
        }
        slab.free.pop().expect("just refilled")
    }

    #[inline(never)]
    fn add_cost(&mut self, cost: u64, backlog: &Backlog) {
        self.open.extra_cost += cost;
        if self.open.cost() >= backlog.batch_cost() {
            self.pending |= ATTENTION;
        }
    }
}

/// A stripe behind a lock that is only ever tried: a writer that finds it taken uses another.
#[repr(C, align(128))]
pub(super) struct StripeLock<K, V> {
    stripe: UnsafeCell<Stripe<K, V>>,
    is_taken: AtomicBool,
    memory: PlainMemory,
}

impl<K, V> Default for StripeLock<K, V> {
    fn default() -> Self {
        let stripe = UnsafeCell::new(Stripe {
            open: RetiredBatch::default(),
            pending: ATTENTION,
            slabs: Default::default(),
            spare_flights: Vec::new(),
            typical_cost: 1,
            notices: Vec::new(),
            sealed: BatchQueue::default(),
            held: RetiredBatch::default(),
            spare: RetiredBatch::default(),
            is_busy: false,
            entries: PhantomData,
        });
        Self { stripe, is_taken: AtomicBool::new(false), memory: PlainMemory::new() }
    }
}

impl<K, V> StripeLock<K, V> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn try_take(&self) -> Option<StripeGuard<'_, K, V>> {
        // Acquire: pairs with the last holder's Release.
        if self.is_taken.swap(true, Ordering::Acquire) {
            return None;
        }
        self.memory.write();
        Some(StripeGuard(self))
    }
}

/// The right to a stripe, on this thread.
pub(super) struct StripeGuard<'a, K, V>(&'a StripeLock<K, V>);

impl<'a, K, V> StripeGuard<'a, K, V> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn share(&mut self) -> StripeRef<'_, K, V> {
        StripeRef(&self.0.stripe)
    }

    /// To take the same stripe again later.
    pub fn lock(&self) -> &'a StripeLock<K, V> {
        self.0
    }
}

impl<K, V> Deref for StripeGuard<'_, K, V> {
    type Target = Stripe<K, V>;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn deref(&self) -> &Self::Target {
        // SAFETY: we hold the lock, and a `StripeRef` would borrow us mutably.
        unsafe { &*self.0.stripe.get() }
    }
}

impl<K, V> DerefMut for StripeGuard<'_, K, V> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn deref_mut(&mut self) -> &mut Self::Target {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.0.stripe.get() }
    }
}

impl<K, V> Drop for StripeGuard<'_, K, V> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn drop(&mut self) {
        self.0.memory.write();
        // Release: hands the stripe to the next holder.
        self.0.is_taken.store(false, Ordering::Release);
    }
}

/// A stripe during a write. The copies stay on one thread, and no method runs user code.
pub(in crate::raw) struct StripeRef<'g, K, V>(&'g UnsafeCell<Stripe<K, V>>);

impl<K, V> Clone for StripeRef<'_, K, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K, V> Copy for StripeRef<'_, K, V> {}

impl<K, V> StripeRef<'_, K, V> {
    /// For the methods below, none of which calls another or drops anything of the user's.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn with<R>(self, change: impl FnOnce(&mut Stripe<K, V>) -> R) -> R {
        // SAFETY: the guard is borrowed, and no other copy is in use until `change` returns.
        change(unsafe { &mut *self.0.get() })
    }

    /// An unshared cell for an entry of `size`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn allocate(self, size: usize, shared: &SharedSlabs) -> NonNull<Entry<K, V>> {
        self.with(
            #[cfg_attr(not(debug_assertions), inline(always))]
            |stripe| {
                let cell =
                    stripe.slabs[size].free.pop().unwrap_or_else(|| stripe.refill(size, shared));
                if let Some(next) = stripe.slabs[size].free.last() {
                    prefetch_to_write(next.as_ptr());
                }
                slab::unpoison(cell, Entry::<K, V>::LAYOUTS[size].size());
                cell.cast()
            },
        )
    }

    /// # Safety
    /// `cell` is of `size`, from this arena, holds nothing, and is unreachable.
    pub unsafe fn free(self, cell: NonNull<Entry<K, V>>, size: usize) {
        slab::poison(cell.cast(), Entry::<K, V>::LAYOUTS[size].size());
        self.with(|stripe| stripe.slabs[size].free.push(cell.cast()));
    }

    /// # Safety
    /// As for [`Arena::retire`](super::Arena::retire).
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) unsafe fn retire(self, entry: EntryRef<'_, K, V>, size: usize, backlog: &Backlog) {
        self.with(
            #[cfg_attr(not(debug_assertions), inline(always))]
            |stripe| {
                stripe.pending += 1;
                if size == PLAIN {
                    stripe.open.cells[PLAIN].push(entry.cell().cast());
                } else {
                    stripe.open.cells[size].push(entry.cell().cast());
                    stripe.add_cost(cost::<K, V>(entry.weight()) - 1, backlog);
                }
            },
        );
    }

    /// Drops `record` once the pins that exist now have ended. It fills the batch as `entries`
    /// entries would.
    pub fn retire_record(self, record: RetiredRecord, entries: usize) {
        self.with(|stripe| {
            stripe.open.records.push(record);
            stripe.pending += entries.clamp(1, BATCH);
        });
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn retire_flight(self, flight: Arc<Flight<V>>, backlog: &Backlog) {
        self.with(
            #[cfg_attr(not(debug_assertions), inline(always))]
            |stripe| {
                let may_hold_a_value = !flight.is_reusable();
                stripe.open.flights.push(flight);
                // Most come with an evicted entry, which has been counted.
                stripe.pending +=
                    usize::from(stripe.pending & !ATTENTION < stripe.open.flights.len());
                if may_hold_a_value {
                    // In case the guess is far too low.
                    stripe.pending += BATCH / 8;
                    stripe.add_cost(stripe.typical_cost, backlog);
                }
            },
        );
    }

    #[inline]
    pub fn note_weight(self, weight: u32) {
        self.with(|stripe| stripe.typical_cost = cost::<K, V>(weight));
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn spare_flight(self) -> Option<Arc<Flight<V>>> {
        self.with(|stripe| stripe.spare_flights.pop())
    }

    /// Has `notice` delivered when the write ends.
    ///
    /// # Safety
    /// An entry that it names is of this arena, has a value, and is protected by the write's pin.
    pub unsafe fn add_notice(self, notice: RemovalNotice<K, V>) {
        self.with(|stripe| {
            stripe.notices.push(notice);
            stripe.pending |= ATTENTION;
        });
    }
}
