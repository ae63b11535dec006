//! One array of buckets. A shard has one, and a second while it is resized.

use std::ops::{ControlFlow, Deref, Range};
use std::ptr::{self, NonNull};

use super::control::{AtomicControl, Control, Fingerprint, LANES};
use super::ghosts::GhostSet;
use super::lanes::Lanes;
use crate::raw::entry::Entry;
use crate::raw::lock::LockMode;
use crate::raw::reclaim::Lazy;
use crate::runtime::sync::{AtomicBool, AtomicPtr, AtomicU64, Ordering};
use crate::runtime::time::Nanos;

/// How many entries ten buckets hold before the table grows: 70% of the slots.
pub(super) const ENTRIES_IN_TEN_BUCKETS: usize = LANES * 7;

/// How many buckets share one earliest deadline.
pub(super) const GROUP: usize = 8;

const FROZEN: usize = 1;
const NO_ENTRY: usize = 2;
/// See [`compact`](super::compact) for these two.
const MARKED: usize = 4;
const LEAVING: usize = MARKED | FROZEN;
const EMPTY: usize = NO_ENTRY;
const MOVED: usize = NO_ENTRY | 4;

/// What a slot holds: a link to an entry, which may be frozen, marked or leaving; nothing; or the sign that its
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

    pub fn marked(self) -> Self {
        Self(self.0.map_addr(|address| address | MARKED))
    }

    pub fn leaving(self) -> Self {
        Self(self.0.map_addr(|address| address | LEAVING))
    }

    /// Whether it is marked or leaving. Its entry must then not be touched.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn is_compacting(self) -> bool {
        self.0.addr() & (NO_ENTRY | MARKED) == MARKED
    }

    pub fn is_leaving(self) -> bool {
        self.0.addr() & (NO_ENTRY | LEAVING) == LEAVING
    }

    /// The entry, whatever the link's flags.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn cell(self) -> Option<NonNull<Entry<K, V>>> {
        Self(self.0.map_addr(|address| address & !(FROZEN | MARKED))).unfrozen_cell()
    }

    /// The entry, unless the link has a flag: one test.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn unfrozen_cell(self) -> Option<NonNull<Entry<K, V>>> {
        // SAFETY: a link without flags was made by `to`, from a `NonNull`.
        (self.0.addr() & (FROZEN | MARKED | NO_ENTRY) == 0)
            .then(|| unsafe { NonNull::new_unchecked(self.0) })
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn is_moved(self) -> bool {
        self.0.addr() == MOVED
    }

    pub fn is_empty(self) -> bool {
        self.0.addr() == EMPTY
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
    /// The caller has taken this slot's lane for the hash of `link`, which is to an entry of this
    /// table. Either the link is frozen or the entry is new.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub unsafe fn fill(&self, link: SlotValue<K, V>) {
        self.0.store(link.0, Ordering::Release);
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
    /// is resizing; or what the entry's terminal word leads to, if `from` has no flag; or what a step of
    /// [compaction](super::compact) puts there.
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

impl<K, V> Bucket<K, V> {
    /// False only if `mode` forbids waiting.
    pub fn lock(&self, mode: LockMode) -> bool {
        while !self.control.try_lock() {
            if !mode.wait_until(|| !self.control.load().is_locked()) {
                return false;
            }
        }
        true
    }

    /// Waits until none of these `lanes` is taken but empty, as one is for a moment while its key
    /// is added or removed. False only if `mode` forbids waiting.
    #[inline]
    pub fn settle(&self, lanes: impl Fn(Control) -> Lanes, mode: LockMode) -> bool {
        let is_settled =
            || !lanes(self.control.load()).any(|lane| self.slots[lane].load().is_empty());
        is_settled() || mode.wait_until(is_settled)
    }
}

// What a lookup and an admission read comes first, and fits one line.
#[repr(C, align(64))]
pub(super) struct Generation<K, V> {
    /// Never empty.
    buckets: Box<[Bucket<K, V>]>,
    /// Two to the power of the number of leading bits that the shard's hashes share.
    stretch: u32,
    first_hash: u32,
    /// Names the table: see `Table::assert_owns`.
    pub table: u64,
    /// For each group of buckets, a time no later than the end of any entry
    /// whose home is there. `expiry` says how it is ordered.
    due: Box<[AtomicU64]>,
    /// One set for each bucket. A cache that never evicts has none.
    ghosts: Lazy<Box<[GhostSet]>>,
    /// It is full when the whole table holds this many entries.
    pub grows_at: usize,
    /// Set by the one thread that resizes it, and then for good.
    is_resizing: AtomicBool,
    /// For the lower and the upper half of the hashes. Set before the first slot moves.
    next: [AtomicPtr<Self>; 2],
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
    /// For the hashes that share `depth` leading bits with `first_hash`. Every group starts out `due`.
    pub fn new(table: u64, (first_hash, depth): (u32, u32), buckets: usize, due: Nanos) -> Self {
        assert!((1..=u32::MAX as usize).contains(&buckets));
        let bucket = |_| Bucket {
            control: AtomicControl::new(),
            slots: std::array::from_fn(|_| Slot(AtomicPtr::new(SlotValue::EMPTY.0))),
        };
        let room = buckets * ENTRIES_IN_TEN_BUCKETS / 10;
        // Up to a sixteenth, so that the shards do not all grow at the same moment.
        let stagger = (room as u64 * u64::from(first_hash)) >> 36;
        Self {
            buckets: (0..buckets).map(bucket).collect(),
            stretch: 1 << depth,
            first_hash,
            table,
            due: (0..buckets.div_ceil(GROUP)).map(|_| AtomicU64::new(due)).collect(),
            ghosts: Lazy::default(),
            grows_at: (room - stagger as usize).saturating_mul(1 << depth),
            is_resizing: AtomicBool::new(false),
            next: [(); 2].map(|()| AtomicPtr::new(ptr::null_mut())),
        }
    }

    pub fn depth(&self) -> u32 {
        self.stretch.ilog2()
    }

    pub fn first_hash(&self) -> u32 {
        self.first_hash
    }

    /// The lowest hash whose home is `bucket` or later. Past the last bucket that is the next
    /// shard's first hash, if there is a next.
    pub fn first_hash_of(&self, bucket: usize) -> Option<u32> {
        let offset =
            ((bucket as u64) << (u32::BITS - self.depth())).div_ceil(self.buckets.len() as u64);
        (u64::from(self.first_hash) + offset).try_into().ok()
    }

    /// How many entries it is meant for.
    pub fn room(&self) -> usize {
        self.buckets.len() * ENTRIES_IN_TEN_BUCKETS / 10
    }

    /// Counts the lanes that are taken.
    pub fn occupied(&self) -> usize {
        self.buckets.iter().map(|bucket| bucket.control.load().taken().count()).sum()
    }

    pub fn is_sparse_with(&self, entries: usize) -> bool {
        self.buckets.len() > 2 && entries < self.room() / 6
    }

    /// False if another thread was first. Relaxed, as below: the buckets' locks order the rest.
    pub fn begin_resize(&self) -> bool {
        !self.is_resizing() && !self.is_resizing.swap(true, Ordering::Relaxed)
    }

    pub fn cancel_resize(&self) {
        self.is_resizing.store(false, Ordering::Relaxed);
    }

    pub fn is_resizing(&self) -> bool {
        self.is_resizing.load(Ordering::Relaxed)
    }

    /// One for each group of buckets.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn due(&self) -> &[AtomicU64] {
        &self.due
    }

    /// One set for each bucket.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn ghosts(&self) -> Option<&[GhostSet]> {
        self.ghosts.get().map(|sets| &**sets)
    }

    #[cold]
    pub fn new_ghosts(&self) -> &[GhostSet] {
        self.ghosts.get_or_init(|| vec![GhostSet::default(); self.buckets.len()].into())
    }

    /// Each bucket copies the ghosts of the old one that had most of its hashes, so some are lost.
    pub fn inherit_ghosts(&self, old: &Self) {
        let width = ((1_u64 << (u32::BITS - self.depth())) / self.buckets.len() as u64) as u32;
        if let Some(old_sets) = old.ghosts() {
            let inherit = |bucket| {
                old_sets.get(old.home(self.first_hash_of(bucket)?.saturating_add(width / 2)))
            };
            let sets =
                (0..self.buckets.len()).map(|bucket| inherit(bucket).cloned().unwrap_or_default());
            self.ghosts.get_or_init(|| sets.collect());
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn buckets(&self) -> &[Bucket<K, V>] {
        &self.buckets
    }

    /// Scales the bits after those that name the shard, so any number of buckets works.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn home(&self, hash: u32) -> usize {
        ((u64::from(hash.wrapping_mul(self.stretch)) * self.buckets.len() as u64) >> 32) as usize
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
    pub fn next(&self, hash: u32) -> Option<&Self> {
        let next = &self.next[(hash.wrapping_mul(self.stretch) >> 31) as usize];
        // SAFETY: null, or a generation that is retired after this one is.
        // Acquire pairs with the Release that linked it.
        unsafe { next.load(Ordering::Acquire).as_ref() }
    }

    /// # Safety
    /// Both last for as long as any pin that has seen `self`.
    pub unsafe fn set_next(&self, lower: &Self, upper: &Self) {
        for (next, half) in self.next.iter().zip([lower, upper]) {
            // Release: publishes the empty buckets.
            next.store(ptr::from_ref(half).cast_mut(), Ordering::Release);
        }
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

    /// Every slot that is taken and may hold an entry whose home is one of the buckets `homes`.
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
        std::iter::from_fn(next_bucket).flat_map(|index| {
            let bucket = &self.buckets[index];
            bucket
                .control
                .load()
                .taken()
                .map(|lane| SlotRef { generation: self, slot: &bucket.slots[lane] })
        })
    }

    pub fn all_slots(&self) -> impl Iterator<Item = SlotRef<'_, K, V>> {
        (0..self.buckets.len()).flat_map(|bucket| self.slots(bucket))
    }

    /// Takes the first vacant lane for `hash`, if there is one within so many `buckets`.
    ///
    /// A lane is taken before its slot is filled: a scan, or a lookup that saw the lane's last
    /// fingerprint, may remove the entry and clear the fingerprint as soon as it is linked.
    #[inline]
    pub fn take_slot(&self, hash: u32, buckets: usize) -> Option<SlotRef<'_, K, V>> {
        let (home, mut index) = (self.home(hash), self.home(hash));
        for _ in 0..buckets.min(self.buckets.len()) {
            let bucket = &self.buckets[index];
            if let Some(lane) = bucket.control.take(Fingerprint::of(hash)) {
                self.for_each_passed(home, index, AtomicControl::raise_overflow);
                return Some(SlotRef { generation: self, slot: &bucket.slots[lane] });
            }
            index = self.after(index);
        }
        None
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn for_each_passed(&self, mut from: usize, to: usize, change: fn(&AtomicControl)) {
        while from != to {
            change(&self.buckets[from].control);
            from = self.after(from);
        }
    }
}

impl<K, V> SlotRef<'_, K, V> {
    /// Undoes `take_slot`, for a slot that the caller has just emptied or has never filled.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn vacate(self, hash: u32) {
        let Self { generation, slot } = self;
        let offset = ptr::from_ref(slot).addr() - generation.buckets.as_ptr().addr();
        let index = offset / size_of::<Bucket<K, V>>();
        let bucket = &generation.buckets[index];
        let lane = (ptr::from_ref(slot).addr() - bucket.slots.as_ptr().addr()) / size_of_val(slot);
        bucket.control.clear(lane);
        generation.for_each_passed(generation.home(hash), index, AtomicControl::lower_overflow);
    }
}
