//! The least-recently-used order.
//!
//! A hit cannot reorder a list, since it writes only to its entry. So entries wait in a heap under
//! the last use that the policy knows of, and one that comes to the top with a later use goes back.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::{Era, Handle, Residents};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct LastUse {
    era: i64,
    /// Orders the uses of one era. It wraps, which misorders a few of them.
    serial: u16,
    handle: Handle,
}

#[derive(Default)]
pub(super) struct Recency {
    oldest_first: BinaryHeap<Reverse<LastUse>>,
    /// Eras so far. Unlike an [`Era`], it does not wrap.
    eras: i64,
    serial: u16,
}

impl Recency {
    pub(super) fn len(&self) -> usize {
        self.oldest_first.len()
    }

    #[cfg(feature = "internals")]
    pub(super) fn handles(&self) -> impl Iterator<Item = Handle> {
        self.oldest_first.iter().map(|last_use| last_use.0.handle)
    }

    pub(super) fn begin_era(&mut self) {
        self.eras += 1;
    }

    /// Adds an entry that was last used `idle` eras ago.
    pub(super) fn push(&mut self, handle: Handle, idle: u16) {
        self.serial = self.serial.wrapping_add(1);
        let era = self.eras - i64::from(idle);
        self.oldest_first.push(Reverse(LastUse { era, serial: self.serial, handle }));
    }

    pub(super) fn pop(&mut self) -> Option<Handle> {
        self.oldest_first.pop().map(|last_use| last_use.0.handle)
    }

    pub(super) fn victim<R: Residents>(&mut self, now: Era, residents: &mut R) -> Option<R::Entry> {
        // Bounded, or busy readers could keep the search going for ever.
        let mut reprieves = self.len();
        loop {
            let handle = self.pop()?;
            let Some(entry) = residents.find(handle) else { continue };
            let access = residents.access(entry);
            let is_loading = residents.is_loading(entry);
            if reprieves == 0 || (access.count() == 0 && !is_loading) {
                return Some(entry);
            }
            reprieves -= 1;
            residents.set_access(entry, access.with_count(0));
            self.push(handle, if is_loading { 0 } else { access.idle(now) });
        }
    }

    pub(super) fn purge(&mut self, residents: &mut impl Residents) {
        self.oldest_first.retain(|last_use| residents.find(last_use.0.handle).is_some());
        self.oldest_first.shrink_to_fit();
    }
}
