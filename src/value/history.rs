//! What is known of a key beyond its value: its running loads, and how the last ones went.

use std::ptr;
use std::sync::Arc;

use super::flight::{Fault, Flight};
use super::lifetime::{Lifetime, Tags};
use crate::runtime::time::Nanos;

/// Never changes once a state word names it. So one CAS on that word decides every race between
/// a key's loads, writes and invalidations.
#[repr(align(16))]
pub(crate) struct History<V> {
    /// The deadlines of the entry's value. A placeholder has none.
    pub life: Option<Lifetime>,
    pub retries: Option<Arc<RetryState>>,
    /// The loads that began after the value's own, and after the last write or invalidation, in
    /// the order in which they began. Only the last can still be queued.
    pub loads: Box<[Load<V>]>,
}

/// A load as its key sees it.
pub(crate) struct Load<V> {
    pub flight: Arc<Flight<V>>,
    pub mark: Mark,
    /// It was taken over or timed out, so nobody counts on it. Its result is as good as ever.
    pub is_late: bool,
    /// The key has had a new value since this load was shown the old one.
    pub missed_value: bool,
}

/// What has been asked of a key since a value was stored or a load began, least first.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum Mark {
    None,
    /// A newer value is wanted. This one stays fresh meanwhile.
    Due,
    /// The value is no longer fresh, and its stale windows count from this time.
    Stale(Nanos),
    /// The load's result may be wrong, and is not stored. Its failure still counts.
    Void,
}

impl Mark {
    /// The stronger of the two, or the earlier.
    pub fn and(self, later: Self) -> Self {
        match (self, later) {
            (Self::Stale(_), Self::Stale(_)) => self,
            _ if later > self => later,
            _ => self,
        }
    }

    pub fn apply(self, life: Lifetime) -> Lifetime {
        match self {
            Self::None | Self::Void => life,
            Self::Due => life.marked_due(),
            Self::Stale(at) => life.marked_stale(at),
        }
    }
}

impl<V> Load<V> {
    pub fn new(flight: Arc<Flight<V>>) -> Self {
        Self { flight, mark: Mark::None, is_late: false, missed_value: false }
    }

    /// The holder keeps `flight` allocated, so its address cannot have been reused.
    pub fn is(&self, flight: &Flight<V>) -> bool {
        ptr::eq(&*self.flight, flight)
    }
}

impl<V> Clone for Load<V> {
    fn clone(&self) -> Self {
        Self { flight: self.flight.clone(), ..*self }
    }
}

impl<V> Clone for History<V> {
    fn clone(&self) -> Self {
        self.with_loads(self.loads.iter().cloned())
    }
}

impl<V> History<V> {
    /// Of a key that has no load running, and none that went wrong.
    #[inline]
    pub fn of(life: Option<Lifetime>) -> Self {
        Self { life, retries: None, loads: Box::default() }
    }

    pub fn with_loads(&self, loads: impl IntoIterator<Item = Load<V>>) -> Self {
        Self { life: self.life, retries: self.retries.clone(), loads: loads.into_iter().collect() }
    }

    pub fn with_retries(self, change: impl FnOnce(&mut RetryState)) -> Self {
        let mut retries = self.retries.as_deref().cloned().unwrap_or_default();
        change(&mut retries);
        Self { retries: Some(Arc::new(retries)), ..self }
    }

    /// The loads whose result will do for a caller who comes now, and who minds any mark above
    /// `tolerated`.
    pub fn loads_up_to(&self, tolerated: Mark) -> impl DoubleEndedIterator<Item = &Load<V>> {
        self.loads.iter().filter(move |load| load.mark <= tolerated)
    }

    /// The one of those that has the key's lease.
    #[inline]
    pub fn leader(&self, tolerated: Mark) -> Option<&Arc<Flight<V>>> {
        self.loads_up_to(tolerated).rfind(|load| !load.is_late).map(|load| &load.flight)
    }

    pub fn finding(&self) -> Option<&Finding> {
        self.retries.as_ref()?.finding.as_deref()
    }

    pub fn is_private(&self, now: Nanos) -> bool {
        self.finding().is_some_and(|it| it.kind == FindingKind::Private && now < it.until)
    }

    pub fn without_finding(self) -> Self {
        if self.finding().is_some() { self.with_retries(|s| s.finding = None) } else { self }
    }

    /// How many loads in a row have failed or been abandoned.
    #[inline]
    pub fn streak(&self) -> u32 {
        self.retries.as_ref().map_or(0, |s| s.failures.count.max(s.abandonments.count))
    }
}

/// What a key's loads have come to since it was last stored.
#[derive(Clone, Default)]
pub(crate) struct RetryState {
    /// Until it ends, callers get the old value or one of `faults`.
    pub failures: Streak,
    /// The latest fault of each type, newest first.
    pub faults: Vec<Fault>,
    /// Until it ends, callers get the old value or wait.
    pub abandonments: Streak,
    /// Another process is refreshing the key, so callers take the old value until then.
    pub deferred_until: Nanos,
    pub finding: Option<Box<Finding>>,
}

/// What a load found out in place of a value to store, and for how long that is believed.
#[derive(Clone)]
pub(crate) struct Finding {
    pub kind: FindingKind,
    pub at: Nanos,
    pub until: Nanos,
    pub tags: Option<Arc<Tags>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum FindingKind {
    /// The key has no value.
    Absent,
    /// Its values are for their own callers, so nobody should wait for another's load.
    Private,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Streak {
    pub count: u32,
    pub until: Nanos,
    /// The pause ends early if the backend recovers after this time.
    pub since: Nanos,
}

impl Streak {
    /// When its pause ends, given when the backend as a whole last recovered.
    pub fn end(&self, recovered_at: Nanos) -> Nanos {
        if self.since < recovered_at { 0 } else { self.until }
    }
}

impl RetryState {
    pub fn add_fault(&mut self, fault: &Fault) {
        self.faults.retain(|older| !is_same_kind(older, fault));
        // Most keys only ever have one, and a cache remembers many keys.
        self.faults.reserve_exact(1);
        self.faults.insert(0, fault.clone());
    }

    pub fn paused_until(&self, recovered_at: Nanos) -> Nanos {
        self.failures.end(recovered_at).max(self.abandonments.end(recovered_at))
    }

    /// When nothing here matters any more. A count has to outlast its pause by `longest_pause`.
    pub fn forgotten_at(&self, longest_pause: Nanos) -> Nanos {
        let last = self.finding.as_ref().map_or(0, |it| it.until).max(self.deferred_until);
        let pauses = [self.failures, self.abandonments].into_iter().filter(|s| s.count > 0);
        pauses.map(|streak| streak.until + longest_pause).fold(last, Nanos::max)
    }
}

fn is_same_kind(one: &Fault, other: &Fault) -> bool {
    match (one, other) {
        (Fault::Error(one), Fault::Error(other)) => (**one).type_id() == (**other).type_id(),
        (Fault::Panicked, Fault::Panicked) | (Fault::Timeout, Fault::Timeout) => true,
        _ => false,
    }
}
