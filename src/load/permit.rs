//! One loader's right to run under the cap: a permit of its own, or one that is lent to it.

use std::mem::ManuallyDrop;

use super::backend::Permit;
use super::host::Services;
use super::running::LoaderId;
use super::waits::{Borrowers, Loan, bequeath};
use crate::runtime::park::unless;

/// How a load waits for a permit.
#[derive(Clone, Copy)]
pub(super) struct Queueing {
    /// A loader waits for it. So it tries to borrow first, and is never turned away.
    pub is_nested: bool,
    pub always_queues: bool,
    /// Other callers are taking the key's old value, and count on this load to replace it in time.
    pub goes_first: bool,
}

/// The queue for permits is full.
pub(super) struct Overloaded;

/// A permit, or a position in the queue for one.
pub(super) struct OwnPermit<'c> {
    // Dropped by hand, so that the usual miss needs no flag for it.
    permit: ManuallyDrop<Option<Permit<'c>>>,
    borrowers: &'c Borrowers,
    id: u64,
}

impl<'c> OwnPermit<'c> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn new<K, V>(services: &'c Services<K, V>, id: u64, permit: Option<Permit<'c>>) -> Self {
        Self { permit: ManuallyDrop::new(permit), borrowers: &services.borrowers, id }
    }
}

impl Drop for OwnPermit<'_> {
    #[cfg_attr(not(debug_assertions), inline(always))]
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
        let may_borrow = permit.is_none() && queueing.is_nested && services.limiter.is_some();
        let mut loan = may_borrow.then(borrow);
        if permit.is_none() && loan.as_ref().is_none_or(|loan| loan.granted.result().is_none()) {
            permit = enter(services, queueing)?;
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

    pub async fn granted(&mut self) {
        let turn = self.own.permit.as_ref().and_then(Permit::turn);
        let Some((turn, loan)) = turn.zip(self.loan.as_ref()) else { return };
        match unless(turn.finished(), loan.granted.finished()).await {
            Some(()) => *self.own.permit = None,
            None => self.loan = None,
        }
    }

    /// Whether it had to queue, and others still do.
    pub fn is_in_demand(&self) -> bool {
        self.own.permit.as_ref().is_some_and(Permit::is_in_demand)
    }

    /// A permit that is dropped while its loader runs tells the cap that the load was abandoned.
    pub fn set_running(&mut self, is_running: bool) {
        self.own.permit.iter_mut().for_each(|permit| permit.is_running = is_running);
    }
}

/// Takes a permit, or a position in its queue. `None` if there is no cap.
pub(super) fn enter<K, V>(
    services: &Services<K, V>,
    Queueing { is_nested, always_queues, goes_first }: Queueing,
) -> Result<Option<Permit<'_>>, Overloaded> {
    let Some(limiter) = &services.limiter else { return Ok(None) };
    limiter.enter(always_queues || is_nested, goes_first).map(Some).ok_or_else(|| {
        services.overloads.bump();
        services.tracer.overloaded();
        Overloaded
    })
}
