//! The words by which threads say that they are using a cache.
//!
//! A thread takes a slot with one compare-and-swap, and gives it back with a store. A free slot
//! holds the *token* of the thread that had it last, and a thread goes back to the same slot for
//! as long as it finds its token there. So running threads each keep to a cache line of their
//! own, and yet there are only a few slots for each core, however many threads there are.
//!
//! Nobody waits for a slot. A thread whose slot is taken uses another, and if half of them are
//! taken it adds more.

use std::cell::{Cell, UnsafeCell};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use super::lazy_array::Lazy;
use crate::runtime::sync::{AtomicPtr, AtomicU64, LazyLock, Ordering, PlainMemory, thread_local};

/// Set in the word of a free slot. A taken slot's word is an epoch or `UNPINNED`, so the least of
/// all the words is the oldest pin.
const FREE: u64 = 1 << 63;
/// Taken, by a thread that reads no entry.
const UNPINNED: u64 = FREE - 1;
/// Free, and left out of every scan.
const CLOSED: u64 = u64::MAX;

const SLOTS_FOR_A_CORE: usize = 4;
const FEWEST_SLOTS: usize = 8;
const HOME_BITS: u32 = 20;
const HOME_MASK: u64 = (1 << HOME_BITS) - 1;

/// Relaxed: it only tells threads apart.
static THREADS: LazyLock<AtomicU64> = LazyLock::new(|| AtomicU64::new(0));

thread_local! {
    static TOKEN: Cell<Token> = const { Cell::new(Token::NONE) };
}

/// `FREE`, a number that names one thread, and that thread's home: the slot that it tries first.
#[derive(Clone, Copy, PartialEq)]
struct Token(u64);

impl Token {
    /// No slot ever holds this.
    const NONE: Self = Self(FREE);

    fn of_this_thread() -> Self {
        if TOKEN.get() == Self::NONE {
            let number = THREADS.fetch_add(1, Ordering::Relaxed);
            TOKEN.set(Self(FREE | (number + 1) << HOME_BITS | number & HOME_MASK));
        }
        TOKEN.get()
    }

    fn moved_by(self, slots: usize) -> Self {
        Self(self.0 & !HOME_MASK | self.0.wrapping_add(slots as u64) & HOME_MASK)
    }

    fn thread(self) -> u64 {
        self.0 >> HOME_BITS
    }
}

#[repr(C, align(128))]
pub(super) struct Slot<T> {
    word: AtomicU64,
    /// The token of the thread that took it last, and the token which that thread found here.
    /// Relaxed: these two only steer threads apart.
    owner: AtomicU64,
    displaced: AtomicU64,
    /// Only for the thread that has taken the slot.
    content: UnsafeCell<T>,
    memory: PlainMemory,
}

// SAFETY: one thread at a time reaches the content, as with a mutex.
unsafe impl<T: Send> Sync for Slot<T> {}

impl<T: Default> Default for Slot<T> {
    fn default() -> Self {
        Self {
            word: AtomicU64::new(CLOSED),
            owner: AtomicU64::new(0),
            displaced: AtomicU64::new(0),
            content: UnsafeCell::default(),
            memory: PlainMemory::new(),
        }
    }
}

impl<T> Slot<T> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn try_take(&self, free: u64, taken: u64) -> bool {
        // Acquire: pairs with the last holder's Release. See `epoch::after_pinning` for why
        // x86-64 is asked for more.
        const ORDER: Ordering =
            if super::epoch::CAS_IS_A_FENCE { Ordering::SeqCst } else { Ordering::Acquire };
        self.word.compare_exchange(free, taken, ORDER, Ordering::Relaxed).is_ok()
    }

    fn is_owned_by(&self, token: Token) -> bool {
        Token(self.owner.load(Ordering::Relaxed)).thread() == token.thread()
    }
}

/// A power of two of slots, each allocated on first use.
struct Segment<T> {
    slots: Box<[Lazy<Slot<T>>]>,
    /// One less than their number.
    mask: usize,
    /// One bit for each slot that is not closed. Only the slot's holder changes it.
    open: AtomicU64,
    /// The bits after the first 64.
    more_open: Box<[AtomicU64]>,
    /// Twice as large.
    next: Lazy<Segment<T>>,
}

impl<T> Segment<T> {
    fn new(len: usize) -> Self {
        Self {
            slots: (0..len).map(|_| Lazy::default()).collect(),
            mask: len - 1,
            open: AtomicU64::new(0),
            more_open: (1..len / 64).map(|_| AtomicU64::new(0)).collect(),
            next: Lazy::default(),
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn index(&self, token: Token) -> usize {
        token.0 as usize & self.mask
    }

    fn open_words(&self) -> impl Iterator<Item = &AtomicU64> {
        std::iter::once(&self.open).chain(&self.more_open)
    }

    fn open_slots(&self) -> impl Iterator<Item = (OpenBit<'_>, &Slot<T>)> {
        self.open_words().zip(self.slots.chunks(64)).flat_map(|(bits, slots)| {
            // Acquire: whoever had a slot that is now closed is done with what it read.
            let mut rest = bits.load(Ordering::Acquire);
            std::iter::from_fn(move || {
                let index = rest.trailing_zeros();
                rest &= rest.checked_sub(1)?;
                let slot = slots[index as usize].get().expect("an open slot is allocated");
                Some((OpenBit(bits, 1 << index), slot))
            })
        })
    }
}

struct OpenBit<'a>(&'a AtomicU64, u64);

pub(super) struct Slots<T> {
    /// Not shared, but it must stay in place.
    first: Arc<Segment<T>>,
    /// Where threads look for a slot.
    newest: AtomicPtr<Segment<T>>,
}

impl<T> Slots<T> {
    pub fn new(cores: usize) -> Self {
        let len = (cores * SLOTS_FOR_A_CORE).next_power_of_two().max(FEWEST_SLOTS);
        let first = Arc::new(Segment::new(len));
        Self { newest: AtomicPtr::new(Arc::as_ptr(&first).cast_mut()), first }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn newest(&self) -> &Segment<T> {
        // SAFETY: a segment that lives as long as `self`. Acquire: see `grow`.
        unsafe { &*self.newest.load(Ordering::Acquire) }
    }

    /// An index for the calling thread, which running threads seldom share.
    pub fn home(&self) -> usize {
        self.first.index(Token::of_this_thread())
    }

    fn segments(&self) -> impl Iterator<Item = &Segment<T>> {
        std::iter::successors(Some(&*self.first), |segment| segment.next.get())
    }

    fn open_slots(&self) -> impl Iterator<Item = (OpenBit<'_>, &Slot<T>)> {
        self.segments().flat_map(Segment::open_slots)
    }

    /// The epoch of the oldest pin. If there is none, more than any epoch.
    pub fn oldest_pin(&self) -> u64 {
        // Acquire: a thread whose word has gone is done with what it read.
        let words = self.open_slots().map(|(_, slot)| slot.word.load(Ordering::Acquire));
        words.fold(CLOSED, u64::min)
    }

    pub fn is_any_pinned_by_this_thread(&self) -> bool {
        let token = TOKEN.get();
        // Relaxed: a thread sees its own writes.
        self.open_slots().any(|(_, slot)| {
            slot.word.load(Ordering::Relaxed) < UNPINNED && slot.is_owned_by(token)
        })
    }

    /// Takes each open slot that is free in turn, unpinned, and leaves its token in it after.
    pub fn visit(&self) -> impl Iterator<Item = Visit<'_, T>> {
        self.open_slots().filter_map(|(open, slot)| {
            // Relaxed: the CAS checks it.
            let seen = slot.word.load(Ordering::Relaxed);
            let is_taken = (FREE..CLOSED).contains(&seen) && slot.try_take(seen, UNPINNED);
            // SAFETY: we have just taken it.
            is_taken.then(|| Visit { taken: unsafe { Taken::new(slot, seen) }, open })
        })
    }
}

impl<T: Default> Slots<T> {
    /// Takes a slot, and puts `epoch` in it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn take(&self, epoch: u64) -> Taken<T, &Slot<T>> {
        let (token, segment) = (TOKEN.get(), self.newest());
        // SAFETY: an index is below the length, which is never zero.
        let home = unsafe { segment.slots.get_unchecked(segment.index(token)) };
        let (slot, token) = match home.get() {
            Some(slot) if slot.try_take(token.0, epoch) => (slot, token),
            _ => self.take_another(epoch),
        };
        // SAFETY: we have just taken it.
        unsafe { Taken::new(slot, token.0) }
    }

    #[cold]
    fn take_another(&self, epoch: u64) -> (&Slot<T>, Token) {
        let (slot, token) = self.search(epoch);
        (slot.get_or_default(), token)
    }

    /// As `take`, for a holder that may outlive `self`.
    pub fn take_owned(&self, epoch: u64) -> Taken<T, Arc<Slot<T>>> {
        let (slot, token) = self.search(epoch);
        // SAFETY: we have just taken it.
        unsafe { Taken::new(slot.share().expect("a taken slot is allocated"), token.0) }
    }

    /// Takes the first slot that is free from the thread's home on, and makes that its home,
    /// unless the thread has the old one itself.
    fn search(&self, epoch: u64) -> (&Lazy<Slot<T>>, Token) {
        let mut token = Token::of_this_thread();
        let mut segment = self.newest();
        loop {
            let mut keeps_home = false;
            for step in 0..segment.slots.len() / 2 {
                let index = segment.index(token.moved_by(step));
                let slot = segment.slots[index].get_or_default();
                // Relaxed: the CAS checks it.
                let seen = slot.word.load(Ordering::Relaxed);
                let is_ours = slot.is_owned_by(token);
                // Threads that take a slot from each other would pass its line to and fro.
                let is_disputed = !is_ours && slot.displaced.load(Ordering::Relaxed) == token.0;
                if seen < FREE || is_disputed || !slot.try_take(seen, epoch) {
                    keeps_home |= step == 0 && is_ours;
                    continue;
                }
                if seen == CLOSED {
                    let open = segment.open_words().nth(index / 64).expect("a bit for each slot");
                    // Release: whoever sees the bit finds the slot allocated.
                    open.fetch_or(1 << (index % 64), Ordering::Release);
                }
                if !keeps_home {
                    token = token.moved_by(step);
                    TOKEN.set(token);
                }
                if seen != token.0 {
                    slot.displaced.store(seen, Ordering::Relaxed);
                    slot.owner.store(token.0, Ordering::Relaxed);
                }
                return (&segment.slots[index], token);
            }
            segment = self.grow(segment);
        }
    }

    /// Sends threads to the segment after `crowded`.
    fn grow<'a>(&self, crowded: &'a Segment<T>) -> &'a Segment<T> {
        let next = crowded.next.get_or_init(|| Segment::new(2 * crowded.slots.len()));
        let old = NonNull::from(crowded).as_ptr();
        // Release: publishes the segment. If it fails, another thread has done the same.
        let new = NonNull::from(next).as_ptr();
        let _ = self.newest.compare_exchange(old, new, Ordering::Release, Ordering::Relaxed);
        next
    }
}

/// The right to a slot and its content, on this thread. `P` points to the slot.
pub(super) struct Taken<T, P: Deref<Target = Slot<T>>> {
    slot: P,
    /// What the slot's word will be once it is given back.
    free: u64,
    content: PhantomData<*mut T>,
}

impl<T, P: Deref<Target = Slot<T>>> Taken<T, P> {
    /// # Safety
    /// The caller has taken `slot`, and calls this once for it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    unsafe fn new(slot: P, free: u64) -> Self {
        slot.memory.write();
        Self { slot, free, content: PhantomData }
    }

    /// Keeps the slot, and holds back no epoch any more.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn unpin(&mut self) {
        // Release: see `Slots::oldest_pin`.
        self.slot.word.store(UNPINNED, Ordering::Release);
    }
}

impl<T, P: Deref<Target = Slot<T>>> Deref for Taken<T, P> {
    type Target = T;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn deref(&self) -> &T {
        // SAFETY: the slot is ours.
        unsafe { &*self.slot.content.get() }
    }
}

impl<T, P: Deref<Target = Slot<T>>> DerefMut for Taken<T, P> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the slot is ours.
        unsafe { &mut *self.slot.content.get() }
    }
}

impl<T, P: Deref<Target = Slot<T>>> Drop for Taken<T, P> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn drop(&mut self) {
        self.slot.memory.write();
        // Release: ends the pin, and hands the content to the next holder.
        self.slot.word.store(self.free, Ordering::Release);
    }
}

/// A slot that was taken to look after its content.
pub(super) struct Visit<'a, T> {
    pub taken: Taken<T, &'a Slot<T>>,
    open: OpenBit<'a>,
}

impl<T> Visit<'_, T> {
    /// Leaves the slot out of scans and visits, until a thread takes it again.
    pub fn close(mut self) {
        // Release: see `Segment::open_slots`.
        self.open.0.fetch_and(!self.open.1, Ordering::Release);
        self.taken.slot.displaced.store(0, Ordering::Relaxed);
        self.taken.free = CLOSED;
    }
}
