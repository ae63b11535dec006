//! Adding a key, so that it is never there twice.
//!
//! Usually the home bucket's control word shows by itself that the key is absent, and one CAS
//! on it takes a lane. Another thread that adds the same key then meets the fingerprint. It locks
//! the home bucket, waits for the lane to be filled, and finds the key. A thread also searches
//! like that if its home bucket is full, has overflowed or has the fingerprint from another key.

use std::mem::ManuallyDrop;
use std::ops::ControlFlow::{Break, Continue};
use std::ptr;

use super::control::{AtomicControl, Fingerprint};
use super::generation::{Generation, SlotRef, SlotValue};
use super::{Found, Home, Writer};
use crate::raw::entry::{Content, Entry, EntryRef, Identity, with_rank};
use crate::raw::lock::LockMode;
use crate::raw::reclaim::prefetch;
use crate::runtime::sync::{Ordering, fence};
use crate::runtime::time::Nanos;

/// With this many full buckets in a row, a shard may hold more than the table was told of.
const LONG_PROBE: usize = 32;

/// Why a key cannot be added.
#[derive(PartialEq)]
pub(crate) enum Refusal {
    /// Look it up again.
    Present,
    /// It would mean waiting, which the [`LockMode`] forbids.
    Busy,
}

/// The right to add one key. Others may be waiting for it, so run no user code meanwhile.
pub(crate) struct Vacancy<'g, K, V> {
    writer: Writer<'g, K, V>,
    hash: u32,
    rank: Option<u8>,
    slot: SlotRef<'g, K, V>,
    home_lock: Option<BucketLock<'g>>,
}

/// An entry that has just been given its key's first value.
pub(crate) struct Added<'g, K, V> {
    pub entry: EntryRef<'g, K, V>,
    pub home: Home<'g, K, V>,
}

/// Keeps out a resize, and every other key of this home.
pub(super) struct BucketLock<'g>(&'g AtomicControl);

impl Drop for BucketLock<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.unlock();
    }
}

impl<'g, K, V> Writer<'g, K, V> {
    /// Makes room for a key that a lookup did not find. It may compare `key` with others of the
    /// same hash, but never under a lock, since `Eq` may call the cache.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn vacancy(self, hash: u32, key: &K, mode: LockMode) -> Result<Vacancy<'g, K, V>, Refusal> {
        let home = self.home(hash);
        // The policy will look there for the new key.
        home.ghosts().inspect(|set| prefetch(ptr::from_ref(*set)));
        let (slot, home_lock) = match home.bucket.control.take_if_absent(Fingerprint::of(hash)) {
            Some(lane) => (home.slot(lane), None),
            None => {
                std::hint::cold_path();
                let (slot, lock) = self.vacancy_by_search(hash, key, mode)?;
                (slot, Some(lock))
            }
        };
        Ok(Vacancy { writer: self, hash, rank: None, slot, home_lock })
    }

    #[inline(never)]
    fn vacancy_by_search(
        self,
        hash: u32,
        key: &K,
        mode: LockMode,
    ) -> Result<(SlotRef<'g, K, V>, BucketLock<'g>), Refusal> {
        // Other keys of this hash, in the order of their slots.
        let mut others = Vec::<Found<'g, K, V>>::new();
        loop {
            let (generation, lock) = self.lock_home(hash, mode).ok_or(Refusal::Busy)?;
            let home = generation.home_bucket(hash);
            if !home.settle(|control| control.matching(Fingerprint::of(hash)), mode) {
                return Err(Refusal::Busy);
            }
            let mut twins = self.twins(generation, hash);
            if !twins.iter().all(|&twin| is_among(twin, &others)) {
                drop(lock);
                if twins.iter().any(|twin| (self.table.is_same_key)(twin.entry().key(), key)) {
                    return Err(Refusal::Present);
                }
                twins.sort_unstable_by_key(slot_address);
                others = twins;
                continue;
            }
            let further = || generation.occupied() < generation.room();
            let slot = generation
                .take_slot(hash, LONG_PROBE)
                .or_else(|| further().then(|| generation.take_slot(hash, usize::MAX))?);
            if let Some(slot) = slot {
                // Does for this slot what the CAS does for the usual one; see `expiry`.
                fence(Ordering::SeqCst);
                return Ok((slot, lock));
            }
            drop(lock);
            if !self.grow(generation, 0, mode)
                && !mode.wait_until(|| !generation.is_resizing() || !self.is_current(generation))
            {
                return Err(Refusal::Busy);
            }
        }
    }

    /// A resize leaves every bucket locked, so the generation is current for as long as the lock.
    pub(super) fn lock_home(
        self,
        hash: u32,
        mode: LockMode,
    ) -> Option<(&'g Generation<K, V>, BucketLock<'g>)> {
        loop {
            let generation = self.generation(hash);
            let control = &generation.home_bucket(hash).control;
            if control.try_lock() {
                return Some((generation, BucketLock(control)));
            }
            if !mode.wait_until(|| !control.load().is_locked() || !self.is_current(generation)) {
                return None;
            }
        }
    }

    /// The live entries with this hash.
    fn twins(self, generation: &'g Generation<K, V>, hash: u32) -> Vec<Found<'g, K, V>> {
        let mut twins = Vec::new();
        let (Continue(()) | Break(())) = generation.probe(hash, |slot| {
            twins.extend(self.resolve(slot).1.filter(|found| found.entry().hash() == hash));
            Continue(())
        });
        twins
    }

    /// Writes a placeholder's first value into the entry itself, or gives the value back if
    /// the word has changed or the entry was added by [`lease`](Self::lease). The entry then has no
    /// tail, and a sweep looks at it at `due`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn fill(
        self,
        placeholder: Found<'g, K, V>,
        value: V,
        until: Nanos,
        due: Nanos,
    ) -> Result<(), V> {
        self.table.assert_owns(placeholder);
        if placeholder.entry().began_unseen() {
            return Err(value);
        }
        let hash = placeholder.entry().hash();
        let Some(_lock) = self.lock_home(hash, LockMode::Wait) else { return Err(value) };
        // SAFETY: we hold the lock of its home, and the fill displaces the word.
        unsafe {
            placeholder.live.fill(value, until)?;
            self.retire_named_by(placeholder.live.word());
        }
        self.ends_sooner(hash, due);
        Ok(())
    }
}

fn slot_address<K, V>(found: &Found<'_, K, V>) -> usize {
    ptr::from_ref(found.slot.slot).addr()
}

/// Whether `twin` is of the same key as one of `others`, though it may have been overwritten.
fn is_among<'g, K, V>(twin: Found<'g, K, V>, others: &[Found<'g, K, V>]) -> bool {
    let latest = |found: Found<'g, K, V>| found.again().map(|found| found.entry().cell());
    let other = others.binary_search_by_key(&slot_address(&twin), slot_address);
    other.is_ok_and(|other| latest(others[other]) == latest(twin))
}

impl<'g, K, V> Vacancy<'g, K, V> {
    /// Has any `rank` put in the new entry's id.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn ranked(mut self, rank: Option<u8>) -> Self {
        self.rank = rank;
        self
    }

    /// Adds the key, to be looked at by a sweep at `due`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn fill(self, key: K, content: Content<'_, V>, access: u16, due: Nanos) -> Added<'g, K, V> {
        let mut this = ManuallyDrop::new(self);
        let (writer, hash, slot, lock) = (this.writer, this.hash, this.slot, this.home_lock.take());
        let identity = Identity { hash, id: with_rank(writer.table.new_id(), this.rank), access };
        let cell: ptr::NonNull<Entry<K, V>> = writer.create(identity, key, content);
        // SAFETY: we took this slot for this hash, and the entry is new.
        unsafe { slot.fill(SlotValue::to(cell)) };
        drop(lock);
        // SAFETY: both were reached under our pin.
        let (entry, home) = unsafe { (EntryRef::new(cell), Home::new(slot.generation, hash)) };
        // Nothing is later, and a placeholder's is known to be this.
        if due != Nanos::MAX {
            writer.lower_deadline(home, due);
        }
        Added { entry, home }
    }
}

impl<K, V> Drop for Vacancy<'_, K, V> {
    #[inline]
    fn drop(&mut self) {
        self.slot.vacate(self.hash);
    }
}
