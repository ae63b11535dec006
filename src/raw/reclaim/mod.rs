//! Memory for entries: where it comes from, and when it may be used again.
//!
//! A writer *retires* an entry that it has unlinked into the open batch of its stripe. A full
//! batch is *sealed*, and destroyed after a grace period, except for the entries that user code
//! still *holds*. The sealed batches of a cache are its *backlog*.
//!
//! Pins and epochs belong to one cache, so nothing that happens in one holds back another's
//! memory. The cache owns the batches, so destructors run on writers or the upkeep, never on a
//! reader, and never after the cache.

mod arena;
mod backlog;
mod batch;
mod callback;
mod epoch;
mod hold;
mod lazy_array;
mod notice;
mod slab;
mod slots;
mod stripe;
mod views;

pub(super) use arena::{Arena, Compaction};
pub(crate) use arena::{BriefPin, MemoryWait, Pin, ViewPin};
pub(super) use batch::RetiredRecord;
pub(super) use hold::EntryHold;
pub(super) use lazy_array::Lazy;
pub(crate) use lazy_array::LazyArray;
pub(crate) use notice::RemovalListener;
pub(super) use notice::RemovalNotice;
pub(super) use stripe::StripeRef;

/// Asks the processor to fetch the line at `address`, which need not be valid.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 has SSE.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// As [`prefetch`], but takes the line from other cores at once. A load and then
/// a CAS would make that journey twice.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) fn prefetch_to_write<T>(address: *const T) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: a prefetch changes nothing that a program can see, and never faults.
    // The intrinsic would give a plain prefetch unless built for a named processor.
    unsafe {
        std::arch::asm!(
            "prefetchw [{}]",
            in(reg) address.addr(),
            options(nomem, nostack, preserves_flags),
        );
    }
    #[cfg(not(all(target_arch = "x86_64", not(miri))))]
    let _ = address;
}
