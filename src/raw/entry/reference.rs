//! Reading an entry that a pin protects.

use std::marker::PhantomData;
use std::ptr::{self, NonNull};

use super::{BEGAN_UNSEEN, Detailed, EXTENDED, Entry, Extended, ID_MASK, Live, PLAIN};
use crate::raw::state::Word;
use crate::runtime::sync::Ordering;
use crate::runtime::time::{Clock, NO_TICK, Nanos};
use crate::value::lifetime::{Detail, Extras};

/// An entry that stays allocated for `'g`, as does all that its word names.
pub(crate) struct EntryRef<'g, K, V>(NonNull<Entry<K, V>>, PhantomData<&'g Entry<K, V>>);

impl<K, V> Clone for EntryRef<'_, K, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K, V> Copy for EntryRef<'_, K, V> {}

impl<'g, K, V> EntryRef<'g, K, V> {
    /// # Safety
    /// `cell` holds an entry of a table that lasts for `'g`. Either it was not yet retired at
    /// some time during a pin that lasts for `'g`, or the table has no other user.
    #[inline]
    pub(in crate::raw) unsafe fn new(cell: NonNull<Entry<K, V>>) -> Self {
        Self(cell, PhantomData)
    }

    #[inline]
    pub(super) fn get(self) -> &'g Entry<K, V> {
        // SAFETY: the promise made to `new`.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    pub fn cell(self) -> NonNull<Entry<K, V>> {
        self.0
    }

    #[inline]
    pub(in crate::raw) fn size(self) -> usize {
        self.get().size()
    }

    #[inline]
    pub fn has_tail(self) -> bool {
        self.size() != PLAIN
    }

    #[inline]
    pub fn key(self) -> &'g K {
        &self.get().key
    }

    #[inline]
    pub fn hash(self) -> u32 {
        self.get().hash
    }

    #[inline]
    pub fn id(self) -> u16 {
        self.get().info & ID_MASK
    }

    /// # Safety
    /// A word loaded from this entry said that it is no placeholder.
    #[inline]
    pub(super) unsafe fn value(self) -> &'g V {
        // SAFETY: the caller's. The load acquired the value, which never changes again.
        unsafe { (*self.get().value.get()).assume_init_ref() }
    }

    /// The value, if the state word alone shows it fresh at the clock's horizon. That is read
    /// after the word, so it is never older than the entry.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn fresh_at_tick(self, clock: &Clock) -> Option<&'g V> {
        let word = self.get().state.peek();
        let tick = clock.horizon();
        // SAFETY: `Tick` caps every write. Knowing it spares each hit the mask in `is_fresh_at`.
        unsafe { std::hint::assert_unchecked(tick <= NO_TICK) };
        // SAFETY: a fresh word is no placeholder's.
        word.is_fresh_at(tick).then(|| unsafe { self.value() })
    }

    #[inline]
    pub fn access(self) -> u16 {
        self.get().access.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn set_access(self, access: u16) {
        self.get().access.store(access, Ordering::Relaxed);
    }

    #[inline]
    pub fn detail(self) -> Option<&'g Detail> {
        // SAFETY: every tail begins as a `Detailed` does.
        self.has_tail().then(|| unsafe { &self.0.cast::<Detailed<K, V>>().as_ref().detail })
    }

    fn extended(self) -> Option<&'g Extended<K, V>> {
        // SAFETY: the size says that it is an `Extended`.
        (self.size() == EXTENDED).then(|| unsafe { self.0.cast().as_ref() })
    }

    pub fn extras(self) -> Option<&'g Extras> {
        self.extended().map(|extended| &extended.extras)
    }

    #[inline]
    pub fn weight(self) -> u32 {
        // SAFETY: the promise made to `new`.
        unsafe { Entry::weight(self.0) }
    }

    pub fn last_used(self) -> Option<Nanos> {
        self.extended().map(|extended| extended.last_used.load(Ordering::Relaxed))
    }

    /// Records a use, writing at most once a tick.
    pub fn use_at(self, now: Nanos) {
        if let Some(Extended { last_used, .. }) = self.extended()
            && last_used.load(Ordering::Relaxed) < now
        {
            last_used.fetch_max(now, Ordering::Relaxed);
        }
    }

    #[inline]
    pub(in crate::raw) fn began_unseen(self) -> bool {
        self.get().info & BEGAN_UNSEEN != 0
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(in crate::raw) fn has_word(self, word: Word) -> bool {
        self.get().state.peek().is(word)
    }

    /// Gives a placeholder its value, or gives the value back if the word is no longer `unseen`.
    ///
    /// # Safety
    /// The entry was added with that word, and the caller has its lease.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(in crate::raw) unsafe fn fill_unseen(
        self,
        unseen: Word,
        value: V,
        access: u16,
        until: Nanos,
    ) -> Result<(), V> {
        let Entry { state, value: cell, .. } = self.get();
        self.set_access(access);
        // SAFETY: nobody reads a placeholder's value, and nobody else may fill this one. If the
        // CAS fails, the entry is still a placeholder and never saw the value.
        unsafe {
            (*cell.get()).write(value);
            state.publish_unseen(unseen, until).map_err(|_| (*cell.get()).assume_init_read())
        }
    }

    /// One step along the key's chain of entries.
    #[inline]
    pub(in crate::raw) fn step(self) -> ChainStep<'g, K, V> {
        let word = self.get().state.load();
        if !word.is_terminal() {
            // SAFETY: our own word, which is not terminal.
            return ChainStep::Live(unsafe { Live::new(self, word) });
        }
        let successor = NonNull::new(ptr::with_exposed_provenance_mut(word.successor()));
        let Some(cell) = successor else { return ChainStep::Removed };
        // SAFETY: the word holds an entry's address. A chain is unlinked from its
        // head on, so a slot leads to the successor for longer than to this entry.
        // The two may be retired and freed in either order.
        ChainStep::Replaced(unsafe { Self::new(cell) })
    }

    /// This entry, if nobody has claimed, marked, replaced or removed it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(in crate::raw) fn if_fresh(self) -> Option<Live<'g, K, V>> {
        let word = self.get().state.peek().if_fresh()?;
        // SAFETY: our own word, and a fresh one is not terminal.
        Some(unsafe { Live::new(self, word) })
    }

    /// The key's current entry, or `None` if the key was removed.
    #[inline]
    pub fn resolve(mut self) -> Option<Live<'g, K, V>> {
        loop {
            match self.step() {
                ChainStep::Live(live) => return Some(live),
                ChainStep::Replaced(successor) => self = successor,
                ChainStep::Removed => return None,
            }
        }
    }
}

pub(in crate::raw) enum ChainStep<'g, K, V> {
    Live(Live<'g, K, V>),
    Replaced(EntryRef<'g, K, V>),
    Removed,
}
