//! Drives a [`Store`] of the user's, one blocking call after another.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::request::{
    Driver, Notice, OnEvent, Op, Reply, Request, RequestResult, Watch, claim_in_steps,
};
use crate::remote::background::poll_pause;
use crate::remote::lease::{LEASE_RANGE, random_token};
use crate::remote::{Error, ErrorKind, Store};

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
        let run = |request: &&Request| match self.run_one(&request.name, &request.op, watch) {
            Err(error) if error.kind() == ErrorKind::Unavailable => Err(error),
            outcome => Ok(outcome),
        };
        batch.iter().map(run).collect()
    }

    fn listen(&self, channel: &str, on_event: OnEvent<'_>) -> Result<(), Error> {
        self.store.listen(channel, on_event)
    }
}

impl Unbatched {
    fn run_one(&self, name: &str, op: &Op, watch: &Watch) -> RequestResult {
        let store = &*self.store;
        let get = || watch.during(|| store.get(name));
        let acquire = |owner, lease| watch.during(|| store.acquire(name, owner, lease));
        let release = |owner| watch.during(|| store.release(name, owner));
        let publish =
            |owner, value: &[u8], keep| watch.during(|| store.publish(name, owner, value, keep));
        let invalidate = |name: &str, notice: &Notice| {
            watch.during(|| store.invalidate(name, &notice.channel, &notice.bytes))
        };
        // A store sends a notice only with an invalidation, so this invalidates an unused name.
        let announce = |notice: &Notice| invalidate(&notice.channel, notice);
        Ok(Reply::Done(match op {
            Op::Get => return get().map(Reply::Value),
            Op::Claim { owner, lease, seen } => {
                return claim_in_steps(*owner, *lease, seen, &|op| self.run_one(name, &op, watch));
            }
            Op::Acquire { owner, lease } => acquire(*owner, *lease)?,
            Op::Renew { owner, lease } => watch.during(|| store.renew(name, *owner, *lease))?,
            Op::Release { owner } => release(*owner)?,
            Op::Publish { owner, value, keep, .. } => publish(*owner, value, *keep)?,
            Op::Invalidate { notice } => invalidate(name, notice).map(|()| true)?,
            Op::Write { value, keep, notice } => {
                // If a load takes the lease between these steps, the next round invalidates it.
                self.retry(|owner, lease| {
                    invalidate(name, notice)?;
                    Ok(acquire(owner, lease)?
                        && publish(owner, value, *keep).inspect_err(|_| _ = release(owner))?)
                })?;
                // A whole load may have run between them, and its process has kept a copy.
                announce(notice).map(|()| true)?
            }
            Op::Raise { mark, notice } => {
                self.retry(|owner, lease| {
                    let raise = || {
                        let stored = get()?.unwrap_or_default();
                        publish(owner, mark.as_bytes().max(&stored), Duration::MAX)
                    };
                    Ok(acquire(owner, lease)? && raise().inspect_err(|_| _ = release(owner))?)
                })?;
                notice.iter().try_for_each(announce).map(|()| true)?
            }
        }))
    }

    /// Repeats a change that needs the lease for a moment, while others have it.
    fn retry(&self, change: impl Fn(u128, Duration) -> Result<bool, Error>) -> Result<(), Error> {
        let lease = (self.timeout * 4).clamp(*LEASE_RANGE.start(), *LEASE_RANGE.end());
        let (start, mut times_busy) = (Instant::now(), 0);
        while !change(random_token()?, lease)? {
            if start.elapsed() > self.timeout {
                return Err(Error::refused("other processes kept taking the lease"));
            }
            times_busy += 1;
            thread::sleep(poll_pause(times_busy));
        }
        Ok(())
    }
}
