//! What the backend's health, as the loading layer sees it, does to a key's leases and pauses.

use std::sync::atomic::Ordering::Relaxed;

use super::Engine;
use super::settings::doubled;
use crate::runtime::time::Nanos;
use crate::value::flight::{Flight, Work};

#[derive(Clone, Copy)]
pub(super) struct BackendTerms {
    lease: Nanos,
    /// How much sooner than that a loader's first lease runs out.
    pub lease_cut: Nanos,
    /// When an outage last ended. That ends the pauses which it caused.
    pub recovered_at: Nanos,
}

impl BackendTerms {
    /// How much sooner than `lease_end` a running loader's lease runs out.
    pub fn cut(self, lease_end: Nanos, takeovers: u32) -> Nanos {
        let full = doubled(self.lease, takeovers);
        // A lease that an outage has doubled is too long once that is over.
        if lease_end.saturating_sub(full) < self.recovered_at {
            full - self.first_lease()
        } else {
            doubled(self.lease_cut, takeovers).min(full - self.first_lease())
        }
    }

    pub fn cut_for<V>(self, flight: &Flight<V>) -> Nanos {
        let is_running = flight.work == Work::Loader && !flight.is_queued();
        if is_running { self.cut(flight.lease_end(), flight.takeovers) } else { 0 }
    }

    pub fn first_lease(self) -> Nanos {
        self.lease - self.lease_cut
    }
}

impl<K, V> Engine<K, V> {
    #[inline]
    pub(super) fn backend_terms(&self) -> BackendTerms {
        BackendTerms {
            lease: self.settings.lease,
            lease_cut: self.backend.lease_cut.load(Relaxed),
            recovered_at: self.backend.recovered_at.load(Relaxed),
        }
    }

    /// Whether the backend is congested or down, so that old values are likely to be needed.
    pub fn is_backend_ailing(&self) -> bool {
        self.backend.is_ailing.load(Relaxed)
    }
}
