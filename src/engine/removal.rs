//! Counting the values that leave, and telling the listener.

use super::counters::Count;
use super::{Engine, Writer};
use crate::raw::entry::Live;
use crate::raw::table::Found;
use crate::runtime::util::contain_panic;

/// Why a value left the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RemovalCause {
    /// It was past its TTL and every stale window, or idle for too long.
    Expired,
    /// The cache was full, or the value alone outweighed its capacity.
    Evicted,
    /// An insert, an update or a load took its place.
    Replaced,
    /// A call removed it.
    Invalidated,
}

type Listener<K, V> = Box<dyn Fn(&K, &V, RemovalCause) + Send + Sync>;

/// Who is told of removals.
pub(crate) struct Removals<K, V> {
    pub listener: Option<Listener<K, V>>,
}

impl<K, V> Default for Removals<K, V> {
    fn default() -> Self {
        Self { listener: None }
    }
}

impl<K, V> Engine<K, V> {
    #[inline(always)]
    pub(super) fn has_listener(&self) -> bool {
        self.removals.listener.is_some()
    }

    /// Counts a value that has left, and has the listener told once this write has ended.
    /// Whoever won the entry's last CAS calls this.
    #[allow(dead_code)]
    pub(super) fn announce_removal<'g>(
        &self,
        _writer: Writer<'g, K, V>,
        found: Found<'g, K, V>,
        cause: RemovalCause,
    ) {
        self.announce(found.live, cause);
    }

    /// Counts a pair that is too heavy to keep as evicted, and has the listener told.
    #[allow(dead_code)]
    pub(super) fn announce_rejection(&self, _writer: Writer<'_, K, V>, pair: (K, V)) {
        self.report(&pair.0, &pair.1, RemovalCause::Evicted);
    }

    /// Drops a pair that was not stored once this write has ended, and so under no pin.
    #[allow(dead_code)]
    pub(super) fn drop_after_write(&self, _writer: Writer<'_, K, V>, _pair: (K, V)) {}

    /// Reports a value that has left. Whoever won its last CAS calls this, unlocked.
    #[inline(never)]
    pub(super) fn announce(&self, live: Live<'_, K, V>, cause: RemovalCause) {
        let Some(value) = live.value() else { return };
        let is_gone = !live.word().is_fresh_at(self.clock.now()) && self.is_gone(live);
        self.report(live.entry().key(), value, if is_gone { RemovalCause::Expired } else { cause });
    }

    pub(super) fn report(&self, key: &K, value: &V, cause: RemovalCause) {
        match cause {
            RemovalCause::Evicted => self.counters.bump(Count::Evictions),
            RemovalCause::Expired => self.counters.bump(Count::Expiries),
            RemovalCause::Replaced | RemovalCause::Invalidated => {}
        }
        if let Some(listener) = &self.removals.listener {
            contain_panic(|| listener(key, value, cause));
        }
    }
}
