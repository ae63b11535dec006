//! What one writer at a time works from: free cells and retired batches.

use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::marker::PhantomData;
use std::mem::{needs_drop, replace, take};
use std::ptr::NonNull;
use std::sync::Arc;

use super::backlog::{BATCH, Backlog, cost};
use super::batch::{RetiredBatch, RetiredRecord};
use super::epoch::Epochs;
use super::hold::Holds;
use super::slab::{self, CellPtr, Slab};
use super::{RemovalNotice, prefetch_to_write};
use crate::raw::entry::{EXTENDED, Entry, EntryRef, PLAIN, SIZES, UnseenFlight};
use crate::runtime::sync::Mutex;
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
    /// Those that nobody saw, which need none. Mostly there is only the first.
    unseen_flight: Option<UnseenFlight<V>>,
    more_unseen_flights: Vec<UnseenFlight<V>>,
    /// What the last entry with a tail that was made here costs: a guess at a load's result.
    typical_cost: u64,
    /// Empty between writes.
    pub notices: Vec<RemovalNotice<K, V>>,
    /// Each with its stamp, oldest first.
    sealed: VecDeque<(u64, RetiredBatch<V>)>,
    /// The entries that no thread can reach any more, of which each write destroys one.
    dying: RetiredBatch<V>,
    /// What they cost when they were a whole batch, or zero if there are none.
    dying_cost: u64,
    /// Entries past their grace period that were held when it ended.
    held: RetiredBatch<V>,
    /// An emptied batch, kept for its buffers.
    spare: RetiredBatch<V>,
    /// Whether the backlog counts this stripe as busy.
    is_busy: bool,
    entries: PhantomData<*mut Entry<K, V>>,
}

impl<K, V> Default for Stripe<K, V> {
    fn default() -> Self {
        Self {
            open: RetiredBatch::default(),
            pending: ATTENTION,
            slabs: Default::default(),
            spare_flights: Vec::new(),
            unseen_flight: None,
            more_unseen_flights: Vec::new(),
            typical_cost: 1,
            notices: Vec::new(),
            sealed: VecDeque::new(),
            dying: RetiredBatch::default(),
            dying_cost: 0,
            held: RetiredBatch::default(),
            spare: RetiredBatch::default(),
            is_busy: false,
            entries: PhantomData,
        }
    }
}

impl<K, V> Stripe<K, V> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn share(&mut self) -> StripeRef<'_, K, V> {
        StripeRef(UnsafeCell::from_mut(self))
    }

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
    pub fn seal(&mut self, epochs: &Epochs, backlog: &Backlog) {
        if !self.open.is_empty() {
            self.pending &= ATTENTION;
            backlog.add_sealed(self.open.cost());
            self.sealed.push_back((epochs.stamp(), replace(&mut self.open, take(&mut self.spare))));
        }
    }

    /// Whether any of the backlog is here, but for what user code holds.
    pub fn has_sealed(&self) -> bool {
        !self.sealed.is_empty() || self.has_dying()
    }

    pub fn safe_batches(&self, epochs: &Epochs) -> usize {
        let safe_below = epochs.safe_below();
        self.sealed.partition_point(|(stamp, _)| *stamp < safe_below)
    }

    /// Destroys the dying entries, those that are no longer held, and up to `at_once` safe
    /// batches. The entries of one more are left dying.
    ///
    /// # Safety
    /// `epochs` and `holds` are those of this stripe's arena.
    pub unsafe fn recycle(
        &mut self,
        at_once: usize,
        epochs: &Epochs,
        holds: &Holds,
        backlog: &Backlog,
    ) {
        self.destroy_dying(backlog);
        let safe = self.safe_batches(epochs).min(at_once.saturating_add(1));
        let was_held = self.held.cost() > 0;
        if safe == 0 && !was_held {
            return;
        }
        // Only now that the batches are safe is every hold on them to be seen.
        let Some(held) = holds.addresses() else { return };
        if was_held {
            let batch = take(&mut self.held);
            // SAFETY: it was safe before it was set aside.
            unsafe { self.condemn(batch, &held, backlog) };
        }
        for _ in 0..safe {
            let Some((_, batch)) = self.sealed.pop_front() else { break };
            // SAFETY: it is safe.
            unsafe { self.condemn(batch, &held, backlog) };
        }
        if safe <= at_once {
            self.destroy_dying(backlog);
        }
    }

    /// Makes the entries of `batch` the dying ones, but for those that are `held`, and drops the
    /// rest of it. Plain data is recycled at once, without being touched.
    ///
    /// # Safety
    /// No pin can reach anything in `batch`, and `held` has every hold on it, in order.
    unsafe fn condemn(&mut self, mut batch: RetiredBatch<V>, held: &[usize], backlog: &Backlog) {
        self.destroy_dying(backlog);
        if !held.is_empty() {
            self.set_aside(&mut batch, held);
        }
        self.dying_cost = batch.cost();
        batch.extra_cost = 0;
        batch.records.clear();
        for flight in batch.flights.extract_if(.., |flight| !is_spare(flight)) {
            contain_panic(|| drop(flight));
        }
        self.spare_flights.append(&mut batch.flights);
        self.spare_flights.truncate(SPARE_FLIGHTS);
        self.spare = replace(&mut self.dying, batch);
        if !needs_drop::<(K, V)>() {
            self.destroy_dying(backlog);
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn has_dying(&self) -> bool {
        needs_drop::<(K, V)>() && self.dying_cost > 0
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn destroy_one(&mut self, backlog: &Backlog) {
        for (size, cells) in self.dying.cells.iter_mut().enumerate() {
            let Some(cell) = cells.pop() else { continue };
            // SAFETY: the promises made to `retire` and `condemn`, and it has left the list.
            unsafe { Entry::<K, V>::destroy(cell.cast()) };
            slab::poison(cell, Entry::<K, V>::LAYOUTS[size].size());
            self.slabs[size].free.push(cell);
            if let Some(next) = cells.last() {
                return prefetch_to_write(next.as_ptr());
            }
            break;
        }
        if self.dying.cells.iter().all(Vec::is_empty) {
            backlog.add_freed(take(&mut self.dying_cost));
        }
    }

    fn destroy_dying(&mut self, backlog: &Backlog) {
        if self.dying_cost == 0 {
            return;
        }
        for (size, cells) in self.dying.cells.iter_mut().enumerate() {
            for &cell in cells.iter() {
                if needs_drop::<(K, V)>() || size == EXTENDED {
                    // SAFETY: as in `destroy_one`. The list is emptied below, and nothing unwinds.
                    unsafe { Entry::<K, V>::destroy(cell.cast()) };
                }
                slab::poison(cell, Entry::<K, V>::LAYOUTS[size].size());
            }
            self.slabs[size].free.append(cells);
        }
        backlog.add_freed(take(&mut self.dying_cost));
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
    /// No thread can reach anything retired here.
    pub unsafe fn destroy_all(&mut self, backlog: &Backlog) {
        let sealed = take(&mut self.sealed).into_iter().map(|(_, batch)| batch);
        for batch in sealed.chain([take(&mut self.open), take(&mut self.held)]) {
            // SAFETY: the caller's.
            unsafe { self.condemn(batch, &[], backlog) };
        }
        self.destroy_dying(backlog);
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

    /// Gives up the slabs, and if nothing waits to be freed, everything else too. True in that case.
    pub fn shrink(&mut self, shared: &SharedSlabs, backlog: &Backlog) -> bool {
        for (slab, shared) in self.slabs.iter_mut().zip(shared.lock().iter_mut()) {
            slab.give_all(shared);
        }
        let is_empty = self.open.is_empty() && self.held.is_empty() && !self.has_sealed();
        if is_empty && take(self).is_busy {
            backlog.remove_busy_stripe();
        }
        is_empty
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

    #[cold]
    #[inline(never)]
    fn another_unseen_flight(&mut self) -> UnseenFlight<V> {
        self.more_unseen_flights
            .pop()
            .unwrap_or_else(|| UnseenFlight::new(self.spare_flights.pop()))
    }

    /// Dropping one runs no user code, since it never had an outcome.
    #[cold]
    #[inline(never)]
    fn keep_another_unseen_flight(&mut self, flight: UnseenFlight<V>) {
        if self.more_unseen_flights.len() < SPARE_FLIGHTS {
            self.more_unseen_flights.push(flight);
        }
    }

    #[inline(never)]
    fn add_cost(&mut self, cost: u64, backlog: &Backlog) {
        self.open.extra_cost += cost;
        if self.open.cost() >= backlog.batch_cost() {
            self.pending |= ATTENTION;
        }
    }
}

/// Whether a retired flight holds nothing of the user's, and never will. One whose load still runs
/// may yet get a result, which whoever reused the flight would drop in the middle of a write.
fn is_spare<V>(flight: &Arc<Flight<V>>) -> bool {
    let is_ours_alone = Arc::strong_count(flight) == 1;
    // Acquire: pairs with the release of the last other count. `Arc` is not the shim's.
    std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
    is_ours_alone && flight.is_reusable()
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
        // SAFETY: the stripe is borrowed, and no other copy is in use until `change` returns.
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

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn take_unseen_flight(self) -> UnseenFlight<V> {
        self.with(
            #[cfg_attr(not(debug_assertions), inline(always))]
            |stripe| stripe.unseen_flight.take().unwrap_or_else(|| stripe.another_unseen_flight()),
        )
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn keep_unseen_flight(self, flight: UnseenFlight<V>) {
        self.with(
            #[cfg_attr(not(debug_assertions), inline(always))]
            |stripe| {
                if let Some(older) = stripe.unseen_flight.replace(flight) {
                    stripe.keep_another_unseen_flight(older);
                }
            },
        );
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
