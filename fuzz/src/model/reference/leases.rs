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
}

impl Setbacks {
    fn pauses(&self) -> impl Iterator<Item = Streak> {
        self.failures.map(|(streak, _)| streak).into_iter().chain(self.abandonments)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.pauses().next().is_none()
    }

    pub(super) fn deadlines(&self, setup: Setup) -> impl Iterator<Item = Deadline> {
        let [_, longest] = setup.backoff();
        self.pauses().flat_map(move |pause| [pause.until, pause.until.plus(longest)])
    }

    pub(super) fn are_forgotten(&self, now: Nanos, setup: Setup) -> bool {
        self.deadlines(setup).all(|deadline| deadline.earliest <= now)
    }
}

/// What has been asked of a key since a load began, least first.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Mark {
    None,
    Due,
    Stale(Nanos),
    Void,
}

pub struct Load {
    key: Key,
    pub lease_end: Nanos,
    takeovers: u32,
    pub(super) mark: Mark,
    is_taken_over: bool,
    is_update: bool,
    /// Those of the value that the claim found.
    pub previous_terms: Terms,
    /// How many tag invalidations there had been when it began.
    tags_invalidated: usize,
    has_had_waiters: bool,
    /// What its waiters get, once it has ended.
    pub(super) outcome: Option<Option<u32>>,
    /// `Some` if one of that value's tags was invalidated after so many others, while it loaded.
    good_through: Option<usize>,
}

impl Load {
    /// For a waiter that came after so many tag invalidations.
    pub fn outcome_for(&self, tags_invalidated: usize) -> Option<Option<u32>> {
        let may_take = self.good_through.is_none_or(|last| tags_invalidated <= last);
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
        leader: usize,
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

    /// The key's loads that a caller may take a result from, with the one that has the lease last.
    pub fn joinable(&self, key: Key) -> Vec<usize> {
        let mut loads = self.slots.get(&key).map_or(Vec::new(), |slot| slot.loads.clone());
        loads.retain(|&load| self.loads[load].mark <= Mark::Due);
        loads.sort_by_key(|&load| !self.loads[load].is_taken_over);
        loads
    }

    fn leader(&self, key: Key, tolerated: Mark) -> Option<usize> {
        let leads = |load: &Load| load.mark <= tolerated && !load.is_taken_over;
        self.slots.get(&key)?.loads.iter().copied().rfind(|&load| leads(&self.loads[load]))
    }

    /// The leader, if its lease has not run out.
    fn running(&self, key: Key, tolerated: Mark) -> Option<usize> {
        self.leader(key, tolerated).filter(|&load| self.now < self.loads[load].lease_end)
    }

    pub fn claim(&mut self, key: Key, accept: Accept, claimant: Claimant) -> Verdict {
        if accept == Accept::Reloaded {
            self.mark_due(key);
        }
        let tolerated = if accept == Accept::Reloaded { Mark::None } else { Mark::Due };
        let (now, running) = (self.now, self.running(key, tolerated));
        let is_refreshing = self.running(key, Mark::None).is_some();
        let slot = &*self.slots.entry(key).or_default();
        let will_do = slot.value.as_ref().is_some_and(|value| match accept {
            Accept::Stale => value.is_before(value.stale_until, now),
            Accept::Fresh => value.is_fresh(now),
            Accept::Reloaded => false,
        });
        let is_due = slot.value.as_ref().is_none_or(|value| {
            value.is_marked_due || !value.is_fresh(now) || !value.is_before(value.refresh_at, now)
        });
        let previous = slot.value.filter(|value| !value.is_withdrawn()).map(|value| value.id);
        let is_outage = slot.setbacks.pauses().any(|streak| streak.count > 1);
        let lasts = |streak: &Streak| now < streak.until.earliest;
        let error = slot.setbacks.failures.filter(|(streak, _)| lasts(streak)).map(|last| last.1);
        let is_abandoned = slot.setbacks.abandonments.as_ref().is_some_and(lasts);
        let is_paused = error.is_some() || is_abandoned;

        if will_do && (!is_due || is_refreshing || is_paused) {
            return self.serve(key);
        }
        let running = running.filter(|_| !will_do);
        if (if running.is_some() { is_outage } else { is_paused })
            && let Some(served) = self.fall_back(key, accept)
        {
            return served;
        }
        match (running, error) {
            (Some(leader), _) => {
                for load in self.joinable(key) {
                    self.loads[load].has_had_waiters = true;
                }
                Verdict::Follow { leader }
            }
            (_, Some(error)) if claimant != Claimant::CertainCall => Verdict::BackOff { error },
            _ if is_abandoned && claimant != Claimant::Manual => {
                let load = self.lease(key, tolerated, false);
                self.release(load);
                Verdict::Paused
            }
            _ if is_abandoned => Verdict::Paused,
            _ => {
                if will_do {
                    self.touch(key);
                }
                self.loads_begun += 1;
                let load = self.lease(key, if will_do { Mark::None } else { tolerated }, false);
                Verdict::Lead { load, previous }
            }
        }
    }

    /// `None` if the update has to wait for a load.
    pub fn claim_for_update(&mut self, key: Key) -> Option<usize> {
        if let Some(load) = self.running(key, Mark::Due) {
            self.loads[load].has_had_waiters = true;
            return None;
        }
        self.get(key);
        Some(self.lease(key, Mark::Due, true))
    }

    fn lease(&mut self, key: Key, tolerated: Mark, is_update: bool) -> usize {
        if let Some(overdue) = self.leader(key, tolerated) {
            self.loads[overdue].is_taken_over = true;
        }
        let (now, load) = (self.now, self.loads.len());
        let slot = self.slots.entry(key).or_default();
        if slot.loads.is_empty() && slot.is_spent(now, self.setup) {
            slot.setbacks = Setbacks::default();
        }
        let last = slot.loads.last().map(|&last| &self.loads[last]);
        let takeovers = last.filter(|last| last.is_taken_over).map_or(0, |last| last.takeovers + 1);
        slot.loads.push(load);
        let previous_terms = slot.value.map_or_else(Terms::default, |value| value.terms);
        self.loads.push(Load {
            key,
            lease_end: self.lease_end(takeovers),
            takeovers,
            mark: Mark::None,
            is_taken_over: false,
            is_update,
            previous_terms,
            tags_invalidated: self.invalidated_tags.len(),
            has_had_waiters: false,
            outcome: None,
            good_through: None,
        });
        load
    }

    fn lease_end(&self, takeovers: u32) -> Nanos {
        self.now + doubled(self.setup.lease.nanos().max(MILLISECOND), takeovers)
    }

    fn is_running(&self, load: usize) -> bool {
        self.slots.get(&self.loads[load].key).is_some_and(|slot| slot.loads.contains(&load))
    }

    pub fn may_update(&self, load: usize) -> bool {
        self.leader(self.loads[load].key, Mark::None) == Some(load)
    }

    /// Whether one of these tags has been invalidated since the load began.
    pub fn is_outdated(&self, load: usize, terms: Terms) -> bool {
        let since = &self.invalidated_tags[self.loads[load].tags_invalidated..];
        !terms.is_absent() && since.iter().any(|&tag| terms.tags[tag])
    }

    /// `Some` while the key knows of the load.
    fn setbacks(&mut self, load: usize) -> Option<&mut Setbacks> {
        let slot = self.slots.get_mut(&self.loads[load].key)?;
        slot.loads.contains(&load).then_some(&mut slot.setbacks)
    }

    pub fn renew(&mut self, load: usize) -> bool {
        let Load { mark, is_taken_over, takeovers, .. } = self.loads[load];
        let is_valid = self.is_running(load) && mark <= Mark::Due && !is_taken_over;
        if is_valid {
            self.loads[load].lease_end = self.lease_end(takeovers);
        }
        is_valid
    }

    pub fn publish(&mut self, load: usize, value: &Value, terms: Terms) -> bool {
        let Load { key, mark, tags_invalidated, .. } = self.loads[load];
        let (is_outdated, answer) =
            (self.is_outdated(load, terms), (!terms.is_absent()).then_some(value.id));
        self.loads[load].outcome.get_or_insert(answer);
        if is_outdated || mark == Mark::Void || !self.is_running(load) {
            self.loads[load].good_through = is_outdated.then_some(tags_invalidated);
            // An answer that is not stored still shows that the key's loads work.
            if let Some(setbacks) = self.setbacks(load).filter(|_| !terms.is_absent()) {
                *setbacks = Setbacks::default();
            }
            self.release(load);
            return false;
        }
        let running = self.slots[&key].loads.iter().copied().filter(|&other| other != load);
        let (earlier, later): (Vec<_>, Vec<_>) = running.partition(|&other| other < load);
        earlier.into_iter().for_each(|ended| _ = self.loads[ended].outcome.get_or_insert(answer));
        for &later in &later {
            if self.loads[later].is_update {
                self.loads[later].mark = Mark::Void;
            }
        }
        let is_kept = !terms.is_absent() && !terms.is_transient() && self.can_hold(value, terms);
        if !is_kept && !later.is_empty() {
            // The later loads need the entry, so its value stays there, unserved.
            let slot = self.slots.get_mut(&key).unwrap();
            slot.value.iter_mut().for_each(|value| value.withdraw());
            (slot.loads, slot.setbacks) = (later, Setbacks::default());
            return true;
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
        if let Some(slot) = self.slots.get_mut(&key) {
            slot.value.iter_mut().for_each(|value| value.mark(mark));
            slot.loads = later;
        }
        true
    }

    /// Ends a load that brought no answer.
    pub fn release(&mut self, load: usize) {
        self.loads[load].outcome.get_or_insert(None);
        self.slots.values_mut().for_each(|slot| slot.loads.retain(|&other| other != load));
        self.forget_empty_slots();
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
        self.release(load);
    }
}

/// `None` if backoff is off.
fn lengthened(streak: Option<Streak>, now: Nanos, setup: Setup) -> Option<Streak> {
    let [first, longest] = setup.backoff();
    // Loads that ran side by side count as one.
    if streak.is_some_and(|streak| streak.count > 1 && now < streak.until.earliest) {
        return streak;
    }
    let count = streak.map_or(1, |streak| streak.count + 1);
    let pause = if count < 2 { 0 } else { doubled(first, count - 2).min(longest) };
    let until = Deadline { earliest: pause - pause / 4, latest: pause }.plus(now);
    (first > 0).then_some(Streak { count, until })
}

fn doubled(span: Nanos, times: u32) -> Nanos {
    (0..times).fold(span, |span, _| FOREVER.min(span * 2))
}
