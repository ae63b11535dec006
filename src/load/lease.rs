//! The guard of one key's lease, and every way that it ends.
//!
//! Each ending first changes the state word and then tells the waiters, so a
//! waiter that looks again never finds the flight that has just ended. The end
//! is counted between the two, so the statistics agree with what callers see.

use std::marker::PhantomData;
use std::mem::{replace, take};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::host::{Core, Detached, Host, Services};
use crate::engine::counters::Count;
use crate::engine::{Engine, Publication, Published, Release};
use crate::observe::LoadSpan;
use crate::runtime::time::{Nanos, nanos};
use crate::runtime::util::contain_panic;
use crate::value::backend::ErrorMeaning;
use crate::value::error::LoadError;
use crate::value::flight::{Fault, Flight, Outcome, Work};
use crate::value::history::{FindingKind, Mark};
use crate::value::item::{Failure, Item, Served, StoreMode};
use crate::value::lifetime::Overrides;

/// What a loader brought for one key. `None` if a caller's bulk loader left the key out.
pub(super) type Brought<V, E> = Result<Option<Item<V>>, LoadError<E>>;

/// # Panics
/// For a failed item whose error is no `E`. So this belongs inside the loader's scope.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) fn brought<V, E: Send + Sync + 'static>(result: Result<Item<V>, E>) -> Brought<V, E> {
    match result {
        Ok(item) => match item.failure.clone().map(Failure::downcast) {
            Some(error) if item.mode != StoreMode::Private => Err(LoadError::Failed(error)),
            _ => Ok(Some(item)),
        },
        Err(error) => Err(LoadError::Failed(Arc::new(error))),
    }
}

/// Every end of a lease but a value.
pub(super) enum Ending {
    /// The loader found that the key has no value, which it may have remembered for a TTL.
    Absent(Overrides),
    Omitted,
    Failed(Fault),
    /// No loader ran, and the waiters claim the key again.
    Released,
    /// As `Released`, but until then callers take the old value without claiming the key.
    Deferred(Nanos),
    /// No loader ran, and the waiter with most time left goes on.
    HandedOver,
    Overloaded,
    /// The loader was dropped by its caller.
    Abandoned,
    /// A background load's task was dropped, or never started.
    Dropped,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Claimed,
    Running,
    Returned,
    /// A weigher, a TTL function or a `clone` is running, so a drop means that it has panicked.
    Publishing,
    Ended,
}

/// Owns a lease. Dropping it gives the load up.
pub(super) struct LeaseGuard<K, V, H: Host<K, V>> {
    pub host: H,
    pub hash: u32,
    pub flight: Arc<Flight<V>>,
    pub span: LoadSpan,
    pub is_background: bool,
    /// The key knows nothing of this load.
    pub is_apart: bool,
    had_value: bool,
    stage: Stage,
    /// When its loader began, while the load counts as in flight.
    pub began: Option<Nanos>,
    tag_generation: u64,
    /// The flight that its loader began under, once that has timed out.
    timed_out: Option<Arc<Flight<V>>>,
    key: PhantomData<fn(K) -> K>,
}

impl<K, V> LeaseGuard<K, V, &Core<K, V>> {
    /// For a load that has not begun, and may outlive its caller and its cache.
    pub fn detach(mut self) -> LeaseGuard<K, V, Detached<K, V>> {
        self.stage = Stage::Ended;
        let mut detached =
            LeaseGuard::new(self.host.detach(), self.hash, self.flight.clone(), self.had_value);
        detached.is_apart = self.is_apart;
        detached
    }
}

impl<K, V, H: Host<K, V>> LeaseGuard<K, V, H> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn new(host: H, hash: u32, flight: Arc<Flight<V>>, had_value: bool) -> Self {
        Self {
            host,
            hash,
            flight,
            span: LoadSpan::default(),
            is_background: false,
            is_apart: false,
            had_value,
            stage: Stage::Claimed,
            began: None,
            tag_generation: 0,
            timed_out: None,
            key: PhantomData,
        }
    }

    /// For a load that has begun and was counted, under another guard.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn running_since(mut self, began: Nanos, tag_generation: u64) -> Self {
        (self.stage, self.began, self.tag_generation) =
            (Stage::Running, Some(began), tag_generation);
        self
    }

    /// Marks the lease as queued, and keeps it from running out before `deadline`.
    pub fn hold_until(&self, deadline: Nanos) {
        self.flight.renew(self.flight.lease_end().max(deadline.saturating_add(1)), true);
    }

    /// Takes the lease out of the queue, starts its time and adds `extra`. From here on an
    /// invalidation concerns it. False if it has been revoked, or its waiters have moved on.
    pub fn leave_queue(&mut self, extra: Nanos) -> bool {
        let lease_end = self.host.engine(|engine| engine.lease_end(self.flight.takeovers) + extra);
        let has_left = !self.flight.outcome.is_closed()
            && lease_end.is_some_and(|end| self.flight.renew(end, false));
        if has_left {
            self.begin_reading();
        }
        has_left
    }

    /// Must come before anything is read that the key's value will be made of.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn begin_reading(&mut self) {
        let generation = self.host.engine(
            #[cfg_attr(not(debug_assertions), inline(always))]
            |engine| engine.begin_reading(self.hash, &self.flight),
        );
        self.tag_generation = generation.unwrap_or(0);
    }

    /// Counts the load as in flight.
    pub fn begin(&mut self) {
        self.begin_at(self.host.engine(Engine::load_clock).unwrap_or(0));
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn begin_at(&mut self, now: Nanos) {
        self.host.engine(|engine| engine.counters.bump(Count::LoadsBegun));
        (self.stage, self.began) = (Stage::Running, Some(now));
    }

    /// Starts the lease's time anew, and adds `extra`. False if another caller may load the key.
    pub fn renew(&self, extra: Nanos) -> bool {
        self.host.engine(|engine| engine.renew(self.hash, &self.flight, extra)).unwrap_or(false)
    }

    /// Whether a value with these overrides would be stored with no mark.
    pub fn is_up_to_date(&self, overrides: &Overrides) -> bool {
        let is_up_to_date = |engine: &Engine<K, V>| {
            let is_outdated = |tags| engine.tags.invalidated_since(tags, self.tag_generation);
            engine.mark_on(self.hash, &self.flight) == Mark::None
                && !overrides.tags.as_deref().is_some_and(is_outdated)
        };
        self.host.engine(is_up_to_date).unwrap_or(false)
    }

    /// Lets the key's next loader begin.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn loader_returned(&mut self) {
        if matches!(self.stage, Stage::Claimed | Stage::Running) {
            self.stage = Stage::Returned;
            let flight = self.timed_out.as_ref().unwrap_or(&self.flight);
            self.host.engine(|engine| engine.end_loader(self.hash, flight));
        }
    }

    /// Fails the load for its waiters and for the key's backoff. A value that its loader still
    /// brings is stored as any late one is.
    pub fn time_out(&mut self) {
        self.count_failure(&Fault::Timeout);
        let late = self.host.engine(|engine| engine.time_out(self.hash, &self.flight));
        let late = late.unwrap_or_else(|| self.flight.clone());
        let first = self.timed_out.insert(replace(&mut self.flight, late));
        first.outcome.finish(Outcome::Failed(Fault::Timeout));
    }

    pub fn has_timed_out(&self) -> bool {
        self.timed_out.is_some()
    }

    /// Ends the lease with what its loader brought, and returns the same for the loader's caller.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn conclude<E: Send + Sync + 'static>(
        mut self,
        key: impl FnOnce() -> K,
        brought: Brought<V, E>,
    ) -> Result<Served<V>, LoadError<E>>
    where
        V: Clone,
    {
        let (ending, error) = match brought {
            Ok(Some(item)) if item.mode == StoreMode::Private => {
                return self.conclude_private(item);
            }
            Ok(Some(Item { value: Some(value), overrides, mode, .. })) => {
                return Ok(self.publish(key, value, overrides, mode).0);
            }
            Ok(Some(item)) => (Ending::Absent(item.overrides), LoadError::NotFound),
            Ok(None) => (Ending::Omitted, LoadError::NotFound),
            Err(error) => (Ending::Failed(error.to_fault()), error),
        };
        self.end(ending);
        Err(error)
    }

    /// Stores the value and gives it to the waiters. Returns it, and whether it was stored.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn publish(
        mut self,
        key: impl FnOnce() -> K,
        value: V,
        overrides: Overrides,
        mode: StoreMode,
    ) -> (Served<V>, bool)
    where
        V: Clone,
    {
        self.loader_returned();
        self.stage = Stage::Publishing;
        let in_place = match mode == StoreMode::Store && overrides.is_empty() && !self.had_value {
            true => self.publish_in_place(value.clone()),
            false => Err(value.clone()),
        };
        let (fresh, is_stored) = match in_place {
            Ok(fresh) => {
                self.count_end();
                self.flight.outcome.finish_if_wanted(|| loaded(&value, fresh.end, u64::MAX, 0));
                (fresh, true)
            }
            Err(copy) => {
                let age = overrides.age;
                let Published { is_stored, fresh, good_through, ended } =
                    self.store(key(), copy, overrides, mode);
                self.tell(&ended, || loaded(&value, fresh.end, good_through, age));
                (fresh, is_stored)
            }
        };
        (Served::loaded(value, fresh.end.saturating_sub(fresh.start)), is_stored)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn publish_in_place(&self, value: V) -> Result<Range<Nanos>, V> {
        let mut result = Err(value);
        self.host.engine(
            #[cfg_attr(not(debug_assertions), inline(always))]
            |engine| {
                result = replace(&mut result, Ok(0..0))
                    .or_else(|value| engine.publish_in_place(self.hash, &self.flight, value));
            },
        );
        result
    }

    #[cold]
    fn conclude_private<E>(self, item: Item<V>) -> Result<Served<V>, LoadError<E>>
    where
        V: Clone,
        E: Send + Sync + 'static,
    {
        let Item { value, overrides, failure, .. } = item;
        let error = failure.map(|failure| LoadError::Failed(failure.downcast()));
        let answer = error.map(Err).or(value.map(Ok));
        let own = answer.as_ref().filter(|_| self.is_background);
        self.keep_private(
            own.map(|it| it.as_ref().cloned().map_err(LoadError::to_fault)),
            overrides,
        );
        Ok(Served::loaded(answer.ok_or(LoadError::NotFound)??, 0))
    }

    /// Ends the lease with an answer that only the call that won it may have.
    pub fn keep_private(mut self, own: Option<Result<V, Fault>>, overrides: Overrides) {
        self.loader_returned();
        self.stage = Stage::Publishing;
        let ended = self.publish_absence(FindingKind::Private, overrides).ended;
        self.count_end();
        ended.iter().for_each(|flight| flight.dismiss_waiters());
        self.flight.outcome.finish(Outcome::Private(own));
    }

    fn publish_absence(&self, kind: FindingKind, overrides: Overrides) -> Published<V> {
        let published = self.host.engine(|engine| {
            let finding = engine.finding(kind, overrides);
            engine.publish_absence(self.hash, &self.flight, finding, self.tag_generation)
        });
        published.unwrap_or_else(|| Published::new(None))
    }

    /// Stores an old value that another process loaded, and has the waiters look again.
    pub fn publish_old(mut self, key: K, value: V, overrides: Overrides) {
        self.loader_returned();
        self.stage = Stage::Publishing;
        let published = self.store(key, value, overrides, StoreMode::Store);
        self.tell(&published.ended, || Outcome::LookAgain);
    }

    #[inline(never)]
    fn store(&self, key: K, value: V, overrides: Overrides, mode: StoreMode) -> Published<V> {
        if self.is_apart {
            return Published::new(None);
        }
        let published = self.host.engine(|engine| {
            let load_time =
                self.began.map_or(0, |began| load_time(engine, began, engine.clock.tick()));
            let is_use = !self.is_background || self.flight.has_user();
            let tag_generation = self.tag_generation;
            let new = Publication { value, overrides, mode, load_time, tag_generation, is_use };
            engine.publish(self.hash, &self.flight, key, new)
        });
        if published.as_ref().is_some_and(|published| !published.is_stored) {
            contain_panic(|| self.host.services().tracer.superseded(&self.span));
        }
        published.unwrap_or_else(|| Published::new(None))
    }

    /// Returns whether an absence was stored.
    #[cold]
    pub fn end(&mut self, ending: Ending) -> bool {
        self.loader_returned();
        self.stage = Stage::Ended;
        let (services, quietly) = (self.host.services(), Release::Quietly);
        let meaning = match &ending {
            Ending::Failed(Fault::Error(error)) => services.meaning(&**error),
            _ => ErrorMeaning::Failure,
        };
        let (why, outcome) = match &ending {
            Ending::Absent(_) | Ending::Omitted => {
                let stated = if let Ending::Absent(stated) = &ending { Some(stated) } else { None };
                let Published { is_stored, good_through, ended, .. } =
                    self.publish_absence(FindingKind::Absent, stated.cloned().unwrap_or_default());
                self.tell(&ended, || match stated {
                    _ if good_through != u64::MAX => Outcome::LookAgain,
                    Some(_) => Outcome::Absent,
                    None => Outcome::Omitted,
                });
                return is_stored;
            }
            Ending::Failed(fault) if meaning == ErrorMeaning::Final && self.had_value => {
                if !self.has_timed_out() {
                    self.count_failure(fault);
                }
                let ended = self.publish_absence(FindingKind::Absent, Overrides::default()).ended;
                self.tell(&ended, || Outcome::Failed(fault.clone()));
                return false;
            }
            // Its failure has been counted and told already.
            _ if self.has_timed_out() => (quietly, Outcome::LookAgain),
            Ending::Failed(fault) => {
                self.count_failure(fault);
                // A cache's own loader would panic again, but the next caller brings another.
                let backs_off = self.is_background || !matches!(fault, Fault::Panicked);
                let why = match meaning {
                    ErrorMeaning::RetryAfter(pause) => Release::RetryAfter(fault, nanos(pause)),
                    ErrorMeaning::Failure | ErrorMeaning::Final if backs_off => {
                        Release::Failed(fault)
                    }
                    _ => quietly,
                };
                (why, Outcome::Failed(fault.clone()))
            }
            Ending::Released => (quietly, Outcome::LookAgain),
            Ending::Deferred(until) => (Release::Deferred(*until), Outcome::LookAgain),
            Ending::HandedOver => (quietly, Outcome::Abandoned),
            Ending::Overloaded => (quietly, Outcome::Overloaded),
            Ending::Abandoned => {
                contain_panic(|| services.tracer.abandoned(&self.span));
                self.host.engine(|engine| engine.counters.bump(Count::Abandoned));
                // A user may drop a lease because nobody needs the key, which says nothing of the
                // backend.
                let is_idle = self.flight.work == Work::Manual && self.flight.outcome.is_unwanted();
                (if is_idle { quietly } else { Release::Abandoned }, Outcome::Abandoned)
            }
            Ending::Dropped => {
                services.dropped_loads.bump();
                contain_panic(|| services.tracer.dropped(&self.span));
                (quietly, Outcome::ShutDown)
            }
        };
        self.host.engine(|engine| engine.release(self.hash, &self.flight, why));
        self.count_end();
        // Even if nobody has joined, since the caller that won the lease may look at it later.
        self.flight.outcome.finish(outcome);
        false
    }

    /// Gives an answer to the waiters of this load, and of the loads that the answer has `ended`.
    fn tell(&mut self, ended: &[Arc<Flight<V>>], outcome: impl Fn() -> Outcome<V>) {
        self.count_end();
        for flight in ended.iter().chain([&self.flight]) {
            flight.outcome.finish_if_wanted(&outcome);
        }
    }

    fn count_failure(&self, fault: &Fault) {
        let tracer = &self.host.services().tracer;
        contain_panic(|| tracer.failed(&self.span, fault, self.had_value, self.is_background));
        self.host.engine(|engine| {
            engine.counters.bump(Count::Failures);
            engine.counters.add(Count::RefreshFailures, self.had_value.into());
        });
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn count_end(&mut self) {
        self.stage = Stage::Ended;
        let Some(began) = take(&mut self.began) else { return };
        self.host.engine(
            #[cfg_attr(not(debug_assertions), inline(always))]
            |engine| count_load_end(engine, self.host.services(), began, engine.clock.tick()),
        );
    }

    #[cold]
    fn give_up(&mut self) {
        self.end(match self.stage {
            Stage::Publishing => Ending::Failed(Fault::Panicked),
            // A write has answered its waiters, so nobody misses it.
            _ if self.is_background && self.flight.outcome.is_closed() => Ending::Released,
            _ if self.is_background => Ending::Dropped,
            Stage::Running => Ending::Abandoned,
            _ => Ending::HandedOver,
        });
    }
}

impl<K, V, H: Host<K, V>> Drop for LeaseGuard<K, V, H> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn drop(&mut self) {
        if self.stage != Stage::Ended {
            self.give_up();
        }
    }
}

#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) fn count_load_end<K, V>(
    engine: &Engine<K, V>,
    services: &Services<K, V>,
    began: Nanos,
    tick: Nanos,
) {
    let load_time = load_time(engine, began, tick);
    if load_time > 0 {
        engine.counters.add(Count::LoadMicros, load_time / 1000);
    }
    engine.counters.bump(Count::LoadsEnded);
    contain_panic(|| services.meter.load_ended(load_time));
}

/// A load within one tick counts as taking no time, and reads no exact time.
#[cfg_attr(not(debug_assertions), inline(always))]
fn load_time<K, V>(engine: &Engine<K, V>, began: Nanos, tick: Nanos) -> Nanos {
    if tick == began { 0 } else { engine.clock.exact().saturating_sub(began) }
}

/// A copy for the waiters. If making that panics, they look again.
fn loaded<V: Clone>(value: &V, fresh_until: Nanos, good_through: u64, age: Nanos) -> Outcome<V> {
    let copy = catch_unwind(AssertUnwindSafe(|| value.clone()));
    copy.map_or(Outcome::LookAgain, |value| Outcome::Loaded {
        value,
        fresh_until,
        good_through,
        age,
    })
}
