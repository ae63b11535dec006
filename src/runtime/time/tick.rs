//! The time that a hit reads, in one load.

use super::Nanos;
use crate::runtime::sync::{AtomicU64, Ordering};
use crate::runtime::util::Padded;

/// A tick that makes no entry look fresh, which sends the reader to `Clock::now`.
pub(crate) const NO_TICK: Nanos = i64::MAX as Nanos;

/// Never more than [`NO_TICK`]. Unsafe code in `raw` relies on that, so every write is in this file.
///
/// Relaxed throughout: a time publishes nothing else.
pub(super) struct Tick(Padded<AtomicU64>);

impl Tick {
    pub fn new(time: Nanos) -> Self {
        Self(Padded(AtomicU64::new(time.min(NO_TICK))))
    }

    #[inline]
    pub fn get(&self) -> Nanos {
        self.0.load(Ordering::Relaxed)
    }

    pub fn set(&self, time: Nanos) {
        self.0.store(time.min(NO_TICK), Ordering::Relaxed);
    }

    pub fn update(&self, change: impl Fn(Nanos) -> Nanos) {
        self.0.update(Ordering::Relaxed, Ordering::Relaxed, |time| change(time).min(NO_TICK));
    }
}
