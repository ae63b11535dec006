//! The bound on keys that have no value and are kept only for their backoff.

use std::collections::VecDeque;

use super::evict::handle;
use super::{Engine, Reader, Writer};
use crate::policy::Handle;
use crate::raw::entry::{EntryRef, State};
use crate::raw::table::Found;
use crate::runtime::sync::Mutex;

/// The least and the most keys without a value that an error is remembered for, for each shard.
const REMEMBERED_ERRORS: (u64, u64) = (1024, 131_072);

/// Placeholders that hold an error, oldest first.
pub(super) type FailedKeys = Mutex<VecDeque<Handle>>;

impl<K, V> Engine<K, V> {
    /// Counts a placeholder among those that hold an error, and forgets the oldest.
    pub(super) fn remember_error<'g>(&self, writer: Writer<'g, K, V>, entry: EntryRef<'g, K, V>) {
        let [least, most] = [REMEMBERED_ERRORS.0, REMEMBERED_ERRORS.1]
            .map(|limit| limit * self.table.shard_count() as u64);
        // Enough for every key that would fit, or an outage on all of them would get no backoff.
        let limit = self.capacity().saturating_mul(2).clamp(least, most) as usize;
        let mut failed = self.failed.lock();
        failed.push_back(handle(entry));
        for _ in 0..failed.len().saturating_sub(limit).min(4) {
            let Some(oldest) = failed.pop_front() else { break };
            if let Some(found) = find_placeholder(*writer, oldest)
                && (matches!(found.state(), State::Loading(_)) || writer.remove(found).is_err())
            {
                failed.push_back(oldest);
            }
        }
    }

    /// The upkeep of what loads leave behind. `occupied` counts entries and placeholders.
    pub(super) fn maintain_loads(&self, occupied: usize) {
        self.table.write(|writer| {
            let mut failed = self.failed.lock();
            if failed.len() > 2 * occupied {
                failed.retain(|&handle| find_placeholder(*writer, handle).is_some());
                failed.shrink_to_fit();
            }
        });
    }
}

fn find_placeholder<'g, K, V>(reader: Reader<'g, K, V>, handle: Handle) -> Option<Found<'g, K, V>> {
    reader.find(handle.hash, |live| live.entry().id() == handle.id && live.is_placeholder())
}
