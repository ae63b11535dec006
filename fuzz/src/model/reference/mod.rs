//! What the documentation says that a cache does, as a map with no concurrency.
//!
//! It does not choose eviction victims, but is told them. Nor can it know a
//! jittered deadline, only its bounds, so the clock jumps over the time between them.

mod leases;

use std::collections::BTreeMap;

use herdless::RemovalCause;
pub use leases::{Accept, Claimant, Verdict};
use leases::{Load, Mark, Setbacks};

use super::setup::{FOREVER, MILLISECOND, Nanos, Setup, Share, Span, Terms};
use crate::{Key, Value};

/// The mock clock stops here.
const END_OF_TIME: Nanos = FOREVER - 1;

#[derive(Clone, Copy)]
struct Deadline {
    earliest: Nanos,
    latest: Nanos,
}

impl Deadline {
    fn exactly(time: Nanos) -> Self {
        Self { earliest: time, latest: time }
    }

    fn no_later_than(self, time: Nanos) -> Self {
        Self { earliest: self.earliest.min(time), latest: self.latest.min(time) }
    }

    fn plus(self, span: Nanos) -> Self {
        Self { earliest: self.earliest + span, latest: self.latest + span }
    }
}

#[derive(Clone, Copy)]
pub struct Stored {
    pub id: u32,
    pub weight: u64,
    pub terms: Terms,
    refresh_at: Deadline,
    expires: Deadline,
    stale_until: Deadline,
    gone_at: Deadline,
    /// Those of `stale_while_revalidate` and `stale_if_error`.
    windows: [Nanos; 2],
    idle_at: Nanos,
    is_marked_stale: bool,
    is_marked_due: bool,
}

impl Stored {
    fn is_before(&self, deadline: Deadline, now: Nanos) -> bool {
        now < deadline.earliest.min(self.idle_at)
    }

    fn is_fresh(&self, now: Nanos) -> bool {
        !self.is_marked_stale && self.is_before(self.expires, now)
    }

    fn is_gone(&self, now: Nanos) -> bool {
        !self.is_before(self.gone_at, now)
    }

    fn mark(&mut self, mark: Mark) {
        self.is_marked_due |= mark != Mark::None;
        let Mark::Stale(at) = mark else { return };
        let [revalidate, if_error] = self.windows;
        if revalidate.max(if_error) > 0 {
            self.stale_until = self.stale_until.no_later_than(at + revalidate);
            self.gone_at = self.gone_at.no_later_than(at + revalidate.max(if_error));
        }
        self.is_marked_stale = true;
    }

    /// A load has found it to be wrong, so not even a loader is shown it.
    fn is_withdrawn(&self) -> bool {
        self.gone_at.latest == 0
    }

    fn withdraw(&mut self) {
        (self.expires, self.stale_until, self.gone_at) = [Deadline::exactly(0); 3].into();
    }
}

#[derive(Default)]
pub struct Slot {
    pub value: Option<Stored>,
    /// Those that began after the last write or invalidation, and after the value's own.
    loads: Vec<usize>,
    setbacks: Setbacks,
}

impl Slot {
    fn is_spent(&self, now: Nanos, setup: Setup) -> bool {
        self.value.is_none_or(|value| value.is_gone(now)) && self.setbacks.are_forgotten(now, setup)
    }
}

pub struct Reference {
    setup: Setup,
    pub now: Nanos,
    pub capacity: u64,
    pub slots: BTreeMap<Key, Slot>,
    pub loads: Vec<Load>,
    /// How many leases the statistics count as loads.
    pub loads_begun: u64,
    /// The tags that have been invalidated, in order.
    pub invalidated_tags: Vec<usize>,
    /// What the listener is yet to be told.
    pub departures: Vec<(u32, RemovalCause)>,
}

impl Reference {
    pub fn new(setup: Setup) -> Self {
        let (now, slots, loads, loads_begun, invalidated_tags, departures) = Default::default();
        let capacity = setup.capacity.get();
        Self { setup, now, capacity, slots, loads, loads_begun, invalidated_tags, departures }
    }

    fn deadlines(&self) -> Vec<Deadline> {
        let mut all = Vec::new();
        for slot in self.slots.values() {
            if let Some(value) = &slot.value {
                all.extend([value.refresh_at, value.expires, value.stale_until, value.gone_at]);
                all.push(Deadline::exactly(value.idle_at));
            }
            all.extend(
                slot.loads.iter().map(|&load| Deadline::exactly(self.loads[load].lease_end)),
            );
            all.extend(slot.setbacks.deadlines(self.setup));
        }
        all
    }

    pub fn until_next_deadline(&self) -> Nanos {
        let ahead = self.deadlines().into_iter().map(|deadline| deadline.earliest);
        let next = ahead.filter(|&time| self.now < time && time < END_OF_TIME).min();
        next.map_or(0, |time| time - self.now)
    }

    fn end_of_doubt(&self) -> Option<Nanos> {
        let in_doubt = |time: &Deadline| (time.earliest..time.latest).contains(&self.now);
        self.deadlines().into_iter().find(in_doubt).map(|deadline| deadline.latest)
    }

    /// True if the clock has stopped where a deadline may or may not have passed.
    pub fn is_in_doubt(&self) -> bool {
        self.end_of_doubt().is_some()
    }

    /// Moves at least `span` ahead, and returns how far.
    pub fn advance(&mut self, span: Nanos) -> Nanos {
        let before = self.now;
        self.now = END_OF_TIME.min(before + span);
        while let Some(end) = self.end_of_doubt().filter(|_| self.now < END_OF_TIME) {
            self.now = end.min(END_OF_TIME);
        }
        self.now - before
    }

    pub fn value(&self, key: Key) -> Option<&Stored> {
        self.slots.get(&key)?.value.as_ref()
    }

    pub fn fresh(&self, key: Key) -> Option<u32> {
        self.value(key).filter(|value| value.is_fresh(self.now)).map(|value| value.id)
    }

    pub fn is_servable(&self, key: Key) -> bool {
        self.value(key).is_some_and(|value| !value.is_gone(self.now))
    }

    pub fn weight(&self) -> u64 {
        self.slots.values().flat_map(|slot| &slot.value).map(|value| value.weight).sum()
    }

    pub fn get(&mut self, key: Key) -> Option<u32> {
        self.fresh(key).inspect(|_| self.touch(key))
    }

    fn touch(&mut self, key: Key) {
        let idle_at = self.idle_at();
        self.slots.get_mut(&key).unwrap().value.as_mut().unwrap().idle_at = idle_at;
    }

    fn idle_at(&self) -> Nanos {
        self.now + self.setup.idle.map_or(FOREVER, Span::nanos)
    }

    /// Forgets all about the key, which supersedes its load.
    pub fn remove(&mut self, key: Key, cause: RemovalCause) {
        if let Some(value) = self.slots.remove(&key).and_then(|slot| slot.value) {
            let cause = if value.is_gone(self.now) { RemovalCause::Expired } else { cause };
            self.departures.push((value.id, cause));
        }
    }

    pub fn insert(&mut self, key: Key, value: &Value, terms: Terms) {
        if terms.is_absent() {
            return self.remove(key, RemovalCause::Invalidated);
        }
        for &load in self.slots.get(&key).into_iter().flat_map(|slot| &slot.loads) {
            self.loads[load].outcome = Some(None);
        }
        self.store(key, value, terms, false);
    }

    pub fn fresh_entry(&self, key: Key) -> Option<Stored> {
        self.fresh(key).and(self.value(key)).copied()
    }

    /// Stores a value on the terms of the `old` one.
    pub fn update(&mut self, key: Key, old: Option<Stored>, value: &Value, keeps_deadline: bool) {
        let terms = old.map_or_else(Terms::default, |old| old.terms);
        let lasting = Terms::with_ttl(Span::FOREVER).added_to(terms);
        self.insert(key, value, if keeps_deadline && old.is_some() { lasting } else { terms });
        let new = self.slots.get_mut(&key).and_then(|slot| slot.value.as_mut());
        if let Some((new, old)) = new.zip(old).filter(|_| keeps_deadline) {
            let Stored { refresh_at, expires, stale_until, gone_at, .. } = old;
            *new = Stored { terms, refresh_at, expires, stale_until, gone_at, ..*new };
        }
    }

    fn weight_of(&self, value: &Value) -> u64 {
        if self.setup.weighted { value.weight.max(1).into() } else { 1 }
    }

    fn can_hold(&self, value: &Value, terms: Terms) -> bool {
        self.weight_of(value) <= self.capacity && !self.is_never_served(value, terms)
    }

    fn is_never_served(&self, value: &Value, terms: Terms) -> bool {
        let setup = self.setup;
        let spans = [
            terms.ttl.or(setup.ttl_of(value)).unwrap_or(setup.ttl),
            terms.revalidate.unwrap_or(setup.revalidate),
            terms.if_error.unwrap_or(setup.if_error),
        ];
        spans.iter().all(|span| span.nanos() == 0) || self.idle_at() == self.now
    }

    fn store(&mut self, key: Key, value: &Value, terms: Terms, was_loaded: bool) {
        self.remove(key, RemovalCause::Replaced);
        let (setup, weight) = (self.setup, self.weight_of(value));
        if terms.is_transient() {
            return;
        }
        if self.is_never_served(value, terms) {
            return self.departures.push((value.id, RemovalCause::Expired));
        }
        if weight > self.capacity {
            return self.departures.push((value.id, RemovalCause::Evicted));
        }

        let own_ttl = terms.ttl.or(setup.ttl_of(value));
        let ttl = own_ttl.unwrap_or(setup.ttl).nanos();
        let jitter = setup.jitter.unwrap_or(Share::Zero).of(ttl);
        let (shortest, longest) = (ttl - jitter, ttl + if own_ttl.is_some() { 0 } else { jitter });
        let lead = if setup.early_refresh && was_loaded {
            shortest / 2
        } else {
            setup.refresh_ahead.of(shortest)
        };
        let refresh_after = Deadline {
            earliest: shortest - lead,
            latest: longest - setup.refresh_ahead.of(longest),
        };
        let expires = Deadline { earliest: shortest, latest: longest }.plus(self.now);
        let revalidate = terms.revalidate.unwrap_or(setup.revalidate).nanos();
        let if_error = terms.if_error.unwrap_or(setup.if_error).nanos();
        let stored = Stored {
            id: value.id,
            weight,
            terms,
            refresh_at: refresh_after.plus(self.now),
            expires,
            stale_until: expires.plus(revalidate),
            gone_at: expires.plus(revalidate.max(if_error)),
            windows: [revalidate, if_error],
            idle_at: self.idle_at(),
            is_marked_stale: false,
            is_marked_due: false,
        };
        self.slots.insert(key, Slot { value: Some(stored), ..Slot::default() });
    }

    fn forget_empty_slots(&mut self) {
        self.slots.retain(|_, slot| {
            slot.value.is_some() || !slot.loads.is_empty() || !slot.setbacks.is_empty()
        });
    }

    fn mark_loads(&mut self, key: Key, mark: Mark) {
        for &load in self.slots.get(&key).into_iter().flat_map(|slot| &slot.loads) {
            let old = &mut self.loads[load].mark;
            if mark > *old && !matches!((*old, mark), (Mark::Stale(_), Mark::Stale(_))) {
                *old = mark;
            }
        }
    }

    fn mark(&mut self, key: Key, mark: Mark) {
        self.mark_loads(key, mark);
        if let Some(value) = self.slots.get_mut(&key).and_then(|slot| slot.value.as_mut()) {
            value.mark(mark);
        }
    }

    pub fn void_loads(&mut self, key: Key) {
        self.mark_loads(key, Mark::Void);
    }

    pub fn mark_stale(&mut self, key: Key) {
        self.mark(key, Mark::Stale(self.now));
    }

    fn mark_due(&mut self, key: Key) {
        self.mark(key, Mark::Due);
        self.slots.entry(key).or_default().setbacks = Setbacks::default();
        self.forget_empty_slots();
    }

    /// Whether the key has no load, nothing to serve and nothing to remember.
    pub fn is_spent(&self, key: Key) -> bool {
        let is_spent = |slot: &Slot| slot.loads.is_empty() && slot.is_spent(self.now, self.setup);
        self.slots.get(&key).is_some_and(is_spent)
    }

    /// Whether a spent key was not yet spent when a writer may last have searched for such keys.
    pub fn has_just_expired(&self, key: Key) -> bool {
        let searched_at = self.now.checked_sub(MILLISECOND);
        let was_spent = |slot: &Slot| searched_at.is_some_and(|at| slot.is_spent(at, self.setup));
        !self.slots.get(&key).is_some_and(was_spent)
    }

    pub fn sweep(&mut self) {
        let over = self.slots.keys().copied().filter(|key| self.is_spent(*key));
        for key in over.collect::<Vec<_>>() {
            self.remove(key, RemovalCause::Expired);
        }
    }
}
