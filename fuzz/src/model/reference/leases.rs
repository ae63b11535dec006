//! Who gets a key's lease, how it ends, and what the key remembers of that.

use arbitrary::Arbitrary;
use herdless::RemovalCause;

use super::{Deadline, Reference};
use crate::model::setup::{FOREVER, MILLISECOND, Nanos, Setup, Terms};
use crate::{Key, Value};

/// So many setbacks of one kind in a row, and the end of the pause after the last.
#[derive(Clone, Copy)]
struct Streak {
    count: u32,
    until: Deadline,
}

#[derive(Default)]
pub struct Setbacks {
    /// With the last error.
    failures: Option<(Streak, u32)>,
    abandonments: Option<Streak>,
    /// A claim before its end goes on with the doubled lease.
    takeovers: Option<Streak>,
}

impl Setbacks {
    fn pauses(&self) -> impl Iterator<Item = Streak> {
        self.failures.map(|(streak, _)| streak).into_iter().chain(self.abandonments)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.pauses().chain(self.takeovers).next().is_none()
    }

    pub(super) fn deadlines(&self, setup: Setup) -> impl Iterator<Item = Deadline> {
        let [_, longest] = setup.backoff();
        let pauses = self.pauses().flat_map(move |pause| [pause.until, pause.until.plus(longest)]);
        pauses.chain(self.takeovers.map(|takeovers| takeovers.until))
    }

    pub(super) fn are_forgotten(&self, now: Nanos, setup: Setup) -> bool {
        self.deadlines(setup).all(|deadline| deadline.earliest <= now)
    }
}

pub struct Load {
    key: Key,
    pub lease_end: Nanos,
    takeovers: u32,
    /// Those of the value that the claim found.
    pub previous_terms: Terms,
    /// How many tag invalidations there had been when it began.
    tags_invalidated: usize,
    has_had_waiters: bool,
    /// What its waiters get, once it has ended.
    pub(super) outcome: Option<Option<u32>>,
    /// One of its value's tags was invalidated while it ran.
    is_outdated: bool,
}

impl Load {
    /// For a waiter that came after so many tag invalidations.
    pub fn outcome_for(&self, tags_invalidated: usize) -> Option<Option<u32>> {
        let may_take = !self.is_outdated || tags_invalidated == self.tags_invalidated;
        self.outcome.map(|value| value.filter(|_| may_take))
    }
}

#[derive(Arbitrary, Clone, Copy, Debug, PartialEq)]
pub enum Accept {
    Stale,
    Fresh,
    Reloaded,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Claimant {
    Manual,
    Call,
    /// A call whose loader cannot fail.
    CertainCall,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Fresh(u32),
    Stale(u32),
    Lead {
        load: usize,
        previous: Option<u32>,
    },
    Follow {
        load: usize,
    },
    BackOff {
        error: u32,
    },
    /// The key's loads were abandoned too often. A call that waits for that is given up.
    Paused,
}

impl Reference {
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

    /// The key's load, if its lease has not run out.
    fn running(&self, key: Key) -> Option<usize> {
        self.slots.get(&key)?.lease.filter(|&load| self.now < self.loads[load].lease_end)
    }

    fn follow(&mut self, load: usize) -> Verdict {
        self.loads[load].has_had_waiters = true;
        Verdict::Follow { load }
    }

    pub fn claim(&mut self, key: Key, accept: Accept, claimant: Claimant) -> Verdict {
        if accept == Accept::Reloaded {
            self.mark_due(key);
        }
        let (now, running) = (self.now, self.running(key));
        let slot = &*self.slots.entry(key).or_default();
        let will_do = slot.value.as_ref().is_some_and(|value| match accept {
            Accept::Stale => value.is_before(value.stale_until, now),
            Accept::Fresh => value.is_fresh(now),
            Accept::Reloaded => false,
        });
        let is_due = slot.value.as_ref().is_none_or(|value| {
            value.is_marked_due || !value.is_fresh(now) || !value.is_before(value.refresh_at, now)
        });
        let previous = slot.value.as_ref().map(|value| value.id);
        let is_outage = slot.setbacks.pauses().any(|streak| streak.count > 1);
        let lasts = |streak: &Streak| now < streak.until.earliest;
        let error = slot.setbacks.failures.filter(|(streak, _)| lasts(streak)).map(|last| last.1);
        let is_abandoned = slot.setbacks.abandonments.as_ref().is_some_and(lasts);
        let is_paused = slot.lease.is_none() && (error.is_some() || is_abandoned);

        if will_do && (!is_due || running.is_some()) {
            return self.serve(key);
        }
        if (is_paused || running.is_some() && is_outage)
            && let Some(served) = self.fall_back(key, accept)
        {
            return served;
        }
        match (running, error) {
            (Some(load), _) => self.follow(load),
            (_, Some(error)) if is_paused && claimant != Claimant::CertainCall => {
                Verdict::BackOff { error }
            }
            _ if is_abandoned && claimant != Claimant::Manual => {
                let load = self.lease(key);
                self.release(load);
                Verdict::Paused
            }
            _ if is_abandoned && is_paused => Verdict::Paused,
            _ => {
                if will_do {
                    self.touch(key);
                }
                self.loads_begun += 1;
                Verdict::Lead { load: self.lease(key), previous }
            }
        }
    }

    /// `None` if the update has to wait for a load.
    pub fn claim_for_update(&mut self, key: Key) -> Option<usize> {
        if let Some(load) = self.running(key) {
            self.follow(load);
            return None;
        }
        self.get(key);
        Some(self.lease(key))
    }

    fn lease(&mut self, key: Key) -> usize {
        let (now, load) = (self.now, self.loads.len());
        let slot = self.slots.entry(key).or_default();
        let takeovers = if let Some(holder) = slot.lease.replace(load) {
            self.loads[holder].outcome = Some(None);
            self.loads[holder].takeovers + 1
        } else {
            if slot.is_spent(now, self.setup) {
                slot.setbacks = Setbacks::default();
            }
            let lasting = slot.setbacks.takeovers.filter(|streak| now < streak.until.earliest);
            lasting.map_or(0, |streak| streak.count)
        };
        let previous_terms = slot.value.map_or_else(Terms::default, |value| value.terms);
        self.loads.push(Load {
            key,
            lease_end: self.lease_end(takeovers),
            takeovers,
            previous_terms,
            tags_invalidated: self.invalidated_tags.len(),
            has_had_waiters: false,
            outcome: None,
            is_outdated: false,
        });
        load
    }

    fn lease_end(&self, takeovers: u32) -> Nanos {
        self.now + doubled(self.setup.lease.nanos().max(MILLISECOND), takeovers)
    }

    pub fn is_valid(&self, load: usize) -> bool {
        self.slots.get(&self.loads[load].key).is_some_and(|slot| slot.lease == Some(load))
    }

    /// Whether one of these tags has been invalidated since the load began.
    pub fn is_outdated(&self, load: usize, terms: Terms) -> bool {
        let since = &self.invalidated_tags[self.loads[load].tags_invalidated..];
        !terms.is_absent() && since.iter().any(|&tag| terms.tags[tag])
    }

    /// `Some` while the lease is valid.
    fn setbacks(&mut self, load: usize) -> Option<&mut Setbacks> {
        let slot = self.slots.get_mut(&self.loads[load].key)?;
        (slot.lease == Some(load)).then_some(&mut slot.setbacks)
    }

    pub fn renew(&mut self, load: usize) -> bool {
        if self.is_valid(load) {
            self.loads[load].lease_end = self.lease_end(self.loads[load].takeovers);
        }
        self.is_valid(load)
    }

    pub fn publish(&mut self, load: usize, value: &Value, terms: Terms) -> bool {
        let (key, is_outdated) = (self.loads[load].key, self.is_outdated(load, terms));
        self.loads[load].outcome.get_or_insert((!terms.is_absent()).then_some(value.id));
        self.loads[load].is_outdated = is_outdated;
        if is_outdated || !self.is_valid(load) {
            self.release(load);
            return false;
        }
        if terms.is_absent() {
            self.remove(key, RemovalCause::Invalidated);
            return true;
        }
        let is_unchanged = self.value(key).is_some_and(|old| old.id == value.id);
        if is_unchanged && !terms.is_transient() {
            self.slots.remove(&key);
        }
        self.store(key, value, terms, true);
        true
    }

    /// Leaves the key as the claim found it, but for the count of takeovers.
    pub fn release(&mut self, load: usize) {
        let count = self.loads[load].takeovers;
        let until = Deadline::exactly(self.lease_end(count));
        if let Some(setbacks) = self.setbacks(load).filter(|_| count > 0) {
            setbacks.takeovers = Some(Streak { count, until });
        }
        self.end(load);
    }

    /// A lease that is dropped. That counts against the key only if somebody waited for it.
    pub fn abandon(&mut self, load: usize) {
        let (now, setup, counts) = (self.now, self.setup, self.loads[load].has_had_waiters);
        if let Some(setbacks) = self.setbacks(load).filter(|_| counts) {
            setbacks.abandonments = lengthened(setbacks.abandonments, now, setup);
        }
        self.release(load);
    }

    pub fn fail(&mut self, load: usize, error: u32) {
        let (now, setup) = (self.now, self.setup);
        if let Some(setbacks) = self.setbacks(load) {
            let streak = lengthened(setbacks.failures.map(|(streak, _)| streak), now, setup);
            let failures = streak.map(|streak| (streak, error));
            *setbacks = Setbacks { failures, ..Setbacks::default() };
        }
        self.end(load);
    }

    fn end(&mut self, load: usize) {
        self.loads[load].outcome.get_or_insert(None);
        if self.is_valid(load) {
            self.end_lease(self.loads[load].key);
        }
    }
}

/// `None` if backoff is off.
fn lengthened(streak: Option<Streak>, now: Nanos, setup: Setup) -> Option<Streak> {
    let [first, longest] = setup.backoff();
    let count = streak.map_or(1, |streak| streak.count + 1);
    let pause = if count < 2 { 0 } else { doubled(first, count - 2).min(longest) };
    let until = Deadline { earliest: pause - pause / 4, latest: pause }.plus(now);
    (first > 0).then_some(Streak { count, until })
}

fn doubled(span: Nanos, times: u32) -> Nanos {
    (0..times).fold(span, |span, _| FOREVER.min(span * 2))
}
