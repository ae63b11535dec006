//! The state machine as users see it through `Cache::claim`.

use std::fmt;
use std::sync::Arc;

use super::holder::Holder;
use super::{Core, Lease, running};
use crate::engine::counters::Count;
use crate::engine::{LoadKey, ManualClaimant, Verdict};
use crate::runtime::park::{Caller, block_on};
use crate::runtime::time::{Clock, Nanos};
use crate::value::flight::{Fault, Flight, Outcome};
use crate::value::item::Source;

/// What [`Cache::claim`](crate::Cache::claim) found.
// Exhaustive on purpose: a caller could do nothing sensible with a kind that it did not know.
#[derive(Debug)]
#[must_use = "a dropped lease gives up the load"]
pub enum Claim<K, V> {
    /// A value within its TTL.
    Fresh(V),
    /// A value that is past its TTL but may still be served. Another caller is reloading it, or the
    /// key is in its [backoff](crate::Builder::backoff).
    Stale(V),
    /// The key needs loading, and this caller is the one to do it. [`Lease::previous`] has its old
    /// value, if any.
    Lease(Lease<K, V>),
    /// There is no value to serve yet. Another caller is loading the key, or it is in its
    /// [backoff](crate::Builder::backoff).
    Wait(Waiter<V>),
}

/// Waits for another caller's load, or for a backoff to end. It does not keep the cache alive.
///
/// ```
/// # use herdless::{Cache, Claim};
/// let cache = Cache::new(10);
/// let Claim::Lease(lease) = cache.claim(&1) else { panic!() };
/// let Claim::Wait(waiter) = cache.claim(&1) else { panic!() };
/// lease.publish("one");
/// assert_eq!(waiter.wait(), Some("one"));
/// ```
pub struct Waiter<V> {
    awaited: Awaited<V>,
    clock: Clock,
    /// When claiming again may help.
    until: Nanos,
}

enum Awaited<V> {
    /// With the tag generation at the time of joining.
    Flight(Arc<Flight<V>>, u64),
    Retry(Option<Fault>),
}

impl<V: Clone> Waiter<V> {
    /// Blocks until the load ends, and returns its value if it brought one.
    ///
    /// After `None`, call [`claim`](crate::Cache::claim) again, or look at [`error`](Self::error).
    /// It means that the load failed, found no value, was given up or was overtaken by a write, or
    /// that its lease, the key's backoff or the cache's
    /// [`wait_timeout`](crate::Builder::wait_timeout) ran out.
    pub fn wait(&self) -> Option<V> {
        block_on(self.wait_as(Caller::Thread))
    }

    /// As [`wait`](Self::wait), for async code.
    pub async fn wait_async(&self) -> Option<V> {
        self.wait_as(Caller::Task).await
    }

    async fn wait_as(&self, caller: Caller) -> Option<V> {
        let Awaited::Flight(flight, generation) = &self.awaited else {
            caller.sleep(&self.clock, self.until).await;
            return None;
        };
        match caller.wait(&flight.outcome, &self.clock, self.until).await? {
            Outcome::Loaded { value, good_through } if generation <= good_through => {
                Some(value.clone())
            }
            _ => None,
        }
    }

    /// The error that the load ended with, or the key's last one during a backoff. `None` if there
    /// is no such error, or if its type is not `E`.
    pub fn error<E: Send + Sync + 'static>(&self) -> Option<Arc<E>> {
        let fault = match &self.awaited {
            Awaited::Retry(fault) => fault.as_ref()?,
            Awaited::Flight(flight, _) => match flight.outcome.result()? {
                Outcome::Failed(fault) => fault,
                _ => return None,
            },
        };
        let Fault::Error(error) = fault else { return None };
        error.clone().downcast().ok()
    }
}

impl<V> fmt::Debug for Waiter<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let backing_off = matches!(self.awaited, Awaited::Retry(_));
        f.debug_struct("Waiter").field("backing_off", &backing_off).finish_non_exhaustive()
    }
}

impl<K, V: Clone> Core<K, V> {
    pub fn claim<Q: LoadKey<K> + ?Sized>(&self, hash: u32, key: &Q) -> Claim<K, V> {
        let engine = &*self.engine;
        let wait = |awaited, until: Nanos| {
            let until = until.min(engine.clock.exact() + engine.settings.wait_timeout);
            Claim::Wait(Waiter { awaited, clock: engine.clock.clone(), until })
        };
        let mut claimant = ManualClaimant { flight_id: running::new_id(), wants_previous: true };
        let claim = match engine.claim(hash, key, &mut claimant) {
            Verdict::Serve(served) if served.source == Source::Fresh => Claim::Fresh(served.value),
            Verdict::Serve(served) => Claim::Stale(served.value),
            Verdict::Lead(won) => {
                if won.is_takeover {
                    self.tracer.took_over(won.flight.takeovers);
                }
                let mut holder = Holder::new(self.detach(), hash, won.flight);
                let key = key.to_key();
                holder.begin();
                Claim::Lease(Lease { holder, key, previous: won.previous })
            }
            Verdict::Follow(flight) => {
                engine.counters.bump(Count::Coalesced);
                let until = engine.next_look(&flight);
                wait(Awaited::Flight(flight, engine.tag_generation()), until)
            }
            Verdict::BackOff { fault, until } => wait(Awaited::Retry(fault), until),
            Verdict::Recursive => unreachable!("a manual claim runs no loader"),
        };
        engine.count_read(match claim {
            Claim::Fresh(_) => Count::Hits,
            Claim::Stale(_) => Count::StaleHits,
            Claim::Lease(_) | Claim::Wait(_) => Count::Misses,
        });
        claim
    }
}
