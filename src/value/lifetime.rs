//! The deadlines of one value, and the settings that they are computed from.

use std::mem::ManuallyDrop;
use std::num::NonZeroU64;
use std::sync::Arc;

use crate::runtime::time::{FOREVER, Nanos};

/// Early refresh is considered only this many load times before expiry, where
/// its chance is one in nine million.
const EARLY_REFRESH_HORIZON: f64 = 16.0;

pub(crate) type Tags = Vec<Box<str>>;

/// When a value stops being fresh, and how long it may be served after that.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Lifetime {
    pub born: Nanos,
    /// From here a loading call reloads the value, though it is still fresh.
    pub refresh_at: Nanos,
    pub expires: Nanos,
    /// The end of the stale-while-revalidate window.
    pub stale_until: Nanos,
    /// The end of every window.
    pub gone_at: Nanos,
    /// The mean lead of a probabilistic early refresh; 0 for none.
    pub mean_lead: Nanos,
}

impl Lifetime {
    // `max(born)`: a lagging tick must not make a zero TTL last.
    pub fn is_fresh(&self, now: Nanos) -> bool {
        now.max(self.born) < self.expires
    }

    pub fn may_revalidate(&self, now: Nanos) -> bool {
        now.max(self.born) < self.stale_until
    }

    pub fn is_gone(&self, now: Nanos) -> bool {
        now.max(self.born) >= self.gone_at
    }

    /// Whether this caller should reload. Makes its random `draw` once, and only near expiry.
    pub fn is_due(&self, now: Nanos, draw: &mut Option<f64>) -> bool {
        if now >= self.refresh_at || !self.is_fresh(now) {
            return true;
        }
        let mut lead =
            || self.mean_lead as f64 * -(1.0 - *draw.get_or_insert_with(fastrand::f64)).ln();
        now >= self.horizon() && lead() >= (self.expires - now) as f64
    }

    /// Where early refresh begins: never in the first half of the TTL.
    pub fn horizon(&self) -> Nanos {
        let lead = (self.mean_lead as f64 * EARLY_REFRESH_HORIZON) as Nanos;
        self.expires - lead.min(self.expires.saturating_sub(self.born) / 2)
    }

    /// The same value, no longer fresh. Its stale windows count from `at`. If it has none, it is
    /// served for as long as it would have been.
    pub fn marked_stale(self, at: Nanos) -> Self {
        let sooner = if self.gone_at > self.expires { self.expires.saturating_sub(at) } else { 0 };
        let (stale_until, gone_at) = (self.stale_until - sooner, self.gone_at - sooner);
        Self { expires: 0, stale_until, gone_at, ..self.marked_due() }
    }

    /// The same value, to be reloaded by the next loading call.
    pub fn marked_due(self) -> Self {
        Self { refresh_at: 0, ..self }
    }

    /// The same value, which a load has found to be wrong. Not even a loader is shown it.
    pub fn withdrawn(self) -> Self {
        self.marked_due().ending_by(0)
    }

    pub fn is_withdrawn(&self) -> bool {
        self.gone_at == 0
    }

    pub fn is_marked(&self) -> bool {
        self.refresh_at == 0
    }

    /// The same value, ending no later than `end`.
    pub fn ending_by(self, end: Nanos) -> Self {
        Self {
            expires: self.expires.min(end),
            stale_until: self.stale_until.min(end),
            gone_at: self.gone_at.min(end),
            ..self
        }
    }
}

/// What an entry records when the cache's settings do not imply it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Detail {
    pub born: Nanos,
    pub expires: Nanos,
    pub weight: u32,
    /// The load's time in microseconds, `OWN_TTL` and `BORN_STALE`.
    notes: u32,
}

/// The TTL was given with the value, and does not come from the cache's settings.
const OWN_TTL: u32 = 1 << 31;
/// The value came from a snapshot, and is to be served only while it is reloaded.
const BORN_STALE: u32 = 1 << 30;
const LOAD_MICROS: u32 = BORN_STALE - 1;

impl Detail {
    fn load_micros(&self) -> u32 {
        self.notes & LOAD_MICROS
    }

    #[cfg(feature = "snapshot")]
    pub fn load_time(&self) -> Nanos {
        Nanos::from(self.load_micros()) * 1000
    }

    fn own_ttl(&self) -> Option<Nanos> {
        (self.notes & OWN_TTL != 0).then(|| self.expires - self.born)
    }
}

/// What still fewer entries record.
#[derive(Clone, Debug)]
pub(crate) struct Extras {
    pub revalidate: Nanos,
    pub if_error: Nanos,
    pub kept: Nanos,
    pub tags: Option<Arc<Tags>>,
    /// Exempt from eviction.
    pub is_pinned: bool,
    /// When a fleet's copy stops being fresh whatever its TTL, and its refresh's lead on that.
    limit: Nanos,
    limit_lead_micros: u32,
}

/// Everything but the key and value that a new entry is made from.
#[derive(Debug)]
pub(crate) struct Stamp {
    /// Time-to-idle counts from here. The value's age counts from its `Detail`, if it has one.
    pub born: Nanos,
    /// Until then a hit needs no second look.
    pub until: Nanos,
    /// No later than the time when the entry has nothing left to offer.
    pub gone_at: Nanos,
    pub weight: u32,
    pub tail: Option<(Detail, Option<Extras>)>,
}

/// What one entry has in place of the cache's settings.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Overrides {
    pub ttl: Option<Nanos>,
    /// The user gave `ttl` with the value, so an update starts it again.
    pub has_own_ttl: bool,
    /// Jitter has already shortened `ttl`, and must not do so at every update.
    pub is_jittered: bool,
    pub revalidate: Option<Nanos>,
    pub if_error: Option<Nanos>,
    /// How long it stays for its next loader once it can no longer be served.
    pub kept: Option<Nanos>,
    pub tags: Option<Arc<Tags>>,
    /// Exempt from eviction.
    pub is_pinned: bool,
    /// For a fleet's copy, which always has a `ttl`: how much of that has passed already.
    pub age: Nanos,
    /// The longest that it may stay fresh from now, since it may miss a fleet's invalidation.
    pub limit: Option<Limit>,
    /// In place of the load's time. It lies in the entry's id, so it needs no tail.
    pub cost: Option<Nanos>,
}

/// A span short of for ever. It is stored inverted, so that an `Option` of it is one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Limit(NonZeroU64);

impl Limit {
    #[allow(dead_code, reason = "only a shared tier sets one")]
    pub fn new(span: Nanos) -> Option<Self> {
        NonZeroU64::new(!span).filter(|_| span < FOREVER).map(Self)
    }

    pub fn get(self) -> Nanos {
        !self.0.get()
    }
}

impl Overrides {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn is_empty(&self) -> bool {
        matches!(
            self,
            Self {
                ttl: None,
                revalidate: None,
                if_error: None,
                kept: None,
                tags: None,
                is_pinned: false,
                limit: None,
                cost: None,
                ..
            }
        )
    }

    /// What an entry was given, for the value that an update or a revalidation puts in its place.
    pub fn of_entry(detail: Option<&Detail>, extras: Option<&Extras>) -> Self {
        let ttl = detail.and_then(Detail::own_ttl);
        Self {
            ttl,
            has_own_ttl: ttl.is_some(),
            is_jittered: ttl.is_some(),
            revalidate: extras.map(|extras| extras.revalidate),
            if_error: extras.map(|extras| extras.if_error),
            kept: extras.map(|extras| extras.kept),
            tags: extras.and_then(|extras| extras.tags.clone()),
            is_pinned: extras.is_some_and(|extras| extras.is_pinned),
            ..Self::default()
        }
    }
}

/// The cache's settings for expiry.
#[derive(Clone, Debug)]
pub(crate) struct Expiry {
    pub ttl: Nanos,
    pub revalidate: Nanos,
    pub if_error: Nanos,
    pub kept: Nanos,
    pub idle: Option<Nanos>,
    pub refresh_ahead: f64,
    pub jitter: f64,
    pub early_refresh: f64,
}

impl Default for Expiry {
    fn default() -> Self {
        Self {
            ttl: FOREVER,
            revalidate: 0,
            if_error: 0,
            kept: 0,
            idle: None,
            refresh_ahead: 0.0,
            jitter: 0.0,
            early_refresh: 0.0,
        }
    }
}

/// Jitter delays a plain entry's deadline by a multiple of this. It is a prime, so that
/// round times differ in their remainders.
const JITTER_STEP: Nanos = 1021;
/// A jitter with fewer steps than this is drawn exactly, and kept in a tail.
const FEWEST_JITTER_STEPS: u64 = 1000;

/// How to stamp an entry that has no tail, and how to read its deadlines back from its word.
///
/// Its jitter is not stored. It is computed from the key's hash and from the deadline's
/// remainder by `JITTER_STEP`, which the jitter itself does not change.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Plain {
    shortest_ttl: Nanos,
    /// From birth until a hit needs a second look, with the shortest TTL.
    until: Nanos,
    /// The least time from there to the end of every window.
    lingers: Nanos,
    jitter_steps: u64,
    /// Keeps processes with one fixed hasher from drawing the same jitter.
    salt: u64,
}

impl Plain {
    /// The stamp owns nothing. Saying so lets the compiler keep it in registers.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn stamp(&self, born: Nanos, hash: u32) -> ManuallyDrop<Stamp> {
        let (until, gone_at) = self.deadlines(born, hash);
        ManuallyDrop::new(Stamp { born, until, gone_at, weight: 1, tail: None })
    }

    /// When the entry's word stops being fresh, and when the entry is gone. That is after `born`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn deadlines(&self, born: Nanos, hash: u32) -> (Nanos, Nanos) {
        let until = born + self.until + self.delay(born + self.until, hash);
        (until, until + self.lingers)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn delay(&self, until: Nanos, hash: u32) -> Nanos {
        if self.jitter_steps == 0 {
            return 0;
        }
        // No time has the top bit, and saying so makes the division shorter.
        let seed = ((until % (1 << 63) % JITTER_STEP) << 32 | u64::from(hash)) ^ self.salt;
        let draw = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((u128::from(draw) * u128::from(self.jitter_steps)) >> 64) as u64 * JITTER_STEP
    }

    /// The TTL of an entry whose word is fresh for `quiet_for` from its birth.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn ttl(&self, expiry: &Expiry, quiet_for: Nanos) -> Nanos {
        let (delay, share) = (quiet_for - self.until, expiry.refresh_ahead);
        let ttl = self.shortest_ttl + delay;
        if delay == 0 || share == 0.0 {
            return ttl;
        }
        // A longer TTL has a longer lead too.
        ttl + ((delay as f64 * share / (1.0 - share)) as Nanos).min(FOREVER.saturating_sub(ttl))
    }

    /// The lifetime of an entry whose word is fresh until `until`.
    #[inline]
    pub fn lifetime(&self, expiry: &Expiry, until: Nanos, hash: u32) -> Lifetime {
        let delay = self.delay(until, hash);
        let born = until - delay - self.until;
        let expires = born + self.ttl(expiry, until - born);
        Lifetime {
            born,
            refresh_at: until,
            expires,
            stale_until: expires + expiry.revalidate,
            gone_at: expires + expiry.revalidate.max(expiry.if_error),
            mean_lead: 0,
        }
    }
}

impl Expiry {
    /// `Some` if these settings alone tell an entry's deadlines from its state word.
    pub fn plain(&self) -> Option<Plain> {
        let [shortest_ttl, longest_ttl] = [-1.0, 1.0].map(|draw| self.jittered(self.ttl, draw));
        let [until, latest] = [shortest_ttl, longest_ttl].map(|ttl| ttl - self.refresh_lead(ttl));
        let jitter_steps = latest.saturating_sub(until) / JITTER_STEP;
        let is_fine_enough = shortest_ttl == longest_ttl || jitter_steps >= FEWEST_JITTER_STEPS;
        (shortest_ttl > 0 && is_fine_enough && self.idle.is_none()).then(|| Plain {
            shortest_ttl,
            until,
            lingers: shortest_ttl - until
                + (self.revalidate.max(self.if_error) + self.kept).min(FOREVER),
            jitter_steps,
            salt: fastrand::u64(..),
        })
    }

    /// Whether a value has nothing to record that [`Plain`] could not tell.
    #[inline]
    pub fn is_usual(&self, overrides: &Overrides, weight: u32, load_time: Nanos) -> bool {
        let times_loads = self.early_refresh > 0.0 && load_time > 0;
        !self.needs_extras(overrides) && !times_loads && overrides.ttl.is_none() && weight == 1
    }

    #[inline]
    fn needs_extras(&self, overrides: &Overrides) -> bool {
        overrides.revalidate.is_some()
            || overrides.if_error.is_some()
            || overrides.kept.is_some()
            || overrides.tags.is_some()
            || overrides.is_pinned
            || overrides.limit.is_some()
            || self.idle.is_some()
    }

    pub fn refresh_lead(&self, ttl: Nanos) -> Nanos {
        if ttl >= FOREVER { 0 } else { ((ttl as f64 * self.refresh_ahead) as Nanos).min(ttl) }
    }

    pub fn lifetime(&self, detail: &Detail, extras: Option<&Extras>) -> Lifetime {
        let Detail { born, expires, .. } = *detail;
        let (revalidate, if_error) =
            extras.map_or((self.revalidate, self.if_error), |own| (own.revalidate, own.if_error));
        let refresh_at = expires - self.refresh_lead(expires - born);
        let (refresh_at, fresh_until) = match extras {
            Some(&Extras { limit, limit_lead_micros, .. }) if limit < expires => {
                (refresh_at.min(limit - Nanos::from(limit_lead_micros) * 1000), limit)
            }
            _ => (refresh_at, expires),
        };
        let is_stale = cfg!(feature = "snapshot") && detail.notes & BORN_STALE != 0;
        Lifetime {
            born,
            refresh_at: if is_stale { 0 } else { refresh_at },
            expires: if is_stale { 0 } else { fresh_until },
            stale_until: fresh_until + revalidate,
            gone_at: fresh_until + revalidate.max(if_error),
            mean_lead: (f64::from(detail.load_micros()) * 1e3 * self.early_refresh) as Nanos,
        }
    }

    /// Stamps a value born at `born` that took `load_time` to load, and gives it a tail.
    pub fn stamp(&self, born: Nanos, overrides: Overrides, weight: u32, load_time: Nanos) -> Stamp {
        let has_extras = self.needs_extras(&overrides);
        let ttl = match overrides.ttl {
            Some(own) if overrides.is_jittered => own,
            Some(own) => self.jittered(own, -fastrand::f64()).min(own),
            None => self.jittered(self.ttl, 2.0 * fastrand::f64() - 1.0),
        };
        let load_micros = (load_time / 1000).min(LOAD_MICROS.into()) as u32;
        let notes = load_micros | if overrides.has_own_ttl { OWN_TTL } else { 0 };
        let [began, expires] = [born, born + ttl].map(|time| time.saturating_sub(overrides.age));
        let detail = Detail { born: began, expires, weight, notes };
        let limit_lead = overrides.limit.map_or(0, |limit| self.refresh_lead(limit.get()));
        let extras = has_extras.then(|| Extras {
            revalidate: overrides.revalidate.unwrap_or(self.revalidate),
            if_error: overrides.if_error.unwrap_or(self.if_error),
            kept: overrides.kept.unwrap_or(self.kept),
            tags: overrides.tags,
            is_pinned: overrides.is_pinned,
            limit: overrides.limit.map_or(Nanos::MAX, |limit| born + limit.get()),
            limit_lead_micros: (limit_lead / 1000).try_into().unwrap_or(u32::MAX),
        });
        self.stamp_with_tail(born, detail, extras)
    }

    /// Gives `stamp` the birth and the deadlines of the value that it replaces, which
    /// `was_plain` if it had no tail.
    pub fn keep_deadline(&self, stamp: &mut Stamp, old: &Lifetime, was_plain: bool) {
        let (born, expires) = (old.born, old.expires);
        let (detail, extras) = match stamp.tail.take() {
            // A mark has overwritten the time from which a plain entry's deadlines are read.
            None if was_plain && !old.is_marked() => {
                (stamp.until, stamp.gone_at) = (old.refresh_at, old.gone_at);
                return;
            }
            None => (Detail { born, expires, weight: stamp.weight, notes: 0 }, None),
            Some((detail, extras)) => (Detail { born, expires, ..detail }, extras),
        };
        *stamp = self.stamp_with_tail(stamp.born, detail, extras);
    }

    /// Has a value that no caller asked for go idle when the one that it replaces would have.
    pub fn keep_last_use(&self, stamp: &mut Stamp, last_used: Nanos) {
        if let Some(idle) = self.idle {
            (stamp.born, stamp.gone_at) = (last_used, stamp.gone_at.min(last_used + idle));
        }
    }

    /// For a value with a tail that comes from a snapshot.
    #[cfg(feature = "snapshot")]
    pub fn restamp(&self, stamp: Stamp, last_used: Nanos, is_stale: bool) -> Stamp {
        let Some((detail, extras)) = stamp.tail else { return stamp };
        let notes = detail.notes | if is_stale { BORN_STALE } else { 0 };
        let idle_from = if self.idle.is_some() { last_used } else { stamp.born };
        self.stamp_with_tail(idle_from, Detail { notes, ..detail }, extras)
    }

    fn stamp_with_tail(&self, born: Nanos, detail: Detail, extras: Option<Extras>) -> Stamp {
        let life = self.lifetime(&detail, extras.as_ref());
        let gone_at = self.idle.map_or(life.gone_at, |idle| life.gone_at.min(born + idle));
        let gone_at = self.kept_until(gone_at, extras.as_ref());
        let (until, weight) = (self.quiet_until(&life), detail.weight);
        Stamp { born, until, gone_at, weight, tail: Some((detail, extras)) }
    }

    /// Until when a value stays that cannot be served after `gone_at`.
    pub fn kept_until(&self, gone_at: Nanos, extras: Option<&Extras>) -> Nanos {
        gone_at.saturating_add(extras.map_or(self.kept, |own| own.kept))
    }

    /// The time in the fresh word of a value that has no mark.
    pub fn quiet_until(&self, life: &Lifetime) -> Nanos {
        // With time-to-idle each hit has to record its time, so it always needs a second look.
        let is_quiet = self.idle.is_none() && life.expires > life.born;
        if is_quiet { life.refresh_at.min(life.horizon()) } else { 0 }
    }

    /// Moves `ttl` by `draw` (from -1 to 1) of the jitter.
    pub fn jittered(&self, ttl: Nanos, draw: f64) -> Nanos {
        if ttl >= FOREVER {
            return ttl;
        }
        ttl.saturating_add_signed((ttl as f64 * self.jitter * draw) as i64).min(FOREVER)
    }
}
