//! The capacity, what is charged against it, and what else evictions share.
//!
//! A change is charged just after the CAS that made it, so a total can be off by
//! one entry for each writer, even below zero. The totals are Relaxed: they
//! publish nothing, and each writer learns its own debt from its own addition.

use super::evict::{EvictionSettings, ExpiredSearch, FallbackSearch};
use crate::runtime::sync::{AtomicBool, AtomicI64, AtomicU64, Mutex, Ordering};
use crate::runtime::util::Padded;

pub(super) struct Budget {
    capacity: AtomicU64,
    weighted: bool,
    used: Padded<Usage>,
    /// The part of the weight that is pinned.
    pinned: AtomicI64,
    /// The cache may be over its capacity with no writer about to evict.
    has_leftover_excess: AtomicBool,
    /// Held for each eviction that no write has caused.
    pub shrinking: Mutex<()>,
    pub expired: ExpiredSearch,
    pub fallbacks: FallbackSearch,
}

struct Usage {
    weight: AtomicI64,
    /// Kept only where it differs from the weight.
    entries: AtomicI64,
}

impl Budget {
    pub fn new<K, V>(settings: &EvictionSettings<K, V>) -> Self {
        let weighted = settings.weigher.is_some();
        let used = Padded(Usage { weight: AtomicI64::new(0), entries: AtomicI64::new(0) });
        let pinned = AtomicI64::new(0);
        let has_leftover_excess = AtomicBool::new(false);
        let (shrinking, expired) = (Mutex::new(()), ExpiredSearch::new());
        Self {
            capacity: AtomicU64::new(0),
            weighted,
            used,
            pinned,
            has_leftover_excess,
            shrinking,
            expired,
            fallbacks: FallbackSearch::new(),
        }
    }

    #[inline]
    pub fn is_weighted(&self) -> bool {
        self.weighted
    }

    #[inline]
    pub fn capacity(&self) -> u64 {
        self.capacity.load(Ordering::Relaxed)
    }

    pub fn set_capacity(&self, capacity: u64) {
        self.capacity.store(capacity, Ordering::Relaxed);
    }

    #[inline]
    pub fn weight(&self) -> i64 {
        self.used.weight.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn entries(&self) -> i64 {
        if self.weighted { self.used.entries.load(Ordering::Relaxed) } else { self.weight() }
    }

    /// How far over capacity the cache would be with `more` weight.
    #[inline]
    pub fn excess_with(&self, more: i64) -> i64 {
        self.beyond_capacity(self.weight() + more)
    }

    /// Whether any more weight would be too much.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn is_full(&self) -> bool {
        u64::try_from(self.weight()).is_ok_and(|weight| weight >= self.capacity())
    }

    /// Charges a change, and returns the part of the excess that it caused.
    #[inline]
    pub fn charge(&self, weight: i64, entries: i64) -> i64 {
        if self.weighted && entries != 0 {
            self.used.entries.fetch_add(entries, Ordering::Relaxed);
        }
        if weight == 0 {
            return 0;
        }
        let total = self.used.weight.fetch_add(weight, Ordering::Relaxed) + weight;
        self.beyond_capacity(total).min(weight)
    }

    pub fn note_leftover_excess(&self) {
        // Release: whoever takes the note sees the excess.
        self.has_leftover_excess.swap(true, Ordering::Release);
    }

    pub fn take_leftover_excess(&self) -> bool {
        self.has_leftover_excess.swap(false, Ordering::Acquire)
    }

    #[cold]
    pub fn charge_pinned(&self, weight: i64) {
        self.pinned.fetch_add(weight, Ordering::Relaxed);
    }

    #[inline]
    pub fn pinned_weight(&self) -> i64 {
        self.pinned.load(Ordering::Relaxed)
    }

    /// The capacity that pinned entries leave for the others. It may be negative.
    #[inline]
    pub fn unpinned_room(&self) -> i64 {
        -self.beyond_capacity(self.pinned_weight())
    }

    #[inline]
    pub fn unpinned_weight(&self) -> i64 {
        self.weight() - self.pinned_weight()
    }

    pub fn is_full_of_pins(&self) -> bool {
        // The pins of a write are charged before its weight, so the last test alone would not do.
        self.pinned_weight() > 0 && self.unpinned_room() <= 0 && self.unpinned_weight() <= 0
    }

    #[inline]
    fn beyond_capacity(&self, weight: i64) -> i64 {
        weight - self.capacity().min(1 << 62) as i64
    }
}
