//! Loading, written once for threads and tasks, on top of the engine's claim.

mod bulk;
mod call;
mod claim;
#[cfg(feature = "remote")]
mod fleet;
mod gate;
mod lease;
mod options;
mod running;

use std::sync::Arc;

pub(crate) use call::{Answer, Call, Followed, Step, Target};
pub use claim::{Claim, Waiter};
#[cfg(feature = "remote")]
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
    #[cfg(feature = "remote")]
    pub tier: std::sync::OnceLock<Arc<crate::remote::Tier<K, V>>>,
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
