//! The count of free permits under the load cap, and the queue for them.
//!
//! The free permits are spread over a few stripes, and a thread tries its own first. So below the
//! cap a load takes no lock, and mostly writes a line that no other thread does. The lock is for
//! the queue: a flag in each stripe sends whoever frees a permit there while anybody waits.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::runtime::signal::Signal;
use crate::runtime::sync::{AtomicUsize, Mutex, Ordering};
use crate::runtime::util::Padded;

/// Set only in a stripe with no free permit.
const WAITERS: usize = 1 << (usize::BITS - 1);
/// How many permits go to the newest in the queue after a load that had queued was abandoned.
const NEWEST_FIRST_TURNS: u32 = 32;

/// The stripe that a permit belongs to.
pub(crate) type StripeIndex = usize;

pub(crate) struct Gate {
    /// A power of two of them. Acquire and Release, so that a loader follows the one that it replaces.
    free: Box<[Padded<AtomicUsize>]>,
    longest_queue: usize,
    queue: Mutex<GateQueue>,
}

#[derive(Default)]
struct GateQueue {
    waiting: BTreeMap<u64, Arc<Signal<()>>>,
    /// Those of `waiting` who go before the others.
    first: BTreeSet<u64>,
    /// The permits of those who have left the queue, until their turns end.
    granted: BTreeMap<u64, StripeIndex>,
    serial: u64,
    newest_first_turns: u32,
    /// A hot key needs a refresh, and a permit is to be kept for it for so long.
    refresh_wanted: Option<u64>,
    /// The permit that is being kept, with the serial number of its reservation.
    reserved: Option<(StripeIndex, u64)>,
    /// Refreshes and the queue take turns.
    was_last_for_refresh: bool,
}

/// A caller's position in the queue.
pub(crate) struct Turn {
    serial: u64,
    pub granted: Arc<Signal<()>>,
}

pub(crate) enum Entered {
    Now(StripeIndex),
    Queued(Turn),
    QueueFull,
}

/// A permit has been kept for a refresh. After `hold`, it is to be given to [`Gate::expire`].
pub(crate) struct Reservation {
    pub serial: u64,
    pub hold: u64,
}

impl Gate {
    pub fn new(permits: usize, longest_queue: usize, most_stripes: usize) -> Self {
        let permits = permits.min(WAITERS - 1);
        let stripes = 1 << permits.min(most_stripes).max(1).ilog2();
        let share = |stripe| permits / stripes + usize::from(stripe < permits % stripes);
        let free = (0..stripes).map(|stripe| Padded(AtomicUsize::new(share(stripe)))).collect();
        Self { free, longest_queue, queue: Mutex::default() }
    }

    pub fn queued(&self) -> usize {
        let anybody_waits = self.free[0].load(Ordering::Relaxed) & WAITERS != 0;
        if anybody_waits { self.queue.lock().waiting.len() } else { 0 }
    }

    /// Takes a free permit without the lock. It may miss one that is freed meanwhile.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn try_enter(&self, home: usize) -> Option<StripeIndex> {
        let home = home & (self.free.len() - 1);
        if self.take(home) { Some(home) } else { self.try_every_stripe() }
    }

    #[cold]
    fn try_every_stripe(&self) -> Option<StripeIndex> {
        (0..self.free.len()).find(|&stripe| self.take(stripe))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn take(&self, stripe: StripeIndex) -> bool {
        let less = |free: usize| (1..WAITERS).contains(&free).then(|| free - 1);
        self.free[stripe].try_update(Ordering::Acquire, Ordering::Relaxed, less).is_ok()
    }

    /// For the holder of the lock. Takes a permit, or leaves every stripe flagged.
    fn take_or_flag(&self) -> Option<StripeIndex> {
        let less_or_flagged = |free: usize| if free & !WAITERS == 0 { WAITERS } else { free - 1 };
        let update =
            |free: &AtomicUsize| free.update(Ordering::Acquire, Ordering::Relaxed, less_or_flagged);
        self.free.iter().position(|free| update(free) & !WAITERS > 0)
    }

    /// A caller that `always_queues` does so however long the queue is.
    pub fn enter(&self, always_queues: bool, goes_first: bool) -> Entered {
        let mut queue = self.queue.lock();
        if let Some(stripe) = self.take_or_flag() {
            return Entered::Now(stripe);
        }
        if queue.waiting.len() >= self.longest_queue && !always_queues {
            return Entered::QueueFull;
        }
        queue.serial += 1;
        let (serial, granted) = (queue.serial, Arc::new(Signal::new()));
        queue.waiting.insert(serial, granted.clone());
        queue.first.extend(goes_first.then_some(serial));
        Entered::Queued(Turn { serial, granted })
    }

    /// For the urgent refresh of a hot key, whose caller will not wait. Takes the permit that was
    /// kept, or asks for the next free one to be kept for `hold`. Waits for no lock.
    pub fn enter_to_refresh(&self, hold: u64) -> Option<StripeIndex> {
        let mut queue = self.queue.try_lock()?;
        let stripe =
            queue.reserved.take().map(|(stripe, _)| stripe).or_else(|| self.take_or_flag());
        queue.refresh_wanted = stripe.is_none().then_some(hold);
        stripe
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    #[must_use]
    pub fn leave(&self, stripe: StripeIndex) -> Option<Reservation> {
        let more = |free: usize| (free & WAITERS == 0).then(|| free + 1);
        match self.free[stripe].try_update(Ordering::Release, Ordering::Relaxed, more) {
            Ok(_) => None,
            Err(_) => self.pass_on(stripe),
        }
    }

    #[cold]
    fn pass_on(&self, stripe: StripeIndex) -> Option<Reservation> {
        let mut queue = self.queue.lock();
        let is_refreshes_turn = !queue.was_last_for_refresh || queue.waiting.is_empty();
        if is_refreshes_turn
            && queue.reserved.is_none()
            && let Some(hold) = queue.refresh_wanted.take()
        {
            queue.serial += 1;
            (queue.reserved, queue.was_last_for_refresh) = (Some((stripe, queue.serial)), true);
            return Some(Reservation { serial: queue.serial, hold });
        }
        queue.was_last_for_refresh = false;
        let next = match queue.newest_first_turns.checked_sub(1) {
            _ if let Some(first) = queue.first.pop_first() => queue.waiting.remove_entry(&first),
            Some(turns) => {
                queue.newest_first_turns = turns;
                queue.waiting.pop_last()
            }
            None => queue.waiting.pop_first(),
        };
        if queue.waiting.is_empty() {
            queue.newest_first_turns = 0;
        }
        match next {
            Some((serial, next)) => {
                queue.granted.insert(serial, stripe);
                drop(queue);
                next.finish(());
            }
            None => {
                _ = self.free[stripe]
                    .update(Ordering::Release, Ordering::Relaxed, |free| (free & !WAITERS) + 1)
            }
        }
        None
    }

    /// Leaves the queue. Returns the permit, to be left, if it has been granted.
    #[must_use]
    pub fn end_turn(&self, turn: &Turn) -> Option<StripeIndex> {
        let mut queue = self.queue.lock();
        queue.waiting.remove(&turn.serial);
        queue.first.remove(&turn.serial);
        queue.granted.remove(&turn.serial)
    }

    /// Returns the place of a reservation that nobody used, to be left.
    #[must_use]
    pub fn expire(&self, reservation: u64) -> Option<StripeIndex> {
        let reserved = self.queue.lock().reserved.take_if(|(_, serial)| *serial == reservation);
        reserved.map(|(stripe, _)| stripe)
    }

    /// A load that had queued was abandoned, so the oldest callers may have no time left. Serving
    /// them first would start one doomed load after another.
    pub fn prefer_newest(&self) {
        let mut queue = self.queue.lock();
        if !queue.waiting.is_empty() {
            queue.newest_first_turns = NEWEST_FIRST_TURNS;
        }
    }
}
