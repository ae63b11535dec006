//! The time that a hit reads, in one load.

use super::Nanos;
use crate::runtime::sync::{AtomicU64, Ordering};
use crate::runtime::util::Padded;

/// A tick that makes no entry look fresh, which sends the reader to `Clock::now`.
pub(crate) const NO_TICK: Nanos = i64::MAX as Nanos;

/// A stored time, which may lag. What is stored is its *horizon*: the time plus the most lag that
/// is allowed for. A deadline beyond the horizon has not come yet.
///
/// The horizon is never more than [`NO_TICK`]. Unsafe code in `raw` relies on that, so every write
/// is in this file.
///
/// Relaxed throughout: a time publishes nothing else.
pub(super) struct Tick(Padded<Horizon>);

struct Horizon {
    at: AtomicU64,
    margin: Nanos,
}

impl Tick {
    pub fn new(time: Nanos, margin: Nanos) -> Self {
        Self(Padded(Horizon { at: AtomicU64::new((time + margin).min(NO_TICK)), margin }))
    }

    #[inline]
    pub fn horizon(&self) -> Nanos {
        self.0.at.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn time_at(&self, horizon: Nanos) -> Option<Nanos> {
        (horizon < NO_TICK).then(|| horizon - self.0.margin)
    }

    #[inline]
    pub fn get(&self) -> Option<Nanos> {
        self.time_at(self.horizon())
    }

    pub fn withdraw(&self) {
        self.0.at.store(NO_TICK, Ordering::Relaxed);
    }

    /// `change` is given `None` if the tick is withdrawn, and answers `None` to change nothing.
    pub fn update(&self, change: impl Fn(Option<Nanos>) -> Option<Nanos>) {
        _ = self.0.at.try_update(Ordering::Relaxed, Ordering::Relaxed, |horizon| {
            change(self.time_at(horizon)).map(|time| (time + self.0.margin).min(NO_TICK))
        });
    }
}
