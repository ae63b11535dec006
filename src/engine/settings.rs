//! The settings that a builder hands to the engine.

use super::evict::EvictionSettings;
use crate::runtime::time::{FOREVER, Nanos};
use crate::value::lifetime::Expiry;

const MILLISECOND: Nanos = 1_000_000;

type OfEntry<K, V, R> = Box<dyn Fn(&K, &V) -> R + Send + Sync>;

pub(crate) struct Settings<K, V> {
    pub counts_hits: bool,
    pub expiry: Expiry,
    /// A millisecond at least, since zero would never double.
    pub lease: Nanos,
    /// The user chose the lease, so it is never cut short.
    pub is_lease_fixed: bool,
    pub wait_timeout: Nanos,
    pub backoff: Backoff,
    pub eviction: EvictionSettings<K, V>,
    pub ttl_of: Option<OfEntry<K, V, Option<Nanos>>>,
}

impl<K, V> Default for Settings<K, V> {
    fn default() -> Self {
        Self {
            counts_hits: false,
            expiry: Expiry::default(),
            lease: 5_000 * MILLISECOND,
            is_lease_fixed: false,
            wait_timeout: 30_000 * MILLISECOND,
            backoff: Backoff { first: 50 * MILLISECOND, longest: 5_000 * MILLISECOND },
            eviction: EvictionSettings::default(),
            ttl_of: None,
        }
    }
}

impl<K, V> Settings<K, V> {
    /// How long a lease lasts after `takeovers` in a row.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn lease_after(&self, takeovers: u32) -> Nanos {
        if takeovers == 0 { self.lease } else { doubled(self.lease, takeovers) }
    }

    /// Whether a lease is so short, or a load's time so telling, that the tick's lag would matter.
    pub(super) fn times_loads_exactly(&self) -> bool {
        self.lease < 1_000 * MILLISECOND
            || self.expiry.early_refresh > 0.0
            || self.eviction.goes_by_cost()
            || cfg!(feature = "metrics")
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Backoff {
    pub first: Nanos,
    pub longest: Nanos,
}

impl Backoff {
    pub fn is_off(self) -> bool {
        self.first == 0
    }

    /// The pause after so many failures in a row, less up to a quarter for jitter.
    pub fn pause(self, in_a_row: u32) -> Nanos {
        let Some(doublings) = in_a_row.checked_sub(2) else { return 0 };
        let pause = doubled(self.first, doublings).min(self.longest);
        pause - fastrand::u64(0..=pause / 4)
    }
}

pub(super) fn doubled(span: Nanos, times: u32) -> Nanos {
    span.saturating_mul(2u64.saturating_pow(times)).min(FOREVER)
}
