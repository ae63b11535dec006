//! The usual miss: a key with no entry, whose caller runs its loader at once.
//!
//! It takes the steps of any load, but has nothing to wait for. So it needs no driver, no future
//! and no key of its own.

use std::panic::resume_unwind;

use super::call::Answer;
use super::drive::Target;
use super::host::Core;
use super::lease::{Brought, Ending, LeaseGuard, brought};
use super::permit::OwnPermit;
use super::run::{Scope, Stop};
use super::running::{self, LoaderId};
use crate::engine::counters::Count;
use crate::engine::{Accept, LoadKey};
use crate::value::error::LoadError;
use crate::value::flight::Fault;
use crate::value::item::{Item, Previous, Served, StoreMode};
use crate::value::lifetime::Overrides;

pub(super) struct FastLoad<'c, K, V> {
    /// First, so that an abandoned load's successor finds its permit free.
    permit: OwnPermit<'c>,
    lease: LeaseGuard<K, V, &'c Core<K, V>>,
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
        let permit = match &services.limiter {
            Some(limiter) => Some(limiter.try_enter()?),
            None => None,
        };
        let (permit, now) = (OwnPermit::new(services, id, permit), engine.load_clock());
        let mut lease =
            LeaseGuard::new(core, hash, engine.claim_absent(hash, key, id, now)?, false);
        if engine.has_overtaken_loaders(hash) {
            lease = unless_held_up(lease)?;
        }
        engine.count_read(Count::Misses);
        lease.begin_reading();
        lease.begin_at(now);
        lease.span = core.tracer.span(1);
        Some(Self { permit, lease })
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn loader(&self) -> LoaderId {
        LoaderId { cache: self.lease.host.address(), id: self.lease.flight.id }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn scope(&self) -> Scope {
        Scope { loader: self.loader(), span: self.lease.span.clone(), timer: None }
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
        let ran = running::inside(self.loader(), || match self.lease.span.in_scope(load) {
            Ok(Item { value: Some(value), overrides, mode: StoreMode::Store, .. })
                if overrides.is_empty() =>
            {
                usual = Some(value);
            }
            other => unusual = Some(brought(other)),
        });
        let Some(value) = usual else {
            let unusual = || unusual.expect("a loader that returns leaves one of the two");
            return self.end(key, accept, ran.map(|()| unusual()).map_err(Stop::Panic));
        };
        drop(self.permit);
        let key = || key.to_key();
        Ok(Served::loaded(self.lease.publish(key, value, Overrides::default(), StoreMode::Store).0))
    }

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
        let Self { permit, mut lease } = self;
        drop(permit);
        let (core, hash) = (lease.host, lease.hash);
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
                core.engine.fall_back(hash, key, accept, true).ok_or(error)
            }
            result => result.map(Served::loaded),
        }
    }
}

/// Ends the lease if it would have to wait for the key's earlier loaders.
#[cold]
fn unless_held_up<K, V>(
    mut lease: LeaseGuard<K, V, &Core<K, V>>,
) -> Option<LeaseGuard<K, V, &Core<K, V>>> {
    if lease.host.engine.obstacle(lease.hash, lease.host.permits_per_key()).is_none() {
        return Some(lease);
    }
    lease.end(Ending::Released);
    None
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
