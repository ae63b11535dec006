//! The work that needs no traffic: removing expired entries and returning memory.

use std::cell::Cell;

use parking_lot::ReentrantMutex;

use super::{Engine, RemovalCause};
use crate::raw::lock::LockMode;
use crate::raw::state::Raced;
use crate::raw::table::Found;
use crate::runtime::housekeeper::note_progress;
use crate::runtime::time::Nanos;

/// Lets one thread at a time do the upkeep, so that it is complete on return.
/// A listener may ask for it again. Holds the length last seen.
pub(super) type UpkeepLock = ReentrantMutex<Cell<usize>>;

impl<K, V> Engine<K, V> {
    pub fn maintain(&self) {
        let last_len = self.upkeep.lock();
        let swept = self.sweep(self.clock.exact().min(self.clock.tick()));
        self.shed_excess();
        if last_len.replace(self.len()) != self.len() || swept {
            self.purge_policy();
        }
        self.maintain_loads();
        self.shrink_table();
        note_progress();
        self.table.reclaim();
    }

    pub(super) fn shrink_table(&self) {
        let len = self.expected_len();
        let sparse = self.table.read(&self.table.pin()).sparse_shards(len);
        for hash in sparse {
            note_progress();
            self.table.write(|writer| writer.shrink(hash, len, LockMode::Wait));
        }
    }

    /// False if nothing was due.
    fn sweep(&self, now: Nanos) -> bool {
        if !self.table.begin_sweep(now) {
            return false;
        }
        let mut next = Some(0);
        while let Some(from) = next {
            note_progress();
            next = self.table.write(|writer| {
                let discard = |found| self.discard(writer, found, RemovalCause::Expired);
                let visit = |found| self.remove_if_expired(found, now, discard);
                writer.sweep_step(from, usize::MAX, now, visit)
            });
        }
        true
    }

    /// Removes the entry if its time has come, and says when it is next due.
    pub(super) fn remove_if_expired<'g>(
        &self,
        found: Found<'g, K, V>,
        now: Nanos,
        mut remove: impl FnMut(Found<'g, K, V>) -> Result<(), Raced>,
    ) -> Nanos {
        let mut current = Some(found);
        while let Some(found) = current {
            let end = self.end_of(found.live());
            if end > now {
                return end;
            }
            if remove(found).is_ok() {
                break;
            }
            current = found.again();
        }
        Nanos::MAX
    }
}
