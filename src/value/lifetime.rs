//! The deadlines of one value, and the settings that they are computed from.

use std::mem::ManuallyDrop;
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

    /// Whether this caller should reload. Draws its `luck` once, and only near expiry.
    pub fn is_due(&self, now: Nanos, luck: &mut Option<f64>) -> bool {
        if now >= self.refresh_at || !self.is_fresh(now) {
            return true;
        }
        let mut lead =
            || self.mean_lead as f64 * -(1.0 - *luck.get_or_insert_with(fastrand::f64)).ln();
        now >= self.horizon() && lead() >= (self.expires - now) as f64
    }

    /// Where early refresh begins: never in the first half of the TTL.
    pub fn horizon(&self) -> Nanos {
        let lead = (self.mean_lead as f64 * EARLY_REFRESH_HORIZON) as Nanos;
        self.expires - lead.min(self.expires.saturating_sub(self.born) / 2)
    }

    /// The same value, no longer fresh, but served for as long as it would have been.
    pub fn marked_stale(self) -> Self {
        Self { expires: 0, ..self.marked_due() }
    }

    /// The same value, to be reloaded by the next loading call.
    pub fn marked_due(self) -> Self {
        Self { refresh_at: 0, ..self }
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
    pub load_micros: u32,
}

/// What still fewer entries record.
#[derive(Clone, Debug)]
pub(crate) struct Extras {
    pub revalidate: Nanos,
    pub if_error: Nanos,
    pub tags: Option<Arc<Tags>>,
    /// Exempt from eviction.
    pub is_pinned: bool,
}

/// Everything but the key and value that a new entry is made from.
#[derive(Debug)]
pub(crate) struct Stamp {
    pub born: Nanos,
    /// Until then a hit needs no second look.
    pub until: Nanos,
    pub gone_at: Nanos,
    pub weight: u32,
    pub tail: Option<(Detail, Option<Extras>)>,
}

/// One entry's departures from the cache's settings.
#[derive(Clone, Debug, Default)]
pub(crate) struct Terms {
    pub ttl: Option<Nanos>,
    pub revalidate: Option<Nanos>,
    pub if_error: Option<Nanos>,
    pub tags: Option<Arc<Tags>>,
    /// Exempt from eviction.
    pub is_pinned: bool,
}

/// The cache's settings for expiry.
#[derive(Clone, Debug)]
pub(crate) struct Expiry {
    pub ttl: Nanos,
    pub revalidate: Nanos,
    pub if_error: Nanos,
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
            idle: None,
            refresh_ahead: 0.0,
            jitter: 0.0,
            early_refresh: 0.0,
        }
    }
}

/// The deadlines of an entry that has no tail, counted from its birth.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Plain {
    until: Nanos,
    gone_at: Nanos,
}

impl Plain {
    /// It owns nothing. Saying so lets the compiler keep it in registers.
    #[inline(always)]
    pub fn stamp(self, born: Nanos) -> ManuallyDrop<Stamp> {
        let (until, gone_at) = (born + self.until, born + self.gone_at);
        ManuallyDrop::new(Stamp { born, until, gone_at, weight: 1, tail: None })
    }
}

impl Expiry {
    /// `Some` if these settings alone tell an entry's deadlines from its state word.
    pub fn plain(&self) -> Option<Plain> {
        let life = self.lifetime(&self.plain_detail(0), None);
        (self.ttl > 0 && self.jitter == 0.0 && self.idle.is_none())
            .then_some(Plain { until: life.refresh_at, gone_at: life.gone_at })
    }

    /// The lifetime of an entry with no tail, whose word is fresh until `until`.
    pub fn plain_lifetime(&self, until: Nanos) -> Lifetime {
        let born = until - (self.ttl - self.refresh_lead(self.ttl));
        self.lifetime(&self.plain_detail(born), None)
    }

    fn plain_detail(&self, born: Nanos) -> Detail {
        Detail { born, expires: born + self.ttl, weight: 1, load_micros: 0 }
    }

    fn refresh_lead(&self, ttl: Nanos) -> Nanos {
        if ttl >= FOREVER { 0 } else { ((ttl as f64 * self.refresh_ahead) as Nanos).min(ttl) }
    }

    pub fn lifetime(&self, detail: &Detail, extras: Option<&Extras>) -> Lifetime {
        let Detail { born, expires, .. } = *detail;
        let (revalidate, if_error) =
            extras.map_or((self.revalidate, self.if_error), |own| (own.revalidate, own.if_error));
        Lifetime {
            born,
            refresh_at: expires - self.refresh_lead(expires - born),
            expires,
            stale_until: expires + revalidate,
            gone_at: expires + revalidate.max(if_error),
            mean_lead: (f64::from(detail.load_micros) * 1e3 * self.early_refresh) as Nanos,
        }
    }

    /// Stamps a value born at `born` that took `load_time` to load.
    pub fn stamp(&self, born: Nanos, terms: Terms, weight: u32, load_time: Nanos) -> Stamp {
        let has_extras = terms.revalidate.is_some()
            || terms.if_error.is_some()
            || terms.tags.is_some()
            || terms.is_pinned
            || self.idle.is_some();
        let times_loads = self.early_refresh > 0.0 && load_time > 0;
        let is_usual = !has_extras && !times_loads && terms.ttl.is_none() && weight == 1;
        if is_usual && let Some(plain) = self.plain() {
            return ManuallyDrop::into_inner(plain.stamp(born));
        }
        let ttl = match terms.ttl {
            Some(own) => self.jittered(own, -fastrand::f64()).min(own),
            None => self.jittered(self.ttl, 2.0 * fastrand::f64() - 1.0),
        };
        let load_micros = (load_time / 1000).try_into().unwrap_or(u32::MAX);
        let detail = Detail { born, expires: born + ttl, weight, load_micros };
        let extras = has_extras.then(|| Extras {
            revalidate: terms.revalidate.unwrap_or(self.revalidate),
            if_error: terms.if_error.unwrap_or(self.if_error),
            tags: terms.tags,
            is_pinned: terms.is_pinned,
        });
        let life = self.lifetime(&detail, extras.as_ref());
        let (until, gone_at) = match self.idle {
            // Each hit has to record its time, so none takes the short path.
            Some(idle) => (0, life.gone_at.min(born + idle)),
            None if ttl == 0 => (0, life.gone_at),
            None => (life.refresh_at.min(life.horizon()), life.gone_at),
        };
        Stamp { born, until, gone_at, weight, tail: Some((detail, extras)) }
    }

    /// Moves `ttl` by `draw` (from -1 to 1) of the jitter.
    fn jittered(&self, ttl: Nanos, draw: f64) -> Nanos {
        if ttl >= FOREVER {
            return ttl;
        }
        ttl.saturating_add_signed((ttl as f64 * self.jitter * draw) as i64).min(FOREVER)
    }
}
