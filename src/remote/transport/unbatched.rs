//! Drives a [`Store`] of the user's, one blocking call after another.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::request::{
    Driver, Found, Notice, OnEvent, Op, Reply, Request, RequestResult, Watch, claim_in_steps,
};
use crate::remote::background::poll_pause;
use crate::remote::lease::{brief_lease, random_token};
use crate::remote::records;
use crate::remote::{Error, ErrorKind, Store};

/// A store sends a notice with every invalidation. Nobody listens on this channel.
const NOWHERE: &str = "herdless:nowhere";
/// A store cannot extend a record's life without writing it, so each is kept at least this long.
const RECORD_KEEP: Duration = Duration::from_hours(30 * 24);

pub(super) struct Unbatched {
    pub store: Arc<dyn Store>,
    pub timeout: Duration,
}

impl Driver for Unbatched {
    fn is_pipelined(&self) -> bool {
        false
    }

    fn server_of(&self, _: &str) -> usize {
        0
    }

    fn address(&self, _: usize) -> String {
        "custom".into()
    }

    fn run(
        &self,
        _: usize,
        batch: &[&Request],
        watch: &Watch,
    ) -> Result<Vec<RequestResult>, Error> {
        let (store, timeout) = (&*self.store, self.timeout);
        let run =
            |Request { name, op, .. }: &Request| Calls { store, name, watch, timeout }.run(op);
        let run = |request: &&Request| match run(request) {
            Err(error) if error.kind() == ErrorKind::Unavailable => Err(error),
            outcome => Ok(outcome),
        };
        batch.iter().map(run).collect()
    }

    fn listen(&self, channel: &str, on_event: OnEvent<'_>) -> Result<(), Error> {
        self.store.listen(channel, on_event)
    }
}

/// The calls that make up one request.
struct Calls<'a> {
    store: &'a dyn Store,
    name: &'a str,
    watch: &'a Watch,
    timeout: Duration,
}

impl Calls<'_> {
    fn run(&self, op: &Op) -> RequestResult {
        let found = |bytes| Reply::Value(Found { bytes, incarnation: None });
        Ok(Reply::Done(match *op {
            Op::Get => return self.get().map(found),
            Op::Claim(ref claim) => return claim_in_steps(claim, &|op| self.run(&op)),
            Op::Acquire { owner, lease } => self.acquire(owner, lease)?,
            Op::Renew { owner, lease } => {
                self.watch.during(|| self.store.renew(self.name, owner, lease))?
            }
            Op::Release { owner } => self.release(owner)?,
            Op::Publish { owner, ref value, keep, .. } => self.publish(owner, value, keep)?,
            // Only an invalidation ends another's lease.
            Op::Seize { owner, lease } => {
                let is_won = self.acquire(owner, lease)?
                    || self.invalidate(None).and_then(|()| self.acquire(owner, lease))?;
                return Ok(Reply::of_claim(is_won, None));
            }
            Op::Write { owner, ref value, keep, ref notice } => {
                self.publish(owner, value, keep)? && self.announce(notice).map(|()| true)?
            }
            Op::Invalidate { ref notice } => self.invalidate(notice.as_ref()).map(|()| true)?,
            Op::Announce { ref notice } => self.announce(notice).map(|()| true)?,
            Op::Ensure { kind, keep, .. } => {
                let create = |stored: Option<&[u8]>| stored.is_none().then(|| kind.fresh());
                return self.update(keep, create).map(found);
            }
            Op::Advance { keep } => {
                let next = |stored: Option<&[u8]>| records::next_generation(stored.unwrap_or(b""));
                self.update(keep, |stored| Some(next(stored))).map(|_| true)?
            }
            Op::Log { tag, keep } => {
                match self.update(keep, |log| Some(records::appended(log?, tag))) {
                    // With no log, no running load can take its tags for untouched.
                    Err(error) if error.kind() == ErrorKind::Refused => {
                        self.invalidate(None).map(|()| true)?
                    }
                    updated => updated.map(|_| true)?,
                }
            }
        }))
    }

    fn get(&self) -> Result<Option<Vec<u8>>, Error> {
        self.watch.during(|| self.store.get(self.name))
    }

    fn acquire(&self, owner: u128, lease: Duration) -> Result<bool, Error> {
        self.watch.during(|| self.store.acquire(self.name, owner, lease))
    }

    fn release(&self, owner: u128) -> Result<bool, Error> {
        self.watch.during(|| self.store.release(self.name, owner))
    }

    fn publish(&self, owner: u128, value: &[u8], keep: Duration) -> Result<bool, Error> {
        self.watch.during(|| self.store.publish(self.name, owner, value, keep))
    }

    fn invalidate(&self, notice: Option<&Notice>) -> Result<(), Error> {
        let (channel, bytes) = notice.map_or((NOWHERE, &[][..]), |it| (&it.channel, &it.bytes));
        match self.watch.during(|| self.store.invalidate(self.name, channel, bytes)) {
            Err(error) if error.is_of_the_notice() && notice.is_none() => Ok(()),
            outcome => outcome,
        }
    }

    /// A store sends a notice only with an invalidation, so this invalidates an unused name.
    fn announce(&self, notice: &Notice) -> Result<(), Error> {
        let unused = Calls { name: &notice.channel, ..*self };
        unused.invalidate(Some(notice)).map_err(Error::of_the_notice)
    }

    /// Gives the record as it stands after `change`, which gives `None` to leave it as it is. The
    /// record's lease makes that one step.
    fn update(
        &self,
        keep: Duration,
        change: impl Fn(Option<&[u8]>) -> Option<Vec<u8>>,
    ) -> Result<Option<Vec<u8>>, Error> {
        let (start, mut times_busy) = (Instant::now(), 0);
        loop {
            let stored = self.get()?;
            if change(stored.as_deref()).is_none() {
                return Ok(stored);
            }
            let owner = random_token()?;
            let replace = || {
                let Some(next) = change(self.get()?.as_deref()) else { return Ok(None) };
                Ok(self.publish(owner, &next, keep.max(RECORD_KEEP))?.then_some(next))
            };
            if self.acquire(owner, brief_lease(self.timeout))? {
                match replace() {
                    Ok(Some(next)) => return Ok(Some(next)),
                    unchanged => _ = self.release(owner).and(unchanged)?,
                }
            }
            if start.elapsed() > self.timeout && times_busy > 0 {
                return Err(Error::refused("other processes kept taking the lease").passing());
            }
            times_busy += 1;
            thread::sleep(poll_pause(times_busy));
        }
    }
}
