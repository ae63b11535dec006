//! One array of buckets. A shard has one, and a second while it is resized.

use std::ops::{ControlFlow, Deref, Range};
use std::ptr::{self, NonNull};

use super::control::{AtomicControl, Fingerprint, LANES};
use crate::raw::entry::Entry;
use crate::runtime::sync::{AtomicPtr, AtomicU16, AtomicU64, Ordering};
use crate::runtime::time::Nanos;

/// How many entries ten buckets hold before the table grows: 70% of the slots.
pub(super) const ENTRIES_IN_TEN_BUCKETS: usize = LANES * 7;

/// How many buckets share one earliest deadline.
pub(super) const GROUP: usize = 8;

const FROZEN: usize = 1;
const NO_ENTRY: usize = 2;
const EMPTY: usize = NO_ENTRY;
const MOVED: usize = NO_ENTRY | 4;

/// What a slot holds: a link to an entry, a frozen link, nothing, or the mark that its
/// entry has moved to the next generation.
pub(super) struct SlotValue<K, V>(*mut Entry<K, V>);

impl<K, V> Clone for SlotValue<K, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K, V> Copy for SlotValue<K, V> {}

impl<K, V> SlotValue<K, V> {
    pub const EMPTY: Self = Self(ptr::without_provenance_mut(EMPTY));
    pub const MOVED: Self = Self(ptr::without_provenance_mut(MOVED));

    /// # Safety
    /// `cell` holds an entry, so it is aligned and no bit of its address reads as a flag.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub unsafe fn to(cell: NonNull<Entry<K, V>>) -> Self {
        Self(cell.as_ptr())
    }

    /// The same entry, which only the resizing thread may now unlink.
    pub fn frozen(self) -> Self {
        Self(self.0.map_addr(|address| address | FROZEN))
    }

    /// The entry, frozen or not.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn cell(self) -> Option<NonNull<Entry<K, V>>> {
        Self(self.0.map_addr(|address| address & !FROZEN)).unfrozen_cell()
    }

    /// The entry, unless it is frozen: one test.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn unfrozen_cell(self) -> Option<NonNull<Entry<K, V>>> {
        // SAFETY: a link without flags was made by `to`, from a `NonNull`.
        (self.0.addr() & (FROZEN | NO_ENTRY) == 0)
            .then(|| unsafe { NonNull::new_unchecked(self.0) })
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn is_moved(self) -> bool {
        self.0.addr() == MOVED
    }
}

/// Every access is Acquire, Release or both: a link publishes its entry, and
/// `MOVED` publishes the entry's slot in the next generation.
pub(super) struct Slot<K, V>(AtomicPtr<Entry<K, V>>);

impl<K, V> Slot<K, V> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn load(&self) -> SlotValue<K, V> {
        SlotValue(self.0.load(Ordering::Acquire))
    }

    /// # Safety
    /// The caller is resizing, and has frozen this slot. Afterwards no entry has two links that
    /// are not frozen.
    pub unsafe fn swap(&self, link: SlotValue<K, V>) {
        self.0.swap(link.0, Ordering::AcqRel);
    }

    /// A compare-and-swap.
    ///
    /// # Safety
    /// `from` links an entry, and `to` is one of: the same link; that link frozen, if the caller
    /// is resizing; or what the entry's terminal word leads to, if `from` is not frozen.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub unsafe fn swing(&self, from: SlotValue<K, V>, to: SlotValue<K, V>) -> bool {
        self.0.compare_exchange(from.0, to.0, Ordering::AcqRel, Ordering::Acquire).is_ok()
    }
}

#[repr(C, align(64))]
pub(super) struct Bucket<K, V> {
    pub control: AtomicControl,
    pub slots: [Slot<K, V>; LANES],
}

#[repr(align(64))]
pub(super) struct Generation<K, V> {
    /// Never empty.
    buckets: Box<[Bucket<K, V>]>,
    /// The shard's era, kept on a line that hits load anyway. Relaxed: an old
    /// one costs only accuracy.
    pub era: AtomicU16,
    /// How many entries it takes. None for the one that empty shards share.
    pub room: usize,
    /// Names the table: see `Table::assert_owns`.
    pub table: usize,
    /// For each group of buckets, a time no later than the end of any entry
    /// whose home is there. Ordered by the fences and the lock in `expiry`.
    pub due: Box<[AtomicU64]>,
    /// Set before the first slot moves.
    pub next: AtomicPtr<Self>,
}

/// Where a generation's buckets lie, good only for prefetching. Relaxed, and
/// outside the shim: a torn or outdated hint fetches a useless line.
#[derive(Default)]
pub(super) struct Hint {
    first: std::sync::atomic::AtomicUsize,
    buckets: std::sync::atomic::AtomicU64,
}

impl Hint {
    pub fn point_at<K, V>(&self, generation: &Generation<K, V>) {
        self.first.store(generation.buckets.as_ptr().addr(), Ordering::Relaxed);
        self.buckets.store(generation.buckets.len() as u64, Ordering::Relaxed);
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn home_bucket(&self, hash: u32) -> *const () {
        let home = (u64::from(hash) * self.buckets.load(Ordering::Relaxed)) >> 32;
        let first = ptr::without_provenance::<Bucket<(), ()>>(self.first.load(Ordering::Relaxed));
        first.wrapping_add(home as usize).cast()
    }
}

/// One slot of one generation.
pub(super) struct SlotRef<'g, K, V> {
    pub generation: &'g Generation<K, V>,
    pub slot: &'g Slot<K, V>,
}

impl<K, V> Clone for SlotRef<'_, K, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K, V> Copy for SlotRef<'_, K, V> {}

impl<K, V> Deref for SlotRef<'_, K, V> {
    type Target = Slot<K, V>;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn deref(&self) -> &Self::Target {
        self.slot
    }
}

impl<K, V> Generation<K, V> {
    /// Every group starts out `due`.
    pub fn new(table: usize, buckets: usize, due: Nanos, era: u16) -> Self {
        assert!((1..=u32::MAX as usize).contains(&buckets));
        let bucket = |_| Bucket {
            control: AtomicControl::new(),
            slots: std::array::from_fn(|_| Slot(AtomicPtr::new(SlotValue::EMPTY.0))),
        };
        Self {
            buckets: (0..buckets).map(bucket).collect(),
            era: AtomicU16::new(era),
            room: buckets * ENTRIES_IN_TEN_BUCKETS / 10,
            table,
            due: (0..buckets.div_ceil(GROUP)).map(|_| AtomicU64::new(due)).collect(),
            next: AtomicPtr::new(ptr::null_mut()),
        }
    }

    /// The first generation of a table's shards. Several share one that has no room, so that
    /// each allocates only when it is used.
    pub fn first(table: usize, shards: usize) -> Self {
        let first = Self::new(table, 1, Nanos::MAX, 0);
        Self { room: if shards == 1 { first.room } else { 0 }, ..first }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn buckets(&self) -> &[Bucket<K, V>] {
        &self.buckets
    }

    /// Scales the hash's top bits, so any number of buckets works.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn home(&self, hash: u32) -> usize {
        ((u64::from(hash) * self.buckets.len() as u64) >> 32) as usize
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn home_bucket(&self, hash: u32) -> &Bucket<K, V> {
        // SAFETY: the hash is below 2^32 and the length is not zero, so the
        // scaled index is below the length.
        unsafe { self.buckets.get_unchecked(self.home(hash)) }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn after(&self, index: usize) -> usize {
        if index + 1 == self.buckets.len() { 0 } else { index + 1 }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn next(&self) -> Option<&Self> {
        // SAFETY: null, or a generation that is retired after this one is.
        // Acquire pairs with the Release that linked it.
        unsafe { self.next.load(Ordering::Acquire).as_ref() }
    }

    /// Shows `visit` each slot that may hold `hash`, until it breaks.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn probe<'g, B>(
        &'g self,
        hash: u32,
        mut visit: impl FnMut(SlotRef<'g, K, V>) -> ControlFlow<B>,
    ) -> ControlFlow<B> {
        let (home, fingerprint) = (self.home(hash), Fingerprint::of(hash));
        let (mut index, mut bucket) = (home, self.home_bucket(hash));
        loop {
            let control = bucket.control.load();
            for lane in control.matching(fingerprint) {
                visit(SlotRef { generation: self, slot: &bucket.slots[lane] })?;
            }
            if !control.has_overflowed() {
                return ControlFlow::Continue(());
            }
            index = self.after(index);
            if index == home {
                return ControlFlow::Continue(());
            }
            bucket = &self.buckets[index];
        }
    }

    pub fn slots(&self, bucket: usize) -> impl Iterator<Item = SlotRef<'_, K, V>> {
        self.buckets[bucket].slots.iter().map(|slot| SlotRef { generation: self, slot })
    }

    /// Every slot that may hold an entry whose home is one of the buckets `homes`.
    pub fn slots_for(&self, homes: Range<usize>) -> impl Iterator<Item = SlotRef<'_, K, V>> {
        let (mut index, mut seen) = (homes.start, 0);
        let next_bucket = move || {
            if seen > 0 {
                let goes_on =
                    seen < homes.len() || self.buckets[index].control.load().has_overflowed();
                if seen == self.buckets.len() || !goes_on {
                    return None;
                }
                index = self.after(index);
            }
            seen += 1;
            Some(index)
        };
        std::iter::from_fn(next_bucket).flat_map(|bucket| self.slots(bucket))
    }

    pub fn all_slots(&self) -> impl Iterator<Item = SlotRef<'_, K, V>> {
        (0..self.buckets.len()).flat_map(|bucket| self.slots(bucket))
    }

    /// Fills the first vacant slot for `hash`. The caller has made sure that there is one.
    ///
    /// # Safety
    /// The caller holds the shard's lock. `link` is to an entry of this table with this hash,
    /// and either it is frozen or the entry is new.
    #[inline]
    pub unsafe fn fill(&self, hash: u32, link: SlotValue<K, V>) -> SlotRef<'_, K, V> {
        let (mut index, mut bucket) = (self.home(hash), self.home_bucket(hash));
        loop {
            if let Some(lane) = bucket.control.load().first_vacant() {
                // The fingerprint first: a scan, or a lookup that saw the lane's last
                // fingerprint, may remove the entry and clear the fingerprint as soon as it is linked.
                bucket.control.set(lane, Fingerprint::of(hash));
                bucket.slots[lane].0.store(link.0, Ordering::Release);
                return SlotRef { generation: self, slot: &bucket.slots[lane] };
            }
            bucket.control.raise_overflow();
            index = self.after(index);
            bucket = &self.buckets[index];
        }
    }
}

impl<K, V> SlotRef<'_, K, V> {
    /// Undoes `fill` for a slot that the caller has just emptied.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn vacate(self, hash: u32) {
        let Self { generation, slot } = self;
        let offset = ptr::from_ref(slot).addr() - generation.buckets.as_ptr().addr();
        let index = offset / size_of::<Bucket<K, V>>();
        let bucket = &generation.buckets[index];
        let lane = (ptr::from_ref(slot).addr() - bucket.slots.as_ptr().addr()) / size_of_val(slot);
        bucket.control.clear(lane);
        let mut passed = generation.home(hash);
        while passed != index {
            generation.buckets[passed].control.lower_overflow();
            passed = generation.after(passed);
        }
    }
}
