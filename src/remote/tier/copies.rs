//! The local copies that a fleet's invalidations act on.

use std::hash::{BuildHasher, Hash};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::api::hash::short_hash;
use crate::load::EngineHandle;
use crate::remote::background::{sleep, spawn};
use crate::remote::{Codec, codec};

/// A recheck marks one slice of the keys at a time. Each takes a pass over the table.
const SLICES: u32 = 32;

/// None of these keeps the cache alive, or stops it from taking a shared value afterwards.
pub(super) trait Copies: Send + Sync + 'static {
    fn is_dropped(&self) -> bool;
    /// `false` if `key` cannot be decoded.
    fn remove(&self, key: &[u8]) -> bool;
    /// With `None`, removes all.
    fn remove_tagged(&self, tag: Option<&str>);
    fn mark_stale(&self, slice: u32);
}

pub(super) struct CacheCopies<K, V, S> {
    pub engine: EngineHandle<K, V>,
    pub hasher: S,
    pub keys: Arc<dyn Codec<K>>,
}

impl<K, V, S> Copies for CacheCopies<K, V, S>
where
    K: Hash + Eq + Send + Sync + 'static,
    V: Send + Sync + 'static,
    S: BuildHasher + Send + Sync + 'static,
{
    fn is_dropped(&self) -> bool {
        self.engine.visit(|_| ()).is_none()
    }

    fn remove(&self, key: &[u8]) -> bool {
        let Ok(key) = codec::decode_foreign(&*self.keys, key) else { return false };
        self.engine.visit(|engine| engine.invalidate(short_hash(&self.hasher, &key), &key));
        true
    }

    fn remove_tagged(&self, tag: Option<&str>) {
        self.engine.visit(|engine| match tag {
            Some(tag) => engine.invalidate_tag(tag),
            None => engine.invalidate_all(),
        });
    }

    fn mark_stale(&self, slice: u32) {
        self.engine.visit(|engine| engine.mark_stale_where(|hash| hash % SLICES == slice));
    }
}

/// Marks every copy stale when notices may have been missed, a few at a time, so that their
/// reloads do not come as one wave.
pub(super) struct Recheck {
    copies: Arc<dyn Copies>,
    window: Duration,
    progress: Mutex<RecheckState>,
}

#[derive(Default)]
struct RecheckState {
    next_slice: u32,
    slices_left: u32,
    has_task: bool,
}

impl Recheck {
    pub fn new(copies: Arc<dyn Copies>, window: Duration) -> Arc<Self> {
        Arc::new(Self { copies, window, progress: Mutex::default() })
    }

    /// One that is under way goes on at its pace, for a whole round from here.
    pub fn start(self: &Arc<Self>) {
        let mut progress = self.progress.lock();
        progress.slices_left = SLICES;
        if !mem::replace(&mut progress.has_task, true) {
            drop(progress);
            spawn(self.clone().run());
        }
    }

    async fn run(self: Arc<Self>) {
        while let Some(slice) = self.next_slice().filter(|_| !self.copies.is_dropped()) {
            self.copies.mark_stale(slice);
            sleep(self.window / SLICES).await;
        }
    }

    fn next_slice(&self) -> Option<u32> {
        let mut progress = self.progress.lock();
        progress.has_task = progress.slices_left > 0;
        progress.slices_left = progress.slices_left.checked_sub(1)?;
        progress.next_slice = (progress.next_slice + 1) % SLICES;
        Some(progress.next_slice)
    }
}
