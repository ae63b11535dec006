//! The settings that a builder hands to the engine.

use crate::runtime::time::{FOREVER, Nanos};
use crate::value::lifetime::Expiry;

const MILLISECOND: Nanos = 1_000_000;

/// Why a value left the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RemovalCause {
    /// It was past its TTL and every stale window, or idle for too long.
    Expired,
    /// The cache was full, or the value alone outweighed its capacity.
    Evicted,
    /// An insert, an update or a load took its place.
    Replaced,
    /// A call removed it.
    Invalidated,
}

type OfEntry<K, V, R> = Box<dyn Fn(&K, &V) -> R + Send + Sync>;
type Listener<K, V> = Box<dyn Fn(&K, &V, RemovalCause) + Send + Sync>;

pub(crate) struct Settings<K, V> {
    pub counts_hits: bool,
    pub expiry: Expiry,
    pub lease: Nanos,
    pub wait_timeout: Nanos,
    pub backoff: Backoff,
    pub weigher: Option<OfEntry<K, V, u32>>,
    pub ttl_of: Option<OfEntry<K, V, Option<Nanos>>>,
    pub listener: Option<Listener<K, V>>,
}

impl<K, V> Default for Settings<K, V> {
    fn default() -> Self {
        Self {
            counts_hits: false,
            expiry: Expiry::default(),
            lease: 5_000 * MILLISECOND,
            wait_timeout: 30_000 * MILLISECOND,
            backoff: Backoff { first: 50 * MILLISECOND, longest: 5_000 * MILLISECOND },
            weigher: None,
            ttl_of: None,
            listener: None,
        }
    }
}

impl<K, V> Settings<K, V> {
    /// How long a lease lasts after `takeovers` in a row. Zero would never double.
    pub fn lease_after(&self, takeovers: u32) -> Nanos {
        doubled(self.lease.max(MILLISECOND), takeovers)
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

fn doubled(span: Nanos, times: u32) -> Nanos {
    span.saturating_mul(2u64.saturating_pow(times)).min(FOREVER)
}
