//! One loader's right to run under the cap: a permit of its own, or one that is lent to it.

use super::backend::{Ending, Permit, Request};
use super::host::Services;
use super::running::LoaderId;
use super::waits::{Borrowers, Loan, bequeath};
use crate::runtime::park::unless;

/// How a load waits for a permit.
#[derive(Clone, Copy)]
pub(super) struct Queueing {
    /// A loader waits for it. So it tries to borrow first, and is never turned away.
    pub is_nested: bool,
    pub request: Request,
}

/// The queue for permits is full.
pub(super) struct Overloaded;

/// A permit, or a position in the queue for one.
pub(super) struct OwnPermit<'c> {
    permit: Option<Permit<'c>>,
    borrowers: &'c Borrowers,
    id: u64,
}

impl<'c> OwnPermit<'c> {
    pub fn new<K, V>(services: &'c Services<K, V>, id: u64, permit: Option<Permit<'c>>) -> Self {
        Self { permit, borrowers: &services.borrowers, id }
    }
}

impl Drop for OwnPermit<'_> {
    fn drop(&mut self) {
        match self.permit.take() {
            Some(permit) if self.borrowers.are_any() => bequeath(self.id, permit),
            permit => drop(permit),
        }
    }
}

/// Until it is [granted](Self::granted) it may be waiting for both. After that it has one at most.
pub(super) struct RunPermit<'c> {
    own: OwnPermit<'c>,
    loan: Option<Loan<'c>>,
}

impl<'c> RunPermit<'c> {
    /// For the loader `id`, which may have a permit or a position in the queue already.
    pub fn ask<K, V>(
        services: &'c Services<K, V>,
        id: u64,
        mut permit: Option<Permit<'c>>,
        queueing: Queueing,
    ) -> Result<Self, Overloaded> {
        let borrow = || services.borrowers.ask(LoaderId { cache: services.address(), id });
        let may_borrow = permit.is_none() && queueing.is_nested && services.backend.cap().is_some();
        let mut loan = may_borrow.then(borrow);
        if permit.is_none() && loan.as_ref().is_none_or(|loan| loan.granted.result().is_none()) {
            permit = Some(enter(services, id, queueing)?);
        }
        if let Some(permit) = &permit {
            loan = permit.turn().map(|_| loan.take().unwrap_or_else(borrow));
        }
        Ok(Self { own: OwnPermit::new(services, id, permit), loan })
    }

    /// Whether [`granted`](Self::granted) has to be awaited.
    pub fn is_queued(&self) -> bool {
        self.own.permit.is_some() && self.loan.is_some()
    }

    /// False if the load has lost its place in the queue.
    pub async fn granted(&mut self) -> bool {
        let turn = self.own.permit.as_ref().and_then(Permit::turn);
        let Some((turn, loan)) = turn.zip(self.loan.as_ref()) else { return true };
        match unless(turn.finished(), loan.granted.finished()).await {
            Some(()) => self.own.permit = None,
            None if turn.result() == Some(&false) => return false,
            None => self.loan = None,
        }
        true
    }

    /// Whether it had to queue, and others still do.
    pub fn is_in_demand(&self) -> bool {
        self.own.permit.as_ref().is_some_and(Permit::is_in_demand)
    }

    /// The time so far has not been the backend's.
    pub fn restart(&mut self) {
        self.own.permit.iter_mut().for_each(Permit::restart);
    }

    /// What the backend is told if the permit is dropped now.
    pub fn set_ending(&mut self, ending: Ending) {
        self.own.permit.iter_mut().for_each(|permit| permit.ending = ending);
    }
}

/// Takes a permit for the loader `id`, or a position in its queue.
pub(super) fn enter<K, V>(
    services: &Services<K, V>,
    id: u64,
    Queueing { is_nested, request }: Queueing,
) -> Result<Permit<'_>, Overloaded> {
    let always_queues = request.always_queues || is_nested;
    services.backend.enter(Request { loader: id, always_queues, ..request }).ok_or_else(|| {
        services.overloads.bump();
        services.tracer.overloaded();
        Overloaded
    })
}
