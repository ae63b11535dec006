//! The shared lease on its own, as a named lock.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::background::{poll_pause, sleep};
use super::fleet::check_range;
use super::lease::{LEASE_RANGE, ServerLease};
use super::{Error, Fleet, name};
use crate::runtime::park::block_on;

/// A named lock that one process of a fleet holds, until it is released or times out.
///
/// The lock is **advisory**. A holder that is paused past the timeout, or whose server restarts,
/// fails over or evicts the lock, goes on running beside the next holder. Use it to avoid
/// duplicate work, never to keep data correct.
///
/// Dropping it releases it in the background. Before the process exits, call [`Lock::release`].
#[must_use = "dropping a lock releases it"]
pub struct Lock(Arc<ServerLease>);

impl Fleet {
    /// Takes the lock `name`, which the server frees after `timeout` (10 ms to 24 hours) unless
    /// it is renewed.
    ///
    /// While another holds the lock, this keeps trying for up to `wait`, and then returns `None`.
    /// A zero `wait` tries once. Waiters get the lock in no particular order.
    ///
    /// ```no_run
    /// # use std::time::Duration;
    /// # let fleet = herdless::remote::Fleet::open("redis://127.0.0.1")?;
    /// if let Some(lock) = fleet.lock("nightly report", Duration::from_secs(60), Duration::ZERO)? {
    ///     // Write the report.
    ///     lock.release()?;
    /// }
    /// # Ok::<(), herdless::remote::Error>(())
    /// ```
    pub fn lock(
        &self,
        name: &str,
        timeout: Duration,
        wait: Duration,
    ) -> Result<Option<Lock>, Error> {
        block_on(self.lock_async(name, timeout, wait))
    }

    /// [`Fleet::lock`] for async callers.
    pub async fn lock_async(
        &self,
        name: &str,
        timeout: Duration,
        wait: Duration,
    ) -> Result<Option<Lock>, Error> {
        check_range("a lock's timeout", timeout, LEASE_RANGE)?;
        let lease = ServerLease::new(&self.transport, name::lock(name).into(), timeout)?;
        let (start, mut times_busy) = (Instant::now(), 0u32);
        while !lease.acquire().await?.is_done() {
            let left = wait.saturating_sub(start.elapsed());
            if left.is_zero() {
                return Ok(None);
            }
            times_busy = times_busy.saturating_add(1);
            sleep(poll_pause(times_busy).min(left)).await;
        }
        Ok(Some(Lock(lease)))
    }
}

impl Lock {
    /// Starts the timeout again. `false` means that the lock has been lost.
    pub fn renew(&self) -> Result<bool, Error> {
        block_on(self.renew_async())
    }

    /// [`Lock::renew`] for async callers.
    pub async fn renew_async(&self) -> Result<bool, Error> {
        Ok(self.0.renew().await?.is_done())
    }

    /// Releases the lock. `false` means that it had been lost, and nothing was changed.
    pub fn release(self) -> Result<bool, Error> {
        block_on(self.release_async())
    }

    /// [`Lock::release`] for async callers.
    pub async fn release_async(self) -> Result<bool, Error> {
        let released = self.0.release(&mut self.0.transport.batch());
        Ok(released.await?.is_done())
    }
}

impl fmt::Debug for Lock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lock").finish_non_exhaustive()
    }
}
