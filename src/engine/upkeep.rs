//! The work that needs no traffic: removing expired entries and returning memory.

use std::cell::Cell;

use parking_lot::ReentrantMutex;

use super::{Engine, RemovalCause};
use crate::raw::state::Raced;
use crate::raw::table::Found;
use crate::runtime::housekeeper::note_progress;
use crate::runtime::time::Nanos;

/// Lets one thread at a time do the upkeep, so that it is complete on return.
/// A listener may ask for it again. Holds the number of occupied slots last seen.
pub(super) type UpkeepLock = ReentrantMutex<Cell<usize>>;

impl<K, V> Engine<K, V> {
    pub fn maintain(&self) {
        let last_occupied = self.upkeep.lock();
        let swept = self.sweep(self.clock.exact().min(self.clock.tick()));
        self.shed_excess();
        let occupied = self.occupied_slots();
        if last_occupied.replace(occupied) != occupied || swept {
            for shard in self.shards() {
                note_progress();
                self.table.write(|writer| {
                    let mut locked = writer.lock(shard);
                    self.purge_if_due(writer, &mut locked);
                    locked.shrink();
                });
            }
        }
        self.maintain_loads(occupied);
        note_progress();
        self.table.reclaim();
    }

    /// Unlike `len`, this counts the placeholders.
    pub fn occupied_slots(&self) -> usize {
        self.shards().map(|shard| self.table.occupied(shard)).sum()
    }

    /// False if nothing was due.
    fn sweep(&self, now: Nanos) -> bool {
        if !self.table.begin_sweep(now) {
            return false;
        }
        for shard in self.shards() {
            let mut next = Some(0);
            while let Some(first) = next {
                note_progress();
                next = self.table.write(|writer| {
                    let discard = |found| self.discard(writer, found, RemovalCause::Expired);
                    writer.sweep_step(shard, first, now, |found| {
                        self.remove_if_expired(found, now, discard)
                    })
                });
            }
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
