//! Waiting for a load that another caller, or a background task, runs.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};

use super::call::{AcceptedAbsence, Answer, Call, Target};
use super::running::WaitEdges;
use crate::engine::LoadKey;
use crate::runtime::succession::Rank;
use crate::runtime::time::Nanos;
use crate::value::error::LoadError;
use crate::value::flight::{Flight, Outcome};
use crate::value::item::Served;

/// How long the other waiters give one of them to take an abandoned load on. Its task may never be
/// polled again.
pub(super) const SUCCESSOR_TIMEOUT: Nanos = 50_000_000;

/// A caller that has joined a flight.
pub(super) struct Follower<V> {
    pub flight: Arc<Flight<V>>,
    /// The call started this load in the background.
    is_own: bool,
    rank: Rank,
    seat: Option<usize>,
    has_claimed: bool,
    _edges: WaitEdges,
}

impl<V> Follower<V> {
    /// `None` if the flight's loader is itself waiting for the caller.
    pub fn new(flight: Arc<Flight<V>>, deadline: Nanos, is_own: bool) -> Option<Self> {
        let _edges = WaitEdges::begin(flight.id)?;
        let rank = flight.succession.enter(deadline);
        Some(Self { flight, is_own, rank, seat: None, has_claimed: false, _edges })
    }

    /// Whether the flight has ended. If not, `waker` is woken when it does.
    pub fn has_outcome(&mut self, waker: &Waker) -> bool {
        self.flight.outcome.poll(&mut self.seat, waker).is_some()
    }

    fn is_abandoned(&self) -> bool {
        matches!(self.flight.outcome.result(), Some(Outcome::Abandoned))
    }

    /// False while another waiter is to go on with an abandoned load. `waker` is woken when it has.
    pub fn has_turn(&self, waker: &Waker) -> bool {
        !self.is_abandoned() || self.flight.succession.has_turn(self.rank, waker)
    }

    /// For a caller that has claimed the key again, so that the other waiters may.
    pub fn moved_on(mut self) {
        self.has_claimed = self.is_abandoned();
    }
}

impl<V> Drop for Follower<V> {
    fn drop(&mut self) {
        self.flight.outcome.leave(self.seat);
        // Once a load has ended in any other way, nobody looks at the ranks again.
        if self.flight.outcome.result().is_none() || self.is_abandoned() {
            self.flight.succession.leave(self.rank, self.has_claimed);
        }
    }
}

fn when(is_ready: bool) -> Poll<()> {
    if is_ready { Poll::Ready(()) } else { Poll::Pending }
}

impl<K, V: Clone> Call<'_, K, V> {
    /// Waits for the flight while its lease lasts. `None` means: claim again, and then tell the
    /// follower that the call has [moved on](Follower::moved_on).
    pub(super) async fn follow<Q, E>(
        &mut self,
        target: &Target<'_, Q>,
        follower: &mut Follower<V>,
    ) -> Option<Answer<V, E>>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        let (caller, clock) = (self.caller, &self.core.engine.clock);
        let next_look = self.next_look(follower);
        let until = self.deadline().min(next_look);
        caller.spin_for(&follower.flight.outcome);
        if let Some(soft_deadline) = self.soft_deadline().filter(|soft| *soft <= until) {
            let outcome = poll_fn(|context| when(follower.has_outcome(context.waker())));
            if caller.timeout(clock, soft_deadline, outcome).await.is_none()
                && let Some(served) = self.old_value(target)
            {
                return Some(Ok(served));
            }
        }
        caller
            .timeout(clock, until, poll_fn(|context| when(follower.has_outcome(context.waker()))))
            .await;
        if follower.is_abandoned() {
            let until = self.deadline().min(clock.exact() + SUCCESSOR_TIMEOUT);
            caller
                .timeout(clock, until, poll_fn(|context| when(follower.has_turn(context.waker()))))
                .await;
        }
        self.conclude(target, follower, next_look)
    }

    /// When to see whether the load can be taken over.
    pub(super) fn next_look(&self, follower: &Follower<V>) -> Nanos {
        if self.may_take_over { self.core.engine.next_look(&follower.flight) } else { Nanos::MAX }
    }

    /// Whether the call goes on waiting for a flight whose lease has run out.
    pub(super) fn waits_out(&self, follower: &Follower<V>) -> bool {
        !self.may_take_over && follower.flight.outcome.result().is_none()
    }

    /// What a wait came to that has ended, by an outcome or at the latest at `next_look`.
    pub(super) fn conclude<Q, E>(
        &mut self,
        target: &Target<'_, Q>,
        follower: &Follower<V>,
        next_look: Nanos,
    ) -> Option<Answer<V, E>>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        let error = match follower.flight.outcome.result() {
            Some(Outcome::Loaded { value, good_through })
                if self.tag_generation() <= *good_through =>
            {
                let coalesced = target.has_followed;
                return Some(Ok(Served { coalesced, ..Served::loaded(value.clone()) }));
            }
            Some(Outcome::Absent) if self.absence >= AcceptedAbsence::Stated => {
                return Some(Err(LoadError::NotFound));
            }
            Some(Outcome::Omitted) if self.absence == AcceptedAbsence::Any => {
                return Some(Err(LoadError::NotFound));
            }
            Some(Outcome::Failed(fault)) if !self.is_infallible => LoadError::from_fault(fault),
            Some(Outcome::Overloaded) if follower.is_own => Some(LoadError::Overloaded),
            Some(Outcome::ShutDown) if follower.is_own => Some(LoadError::ShutDown),
            None if self.deadline() >= next_look => {
                // If other keys' loads are late too, the backend is slow and no connection hung.
                // A second query for one request would then only make it slower. A loader
                // must stay able to take over a queued lease, which may wait for its own permit.
                self.may_take_over &= !(follower.is_own
                    && !self.is_nested
                    && self.core.engine.others_are_superseded(target.hash));
                return None;
            }
            _ => None,
        };
        // A caller that is out of time must not start another load.
        let is_late = self.core.engine.clock.exact() >= self.deadline();
        let error = error.or_else(|| is_late.then(|| self.timed_out()))?;
        Some(self.fall_back(target, error))
    }
}
