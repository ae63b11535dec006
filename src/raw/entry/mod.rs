//! An entry's layout, and how one is built and destroyed.
//!
//! With eight-byte keys and values an entry is half a cache line. What few entries need follows
//! it in a tail. [The folder's rules](super) say who may touch each field.

mod live;
mod record;
mod reference;

use std::alloc::Layout;
use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};
use std::sync::Arc;

pub(crate) use live::{Live, State};
use record::UnseenCount;
pub(super) use record::{Record, UnseenFlight, into_record, take_record};
pub(super) use reference::ChainStep;
pub(crate) use reference::EntryRef;

use crate::raw::state::{StateWord, Word};
use crate::runtime::sync::{AtomicU16, AtomicU64};
use crate::runtime::time::Nanos;
use crate::runtime::util::contain_panic;
use crate::value::flight::Flight;
use crate::value::lifetime::{Detail, Extras, Stamp};

/// The sizes of entry, which index [`Entry::LAYOUTS`] and the slabs. This one has no tail.
pub(super) const PLAIN: usize = 0;
const DETAILED: usize = 1;
pub(super) const EXTENDED: usize = 2;
pub(super) const SIZES: usize = 3;

pub(crate) const ID_MASK: u16 = (1 << 12) - 1;
/// A policy may keep a *rank* in an id above these bits. It is set with the key's first value, and
/// these alone are the same in all of a key's entries.
pub(crate) const RANK_SHIFT: u32 = 6;
const SIZE_SHIFT: u32 = 12;
/// Only the holder of its [`FirstLease`](crate::raw::table::FirstLease) may fill this placeholder.
const BEGAN_UNSEEN: u16 = 1 << 14;

#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) fn with_rank(id: u16, rank: Option<u8>) -> u16 {
    rank.map_or(id, |rank| (id % (1 << RANK_SHIFT)) | (u16::from(rank) << RANK_SHIFT))
}

#[repr(C, align(8))]
pub(crate) struct Entry<K, V> {
    state: StateWord,
    hash: u32,
    /// The eviction policy's notes. Relaxed: a lost update costs only accuracy.
    access: AtomicU16,
    /// The id, the size and `BEGAN_UNSEEN`.
    info: u16,
    key: K,
    /// Initialised unless the word is unseen or a placeholder's.
    value: UnsafeCell<MaybeUninit<V>>,
}

#[repr(C)]
struct Detailed<K, V> {
    entry: Entry<K, V>,
    detail: Detail,
}

#[repr(C)]
struct Extended<K, V> {
    detailed: Detailed<K, V>,
    extras: Extras,
    /// For time-to-idle. Relaxed: a time publishes nothing else.
    last_used: AtomicU64,
}

/// What stays the same when a key's entry is replaced.
#[derive(Clone, Copy)]
pub(super) struct Identity {
    pub hash: u32,
    /// Tells apart the entries that are admitted with one hash. It wraps.
    pub id: u16,
    pub access: u16,
}

/// What a new entry holds beside its key.
pub(crate) enum Content<'a, V> {
    Value(V, &'a Stamp),
    /// A value with no tail, and the time until which it is fresh.
    Plain(V, Nanos),
    /// No value yet, only the load that will bring one.
    Placeholder(&'a Arc<Flight<V>>),
    /// The same, with an unseen word.
    Unseen(UnseenCount<V>),
}

impl<V> Content<'_, V> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn size(&self) -> usize {
        match self {
            Self::Value(_, Stamp { tail: Some((_, Some(_))), .. }) => EXTENDED,
            Self::Value(_, Stamp { tail: Some(_), .. }) => DETAILED,
            _ => PLAIN,
        }
    }
}

impl<K, V> Entry<K, V> {
    pub(super) const LAYOUTS: [Layout; SIZES] =
        [Layout::new::<Self>(), Layout::new::<Detailed<K, V>>(), Layout::new::<Extended<K, V>>()];

    /// Builds an entry in `cell`. Runs no user code.
    ///
    /// # Safety
    /// `cell` is unshared memory of `LAYOUTS[content.size()]`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) unsafe fn write(
        cell: NonNull<Self>,
        identity: Identity,
        key: K,
        content: Content<'_, V>,
    ) {
        let Identity { hash, id, access } = identity;
        let mut info = id & ID_MASK | (content.size() as u16) << SIZE_SHIFT;
        let (word, value) = match content {
            Content::Value(value, stamp) => {
                if let Some((detail, extras)) = &stamp.tail {
                    // SAFETY: the caller sized the cell for this tail.
                    unsafe { Self::write_tail(cell, detail, extras.as_ref(), stamp.born) };
                }
                (Word::fresh(stamp.until), MaybeUninit::new(value))
            }
            Content::Plain(value, until) => (Word::fresh(until), MaybeUninit::new(value)),
            Content::Unseen(flight) => {
                info |= BEGAN_UNSEEN;
                (Word::unseen(flight.into_record()), MaybeUninit::uninit())
            }
            Content::Placeholder(flight) => {
                (Word::placeholder(into_record(flight.clone())), MaybeUninit::uninit())
            }
        };
        let (state, access) = (StateWord::new(word), AtomicU16::new(access));
        let value = UnsafeCell::new(value);
        // SAFETY: every size begins with an `Entry`.
        unsafe { cell.write(Self { state, hash, access, info, key, value }) };
    }

    /// # Safety
    /// `cell` is unshared, and a `Detailed`, or with `extras` an `Extended`.
    unsafe fn write_tail(
        cell: NonNull<Self>,
        detail: &Detail,
        extras: Option<&Extras>,
        used_at: Nanos,
    ) {
        // SAFETY: the caller's; an `Extended` begins with a `Detailed`.
        unsafe {
            (&raw mut (*cell.cast::<Detailed<K, V>>().as_ptr()).detail).write(*detail);
            if let Some(extras) = extras {
                let extended = cell.cast::<Extended<K, V>>().as_ptr();
                (&raw mut (*extended).extras).write(extras.clone());
                (&raw mut (*extended).last_used).write(AtomicU64::new(used_at));
            }
        }
    }

    /// Has an entry that was just written with a value start with a history.
    ///
    /// # Safety
    /// `cell` holds that entry and is unshared. `history` came from `into_record`.
    pub(super) unsafe fn write_history(cell: NonNull<Self>, history: usize) {
        // SAFETY: the caller's. The word that this replaces is fresh, and so owns nothing.
        unsafe { (*cell.as_ptr()).state = StateWord::new(Word::history(history)) };
    }

    /// Takes the key and value back out of an entry that was never shared.
    ///
    /// # Safety
    /// `cell` was written with a value, is unshared, and is not read again.
    #[cold]
    pub(super) unsafe fn unwrite(cell: NonNull<Self>) -> (K, V) {
        // SAFETY: the caller's.
        unsafe {
            Self::drop_tail(cell);
            let entry = cell.read();
            (entry.key, entry.value.into_inner().assume_init())
        }
    }

    /// # Safety
    /// `cell` holds an entry that has a value, and is not destroyed during `'a`.
    pub(super) unsafe fn pair<'a>(cell: NonNull<Self>) -> (&'a K, &'a V) {
        // SAFETY: the caller's.
        unsafe {
            let entry = cell.as_ref();
            (&entry.key, (*entry.value.get()).assume_init_ref())
        }
    }

    /// # Safety
    /// `cell` holds an entry, which is not destroyed during the call.
    #[inline]
    pub(super) unsafe fn weight(cell: NonNull<Self>) -> u32 {
        // SAFETY: the caller's; every tail begins as a `Detailed` does.
        unsafe {
            match cell.as_ref().size() {
                PLAIN => 1,
                _ => cell.cast::<Detailed<K, V>>().as_ref().detail.weight,
            }
        }
    }

    /// # Safety
    /// `cell` holds an entry, which is not destroyed during the call.
    pub(super) unsafe fn size_of(cell: NonNull<Self>) -> usize {
        // SAFETY: the caller's.
        unsafe { cell.as_ref() }.size()
    }

    /// Drops the key, the value and the tail. A panic in one spares the others.
    ///
    /// # Safety
    /// `cell` holds an entry that no thread can reach, and is not read again.
    pub(super) unsafe fn destroy(cell: NonNull<Self>) {
        let entry = cell.as_ptr();
        // SAFETY: the caller's; the word says whether there is a value.
        unsafe {
            Self::drop_tail(cell);
            contain_panic(|| ptr::drop_in_place(&raw mut (*entry).key));
            if !(*entry).state.load().is_placeholder() {
                contain_panic(|| (*entry).value.get_mut().assume_init_drop());
            }
        }
    }

    /// # Safety
    /// As for `destroy`.
    unsafe fn drop_tail(cell: NonNull<Self>) {
        // SAFETY: the caller's; the size says that it is an `Extended`.
        unsafe {
            if cell.as_ref().size() == EXTENDED {
                ptr::drop_in_place(&raw mut (*cell.cast::<Extended<K, V>>().as_ptr()).extras);
            }
        }
    }

    #[inline]
    fn size(&self) -> usize {
        usize::from(self.info >> SIZE_SHIFT & 3)
    }
}
