//! A shared lease from its owner's side: taken, renewed, and released however it ends.

use std::collections::VecDeque;
use std::mem;
use std::ops::RangeInclusive;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::background::{sleep, spawn};
use super::transport::{
    Batch, Claim, Notice, Op, Pending, Priority, Reply, Request, RequestResult, Transport,
};
use super::{Error, ErrorKind};

pub(super) const LEASE_RANGE: RangeInclusive<Duration> =
    Duration::from_millis(10)..=Duration::from_hours(24);
/// An ended lease stays in the schedule until it is due, so even a long one is renewed this often.
const MAX_RENEWAL_INTERVAL: Duration = Duration::from_secs(5);

/// A token that no other attempt, process or host has. Never zero.
pub(super) fn random_token() -> Result<u128, Error> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(Error::unavailable)?;
    Ok(u128::from_be_bytes(bytes) | 1)
}

/// Bits that differ between processes, forked ones too. They keep no secret.
pub(super) fn random_bits() -> u64 {
    getrandom::u64().unwrap_or_else(|_| fastrand::u64(..))
}

/// The term of a lease that is held for a few requests only.
pub(super) fn brief_lease(timeout: Duration) -> Duration {
    (timeout * 4).clamp(*LEASE_RANGE.start(), *LEASE_RANGE.end())
}

/// A lease that this process may hold. Dropping it releases the lease in the background.
///
/// Each request about it keeps it alive until the answer. So it is released even if the answer
/// is lost or its caller has gone, and the release never overtakes the claim.
pub(super) struct ServerLease {
    pub transport: Arc<Transport>,
    pub name: Arc<str>,
    pub owner: u128,
    term: Duration,
    /// Whether the server may still count this owner as the holder.
    may_be_held: Mutex<bool>,
}

impl ServerLease {
    pub fn new(
        transport: &Arc<Transport>,
        name: Arc<str>,
        term: Duration,
    ) -> Result<Arc<Self>, Error> {
        let (transport, owner) = (transport.clone(), random_token()?);
        Ok(Arc::new(Self { transport, name, owner, term, may_be_held: Mutex::new(false) }))
    }

    /// Takes the lease for one term.
    pub fn acquire(self: &Arc<Self>) -> Pending {
        let op = Op::Acquire { owner: self.owner, lease: self.term };
        self.send(&mut self.transport.batch(), op, Priority::FollowUp, |lease, outcome| {
            *lease.may_be_held.lock() = may_have_won(outcome);
        })
    }

    /// See [`Op::Claim`]. A lease that is won is renewed from then on.
    pub fn claim(
        self: &Arc<Self>,
        batch: &mut Batch,
        seen: Vec<u8>,
        oust: Option<u128>,
        renewer: &Arc<Renewer>,
    ) -> Pending {
        let priority = if seen.is_empty() { Priority::New } else { Priority::FollowUp };
        let op = Op::Claim(Claim { owner: self.owner, lease: self.term, seen, oust });
        let renewer = renewer.clone();
        self.send(batch, op, priority, move |lease, outcome| {
            // An unbatched claim knows how far it got, and cleans up after itself.
            let is_settled = outcome.is_err() && !lease.transport.driver.is_pipelined();
            *lease.may_be_held.lock() = may_have_won(outcome) && !is_settled;
            if let Ok(Reply::Won { .. }) = outcome {
                renewer.schedule(lease, Instant::now());
            }
        })
    }

    /// See [`Op::Seize`].
    pub fn seize(self: &Arc<Self>, batch: &mut Batch) -> Pending {
        let op = Op::Seize { owner: self.owner, lease: self.term };
        self.send(batch, op, Priority::Change, |lease, outcome| {
            *lease.may_be_held.lock() = may_have_won(outcome);
        })
    }

    /// See [`Op::Write`].
    pub fn write(self: &Arc<Self>, (value, keep): (Vec<u8>, Duration), notice: Notice) -> Pending {
        let op = Op::Write { owner: self.owner, value, keep, notice };
        self.send(&mut self.transport.batch(), op, Priority::Change, |lease, outcome| {
            *lease.may_be_held.lock() = outcome.is_err();
        })
    }

    pub fn renew(self: &Arc<Self>) -> Pending {
        self.send(&mut self.transport.batch(), self.renewal(), Priority::Renewal, |_, _| ())
    }

    fn renewal(&self) -> Op {
        Op::Renew { owner: self.owner, lease: self.term }
    }

    /// See [`Op::Publish`].
    pub fn publish(
        self: &Arc<Self>,
        batch: &mut Batch,
        (value, keep): (Vec<u8>, Duration),
        witness: Vec<u8>,
    ) -> Pending {
        let op = Op::Publish { owner: self.owner, value, keep, witness };
        self.send(batch, op, Priority::Change, |lease, outcome| {
            *lease.may_be_held.lock() = outcome.is_err();
        })
    }

    /// Gives `Done(false)` if the lease was lost before.
    pub fn release(self: &Arc<Self>, batch: &mut Batch) -> Pending {
        *self.may_be_held.lock() = false;
        batch.add(Request::new(&self.name, Op::Release { owner: self.owner }), Priority::Change)
    }

    fn send(
        self: &Arc<Self>,
        batch: &mut Batch,
        op: Op,
        priority: Priority,
        answered: impl FnOnce(&Arc<Self>, &RequestResult) + Send + 'static,
    ) -> Pending {
        let lease = self.clone();
        batch.add_then(Request::new(&self.name, op), priority, move |outcome| {
            outcome.inspect(|outcome| answered(&lease, outcome));
        })
    }
}

fn may_have_won(outcome: &RequestResult) -> bool {
    match outcome {
        Ok(reply) => matches!(reply, Reply::Won { .. } | Reply::Done(true)),
        Err(error) => error.kind() == ErrorKind::Unavailable,
    }
}

impl Drop for ServerLease {
    fn drop(&mut self) {
        if *self.may_be_held.get_mut() {
            let release = Request::new(&self.name, Op::Release { owner: self.owner });
            self.transport.batch().add(release, Priority::Change);
        }
    }
}

/// Renews the leases of all of a fleet's loads, many in one batch.
pub(super) struct Renewer {
    interval: Duration,
    limit: Duration,
    schedule: Mutex<RenewalList>,
}

#[derive(Default)]
struct RenewalList {
    /// In order of `due`, since all have the same interval.
    renewals: VecDeque<Renewal>,
    has_task: bool,
}

struct Renewal {
    lease: Weak<ServerLease>,
    won: Instant,
    due: Instant,
}

impl Renewer {
    pub fn new(term: Duration, limit: Duration) -> Arc<Self> {
        let interval = (term / 3).min(MAX_RENEWAL_INTERVAL);
        Arc::new(Self { interval, limit, schedule: Mutex::default() })
    }

    fn schedule(self: &Arc<Self>, lease: &Arc<ServerLease>, won: Instant) {
        let mut schedule = self.schedule.lock();
        let (lease, due) = (Arc::downgrade(lease), Instant::now() + self.interval);
        schedule.renewals.push_back(Renewal { lease, won, due });
        if !mem::replace(&mut schedule.has_task, true) {
            drop(schedule);
            spawn(self.clone().run());
        }
    }

    async fn run(self: Arc<Self>) {
        while let Some(pause) = self.next_pause() {
            sleep(pause).await;
            // Those that are nearly due go too, which makes for fewer and larger batches.
            let horizon = Instant::now() + self.interval / 8;
            let due: Vec<_> = {
                let renewals = &mut self.schedule.lock().renewals;
                let count = renewals.partition_point(|renewal| renewal.due <= horizon);
                renewals.drain(..count).collect()
            };
            self.renew(due);
        }
    }

    fn next_pause(&self) -> Option<Duration> {
        let mut schedule = self.schedule.lock();
        schedule.has_task = !schedule.renewals.is_empty();
        Some(schedule.renewals.front()?.due.saturating_duration_since(Instant::now()))
    }

    fn renew(self: &Arc<Self>, due: Vec<Renewal>) {
        let mut batch = None;
        for Renewal { lease, won, .. } in due {
            let Some(lease) = lease.upgrade() else { continue };
            if won.elapsed() >= self.limit || !*lease.may_be_held.lock() {
                continue;
            }
            let batch = batch.get_or_insert_with(|| lease.transport.batch());
            let (renewer, request) = (self.clone(), Request::new(&lease.name, lease.renewal()));
            batch.add_then(request, Priority::Renewal, move |outcome| {
                // After an error the lease may well be alive.
                if !matches!(outcome, Some(Ok(Reply::Done(false)))) {
                    renewer.schedule(&lease, won);
                }
            });
        }
    }
}
