//! What a loading call may do with a key, from the key's history, the time and the call's wish.

use std::any::TypeId;

use super::backend::BackendTerms;
use crate::runtime::time::Nanos;
use crate::value::flight::{Fault, Flight, Work};
use crate::value::history::{FindingKind, History, Mark};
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
    /// A value that it would take after an error will do at once, since the backend is in trouble.
    pub prefers_old: bool,
    /// The strongest mark on a load that the caller will wait for.
    pub tolerated: Mark,
    pub licence: Licence,
    pub understands: Understands,
    /// It takes no value, and no word of an absence, that is older.
    pub max_age: Nanos,
    /// Whether an earlier load's word that the key has no value will do.
    pub takes_absence: bool,
    /// It has waited for a load whose answer was private.
    pub expects_private: bool,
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
    /// Whether the caller may be in a cycle of loaders, which only waiting for a load would show.
    pub is_deeply_nested: fn() -> bool,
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
            prefers_old: false,
            tolerated: Mark::Due,
            licence: Licence::Granted,
            understands: Understands::Everything,
            max_age: Nanos::MAX,
            takes_absence: false,
            expects_private: false,
            jumps_queue: false,
            adds_key: true,
            is_use: true,
            wants_previous: work == Work::Manual,
            leaves_refresh: false,
            is_running: |_| false,
            is_deeply_nested: || false,
            draw: None,
        }
    }
}

pub(super) enum Decision<'h, V> {
    Serve(Lifetime),
    /// Reload a value that could be served, perhaps in place of a load whose lease has run out.
    Refresh(Lifetime, Option<&'h Flight<V>>),
    Follow,
    /// Load a key whose lease has run out, in place of this load.
    TakeOver(&'h Flight<V>),
    Load,
    /// Load the key with no lease, for this caller alone.
    LoadApart,
    NotFound,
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
    terms: BackendTerms,
    exact: impl FnOnce() -> Nanos,
) -> Decision<'h, V> {
    if wish.licence != Licence::Alongside
        && let Some(own) = history.loads.iter().find(|load| (wish.is_running)(load.flight.id))
    {
        return Decision::Recursive(own.flight.id);
    }
    let life = life.filter(|life| now.saturating_sub(life.born) <= wish.max_age);
    let in_need = life.filter(|life| wish.accept.in_need(life, now));
    let Some(life) = in_need.filter(|life| wish.prefers_old || wish.accept.at_once(life, now))
    else {
        return decide_without_value(history, in_need, wish, exact(), terms);
    };
    let leader = history.leader(Mark::None).map(|leader| &**leader);
    let is_open = matches!(wish.licence, Licence::Ask | Licence::Granted)
        && leader.is_none_or(|leader| leader.has_run_out(now + terms.cut_for(leader)))
        && history
            .retries
            .as_ref()
            .is_none_or(|s| s.paused_until(terms.recovered_at).max(s.deferred_until) <= now);
    // Due by its TTL, and not by the idle deadline, which this very call postpones.
    if is_open && history.life.is_some_and(|life| life.is_due(now, &mut wish.draw)) {
        Decision::Refresh(life, leader.filter(|leader| !leader.is_queued()))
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
    terms: BackendTerms,
) -> Decision<'h, V> {
    let leader = history.leader(wish.tolerated).filter(|leader| {
        wish.licence != Licence::Alongside && !(wish.jumps_queue && leader.is_queued())
    });
    let finding = history.finding().filter(|finding| now < finding.until);
    let is_absent = finding.is_some_and(|finding| {
        finding.kind == FindingKind::Absent && now.saturating_sub(finding.at) <= wish.max_age
    });
    if is_absent && wish.takes_absence {
        return Decision::NotFound;
    }
    // One load at a time still has the lease, in case its answer can be stored.
    let is_private = wish.expects_private || history.is_private(now);
    let (is_refused, recovered_at) = (wish.licence == Licence::Refused, terms.recovered_at);
    if leader.is_some_and(|it| is_refused || !it.has_run_out(now + terms.cut_for(it))) {
        if is_private && !(wish.is_deeply_nested)() {
            return Decision::LoadApart;
        }
        // While a key's loads fail or hang, only the caller that retries should wait for them.
        let in_need = in_need.filter(|_| is_refused || history.streak() > 1);
        return in_need.map_or(Decision::Follow, Decision::Serve);
    }
    // One caller's error says nothing of another's private answer.
    let retries = history.retries.as_ref().filter(|_| !is_private);
    if let Some(retries) = retries.filter(|s| now < s.paused_until(recovered_at)) {
        if let Some(life) = in_need {
            return Decision::Serve(life);
        }
        let fault = retries.faults.iter().find(|fault| wish.understands.fault(fault));
        if now < retries.failures.end(recovered_at) && fault.is_some() {
            return Decision::BackOff { fault, until: retries.failures.until };
        }
        // The cache would wait out this pause for a loader of its own.
        if now < retries.abandonments.end(recovered_at) && wish.work != Work::Loader {
            return Decision::BackOff { fault: None, until: retries.abandonments.until };
        }
    }
    // A lease that ran out in the queue has no loader that could have been slow.
    leader.filter(|it| !it.is_queued()).map_or(Decision::Load, |it| Decision::TakeOver(it))
}
