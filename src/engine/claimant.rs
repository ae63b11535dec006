//! What the engine needs to know of whoever claims a key.

use crate::runtime::time::Nanos;
use crate::value::flight::Fault;
use crate::value::lifetime::Lifetime;

/// Which stored values a caller will take.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Accept {
    #[default]
    Stale,
    Fresh,
    /// Only one stored after the caller marked the key due.
    Reloaded,
}

impl Accept {
    /// Without waiting for a load.
    #[inline]
    pub(super) fn at_once(self, life: &Lifetime, now: Nanos) -> bool {
        match self {
            Self::Stale => life.may_revalidate(now),
            Self::Fresh => life.is_fresh(now),
            Self::Reloaded => life.is_fresh(now) && !life.is_marked(),
        }
    }

    /// When a load has failed, or takes too long.
    #[inline]
    pub(super) fn in_need(self, life: &Lifetime, now: Nanos) -> bool {
        if self == Self::Stale { !life.is_gone(now) } else { self.at_once(life, now) }
    }
}

/// What the engine asks of whoever claims a key. It asks under a pin, and perhaps again.
pub(crate) trait Claimant {
    /// The lease goes to the user, and no loader of the cache's runs for it.
    const IS_MANUAL: bool;

    fn accept(&self) -> Accept;

    /// Whether to reload a value that the caller could take as it is.
    fn may_refresh(&mut self, hash: u32, life: &Lifetime, now: Nanos) -> bool;

    /// The id of the flight that the caller is about to win, and whether its loader has to wait.
    fn prepare_to_lead(&mut self) -> (u64, bool);

    /// False for the cache's own work, which keeps no entry from going idle or being evicted.
    fn is_use(&self) -> bool;

    /// Whether the loader is shown the old value.
    fn wants_previous(&self) -> bool;

    /// Whether a caller with nothing to take may take over a lease that has run out.
    fn may_take_over(&self) -> bool {
        true
    }

    /// Whether the caller is a loader, which must not wait behind the cap that it holds.
    fn jumps_queue(&self) -> bool;

    /// Whether the caller is inside the loader with this id.
    fn is_running(&self, id: u64) -> bool;

    /// Whether the caller can return this fault. With none that it can, it ignores the backoff.
    fn understands(&self, fault: &Fault) -> bool;
}

/// A claim for which the cache runs no loader, so neither the cap nor the limit on a key's
/// loaders concerns it.
pub(crate) struct ManualClaimant {
    pub flight_id: u64,
    pub wants_previous: bool,
}

impl Claimant for ManualClaimant {
    const IS_MANUAL: bool = true;

    fn accept(&self) -> Accept {
        Accept::Stale
    }

    fn may_refresh(&mut self, _: u32, _: &Lifetime, _: Nanos) -> bool {
        true
    }

    fn prepare_to_lead(&mut self) -> (u64, bool) {
        (self.flight_id, false)
    }

    fn is_use(&self) -> bool {
        true
    }

    fn wants_previous(&self) -> bool {
        self.wants_previous
    }

    fn jumps_queue(&self) -> bool {
        false
    }

    fn is_running(&self, _: u64) -> bool {
        false
    }

    fn understands(&self, _: &Fault) -> bool {
        true
    }
}
