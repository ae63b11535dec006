//! What a load needs of its cache, and how it reaches that.

use std::any::Any;
use std::hash::Hash;
use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use equivalent::Equivalent;

use super::backend::{Backend, BackendSettings, Ending, LeaseSetting};
use super::shutdown::Shutdown;
use super::tier;
use super::waits::Borrowers;
use crate::engine::Engine;
use crate::observe::{Meter, RefreshWarning, Snapshot, Tracer};
use crate::runtime::owner::{Owner, Visitor};
use crate::runtime::time::Clock;
use crate::runtime::util::contain_panic;
use crate::value::backend::ErrorMeaning;
use crate::value::error::LoadError;
use crate::value::stats::Stats;

/// Says what an error means, if it is of the type that it knows.
type Classifier = Box<dyn Fn(&dyn Any) -> Option<ErrorMeaning> + Send + Sync>;

/// The settings that concern loads alone.
pub(crate) struct LoadSettings {
    pub cap: Option<usize>,
    pub longest_queue: usize,
    pub controls_congestion: bool,
    pub judges_backend: bool,
    /// A later one overrides an earlier one for the same type.
    pub classifiers: Vec<Classifier>,
}

/// All of a cache but its hasher.
pub(crate) struct Core<K, V> {
    pub engine: Owner<Engine<K, V>>,
    pub services: Arc<Services<K, V>>,
}

/// What loads use beside the engine. It holds no key or value, so it may outlive the cache.
pub(crate) struct Services<K, V> {
    /// Set once the cache is shared with other processes.
    pub tier: OnceLock<Arc<dyn tier::SharedTier<K, V>>>,
    pub(super) backend: Arc<Backend>,
    classifiers: Vec<Classifier>,
    pub(super) borrowers: Borrowers,
    pub(super) clock: Clock,
    pub(super) meter: Meter,
    pub(super) tracer: Tracer,
    pub(super) notice: RefreshWarning,
    pub shutdown: Shutdown,
    /// Loads that wait for their key.
    pub(super) held_loads: Tally,
    pub(super) dropped_loads: Tally,
    pub(super) overloads: Tally,
}

/// A count of something rare. Relaxed: it publishes nothing.
#[derive(Default)]
pub(super) struct Tally(AtomicU64);

impl Tally {
    pub fn bump(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }

    /// Counts one more until the result is dropped.
    pub fn count_for_now(&self) -> impl Drop {
        struct Counted<'t>(&'t AtomicU64);
        impl Drop for Counted<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, Ordering::Relaxed);
            }
        }
        self.bump();
        Counted(&self.0)
    }

    fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// Reaches a cache's engine without keeping the cache alive.
pub(crate) type EngineHandle<K, V> = Visitor<Engine<K, V>>;

impl<K, V> Core<K, V> {
    pub fn new(name: String, engine: Engine<K, V>, loads: LoadSettings, cores: usize) -> Self {
        let (settings, tracer) = (&engine.settings, Tracer::new(&name));
        let backend = Backend::new(BackendSettings {
            cap: loads.cap.filter(|cap| *cap < usize::MAX),
            longest_queue: loads.longest_queue,
            controls_congestion: loads.controls_congestion,
            judges: loads.judges_backend,
            lease: LeaseSetting { time: settings.lease, is_fixed: settings.is_lease_fixed },
            cores,
            watches: !cfg!(herdless_loom),
            clock: engine.clock.clone(),
            view: engine.backend.clone(),
            on_change: Box::new(move |state| tracer.backend_changed(state)),
        });
        let services = Services {
            tier: OnceLock::new(),
            backend,
            classifiers: loads.classifiers,
            clock: engine.clock.clone(),
            meter: Meter::new(&name, engine.settings.counts_hits),
            tracer: Tracer::new(&name),
            notice: RefreshWarning::new(name, engine.clock.clone()),
            shutdown: Default::default(),
            borrowers: Borrowers::default(),
            held_loads: Tally::default(),
            dropped_loads: Tally::default(),
            overloads: Tally::default(),
        };
        services.export(&engine);
        Self { engine: Owner::new(engine), services: Arc::new(services) }
    }

    pub fn visitor(&self) -> EngineHandle<K, V> {
        self.engine.visitor()
    }

    pub(super) fn detach(&self) -> Detached<K, V> {
        Detached { engine: self.visitor(), services: self.services.clone() }
    }

    #[allow(dead_code, reason = "only a shared tier uses it")]
    pub fn takeover_rules(&self) -> tier::TakeoverRules {
        tier::TakeoverRules(self.backend.clone())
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
        self.engine.restores.before_key_change(hash);
        if let Some(tier) = self.tier.get() {
            tier.before_change(tier::Change::Key { hash, grace: 0 });
        }
    }

    #[cfg(feature = "snapshot")]
    pub fn is_shared(&self) -> bool {
        self.tier.get().is_some()
    }

    /// Also removes the shared value.
    #[inline]
    pub fn before_removal<Q: Hash + Equivalent<K> + ?Sized>(&self, hash: u32, key: &Q) {
        self.before_key_change(hash);
        if let Some(tier) = self.tier.get()
            && self.engine.with_stored_key(hash, key, |key| tier.remove(key)).is_none()
        {
            tier.remove_borrowed(&|mut hasher| key.hash(&mut hasher), &|it| key.equivalent(it));
        }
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
        let backend = self.backend.report();
        Stats {
            backend: backend.state,
            load_limit: backend.limit.map(|limit| limit as u64),
            loads_written_off: backend.written_off as u64,
            loads_queued: backend.queued as u64 + self.held_loads.get(),
            dropped_loads: self.dropped_loads.get(),
            overloads: self.overloads.get(),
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

    pub fn set_cap(&self, cap: usize) {
        self.backend.set_cap(Some(cap).filter(|cap| *cap < usize::MAX));
    }

    /// How many permits one key's loaders may hold. With one permit the cap itself sees to that.
    pub(super) fn permits_per_key(&self) -> usize {
        self.backend.cap().filter(|cap| *cap > 1).map_or(usize::MAX, |cap| cap / 2)
    }

    /// What the user says of a loader's error. A classifier that panics says nothing.
    pub(super) fn meaning(&self, error: &dyn Any) -> ErrorMeaning {
        let mut meaning = None;
        contain_panic(|| meaning = self.classifiers.iter().rev().find_map(|of| of(error)));
        meaning.unwrap_or_default()
    }

    /// What it says of the backend that a loader brought this `error` for a key, or none.
    pub(super) fn ending<E: 'static>(
        &self,
        error: Option<&LoadError<E>>,
        hash: u32,
        is_news: bool,
    ) -> Ending {
        match error.map(|error| error.loader_error().map(|error| self.meaning(error))) {
            None | Some(Some(ErrorMeaning::Final | ErrorMeaning::Ordinary)) => Ending::Answered,
            Some(Some(_)) => Ending::Failed { hash, is_news },
            Some(None) => Ending::Unused,
        }
    }

    /// `None` once the shutdown has begun, except for a load that a running loader needs.
    pub(super) fn start_task(self: &Arc<Self>, is_nested: bool) -> Option<InProgress<K, V>> {
        self.shutdown.start_task(is_nested).then(|| InProgress(self.clone()))
    }

    /// Tells the caches apart that a thread is loading for.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

/// Keeps a shutdown waiting while it lives.
pub(super) struct InProgress<K, V>(Arc<Services<K, V>>);

impl<K, V> Drop for InProgress<K, V> {
    fn drop(&mut self) {
        self.0.shutdown.end_task();
    }
}

/// How a load reaches its cache: borrowed for a call, or detached from it.
pub(super) trait Host<K, V>: Clone {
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
pub(super) struct Detached<K, V> {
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
