//! The usual miss: a key with no entry, whose caller runs its loader at once.
//!
//! It takes the steps of any load, but has nothing to wait for. So it needs no driver, no future
//! and no key of its own.

use std::mem::forget;
use std::panic::resume_unwind;

use super::backend::{self, Permit, Ticket};
use super::call::Answer;
use super::drive::Target;
use super::fast_lease::FastLease;
use super::host::{Core, Services};
use super::lease::{Brought, Ending, brought};
use super::run::{Scope, Stop};
use super::running;
use super::waits::bequeath;
use crate::engine::counters::Count;
use crate::engine::{Accept, LoadKey};
use crate::value::error::LoadError;
use crate::value::flight::Fault;
use crate::value::item::{Item, Previous, StoreMode};

/// A permit that never queued. Dropping it means that the loader's caller has left.
struct FastPermit<'c, K, V> {
    services: &'c Services<K, V>,
    ticket: Ticket,
    id: u64,
    hash: u32,
}

impl<K, V> FastPermit<'_, K, V> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn end(self, ending: backend::Ending) {
        self.leave(ending);
        forget(self);
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn leave(&self, ending: backend::Ending) {
        if self.services.borrowers.are_any() {
            leave_to_borrower(self.services, self.ticket, self.id, ending);
        } else {
            self.services.backend.leave(self.ticket, ending);
        }
    }
}

#[cold]
fn leave_to_borrower<K, V>(
    services: &Services<K, V>,
    ticket: Ticket,
    id: u64,
    ending: backend::Ending,
) {
    let mut permit = Permit::new(&services.backend, ticket, None);
    permit.ending = ending;
    bequeath(id, permit);
}

impl<K, V> Drop for FastPermit<'_, K, V> {
    #[cold]
    fn drop(&mut self) {
        if std::thread::panicking() {
            return self.leave(backend::Ending::Unused);
        }
        self.services.backend.caller_left(self.hash, self.ticket.taken_at);
        self.leave(backend::Ending::Abandoned);
    }
}

pub(super) struct FastLoad<'c, K, V> {
    /// First, so that an abandoned load's successor finds its permit free.
    permit: FastPermit<'c, K, V>,
    lease: FastLease<'c, K, V>,
}

impl<'c, K, V: Clone> FastLoad<'c, K, V> {
    /// Claims a key that the call has just found absent. `None` if anything holds its loader up.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn begin<Q>(core: &'c Core<K, V>, target: &Target<'_, Q>) -> Option<Self>
    where
        Q: LoadKey<K> + ?Sized,
    {
        let (engine, services, hash) = (&*core.engine, &*core.services, target.hash);
        // A loader's own load borrows its permit, which takes the long way.
        if services.tier.get().is_some() || running::is_loading_for(services.address()) {
            return None;
        }
        if engine.is_over_memory_limit() {
            return None;
        }
        let (key, id) = (target.key.to_key(), running::new_id());
        let now = engine.load_clock();
        let permit = FastPermit { services, ticket: services.backend.try_enter(now)?, id, hash };
        let Some(mut lease) = FastLease::begin(core, hash, key, id, now) else {
            permit.end(backend::Ending::Unused);
            return None;
        };
        engine.count_read(Count::Misses);
        lease.span = core.tracer.span(1);
        Some(Self { permit, lease })
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn scope(&self) -> Scope {
        Scope { loader: self.lease.loader(), span: self.lease.span.clone(), timer: None }
    }

    /// Runs a blocking loader.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn run<Q, E>(
        self,
        key: &Q,
        accept: Accept,
        load: impl FnOnce() -> Result<Item<V>, E>,
    ) -> Answer<V, E>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        // Told apart inside, where the compiler can still see what the loader returns.
        let (mut usual, mut unusual) = (None, None);
        let ran = running::inside(self.lease.loader(), || match self.lease.span.in_scope(load) {
            Ok(Item { value: Some(value), overrides, mode: StoreMode::Store, .. })
                if overrides.is_empty() =>
            {
                usual = Some(value);
            }
            other => unusual = Some(brought(other)),
        });
        let Some(value) = usual else {
            let unusual = || unusual.expect("a loader that returns leaves one of the two");
            return self.end_unusual(key, accept, ran.map(|()| unusual()).map_err(Stop::Panic));
        };
        self.publish(key, value)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn publish<Q: LoadKey<K> + ?Sized, E>(self, key: &Q, value: V) -> Answer<V, E> {
        self.permit.end(backend::Ending::Answered);
        Ok(self.lease.publish(|| key.to_key(), value))
    }

    /// Ends a load whose loader the caller has run.
    #[inline(never)]
    pub fn end<Q, E>(
        self,
        key: &Q,
        accept: Accept,
        brought: Result<Brought<V, E>, Stop>,
    ) -> Answer<V, E>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        match brought {
            Ok(Ok(Some(Item {
                value: Some(value), overrides, mode: StoreMode::Store, ..
            }))) if overrides.is_empty() => self.publish(key, value),
            brought => self.end_unusual(key, accept, brought),
        }
    }

    #[inline(never)]
    fn end_unusual<Q, E>(
        self,
        key: &Q,
        accept: Accept,
        brought: Result<Brought<V, E>, Stop>,
    ) -> Answer<V, E>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        let (permit, mut lease) = (self.permit, self.lease.into_guard());
        let (core, hash) = (lease.host, lease.hash);
        permit.end(match &brought {
            Ok(brought) => core.ending(brought.as_ref().err(), hash, false),
            Err(_) => backend::Ending::Unused,
        });
        let brought = match brought {
            Ok(brought) => brought,
            Err(Stop::Panic(panic)) => {
                lease.end(Ending::Failed(Fault::Panicked));
                resume_unwind(panic)
            }
            Err(Stop::Timeout) => unreachable!("its scope has no timer"),
        };
        match lease.conclude(|| key.to_key(), brought) {
            Err(error @ LoadError::Failed(_)) => {
                core.engine.fall_back(hash, key, accept, true, true).ok_or(error)
            }
            answer => answer,
        }
    }
}

/// The usual miss of a blocking call with no options. Gives `load` back for any other.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) fn load_absent<K, V: Clone, Q, E, L>(
    core: &Core<K, V>,
    target: &Target<'_, Q>,
    load: L,
) -> Result<Answer<V, E>, L>
where
    Q: LoadKey<K> + ?Sized,
    E: Send + Sync + 'static,
    L: FnOnce(Option<Previous<V>>) -> Result<Item<V>, E>,
{
    if !target.seems_absent {
        return Err(load);
    }
    match FastLoad::begin(core, target) {
        Some(fast) => Ok(fast.run(target.key, Accept::Stale, || load(None))),
        None => Err(load),
    }
}
