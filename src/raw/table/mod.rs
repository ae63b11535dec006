//! The sharded open-addressing table. It stores the records of loads, and leaves every decision
//! about loading and eviction to its caller.
//!
//! 1. A key's entries form a chain through their state words. The slot holds
//!    the oldest, and the word at the chain's end is the truth.
//! 2. Whoever makes a word terminal sees to it that the slot moves past that
//!    entry. Anyone may help, and the thread whose CAS does it retires the entry.
//! 3. A key is added through the control word of its home bucket, so none is there twice.
//! 4. A resize moves one slot at a time. Whoever meets a moved slot goes on in
//!    the next generation, so it stops neither readers nor writers.

#[cfg(feature = "internals")]
mod check;
mod compact;
mod control;
mod directory;
mod expiry;
mod first_load;
mod generation;
mod ghosts;
mod held;
mod home;
mod lanes;
mod plain;
mod reader;
mod resize;
mod scan;
#[cfg(all(test, not(herdless_loom)))]
mod tests;
mod vacancy;
mod writer;

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use directory::Directory;
pub(crate) use first_load::FirstLease;
use generation::Generation;
pub(crate) use ghosts::GhostSet;
pub(crate) use held::{HeldEntries, HeldEntry};
pub(crate) use home::{Candidate, Home, QuickLookup};
pub(crate) use plain::PlainEntry;
pub(crate) use reader::{Found, Reader};
pub(crate) use scan::Cursor;
pub(crate) use vacancy::{Added, Refusal};
pub(crate) use writer::Writer;

use crate::raw::entry::{ChainStep, Entry, EntryRef, take_record};
use crate::raw::lock::SpinLock;
use crate::raw::reclaim::{Arena, BriefPin, MemoryWait, Pin, RemovalListener, ViewPin};
use crate::runtime::sync::{AtomicPtr, AtomicU64, AtomicUsize, Ordering, thread_local};
use crate::runtime::time::Nanos;
use crate::runtime::util::{Padded, contain_panic};

/// Room for nine entries. The models reach a resize sooner with less.
const FIRST_BUCKETS: usize = if cfg!(herdless_loom) { 1 } else { 2 };

thread_local! {
    /// The id of the last entry that this thread added, or 0 before the first.
    static LAST_ID: Cell<u16> = const { Cell::new(0) };
}

pub(crate) struct Table<K, V> {
    /// The handle of `directory`, which readers use without its lock.
    current: AtomicPtr<*const Generation<K, V>>,
    /// No other table has had this one.
    number: u64,
    is_same_key: fn(&K, &K) -> bool,
    /// How many entries the table is likely to end up with. Relaxed: a hint.
    expected: AtomicUsize,
    arena: Arena<K, V>,
    directory: SpinLock<Directory<K, V>>,
    /// Where the next thread's ids begin. Relaxed, and outside the shim: ids may repeat anyway.
    first_id: std::sync::atomic::AtomicU16,
    /// No later than any group's deadline, so an idle table is skipped in one load.
    earliest: Padded<AtomicU64>,
}

impl<K, V> Table<K, V> {
    pub fn new(cores: usize) -> Self
    where
        K: Eq,
    {
        static TABLES: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
        // Relaxed: the numbers only have to differ.
        let number = TABLES.fetch_add(1, Ordering::Relaxed);
        let first = Generation::new(number, (0, 0), FIRST_BUCKETS, Nanos::MAX);
        let directory = Directory::new(vec![Arc::new(first)]);
        Self {
            current: AtomicPtr::new(directory.handle()),
            number,
            is_same_key: K::eq,
            expected: AtomicUsize::new(usize::MAX),
            arena: Arena::new(cores),
            directory: SpinLock::new(directory),
            first_id: 0.into(),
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
        assert!(found.slot.generation.table == self.number);
    }

    /// Says how many entries the table will hold when full, so that its last
    /// growth fits them closely. Allocates nothing.
    pub fn set_expected_len(&self, entries: usize) {
        self.expected.store(entries, Ordering::Relaxed);
    }

    /// Keeps what waits to be freed in proportion to `capacity`, which is in the unit of the
    /// entries' weights.
    pub fn limit_retired(&self, capacity: u64) {
        self.arena.set_capacity(capacity);
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn new_id(&self) -> u16 {
        /// Odd, and large, so that threads which each add a few keys give them different ids.
        const STRIDE: u16 = 2531;
        let last = match LAST_ID.get() {
            0 => self.first_id.fetch_add(STRIDE, Ordering::Relaxed),
            last => last,
        };
        LAST_ID.set(last.wrapping_add(1));
        last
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
    pub fn read<'g>(&'g self, pin: &'g Pin) -> Reader<'g, K, V> {
        assert!(self.arena.is_pinned_by(pin));
        Reader::new(self, pin)
    }

    /// Runs `write` under a pin. After that pin come the listener and the destructors of older
    /// garbage. It never sleeps.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn write<R>(&self, write: impl FnOnce(Writer<'_, K, V>) -> R) -> R {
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

    /// Frees what no reader can still see, and the chunks that few entries are left in.
    pub fn reclaim(&self) {
        self.arena.reclaim();
        if let Some(compaction) = self.arena.begin_compaction() {
            self.compact(compaction);
            self.arena.reclaim();
        }
    }
}

impl<K, V> Drop for Table<K, V> {
    fn drop(&mut self) {
        for generation in self.directory.get_mut().shards() {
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
