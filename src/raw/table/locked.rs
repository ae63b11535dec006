//! What needs a shard's lock: adding a key, and giving a placeholder its value. No user code
//! runs here.

use std::ops::ControlFlow::Break;
use std::sync::Arc;

use super::generation::SlotValue;
use super::{Found, QuickLookup, Shard, Table, Writer};
use crate::raw::entry::{Content, Entry, EntryRef, Identity};
use crate::runtime::sync::{Mutex, MutexGuard, Ordering, spin_loop};
use crate::runtime::time::Nanos;
use crate::value::flight::Flight;

/// How often to try a shard's lock before yielding: about as long as an admission holds it.
const TRIES: u32 = if cfg!(herdless_loom) { 0 } else { 16 };

/// A writer with the lock of the shard of one hash.
pub(crate) struct Locked<'g, K, V, L> {
    pub(super) writer: Writer<'g, K, V, L>,
    pub(super) hash: u32,
    shard: &'g Shard<L>,
    guard: MutexGuard<'g, L>,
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

impl<K, V, L> Table<K, V, L> {
    /// Adds a placeholder, whose flight `new_flight` makes from a spare one, under the shard's
    /// lock. It gives the key back unless the fingerprints alone show that the key is absent, and the
    /// shard has room. So it reads no entry.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn try_add_placeholder(
        &self,
        hash: u32,
        key: K,
        new_flight: impl FnOnce(Option<Arc<Flight<V>>>) -> Arc<Flight<V>>,
    ) -> Result<Arc<Flight<V>>, K> {
        self.arena.write(
            #[cfg_attr(not(debug_assertions), inline(always))]
            |_, stripe| {
                let shard = self.shard(hash);
                let _lock = shard.lock();
                // SAFETY: only the holder of the lock replaces a generation, or retires it.
                // Relaxed: for the same reason.
                let generation = unsafe { &*self.current(hash).load(Ordering::Relaxed) };
                let may_be_present = generation.probe(hash, |_| Break(())).is_break();
                if may_be_present || shard.occupied() >= generation.room {
                    return Err(key);
                }
                let flight = new_flight(stripe.spare_flight());
                let content = Content::Placeholder(&flight);
                // SAFETY: the stripe is this arena's.
                let cell = unsafe { self.arena.allocate(stripe, content.size()) };
                let identity = Identity { hash, id: shard.count_admission(), access: 0 };
                // SAFETY: a free cell of the content's size, which then holds a new entry. We
                // hold the lock.
                unsafe {
                    Entry::write(cell, identity, key, content);
                    generation.fill(hash, SlotValue::to(cell));
                }
                Ok(flight)
            },
        )
    }
}

impl<L> Shard<L> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn lock(&self) -> MutexGuard<'_, L> {
        self.lock.try_lock().unwrap_or_else(|| spin_then_lock(&self.lock))
    }

    /// For the holder of the lock. Returns the new entry's id.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn count_admission(&self) -> u16 {
        let admissions = self.admissions.load(Ordering::Relaxed) + 1;
        self.admissions.store(admissions, Ordering::Relaxed);
        admissions as u16
    }
}

impl<'g, K, V, L> Writer<'g, K, V, L> {
    /// Locks the shard of `hash`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn lock(self, hash: u32) -> Locked<'g, K, V, L> {
        let shard = self.table.shard(hash);
        Locked { writer: self, hash, shard, guard: shard.lock() }
    }

    pub fn try_lock(self, hash: u32) -> Option<Locked<'g, K, V, L>> {
        let shard = self.table.shard(hash);
        Some(Locked { writer: self, hash, shard, guard: shard.lock.try_lock()? })
    }
}

/// The mutex alone gives up the core after a few pauses, which costs more than the wait.
#[cold]
fn spin_then_lock<T>(lock: &Mutex<T>) -> MutexGuard<'_, T> {
    let after_a_pause = |_| {
        (0..6).for_each(|_| spin_loop());
        lock.try_lock()
    };
    (0..TRIES).find_map(after_a_pause).unwrap_or_else(|| lock.lock())
}

impl<'g, K, V, L> Locked<'g, K, V, L> {
    /// What else the shard keeps under its lock.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn extra(&mut self) -> &mut L {
        &mut self.guard
    }

    /// As [`Table::occupied`](super::Table::occupied).
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn occupied(&self) -> usize {
        self.shard.occupied()
    }

    /// Whether the key is still absent. If not sure, look it up again.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn confirm(&self, absence: &mut Absence) -> bool {
        matches!(self.writer.quick_lookup(self.hash), QuickLookup::Absent)
            || self.confirm_by_search(absence)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn confirm_by_search(&self, absence: &mut Absence) -> bool {
        let admissions = Some(self.shard.admissions.load(Ordering::Relaxed));
        std::mem::replace(&mut absence.as_of_admission, admissions) == admissions
            || !self.writer.holds_hash(self.hash)
    }

    /// Adds a key whose absence was confirmed, to be looked at by a sweep at `due`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn admit(
        &mut self,
        key: K,
        content: Content<'_, V>,
        access: u16,
        due: Nanos,
    ) -> EntryRef<'g, K, V> {
        let (writer, hash) = (self.writer, self.hash);
        let occupied = self.occupied() + 1;
        let mut generation = writer.generation(hash);
        if occupied > generation.room {
            // SAFETY: we hold the lock.
            unsafe { writer.grow(hash, occupied) };
            generation = writer.generation(hash);
        }
        let id = self.shard.count_admission();
        let cell = writer.create(Identity { hash, id, access }, key, content);
        // SAFETY: a new entry with this hash, and we hold the lock.
        unsafe { generation.fill(hash, SlotValue::to(cell)) };
        writer.lower_deadline(generation, hash, due);
        // SAFETY: linked under our pin.
        unsafe { EntryRef::new(cell) }
    }

    /// Writes a placeholder's first value into the entry itself, or gives the value back if
    /// the word has changed. The entry then has no tail, and a sweep looks at it at `due`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn fill(
        &mut self,
        placeholder: Found<'g, K, V>,
        value: V,
        until: Nanos,
        due: Nanos,
    ) -> Result<(), V> {
        let (writer, hash) = (self.writer, self.hash);
        writer.table.assert_owns(placeholder);
        assert!(placeholder.entry().hash() == hash);
        // SAFETY: we hold this table's lock for its hash, and the fill displaces the word.
        unsafe {
            placeholder.live.fill(value, until)?;
            writer.retire_named_by(placeholder.live.word());
        }
        writer.lower_deadline(writer.generation(hash), hash, due);
        Ok(())
    }
}

impl<K, V, L> Writer<'_, K, V, L> {
    #[inline(never)]
    fn holds_hash(self, hash: u32) -> bool {
        self.find(hash, |_| true).is_some()
    }
}
