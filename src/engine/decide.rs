//! What a loading call may do with a key, from the key's history, the time and the call's wish.

use std::any::TypeId;

use crate::runtime::time::Nanos;
use crate::value::flight::{Fault, Work};
use crate::value::history::{History, Mark};
use crate::value::lifetime::Lifetime;

/// Which stored values a caller will take.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Accept {
    #[default]
    Stale,
    Fresh,
    /// Only one whose load began after the caller marked the key due.
    Reloaded,
}

impl Accept {
    /// Without waiting for a load.
    #[inline]
    fn at_once(self, life: &Lifetime, now: Nanos) -> bool {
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

/// Whether a caller may start a load that it could do without: a refresh or a takeover.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Licence {
    /// It will say when the case comes up.
    Ask,
    Refused,
    Granted,
    /// It cannot wait for the running loads, which are waiting for it.
    Alongside,
}

/// Which faults a caller can return. With none that it can, it ignores the key's backoff.
#[derive(Clone, Copy)]
pub(crate) enum Understands {
    Nothing,
    ErrorsOf(TypeId),
    Everything,
}

impl Understands {
    fn fault(self, fault: &Fault) -> bool {
        match (self, fault) {
            (Self::Nothing, _) => false,
            (Self::ErrorsOf(own), Fault::Error(error)) => (**error).type_id() == own,
            _ => true,
        }
    }
}

/// What the engine needs to know of whoever claims a key.
pub(crate) struct Wish {
    /// The id and the work of the flight that the caller may win.
    pub id: u64,
    pub work: Work,
    pub accept: Accept,
    /// The strongest mark on a load that the caller will wait for.
    pub tolerated: Mark,
    pub licence: Licence,
    pub understands: Understands,
    /// Whether it takes the lease of a load that has not begun, in place of waiting for that.
    pub jumps_queue: bool,
    /// False to be told that a key has no entry, which has a quicker way to a lease.
    pub adds_key: bool,
    /// False for the cache's own work, which keeps no entry from going idle or being evicted.
    pub is_use: bool,
    /// Whether the loader is shown the old value.
    pub wants_previous: bool,
    /// Whether a caller that starts a refresh returns with the old value.
    pub leaves_refresh: bool,
    /// Whether the caller is inside the loader with this id.
    pub is_running: fn(u64) -> bool,
    /// The caller's random draw for an early refresh, once it has made one.
    pub draw: Option<f64>,
}

impl Wish {
    /// For work that the cache does not run, and so neither holds back nor looks into.
    pub fn manual(id: u64, work: Work) -> Self {
        Self {
            id,
            work,
            accept: Accept::Stale,
            tolerated: Mark::Due,
            licence: Licence::Granted,
            understands: Understands::Everything,
            jumps_queue: false,
            adds_key: true,
            is_use: true,
            wants_previous: work == Work::Manual,
            leaves_refresh: false,
            is_running: |_| false,
            draw: None,
        }
    }
}

pub(super) enum Decision<'h> {
    Serve(Lifetime),
    /// Reload a value that could be served.
    Refresh(Lifetime),
    Follow,
    /// Load a key whose lease has run out.
    TakeOver,
    Load,
    BackOff {
        fault: Option<&'h Fault>,
        until: Nanos,
    },
    /// The caller is inside this load of the key.
    Recursive(u64),
}

/// `life` is that of `history`, cut short by idleness. Leases and pauses go by the `exact` time.
#[inline]
pub(super) fn decide<'h, V>(
    history: &'h History<V>,
    life: Option<Lifetime>,
    wish: &mut Wish,
    now: Nanos,
    exact: impl FnOnce() -> Nanos,
) -> Decision<'h> {
    if wish.licence != Licence::Alongside
        && let Some(own) = history.loads.iter().find(|load| (wish.is_running)(load.flight.id))
    {
        return Decision::Recursive(own.flight.id);
    }
    let Some(life) = life.filter(|life| wish.accept.at_once(life, now)) else {
        let in_need = life.filter(|life| wish.accept.in_need(life, now));
        return decide_without_value(history, in_need, wish, exact());
    };
    let is_open = matches!(wish.licence, Licence::Ask | Licence::Granted)
        && history.leader(Mark::None).is_none_or(|leader| leader.has_run_out(now))
        && history.retries.as_ref().is_none_or(|s| s.paused_until().max(s.deferred_until) <= now);
    // Due by its TTL, and not by the idle deadline, which this very call postpones.
    if is_open && history.life.is_some_and(|life| life.is_due(now, &mut wish.draw)) {
        Decision::Refresh(life)
    } else {
        Decision::Serve(life)
    }
}

/// For a caller that has nothing to take at once, and perhaps a value to take `in_need`.
fn decide_without_value<'h, V>(
    history: &'h History<V>,
    in_need: Option<Lifetime>,
    wish: &Wish,
    now: Nanos,
) -> Decision<'h> {
    let leader = history.leader(wish.tolerated).filter(|leader| {
        wish.licence != Licence::Alongside && !(wish.jumps_queue && leader.is_queued())
    });
    if leader.is_some_and(|leader| !leader.has_run_out(now) || wish.licence == Licence::Refused) {
        // In an outage only the caller that retries should wait for the backend.
        return in_need.filter(|_| history.streak() > 1).map_or(Decision::Follow, Decision::Serve);
    }
    if let Some(retries) = history.retries.as_ref().filter(|s| now < s.paused_until()) {
        if let Some(life) = in_need {
            return Decision::Serve(life);
        }
        let fault = retries.faults.iter().find(|fault| wish.understands.fault(fault));
        if now < retries.failures.until && fault.is_some() {
            return Decision::BackOff { fault, until: retries.failures.until };
        }
        // The cache would wait out this pause for a loader of its own.
        if now < retries.abandonments.until && wish.work != Work::Loader {
            return Decision::BackOff { fault: None, until: retries.abandonments.until };
        }
    }
    // A lease that ran out in the queue has no loader that could have been slow.
    if leader.is_some_and(|leader| !leader.is_queued()) {
        Decision::TakeOver
    } else {
        Decision::Load
    }
}
