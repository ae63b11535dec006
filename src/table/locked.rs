//! What needs a shard's lock: adding a key, and resizing. No user code runs here.

use std::sync::Arc;

use super::control::LANES;
use super::generation::{Generation, Link};
use super::{Guarded, Writer};
use crate::entry::{Content, EntryRef, Identity};
use crate::reclaim::Retired;
use crate::sync::{MutexGuard, Ordering};
use crate::time::Nanos;

/// How many entries ten buckets hold before the table grows: 60% of the slots.
const ENTRIES_IN_TEN_BUCKETS: usize = LANES * 6;

pub(crate) struct Locked<'g, K, V, L> {
    writer: Writer<'g, K, V, L>,
    hash: u32,
    guard: MutexGuard<'g, Guarded<L>>,
}

/// What a caller knows about a key that its lookup did not find.
///
/// Keys are never compared under the lock, since `Eq` may call the cache. If
/// another entry has the same hash, the caller looks again without the lock, and
/// that answer holds as long as the shard has admitted nothing since.
#[derive(Default)]
pub(crate) struct Absence {
    as_of_admission: Option<u64>,
}

impl<'g, K, V, L> Writer<'g, K, V, L> {
    /// Locks the shard of `hash`.
    #[inline]
    pub fn lock(self, hash: u32) -> Locked<'g, K, V, L> {
        Locked { writer: self, hash, guard: self.table.shard(hash).writes.lock.lock() }
    }

    pub fn try_lock(self, hash: u32) -> Option<Locked<'g, K, V, L>> {
        Some(Locked { writer: self, hash, guard: self.table.shard(hash).writes.lock.try_lock()? })
    }
}

impl<'g, K, V, L> Locked<'g, K, V, L> {
    #[inline(always)]
    pub fn extra(&mut self) -> &mut L {
        &mut self.guard.extra
    }

    #[inline]
    pub fn set_era(&self, era: u16) {
        if self.writer.table.era(self.hash) != era {
            self.writer.table.shard(self.hash).era.store(era, Ordering::Relaxed);
        }
    }

    /// Whether the key is still absent. If not sure, look it up again.
    #[inline]
    pub fn confirm(&self, absence: &mut Absence) -> bool {
        let admissions = Some(self.guard.admissions);
        std::mem::replace(&mut absence.as_of_admission, admissions) == admissions
            || self.writer.find(self.hash, |_| true).is_none()
    }

    /// Adds a key whose absence was confirmed, to be looked at by a sweep at `due`.
    #[inline(always)]
    pub fn admit(
        &mut self,
        key: K,
        content: Content<'_, V>,
        access: u16,
        due: Nanos,
    ) -> EntryRef<'g, K, V> {
        let (writer, hash) = (self.writer, self.hash);
        // Acquire: see `Table::occupied`.
        let occupied = writer.table.shard(hash).writes.occupied.fetch_add(1, Ordering::Acquire) + 1;
        if occupied * 10 > writer.generation(hash).buckets().len() * ENTRIES_IN_TEN_BUCKETS {
            self.grow(occupied);
        }
        self.guard.admissions += 1;
        let id = self.guard.admissions as u16;
        let cell = writer.create(Identity { hash, id, access }, key, content);
        let generation = writer.generation(hash);
        generation.fill(hash, Link::to(cell));
        writer.lower_deadline(generation, hash, due);
        // SAFETY: linked under our pin.
        unsafe { EntryRef::new(cell) }
    }

    /// Doubles, but stops just above the expected size and creeps on from there.
    #[cold]
    fn grow(&mut self, occupied: usize) {
        let expected = self.writer.table.expected.load(Ordering::Relaxed);
        // Shards fill unevenly, by about the square root of their size.
        let ample = expected.saturating_add(expected.isqrt() * 3);
        let entries = if occupied <= ample {
            if occupied * 3 > ample { ample } else { occupied * 2 }
        } else if occupied < ample.saturating_mul(2) {
            occupied + occupied / 4
        } else {
            occupied * 2
        };
        self.resize(entries);
    }

    /// Gives back a table that is mostly empty.
    pub fn shrink(&mut self) {
        let occupied = self.writer.table.occupied(self.hash);
        let buckets = self.writer.generation(self.hash).buckets().len();
        if buckets > 4 && occupied * 10 * 6 < buckets * ENTRIES_IN_TEN_BUCKETS {
            self.resize(occupied * 2);
        }
    }

    /// `entries` is at least the number of occupied slots.
    fn resize(&mut self, entries: usize) {
        let writer = self.writer;
        let shard = writer.table.shard(self.hash);
        // Relaxed: only the holder of the lock changes it.
        let old_owner = shard.current.load(Ordering::Relaxed);
        let old = writer.generation(self.hash);
        let buckets = (entries * 10).div_ceil(ENTRIES_IN_TEN_BUCKETS).max(1);
        // All groups start out due, and the next sweep works out their deadlines.
        let new_owner = Arc::into_raw(Arc::new(Generation::new(buckets, 0))).cast_mut();
        // SAFETY: the count is released only after a later resize and our pin.
        let new = unsafe { &*new_owner };
        // Release: publishes the empty buckets.
        old.next.store(new_owner, Ordering::Release);

        for from in old.all_places() {
            // Frozen in both generations while it is in both, an entry cannot be
            // retired through one while the other still links it.
            let frozen = loop {
                let link = from.slot.load();
                match writer.entry(link) {
                    Some(entry) if from.slot.swing(link, link.frozen()) => {
                        break Some((entry, link));
                    }
                    Some(_) => {}
                    None => break None,
                }
            };
            if let Some((entry, link)) = frozen {
                let to = new.fill(entry.hash(), link.frozen());
                from.slot.swap(Link::MOVED);
                to.slot.swap(link);
                writer.tidy(to);
            }
        }

        // Release: publishes the filled buckets.
        shard.current.store(new_owner, Ordering::Release);
        writer.table.lower_earliest(0);
        // SAFETY: the shard's count, which we have just taken from it.
        writer.stock.borrow_mut().retire_record(unsafe { Retired::new(old_owner) });
        writer.hurry(usize::MAX);
    }
}
