//! What is remembered of a key between its loads.

use std::any::Any;
use std::sync::Arc;

use super::lifetime::Lifetime;
use crate::runtime::time::Nanos;

/// Why a load gave no value. Callers on one key may differ in their error type.
#[derive(Clone)]
pub(crate) enum Fault {
    Error(Arc<dyn Any + Send + Sync>),
    Panicked,
    Timeout,
}

impl Fault {
    fn is_same_kind(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Error(one), Self::Error(other)) => (**one).type_id() == (**other).type_id(),
            (Self::Panicked, Self::Panicked) | (Self::Timeout, Self::Timeout) => true,
            _ => false,
        }
    }
}

/// Never changes once a state word names it.
#[derive(Clone, Default)]
#[repr(align(16))]
pub(crate) struct History {
    /// The deadlines of the entry's value. A placeholder has none.
    pub life: Option<Lifetime>,
    pub retries: Option<Arc<RetryState>>,
}

impl History {
    /// The same value, with changed retry state.
    pub fn with(&self, change: impl FnOnce(&mut RetryState)) -> Self {
        let mut retries = self.retries.as_deref().cloned().unwrap_or_default();
        change(&mut retries);
        Self { life: self.life, retries: Some(Arc::new(retries)) }
    }

    /// How many loads in a row have failed or been abandoned.
    #[inline]
    pub fn streak(&self) -> u32 {
        self.retries.as_ref().map_or(0, |s| s.failures.count.max(s.abandonments.count))
    }
}

/// What has gone wrong with a key's loads since it was last stored.
#[derive(Clone, Default)]
pub(crate) struct RetryState {
    /// Until it ends, callers get the old value or one of `faults`.
    pub failures: Streak,
    /// The latest fault of each type, newest first.
    pub faults: Vec<Fault>,
    /// Until it ends, callers get the old value or wait.
    pub abandonments: Streak,
    /// Leases that ran out. A claim before it ends goes on doubling the lease, or a load that
    /// is slower than the first lease could be taken over every time.
    pub takeovers: Streak,
    /// Another process is refreshing the key, so callers take the old value until then.
    pub deferred_until: Nanos,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Streak {
    pub count: u32,
    pub until: Nanos,
}

impl RetryState {
    pub fn add_fault(&mut self, fault: &Fault) {
        self.faults.retain(|older| !older.is_same_kind(fault));
        // Most keys only ever have one, and a cache remembers many keys.
        self.faults.reserve_exact(1);
        self.faults.insert(0, fault.clone());
    }

    /// When nothing here matters any more. A count has to outlast its pause by `longest_pause`.
    pub fn forgotten_at(&self, longest_pause: Nanos) -> Nanos {
        let pauses = [self.failures, self.abandonments].into_iter().filter(|s| s.count > 0);
        let last = self.takeovers.until.max(self.deferred_until);
        pauses.map(|streak| streak.until + longest_pause).fold(last, Nanos::max)
    }
}
