//! The cap on running loads: its permits, and its rule for refreshes.
//!
//! A caller that has a value to take never queues. So that a full cap does not keep a hot key from
//! being refreshed, such callers ask for the next free permit to be kept for a moment.

use std::borrow::Cow;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::task::Wake;

use parking_lot::Mutex;

use super::gate::{Entered, Gate, Reservation, StripeIndex, Turn};
use crate::engine::counters::thread_number;
use crate::runtime::signal::Signal;
use crate::runtime::time::{Alarm, Clock, Nanos};
use crate::value::lifetime::Lifetime;

const MOST_STRIPES: usize = 16;
/// A refresh is urgent once this share of the time for it has passed, or a second.
const URGENT_AFTER: (Nanos, Nanos) = (16, 1_000_000_000);
/// The longest that a permit is kept idle for a refresh.
const LONGEST_HOLD: Nanos = 100_000_000;
const RECENT_KEYS: usize = 64;

pub(crate) struct Limiter {
    gate: Gate,
    permits: usize,
    clock: Clock,
    /// Hashes whose refresh found the cap full. One that does so twice is hot. Relaxed: a hint.
    turned_away: [AtomicU32; RECENT_KEYS],
    /// The serial number of the latest reservation, and the alarm that ends it.
    reservation: Mutex<(u64, Option<Alarm>)>,
}

/// The right to run a loader, or a position in the queue for it. Dropping it passes it on.
pub(crate) struct Permit<'c> {
    limiter: Cow<'c, Arc<Limiter>>,
    stripe: StripeIndex,
    /// `Some` if it has had to queue. The gate then knows its stripe.
    turn: Option<Turn>,
    /// Its loader is running, so dropping it now means that the load was abandoned.
    pub is_running: bool,
}

impl Limiter {
    pub fn new(permits: usize, longest_queue: usize, cores: usize, clock: Clock) -> Arc<Self> {
        Arc::new(Self {
            gate: Gate::new(permits, longest_queue, cores.min(MOST_STRIPES)),
            permits,
            clock,
            turned_away: [const { AtomicU32::new(0) }; RECENT_KEYS],
            reservation: Mutex::default(),
        })
    }

    pub fn queued(&self) -> usize {
        self.gate.queued()
    }

    /// How many permits one key's loaders may hold. With one permit the cap itself sees to that.
    pub fn permits_per_key(&self) -> usize {
        if self.permits == 1 { usize::MAX } else { self.permits / 2 }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn permit(self: &Arc<Self>, stripe: StripeIndex, turn: Option<Turn>) -> Permit<'_> {
        Permit { limiter: Cow::Borrowed(self), stripe, turn, is_running: false }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn try_enter(self: &Arc<Self>) -> Option<Permit<'_>> {
        Some(self.permit(self.gate.try_enter(thread_number())?, None))
    }

    /// `None` if the queue is full.
    pub fn enter(self: &Arc<Self>, always_queues: bool, goes_first: bool) -> Option<Permit<'_>> {
        self.try_enter().or_else(|| match self.gate.enter(always_queues, goes_first) {
            Entered::Now(stripe) => Some(self.permit(stripe, None)),
            Entered::Queued(turn) => Some(self.permit(0, Some(turn))),
            Entered::QueueFull => None,
        })
    }

    /// Never queues or waits.
    #[inline]
    pub fn enter_to_refresh(
        self: &Arc<Self>,
        hash: u32,
        life: &Lifetime,
        now: Nanos,
    ) -> Option<Permit<'_>> {
        self.try_enter().or_else(|| Some(self.permit(self.enter_if_urgent(hash, life, now)?, None)))
    }

    #[cold]
    fn enter_if_urgent(&self, hash: u32, life: &Lifetime, now: Nanos) -> Option<StripeIndex> {
        let grace = ((life.stale_until - life.refresh_at.min(life.stale_until)) / URGENT_AFTER.0)
            .min(URGENT_AFTER.1);
        if now < life.refresh_at + grace && !life.is_marked() {
            return None;
        }
        let recent = &self.turned_away[(hash >> 16) as usize % RECENT_KEYS];
        if recent.load(Ordering::Relaxed) != hash {
            recent.store(hash, Ordering::Relaxed);
            return None;
        }
        self.gate.enter_to_refresh(life.stale_until.saturating_sub(now).min(LONGEST_HOLD))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn leave(self: &Arc<Self>, stripe: StripeIndex) {
        if let Some(reservation) = self.gate.leave(stripe) {
            self.end_later(reservation);
        }
    }

    #[cold]
    fn end_later(self: &Arc<Self>, Reservation { serial, hold }: Reservation) {
        let expiry = Arc::new(ReservationEnd { limiter: Arc::downgrade(self), serial });
        let alarm = self.clock.alarm(self.clock.exact() + hold, expiry.into());
        let mut latest = self.reservation.lock();
        if latest.0 < serial {
            *latest = (serial, Some(alarm));
        }
    }
}

struct ReservationEnd {
    limiter: Weak<Limiter>,
    serial: u64,
}

impl Wake for ReservationEnd {
    fn wake(self: Arc<Self>) {
        if let Some(limiter) = self.limiter.upgrade()
            && let Some(stripe) = limiter.gate.expire(self.serial)
        {
            limiter.leave(stripe);
        }
    }
}

impl Permit<'_> {
    /// What to wait for before running, if anything.
    pub fn turn(&self) -> Option<&Signal<()>> {
        self.turn.as_ref().map(|turn| &*turn.granted)
    }

    /// Whether it had to queue, and others still do.
    pub fn is_in_demand(&self) -> bool {
        self.turn.is_some() && self.limiter.queued() > 0
    }

    pub fn detach(mut self) -> Permit<'static> {
        let (limiter, turn) = (Cow::Owned(Arc::clone(&self.limiter)), self.turn.take());
        // Nothing is left in it to pass on.
        let stripe = std::mem::replace(&mut self.stripe, NOTHING);
        Permit { limiter, stripe, turn, is_running: false }
    }

    #[cold]
    fn end_turn(&self, turn: &Turn) {
        if self.is_running {
            self.limiter.gate.prefer_newest();
        }
        if let Some(stripe) = self.limiter.gate.end_turn(turn) {
            self.limiter.leave(stripe);
        }
    }
}

const NOTHING: StripeIndex = StripeIndex::MAX;

impl Drop for Permit<'_> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn drop(&mut self) {
        match &self.turn {
            Some(turn) => self.end_turn(turn),
            None if self.stripe == NOTHING => {}
            None => self.limiter.leave(self.stripe),
        }
    }
}
