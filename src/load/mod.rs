//! Loading, written once for threads and tasks, on top of the engine's claim.

mod bulk;
mod call;
mod claim;
mod fleet;
mod gate;
mod lease;
mod options;
mod running;
#[cfg_attr(not(feature = "remote"), allow(dead_code))]
pub(crate) mod tier;

use std::sync::Arc;

pub(crate) use call::{Answer, Call, Followed, Step, Target};
pub use claim::{Claim, Waiter};
pub(crate) use fleet::Wish;
pub(crate) use gate::{Gate, Place};
pub use lease::Lease;
pub(crate) use lease::Ticket;
pub use options::LoadOptions;
pub(crate) use running::{Running, running_here};

use crate::engine::Engine;
use crate::observe::{Meter, Tracer};
use crate::runtime::owner::Owner;
pub(crate) use crate::value::error::LoadError;

/// All of a cache but its hasher.
pub(crate) struct Core<K, V> {
    pub engine: Owner<Engine<K, V>>,
    /// `Some` if the number of running loads is capped.
    pub gate: Option<Arc<Gate>>,
    /// Set once the cache is shared with a fleet.
    pub tier: std::sync::OnceLock<Arc<dyn tier::SharedTier<K, V>>>,
    pub meter: Meter,
    pub tracer: Tracer,
}

impl<K, V> Drop for Core<K, V> {
    fn drop(&mut self) {
        self.meter.close(&self.engine);
    }
}

/// Tells the caches apart that a thread is loading for.
fn address<K, V>(engine: &Engine<K, V>) -> usize {
    std::ptr::from_ref(engine).addr()
}

impl<K, V> Core<K, V> {
    /// Must come before the change that it protects from a shared tier's older values.
    #[inline(always)]
    pub fn before_change(&self, change: tier::Change<'_>) {
        if let Some(tier) = self.tier.get() {
            tier.before_change(change);
        }
    }

    #[inline(always)]
    pub fn before_key_change(&self, hash: u32) {
        self.before_change(tier::Change::Key { hash, grace: 0 });
    }
}

/// Reaches a cache's engine without keeping the cache alive.
pub(crate) type EngineHandle<K, V> = crate::runtime::owner::Visitor<Engine<K, V>>;

impl<K, V> Core<K, V> {
    pub fn visitor(&self) -> EngineHandle<K, V> {
        self.engine.visitor()
    }
}
