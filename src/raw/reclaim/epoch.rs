//! One cache's epochs, which tell when no reader can still see what was retired.
//!
//! A thread *pins* by putting the current epoch in a slot. What is retired gets a *stamp*, the
//! epoch at that time, and can be seen only by pins that are no later. So it is *safe* once the
//! epoch has moved on and no slot has so early a one.
//!
//! Three fences make that true. If a reader saw an entry, then its fence came before the one in
//! `stamp`, and so its epoch is at most the stamp. If `advance` moved the epoch past the stamp,
//! then its fence came after both, and so its scan sees the reader's word or a later one.

use std::sync::atomic::compiler_fence;

use super::slots::{Slot, Slots, Taken};
use crate::runtime::sync::{AtomicU64, Ordering, fence, frees_memory};

/// A locked instruction is a full barrier on x86-64, and a fence after it would double a pin's
/// cost. Debug builds, which the tests run, keep to the language's rules there too.
pub(super) const CAS_IS_A_FENCE: bool =
    cfg!(all(target_arch = "x86_64", not(debug_assertions), not(herdless_loom), not(miri)));

/// Every pin reads this line, and only `advance` writes it.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Epochs {
    /// Relaxed: the fences order it.
    current: AtomicU64,
    /// Every stamp below this is safe.
    safe_below: AtomicU64,
}

impl Epochs {
    /// Nothing that is stamped from now on is safe before the slot is unpinned or given back,
    /// if `slots` are among those that `advance` scans.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn pin<'a, T: Default>(&self, slots: &'a Slots<T>) -> Taken<T, &'a Slot<T>> {
        let taken = slots.take(self.current.load(Ordering::Relaxed));
        after_pinning();
        taken
    }

    /// The stamp for what the caller has unlinked, or has seen to be unlinked.
    pub fn stamp(&self) -> u64 {
        fence(Ordering::SeqCst);
        self.current.load(Ordering::Relaxed)
    }

    pub fn safe_below(&self) -> u64 {
        // Acquire: see `raise`.
        self.safe_below.load(Ordering::Acquire)
    }

    /// Starts a new epoch, and finds out what has become safe.
    ///
    /// # Safety
    /// `oldest_pin` scans all the slots that are pinned with these epochs, and returns no more
    /// than the least word. It is given the new epoch.
    pub unsafe fn advance(&self, oldest_pin: impl FnOnce(u64) -> u64) {
        let epoch = self.current.fetch_add(1, Ordering::Relaxed) + 1;
        fence(Ordering::SeqCst);
        raise(&self.safe_below, oldest_pin(epoch).min(epoch));
    }
}

/// Says that the pins before `epoch` have ended. ThreadSanitizer does not see a `fetch_max`.
pub(super) fn raise(passed: &AtomicU64, epoch: u64) {
    // Release: passes the readers' last accesses on to whoever frees.
    let _ = passed.try_update(Ordering::Release, Ordering::Relaxed, |old| Some(old.max(epoch)));
}

/// Keeps the reads of entries after the write of the slot's word.
#[cfg_attr(not(debug_assertions), inline(always))]
fn after_pinning() {
    if CAS_IS_A_FENCE {
        compiler_fence(Ordering::SeqCst);
    } else if frees_memory() {
        fence(Ordering::SeqCst);
    }
}
