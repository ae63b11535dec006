//! The records that a state word points to: a load in flight, and what is
//! remembered of a key between loads.

use std::any::Any;
use std::sync::Arc;

use crate::runtime::signal::Signal;
use crate::runtime::sync::{AtomicU64, Ordering};
use crate::runtime::time::Nanos;
use crate::value::lifetime::Lifetime;

/// Why a load gave no value. Callers on one key may differ in their error type.
#[derive(Clone)]
pub(crate) enum Fault {
    Error(Arc<dyn Any + Send + Sync>),
    Panicked,
    Timeout,
}

/// How a flight ended, as its waiters see it.
pub(crate) enum Outcome<V> {
    Loaded(V),
    Failed(Fault),
    /// A bulk loader left the key out of its answer.
    Missing,
    /// The lease was dropped.
    Abandoned,
    /// The key has moved on: look again.
    Superseded,
}

#[derive(Clone)]
pub(crate) struct Failure {
    pub fault: Fault,
    pub in_a_row: u32,
    pub retry_at: Nanos,
}

/// What is left of a takeover that never got past the load cap. Without it a
/// load that is slower than the first lease could be fenced every time.
#[derive(Clone, Copy)]
pub(crate) struct Overrun {
    /// The count that a claim before `until` goes on with.
    pub takeovers: u32,
    pub until: Nanos,
}

/// Immutable once a word names it.
#[derive(Clone, Default)]
#[repr(align(16))]
pub(crate) struct History {
    /// The deadlines of the entry's value. A placeholder has none.
    pub life: Option<Lifetime>,
    pub failure: Option<Failure>,
    /// `None` in a flight, which has the count itself.
    pub overrun: Option<Overrun>,
}

/// The lease is being taken over and cannot be renewed. It reads as long over.
const REVOKED: u64 = 0;
/// Set in the lease's end until its holder is let past the load cap.
const QUEUED: u64 = 1 << 63;

/// One load. Its lease is valid while the key's state word names it.
#[repr(align(16))]
pub(crate) struct Flight<V> {
    /// Unlike the address, never reused.
    pub id: u64,
    pub history: History,
    /// How many leases in a row ran out before this one.
    pub takeovers: u32,
    /// Relaxed throughout: it publishes nothing, and one word orders its own changes.
    lease_end: AtomicU64,
    pub outcome: Signal<Outcome<V>>,
}

impl<V> Flight<V> {
    pub fn new(history: History, takeovers: u32, lease_end: Nanos, queued: bool) -> Arc<Self> {
        static NEXT_ID: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
        Arc::new(Self {
            // Relaxed: only uniqueness matters.
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            history,
            takeovers,
            lease_end: AtomicU64::new(encode(lease_end, queued)),
            outcome: Signal::new(),
        })
    }

    /// Whether it holds nothing of the user's, and never will.
    pub fn is_reusable(&self) -> bool {
        false
    }

    pub fn lease_end(&self) -> Nanos {
        match self.lease_end.load(Ordering::Relaxed) {
            REVOKED => 0,
            word => (word & !QUEUED) - 1,
        }
    }

    /// Whether the holder has yet to get past the load cap.
    pub fn is_queued(&self) -> bool {
        self.lease_end.load(Ordering::Relaxed) & QUEUED != 0
    }

    /// Moves the lease's end. False once a takeover has begun.
    pub fn renew(&self, lease_end: Nanos, queued: bool) -> bool {
        let renewed = |word| (word != REVOKED).then_some(encode(lease_end, queued));
        self.lease_end.try_update(Ordering::Relaxed, Ordering::Relaxed, renewed).is_ok()
    }

    /// Whether the lease has run out, or with `jump_queue`, has not begun.
    pub fn can_be_taken(&self, now: Nanos, jump_queue: bool) -> bool {
        can_be_taken(self.lease_end.load(Ordering::Relaxed), now, jump_queue)
    }

    /// The first step of a takeover, which settles the race with `renew`. Many
    /// callers may pass it; the state word then picks one.
    pub fn revoke(&self, now: Nanos, jump_queue: bool) -> bool {
        let revoked = |word| can_be_taken(word, now, jump_queue).then_some(REVOKED);
        self.lease_end.try_update(Ordering::Relaxed, Ordering::Relaxed, revoked).is_ok()
    }
}

/// One more than the time, so that no lease reads as revoked.
fn encode(lease_end: Nanos, queued: bool) -> u64 {
    (lease_end + 1) | if queued { QUEUED } else { 0 }
}

fn can_be_taken(word: u64, now: Nanos, jump_queue: bool) -> bool {
    word & !QUEUED <= now + 1 || (jump_queue && word & QUEUED != 0)
}
