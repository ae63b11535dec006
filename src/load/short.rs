//! The short path: a loader that its caller runs at once.
//!
//! It has no future, no wait queue and no key of its own. It holds the same lease as any other
//! load, so a second caller, a takeover or an invalidation meets the usual state machine.

use std::panic::resume_unwind;
use std::sync::Arc;
use std::task::Poll;
use std::thread;

use super::call::{Answer, Target};
use super::gate::StripeIndex;
use super::holder::{Holder, LoadStart, share};
use super::limiter::{Limiter, Permit};
use super::{Core, driver, running};
use crate::engine::counters::Count;
use crate::engine::{Accept, LoadKey};
use crate::value::error::LoadError;
use crate::value::flight::{Fault, Flight, Outcome};
use crate::value::item::{Item, Previous, Served, StoreMode};

pub(super) type BorrowedHolder<'c, K, V> = Holder<K, V, &'c Core<K, V>>;

/// A permit, if the load needs one. It never queued, so it is cheaper than a [`Permit`].
pub(super) struct BarePermit<'c>(Option<&'c Arc<Limiter>>, StripeIndex);

impl<'c> BarePermit<'c> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn of<K, V>(core: &'c Core<K, V>, permit: Option<Permit<'c>>) -> Self {
        permit.map_or(Self(None, 0), |permit| {
            Self(core.services.limiter.as_ref(), permit.into_stripe())
        })
    }
}

impl Drop for BarePermit<'_> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn drop(&mut self) {
        if let Some(limiter) = self.0 {
            limiter.leave(self.1);
        }
    }
}

/// Claims a key that the call has just found absent, if nothing holds its loader up.
#[cfg_attr(not(debug_assertions), inline(always))]
fn claim_absent<'c, K, V, Q>(
    core: &'c Core<K, V>,
    target: &Target<'_, Q>,
) -> Option<(BarePermit<'c>, Arc<Flight<V>>, LoadStart)>
where
    Q: LoadKey<K> + ?Sized,
{
    let (engine, services, hash) = (&*core.engine, &*core.services, target.hash);
    if !target.seems_absent
        || services.tier.get().is_some()
        || running::is_loading_for(services.address())
    {
        return None;
    }
    let key = target.key.to_key();
    let permit = match &services.limiter {
        Some(limiter) => BarePermit(Some(limiter), limiter.try_take()?),
        None => BarePermit(None, 0),
    };
    let now = engine.load_clock();
    let flight = engine.claim_absent(hash, key, running::new_id(), now)?;
    if engine.has_superseded_loads(hash) && !is_clear(core, hash, &flight) {
        return None;
    }
    engine.count_read(Count::Misses);
    Some((permit, flight, LoadStart::at(now, engine)))
}

/// Ends the lease if it would have to wait for the key's earlier loaders.
#[cold]
fn is_clear<K, V>(core: &Core<K, V>, hash: u32, flight: &Arc<Flight<V>>) -> bool {
    let is_clear = core.engine.obstacle(hash, Some(flight), core.permits_per_key(false)).is_none();
    if !is_clear {
        Holder::new(core, hash, flight.clone()).release(Outcome::Superseded);
    }
    is_clear
}

/// The usual miss of a blocking call. Gives `load` back if the call has to make a full claim.
///
/// Its steps are those of a [`ShortLoad`]. But a blocking loader cannot be cancelled and its panic
/// is caught, so the lease needs no [`Holder`] unless something unusual happens.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) fn load_absent<K: Eq, V: Clone, Q, E, L>(
    core: &Core<K, V>,
    target: &Target<'_, Q>,
    accept: Accept,
    load: L,
) -> Result<Answer<V, E>, L>
where
    Q: LoadKey<K> + ?Sized,
    E: Send + Sync + 'static,
    L: FnOnce(Option<Previous<V>>) -> Result<Item<V>, E>,
{
    let Some((permit, flight, start)) = claim_absent(core, target) else { return Err(load) };
    let (engine, hash, key) = (&*core.engine, target.hash, target.key);
    let span = core.tracer.span(1);
    let (mut usual, mut unusual) = (None, None);
    let ran =
        running::inside_one(core.address(), flight.id, || match span.in_scope(|| load(None)) {
            Ok(Item { value: Some(value), overrides, mode: StoreMode::Store })
                if overrides.is_empty() =>
            {
                usual = Some((value.clone(), value));
            }
            other => unusual = Some(other),
        });
    drop(permit);
    let result = match usual {
        Some((copy, value)) => match engine.publish_in_place(hash, &flight, copy) {
            Ok(()) => {
                engine.end_loader(hash, &flight);
                start.count_end(engine, &core.services);
                share(&flight, &value, u64::MAX);
                return Ok(Ok(Served::loaded(value)));
            }
            Err(value) => Ok(Ok(Item::new(value))),
        },
        None => ran.map(|()| unusual.expect("a loader that returns leaves one of the two")),
    };
    Ok(end_unusual(Holder::running(core, hash, flight, span, start), key, accept, result))
}

#[inline(never)]
fn end_unusual<K: Eq, V: Clone, Q, E>(
    holder: BorrowedHolder<'_, K, V>,
    key: &Q,
    accept: Accept,
    result: thread::Result<Result<Item<V>, E>>,
) -> Answer<V, E>
where
    Q: LoadKey<K> + ?Sized,
    E: Send + Sync + 'static,
{
    ShortLoad { permit: BarePermit(None, 0), holder }.end_leases(key, accept, result)
}

pub(super) struct ShortLoad<'c, K, V> {
    /// First, so that an abandoned load's successor finds its permit free.
    permit: BarePermit<'c>,
    holder: BorrowedHolder<'c, K, V>,
}

impl<'c, K: Eq, V: Clone> ShortLoad<'c, K, V> {
    /// `None` if the call has to make a full claim.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn of_absent<Q: LoadKey<K> + ?Sized>(
        core: &'c Core<K, V>,
        target: &Target<'_, Q>,
    ) -> Option<Self> {
        let (permit, flight, start) = claim_absent(core, target)?;
        let span = core.tracer.span(1);
        Some(Self { permit, holder: Holder::running(core, target.hash, flight, span, start) })
    }

    /// Gives the lease back if it has to wait for the key's earlier loaders.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn begin(
        permit: BarePermit<'c>,
        mut holder: BorrowedHolder<'c, K, V>,
        is_nested: bool,
    ) -> Result<Self, BorrowedHolder<'c, K, V>> {
        let core = holder.lease.host;
        if core.engine.has_superseded_loads(holder.lease.hash)
            && driver::obstacle(&holder, is_nested).is_some()
        {
            return Err(holder);
        }
        holder.lease.span = core.tracer.span(1);
        holder.begin();
        Ok(Self { permit, holder })
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn inside<T>(&self, work: impl FnOnce() -> T) -> thread::Result<T> {
        let lease = &self.holder.lease;
        running::inside_one(lease.host.address(), lease.flight.id, || lease.span.in_scope(work))
    }

    /// One poll of an async loader, which is not to be polled again after a panic.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn poll_inside<T>(&self, poll: impl FnOnce() -> Poll<T>) -> Poll<thread::Result<T>> {
        self.inside(poll).map_or_else(|panic| Poll::Ready(Err(panic)), |polled| polled.map(Ok))
    }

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
        let result = self.inside(load);
        self.end_leases(key, accept, result)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn end_leases<Q, E>(
        self,
        key: &Q,
        accept: Accept,
        result: thread::Result<Result<Item<V>, E>>,
    ) -> Answer<V, E>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        let Self { permit, holder } = self;
        drop(permit);
        match result {
            Ok(Ok(item)) => {
                let value = driver::complete(holder, || key.to_key(), Some(item));
                value.map(Served::loaded).ok_or(LoadError::NotFound)
            }
            Ok(Err(error)) => fail(holder, key, accept, error),
            // The next caller brings another loader, so a panic causes no backoff.
            Err(panic) => {
                holder.fail(Fault::Panicked, false);
                resume_unwind(panic)
            }
        }
    }
}

#[cold]
fn fail<K: Eq, V: Clone, Q, E>(
    holder: BorrowedHolder<'_, K, V>,
    key: &Q,
    accept: Accept,
    error: E,
) -> Answer<V, E>
where
    Q: LoadKey<K> + ?Sized,
    E: Send + Sync + 'static,
{
    let (core, hash, error) = (holder.lease.host, holder.lease.hash, Arc::new(error));
    holder.fail_for(|| key.to_key(), Fault::Error(error.clone()));
    core.engine.fall_back(hash, key, accept, true).ok_or(LoadError::Failed(error))
}
