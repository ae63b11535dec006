//! The lease of the usual miss. It becomes a [`LeaseGuard`] as soon as anything unusual happens:
//! a second caller, an invalidation, an error or a cancellation.

use std::mem::{ManuallyDrop, replace, take};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use super::host::Core;
use super::lease::{Ending, LeaseGuard, count_load_end};
use super::running::LoaderId;
use crate::engine::counters::Count;
use crate::observe::LoadSpan;
use crate::raw::table::FirstLease;
use crate::runtime::time::Nanos;
use crate::value::flight::{Fault, Flight};
use crate::value::item::{Served, StoreMode};
use crate::value::lifetime::Overrides;

enum Held<V> {
    Unseen(FirstLease<V>),
    Flight(Arc<Flight<V>>),
    Ended,
}

/// Its loader is running. Dropping it gives the load up.
pub(super) struct FastLease<'c, K, V> {
    pub core: &'c Core<K, V>,
    pub hash: u32,
    pub span: LoadSpan,
    held: Held<V>,
    id: u64,
    began: Nanos,
    tag_generation: u64,
}

impl<'c, K, V> FastLease<'c, K, V> {
    /// Claims a key that the call has just found absent, and counts its load as begun. `None` if
    /// the key is there by now, or its loader would have to wait for earlier ones.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn begin(core: &'c Core<K, V>, hash: u32, key: K, id: u64, now: Nanos) -> Option<Self> {
        let engine = &*core.engine;
        let lease = engine.claim_absent(hash, key, id, now)?;
        let held = if engine.may_be_straggler() || engine.has_overtaken_loaders(hash) {
            Held::Flight(unless_held_up(core, hash, lease.into_flight())?)
        } else {
            Held::Unseen(lease)
        };
        engine.counters.bump(Count::LoadsBegun);
        let (span, tag_generation) = (LoadSpan::default(), engine.tag_generation());
        Some(Self { core, hash, span, held, id, began: now, tag_generation })
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn loader(&self) -> LoaderId {
        LoaderId { cache: self.core.address(), id: self.id }
    }

    /// Stores a value that has no overrides, and gives it to the waiters if there are any.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn publish(self, key: impl FnOnce() -> K, value: V) -> Served<V>
    where
        V: Clone,
    {
        // Every way out takes the lease and the span, so the usual one has nothing to drop.
        let mut this = ManuallyDrop::new(self);
        let (core, hash) = (this.core, this.hash);
        match replace(&mut this.held, Held::Ended) {
            Held::Unseen(lease) if core.engine.publishes_in_place() => {
                let copy = match catch_unwind(AssertUnwindSafe(|| value.clone())) {
                    Ok(copy) => copy,
                    Err(panic) => {
                        this.guard(Held::Unseen(lease)).end(Ending::Failed(Fault::Panicked));
                        resume_unwind(panic)
                    }
                };
                match core.engine.publish_unseen(hash, lease, copy) {
                    Ok(fresh_for) => {
                        count_load_end(&core.engine, &core.services, this.began);
                        let _span = take(&mut this.span);
                        Served::loaded(value, fresh_for)
                    }
                    Err((lease, _copy)) => publish(this.guard(Held::Unseen(lease)), key, value),
                }
            }
            held => publish(this.guard(held), key, value),
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn into_guard(mut self) -> LeaseGuard<K, V, &'c Core<K, V>> {
        let held = replace(&mut self.held, Held::Ended);
        self.guard(held)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn guard(&mut self, held: Held<V>) -> LeaseGuard<K, V, &'c Core<K, V>> {
        let flight = match held {
            Held::Unseen(lease) => lease.into_flight(),
            Held::Flight(flight) => flight,
            Held::Ended => unreachable!("a lease ends once"),
        };
        let mut guard = LeaseGuard::new(self.core, self.hash, flight, false);
        guard.span = take(&mut self.span);
        guard.running_since(self.began, self.tag_generation)
    }
}

impl<K, V> Drop for FastLease<'_, K, V> {
    #[inline]
    fn drop(&mut self) {
        match replace(&mut self.held, Held::Ended) {
            Held::Ended => {}
            held => drop(self.guard(held)),
        }
    }
}

#[inline(never)]
fn publish<K, V: Clone>(
    guard: LeaseGuard<K, V, &Core<K, V>>,
    key: impl FnOnce() -> K,
    value: V,
) -> Served<V> {
    guard.publish(key, value, Overrides::default(), StoreMode::Store).0
}

/// Ends the lease if it would have to wait for the key's earlier loaders. Otherwise makes it known
/// to any invalidation that is visiting every key.
#[cold]
fn unless_held_up<K, V>(
    core: &Core<K, V>,
    hash: u32,
    flight: Arc<Flight<V>>,
) -> Option<Arc<Flight<V>>> {
    let engine = &core.engine;
    if engine.has_overtaken_loaders(hash) && engine.obstacle(hash, core.permits_per_key()).is_some()
    {
        LeaseGuard::new(core, hash, flight, false).end(Ending::Released);
        return None;
    }
    engine.begin_reading(hash, &flight);
    Some(flight)
}
