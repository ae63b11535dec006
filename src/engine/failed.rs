//! The bound on keys that have no value, and are kept only for their backoff.
//!
//! Such keys wait in one queue for each length of streak, and the longest queue gives one up.
//! So a flood of keys that fail once or twice cannot push out a key that keeps failing.

use std::collections::VecDeque;

use super::evict::handle;
use super::{Engine, Reader, Writer};
use crate::policy::Handle;
use crate::raw::entry::{EntryRef, State};
use crate::raw::table::Found;
use crate::runtime::sync::Mutex;

/// The least and the most keys without a value that a cache remembers setbacks for.
const REMEMBERED: (u64, u64) = (2048, 1 << 23);
/// What a remembered key counts as in a weighted cache: about its size in bytes.
const WEIGHT_OF_AN_ERROR: u64 = 512;
/// Streaks of this length and above share the last queue.
const QUEUES: usize = 4;
/// How many keys one new key may make way through.
const STEPS: usize = 16;

/// Each queue has its oldest first. A key moves to its proper queue when it reaches the front.
#[derive(Default)]
pub(super) struct FailedKeys(Mutex<Vec<VecDeque<Handle>>>);

#[cfg(feature = "internals")]
impl FailedKeys {
    pub fn handles(&self) -> Vec<Handle> {
        self.0.lock().iter().flatten().copied().collect()
    }
}

impl<K, V> Engine<K, V> {
    /// Twice the keys that would fit, or an outage on all of them would get no backoff.
    fn error_limit(&self) -> usize {
        let mut keys = self.capacity().saturating_mul(2);
        if self.settings.eviction.weigher.is_some() {
            let mean_weight = self.weight() / self.len().max(1) as u64;
            keys /= mean_weight.max(2 * WEIGHT_OF_AN_ERROR);
        }
        keys.clamp(REMEMBERED.0, REMEMBERED.1) as usize
    }

    /// Spares a placeholder whose backoff is in use the next time that it is to be forgotten.
    pub(super) fn note_error_used(&self, placeholder: EntryRef<'_, K, V>) {
        if placeholder.access() == 0 {
            placeholder.set_access(1);
        }
    }

    /// Counts a placeholder among those that have setbacks, and forgets others to make room.
    pub(super) fn remember_error<'g>(&self, writer: Writer<'g, K, V>, entry: EntryRef<'g, K, V>) {
        let (limit, mut queues) = (self.error_limit(), self.failed.0.lock());
        queues.resize_with(QUEUES, VecDeque::new);
        queues[0].push_back(handle(entry));
        for step in 0..2 * STEPS {
            if queues.iter().map(VecDeque::len).sum::<usize>() <= limit {
                break;
            }
            let longest = (0..QUEUES).max_by_key(|&queue| queues[queue].len()).unwrap_or(0);
            let Some(oldest) = queues[longest].pop_front() else { break };
            let Some(found) = find_placeholder(*writer, oldest) else { continue };
            let proper = (self.history(found.live).streak() as usize).clamp(1, QUEUES) - 1;
            let deserves_more = step < STEPS && (proper > longest || found.entry().access() != 0);
            found.entry().set_access(0);
            if deserves_more
                || matches!(found.state(), State::Loading(_))
                || writer.remove(found).is_err()
            {
                queues[proper].push_back(oldest);
            }
        }
    }

    /// The upkeep of what loads and tags leave behind. `occupied` counts entries and placeholders.
    pub(super) fn maintain_loads(&self, occupied: usize) {
        self.tags.maintain(self.clock.exact());
        let placeholders = occupied.saturating_sub(self.len());
        if self.failed.0.lock().iter().map(VecDeque::len).sum::<usize>() > 2 * placeholders {
            self.table.write(|writer| {
                for queue in self.failed.0.lock().iter_mut() {
                    queue.retain(|&handle| find_placeholder(*writer, handle).is_some());
                    queue.shrink_to_fit();
                }
            });
        }
    }
}

fn find_placeholder<'g, K, V>(reader: Reader<'g, K, V>, handle: Handle) -> Option<Found<'g, K, V>> {
    reader.find(handle.hash, |live| live.entry().id() == handle.id && live.is_placeholder())
}
