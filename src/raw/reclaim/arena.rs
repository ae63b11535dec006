//! One cache's memory: a stripe for each concurrent writer, and a shared depot.

use std::cell::{Cell, RefCell};
use std::ptr::NonNull;

use super::stripe::{BATCH, Depot, Stock, Stripe, Taken};
use super::{Pin, Spread, pin};
use crate::raw::entry::Entry;
use crate::runtime::sync::{AtomicUsize, Ordering, thread_local, yield_now};

/// With this many batches waiting, a pinned thread has probably lost its core.
const LONG_BACKLOG: usize = 16;
/// More than one, so that a backlog shrinks; few, so that no write is slow.
const BATCHES_A_WRITE: usize = 2;

thread_local! {
    /// Where this thread last found a free stripe. Threads spread out as they collide.
    static LAST_STRIPE: Cell<usize> = const { Cell::new(0) };
}

pub(crate) struct Arena<K, V> {
    stripes: Spread<Stripe<K, V>>,
    /// Relaxed: a tuning figure.
    batch_len: AtomicUsize,
    depot: Box<Depot>,
}

// SAFETY: a stock is reached only through `Taken` and the depot only through its
// lock. They hold keys and values that other threads read and may drop.
unsafe impl<K: Send + Sync, V: Send + Sync> Sync for Arena<K, V> {}
// SAFETY: as above.
unsafe impl<K: Send + Sync, V: Send + Sync> Send for Arena<K, V> {}

impl<K, V> Arena<K, V> {
    pub fn new() -> Self {
        Self {
            stripes: Spread::default(),
            batch_len: AtomicUsize::new(BATCH),
            depot: Box::default(),
        }
    }

    /// Keeps retired entries few beside a small cache's live ones.
    pub fn limit_batches(&self, entries: usize) {
        self.batch_len.store(entries.clamp(1, BATCH), Ordering::Relaxed);
    }

    /// Runs `write` with a pin and a stock, then recycles outside that pin.
    #[inline(always)]
    pub fn write<R>(&self, write: impl FnOnce(&Pin, &RefCell<Stock<K, V>>) -> R) -> R {
        let last = LAST_STRIPE.try_with(Cell::get).unwrap_or(0);
        let usual = self.stripes.get_near(last).and_then(Stripe::try_take);
        let stock = usual.unwrap_or_else(|| self.take_another());
        let pin = pin();
        let result = write(&pin, &stock);
        if stock.borrow_mut().pressure() >= self.batch_len.load(Ordering::Relaxed) {
            self.turn_over(stock, pin);
        }
        result
    }

    #[inline(always)]
    pub fn allocate(&self, stock: &mut Stock<K, V>, size: usize) -> NonNull<Entry<K, V>> {
        stock.allocate(size, &self.depot)
    }

    #[cold]
    fn take_another(&self) -> Taken<'_, K, V> {
        let mut index = 0;
        loop {
            if let Some(stock) = self.stripes.get(index).try_take() {
                let _ = LAST_STRIPE.try_with(|last| last.set(index));
                return stock;
            }
            index += 1;
        }
    }

    #[cold]
    fn turn_over(&self, taken: Taken<'_, K, V>, pin: Pin) {
        let mut stock = taken.borrow_mut();
        stock.seal(&pin);
        drop(pin);
        stock.recycle(BATCHES_A_WRITE, &self.depot);
        if stock.backlog() >= LONG_BACKLOG {
            yield_now();
        }
    }

    /// Destroys what idle writers left behind, and returns unused chunks.
    pub fn reclaim(&self) {
        for taken in self.stripes.iter().filter_map(Stripe::try_take) {
            let mut stock = taken.borrow_mut();
            if stock.pressure() > 0 {
                stock.seal(&pin());
            }
            // A grace period is two advances, and each delivers a few signals,
            // other caches' among them.
            let backlog = stock.backlog();
            for _ in 0..backlog + 16 {
                if stock.backlog() == 0 {
                    break;
                }
                pin().advance();
                stock.recycle(usize::MAX, &self.depot);
            }
            // The collector frees its own 2 KiB for each signal a grace period later.
            (0..(backlog - stock.backlog()) / 8).for_each(|_| pin().advance());
            stock.shrink();
            for (slab, shared) in stock.slabs.iter_mut().zip(self.depot.lock().iter_mut()) {
                slab.give_all(shared);
            }
        }
        for (slab, layout) in self.depot.lock().iter_mut().zip(Entry::<K, V>::LAYOUTS) {
            slab.trim(layout);
        }
    }
}

impl<K, V> Drop for Arena<K, V> {
    fn drop(&mut self) {
        // Every stripe first: an entry may lie in a chunk of another stripe.
        for taken in self.stripes.iter().filter_map(Stripe::try_take) {
            // SAFETY: readers borrow the arena, so none is left.
            unsafe { taken.borrow_mut().destroy_all() };
        }
    }
}
