//! Counting the values that leave, and telling the listener.

use super::counters::Count;
use super::{Engine, Writer};
use crate::raw::reclaim::RemovalListener;
use crate::raw::table::Found;
use crate::value::removal::RemovalCause;

/// Who is told of removals.
pub(crate) struct Removals<K, V> {
    pub listener: Option<RemovalListener<K, V>>,
}

impl<K, V> Default for Removals<K, V> {
    fn default() -> Self {
        Self { listener: None }
    }
}

impl<K, V> Engine<K, V> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn has_listener(&self) -> bool {
        self.table.listener().is_some()
    }

    /// Counts a value that has left, and has the listener told once this write has ended.
    /// Whoever won the entry's last CAS calls this. It runs no user code.
    #[inline(never)]
    pub(super) fn announce_removal<'g>(
        &self,
        writer: Writer<'g, K, V>,
        found: Found<'g, K, V>,
        cause: RemovalCause,
    ) {
        if found.is_placeholder() {
            return;
        }
        let live = found.live();
        let is_gone = !live.word().is_fresh_at(self.clock.now()) && self.is_gone(live);
        let cause = if is_gone { RemovalCause::Expired } else { cause };
        self.count_removal(cause);
        writer.tell_listener(found, cause);
    }

    /// Counts a pair that is not kept, and has the listener told.
    pub(super) fn announce_rejection(
        &self,
        writer: Writer<'_, K, V>,
        pair: (K, V),
        cause: RemovalCause,
    ) {
        self.count_removal(cause);
        writer.drop_after_write(pair, Some(cause));
    }

    /// Drops a pair that was not stored once this write has ended, and so under no pin.
    pub(super) fn drop_after_write(&self, writer: Writer<'_, K, V>, pair: (K, V)) {
        writer.drop_after_write(pair, None);
    }

    fn count_removal(&self, cause: RemovalCause) {
        match cause {
            RemovalCause::Evicted => self.counters.bump(Count::Evictions),
            RemovalCause::Expired => self.counters.bump(Count::Expiries),
            RemovalCause::Replaced | RemovalCause::Invalidated => {}
        }
    }
}
