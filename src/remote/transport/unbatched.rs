//! Drives a [`Store`] of the user's, one blocking call after another.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::request::{Driver, Notice, Op, Reply, Request, RequestResult, Watch};
use crate::remote::background::poll_pause;
use crate::remote::envelope::head;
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
        let run = |request: &&Request| match self.run_one(request, watch) {
            Err(error) if error.kind() == ErrorKind::Unavailable => Err(error),
            outcome => Ok(outcome),
        };
        batch.iter().map(run).collect()
    }
}

impl Unbatched {
    fn run_one(&self, Request { name, op, .. }: &Request, watch: &Watch) -> RequestResult {
        let store = &*self.store;
        let get = || watch.during(|| store.get(name));
        let acquire = |owner, lease| watch.during(|| store.acquire(name, owner, lease));
        let release = |owner| watch.during(|| store.release(name, owner));
        let publish =
            |owner, value: &[u8], keep| watch.during(|| store.publish(name, owner, value, keep));
        let invalidate = |name: &str, notice: &Notice| {
            watch.during(|| store.invalidate(name, &notice.channel, &notice.bytes))
        };
        Ok(Reply::Done(match op {
            Op::Get => return get().map(Reply::Value),
            Op::Claim { owner, lease, seen } => {
                let unseen = || Ok::<_, Error>(get()?.filter(|value| head(value) != seen));
                if let Some(value) = unseen()? {
                    return Ok(Reply::Value(Some(value)));
                }
                if !acquire(*owner, *lease).inspect_err(|_| _ = release(*owner))? {
                    return Ok(Reply::Done(false));
                }
                // The last holder may have published between the read and the lease.
                return match unseen() {
                    Ok(None) => Ok(Reply::Won { witness: Vec::new() }),
                    found => release(*owner).and(found).map(Reply::Value),
                };
            }
            Op::Acquire { owner, lease } => acquire(*owner, *lease)?,
            Op::Renew { owner, lease } => watch.during(|| store.renew(name, *owner, *lease))?,
            Op::Release { owner } => release(*owner)?,
            Op::Publish { owner, value, keep, .. } => publish(*owner, value, *keep)?,
            Op::Invalidate { notice } => invalidate(name, notice).map(|()| true)?,
            // The second invalidation of a contended write stops the load that got in between.
            Op::Write { value, keep, notice } => self.retry(|owner, lease| {
                invalidate(name, notice)?;
                Ok(acquire(owner, lease)?
                    && publish(owner, value, *keep).inspect_err(|_| _ = release(owner))?)
            })?,
            Op::Raise { mark, notice } => {
                self.retry(|owner, lease| {
                    let raise = || {
                        let stored = get()?.unwrap_or_default();
                        publish(owner, mark.as_bytes().max(&stored), Duration::MAX)
                    };
                    Ok(acquire(owner, lease)? && raise().inspect_err(|_| _ = release(owner))?)
                })?;
                // A notice can only be sent with an invalidation, so this one removes nothing.
                notice.iter().try_for_each(|notice| invalidate(&notice.channel, notice))?;
                true
            }
        }))
    }

    /// Repeats a change that needs the lease for a moment, while others have it.
    fn retry(&self, change: impl Fn(u128, Duration) -> Result<bool, Error>) -> Result<bool, Error> {
        let lease = (self.timeout * 4).clamp(*LEASE_RANGE.start(), *LEASE_RANGE.end());
        let (start, mut times_busy) = (Instant::now(), 0);
        while !change(random_token()?, lease)? {
            if start.elapsed() > self.timeout {
                return Err(Error::refused("other processes kept taking the lease"));
            }
            times_busy += 1;
            thread::sleep(poll_pause(times_busy));
        }
        Ok(true)
    }
}
