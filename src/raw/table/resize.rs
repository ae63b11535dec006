//! Moving a shard to a generation of another size, or to two, one slot at a time.
//!
//! No count of a shard's entries is kept, since every writer would have to share it. The caller
//! says how many the whole table holds, and a shard that is fuller than its share shows in its probes.

use std::sync::Arc;

use super::control::Control;
use super::generation::{ENTRIES_IN_TEN_BUCKETS, Generation, SlotRef, SlotValue};
use super::{Reader, Writer};
use crate::raw::lock::LockMode;
use crate::raw::reclaim::{RetiredRecord, prefetch, prefetch_to_write};
use crate::runtime::sync::Ordering;

/// A shard splits instead of growing beyond this many entries, which bounds a resize's time.
/// The models and fuzzers reach a split with few keys.
const LARGEST_SHARD: usize = match () {
    _ if cfg!(herdless_loom) => 12,
    _ if cfg!(fuzzing) => 64,
    _ => 1 << 15,
};
/// Shards this narrow no longer split. An even hash would take 2^35 entries to get there.
const MAX_DEPTH: u32 = if cfg!(any(herdless_loom, fuzzing)) { 3 } else { 20 };
/// How many slots ahead entries are prefetched.
const LOOKAHEAD: usize = 16;

impl<'g, K, V> Reader<'g, K, V> {
    /// A hash of each shard that would be mostly empty with its share of `len`.
    pub fn sparse_shards(self, len: usize) -> Vec<u32> {
        let is_sparse = |shard: &&Generation<K, V>| shard.is_sparse_with(len >> shard.depth());
        self.shards().filter(is_sparse).map(Generation::first_hash).collect()
    }
}

impl<'g, K, V> Writer<'g, K, V> {
    /// Grows the shard of `hash` if it is too small for its share of `len`, unless another thread
    /// is at it. No lock may be held.
    #[inline]
    pub fn reserve(self, hash: u32, len: usize, mode: LockMode) {
        let generation = self.generation(hash);
        if len > generation.grows_at {
            self.grow(generation, len >> generation.depth(), mode);
        }
    }

    /// As `reserve` and `shrink`, for a table that has turned out to be full with about `len`.
    #[inline]
    pub fn fit_full(self, hash: u32, len: usize, mode: LockMode) {
        let generation = self.generation(hash);
        if len + len / 5 > generation.grows_at {
            self.resize(
                generation,
                |occupied| ample(occupied.max(len >> generation.depth())),
                mode,
            );
        }
        self.shrink(hash, len, mode);
    }

    /// Makes the shard of `hash` smaller, if it is mostly empty and would be with its share of
    /// `len`. No lock may be held.
    #[inline]
    pub fn shrink(self, hash: u32, len: usize, mode: LockMode) {
        let old = self.generation(hash);
        let share = len >> old.depth();
        if old.is_sparse_with(share) && old.is_sparse_with(old.occupied()) {
            self.resize(old, |occupied| occupied.max(share) * 2, mode);
        }
    }

    /// Grows by half: while most lookups hit, a dense table that stays in the
    /// processor's caches matters more than short probes. A full cache sees many
    /// misses, so the growth that reaches the expected size leaves half the slots free.
    #[cold]
    pub(super) fn grow(self, old: &'g Generation<K, V>, share: usize, mode: LockMode) -> bool {
        let expected = self.table.expected.load(Ordering::Relaxed) >> old.depth();
        let room = |occupied: usize| {
            let needed = occupied.max(share).max(old.room() + 1);
            let ample = ample(expected);
            let room = needed + needed / 2;
            let is_last = needed + needed / 8 < ample && room >= expected - expected / 16;
            if is_last { ample } else { room }
        };
        self.resize(old, room, mode)
    }

    /// `room` says how many entries to make room for, given how many there are. False if another
    /// thread is resizing this generation or has done so, or if `mode` forbade a wait.
    fn resize(
        self,
        old: &'g Generation<K, V>,
        room: impl FnOnce(usize) -> usize,
        mode: LockMode,
    ) -> bool {
        if !old.begin_resize() {
            return false;
        }
        // Once a slot has moved there is no way back, so a thread that cannot wait locks it now.
        let early = (mode == LockMode::Try).then(|| self.table.directory.try_lock());
        if matches!(early, Some(None)) || !close(old, mode) {
            old.cancel_resize();
            return false;
        }

        let entries = self.entries(old);
        let new = successors(old, &entries, room(entries.len()));
        // SAFETY: we are the resizer. The directory will own them, and is retired after `old` is.
        unsafe { old.set_next(&new[0], &new[new.len() - 1]) };
        for (index, &(from, hash)) in entries.iter().enumerate() {
            if let Some(cell) = entries.get(index + LOOKAHEAD).and_then(|(it, _)| it.load().cell())
            {
                prefetch(cell.as_ptr());
                prefetch_to_write(entries[index + LOOKAHEAD].0.slot);
            }
            // SAFETY: we have closed `old` and given it successors.
            unsafe { self.move_slot(from, hash) };
        }

        let mut directory = (early.flatten().or_else(|| self.table.directory.lock(LockMode::Wait)))
            .expect("it may wait");
        let next = directory.replacing(old, &new);
        // Release: publishes the index and the filled buckets.
        self.table.current.store(next.handle(), Ordering::Release);
        let last = std::mem::replace(&mut *directory, next);
        drop(directory);
        self.table.lower_earliest(0);
        // SAFETY: a directory is `Send`, and its drop touches no key or value.
        let retired = unsafe { RetiredRecord::new(Arc::new(last)) };
        self.stripe.retire_record(retired, old.buckets().len());
        true
    }

    /// The slots that link an entry, each with its hash.
    fn entries(self, closed: &'g Generation<K, V>) -> Vec<(SlotRef<'g, K, V>, u32)> {
        let mut entries = Vec::with_capacity(closed.room());
        let mut ahead = closed.all_slots().skip(2 * LOOKAHEAD);
        for slot in closed.all_slots() {
            // Entries lie all over memory.
            if let Some(cell) = ahead.next().and_then(|slot| slot.load().cell()) {
                prefetch(cell.as_ptr());
            }
            entries.extend(self.load(slot).1.map(|entry| (slot, entry.hash())));
        }
        entries
    }

    /// # Safety
    /// The caller has closed the slot's generation, which is this table's, and set its successors.
    /// The slot's entry, if it still has one, has this hash.
    unsafe fn move_slot(self, from: SlotRef<'g, K, V>, hash: u32) {
        // Frozen in both generations while it is in both, an entry cannot be
        // retired through one while the other still links it.
        let link = loop {
            let (link, Some(_)) = self.load(from) else { return };
            // SAFETY: we are resizing.
            if unsafe { from.swing(link, link.frozen()) } {
                break link;
            }
        };
        let to = from.generation.next(hash).and_then(|next| next.take_slot(hash, usize::MAX));
        let to = to.expect("a successor has room for all its entries");
        // SAFETY: both slots are this table's, and the new link thaws only after the old one has gone.
        unsafe {
            to.fill(link.frozen());
            from.swap(SlotValue::MOVED);
            to.swap(link);
            self.help_unlink(to);
        }
    }
}

/// Room for so many `entries` with over half the slots free. Small shards fill unevenly, and more
/// room costs them little.
fn ample(entries: usize) -> usize {
    entries.saturating_add((entries.isqrt() * 3).max(entries / 2).max(entries.min(1024)) + 1)
}

/// Locks every bucket for good, and waits for the keys that are being added. If `mode` forbids a
/// wait, it unlocks them again.
fn close<K, V>(generation: &Generation<K, V>, mode: LockMode) -> bool {
    let buckets = generation.buckets();
    let locked = buckets.iter().take_while(|bucket| bucket.lock(mode)).count();
    let is_closed =
        locked == buckets.len() && buckets.iter().all(|bucket| bucket.settle(Control::taken, mode));
    if !is_closed {
        buckets[..locked].iter().for_each(|bucket| bucket.control.unlock());
    }
    is_closed
}

/// One generation with `room`, or two that share it. However uneven the hashes, each has a
/// vacant slot beside its part of `entries`.
fn successors<K, V>(
    old: &Generation<K, V>,
    entries: &[(SlotRef<'_, K, V>, u32)],
    room: usize,
) -> Vec<Arc<Generation<K, V>>> {
    let splits = u32::from(room > LARGEST_SHARD && old.depth() < MAX_DEPTH);
    let (depth, mut new) = (old.depth() + splits, Vec::new());
    for part in 0..1_u64 << splits {
        let first = old.first_hash() + (part << (u32::BITS - depth)) as u32;
        let is_inside = |hash: u32| u64::from(hash ^ first) >> (u32::BITS - depth) == 0;
        let held = entries.iter().filter(|(_, hash)| is_inside(*hash)).count();
        let buckets =
            ((room >> splits).max(held + held / 8 + 1) * 10).div_ceil(ENTRIES_IN_TEN_BUCKETS);
        // All groups start out due, and the next sweep works out their deadlines.
        let generation = Generation::new(old.table, (first, depth), buckets, 0);
        generation.inherit_ghosts(old);
        new.push(Arc::new(generation));
    }
    new
}
