//! Keeps a restore from undoing the changes that are made while it runs.
//!
//! An invalidation finds nothing to remove if the key's record has not been read yet. So while a
//! restore runs, every change is first noted in its log, and the restore skips what is noted there.

// Only a restore makes a log.
#![cfg_attr(not(feature = "snapshot"), allow(dead_code))]

use std::collections::HashSet;
use std::sync::Arc;

use crate::runtime::sync::{AtomicU64, Mutex, Ordering, fence};

/// 1 MiB. After 100,000 changes it mistakes about one other key in 3,000 for a changed one.
const FILTER_WORDS: usize = if cfg!(herdless_loom) { 1 } else { 1 << 17 };
/// After more tags than this, every tag counts as invalidated.
const MOST_TAGS: usize = 100_000;
/// Is no key's hash.
const NO_KEY: u64 = u64::MAX;

/// The logs of the restores that are running.
#[derive(Default)]
pub(crate) struct Restores {
    /// Spares changes the lock. Relaxed: one that misses a restore came before it.
    is_any: std::sync::atomic::AtomicBool,
    /// Replaced whole, so that the lock is held only to copy a pointer.
    logs: Mutex<Arc<[Arc<ChangeLog>]>>,
}

struct ChangeLog {
    /// A Bloom filter of the changed keys' hashes. Relaxed, and ordered by the fences below.
    keys: Box<[AtomicU64]>,
    /// The hash of the key that is being stored, ordered in the same way.
    storing: AtomicU64,
    /// The restore holds this while it checks and stores one value.
    sweeps: Mutex<Sweeps>,
}

#[derive(Default)]
struct Sweeps {
    of_all_keys: bool,
    tags: HashSet<Box<str>>,
}

impl ChangeLog {
    fn filter_bits(&self, hash: u32) -> (&AtomicU64, u64) {
        let mixed = u64::from(hash).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let bits = [40, 46, 52, 58].iter().fold(0, |bits, shift| bits | 1 << (mixed >> shift & 63));
        (&self.keys[hash as usize & (self.keys.len() - 1)], bits)
    }

    fn add_key(&self, hash: u32) {
        let (word, bits) = self.filter_bits(hash);
        word.fetch_or(bits, Ordering::Relaxed);
    }
}

impl Restores {
    /// Comes before a call looks for the key that it will change. If a restore is storing that
    /// very key, this waits for it.
    #[inline]
    pub fn before_key_change(&self, hash: u32) {
        self.note(move |log| {
            log.add_key(hash);
            // Pairs with the fence in `unless_changed`: either it sees our bits, or we see its key.
            fence(Ordering::SeqCst);
            // Acquire: if it has moved on, we see what it stored.
            if log.storing.load(Ordering::Acquire) == u64::from(hash) {
                drop(log.sweeps.lock());
            }
        });
    }

    /// Comes before an entry is removed, since it knew better than the snapshot. Never waits for
    /// a store.
    #[inline]
    pub fn before_removal(&self, hash: u32) {
        self.note(move |log| log.add_key(hash));
    }

    pub fn before_tag_change(&self, tag: &str) {
        self.note(|log| {
            let tags = &mut log.sweeps.lock().tags;
            if tags.len() <= MOST_TAGS {
                tags.insert(tag.into());
            }
        });
    }

    /// Comes before a change that may concern any key.
    pub fn before_any_change(&self) {
        self.note(|log| log.sweeps.lock().of_all_keys = true);
    }

    #[inline]
    fn note(&self, change: impl Fn(&ChangeLog)) {
        if cfg!(any(feature = "snapshot", herdless_loom)) && self.is_any.load(Ordering::Relaxed) {
            self.note_in_each(&change);
        }
    }

    #[cold]
    fn note_in_each(&self, change: &dyn Fn(&ChangeLog)) {
        let logs = self.logs.lock().clone();
        logs.iter().for_each(|log| change(log));
    }

    pub fn begin(&self) -> Restoring<'_> {
        let keys = (0..FILTER_WORDS).map(|_| AtomicU64::new(0)).collect();
        let storing = AtomicU64::new(NO_KEY);
        let log = Arc::new(ChangeLog { keys, storing, sweeps: Mutex::default() });
        let mut logs = self.logs.lock();
        *logs = logs.iter().chain([&log]).cloned().collect();
        self.is_any.store(true, Ordering::Relaxed);
        Restoring { restores: self, log }
    }
}

/// Has changes logged for as long as it lives.
pub(crate) struct Restoring<'a> {
    restores: &'a Restores,
    log: Arc<ChangeLog>,
}

impl Restoring<'_> {
    /// Runs `store` unless a change has covered the key. A change that it does not see goes on
    /// only after `store` has returned, which must therefore be brief.
    pub fn unless_changed(&self, hash: u32, tags: &[Box<str>], store: impl FnOnce()) {
        let sweeps = self.log.sweeps.lock();
        // Release: see `before_key_change`.
        self.log.storing.store(hash.into(), Ordering::Release);
        fence(Ordering::SeqCst);
        let (word, bits) = self.log.filter_bits(hash);
        let is_swept = |tag| sweeps.tags.len() > MOST_TAGS || sweeps.tags.contains(tag);
        let is_changed = word.load(Ordering::Relaxed) & bits == bits;
        if !(is_changed || sweeps.of_all_keys || tags.iter().any(is_swept)) {
            store();
        }
    }
}

impl Drop for Restoring<'_> {
    fn drop(&mut self) {
        let mut logs = self.restores.logs.lock();
        *logs = logs.iter().filter(|log| !Arc::ptr_eq(log, &self.log)).cloned().collect();
        self.restores.is_any.store(!logs.is_empty(), Ordering::Relaxed);
    }
}
