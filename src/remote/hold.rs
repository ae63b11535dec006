//! A shared lease from its owner's side: taken, renewed, and released however it ends.

use std::sync::Arc;
use std::time::{Duration, Instant};

use scheduled_thread_pool::JobHandle;

use super::Error;
use super::link::{Link, Priority, sleep};

/// A cancelled renewal stays queued until it is due, so even a long lease is renewed this often.
const MAX_RENEWAL_INTERVAL: Duration = Duration::from_secs(5);
const FIRST_POLL: Duration = Duration::from_millis(4);
pub(super) const LAST_POLL: Duration = Duration::from_millis(200);

/// A token that no other attempt, process or host has. Never zero.
pub(super) fn random_token() -> Result<u128, Error> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(Error::unavailable)?;
    Ok(u128::from_be_bytes(bytes) | 1)
}

/// A lease that this process may hold. Dropping it releases the lease in the background.
pub(super) struct Hold {
    link: Arc<Link>,
    name: Arc<str>,
    owner: u128,
    lease: Duration,
    renewal: Option<JobHandle>,
    /// Whether the server may still count this owner as the holder.
    held: bool,
}

impl Hold {
    pub(super) async fn acquire(
        link: &Arc<Link>,
        name: &Arc<str>,
        lease: Duration,
    ) -> Result<Option<Self>, Error> {
        let mut hold = Self {
            link: link.clone(),
            name: name.clone(),
            owner: random_token()?,
            lease,
            renewal: None,
            held: false,
        };
        // The guard travels with the request, so a lease is released even if its answer is lost
        // or comes after the caller has gone.
        link.call(Priority::Optional, move |store| {
            hold.held = true;
            hold.held = store.acquire(&hold.name, hold.owner, lease)?;
            Ok(hold.held.then_some(hold))
        })
        .await
    }

    /// Renews the lease in the background until it is lost or given up, or `limit` has passed.
    pub(super) fn keep_renewed(&mut self, limit: Duration) {
        let (link, name) = (self.link.clone(), self.name.clone());
        let (owner, lease, start) = (self.owner, self.lease, Instant::now());
        let interval = (lease / 3).min(MAX_RENEWAL_INTERVAL);
        self.renewal = Some(self.link.schedule(interval, move || {
            if start.elapsed() >= limit {
                return None;
            }
            let renewed = link.run(|store| store.renew(&name, owner, lease));
            // After an error the lease may well be alive, so try again.
            renewed.unwrap_or(true).then_some(interval)
        }));
    }

    pub(super) async fn renew(&self) -> Result<bool, Error> {
        let (name, owner, lease) = (self.name.clone(), self.owner, self.lease);
        self.link.call(Priority::Upkeep, move |store| store.renew(&name, owner, lease)).await
    }

    /// Stores `value` and frees the lease. `false` means that the lease was lost.
    pub(super) async fn publish(mut self, value: Vec<u8>, keep: Duration) -> Result<bool, Error> {
        let link = self.link.clone();
        link.call(Priority::Required, move |store| {
            let stored = store.publish(&self.name, self.owner, &value, keep);
            // A refused value must free the lease before the caller goes on, and maybe exits.
            self.held = stored.is_err() && store.release(&self.name, self.owner).is_err();
            drop(self);
            stored
        })
        .await
    }

    /// Frees the lease. `false` means that it was lost before.
    pub(super) async fn release(mut self) -> Result<bool, Error> {
        let link = self.link.clone();
        link.call(Priority::Upkeep, move |store| {
            let released = store.release(&self.name, self.owner);
            self.held = false;
            drop(self);
            released
        })
        .await
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if let Some(renewal) = &self.renewal {
            renewal.cancel();
        }
        if self.held {
            let (link, name, owner) = (self.link.clone(), self.name.clone(), self.owner);
            let (lease, dropped) = (self.lease, Instant::now());
            self.link.schedule(Duration::ZERO, move || {
                // Behind a hung server, skip the leases that have run out by themselves.
                if dropped.elapsed() < lease {
                    let _ = link.run(|store| store.release(&name, owner));
                }
                None
            });
        }
    }
}

/// The pauses between attempts at a lease that another process holds.
pub(crate) struct Backoff {
    start: Instant,
    patience: Duration,
    step: Duration,
}

impl Backoff {
    pub fn new(patience: Duration) -> Self {
        Self { start: Instant::now(), patience, step: FIRST_POLL }
    }

    /// Sleeps, or returns `false` once patience has run out. The last pause ends at the deadline.
    pub(super) async fn pause(&mut self) -> bool {
        let left = self.patience.saturating_sub(self.start.elapsed());
        if !left.is_zero() {
            self.pause_at_most(left).await;
        }
        !left.is_zero()
    }

    pub async fn pause_at_most(&mut self, longest: Duration) {
        let jittered = self.step.mul_f64(0.5 + fastrand::f64() / 2.0);
        self.step = (self.step * 2).min(LAST_POLL);
        sleep(jittered.min(longest)).await;
    }
}
