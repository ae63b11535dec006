//! The usual miss: a key with no entry, whose caller runs its loader at once.
//!
//! It takes the steps of any load, but has nothing to wait for. So it needs no driver and no key of
//! its own. Its lease becomes a [`LeaseGuard`] as soon as anything unusual happens: a second caller,
//! an invalidation, an error or a cancellation.

use std::future::poll_fn;
use std::mem::{forget, take};
use std::panic::resume_unwind;
use std::pin::pin;
use std::task::Poll;
use std::thread;

use super::backend::{self, Permit, Ticket};
use super::host::Core;
use super::key_call::Answer;
use super::lease::{Brought, Ending, LeaseGuard, brought, count_load_end};
use super::run::Panic;
use super::running::{self, LoaderId};
use super::waits::bequeath;
use crate::engine::counters::Count;
use crate::engine::{Accept, LoadKey};
use crate::observe::LoadSpan;
use crate::raw::table::FirstLease;
use crate::runtime::time::Nanos;
use crate::value::error::LoadError;
use crate::value::flight::Fault;
use crate::value::item::{Item, Served, StoreMode};
use crate::value::lifetime::Overrides;

/// A value with nothing else to it, or whatever else a loader brought.
type Sorted<V, E> = Result<V, Box<Brought<V, E>>>;

/// It begins and ends in place, since each move of it would cost a miss a few percent. Dropping it
/// gives its load up.
pub(super) struct FastLoad<'c, K, V> {
    core: &'c Core<K, V>,
    hash: u32,
    /// A permit that never queued, until the loader has returned.
    ticket: Option<Ticket>,
    lease: Option<FirstLease<V>>,
    id: u64,
    began: Nanos,
    tag_generation: u64,
    span: LoadSpan,
}

impl<'c, K, V> FastLoad<'c, K, V> {
    /// One that has not begun.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn new(core: &'c Core<K, V>, hash: u32) -> Self {
        let span = LoadSpan::default();
        Self { core, hash, ticket: None, lease: None, id: 0, began: 0, tag_generation: 0, span }
    }

    /// Claims a key that the call has just found absent. False if anything holds its loader up.
    #[inline(never)]
    pub fn begin<Q: LoadKey<K> + ?Sized>(&mut self, key: &Q) -> bool {
        self.begin_inline(key)
    }

    /// As `begin`, for a caller of which there are few copies.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn begin_inline<Q: LoadKey<K> + ?Sized>(&mut self, key: &Q) -> bool {
        let (engine, services, hash) = (&*self.core.engine, &*self.core.services, self.hash);
        // A loader's own load borrows its permit, which takes the long way.
        if services.tier.get().is_some()
            || running::is_loading_for(services.address())
            || engine.is_over_memory_limit()
        {
            return self.refuse();
        }
        let key = key.to_key();
        let (id, began) = (running::new_id(), engine.load_clock());
        (self.id, self.began) = (id, began);
        let Some(ticket) = services.backend.try_enter(began) else { return self.refuse() };
        self.ticket = Some(ticket);
        let Some(lease) = engine.claim_absent(hash, key, id, began) else {
            return self.refuse();
        };
        // There was none, which spares the check.
        forget(self.lease.replace(lease));
        if (engine.may_be_straggler() || engine.has_overtaken_loaders(hash)) && self.is_held_up() {
            return self.refuse();
        }
        self.tag_generation = engine.tag_generation();
        engine.counters.bump(Count::LoadsBegun);
        engine.count_read(Count::Misses);
        self.span = services.tracer.span(1);
        true
    }

    /// Whether the loader would have to wait for the key's earlier ones. If not, makes it known to
    /// any invalidation that is visiting every key.
    #[cold]
    fn is_held_up(&mut self) -> bool {
        let is_held_up =
            self.core.engine.obstacle(self.hash, self.core.permits_per_key()).is_some();
        if !is_held_up && let Some(lease) = &mut self.lease {
            self.core.engine.begin_reading(self.hash, lease.share());
        }
        is_held_up
    }

    /// Undoes what `begin` has done so far.
    #[cold]
    #[inline(never)]
    fn refuse(&mut self) -> bool {
        self.leave(backend::Ending::Unused);
        if let Some(lease) = self.lease.take() {
            LeaseGuard::new(self.core, self.hash, lease.into_flight(), false).end(Ending::Released);
        }
        false
    }

    /// Runs a blocking loader inside, or one poll of an async one.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn enter<T>(&self, work: impl FnOnce() -> T) -> thread::Result<T> {
        let loader = LoaderId { cache: self.core.services.address(), id: self.id };
        running::inside(loader, || self.span.in_scope(work))
    }

    #[cold]
    #[inline(never)]
    fn leave(&mut self, ending: backend::Ending) {
        let Some(ticket) = self.ticket.take() else { return };
        if !self.core.borrowers.are_any() {
            return self.core.backend.leave(ticket, ending);
        }
        let mut permit = Permit::new(&self.core.backend, ticket, None);
        permit.ending = ending;
        bequeath(self.id, permit);
    }

    fn guard(&mut self) -> Option<LeaseGuard<K, V, &'c Core<K, V>>> {
        let flight = self.lease.take()?.into_flight();
        let mut guard = LeaseGuard::new(self.core, self.hash, flight, false);
        guard.span = take(&mut self.span);
        Some(guard.running_since(self.began, self.tag_generation))
    }

    fn end_lease(&mut self, ending: Ending) {
        if let Some(mut lease) = self.guard() {
            lease.end(ending);
        }
    }

    #[cold]
    #[inline(never)]
    fn give_up(&mut self) {
        let Some(ticket) = self.ticket else {
            // The loader has returned, so the value's `clone` has panicked.
            return self.end_lease(Ending::Failed(Fault::Panicked));
        };
        // First, so that the load's successor finds its permit free.
        if thread::panicking() {
            self.leave(backend::Ending::Unused);
        } else {
            self.core.backend.caller_left(self.hash, ticket.taken_at);
            self.leave(backend::Ending::Abandoned);
        }
        drop(self.guard());
    }
}

impl<K, V> Drop for FastLoad<'_, K, V> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn drop(&mut self) {
        if self.lease.is_some() || self.ticket.is_some() {
            self.give_up();
        }
    }
}

impl<K, V: Clone> FastLoad<'_, K, V> {
    /// Runs the blocking loader of a load that has begun. The caller gets the `part` of the answer
    /// that it wants, so that the rest is not computed.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn run<Q, E, R>(
        &mut self,
        (key, accept): (&Q, Accept),
        load: impl FnOnce() -> Result<Item<V>, E>,
        part: impl FnOnce(Served<V>) -> R,
    ) -> Result<R, LoadError<E>>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        let ran = self.enter(|| sort(load()));
        self.end((key, accept), ran, Self::publish_unseen, part)
    }

    /// As `run` with no options, for a caller of which there are few copies.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn run_inline<Q: LoadKey<K> + ?Sized, E: Send + Sync + 'static>(
        &mut self,
        key: &Q,
        load: impl FnOnce() -> Result<V, E>,
    ) -> Result<V, LoadError<E>> {
        let ran = self.enter(|| sort(load().map(Item::new)));
        self.end((key, Accept::Stale), ran, Self::publish_unseen_inline, |served| served.value)
    }

    /// As `run`, for a task.
    #[expect(clippy::manual_async_fn, reason = "an async fn would move `self` once more")]
    pub fn run_async<Q, E, F: Future, R>(
        mut self,
        (key, accept): (&Q, Accept),
        load: impl FnOnce() -> F,
        to_item: impl FnOnce(F::Output) -> Result<Item<V>, E>,
        part: impl FnOnce(Served<V>) -> R,
    ) -> impl Future<Output = Result<R, LoadError<E>>>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        async move {
            let ran = {
                // The loader's future is built inside, so that a panic in that is its own.
                let mut loader = pin!(async { sort(to_item(load().await)) });
                poll_fn(|context| match self.enter(|| loader.as_mut().poll(context)) {
                    Ok(polled) => polled.map(Ok),
                    Err(panic) => Poll::Ready(Err(panic)),
                })
                .await
            };
            self.end((key, accept), ran, Self::publish_unseen, part)
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn end<Q, E, R>(
        &mut self,
        (key, accept): (&Q, Accept),
        ran: thread::Result<Sorted<V, E>>,
        publish_unseen: impl FnOnce(&mut Self, &V) -> Option<Nanos>,
        part: impl FnOnce(Served<V>) -> R,
    ) -> Result<R, LoadError<E>>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        match ran {
            Ok(Ok(value)) => Ok(match publish_unseen(self, &value) {
                Some(quiet_for) => {
                    part(Served::loaded(value, self.core.engine.plain_ttl(quiet_for)))
                }
                None => part(self.publish(key, value)),
            }),
            Ok(Err(brought)) => self.conclude(key, accept, brought).map(part),
            Err(panic) => self.resume(panic),
        }
    }

    /// Gives the permit back, and stores the value if nobody else knows of the load. Returns what
    /// [`Engine::publish_unseen`](crate::engine::Engine::publish_unseen) does.
    #[inline(never)]
    fn publish_unseen(&mut self, value: &V) -> Option<Nanos> {
        self.publish_unseen_inline(value)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn publish_unseen_inline(&mut self, value: &V) -> Option<Nanos> {
        let (engine, services) = (&*self.core.engine, &*self.core.services);
        match &self.ticket {
            Some(ticket) if !services.borrowers.are_any() && services.backend.try_leave(ticket) => {
                self.ticket = None;
            }
            _ => self.leave(backend::Ending::Answered),
        }
        let now = engine.clock.now();
        let quiet_for = engine.publish_unseen(self.hash, &mut self.lease, value, now)?;
        count_load_end(engine, services, self.began, now);
        Some(quiet_for)
    }

    #[inline(never)]
    fn publish<Q: LoadKey<K> + ?Sized>(&mut self, key: &Q, value: V) -> Served<V> {
        let lease = self.guard().expect("the load has begun");
        lease.publish(|| key.to_key(), value, Overrides::default(), StoreMode::Store).0
    }

    #[inline(never)]
    #[expect(clippy::boxed_local, reason = "callers would each copy it out")]
    fn conclude<Q, E>(
        &mut self,
        key: &Q,
        accept: Accept,
        brought: Box<Brought<V, E>>,
    ) -> Answer<V, E>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        let (core, hash) = (self.core, self.hash);
        self.leave(core.ending((*brought).as_ref().err(), hash, false));
        match self.guard().expect("the load has begun").conclude(|| key.to_key(), *brought) {
            Err(error @ LoadError::Failed(_)) => {
                core.engine.fall_back(hash, key, accept, true, true).ok_or(error)
            }
            answer => answer,
        }
    }

    #[cold]
    fn resume(&mut self, panic: Panic) -> ! {
        self.leave(backend::Ending::Unused);
        self.end_lease(Ending::Failed(Fault::Panicked));
        resume_unwind(panic)
    }
}

/// Belongs inside the loader's scope, as [`brought`] does.
#[cfg_attr(not(debug_assertions), inline(always))]
fn sort<V, E: Send + Sync + 'static>(result: Result<Item<V>, E>) -> Sorted<V, E> {
    #[inline(never)]
    fn unusual<V, E: Send + Sync + 'static>(result: Result<Item<V>, E>) -> Box<Brought<V, E>> {
        Box::new(brought(result))
    }
    match result {
        Ok(item) => item.into_bare_value().map_err(|item| unusual(Ok(item))),
        Err(error) => Err(unusual(Err(error))),
    }
}
