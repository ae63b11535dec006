//! The shared lease on its own, as a named lock.

use std::fmt;
use std::time::Duration;

use super::fleet::{LEASE_RANGE, check_range};
use super::hold::{Backoff, Hold};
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
pub struct Lock(Hold);

impl Fleet {
    /// Takes the lock `name` for `timeout` (10 ms to 24 hours), or returns `None` if others
    /// have held it for all of `wait`. A zero `wait` tries once. Waiters are not queued in order.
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
        let name = name::lock(name).into();
        let mut backoff = Backoff::new(wait);
        loop {
            let hold = Hold::acquire(&self.link, &name, timeout).await?;
            if hold.is_some() || !backoff.pause().await {
                return Ok(hold.map(Lock));
            }
        }
    }
}

impl Lock {
    /// Starts the timeout again. `false` means that the lock has been lost.
    pub fn renew(&self) -> Result<bool, Error> {
        block_on(self.renew_async())
    }

    /// [`Lock::renew`] for async callers.
    pub async fn renew_async(&self) -> Result<bool, Error> {
        self.0.renew().await
    }

    /// Releases the lock. `false` means that it had been lost, and nothing was changed.
    pub fn release(self) -> Result<bool, Error> {
        block_on(self.release_async())
    }

    /// [`Lock::release`] for async callers.
    pub async fn release_async(self) -> Result<bool, Error> {
        self.0.release().await
    }
}

impl fmt::Debug for Lock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lock").finish_non_exhaustive()
    }
}
