//! The holder of one key's lease, and every way that it ends.
//!
//! Each ending first changes the state word and then tells the waiters, so a
//! waiter that looks again never finds the flight that has just ended. The end
//! is counted between the two, so the statistics agree with what callers see.

use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Host, Services};
use crate::engine::counters::Count;
use crate::engine::{Engine, Publication};
use crate::observe::LoadSpan;
use crate::runtime::time::Nanos;
use crate::value::flight::{Fault, Flight, Outcome};
use crate::value::item::{Item, StoreMode};
use crate::value::lifetime::Overrides;

/// Names a lease without owning it.
pub(crate) struct LeaseRef<K, V, H> {
    pub host: H,
    pub hash: u32,
    pub flight: Arc<Flight<V>>,
    pub span: LoadSpan,
    pub is_background: bool,
    key: PhantomData<fn(K) -> K>,
}

/// Owns a lease. Dropping it gives the load up.
pub(crate) struct Holder<K, V, H: Host<K, V>> {
    pub lease: LeaseRef<K, V, H>,
    stage: Stage,
    start: LoadStart,
}

/// When a loader began.
#[derive(Clone, Copy, Default)]
pub(super) struct LoadStart {
    at: Nanos,
    tag_generation: u64,
}

impl LoadStart {
    /// Counts the load as in flight.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn at<K, V>(at: Nanos, engine: &Engine<K, V>) -> Self {
        engine.counters.bump(Count::LoadsBegun);
        Self { at, tag_generation: engine.tag_generation() }
    }

    /// A load within one tick counts as taking no time, and reads no exact time.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn load_time<K, V>(self, engine: &Engine<K, V>) -> Nanos {
        if engine.clock.tick() == self.at {
            0
        } else {
            engine.clock.exact().saturating_sub(self.at)
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn count_end<K, V>(self, engine: &Engine<K, V>, services: &Services<K, V>) {
        let load_time = self.load_time(engine);
        if load_time > 0 {
            engine.counters.add(Count::LoadMicros, load_time / 1000);
        }
        engine.counters.bump(Count::LoadsEnded);
        services.meter.load_ended(load_time);
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Claimed,
    /// The load counts as in flight.
    Running,
    /// As `Running`, but the loader has returned.
    Returned,
    /// A weigher, a TTL function or a `clone` is running, so a drop means that it has panicked.
    Publishing {
        is_counted: bool,
    },
    Ended,
}

impl<K, V, H: Host<K, V>> Clone for LeaseRef<K, V, H> {
    fn clone(&self) -> Self {
        let (host, flight, span) = (self.host.clone(), self.flight.clone(), self.span.clone());
        Self { host, flight, span, ..*self }
    }
}

impl<K, V, H: Host<K, V>> LeaseRef<K, V, H> {
    /// With `backs_off` the key remembers the fault. False if that came too late for the lease.
    pub fn record_failure(&self, fault: &Fault, backs_off: bool) -> bool {
        let had_value = self.flight.history.life.is_some();
        self.host.services().tracer.failed(&self.span, fault, had_value, self.is_background);
        let record = |engine: &Engine<K, V>| {
            engine.counters.bump(Count::Failures);
            engine.counters.add(Count::RefreshFailures, had_value.into());
            if !backs_off {
                engine.release(self.hash, &self.flight);
            }
            !backs_off || engine.fail(self.hash, &self.flight, fault)
        };
        self.host.engine(record).unwrap_or(true)
    }

    /// Starts the lease's time anew, and adds `extra`. False if it is no longer valid.
    pub fn renew(&self, extra: Nanos) -> bool {
        self.host.engine(|engine| engine.renew(self.hash, &self.flight, extra)).unwrap_or(false)
    }
}

impl<K, V, H: Host<K, V>> Holder<K, V, H> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn new(host: H, hash: u32, flight: Arc<Flight<V>>) -> Self {
        let span = LoadSpan::default();
        let lease = LeaseRef { host, hash, flight, span, is_background: false, key: PhantomData };
        Self { lease, stage: Stage::Claimed, start: LoadStart::default() }
    }

    /// For a lease whose loader has begun.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn running(
        host: H,
        hash: u32,
        flight: Arc<Flight<V>>,
        span: LoadSpan,
        start: LoadStart,
    ) -> Self {
        let lease = LeaseRef { host, hash, flight, span, is_background: false, key: PhantomData };
        Self { lease, stage: Stage::Running, start }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn flight(&self) -> &Arc<Flight<V>> {
        &self.lease.flight
    }

    /// Marks the lease as queued, and keeps it from running out before `deadline`.
    pub fn hold_until(&self, deadline: Nanos) {
        let flight = self.flight();
        flight.renew(flight.lease_end().max(deadline.saturating_add(1)), true);
    }

    /// Takes the lease out of the queue, and has it last for `at_least`. From here on an
    /// invalidation supersedes it. False if it has been revoked, or its waiters have moved on.
    pub fn leave_queue(&self, at_least: Nanos) -> bool {
        let LeaseRef { host, flight, .. } = &self.lease;
        let lease_end =
            host.engine(|e| e.lease_end(flight.takeovers).max(e.load_clock() + at_least));
        !flight.outcome.is_closed() && lease_end.is_some_and(|end| flight.renew(end, false))
    }

    /// For a value that another process loaded, and whose reading begins now.
    pub fn note_tag_generation(&mut self) {
        self.start.tag_generation = self.lease.host.engine(Engine::tag_generation).unwrap_or(0);
    }

    /// Counts the load as in flight. The lease is not queued.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn begin(&mut self) {
        self.start = self
            .lease
            .host
            .engine(|engine| LoadStart::at(engine.load_clock(), engine))
            .unwrap_or_default();
        self.stage = Stage::Running;
    }

    /// Lets the key's next loader begin. Returns whether the load counts as in flight.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn loader_returned(&mut self) -> bool {
        if matches!(self.stage, Stage::Claimed | Stage::Running) {
            let LeaseRef { host, hash, flight, .. } = &self.lease;
            host.engine(|engine| engine.end_loader(*hash, flight));
        }
        let is_counted = matches!(
            self.stage,
            Stage::Running | Stage::Returned | Stage::Publishing { is_counted: true }
        );
        self.stage = if is_counted { Stage::Returned } else { Stage::Ended };
        is_counted
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn count_end(&mut self, is_counted: bool) {
        self.stage = Stage::Ended;
        if is_counted {
            let host = &self.lease.host;
            host.engine(|engine| self.start.count_end(engine, host.services()));
        }
    }

    /// Ends the lease by `change`, and tells the waiters.
    fn end(&mut self, change: impl FnOnce(&LeaseRef<K, V, H>), outcome: Outcome<V>) {
        let is_counted = self.loader_returned();
        change(&self.lease);
        self.count_end(is_counted);
        self.lease.flight.finish(outcome);
    }

    /// Stores the value and gives it to the waiters. Returns it, and whether it was stored.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn complete(
        mut self,
        key: impl FnOnce() -> K,
        value: V,
        overrides: Overrides,
        mode: StoreMode,
    ) -> (V, bool)
    where
        V: Clone,
    {
        let is_counted = self.loader_returned();
        self.stage = Stage::Publishing { is_counted };
        let is_usual = mode == StoreMode::Store && overrides.is_empty();
        let LeaseRef { host, hash, flight, span, is_background, .. } = &self.lease;
        let published = host.engine(
            #[cfg_attr(not(debug_assertions), inline(always))]
            |engine| {
                let (copy, is_use) = (value.clone(), !is_background || flight.has_user());
                let rest = match flight.history.life {
                    _ if !is_usual => Err((key(), copy)),
                    None => {
                        engine.publish_in_place(*hash, flight, copy).map_err(|copy| (key(), copy))
                    }
                    Some(_) => engine.publish_over_plain(*hash, flight, (key(), copy), is_use),
                };
                let Err((key, value)) = rest else { return (true, u64::MAX) };
                let load_time = if is_counted { self.start.load_time(engine) } else { 0 };
                let tag_generation = self.start.tag_generation;
                let new = Publication { value, overrides, mode, load_time, tag_generation, is_use };
                engine.publish(*hash, flight, key, new)
            },
        );
        if let Some((false, _)) = published {
            host.services().tracer.superseded(span);
        }
        let (is_stored, good_through) = published.unwrap_or((false, u64::MAX));
        self.count_end(is_counted);
        share(self.flight(), &value, good_through);
        (value, is_stored)
    }

    /// Stores an old value that another process loaded, and has the waiters look again.
    pub fn store_old(mut self, key: K, item: Item<V>) {
        let (Some(value), overrides, mode) = item.into_parts() else {
            return self.release(Outcome::Superseded);
        };
        self.loader_returned();
        self.stage = Stage::Publishing { is_counted: false };
        let tag_generation = self.start.tag_generation;
        let new =
            Publication { value, overrides, mode, load_time: 0, tag_generation, is_use: true };
        let LeaseRef { host, hash, flight, .. } = &self.lease;
        host.engine(|engine| engine.publish(*hash, flight, key, new));
        self.count_end(false);
        self.lease.flight.finish(Outcome::Superseded);
    }

    /// Whether one of these tags has been invalidated since the loader began.
    pub fn is_outdated(&self, overrides: &Overrides) -> bool {
        let is_outdated = |tags| {
            self.lease.host.engine(|e| e.tags.invalidated_since(tags, self.start.tag_generation))
        };
        overrides.tags.as_deref().and_then(is_outdated).unwrap_or(false)
    }

    /// Ends a load that found no value for the key. False if the lease was no longer valid.
    pub fn complete_without_value(mut self, outcome: Outcome<V>) -> bool {
        let mut was_valid = false;
        let remove = |LeaseRef { host, hash, flight, .. }: &LeaseRef<K, V, H>| {
            was_valid = host.engine(|engine| engine.publish_absence(*hash, flight)) == Some(true);
        };
        self.end(remove, outcome);
        was_valid
    }

    /// Shares `fault` with the waiters. With `backs_off`, the key remembers it too.
    pub fn fail(mut self, fault: Fault, backs_off: bool) {
        self.end(
            |lease| _ = lease.record_failure(&fault, backs_off),
            Outcome::Failed(fault.clone()),
        );
    }

    /// As `fail` with a backoff, which then also holds against a `retain` or a `mark_stale`
    /// that has superseded the load.
    pub fn fail_for(mut self, key: impl FnOnce() -> K, fault: Fault)
    where
        K: Eq,
    {
        let record = |lease: &LeaseRef<K, V, H>| {
            if !lease.record_failure(&fault, true) && lease.flight.keeps_backoff() {
                lease.host.engine(|engine| engine.fail_superseded(lease.hash, key(), &fault));
            }
        };
        self.end(record, Outcome::Failed(fault.clone()));
    }

    /// Leaves the key as the claim found it.
    pub fn release(mut self, outcome: Outcome<V>) {
        self.end(release, outcome);
    }

    /// As `release`, but for a while callers take the old value without claiming the key.
    pub fn defer(mut self, until: Nanos) {
        let defer = |LeaseRef { host, hash, flight, .. }: &LeaseRef<K, V, H>| {
            host.engine(|engine| engine.defer(*hash, flight, until));
        };
        self.end(defer, Outcome::Superseded);
    }

    /// For a lease that its watchdog ends, through a [`LeaseRef`].
    pub fn leave_to_watchdog(mut self) {
        let is_counted = self.loader_returned();
        self.count_end(is_counted);
    }

    #[cold]
    fn give_up(&mut self) {
        match self.stage {
            Stage::Publishing { .. } => {
                self.end(
                    |lease| _ = lease.record_failure(&Fault::Panicked, false),
                    Outcome::Failed(Fault::Panicked),
                );
            }
            // Its watchdog has ended it already.
            _ if self.lease.is_background && self.flight().outcome.is_closed() => {
                self.end(release, Outcome::Superseded)
            }
            _ if self.lease.is_background => {
                let services = self.lease.host.services();
                services.dropped_loads.fetch_add(1, Ordering::Relaxed);
                services.tracer.dropped(&self.lease.span);
                self.end(release, Outcome::ShutDown);
            }
            Stage::Running => self.end(abandon, Outcome::Abandoned),
            _ => self.end(release, Outcome::Abandoned),
        }
    }
}

/// Gives the waiters a copy, if there are any.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) fn share<V>(flight: &Flight<V>, value: &V, good_through: u64)
where
    V: Clone,
{
    flight.outcome.finish_if_wanted(|| {
        let copy = catch_unwind(AssertUnwindSafe(|| value.clone()));
        copy.map_or(Outcome::Superseded, |value| Outcome::Loaded { value, good_through })
    });
}

fn release<K, V, H: Host<K, V>>(LeaseRef { host, hash, flight, .. }: &LeaseRef<K, V, H>) {
    host.engine(|engine| engine.release(*hash, flight));
}

fn abandon<K, V, H: Host<K, V>>(LeaseRef { host, hash, flight, span, .. }: &LeaseRef<K, V, H>) {
    host.services().tracer.abandoned(span);
    host.engine(|engine| {
        engine.counters.bump(Count::Abandoned);
        // A user may drop a lease because nobody needs the key, which says nothing of the backend.
        if flight.is_manual && flight.outcome.is_unwanted() {
            engine.release(*hash, flight);
        } else {
            engine.abandon(*hash, flight);
        }
    });
}

impl<K, V, H: Host<K, V>> Drop for Holder<K, V, H> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn drop(&mut self) {
        if self.stage != Stage::Ended {
            self.give_up();
        }
    }
}
