//! The crate's own epoch collector. Being private, it runs no other crate's
//! garbage on our readers.

use std::sync::Arc;

use crate::runtime::sync::{
    AtomicU64, Collector, Guard, LazyLock, LocalHandle, Ordering, thread_local,
};

static COLLECTOR: LazyLock<Collector> = LazyLock::new(Collector::new);

thread_local! {
    static HANDLE: LocalHandle = COLLECTOR.register();
}

/// While this lives, nothing retired after its start is freed.
pub(crate) struct Pin(Guard);

#[inline(always)]
pub(crate) fn pin() -> Pin {
    Pin(HANDLE.try_with(LocalHandle::pin).unwrap_or_else(|_| pin_during_thread_exit()))
}

#[cold]
fn pin_during_thread_exit() -> Guard {
    COLLECTOR.register().pin()
}

impl Pin {
    /// Raises `safe` to `batch` once every pin that exists now has ended.
    pub(super) fn signal_when_safe(&self, safe: Arc<AtomicU64>, batch: u64) {
        // Release: hands the readers' last accesses on to whoever frees the batch.
        // Not `fetch_max`, which ThreadSanitizer does not see.
        let raise = move |last: u64| last.max(batch);
        self.0.defer(move || safe.update(Ordering::Release, Ordering::Relaxed, raise));
        // A thread that then falls idle would strand the signal in its own bag.
        self.advance();
    }

    /// Tries to move the epoch on, and delivers the signals that are due.
    pub(super) fn advance(&self) {
        self.0.flush();
    }
}
