//! The sharded open-addressing table. It stores the records of loads, and leaves every decision
//! about loading and eviction to its caller.
//!
//! 1. A key's entries form a chain through their state words. The slot holds
//!    the oldest, and the word at the chain's end is the truth.
//! 2. Whoever makes a word terminal sees to it that the slot moves past that
//!    entry. Anyone may help, and the thread whose CAS does it retires the entry.
//! 3. Only the holder of a shard's lock fills a slot, so no key is there twice.
//! 4. A resize moves one slot at a time. Whoever meets a moved slot goes on in
//!    the next generation, so it stops neither readers nor writers.

#[cfg(feature = "internals")]
mod check;
mod control;
mod expiry;
mod generation;
mod held;
mod lanes;
mod locked;
mod reader;
mod resize;
mod scan;
#[cfg(all(test, not(herdless_loom)))]
mod tests;
mod writer;

use std::ptr::{self, null_mut};
use std::sync::Arc;
use std::time::Duration;

use generation::{Generation, Hint};
pub(crate) use held::{HeldEntries, HeldEntry};
pub(crate) use locked::{Absence, Locked};
pub(crate) use reader::{Candidate, Found, QuickLookup, Reader};
pub(crate) use scan::Cursor;
pub(crate) use writer::Writer;

use crate::raw::entry::{ChainStep, Entry, EntryRef, take_record};
use crate::raw::reclaim::{
    Arena, BriefPin, MemoryWait, Pin, RemovalListener, ViewPin, prefetch_to_write,
};
use crate::runtime::sync::{AtomicPtr, AtomicU64, AtomicUsize, Mutex, Ordering};
use crate::runtime::time::Nanos;
use crate::runtime::util::{Padded, contain_panic};

/// The low bits of a hash, which pick the shard.
const SHARD_BITS: u32 = 6;
pub(crate) const MAX_SHARDS: usize = if cfg!(herdless_loom) { 8 } else { 1 << SHARD_BITS };

/// `L` is what else each shard keeps under its lock.
pub(crate) struct Table<K, V, L> {
    /// Each shard's generation, of whose `Arc` it owns one count; then nulls.
    /// Kept inline and together, which saves a hit a dependent load.
    current: [AtomicPtr<Generation<K, V>>; MAX_SHARDS],
    /// Where each of those has its buckets.
    hints: [Hint; MAX_SHARDS],
    /// A power of two of them.
    shards: Box<[Shard<L>]>,
    /// One less than their number.
    shard_mask: u32,
    /// How many entries a shard is likely to end up with. Relaxed: a hint.
    expected: AtomicUsize,
    arena: Arena<K, V>,
    /// No later than any group's deadline, so an idle table is skipped in one load.
    earliest: Padded<AtomicU64>,
}

/// What only writers touch. Aligned as `Padded` is.
#[repr(C, align(128))]
struct Shard<L> {
    /// Slots filled so far. Relaxed: written under the lock, before the slot is.
    admissions: AtomicU64,
    /// Slots emptied so far, each counted after its fingerprint is cleared.
    departures: AtomicU64,
    lock: Mutex<L>,
}

impl<L> Shard<L> {
    /// Under the lock, never less than the number of fingerprints set in the current generation.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn occupied(&self) -> usize {
        // Acquire: a departure comes with its cleared fingerprint, and with its admission.
        let departures = self.departures.load(Ordering::Acquire);
        (self.admissions.load(Ordering::Relaxed) - departures) as usize
    }
}

impl<K, V, L> Table<K, V, L> {
    pub fn new(shards: usize, cores: usize, mut extra: impl FnMut() -> L) -> Self {
        assert!(shards.is_power_of_two() && shards <= MAX_SHARDS);
        let shard = |_| Shard {
            admissions: AtomicU64::new(0),
            departures: AtomicU64::new(0),
            lock: Mutex::new(extra()),
        };
        let (count, shards) = (shards, (0..shards).map(shard).collect::<Box<[_]>>());
        let first = Arc::new(Generation::first(shards.as_ptr().addr(), count));
        let share = || Arc::into_raw(first.clone()).cast_mut();
        let current = |shard| AtomicPtr::new(if shard < count { share() } else { null_mut() });
        Self {
            current: std::array::from_fn(current),
            hints: std::array::from_fn(|_| Hint::default()),
            shards,
            shard_mask: count as u32 - 1,
            expected: AtomicUsize::new(usize::MAX),
            arena: Arena::new(cores),
            earliest: Padded(AtomicU64::new(Nanos::MAX)),
        }
    }

    /// Sets who is told of the removals that a [`Writer`] reports.
    pub fn with_listener(mut self, listener: Option<RemovalListener<K, V>>) -> Self {
        self.arena.listener = listener;
        self
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn listener(&self) -> Option<&RemovalListener<K, V>> {
        self.arena.listener.as_ref()
    }

    /// A change through another table's entry would link memory that this table frees.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn assert_owns(&self, found: Found<'_, K, V>) {
        // No other living table has its shards at this address.
        assert!(found.slot.generation.table == self.shards.as_ptr().addr());
    }

    /// Says how many entries the table will hold when full, so that its last
    /// growth fits them closely. Allocates nothing.
    pub fn set_expected_len(&self, entries: usize) {
        self.expected.store(entries / self.shards.len(), Ordering::Relaxed);
    }

    /// Keeps what waits to be freed in proportion to `capacity`, which is in the unit of the
    /// entries' weights.
    pub fn limit_retired(&self, capacity: u64) {
        self.arena.set_capacity(capacity);
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn shard_count(&self) -> usize {
        self.shards.len()
    }

    /// Shards are named by hash; the hashes `0..shard_count()` name each once.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn shard(&self, hash: u32) -> &Shard<L> {
        // SAFETY: the mask is below the length.
        unsafe { self.shards.get_unchecked((hash & self.shard_mask) as usize) }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn current(&self, hash: u32) -> &AtomicPtr<Generation<K, V>> {
        // SAFETY: the mask is below the number of shards, which `new` checked.
        unsafe { self.current.get_unchecked((hash & self.shard_mask) as usize) }
    }

    /// About how many entries and placeholders the shard of `hash` holds.
    #[inline]
    pub fn occupied(&self, hash: u32) -> usize {
        self.shard(hash).occupied()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn hint(&self, hash: u32) -> &Hint {
        &self.hints[(hash & self.shard_mask) as usize % MAX_SHARDS]
    }

    /// Starts to fetch the home bucket of `hash`. Needs no pin, so it can overlap one.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn prefetch_before_pin(&self, hash: u32) {
        prefetch_to_write(self.hint(hash).home_bucket(hash));
    }

    /// Starts to fetch the lock of the shard of `hash`, and what lies beside it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn prefetch_lock(&self, hash: u32) {
        let lines = ptr::from_ref(self.shard(hash)).cast::<[u8; 64]>();
        prefetch_to_write(lines);
        prefetch_to_write(lines.wrapping_add(1));
    }

    /// Looks at what a shard keeps under its lock.
    pub fn inspect<R>(&self, hash: u32, look: impl FnOnce(&L) -> R) -> R {
        look(&self.shard(hash).lock.lock())
    }

    /// The pin of one call. It concerns only this table.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn pin(&self) -> BriefPin<'_> {
        self.arena.pin()
    }

    /// As `pin`, for one that a user keeps.
    #[inline]
    pub fn pin_view(&self) -> ViewPin<'_> {
        self.arena.pin_view()
    }

    /// # Panics
    /// If `pin` is of another table.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn read<'g>(&'g self, pin: &'g Pin) -> Reader<'g, K, V, L> {
        assert!(self.arena.is_pinned_by(pin));
        Reader::new(self, pin)
    }

    /// Runs `write` under a pin. After that pin come the listener and the destructors of older
    /// garbage. It never sleeps.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn write<R>(&self, write: impl FnOnce(Writer<'_, K, V, L>) -> R) -> R {
        self.arena.write(
            #[cfg_attr(not(debug_assertions), inline(always))]
            // SAFETY: the stripe is of this table's arena.
            |pin, stripe| write(unsafe { Writer::new(Reader::new(self, pin), stripe) }),
        )
    }

    /// Whether so much waits to be freed that a call that adds a value should ask `next_pause`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn is_over_memory_limit(&self) -> bool {
        self.arena.is_over_limit()
    }

    /// How long such a call should sleep or yield before it asks again. `None` if it may go on.
    pub fn next_pause(&self, wait: &mut MemoryWait) -> Option<Duration> {
        self.arena.next_pause(wait)
    }

    /// Frees what no reader can still see.
    pub fn reclaim(&self) {
        self.arena.reclaim();
    }
}

impl<K, V, L> Drop for Table<K, V, L> {
    fn drop(&mut self) {
        for current in &self.current[..self.shards.len()] {
            // SAFETY: the shard owns this count. Relaxed: `&mut self` is exclusive.
            let generation = unsafe { Arc::from_raw(current.load(Ordering::Relaxed)) };
            for slot in generation.all_slots() {
                let mut next = slot.load().cell();
                while let Some(cell) = next.take() {
                    // SAFETY: linked entries are not retired, each is linked
                    // once, and no reader is left.
                    unsafe {
                        match EntryRef::new(cell).step() {
                            ChainStep::Live(live) if live.word().until().is_none() => {
                                contain_panic(|| drop(take_record::<V>(live.word())));
                            }
                            ChainStep::Replaced(successor) => next = Some(successor.cell()),
                            ChainStep::Live(_) | ChainStep::Removed => {}
                        }
                        Entry::destroy(cell);
                    }
                }
            }
        }
    }
}
