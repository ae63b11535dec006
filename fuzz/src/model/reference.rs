//! What the documentation says that a cache does, as a map with no concurrency.
//!
//! It does not choose eviction victims, but is told them. Nor can it know a
//! jittered deadline, only its bounds, so the clock jumps over the time between them.

use std::collections::BTreeMap;

use arbitrary::Arbitrary;
use herdless::RemovalCause;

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
    fn plus(self, span: Nanos) -> Self {
        Self { earliest: self.earliest + span, latest: self.latest + span }
    }
}

pub struct Stored {
    pub id: u32,
    pub weight: u64,
    pub tags: [bool; 2],
    refresh_at: Deadline,
    expires: Deadline,
    stale_until: Deadline,
    gone_at: Deadline,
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
}

struct Failure {
    error: u32,
    in_a_row: u32,
    retry_at: Deadline,
}

#[derive(Default)]
pub struct Slot {
    pub value: Option<Stored>,
    /// The load whose lease is valid.
    pub lease: Option<usize>,
    failure: Option<Failure>,
}

pub struct Load {
    pub key: Key,
    pub lease_end: Nanos,
    takeovers: u32,
    /// What its waiters get, once it has ended.
    pub outcome: Option<Option<u32>>,
}

#[derive(Arbitrary, Clone, Copy, Debug, PartialEq)]
pub enum Accept {
    Stale,
    Fresh,
    Reloaded,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Fresh(u32),
    Stale(u32),
    Lead { load: usize, previous: Option<u32> },
    Follow { load: usize },
    BackOff { error: u32 },
}

pub struct Reference {
    setup: Setup,
    pub now: Nanos,
    pub capacity: u64,
    pub slots: BTreeMap<Key, Slot>,
    pub loads: Vec<Load>,
    /// What the listener is yet to be told.
    pub departures: Vec<(u32, RemovalCause)>,
}

impl Reference {
    pub fn new(setup: Setup) -> Self {
        let (slots, loads, departures) = Default::default();
        Self { setup, now: 0, capacity: setup.capacity.get(), slots, loads, departures }
    }

    fn deadlines(&self) -> Vec<Deadline> {
        let exactly = |time| Deadline { earliest: time, latest: time };
        let mut all = Vec::new();
        for slot in self.slots.values() {
            if let Some(value) = &slot.value {
                all.extend([value.refresh_at, value.expires, value.stale_until, value.gone_at]);
                all.push(exactly(value.idle_at));
            }
            all.extend(slot.lease.map(|load| exactly(self.loads[load].lease_end)));
            if let Some(Failure { retry_at, .. }) = slot.failure {
                all.extend([retry_at, retry_at.plus(self.setup.backoff()[1])]);
            }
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

    /// Forgets all about the key, which fences its load.
    pub fn remove(&mut self, key: Key, cause: RemovalCause) {
        if let Some(value) = self.slots.remove(&key).and_then(|slot| slot.value) {
            let cause = if value.is_gone(self.now) { RemovalCause::Expired } else { cause };
            self.departures.push((value.id, cause));
        }
    }

    pub fn insert(&mut self, key: Key, value: &Value, terms: Terms) {
        if let Some(load) = self.slots.get(&key).and_then(|slot| slot.lease) {
            self.loads[load].outcome = Some(None);
        }
        self.store(key, value, terms, false);
    }

    fn store(&mut self, key: Key, value: &Value, terms: Terms, was_loaded: bool) {
        self.remove(key, RemovalCause::Replaced);
        let setup = self.setup;
        let weight = if setup.weighted { value.weight.max(1).into() } else { 1 };
        if terms.is_transient() {
            return;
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
            tags: terms.tags,
            refresh_at: refresh_after.plus(self.now),
            expires,
            stale_until: expires.plus(revalidate),
            gone_at: expires.plus(revalidate.max(if_error)),
            idle_at: self.idle_at(),
            is_marked_stale: false,
            is_marked_due: false,
        };
        self.slots.insert(key, Slot { value: Some(stored), ..Slot::default() });
    }

    /// Ends the key's lease, and keeps the rest.
    pub fn fence(&mut self, key: Key) {
        self.slots.entry(key).or_default().lease = None;
        self.slots.retain(|_, slot| {
            slot.value.is_some() || slot.lease.is_some() || slot.failure.is_some()
        });
    }

    pub fn mark_stale(&mut self, key: Key) {
        if let Some(value) = &mut self.slots.entry(key).or_default().value {
            value.is_marked_stale = true;
        }
        self.fence(key);
    }

    fn mark_due(&mut self, key: Key) {
        let slot = self.slots.entry(key).or_default();
        slot.failure = None;
        if let Some(value) = &mut slot.value {
            value.is_marked_due = true;
        }
        self.fence(key);
    }

    pub fn sweep(&mut self) {
        let (now, [_, longest]) = (self.now, self.setup.backoff());
        let is_over = |slot: &Slot| {
            slot.lease.is_none()
                && slot.value.as_ref().is_none_or(|value| value.is_gone(now))
                && slot.failure.as_ref().is_none_or(|last| last.retry_at.earliest + longest <= now)
        };
        let over = self.slots.iter().filter(|(_, slot)| is_over(slot)).map(|(key, _)| *key);
        for key in over.collect::<Vec<_>>() {
            self.remove(key, RemovalCause::Expired);
        }
    }

    fn serve(&mut self, key: Key) -> Verdict {
        let stale = Verdict::Stale(self.value(key).unwrap().id);
        let verdict = self.fresh(key).map_or(stale, Verdict::Fresh);
        self.touch(key);
        verdict
    }

    /// What a caller takes in place of an error.
    pub fn fall_back(&mut self, key: Key, accept: Accept) -> Option<Verdict> {
        let will_do = match accept {
            Accept::Stale => self.is_servable(key),
            Accept::Fresh => self.fresh(key).is_some(),
            Accept::Reloaded => false,
        };
        will_do.then(|| self.serve(key))
    }

    pub fn claim(&mut self, key: Key, accept: Accept) -> Verdict {
        if accept == Accept::Reloaded {
            self.mark_due(key);
        }
        let (now, slot) = (self.now, &*self.slots.entry(key).or_default());
        let will_do = slot.value.as_ref().is_some_and(|value| match accept {
            Accept::Stale => value.is_before(value.stale_until, now),
            Accept::Fresh => value.is_fresh(now),
            Accept::Reloaded => false,
        });
        let is_due = slot.value.as_ref().is_none_or(|value| {
            value.is_marked_due || !value.is_fresh(now) || !value.is_before(value.refresh_at, now)
        });
        let previous = slot.value.as_ref().map(|value| value.id);
        let is_outage = slot.failure.as_ref().is_some_and(|failure| failure.in_a_row > 1);
        let pause = slot.failure.as_ref().filter(|failure| now < failure.retry_at.earliest);
        let (holder, error) = (slot.lease, pause.map(|failure| failure.error));

        match (holder, error) {
            _ if will_do && !is_due => self.serve(key),
            (Some(load), _) if now < self.loads[load].lease_end => {
                let served = if will_do || is_outage { self.fall_back(key, accept) } else { None };
                served.unwrap_or(Verdict::Follow { load })
            }
            (None, Some(error)) => {
                self.fall_back(key, accept).unwrap_or(Verdict::BackOff { error })
            }
            _ => {
                let takeovers = holder.map_or(0, |load| {
                    self.loads[load].outcome = Some(None);
                    self.loads[load].takeovers + 1
                });
                if will_do {
                    self.touch(key);
                }
                let (load, lease_end) = (self.loads.len(), self.lease_end(takeovers));
                self.loads.push(Load { key, lease_end, takeovers, outcome: None });
                self.slots.get_mut(&key).unwrap().lease = Some(load);
                Verdict::Lead { load, previous }
            }
        }
    }

    fn lease_end(&self, takeovers: u32) -> Nanos {
        self.now + doubled(self.setup.lease.nanos().max(MILLISECOND), takeovers)
    }

    fn is_valid(&self, load: usize) -> bool {
        self.slots.get(&self.loads[load].key).is_some_and(|slot| slot.lease == Some(load))
    }

    pub fn renew(&mut self, load: usize) -> bool {
        if self.is_valid(load) {
            self.loads[load].lease_end = self.lease_end(self.loads[load].takeovers);
        }
        self.is_valid(load)
    }

    pub fn publish(&mut self, load: usize, value: &Value, terms: Terms) -> bool {
        self.loads[load].outcome.get_or_insert(Some(value.id));
        let (key, is_valid) = (self.loads[load].key, self.is_valid(load));
        if is_valid {
            let is_unchanged = self.value(key).is_some_and(|old| old.id == value.id);
            if is_unchanged && !terms.is_transient() {
                self.slots.remove(&key);
            }
            self.store(key, value, terms, true);
        }
        is_valid
    }

    pub fn release(&mut self, load: usize) {
        self.loads[load].outcome.get_or_insert(None);
        if self.is_valid(load) {
            self.fence(self.loads[load].key);
        }
    }

    pub fn fail(&mut self, load: usize, error: u32) {
        let [first, longest] = self.setup.backoff();
        if self.is_valid(load) && first > 0 {
            let failure = &mut self.slots.get_mut(&self.loads[load].key).unwrap().failure;
            let in_a_row = failure.as_ref().map_or(1, |last| last.in_a_row + 1);
            let pause = if in_a_row < 2 { 0 } else { doubled(first, in_a_row - 2).min(longest) };
            let retry_at = Deadline { earliest: pause - pause / 4, latest: pause }.plus(self.now);
            *failure = Some(Failure { error, in_a_row, retry_at });
        }
        self.release(load);
    }
}

fn doubled(span: Nanos, times: u32) -> Nanos {
    (0..times).fold(span, |span, _| FOREVER.min(span * 2))
}
