//! The pins of views, which a user keeps for as long as they like, and even past the cache.
//!
//! They are crossbeam-epoch's, on a collector that only this cache uses. Its handles lie in
//! slots and not in threads, so a thread that has had a view and now sleeps costs nothing. All
//! that is deferred to it is a signal, so a reader runs no destructor.

use std::sync::Arc;

use super::epoch::raise;
use super::slots::{Slot, Slots, Taken};
use crate::runtime::sync::{AtomicU64, Collector, Guard, LocalHandle, Ordering};

/// A deferred function is due two of the collector's epochs on, and a flush moves it on by one.
const FLUSHES_TO_DELIVER: usize = 2;

/// The word of a slot whose handle is pinned. The epoch that counts is the collector's.
const IN_USE: u64 = 0;

#[derive(Default)]
struct Handle(Option<LocalHandle>);

// SAFETY: a handle is not tied to a thread, only unsynchronised. It is used by the holder of its
// slot, whose guard is dropped before the slot is given back.
unsafe impl Send for Handle {}

pub(super) struct Views {
    collector: Collector,
    handles: Slots<Handle>,
    /// The cache's epoch when the last signal was deferred. Relaxed: it only saves work.
    asked: AtomicU64,
    /// The views that were open when this epoch of the cache began have all ended.
    passed: Arc<AtomicU64>,
}

pub(super) struct ViewGuard {
    /// First, so that it is dropped first.
    guard: Guard,
    _slot: Taken<Handle, Arc<Slot<Handle>>>,
}

impl Views {
    pub fn new(cores: usize) -> Self {
        let (asked, passed) = Default::default();
        Self { collector: Collector::new(), handles: Slots::new(cores), asked, passed }
    }

    pub fn pin(&self) -> ViewGuard {
        let mut slot = self.handles.take_owned(IN_USE);
        let guard = slot.0.get_or_insert_with(|| self.collector.register()).pin();
        ViewGuard { guard, _slot: slot }
    }

    /// The latest epoch, up to `epoch`, that no view is older than. The caller has fenced since
    /// `epoch` began, which pairs with the fence in crossbeam's pin.
    pub fn oldest(&self, epoch: u64) -> u64 {
        if self.handles.oldest_pin() != IN_USE {
            return epoch;
        }
        // Acquire: pairs with the signal's Release.
        let passed = || self.passed.load(Ordering::Acquire);
        // One signal at a time, since each takes 2 KiB for as long as a view stays open.
        if self.asked.load(Ordering::Relaxed) <= passed() {
            self.asked.store(epoch, Ordering::Relaxed);
            let (view, passed) = (self.pin(), self.passed.clone());
            view.guard.defer(move || raise(&passed, epoch));
            view.guard.flush();
        }
        for _ in 0..FLUSHES_TO_DELIVER {
            if passed() < epoch {
                self.pin().guard.flush();
            }
        }
        passed()
    }

    pub fn is_open_on_this_thread(&self) -> bool {
        self.handles.is_any_pinned_by_this_thread()
    }

    /// Lets go of the handles that no view is using.
    pub fn close_idle(&self) {
        for mut visit in self.handles.visit() {
            visit.taken.0 = None;
            visit.close();
        }
    }
}
