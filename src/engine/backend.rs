//! What the backend's health, as the loading layer sees it, does to a key's leases and pauses.

use std::sync::atomic::Ordering::Relaxed;

use super::Engine;
use super::settings::doubled;
use crate::runtime::time::Nanos;
use crate::value::backend::SHORTEST_LEASE;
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
        if flight.work != Work::Loader || flight.is_queued() {
            return 0;
        }
        // The outage has probably taken it, and its callers cannot wait to see.
        if self.lease_cut > 0 && self.is_from_outage(flight) {
            return doubled(self.lease, flight.takeovers) - SHORTEST_LEASE.min(self.first_lease());
        }
        self.cut(flight.lease_end(), flight.takeovers)
    }

    /// Whether its loader began before the backend last recovered.
    pub fn is_from_outage<V>(self, flight: &Flight<V>) -> bool {
        let began = flight.lease_end().saturating_sub(doubled(self.lease, flight.takeovers));
        flight.work == Work::Loader && !flight.is_queued() && began < self.recovered_at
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

    /// A loader that is younger is not late, even if its lease has run out.
    pub(super) fn slow_load_time(&self) -> Nanos {
        self.backend.slow_load_time.load(Relaxed)
    }

    /// The running loaders that began before then have lost their permits.
    pub(super) fn written_off_before(&self) -> Nanos {
        self.backend.written_off_before.load(Relaxed)
    }

    /// Whether the backend is congested or down, so that old values are likely to be needed.
    pub fn is_backend_ailing(&self) -> bool {
        self.backend.is_ailing.load(Relaxed)
    }
}
