//! What a lease's holder can do. Each step first finds the word that names its
//! flight; if there is none, the load has been superseded.

use std::ptr;

use super::counters::Count;
use super::evict::{LockMode, prefetch_for_admission};
use super::tags::stamp_tags;
use super::write::{WriteAttempt, access_after_load};
use super::{Engine, Reader, RemovalCause, Writer, find};
use crate::policy::Access;
use crate::raw::entry::{Live, State};
use crate::raw::reclaim::pin;
use crate::raw::table::{Absence, Found, QuickLookup};
use crate::runtime::time::Nanos;
use crate::value::flight::{Fault, Flight, Grant, History};
use crate::value::history::Streak;
use crate::value::item::StoreMode;
use crate::value::lifetime::Overrides;

/// The holder keeps `flight` allocated, so its address cannot have been reused.
#[inline(always)]
fn names<K, V>(live: Live<'_, K, V>, flight: &Flight<V>) -> bool {
    matches!(live.state(), State::Loading(named) if ptr::eq(named, flight))
}

#[inline(never)]
pub(super) fn leased<'g, K, V>(
    reader: Reader<'g, K, V>,
    hash: u32,
    flight: &Flight<V>,
) -> Option<Found<'g, K, V>> {
    reader.find(hash, |live| names(live, flight))
}

/// As `leased`, with the likeliest slot tried in line.
#[inline(always)]
fn leased_at_once<'g, K, V>(
    reader: Reader<'g, K, V>,
    hash: u32,
    flight: &Flight<V>,
) -> Option<Found<'g, K, V>> {
    match reader.quick_lookup(hash) {
        QuickLookup::Candidate(likely)
            if let Some(found) = likely.resolve()
                && names(found.live(), flight) =>
        {
            Some(found)
        }
        _ => leased(reader, hash, flight),
    }
}

/// A loaded value, and what is known of its load.
pub(crate) struct Publication<V> {
    pub value: V,
    pub overrides: Overrides,
    pub mode: StoreMode,
    pub load_time: Nanos,
    /// The tag generation when the loader began.
    pub tag_generation: u64,
    /// Whether a caller is given the value. A refresh that nobody waits for is no use of the key.
    pub is_use: bool,
}

impl<K, V> Engine<K, V> {
    /// The usual end of a key's first load: a value on the cache's own terms goes into its
    /// placeholder. Gives it back if that will not do, for [`publish`](Self::publish).
    #[inline(always)]
    pub fn publish_in_place(&self, hash: u32, flight: &Flight<V>, value: V) -> Result<(), V> {
        let (Some(plain), true) = (&self.plain, self.publishes_in_place) else { return Err(value) };
        let stamp = plain.stamp(self.clock.now(), hash);
        if !self.can_hold(&stamp) {
            return Err(value);
        }
        self.table.write(
            #[inline(always)]
            |writer| {
                let Some(found) = leased_at_once(*writer, hash, flight) else { return Err(value) };
                let mut locked = writer.lock(hash);
                prefetch_for_admission(*writer, &mut locked, hash);
                let access = Access::new(locked.extra().policy.era());
                found.entry().set_access(access.0);
                locked.fill(found, value, stamp.until, stamp.gone_at)?;
                self.add_to_policy(writer, locked, found.entry(), 1, LockMode::Wait);
                Ok(())
            },
        )
    }

    /// The usual end of a refresh: one plain entry takes the place of another, so the budget does
    /// not have to know. Gives the pair back if that will not do, for [`publish`](Self::publish).
    #[inline(always)]
    pub fn publish_over_plain(
        &self,
        hash: u32,
        flight: &Flight<V>,
        pair: (K, V),
        is_use: bool,
    ) -> Result<(), (K, V)> {
        let (Some(plain), true) = (&self.plain, self.publishes_in_place) else { return Err(pair) };
        let stamp = plain.stamp(self.clock.now(), hash);
        self.table.write(
            #[inline(always)]
            |writer| {
                let is_plain = |found: &Found<'_, K, V>| {
                    !found.is_placeholder() && found.entry().detail().is_none()
                };
                let Some(found) = leased_at_once(*writer, hash, flight).filter(is_plain) else {
                    return Err(pair);
                };
                writer.replace(found, pair, &stamp, access_after_load(found, is_use))?;
                // A sweep passes over a key that is loading, so have it look again.
                writer.ends_sooner(hash, stamp.gone_at);
                self.announce_removal(writer, found, RemovalCause::Replaced);
                Ok(())
            },
        )
    }

    /// Stores a load's result. Returns whether it did, and the last tag generation whose
    /// callers may take the value.
    #[inline(never)]
    pub fn publish(
        &self,
        hash: u32,
        flight: &Flight<V>,
        key: K,
        new: Publication<V>,
    ) -> (bool, u64) {
        let mut stamp = self.stamp_for(hash, &key, &new.value, new.overrides, new.load_time);
        if !new.is_use && self.settings.expiry.idle.is_some() {
            let last_used = leased(self.table.read(&pin()), hash, flight)
                .and_then(|old| old.entry().last_used());
            last_used.inspect(|&at| self.settings.expiry.keep_last_use(&mut stamp, at));
        }
        let (mut pair, mut attempt) = ((key, new.value), WriteAttempt::new(hash, new.mode));
        attempt.is_use = new.is_use;
        let is_outdated = || {
            stamp_tags(&stamp)
                .is_some_and(|tags| self.tags.invalidated_since(tags, new.tag_generation))
        };
        // Indexed first: either an invalidation finds this load there, or the load finds it below.
        self.index_tags(&stamp, flight.id, &mut attempt);
        let is_stored = if is_outdated() {
            self.release(hash, flight);
            false
        } else {
            self.table.write(|writer| {
                while let Some(found) = leased(*writer, hash, flight) {
                    match self.store(writer, Some(found), pair, &stamp, &mut attempt) {
                        Ok(()) => return true,
                        Err(back) => pair = back,
                    }
                }
                self.drop_after_write(writer, pair);
                false
            })
        };
        if !is_stored {
            self.counters.bump(Count::Superseded);
        }
        // Asked again now that nobody can join, for those who joined after an invalidation.
        (is_stored, if is_outdated() { new.tag_generation } else { u64::MAX })
    }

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

    /// As `make_stale_or_remove`, and counts a placeholder that now stays for its retry state. False on a race.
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

    /// Ends a lease whose load found that the key has no value. False if it was superseded.
    pub fn publish_absence(&self, hash: u32, flight: &Flight<V>) -> bool {
        self.table.write(|writer| {
            while let Some(found) = leased(*writer, hash, flight) {
                if self.discard(writer, found, RemovalCause::Invalidated).is_ok() {
                    return true;
                }
            }
            false
        })
    }

    /// Starts the lease's time anew, and adds `extra`. False if it was superseded.
    pub fn renew(&self, hash: u32, flight: &Flight<V>, extra: Nanos) -> bool {
        leased(self.table.read(&pin()), hash, flight).is_some()
            && flight.renew(self.lease_end(flight.takeovers) + extra, false)
    }
}
