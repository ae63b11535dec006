//! The step at the heart of every loading call: look the key up, decide, and serve it or take its
//! lease.

use std::sync::Arc;
use std::time::Duration;

use equivalent::Equivalent;

use super::counters::Count;
use super::decide::{Accept, Decision, Licence, Wish, decide};
use super::grant::Won;
use super::{Engine, LoadKey, find};
use crate::raw::table::Found;
use crate::runtime::time::Nanos;
use crate::value::flight::{Fault, Flight, Work};
use crate::value::item::{Served, Source};
use crate::value::lifetime::Lifetime;

#[allow(clippy::large_enum_variant, reason = "it is never stored, and a box would allocate")]
pub(crate) enum Verdict<V> {
    Serve(Served<V>),
    Lead(Won<V>),
    /// The loads whose result the caller may take. The last has the lease.
    Follow(Vec<Arc<Flight<V>>>),
    /// No load may begin before `until`. Only a manual claim gets this without a fault.
    BackOff {
        fault: Option<Fault>,
        until: Nanos,
    },
    /// The key is remembered to have no value.
    NotFound,
    /// The caller is inside the key's load with this id.
    Recursive(u64),
    /// A question for a caller that has not settled its licence: may it refresh this value?
    Due {
        life: Lifetime,
        /// The key's last load went wrong.
        has_failed: bool,
        /// When the load began that the refresh would take over, if any.
        overdue_since: Option<Nanos>,
    },
    /// Likewise: may it take over a load that began then, and whose lease has run out?
    Overdue(Nanos),
    /// The key has no entry, and the caller did not wish to add one.
    Absent,
}

/// A decision that takes a write. It has the old value's deadlines if that could be served.
struct TakeLease(Option<Lifetime>);

impl<K, V: Clone> Engine<K, V> {
    /// Never waits for a load.
    #[inline]
    pub fn claim<Q: LoadKey<K> + ?Sized>(&self, hash: u32, key: &Q, wish: &mut Wish) -> Verdict<V> {
        // Most callers only read, and must run no destructor.
        if wish.licence != Licence::Granted || wish.work != Work::Loader {
            match find(self.table.read(&self.table.pin()), hash, key)
                .map(|found| self.judge(found, wish))
            {
                Some(Ok(verdict)) => return verdict,
                None if !wish.adds_key => return Verdict::Absent,
                _ => {}
            }
        }
        self.claim_by_writing(hash, key, wish)
    }

    #[inline(never)]
    fn claim_by_writing<Q>(&self, hash: u32, key: &Q, wish: &mut Wish) -> Verdict<V>
    where
        Q: LoadKey<K> + ?Sized,
    {
        self.table.write(|writer| {
            loop {
                let won = match find(*writer, hash, key) {
                    None => self.grant_first(writer, hash, key.to_key(), wish),
                    Some(found) => match self.judge(found, wish) {
                        Ok(verdict) => return verdict,
                        Err(TakeLease(servable)) => self.grant(writer, found, wish, servable),
                    },
                };
                if let Some(won) = won {
                    return Verdict::Lead(won);
                }
            }
        })
    }

    /// Carries out a decision as far as reading goes.
    fn judge(&self, found: Found<'_, K, V>, wish: &mut Wish) -> Result<Verdict<V>, TakeLease> {
        let (now, history) = (self.clock.checked(), self.history(found.live()));
        let life = history.life.map(|life| self.unless_used(found.live(), life));
        if found.is_placeholder() && history.retries.is_some() {
            self.note_error_used(found.entry());
        }

        let began = |load: &Flight<V>| {
            load.lease_end().saturating_sub(self.settings.lease_after(load.takeovers))
        };
        Ok(match decide(&history, life, wish, now, self.backend_terms(), || self.clock.exact()) {
            Decision::Serve(life) => Verdict::Serve(self.serve(found, wish.is_use, &life, now)),
            Decision::Refresh(life, overdue) if wish.licence == Licence::Ask => {
                let has_failed = history.streak() > 0 || overdue.is_some();
                Verdict::Due { life, has_failed, overdue_since: overdue.map(began) }
            }
            Decision::TakeOver(load) if wish.licence == Licence::Ask => {
                Verdict::Overdue(began(load))
            }
            Decision::Refresh(life, _) => return Err(TakeLease(Some(life))),
            Decision::TakeOver(_) | Decision::Load => return Err(TakeLease(None)),
            Decision::LoadApart => Verdict::Lead(self.grant_apart(wish)),
            Decision::NotFound => Verdict::NotFound,
            Decision::Follow => {
                let mut loads = Vec::from_iter(history.loads_up_to(wish.tolerated));
                loads.sort_by_key(|load| !load.is_late);
                Verdict::Follow(loads.into_iter().map(|load| load.flight.clone()).collect())
            }
            Decision::BackOff { fault, until } => Verdict::BackOff { fault: fault.cloned(), until },
            Decision::Recursive(id) => Verdict::Recursive(id),
        })
    }

    /// What the key has now for a caller whose load `has_failed`, or else is late.
    pub fn fall_back<Q>(
        &self,
        hash: u32,
        key: &Q,
        accept: Accept,
        is_use: bool,
        has_failed: bool,
    ) -> Option<Served<V>>
    where
        Q: Equivalent<K> + ?Sized,
    {
        let pin = self.table.pin();
        let found = find(self.table.read(&pin), hash, key)?;
        let now = self.clock.checked();
        let life = self.life(found.live()).filter(|life| accept.in_need(life, now))?;
        let mut served = self.serve(found, is_use, &life, now);
        served.is_fallback |= has_failed && served.source == Source::Stale;
        self.counters.add(Count::Fallbacks, (is_use && served.is_fallback).into());
        Some(served)
    }

    /// The caller counts the read, once for its whole call.
    #[inline]
    pub(super) fn serve(
        &self,
        found: Found<'_, K, V>,
        is_use: bool,
        life: &Lifetime,
        now: Nanos,
    ) -> Served<V> {
        let entry = found.entry();
        if is_use {
            self.note_use(entry);
            self.postpone_idleness(entry);
        }
        Served {
            value: found.value().expect("only a value has deadlines").clone(),
            source: source(life, now),
            age: age(life, now),
            fresh_for: Duration::from_nanos(life.expires.saturating_sub(now.max(life.born))),
            coalesced: false,
            is_fallback: !life.may_revalidate(now),
        }
    }
}

#[inline]
pub(super) fn source(life: &Lifetime, now: Nanos) -> Source {
    if life.is_fresh(now) { Source::Fresh } else { Source::Stale }
}

#[inline]
pub(super) fn age(life: &Lifetime, now: Nanos) -> Duration {
    Duration::from_nanos(now.saturating_sub(life.born))
}
