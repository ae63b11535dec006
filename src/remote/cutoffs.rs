//! When this process last wrote or invalidated each key, so that the store cannot undo that by handing
//! the old value back.
//!
//! A local invalidation knows only a key's hash, and must stay lock-free. So keys share slots,
//! which can cost a neighbour one load but never lets an old value through.

use std::sync::atomic::{AtomicU64, Ordering};

use super::envelope::UnixNanos;
use super::terms::unix_now;
use crate::runtime::time::Nanos;

const SLOTS: usize = 16_384;

/// Relaxed throughout: a load that must see a cutoff starts after the invalidation has returned,
/// or claims the state word that the invalidation changed afterwards.
pub(crate) struct Cutoffs {
    of_all: AtomicU64,
    of_keys: Box<[AtomicU64]>,
}

impl Cutoffs {
    pub(super) fn new() -> Self {
        Self { of_all: 0.into(), of_keys: (0..SLOTS).map(|_| 0.into()).collect() }
    }

    /// From now on the key takes no value whose load began more than `grace` ago.
    #[inline(never)]
    pub fn set(&self, hash: u32, grace: Nanos) {
        self.slot(hash).fetch_max(unix_now().saturating_sub(grace), Ordering::Relaxed);
    }

    pub fn set_all(&self) {
        self.of_all.fetch_max(unix_now(), Ordering::Relaxed);
    }

    pub(super) fn admit(&self, hash: u32, load_began: UnixNanos) -> bool {
        [&self.of_all, self.slot(hash)].iter().all(|at| at.load(Ordering::Relaxed) < load_began)
    }

    fn slot(&self, hash: u32) -> &AtomicU64 {
        &self.of_keys[hash as usize % SLOTS]
    }
}
