//! What one writer at a time works from: free cells and retired batches.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::marker::PhantomData;
use std::mem::{needs_drop, take};
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;

use super::slab::{self, Slab};
use super::{Pin, prefetch_to_write};
use crate::raw::entry::{Entry, SIZES};
use crate::runtime::sync::{AtomicBool, AtomicU64, Mutex, Ordering};
use crate::runtime::util::contain_panic;
use crate::value::flight::Flight;

/// The most entries retired under one epoch signal.
pub(super) const BATCH: usize = 128;
/// Free cells beyond this go to the depot, for other stripes.
const SPARE_CELLS: usize = 8 * BATCH;

/// The arena's shared slabs. Writers only ever try this lock.
pub(super) type Depot = Mutex<[Slab; SIZES]>;

/// One count of an `Arc`, which readers may still be using.
pub(crate) struct Retired {
    record: *const (),
    release: unsafe fn(*const ()),
}

impl Retired {
    /// # Safety
    /// `record` carries one count from `Arc::into_raw`, which may be released on
    /// any thread that uses the arena, until the arena drops.
    pub unsafe fn new<T>(record: *const T) -> Self {
        /// # Safety
        /// As for `Retired::new`, once.
        unsafe fn release<T>(record: *const ()) {
            // SAFETY: the caller's.
            drop(unsafe { Arc::from_raw(record.cast::<T>()) });
        }
        Self { record: record.cast(), release: release::<T> }
    }
}

impl Drop for Retired {
    fn drop(&mut self) {
        // SAFETY: the promise made to `new`; `release` is for the record's type.
        contain_panic(|| unsafe { (self.release)(self.record) });
    }
}

struct Batch<V> {
    cells: [Vec<slab::Cell>; SIZES],
    records: Vec<Retired>,
    flights: Vec<Arc<Flight<V>>>,
    serial: u64,
}

impl<V> Default for Batch<V> {
    fn default() -> Self {
        Self { cells: Default::default(), records: Vec::new(), flights: Vec::new(), serial: 0 }
    }
}

/// A stripe's contents.
pub(crate) struct Stock<K, V> {
    open: Batch<V>,
    /// How full the open batch counts as.
    pressure: usize,
    pub(super) slabs: [Slab; SIZES],
    sealed: VecDeque<Batch<V>>,
    /// An emptied batch, kept for its buffers.
    spare: Batch<V>,
    /// Load records past their grace period, which spare a miss the allocator.
    pub spare_flights: Vec<Arc<Flight<V>>>,
    last_serial: u64,
    /// No reader can reach the batches up to this serial.
    safe_serial: Arc<AtomicU64>,
    entries: PhantomData<*mut Entry<K, V>>,
}

impl<K, V> Stock<K, V> {
    /// An unshared cell for an entry of `size`.
    #[inline(always)]
    pub(super) fn allocate(&mut self, size: usize, depot: &Depot) -> NonNull<Entry<K, V>> {
        let cell = self.slabs[size].free.pop().unwrap_or_else(|| self.refill(size, depot));
        if let Some(next) = self.slabs[size].free.last() {
            prefetch_to_write(next.as_ptr());
        }
        slab::unpoison(cell, Entry::<K, V>::LAYOUTS[size].size());
        cell.cast()
    }

    #[cold]
    fn refill(&mut self, size: usize, depot: &Depot) -> slab::Cell {
        let slab = &mut self.slabs[size];
        let held = depot.try_lock().map_or(0, |mut depot| {
            depot[size].give(BATCH, slab);
            depot[size].bytes()
        });
        if slab.free.is_empty() {
            slab.grow(Entry::<K, V>::LAYOUTS[size], held);
        }
        slab.free.pop().expect("just refilled")
    }

    /// # Safety
    /// `cell` is of `size`, from this arena, holds nothing, and is unreachable.
    pub unsafe fn free(&mut self, cell: NonNull<Entry<K, V>>, size: usize) {
        slab::poison(cell.cast(), Entry::<K, V>::LAYOUTS[size].size());
        self.slabs[size].free.push(cell.cast());
    }

    /// Destroys the entry once the pins that exist now have ended.
    ///
    /// # Safety
    /// `cell` is an entry of `size` from this arena, which no later pin can
    /// reach, and is retired once.
    #[inline(always)]
    pub unsafe fn retire(&mut self, cell: NonNull<Entry<K, V>>, size: usize) {
        self.open.cells[size].push(cell.cast());
        self.pressure += 1;
    }

    /// Drops `record` once the pins that exist now have ended.
    pub fn retire_record(&mut self, record: Retired) {
        self.open.records.push(record);
        self.pressure += 1;
    }

    /// As `retire_record`, but the record may then be used again.
    #[inline(always)]
    pub fn retire_flight(&mut self, flight: Arc<Flight<V>>) {
        self.open.flights.push(flight);
        self.pressure += 1;
    }

    /// Brings the sealing of the batch forward, as `entries` more entries would.
    pub fn hurry(&mut self, entries: usize) {
        self.pressure += entries.min(BATCH);
    }

    #[inline]
    pub(super) fn pressure(&self) -> usize {
        self.pressure
    }

    pub(super) fn backlog(&self) -> usize {
        self.sealed.len()
    }

    /// Closes the open batch and starts its grace period.
    pub(super) fn seal(&mut self, pin: &Pin) {
        self.pressure = 0;
        self.last_serial += 1;
        let batch = std::mem::replace(&mut self.open, take(&mut self.spare));
        self.sealed.push_back(Batch { serial: self.last_serial, ..batch });
        pin.signal_when_safe(self.safe_serial.clone(), self.last_serial);
    }

    /// Destroys up to `limit` batches whose grace period is over.
    pub(super) fn recycle(&mut self, limit: usize, depot: &Depot) {
        // Acquire: pairs with the signal, so readers are done before we write.
        let safe = self.safe_serial.load(Ordering::Acquire);
        for _ in 0..limit {
            let Some(mut batch) = self.sealed.pop_front_if(|batch| batch.serial <= safe) else {
                break;
            };
            // SAFETY: signals come in the order of sealing or imply the earlier
            // ones, so every pin that could reach the batch has ended.
            unsafe { self.destroy(&mut batch) };
            self.spare = batch;
        }
        for (size, slab) in self.slabs.iter_mut().enumerate() {
            if slab.free.len() > SPARE_CELLS
                && let Some(mut depot) = depot.try_lock()
            {
                slab.give(slab.free.len() - SPARE_CELLS / 2, &mut depot[size]);
            }
        }
    }

    /// # Safety
    /// No thread can reach anything in `batch`.
    unsafe fn destroy(&mut self, batch: &mut Batch<V>) {
        for (size, cells) in batch.cells.iter_mut().enumerate() {
            for &cell in cells.iter() {
                // Plain data is recycled without being touched.
                if needs_drop::<(K, V)>() || size == SIZES - 1 {
                    // SAFETY: the caller's, and the promise made to `retire`.
                    unsafe { Entry::<K, V>::destroy(cell.cast()) };
                }
                slab::poison(cell, Entry::<K, V>::LAYOUTS[size].size());
            }
            self.slabs[size].free.append(cells);
        }
        batch.records.clear();
        for flight in batch.flights.drain(..) {
            if flight.is_reusable() && self.spare_flights.len() < 2 * BATCH {
                self.spare_flights.push(flight);
            } else {
                contain_panic(|| drop(flight));
            }
        }
    }

    /// Gives back the buffers of a stripe that has nothing pending.
    pub(super) fn shrink(&mut self) {
        if self.pressure == 0 && self.sealed.is_empty() {
            (self.open, self.spare, self.sealed, self.spare_flights) = Default::default();
        }
    }

    /// # Safety
    /// No thread can reach anything retired here.
    pub(super) unsafe fn destroy_all(&mut self) {
        for mut batch in take(&mut self.sealed).into_iter().chain([take(&mut self.open)]) {
            // SAFETY: the caller's.
            unsafe { self.destroy(&mut batch) };
        }
    }
}

/// A stock behind a lock that is only ever tried: a writer that finds it taken
/// uses another stripe.
#[repr(align(128))]
pub(super) struct Stripe<K, V> {
    taken: AtomicBool,
    stock: RefCell<Stock<K, V>>,
}

impl<K, V> Default for Stripe<K, V> {
    fn default() -> Self {
        let stock = Stock {
            open: Batch::default(),
            pressure: 0,
            slabs: Default::default(),
            sealed: VecDeque::new(),
            spare: Batch::default(),
            spare_flights: Vec::new(),
            last_serial: 0,
            safe_serial: Arc::new(AtomicU64::new(0)),
            entries: PhantomData,
        };
        Self { taken: AtomicBool::new(false), stock: RefCell::new(stock) }
    }
}

impl<K, V> Stripe<K, V> {
    #[inline(always)]
    pub fn try_take(&self) -> Option<Taken<'_, K, V>> {
        // Acquire: pairs with the last holder's Release.
        (!self.taken.swap(true, Ordering::Acquire)).then(|| Taken(self, PhantomData))
    }
}

/// The right to a stripe's stock, on this thread.
pub(super) struct Taken<'a, K, V>(&'a Stripe<K, V>, PhantomData<Cell<()>>);

impl<K, V> Deref for Taken<'_, K, V> {
    type Target = RefCell<Stock<K, V>>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.0.stock
    }
}

impl<K, V> Drop for Taken<'_, K, V> {
    #[inline(always)]
    fn drop(&mut self) {
        // Release: hands the stock to the next holder.
        self.0.taken.store(false, Ordering::Release);
    }
}
