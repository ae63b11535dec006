//! The user code that a write leaves to be run after it, under no pin.

use std::cell::RefCell;
use std::ptr::NonNull;

use super::{EntryHold, callback};
use crate::raw::entry::{Entry, EntryRef};
use crate::runtime::util::contain_panic;
use crate::value::removal::RemovalCause;

pub(crate) type RemovalListener<K, V> = Box<dyn Fn(&K, &V, RemovalCause) + Send + Sync>;

pub(in crate::raw) enum RemovalNotice<K, V> {
    /// An entry with a value, to be shown to the listener.
    Removed(NonNull<Entry<K, V>>, RemovalCause),
    /// A pair to be dropped, and with a cause to be shown to the listener first. It is boxed, or
    /// every write would need room for several values on its stack.
    Unstored(Box<(K, V)>, Option<RemovalCause>),
}

/// Notices in their order, with a hold on their entries.
pub(super) struct NoticeQueue<'a, K, V> {
    /// Most writes leave one, which then needs no allocation.
    first: Option<RemovalNotice<K, V>>,
    rest: Vec<RemovalNotice<K, V>>,
    hold: EntryHold<'a>,
}

impl<'a, K, V> NoticeQueue<'a, K, V> {
    pub fn new(hold: EntryHold<'a>) -> Self {
        Self { first: None, rest: Vec::new(), hold }
    }

    pub fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    /// Takes over `notices`, unless the caller is inside a listener of `arena`, which then does.
    ///
    /// # Safety
    /// `self` and the entries belong to the arena at the address `arena`. The entries have
    /// values, and the caller's pin protects them.
    pub unsafe fn take(&mut self, arena: usize, notices: &mut Vec<RemovalNotice<K, V>>) {
        // SAFETY: the caller's. `deliver` lent the queue, for an arena that it borrows: so that
        // is this one, with the same types.
        unsafe {
            match callback::queue(arena) {
                Some(queue) => queue.cast::<RefCell<Self>>().as_ref().borrow_mut().append(notices),
                None => self.append(notices),
            }
        }
    }

    /// # Safety
    /// As for `take`.
    unsafe fn append(&mut self, notices: &mut Vec<RemovalNotice<K, V>>) {
        self.hold.add(notices.iter().filter_map(|notice| match notice {
            // SAFETY: the caller's.
            RemovalNotice::Removed(cell, _) => Some(unsafe { EntryRef::new(*cell) }),
            RemovalNotice::Unstored(..) => None,
        }));
        let mut notices = notices.drain(..);
        self.first = self.first.take().or_else(|| notices.next());
        self.rest.extend(notices);
    }

    /// Runs the listener and the destructors. Returns `next`, with the notices that they caused.
    ///
    /// # Safety
    /// `self` and `next` belong to the arena at the address `arena`.
    pub unsafe fn deliver(
        self,
        arena: usize,
        listener: Option<&RemovalListener<K, V>>,
        next: Self,
    ) -> Self {
        let Self { first, rest, hold } = self;
        let tell = |key: &K, value: &V, cause| {
            if let Some((listener, cause)) = listener.zip(cause) {
                contain_panic(|| listener(key, value, cause));
            }
        };
        let next = RefCell::new(next);
        callback::run(arena, Some(NonNull::from(&next).cast()), || {
            for notice in first.into_iter().chain(rest) {
                match notice {
                    RemovalNotice::Removed(cell, cause) => {
                        // SAFETY: the entry is held, and has a value.
                        let (key, value) = unsafe { Entry::pair(cell) };
                        tell(key, value, Some(cause));
                    }
                    RemovalNotice::Unstored(pair, cause) => {
                        tell(&pair.0, &pair.1, cause);
                        drop_apart(pair);
                    }
                }
            }
        });
        drop(hold);
        next.into_inner()
    }
}

/// A panic in one destructor spares the other. Not inlined, so that only this needs room for both.
#[inline(never)]
#[allow(clippy::boxed_local)]
fn drop_apart<K, V>(pair: Box<(K, V)>) {
    let (key, value) = *pair;
    contain_panic(|| drop(key));
    contain_panic(|| drop(value));
}
