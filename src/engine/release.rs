//! Ending a lease without a value, and what the key remembers of that.

use super::leased::leased;
use super::{Engine, Writer, find};
use crate::raw::entry::State;
use crate::raw::table::{Absence, Found};
use crate::runtime::time::Nanos;
use crate::value::flight::{Fault, Flight, Grant, History};
use crate::value::history::Streak;

impl<K, V> Engine<K, V> {
    /// Ends a lease with a fault that counts towards the key's backoff. False if it was superseded.
    pub fn fail(&self, hash: u32, flight: &Flight<V>, fault: &Fault) -> bool {
        self.release_with(hash, flight, &self.after_failure(&flight.history, fault))
    }

    fn after_failure(&self, history: &History, fault: &Fault) -> History {
        if self.settings.backoff.is_off() {
            return History { life: history.life, retries: None };
        }
        history.with(|retries| {
            retries.failures = self.lengthened(retries.failures);
            retries.add_fault(fault);
            (retries.abandonments, retries.takeovers) = Default::default();
        })
    }

    fn lengthened(&self, streak: Streak) -> Streak {
        let count = streak.count.saturating_add(1);
        // The first has no pause, and must not seem to have one by a tick that lags.
        let until = match self.settings.backoff.pause(count) {
            0 => self.clock.now(),
            pause => self.clock.exact() + pause,
        };
        Streak { count, until }
    }

    /// Counts the failure of a superseded load, unless the key has been stored since or a later
    /// load is running.
    pub fn fail_superseded(&self, hash: u32, mut key: K, fault: &Fault)
    where
        K: Eq,
    {
        let mut absence = Absence::default();
        self.table
            .write(|writer| {
                loop {
                    let Some(found) = find(*writer, hash, &key) else {
                        let lease_end = self.lease_end(0);
                        let grant = Grant {
                            id: 0,
                            is_manual: true,
                            is_queued: false,
                            is_nested: false,
                            takeovers: 0,
                            lease_end,
                        };
                        match self.add_placeholder(writer, hash, key, grant, &mut absence) {
                            Ok(flight) => break Some(flight),
                            Err(back) => key = back,
                        }
                        continue;
                    };
                    let may_count = match found.state() {
                        State::Fresh { .. } => false,
                        State::Stale(_) => true,
                        State::Loading(next) => next.revoke_if_queued(),
                    };
                    let history = self.after_failure(&self.history(found.live()), fault);
                    if !may_count || self.make_stale_and_remember(writer, found, history) {
                        break None;
                    }
                }
            })
            .inspect(|flight| {
                self.fail(hash, flight, fault);
                flight.supersede();
            });
    }

    /// Ends a lease whose loader was given up. From the second time in a row the key pauses.
    pub fn abandon(&self, hash: u32, flight: &Flight<V>) {
        let mut history = self.left_by(flight);
        if !self.settings.backoff.is_off() {
            history = history.with(|s| s.abandonments = self.lengthened(s.abandonments));
        }
        self.release_with(hash, flight, &history);
    }

    /// Ends a lease and leaves the key as the claim found it.
    pub fn release(&self, hash: u32, flight: &Flight<V>) {
        self.release_with(hash, flight, &self.left_by(flight));
    }

    /// As `release`, but callers that have a value to take do not claim the key before `until`.
    pub fn defer(&self, hash: u32, flight: &Flight<V>, until: Nanos) {
        self.release_with(hash, flight, &self.left_by(flight).with(|s| s.deferred_until = until));
    }

    fn left_by(&self, flight: &Flight<V>) -> History {
        match flight.takeovers {
            0 => flight.history.clone(),
            count => flight.history.with(|retries| {
                retries.takeovers = Streak { count, until: self.lease_end(count) };
            }),
        }
    }

    fn release_with(&self, hash: u32, flight: &Flight<V>, history: &History) -> bool {
        self.table.write(|writer| {
            while let Some(found) = leased(*writer, hash, flight) {
                if self.make_stale_and_remember(writer, found, history.clone()) {
                    return true;
                }
            }
            false
        })
    }

    /// As `make_stale_or_remove`, and counts a placeholder that now stays for its retry state.
    /// False on a race.
    fn make_stale_and_remember<'g>(
        &self,
        writer: Writer<'g, K, V>,
        found: Found<'g, K, V>,
        history: History,
    ) -> bool {
        let is_new = found.is_placeholder()
            && history.retries.is_some()
            && self.history(found.live()).retries.is_none();
        let is_done = self.make_stale_or_remove(writer, found, history).is_ok();
        if is_done && is_new {
            self.remember_error(writer, found.entry());
        }
        is_done
    }
}
