//! Loading, written once for threads and tasks, on top of the engine's claim.
//!
//! A [`Call`] claims a key and then serves it, follows another caller's load, or leads. A leader
//! that nothing holds up runs its loader at once: that is the path in `short`. Every other
//! load, whether single, bulk or in the background, goes through `driver`.

mod background;
mod batch;
mod bulk;
mod bulk_keys;
mod call;
mod claim;
mod consult;
mod driver;
mod follow;
mod gate;
mod holder;
mod job;
mod lease;
mod limiter;
mod options;
mod running;
mod short;
mod shutdown;
mod single;
#[allow(dead_code, reason = "a build without a shared tier has no implementation")]
pub(crate) mod tier;

use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

pub(crate) use background::Background;
pub(crate) use batch::Batcher;
pub(crate) use bulk::in_order;
pub(crate) use call::{AcceptedAbsence, Answer, AnswerOrFuture, Call, Target};
pub use claim::{Claim, Waiter};
pub(crate) use job::{Load, Loading, OnFailure};
pub use lease::Lease;
pub(crate) use limiter::Limiter;
pub use options::LoadOptions;
pub(crate) use running::{is_running, new_id};
pub(crate) use short::load_absent;

use crate::engine::Engine;
use crate::observe::{Meter, RefreshWarning, Snapshot, Tracer};
use crate::runtime::owner::{Owner, Visitor};
use crate::runtime::time::Clock;
use crate::value::stats::Stats;

/// All of a cache but its hasher.
pub(crate) struct Core<K, V> {
    pub engine: Owner<Engine<K, V>>,
    pub services: Arc<Services<K, V>>,
}

/// What loads use beside the engine. It holds no key or value, so it may outlive the cache.
pub(crate) struct Services<K, V> {
    /// Set once the cache is shared with other processes.
    pub tier: OnceLock<Arc<dyn tier::SharedTier<K, V>>>,
    /// `Some` if the number of running loads is capped.
    limiter: Option<Arc<Limiter>>,
    clock: Clock,
    meter: Meter,
    tracer: Tracer,
    notice: RefreshWarning,
    shutdown: shutdown::Shutdown,
    /// Loads that wait for their key, and background loads that were dropped. Relaxed: counts.
    held_loads: AtomicU64,
    dropped_loads: AtomicU64,
}

/// Reaches a cache's engine without keeping the cache alive.
pub(crate) type EngineHandle<K, V> = Visitor<Engine<K, V>>;

impl<K, V> Core<K, V> {
    pub fn new(name: String, engine: Engine<K, V>, limiter: Option<Arc<Limiter>>) -> Self {
        let services = Services {
            tier: OnceLock::new(),
            limiter,
            clock: engine.clock.clone(),
            meter: Meter::new(&name, engine.settings.counts_hits),
            tracer: Tracer::new(&name),
            notice: RefreshWarning::new(name, engine.clock.clone()),
            shutdown: Default::default(),
            held_loads: AtomicU64::new(0),
            dropped_loads: AtomicU64::new(0),
        };
        services.export(&engine);
        Self { engine: Owner::new(engine), services: Arc::new(services) }
    }

    pub fn visitor(&self) -> EngineHandle<K, V> {
        self.engine.visitor()
    }

    fn detach(&self) -> Detached<K, V> {
        Detached { engine: self.visitor(), services: self.services.clone() }
    }

    /// Must come before the change that it protects from a shared tier's older values.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn before_change(&self, change: tier::Change<'_>) {
        if let Some(tier) = self.tier.get() {
            tier.before_change(change);
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn before_key_change(&self, hash: u32) {
        self.before_change(tier::Change::Key { hash, grace: 0 });
    }
}

impl<K, V> Deref for Core<K, V> {
    type Target = Services<K, V>;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn deref(&self) -> &Services<K, V> {
        &self.services
    }
}

impl<K, V> Drop for Core<K, V> {
    fn drop(&mut self) {
        self.meter.close(|| self.stats(&self.engine));
    }
}

impl<K, V> Services<K, V> {
    pub fn stats(&self, engine: &Engine<K, V>) -> Stats {
        let at_the_cap = self.limiter.as_ref().map_or(0, |limiter| limiter.queued());
        Stats {
            loads_queued: at_the_cap as u64 + self.held_loads.load(Ordering::Relaxed),
            dropped_loads: self.dropped_loads.load(Ordering::Relaxed),
            ..engine.counters.snapshot()
        }
    }

    /// Brings the metrics up to date.
    pub fn export(&self, engine: &Engine<K, V>) {
        self.meter.export(|| Snapshot {
            stats: self.stats(engine),
            entries: engine.len() as u64,
            weight: engine.weight(),
            capacity: engine.capacity(),
        });
    }

    /// How many permits one key's loaders may hold. A loader's own loads take none.
    fn permits_per_key(&self, is_nested: bool) -> usize {
        self.limiter
            .as_ref()
            .filter(|_| !is_nested)
            .map_or(usize::MAX, |limiter| limiter.permits_per_key())
    }

    /// Tells the caches apart that a thread is loading for.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

/// How a load reaches its cache: borrowed for a call, or detached from it.
pub(crate) trait Host<K, V>: Clone {
    fn services(&self) -> &Services<K, V>;

    /// `None` once the cache has been dropped.
    fn engine<R>(&self, work: impl FnOnce(&Engine<K, V>) -> R) -> Option<R>;
}

impl<K, V> Host<K, V> for &Core<K, V> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn services(&self) -> &Services<K, V> {
        &self.services
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn engine<R>(&self, work: impl FnOnce(&Engine<K, V>) -> R) -> Option<R> {
        Some(work(&self.engine))
    }
}

/// For a load that may outlive its cache, and must not keep it alive.
pub(crate) struct Detached<K, V> {
    engine: EngineHandle<K, V>,
    services: Arc<Services<K, V>>,
}

impl<K, V> Clone for Detached<K, V> {
    fn clone(&self) -> Self {
        Self { engine: self.engine.clone(), services: self.services.clone() }
    }
}

impl<K, V> Host<K, V> for Detached<K, V> {
    fn services(&self) -> &Services<K, V> {
        &self.services
    }

    fn engine<R>(&self, work: impl FnOnce(&Engine<K, V>) -> R) -> Option<R> {
        self.engine.visit(work)
    }
}
