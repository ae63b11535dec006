//! One key of a loading call, as a state machine with no I/O.
//!
//! A call watches every load that it has joined, until that ends. The first good result answers
//! it, whichever load brings that. Only the last that it joined can fail it, or send it to claim
//! the key again.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::waits::Wait;
use crate::runtime::succession::Rank;
use crate::runtime::time::Nanos;
use crate::value::error::LoadError;
use crate::value::flight::{Flight, Outcome};
use crate::value::item::Served;

/// How long the other waiters give one of them to take an abandoned load on. Its task may never be
/// polled again.
const SUCCESSOR_TIMEOUT: Nanos = 50_000_000;

pub(crate) type Answer<V, E> = Result<Served<V>, LoadError<E>>;

/// Which reports that a key has no value a call accepts from other callers' loads.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum AcceptedAbsence {
    /// Its own loader has to give a value.
    None,
    /// Only a loader's own word for it.
    Stated,
    /// Also a bulk loader's leaving the key out.
    Any,
}

/// What is the same for all the keys of a call.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub since: Nanos,
    pub deadline: Nanos,
    /// From then on an old value will do.
    pub soft_deadline: Nanos,
    /// That at the call's start.
    pub tag_generation: u64,
    pub absence: AcceptedAbsence,
    /// Another call may bring an older value from a shared tier.
    pub max_age: Nanos,
    /// The call has no error to return, so nothing but a value ends its wait.
    pub is_infallible: bool,
}

pub(super) enum Action<V, E> {
    Claim,
    /// Until a watched load ends, or until then.
    Wait(Nanos),
    Answer(Answer<V, E>),
    /// Answer with the old value if there is one. Otherwise take the next step.
    TryOldValue,
    /// Answer with the old value if there is one, and otherwise with this.
    Fail(LoadError<E>),
    /// As `Fail`, because the call's time is up.
    TimeOut,
}

/// A load that a call has joined.
pub(super) struct Watch<V> {
    flight: Arc<Flight<V>>,
    /// The call won its lease.
    is_own: bool,
    /// It had ended before the call joined, perhaps with no outcome.
    was_closed: bool,
    rank: Rank,
    seat: Option<usize>,
    /// The load was abandoned, and the call has claimed the key since.
    has_moved_on: bool,
    wait: Wait,
}

impl<V> Watch<V> {
    fn new(flight: Arc<Flight<V>>, deadline: Nanos) -> Self {
        let (was_closed, rank) = (!flight.outcome.join(), flight.succession.enter(deadline));
        let wait = Wait::default();
        Self { flight, is_own: false, was_closed, rank, seat: None, has_moved_on: false, wait }
    }

    fn outcome(&self) -> Option<&Outcome<V>> {
        self.flight.outcome.result()
    }

    fn has_ended(&self) -> bool {
        self.was_closed || self.outcome().is_some()
    }

    fn is_abandoned(&self) -> bool {
        matches!(self.outcome(), Some(Outcome::Abandoned))
    }
}

impl<V> Drop for Watch<V> {
    fn drop(&mut self) {
        self.flight.outcome.leave(self.seat);
        // Once a load has ended in any other way, nobody looks at the ranks again.
        if self.outcome().is_none() || self.is_abandoned() {
            self.flight.succession.leave(self.rank, self.has_moved_on);
        }
    }
}

/// The loads that a claim has led a call to, oldest first.
pub(super) struct Joined<V> {
    pub flights: Vec<Arc<Flight<V>>>,
    /// The call won the lease of the last.
    pub is_own: bool,
    /// For the last.
    pub wait: Wait,
    /// When to see whether the last can be taken over.
    pub next_look: Nanos,
}

pub(super) struct KeyCall<V> {
    watches: Vec<Watch<V>>,
    next_look: Nanos,
    /// When to stop waiting for another waiter to take an abandoned load on.
    successor_deadline: Option<Nanos>,
    /// Whether it has waited for another caller's load.
    pub has_followed: bool,
    /// Whether the soft deadline has passed with no old value to take.
    pub lacks_old_value: bool,
    /// Whether it has waited for a load whose answer was private.
    pub expects_private: bool,
}

impl<V> Default for KeyCall<V> {
    #[inline]
    fn default() -> Self {
        Self {
            watches: Vec::new(),
            next_look: 0,
            successor_deadline: None,
            has_followed: false,
            lacks_old_value: false,
            expects_private: false,
        }
    }
}

impl<V> KeyCall<V> {
    /// Forgets the loads that ended with nothing for this call. For a call that has just claimed
    /// its key again, which lets the other waiters of an abandoned load do the same.
    #[inline]
    pub fn moved_on(&mut self) {
        self.successor_deadline = None;
        self.watches.retain_mut(|watch| {
            watch.has_moved_on = watch.is_abandoned();
            !watch.has_ended() || watch.outcome().is_some_and(is_an_answer)
        });
    }

    pub fn join(&mut self, Joined { flights, is_own, wait, next_look }: Joined<V>, terms: &Terms) {
        for flight in flights {
            let known = self.watches.extract_if(.., |it| Arc::ptr_eq(&it.flight, &flight)).next();
            self.watches.push(known.unwrap_or_else(|| Watch::new(flight, terms.deadline)));
        }
        if let Some(last) = self.watches.last_mut() {
            (last.is_own, last.wait) = (last.is_own || is_own, wait);
            self.has_followed |= !last.is_own;
        }
        self.next_look = next_look;
    }

    /// The load that the call counts on.
    pub fn awaited(&self) -> Option<&Arc<Flight<V>>> {
        self.watches.last().map(|watch| &watch.flight)
    }

    /// Whether a step is due before its time. If not, `waker` is woken when one is.
    pub fn is_woken(&mut self, waker: &Waker) -> bool {
        let awaits_successor = self.successor_deadline.is_some();
        self.watches.iter_mut().any(|watch| match watch.is_abandoned() && awaits_successor {
            true => watch.flight.succession.has_turn(watch.rank, waker),
            false => {
                watch.was_closed || watch.flight.outcome.poll(&mut watch.seat, waker).is_some()
            }
        })
    }
}

impl<V: Clone> KeyCall<V> {
    pub fn step<E: Send + Sync + 'static>(&mut self, terms: &Terms, now: Nanos) -> Action<V, E> {
        let Some(last) = self.watches.pop() else { return Action::Claim };
        let has_ended = last.has_ended();
        let earlier = self.watches.extract_if(.., |watch| watch.has_ended());
        let earlier: Vec<_> = earlier.collect();
        let ended = has_ended.then_some(&last).into_iter().chain(earlier.iter().rev());
        self.expects_private |= matches!(last.outcome(), Some(Outcome::Private(_)));
        if let Some(answer) = ended.filter_map(|watch| self.answer(watch, terms, now)).next() {
            return Action::Answer(answer);
        }
        let error = match last.outcome().filter(|_| has_ended) {
            Some(Outcome::Failed(fault)) if !terms.is_infallible => LoadError::from_fault(fault),
            Some(Outcome::Overloaded) if last.is_own => Some(LoadError::Overloaded),
            Some(Outcome::ShutDown) if last.is_own => Some(LoadError::ShutDown),
            _ => None,
        };
        if let Some(error) = error {
            // As a caller that runs its own loader does, it gives that until its next look.
            let awaits_own = self.watches.iter().any(|watch| watch.is_own);
            return if awaits_own { Action::TryOldValue } else { Action::Fail(error) };
        }
        let action = self.step_without_answer(&last, has_ended, terms, now);
        self.watches.push(last);
        action
    }

    fn answer<E>(&self, watch: &Watch<V>, terms: &Terms, now: Nanos) -> Option<Answer<V, E>>
    where
        E: Send + Sync + 'static,
    {
        let served = |value: &V, fresh_for| Served {
            coalesced: self.has_followed,
            ..Served::loaded(value.clone(), fresh_for)
        };
        match watch.outcome()? {
            &Outcome::Loaded { ref value, fresh_until, good_through, age }
                if terms.tag_generation <= good_through
                    && (watch.is_own || age <= terms.max_age) =>
            {
                let age = Duration::from_nanos(age);
                Some(Ok(Served { age, ..served(value, fresh_until.saturating_sub(now)) }))
            }
            Outcome::Private(answer) if watch.is_own => match answer {
                Some(Ok(value)) => Some(Ok(served(value, 0))),
                Some(Err(fault)) => LoadError::from_fault(fault).map(Err),
                None => Some(Err(LoadError::NotFound)),
            },
            Outcome::Absent if terms.absence >= AcceptedAbsence::Stated => {
                Some(Err(LoadError::NotFound))
            }
            Outcome::Omitted if terms.absence == AcceptedAbsence::Any => {
                Some(Err(LoadError::NotFound))
            }
            _ => None,
        }
    }

    fn step_without_answer<E>(
        &mut self,
        last: &Watch<V>,
        has_ended: bool,
        terms: &Terms,
        now: Nanos,
    ) -> Action<V, E> {
        let soft_deadline = if self.lacks_old_value { Nanos::MAX } else { terms.soft_deadline };
        // Of several times that have passed, the earliest counts.
        let next_look = if has_ended { Nanos::MAX } else { self.next_look };
        let until = soft_deadline.min(next_look).min(terms.deadline);
        if now >= until {
            self.lacks_old_value |= until == soft_deadline;
            return match until {
                _ if until == soft_deadline => Action::TryOldValue,
                _ if until == next_look => Action::Claim,
                _ => Action::TimeOut,
            };
        }
        if !has_ended {
            return Action::Wait(until);
        }
        let deadline = *self.successor_deadline.get_or_insert(now + SUCCESSOR_TIMEOUT);
        let awaits_successor = last.is_abandoned()
            && now < deadline
            && !last.flight.succession.has_turn(last.rank, Waker::noop());
        if awaits_successor { Action::Wait(until.min(deadline)) } else { Action::Claim }
    }
}

/// Whether some call would take it.
fn is_an_answer<V>(outcome: &Outcome<V>) -> bool {
    matches!(
        outcome,
        Outcome::Loaded { .. } | Outcome::Private(_) | Outcome::Absent | Outcome::Omitted
    )
}
