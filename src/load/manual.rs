//! Loads that the user runs by hand, through `Cache::claim`.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;

use super::host::{Core, Detached, Host};
use super::lease::{Ending, LeaseGuard};
use super::running;
use crate::engine::counters::Count;
use crate::engine::{Engine, LoadKey, Verdict, Wish};
use crate::runtime::park::{Caller, block_on};
use crate::runtime::time::{Clock, Nanos};
use crate::value::flight::{Fault, Flight, Outcome, Work};
use crate::value::item::{Item, Previous, Source, StoreMode};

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

/// The right to load one key, which one caller has at a time. From
/// [`Cache::claim`](crate::Cache::claim). End it with [`publish`](Self::publish) or
/// [`fail`](Self::fail).
///
/// Once its [time](crate::Builder::lease) has run out, another caller may load the key too. Its
/// result is still stored, unless the key has been written or invalidated since the claim, or a
/// later load's result is there already. A lease does not keep the cache alive.
///
/// Dropping it lets one waiting caller load the key at once. If that happens twice in a row while
/// callers wait, the key [pauses](crate::Builder::backoff) before its next load.
#[must_use = "dropping a lease gives up the load"]
pub struct Lease<K, V> {
    guard: LeaseGuard<K, V, Detached<K, V>>,
    key: K,
    previous: Option<Previous<V>>,
}

impl<K, V> Lease<K, V> {
    /// The key to load.
    pub fn key(&self) -> &K {
        &self.key
    }

    /// The key's old value, if the cache still had one.
    pub fn previous(&self) -> Option<&Previous<V>> {
        self.previous.as_ref()
    }

    /// Stores a value, or an [`Item`] with a TTL of its own, and gives it to the waiters.
    ///
    /// Returns false if a write, an invalidation or a later load kept it from being stored.
    pub fn publish(self, value: impl Into<Item<V>>) -> bool
    where
        V: Clone,
    {
        let Self { mut guard, key, .. } = self;
        match value.into() {
            Item { overrides, mode: StoreMode::Private, .. } => {
                guard.keep_private(None, overrides);
                false
            }
            Item { value: Some(value), overrides, mode, .. } => {
                let host = guard.host.clone();
                let is_stored = guard.publish(|| key, value, overrides, mode).1;
                host.engine(Engine::wait_for_memory);
                is_stored
            }
            Item { failure: Some(failure), .. } => {
                guard.end(Ending::Failed(Fault::Error(failure.error())))
            }
            absent => guard.end(Ending::Absent(absent.overrides)),
        }
    }

    /// Ends the load with `error`. The waiting callers get it, and it counts towards the key's
    /// [backoff](crate::Builder::backoff).
    pub fn fail<E: Send + Sync + 'static>(mut self, error: E) {
        self.guard.end(Ending::Failed(Fault::Error(Arc::new(error))));
    }

    /// Gives the lease its full [time](crate::Builder::lease) again, so that nobody takes over a
    /// long load. Returns false if it has been taken over, or the key has changed.
    pub fn renew(&self) -> bool {
        self.guard.renew(0)
    }
}

impl<K, V> fmt::Debug for Lease<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let takeovers = self.guard.flight.takeovers;
        f.debug_struct("Lease").field("takeovers", &takeovers).finish_non_exhaustive()
    }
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
    /// The last has the lease. With the tag generation at the time of joining.
    Flights(Vec<Arc<Flight<V>>>, u64),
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
        let Awaited::Flights(flights, generation) = &self.awaited else {
            caller.sleep(&self.clock, self.until).await;
            return None;
        };
        let mut ends = Vec::from_iter(flights.iter().map(|flight| flight.outcome.finished()));
        let first_good = poll_fn(|context| {
            let mut last = Poll::Pending;
            for end in &mut ends {
                last = Pin::new(end).poll(context);
                if let Poll::Ready(Outcome::Loaded { value, good_through, .. }) = last
                    && generation <= good_through
                {
                    return Poll::Ready(Some(value));
                }
            }
            last.map(|_| None)
        });
        caller.spin_for(&flights.last()?.outcome);
        caller.timeout(&self.clock, self.until, first_good).await?.cloned()
    }

    /// The error that the load ended with, or the key's last one during a backoff. `None` if there
    /// is no such error, or if its type is not `E`.
    pub fn error<E: Send + Sync + 'static>(&self) -> Option<Arc<E>> {
        let fault = match &self.awaited {
            Awaited::Retry(fault) => fault.as_ref()?,
            Awaited::Flights(flights, _) => match flights.last()?.outcome.result()? {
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
        let wish = &mut Wish::manual(running::new_id(), Work::Manual);
        let claim = loop {
            break match engine.claim(hash, key, wish) {
                Verdict::Serve(old) if old.source == Source::Stale => Claim::Stale(old.value),
                Verdict::Serve(served) => Claim::Fresh(served.value),
                Verdict::Lead(won) => {
                    let mut guard =
                        LeaseGuard::new(self.detach(), hash, won.flight, won.life.is_some());
                    if won.is_takeover {
                        self.tracer.took_over(guard.flight.takeovers);
                    }
                    guard.is_apart = won.is_apart;
                    let key = key.to_key();
                    guard.begin_reading();
                    guard.begin();
                    Claim::Lease(Lease { guard, key, previous: won.previous })
                }
                Verdict::Follow(flights) => {
                    // One that has just ended has changed the key.
                    if flights.iter().any(|flight| !flight.outcome.join()) {
                        continue;
                    }
                    engine.counters.bump(Count::Coalesced);
                    let until = engine.next_look(&flights[flights.len() - 1]);
                    wait(Awaited::Flights(flights, engine.tag_generation()), until)
                }
                Verdict::BackOff { fault, until } => wait(Awaited::Retry(fault), until),
                _ => unreachable!("a manual claim runs no loader, and has its licence"),
            };
        };
        engine.count_read(match claim {
            Claim::Fresh(_) => Count::Hits,
            Claim::Stale(_) => Count::StaleHits,
            Claim::Lease(_) | Claim::Wait(_) => Count::Misses,
        });
        claim
    }
}
