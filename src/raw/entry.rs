//! An entry's layout, and safe access to one that is in a table.
//!
//! With eight-byte keys and values an entry is half a cache line. What few entries need follows
//! it in a tail. [The folder's rules](super) say who may touch each field.

use std::alloc::Layout;
use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use crate::raw::state::{RECORD_ALIGN, StateWord, Word};
use crate::runtime::sync::{AtomicU16, AtomicU64, Ordering};
use crate::runtime::time::{Clock, NO_TICK, Nanos};
use crate::runtime::util::contain_panic;
use crate::value::flight::{Flight, History};
use crate::value::lifetime::{Detail, Extras, Stamp};

/// How many sizes of entry there are: plain, detailed and extended.
pub(super) const SIZES: usize = 3;

pub(crate) const ID_MASK: u16 = (1 << 12) - 1;
const SIZE_SHIFT: u32 = 12;

#[repr(C, align(8))]
pub(crate) struct Entry<K, V> {
    state: StateWord,
    hash: u32,
    /// The eviction policy's notes. Relaxed: a lost update costs only accuracy.
    access: AtomicU16,
    /// The id and the size.
    info: u16,
    key: K,
    /// Initialised unless the word says that this is a placeholder. Until then only the
    /// holder of the shard's lock touches it.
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
    /// Tells apart the stays of one hash in the cache.
    pub id: u16,
    pub access: u16,
}

/// What a new entry holds beside its key.
pub(crate) enum Content<'a, V> {
    Value(V, &'a Stamp),
    /// No value yet, only the load that will bring one.
    Placeholder(&'a Arc<Flight<V>>),
}

impl<V> Content<'_, V> {
    #[inline(always)]
    pub fn size(&self) -> usize {
        match self {
            Self::Value(_, Stamp { tail: Some((_, Some(_))), .. }) => 2,
            Self::Value(_, Stamp { tail: Some(_), .. }) => 1,
            _ => 0,
        }
    }
}

/// The address by which a state word owns this count of a history or flight.
#[inline(always)]
pub(super) fn into_record<T>(record: Arc<T>) -> usize {
    const { assert!(align_of::<T>() >= RECORD_ALIGN) };
    Arc::into_raw(record).expose_provenance()
}

impl<K, V> Entry<K, V> {
    pub(super) const LAYOUTS: [Layout; SIZES] =
        [Layout::new::<Self>(), Layout::new::<Detailed<K, V>>(), Layout::new::<Extended<K, V>>()];

    /// Builds an entry in `cell`. Runs no user code.
    ///
    /// # Safety
    /// `cell` is unshared memory of `LAYOUTS[content.size()]`.
    #[inline(always)]
    pub(super) unsafe fn write(
        cell: NonNull<Self>,
        identity: Identity,
        key: K,
        content: Content<'_, V>,
    ) {
        let Identity { hash, id, access } = identity;
        let info = id & ID_MASK | (content.size() as u16) << SIZE_SHIFT;
        let (word, value) = match content {
            Content::Value(value, stamp) => {
                if let Some((detail, extras)) = &stamp.tail {
                    // SAFETY: the caller sized the cell for this tail.
                    unsafe { Self::write_tail(cell, detail, extras.as_ref(), stamp.born) };
                }
                (Word::fresh(stamp.until), MaybeUninit::new(value))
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
        // SAFETY: the caller's; size 2 is an `Extended`.
        unsafe {
            if cell.as_ref().size() == 2 {
                ptr::drop_in_place(&raw mut (*cell.cast::<Extended<K, V>>().as_ptr()).extras);
            }
        }
    }

    #[inline]
    fn size(&self) -> usize {
        usize::from(self.info >> SIZE_SHIFT & 3)
    }
}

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
    /// `cell` holds an entry of a table that lasts for `'g`. Either a slot led to
    /// it at some time during a pin that lasts for `'g`, or the table has no other user.
    #[inline]
    pub(super) unsafe fn new(cell: NonNull<Entry<K, V>>) -> Self {
        Self(cell, PhantomData)
    }

    #[inline]
    fn get(self) -> &'g Entry<K, V> {
        // SAFETY: the promise made to `new`.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    pub fn cell(self) -> NonNull<Entry<K, V>> {
        self.0
    }

    #[inline]
    pub fn size(self) -> usize {
        self.get().size()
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
    unsafe fn value(self) -> &'g V {
        // SAFETY: the caller's. The load acquired the value, which never changes again.
        unsafe { (*self.get().value.get()).assume_init_ref() }
    }

    /// The value, if the state word alone shows it fresh. The time is read
    /// after the word, so it is never older than the entry.
    #[inline]
    pub fn plainly_fresh(self, now: impl FnOnce() -> Nanos) -> Option<&'g V> {
        let word = self.get().state.load();
        // SAFETY: a fresh word is no placeholder's.
        word.is_fresh_at(now()).then(|| unsafe { self.value() })
    }

    /// As `plainly_fresh`, by the clock's tick.
    #[inline(always)]
    pub fn fresh_at_tick(self, clock: &Clock) -> Option<&'g V> {
        self.plainly_fresh(|| {
            let tick = clock.tick();
            // SAFETY: `Tick` caps every write. Knowing it spares each hit the mask in
            // `is_fresh_at`.
            unsafe { std::hint::assert_unchecked(tick <= NO_TICK) };
            tick
        })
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
        // SAFETY: sizes 1 and 2 begin with a `Detailed`.
        (self.size() >= 1).then(|| unsafe { &self.0.cast::<Detailed<K, V>>().as_ref().detail })
    }

    fn extended(self) -> Option<&'g Extended<K, V>> {
        // SAFETY: size 2 is an `Extended`.
        (self.size() == 2).then(|| unsafe { self.0.cast().as_ref() })
    }

    pub fn extras(self) -> Option<&'g Extras> {
        self.extended().map(|extended| &extended.extras)
    }

    #[inline]
    pub fn weight(self) -> u32 {
        self.detail().map_or(1, |detail| detail.weight)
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

    /// One step along the key's chain of entries.
    #[inline]
    pub(super) fn step(self) -> ChainStep<'g, K, V> {
        let word = self.get().state.load();
        if !word.is_terminal() {
            return ChainStep::Live(Live { entry: self, word });
        }
        let successor = NonNull::new(ptr::with_exposed_provenance_mut(word.successor()));
        let Some(cell) = successor else { return ChainStep::Removed };
        // SAFETY: the word holds an entry's address. A chain is unlinked from its
        // head on, so a slot leads to the successor for longer than to this entry.
        // The two may be retired and freed in either order.
        ChainStep::Replaced(unsafe { Self::new(cell) })
    }

    /// This entry, if nobody has claimed, marked, replaced or removed it.
    #[inline(always)]
    pub fn in_fresh_phase(self) -> Option<Live<'g, K, V>> {
        let word = self.get().state.load();
        word.until().map(|_| Live { entry: self, word })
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

pub(super) enum ChainStep<'g, K, V> {
    Live(Live<'g, K, V>),
    Replaced(EntryRef<'g, K, V>),
    Removed,
}

/// An entry, with a word read from it that is not terminal.
pub(crate) struct Live<'g, K, V> {
    entry: EntryRef<'g, K, V>,
    word: Word,
}

impl<K, V> Clone for Live<'_, K, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K, V> Copy for Live<'_, K, V> {}

/// A live word, with the record that it names.
pub(crate) enum State<'g, V> {
    Fresh { until: Nanos },
    Stale(&'g History),
    Loading(&'g Flight<V>),
}

impl<'g, K, V> Live<'g, K, V> {
    #[inline]
    pub fn entry(self) -> EntryRef<'g, K, V> {
        self.entry
    }

    #[inline]
    pub fn word(self) -> Word {
        self.word
    }

    #[inline]
    pub fn is_placeholder(self) -> bool {
        self.word.is_placeholder()
    }

    #[inline]
    pub fn value(self) -> Option<&'g V> {
        // SAFETY: the word was loaded from this entry.
        (!self.is_placeholder()).then(|| unsafe { self.entry.value() })
    }

    /// Gives a placeholder its value, or gives the value back if the word has changed.
    ///
    /// # Safety
    /// The caller holds the lock of the entry's shard.
    #[inline(always)]
    pub(super) unsafe fn fill(self, value: V, until: Nanos) -> Result<(), V> {
        let Entry { state, value: cell, .. } = self.entry.get();
        // The snapshot may be from before another thread filled it.
        if !self.is_placeholder() || state.load() != self.word {
            return Err(value);
        }
        // SAFETY: nobody reads a placeholder's value, and the lock keeps other fillers out.
        // If the CAS fails, the entry is still a placeholder and never saw the value.
        unsafe {
            (*cell.get()).write(value);
            state
                .transition_to_fresh(self.word, until)
                .map_err(|_| (*cell.get()).assume_init_read())
        }
    }

    /// For the table's writer, which owns what a transition displaces.
    #[inline]
    pub(super) fn state_word(self) -> &'g StateWord {
        &self.entry.get().state
    }

    #[inline]
    pub fn state(self) -> State<'g, V> {
        if let Some(until) = self.word.until() {
            return State::Fresh { until };
        }
        // SAFETY: the word owns a count of the record that it names, and that
        // count is retired only after the word changes: during our pin at the earliest.
        unsafe {
            if self.word.names_a_flight() {
                State::Loading(&*ptr::with_exposed_provenance(self.word.record()))
            } else {
                State::Stale(&*ptr::with_exposed_provenance(self.word.record()))
            }
        }
    }

    /// A handle on the load in flight that outlasts the pin.
    pub fn share_flight(self) -> Option<Arc<Flight<V>>> {
        let State::Loading(_) = self.state() else { return None };
        let flight = ptr::with_exposed_provenance::<Flight<V>>(self.word.record());
        // SAFETY: the address came from `Arc::into_raw`, and is alive as in `state`.
        unsafe {
            Arc::increment_strong_count(flight);
            Some(Arc::from_raw(flight))
        }
    }
}
