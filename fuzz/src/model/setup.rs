//! The settings of a cache and of one value, as the input chooses them.

use std::time::Duration;

use arbitrary::Arbitrary;
use herdless::{Builder, EvictionPolicy, Item};

use crate::{Collider, Key, Value};

pub type Nanos = u64;

/// Where the builder's documentation says that a span means for ever.
pub const FOREVER: Nanos = 1 << 61;
pub const MILLISECOND: Nanos = 1_000_000;
pub const TAGS: [&str; 2] = ["red", "blue"];

#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Span(u8);

impl Span {
    pub const FOREVER: Self = Self(u8::MAX);

    pub fn duration(self) -> Duration {
        match self.0 {
            0..8 => Duration::ZERO,
            8..16 => Duration::from_nanos((self.0 - 7).into()),
            16..252 => Duration::from_millis((self.0 % 64).into()),
            252.. => Duration::MAX,
        }
    }

    pub fn nanos(self) -> Nanos {
        self.duration().as_nanos().min(FOREVER.into()) as Nanos
    }
}

#[derive(Arbitrary, Clone, Copy, Debug, PartialEq)]
pub enum Share {
    Zero,
    Quarter,
    Half,
}

impl Share {
    fn as_f64(self) -> f64 {
        f64::from(self as u8) / 4.0
    }

    pub fn of(self, span: Nanos) -> Nanos {
        if span >= FOREVER { 0 } else { span * self as u64 / 4 }
    }
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Capacity(u8);

impl Capacity {
    pub fn get(self) -> u64 {
        if self.0 < 224 { u64::from(self.0 % 16) } else { u64::MAX }
    }
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Setup {
    hasher: Collider,
    pub capacity: Capacity,
    pub weighted: bool,
    pub listens: bool,
    counts_hits: bool,
    evicts_by_recency: bool,
    pub ttl: Span,
    /// The TTL that `ttl_from` gives to every third value.
    ttl_from: Option<Span>,
    pub idle: Option<Span>,
    pub revalidate: Span,
    pub if_error: Span,
    pub refresh_ahead: Share,
    pub jitter: Option<Share>,
    pub early_refresh: bool,
    pub lease: Span,
    backoff: [Span; 2],
}

impl Setup {
    pub fn builder(self) -> Builder<Key, Value, Collider> {
        let [first, longest] = self.backoff().map(Duration::from_nanos);
        let mut builder = (crate::builder(self.hasher, self.weighted))
            .without_backend_model()
            .count_hits(self.counts_hits)
            .ttl(self.ttl.duration())
            .stale_while_revalidate(self.revalidate.duration())
            .stale_if_error(self.if_error.duration())
            .refresh_ahead(self.refresh_ahead.as_f64())
            .jitter(self.jitter.map_or(0.0, Share::as_f64))
            .early_refresh(f64::from(u8::from(self.early_refresh)))
            .lease(self.lease.duration())
            .wait_timeout(Duration::MAX)
            .backoff(first, longest);
        if self.evicts_by_recency {
            builder = builder.eviction_policy(EvictionPolicy::Recency);
        }
        if self.ttl_from.is_some() {
            builder = builder.ttl_from(move |_, value| self.ttl_of(value).map(Span::duration));
        }
        if let Some(idle) = self.idle {
            builder = builder.time_to_idle(idle.duration());
        }
        builder
    }

    pub fn ttl_of(self, value: &Value) -> Option<Span> {
        self.ttl_from.filter(|_| value.id.is_multiple_of(3))
    }

    /// The first pause and the longest.
    pub fn backoff(self) -> [Nanos; 2] {
        let [one, other] = self.backoff.map(Span::nanos);
        [one.min(other), one.max(other)]
    }
}

/// An [`Item`] without its value.
#[derive(Arbitrary, Clone, Copy, Debug, Default)]
pub struct Terms {
    pub ttl: Option<Span>,
    pub revalidate: Option<Span>,
    pub if_error: Option<Span>,
    pub tags: [bool; 2],
    pub is_pinned: bool,
    /// Decides whether it is transient, absent or neither.
    kind: u8,
}

impl Terms {
    pub fn absent() -> Self {
        Self { kind: 216, ..Self::default() }
    }

    pub fn with_ttl(ttl: Span) -> Self {
        Self { ttl: Some(ttl), ..Self::default() }
    }

    /// With what `Previous::unchanged` keeps of the `old` terms.
    pub fn added_to(mut self, old: Self) -> Self {
        self.tags = [0, 1].map(|tag| self.tags[tag] || old.tags[tag]);
        self.is_pinned |= old.is_pinned;
        self.ttl = self.ttl.or(old.ttl);
        self.revalidate = self.revalidate.or(old.revalidate);
        self.if_error = self.if_error.or(old.if_error);
        self
    }

    pub fn is_transient(self) -> bool {
        self.kind >= 232
    }

    pub fn is_absent(self) -> bool {
        (216..232).contains(&self.kind)
    }

    pub fn apply(self, mut item: Item<Value>) -> Item<Value> {
        if self.is_absent() {
            return Item::absent();
        }
        if let Some(ttl) = self.ttl {
            item = item.ttl(ttl.duration());
        }
        if let Some(window) = self.revalidate {
            item = item.stale_while_revalidate(window.duration());
        }
        if let Some(window) = self.if_error {
            item = item.stale_if_error(window.duration());
        }
        for (tag, _) in TAGS.into_iter().zip(self.tags).filter(|(_, is_set)| *is_set) {
            item = item.tag(tag);
        }
        if self.is_pinned {
            item = item.pinned();
        }
        if self.is_transient() { item.transient() } else { item }
    }
}
