//! The bound on keys that have no value, and are kept only for their backoff.
//!
//! Such keys wait in one queue for each length of streak, and the longest queue gives one up.
//! So a flood of keys that fail once or twice cannot push out a key that keeps failing.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::evict::handle;
use super::{Engine, Reader, Writer};
use crate::policy::Handle;
use crate::raw::entry::EntryRef;
use crate::raw::lock::LockMode;
use crate::raw::table::Found;
use crate::runtime::sync::Mutex;

/// The least and the most keys without a value that a cache remembers retry state for.
const REMEMBERED: (u64, u64) = (1024, 1 << 23);
/// What a remembered key counts as in a weighted cache: about its size in bytes.
const WEIGHT_OF_AN_ERROR: u64 = 512;
/// A full cache of any other kind remembers one key for so many entries.
const ENTRIES_PER_ERROR: u64 = 4;
/// Streaks of this length and above share the last queue.
const QUEUES: usize = 4;
/// How many keys one new key may make way through.
const STEPS: usize = 16;

/// How many keys the upkeep looks up, to see whether most have gone.
const SAMPLE: usize = 64;

/// How many forgotten keys leave their hash behind, for each key that is remembered.
const GHOSTS_PER_KEY: usize = 16;
const MOST_GHOSTS: usize = 1 << 18;

#[derive(Default)]
pub(super) struct FailedKeys {
    remembered: Mutex<Remembered>,
    /// Their number, for sizing the table. Relaxed, and outside the shim: a hint.
    len: AtomicUsize,
}

#[derive(Default)]
struct Remembered {
    /// Each has its oldest first. A key moves to its proper queue when it reaches the front.
    queues: Vec<VecDeque<Handle>>,
    /// Hashes of forgotten keys. One that fails again was no one-off, and skips the first queue.
    ghosts: Vec<u32>,
}

impl Remembered {
    fn len(&self) -> usize {
        self.queues.iter().map(VecDeque::len).sum()
    }
}

fn ghost(ghosts: &mut [u32], hash: u32) -> Option<&mut u32> {
    ghosts.get_mut(((u64::from(hash) * ghosts.len() as u64) >> 32) as usize)
}

impl FailedKeys {
    pub fn len(&self) -> usize {
        self.len.load(Ordering::Relaxed)
    }

    #[cfg(feature = "internals")]
    pub fn handles(&self) -> Vec<Handle> {
        self.remembered.lock().queues.iter().flatten().copied().collect()
    }
}

impl<K, V> Engine<K, V> {
    /// A remembered key takes several times the memory of a small entry, so a full cache has few.
    /// Keys that would fit are added, or an outage on all of them would get no backoff.
    fn error_limit(&self) -> usize {
        let keys = match self.budget.is_weighted() {
            true => {
                let mean_weight = self.weight() / self.len().max(1) as u64;
                self.capacity() / (mean_weight / 2).max(WEIGHT_OF_AN_ERROR)
            }
            false => {
                let vacant = self.capacity().saturating_sub(self.len() as u64);
                vacant.saturating_add(self.capacity() / ENTRIES_PER_ERROR)
            }
        };
        keys.clamp(REMEMBERED.0, REMEMBERED.1) as usize
    }

    /// Spares a placeholder whose backoff is in use the next time that it is to be forgotten.
    pub(super) fn note_error_used(&self, placeholder: EntryRef<'_, K, V>) {
        if placeholder.access() == 0 {
            placeholder.set_access(1);
        }
    }

    /// Counts a placeholder among those that have retry state, and forgets others to make room.
    pub(super) fn remember_error<'g>(&self, writer: Writer<'g, K, V>, entry: EntryRef<'g, K, V>) {
        let (limit, mut remembered) = (self.error_limit(), self.failed.remembered.lock());
        let Remembered { queues, ghosts } = &mut *remembered;
        queues.resize_with(QUEUES, VecDeque::new);
        let has_failed_before =
            ghost(ghosts, entry.hash()).is_some_and(|ghost| *ghost == entry.hash());
        queues[usize::from(has_failed_before)].push_back(handle(entry));
        for step in 0..2 * STEPS {
            if queues.iter().map(VecDeque::len).sum::<usize>() <= limit {
                break;
            }
            let longest = (0..QUEUES).max_by_key(|&queue| queues[queue].len()).unwrap_or(0);
            let Some(oldest) = queues[longest].pop_front() else { break };
            let Some(found) = find_placeholder(*writer, oldest) else { continue };
            let proper = (self.history(found.live()).streak() as usize).clamp(1, QUEUES) - 1;
            let deserves_more = step < STEPS && (proper > longest || found.entry().access() != 0);
            found.entry().set_access(0);
            if deserves_more || found.live().is_loading() || writer.remove(found).is_err() {
                queues[proper].push_back(oldest);
                continue;
            }
            if ghosts.is_empty() {
                *ghosts = vec![0; (limit * GHOSTS_PER_KEY).min(MOST_GHOSTS)];
            }
            ghost(ghosts, oldest.hash).into_iter().for_each(|ghost| *ghost = oldest.hash);
        }
        self.failed.len.store(remembered.len(), Ordering::Relaxed);
        drop(remembered);
        writer.reserve(entry.hash(), self.expected_len(), LockMode::Wait);
    }

    /// The upkeep of what loads and tags leave behind.
    pub(super) fn maintain_loads(&self) {
        self.tags.maintain(self.clock.exact());
        if self.failed.len() == 0 {
            return;
        }
        let pin = self.table.pin();
        let is_live = |handle: &Handle| find_placeholder(self.table.read(&pin), *handle).is_some();
        let mut remembered = self.failed.remembered.lock();
        let stride = remembered.len() / SAMPLE + 1;
        let sample = || remembered.queues.iter().flatten().step_by(stride);
        if 2 * sample().filter(|handle| is_live(handle)).count() < sample().count() {
            remembered.ghosts = Vec::new();
            for queue in &mut remembered.queues {
                queue.retain(is_live);
                queue.shrink_to_fit();
            }
            self.failed.len.store(remembered.len(), Ordering::Relaxed);
        }
    }
}

fn find_placeholder<'g, K, V>(reader: Reader<'g, K, V>, handle: Handle) -> Option<Found<'g, K, V>> {
    reader.find(handle.hash, |live| live.entry().id() == handle.id && live.is_placeholder())
}
