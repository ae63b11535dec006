//! The right to load one key, and every way that it ends.
//!
//! Each ending first changes the state word and then tells the waiters, so a
//! waiter that looks again never finds the flight that has just ended. The end
//! is counted between the two, so the statistics agree with what callers see.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::{fmt, thread};

use super::running::{self, Running};
use super::{Core, address};
use crate::engine::counters::Count;
use crate::engine::{Engine, Won};
use crate::observe::{Meter, Tracer};
use crate::runtime::owner::Visitor;
use crate::runtime::time::Nanos;
use crate::value::flight::{Fault, Flight, Outcome};
use crate::value::item::{Item, Previous, Source};

/// The exclusive right to load one key, from [`Cache::claim`](crate::Cache::claim).
///
/// It is valid until a write or an invalidation fences it, or until it runs out
/// and another caller takes over. Dropping it hands the load to one waiter at
/// once. It does not keep the cache alive.
#[must_use = "dropping a lease gives up the load"]
pub struct Lease<K, V> {
    pub(crate) ticket: Ticket<K, V>,
    /// `Some` until it is published.
    pub(super) key: Option<K>,
    previous: Option<Previous<V>>,
    /// `Some` if the holder could take the previous value instead.
    pub(crate) servable_as: Option<Source>,
    cache: usize,
    meter: Meter,
    /// `Some` while the load counts as in flight.
    began: Option<Nanos>,
    on_drop: OnDrop,
}

/// How a lease ends if it is dropped with its flight still open.
enum OnDrop {
    Release,
    /// It was being published, so a weigher, a TTL function or a `clone` has panicked.
    FailAsPanicked,
    LeaveToOthers,
}

/// Names a lease without owning it.
pub(crate) struct Ticket<K, V> {
    pub(super) engine: Visitor<Engine<K, V>>,
    pub(super) hash: u32,
    pub flight: Arc<Flight<V>>,
    pub tracer: Tracer,
    /// `Some` if the cache is shared with a fleet.
    pub(super) errand: Option<Arc<super::fleet::Errand<K, V>>>,
}

impl<K, V> Clone for Ticket<K, V> {
    fn clone(&self) -> Self {
        Self {
            engine: self.engine.clone(),
            hash: self.hash,
            flight: self.flight.clone(),
            tracer: self.tracer.clone(),
            errand: self.errand.clone(),
        }
    }
}

impl<K, V> Ticket<K, V> {
    /// Shares `fault` with the waiters. With `backs_off`, the key remembers it too.
    pub fn fail(&self, fault: Fault, backs_off: bool) {
        if let Some(errand) = &self.errand {
            errand.abandon();
        }
        self.record_failure(&fault, backs_off);
        self.flight.outcome.finish(Outcome::Failed(fault));
    }

    fn record_failure(&self, fault: &Fault, backs_off: bool) {
        self.tracer.failed(fault, self.flight.history.life.is_some());
        self.engine.visit(|engine| {
            engine.counters.bump(Count::Failures);
            engine.counters.add(Count::RefreshFailures, self.flight.history.life.is_some().into());
            if backs_off {
                engine.fail(self.hash, &self.flight, fault);
            } else {
                engine.release(self.hash, &self.flight);
            }
        });
    }

    /// Leaves the key as the claim found it.
    pub fn release(&self, outcome: Outcome<V>) {
        if !self.flight.outcome.is_closed() {
            self.engine.visit(|engine| engine.release(self.hash, &self.flight));
            self.flight.outcome.finish(outcome);
        }
    }

    pub fn renew(&self) -> bool {
        self.engine.visit(|engine| engine.renew(self.hash, &self.flight)).unwrap_or(false)
    }
}

impl<K, V> Lease<K, V> {
    pub(super) fn new(core: &Core<K, V>, hash: u32, won: Won<K, V>) -> Self {
        if won.is_takeover {
            core.tracer.took_over(won.flight.takeovers);
        }
        let tracer = core.tracer.clone();
        Self {
            ticket: Ticket {
                engine: core.engine.visitor(),
                hash,
                flight: won.flight,
                tracer,
                errand: core.tier.get().map(|tier| super::fleet::Errand::new(tier)),
            },
            key: Some(won.key),
            previous: won.previous,
            servable_as: won.servable_as,
            cache: address(&core.engine),
            meter: core.meter.clone(),
            began: None,
            on_drop: OnDrop::Release,
        }
    }

    /// The key to load.
    pub fn key(&self) -> &K {
        self.key.as_ref().expect("only publishing takes the key")
    }

    /// The key's old value, if the cache still had one.
    pub fn previous(&self) -> Option<&Previous<V>> {
        self.previous.as_ref()
    }

    /// Stores a value, or an [`Item`] with a TTL of its own, and gives it to the waiters.
    ///
    /// Returns false if the lease was no longer valid, and so nothing was stored.
    pub fn publish(self, value: impl Into<Item<V>>) -> bool
    where
        V: Clone,
    {
        self.complete(value.into()).1
    }

    /// Shares `error` with the waiters, and counts it towards the key's backoff.
    pub fn fail<E: Send + Sync + 'static>(self, error: E) {
        self.end_with(Fault::Error(Arc::new(error)), true);
    }

    /// Starts the lease's time anew. Returns false if it is no longer valid.
    pub fn renew(&self) -> bool {
        self.ticket.renew()
    }

    /// Keeps the lease from running out while it queues for the load cap.
    pub(crate) fn hold_until(&self, deadline: Nanos) {
        let flight = &self.ticket.flight;
        flight.renew(flight.lease_end().max(deadline + 1), true);
    }

    /// Starts the lease's time and counts the load. False if the waiters have
    /// moved on. A load that was merely fenced still runs, for its waiters.
    pub(crate) fn begin(&mut self) -> bool {
        let flight = &self.ticket.flight;
        let began = self.ticket.engine.visit(|engine| {
            let is_wanted = !flight.outcome.is_closed()
                && flight.renew(engine.lease_end(flight.takeovers), false);
            engine.counters.add(Count::LoadsBegun, is_wanted.into());
            is_wanted.then(|| engine.clock.exact())
        });
        self.ticket.match_shared_lease();
        self.began = began.flatten();
        self.began.is_some()
    }

    pub(super) fn as_running(&self) -> Running {
        Running { cache: self.cache, flight: self.ticket.flight.id }
    }

    /// Runs one key's loader, on behalf of the loads in `outer` if there are any.
    pub(crate) async fn run<E, F>(
        &mut self,
        mut outer: Vec<Running>,
        load: impl FnOnce(Option<Previous<V>>) -> F,
    ) -> thread::Result<Result<Item<V>, E>>
    where
        F: Future<Output = Result<Item<V>, E>>,
    {
        outer.push(self.as_running());
        let previous = self.previous.take();
        // In a block of its own, so that a panic in building the future is caught too.
        let load = async { load(previous).await };
        let result = running::inside(&outer, self.ticket.tracer.around(1, load)).await;
        let result = self.report(result).await;
        result
    }

    /// Returns the value, and whether the lease was still valid.
    pub(crate) fn complete(mut self, item: Item<V>) -> (V, bool)
    where
        V: Clone,
    {
        let item = self.on_shared_terms(item);
        self.on_drop = OnDrop::FailAsPanicked;
        let (load_time, value) = (self.load_time(), item.value.clone());
        let Ticket { engine, hash, flight, tracer, .. } = &self.ticket;
        let published = self.key.take().and_then(|key| {
            engine.visit(|engine| engine.publish(*hash, flight, key, item, load_time))
        });
        if published == Some(false) {
            tracer.fenced();
        }
        self.count_end();
        self.ticket.flight.outcome.finish_with(|anybody_waits| {
            let copy = anybody_waits.then(|| catch_unwind(AssertUnwindSafe(|| value.clone())).ok());
            copy.flatten().map_or(Outcome::Superseded, Outcome::Loaded)
        });
        (value, published == Some(true))
    }

    /// Ends a load that found no value for the key.
    pub(super) fn complete_as_missing(mut self) {
        let Ticket { engine, hash, flight, .. } = &self.ticket;
        engine.visit(|engine| engine.publish_absence(*hash, flight));
        self.count_end();
        self.ticket.flight.outcome.finish(Outcome::Missing);
    }

    pub(crate) fn end_with(mut self, fault: Fault, backs_off: bool) {
        self.ticket.record_failure(&fault, backs_off);
        self.count_end();
        self.ticket.flight.outcome.finish(Outcome::Failed(fault));
    }

    /// For a load that the holder of a [`Ticket`] ends.
    pub(crate) fn leave_to_others(mut self) {
        self.on_drop = OnDrop::LeaveToOthers;
    }

    /// How long the load has run.
    fn load_time(&self) -> Nanos {
        let since = |began| self.ticket.engine.visit(|e| e.clock.exact().saturating_sub(began));
        self.began.and_then(since).unwrap_or(0)
    }

    fn count_end(&mut self) {
        let Some(began) = self.began.take() else { return };
        let load_time = self.ticket.engine.visit(|engine| {
            let load_time = engine.clock.exact().saturating_sub(began);
            engine.counters.add(Count::LoadMicros, load_time / 1000);
            engine.counters.bump(Count::LoadsEnded);
            load_time
        });
        if let Some(load_time) = load_time {
            self.meter.load_ended(load_time);
        }
    }
}

impl<K, V> Drop for Lease<K, V> {
    fn drop(&mut self) {
        self.count_end();
        match self.on_drop {
            OnDrop::Release => self.ticket.release(Outcome::Abandoned),
            OnDrop::FailAsPanicked if !self.ticket.flight.outcome.is_closed() => {
                self.ticket.fail(Fault::Panicked, false);
            }
            OnDrop::FailAsPanicked | OnDrop::LeaveToOthers => {}
        }
    }
}

impl<K, V> fmt::Debug for Lease<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease")
            .field("takeovers", &self.ticket.flight.takeovers)
            .finish_non_exhaustive()
    }
}
