//! The record of one load: its lease, its waiters and its outcome.

use std::any::Any;
use std::sync::Arc;

use crate::runtime::signal::Signal;
use crate::runtime::succession::Succession;
use crate::runtime::sync::{AtomicU8, AtomicU64, Ordering};
use crate::runtime::time::Nanos;

/// Why a load gave no value. Callers on one key may differ in their error type.
#[derive(Clone)]
pub(crate) enum Fault {
    Error(Arc<dyn Any + Send + Sync>),
    Panicked,
    Timeout,
}

/// How a flight ended, as its waiters see it.
pub(crate) enum Outcome<V> {
    /// A call that saw a later tag generation than `good_through` must not take the value.
    Loaded {
        value: V,
        fresh_until: Nanos,
        good_through: u64,
        /// Not zero if another process loaded it.
        age: Nanos,
    },
    Failed(Fault),
    /// The loader answered that the key has no value.
    Absent,
    /// A caller's bulk loader left the key out of its answer.
    Omitted,
    /// The answer is only for the call that won the lease, which has it here if the load ran in the
    /// background. The others load the key for themselves.
    Private(Option<Result<V, Fault>>),
    /// The holder gave up. One waiter is to go on in its place.
    Abandoned,
    /// The key has changed, so its waiters claim it again.
    LookAgain,
    /// The queue at the cap was full.
    Overloaded,
    /// A background load was dropped, or came after the shutdown.
    ShutDown,
}

/// Set in the lease word while the loader has not begun. The other bits are one more than
/// the lease's end, or zero once the lease is revoked and can no longer be renewed.
const QUEUED: u64 = 1 << 63;

/// The loader has returned, or will never run.
const ENDED: u8 = 1;
/// It is listed among the overtaken loaders.
const LISTED: u8 = 2;
/// An invalidation left it alone, because it had not begun.
const SPARED: u8 = 4;
/// A user's call waits for it, and not only the cache's own work.
const HAS_USER: u8 = 8;
/// The user wants it to run, whether or not anybody waits for it.
const ASKED_FOR: u8 = 16;

/// What runs under a lease.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Work {
    /// A loader that the cache starts, and so can hold back.
    Loader,
    /// Whatever the user likes.
    Manual,
    /// An async update, whose answer depends on the value that it was shown.
    Update,
}

/// What a new flight starts with.
#[derive(Clone, Copy)]
pub(crate) struct Grant {
    pub id: u64,
    pub work: Work,
    pub is_queued: bool,
    pub takeovers: u32,
    pub lease_end: Nanos,
}

/// One load. It may store its result while the key's state word leads to it.
// What a load without waiters touches comes first.
#[repr(C, align(16))]
pub(crate) struct Flight<V> {
    /// Names the run of a loader, so the keys of one bulk call share it. Never reused.
    pub id: u64,
    /// One word orders its own changes. See `spare` for the one ordering beyond that.
    lease: AtomicU64,
    /// How many leases in a row ran out before this one.
    pub takeovers: u32,
    /// One word orders its own changes. See `mark_listed` for the one ordering beyond that.
    flags: AtomicU8,
    pub work: Work,
    pub outcome: Signal<Outcome<V>>,
    pub succession: Succession,
}

impl<V> Flight<V> {
    /// Builds it in `spare` if that is free, and so without allocating.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn new(spare: Option<Arc<Self>>, grant: Grant) -> Arc<Self> {
        let Some(mut spare) = spare else { return Self::allocate(grant) };
        let Some(flight) = Arc::get_mut(&mut spare).filter(|flight| flight.is_reusable()) else {
            return Self::allocate(grant);
        };
        flight.restart(grant);
        flight.outcome.reopen();
        spare
    }

    /// Gives it other terms. Its outcome stays as it is.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn restart(&mut self, grant: Grant) {
        (self.id, self.takeovers) = (grant.id, grant.takeovers);
        self.lease = AtomicU64::new(encode(grant.lease_end, grant.is_queued));
        (self.flags, self.work) = (AtomicU8::new(0), grant.work);
    }

    #[cold]
    fn allocate(grant: Grant) -> Arc<Self> {
        Arc::new(Self {
            id: grant.id,
            lease: AtomicU64::new(encode(grant.lease_end, grant.is_queued)),
            takeovers: grant.takeovers,
            flags: AtomicU8::new(0),
            work: grant.work,
            outcome: Signal::new(),
            succession: Succession::default(),
        })
    }

    /// Whether it holds nothing of the user's, such as a result for a waiter.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn is_reusable(&self) -> bool {
        self.outcome.is_unwanted()
    }

    /// Has the waiters, if there are any, claim the key again.
    pub fn dismiss_waiters(&self) {
        self.outcome.finish_if_wanted(|| Outcome::LookAgain);
    }

    pub fn lease_end(&self) -> Nanos {
        (self.lease.load(Ordering::Relaxed) & !QUEUED).saturating_sub(1)
    }

    /// Whether its loader has not begun.
    pub fn is_queued(&self) -> bool {
        self.lease.load(Ordering::Relaxed) & QUEUED != 0
    }

    /// Moves the lease's end, and says whether its loader is yet to begin. False if it is revoked.
    pub fn renew(&self, lease_end: Nanos, is_queued: bool) -> bool {
        let lease_end = lease_end.min(QUEUED - 2);
        let renewed = |word| (word & !QUEUED != 0).then_some(encode(lease_end, is_queued));
        // Acquire: see `spare`.
        self.lease.try_update(Ordering::Acquire, Ordering::Relaxed, renewed).is_ok()
    }

    #[inline]
    pub fn has_run_out(&self, now: Nanos) -> bool {
        has_run_out(self.lease.load(Ordering::Relaxed), now)
    }

    /// The first step of a takeover, which settles the race with `renew`. Many
    /// callers may pass it; the state word then picks one.
    pub fn revoke(&self, now: Nanos) -> bool {
        let revoked = |word| has_run_out(word, now).then_some(word & QUEUED);
        self.lease.try_update(Ordering::Relaxed, Ordering::Relaxed, revoked).is_ok()
    }

    /// True if its loader has not begun, and now never will.
    pub fn revoke_if_queued(&self) -> bool {
        let revoked = |word| (word & QUEUED != 0).then_some(QUEUED);
        self.lease.try_update(Ordering::Relaxed, Ordering::Relaxed, revoked).is_ok()
    }

    /// Whether it was revoked before its loader began.
    pub fn is_stopped(&self) -> bool {
        self.lease.load(Ordering::Relaxed) == QUEUED
    }

    /// True if its loader has not begun, so that an invalidation need not stop it.
    pub fn spare(&self) -> bool {
        if self.work != Work::Loader {
            return false;
        }
        self.flags.fetch_or(SPARED, Ordering::Relaxed);
        let same = |word| (word > QUEUED).then_some(word);
        // Release: the loader begins with `renew`, and then sees what the invalidation was for.
        self.lease.try_update(Ordering::Release, Ordering::Relaxed, same).is_ok()
    }

    pub fn was_spared(&self) -> bool {
        self.flags.load(Ordering::Relaxed) & SPARED != 0
    }

    pub fn note_user(&self) {
        self.flags.fetch_or(HAS_USER, Ordering::Relaxed);
    }

    pub fn has_user(&self) -> bool {
        self.flags.load(Ordering::Relaxed) & HAS_USER != 0
    }

    pub fn note_asked_for(&self) {
        self.flags.fetch_or(ASKED_FOR, Ordering::Relaxed);
    }

    /// Whether it was only wanted by waiters, and all have left.
    pub fn is_deserted(&self) -> bool {
        // In this order: whoever asks for it while waiting does so before leaving.
        self.succession.is_deserted() && self.flags.load(Ordering::Relaxed) & ASKED_FOR == 0
    }

    /// Records that its loader has returned. True if it has to be taken off the list.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn end(&self) -> bool {
        // Acquire: see `mark_listed`.
        self.work == Work::Loader && self.flags.fetch_or(ENDED, Ordering::Acquire) & LISTED != 0
    }

    pub fn has_ended(&self) -> bool {
        self.flags.load(Ordering::Relaxed) & ENDED != 0
    }

    /// True for the one caller that is to list it, unless it has ended.
    pub fn mark_listed(&self) -> bool {
        // AcqRel: whoever sees the mark also sees the count, and the stripe of the list if it is new.
        self.flags.fetch_or(LISTED, Ordering::AcqRel) & (LISTED | ENDED) == 0
    }
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn encode(lease_end: Nanos, is_queued: bool) -> u64 {
    (lease_end + 1) | if is_queued { QUEUED } else { 0 }
}

#[inline]
fn has_run_out(word: u64, now: Nanos) -> bool {
    word & !QUEUED <= now + 1
}
