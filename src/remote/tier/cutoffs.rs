//! When this process last wrote, marked or reloaded each key, so that the store cannot undo that by
//! handing an older value back.
//!
//! A local write knows only a key's hash, and must stay lock-free. So keys share slots, which can
//! cost a neighbour one load but never lets an old value through.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::remote::envelope::{UnixNanos, unix_now};
use crate::runtime::time::Nanos;

const SLOTS: usize = 16_384;

pub(super) struct Cutoffs(Box<[Slot]>);

/// Relaxed throughout: a load that must see a cutoff starts after the change has returned, or
/// claims the state word that the change altered afterwards.
#[derive(Default)]
struct Slot {
    cutoff: AtomicU64,
    /// The latest load that this process has taken a value from, by its loader's clock.
    taken: AtomicU64,
}

impl Cutoffs {
    pub fn new() -> Self {
        Self((0..SLOTS).map(|_| Slot::default()).collect())
    }

    /// The key takes no value whose load began more than `grace` ago. With no grace it takes none
    /// that it has had before either, however far this host's clock is behind.
    pub fn record(&self, hash: u32, grace: Nanos) {
        let Slot { cutoff, taken } = self.slot(hash);
        let known = if grace == 0 { taken.load(Ordering::Relaxed) } else { 0 };
        cutoff.fetch_max(unix_now().saturating_sub(grace).max(known), Ordering::Relaxed);
    }

    pub fn record_all(&self) {
        (0..SLOTS as u32).for_each(|hash| self.record(hash, 0));
    }

    pub fn admit(&self, hash: u32, load_began: UnixNanos) -> bool {
        self.slot(hash).cutoff.load(Ordering::Relaxed) < load_began
    }

    pub fn note_taken(&self, hash: u32, load_began: UnixNanos) {
        self.slot(hash).taken.fetch_max(load_began, Ordering::Relaxed);
    }

    fn slot(&self, hash: u32) -> &Slot {
        &self.0[hash as usize % SLOTS]
    }
}
