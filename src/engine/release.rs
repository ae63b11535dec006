//! Ending a load that brought no answer, and what the key remembers of that.

use std::sync::Arc;

use super::Engine;
use super::leased::leased;
use crate::runtime::time::Nanos;
use crate::value::flight::{Fault, Flight, Grant, Work};
use crate::value::history::{History, Load, Streak};

/// Why a load leaves its key.
#[derive(Clone, Copy)]
pub(crate) enum Release<'f> {
    /// For no reason that the key should remember.
    Quietly,
    /// Its answer is not stored, but shows that the key's loads work.
    Answered,
    /// It counts towards the key's backoff.
    Failed(&'f Fault),
    /// As `Failed`, with a pause of exactly this long.
    RetryAfter(&'f Fault, Nanos),
    /// Its loader was given up. From the second time in a row the key pauses.
    Abandoned,
    /// Callers that have a value to take are not to claim the key before then.
    Deferred(Nanos),
}

impl<K, V> Engine<K, V> {
    /// Takes the load out of its key's history, if it is still there.
    pub fn release(&self, hash: u32, flight: &Flight<V>, why: Release<'_>) {
        self.replace_load(hash, flight, None, why);
    }

    /// Counts a load as failed whose loader may yet return. Its waiters have to be told now, so
    /// it goes on as the returned flight.
    pub fn time_out(&self, hash: u32, flight: &Flight<V>) -> Arc<Flight<V>> {
        let Flight { id, takeovers, .. } = *flight;
        let grant = Grant { id, work: Work::Manual, is_queued: false, takeovers, lease_end: 0 };
        let late = Flight::new(None, grant);
        self.replace_load(hash, flight, Some(&late), Release::Failed(&Fault::Timeout));
        late
    }

    fn replace_load(
        &self,
        hash: u32,
        flight: &Flight<V>,
        late: Option<&Arc<Flight<V>>>,
        why: Release<'_>,
    ) {
        let replace = |load: &Load<V>| match load.is(flight) {
            true => late.map(|late| Load { flight: late.clone(), is_late: true, ..*load }),
            false => Some(load.clone()),
        };
        self.table.write(|writer| {
            while let Some(found) = leased(*writer, hash, flight) {
                let history = self.history(found.live());
                let next = history.with_loads(history.loads.iter().filter_map(replace));
                // The takeover has doubled the lease, and one hang is not held against a key twice.
                let is_given_up = late.is_some() || matches!(why, Release::Abandoned);
                let is_taken_over = flight.work == Work::Loader
                    && history.loads.iter().any(|load| load.is(flight) && load.is_late);
                let why = if is_given_up && is_taken_over { Release::Quietly } else { why };
                if self.rewrite(writer, found, self.remembering(next, why)).is_ok() {
                    break;
                }
            }
        });
    }

    fn remembering(&self, history: History<V>, why: Release<'_>) -> History<V> {
        match why {
            Release::Deferred(until) => history.with_retries(|s| s.deferred_until = until),
            Release::Quietly => history,
            Release::Answered => History { retries: None, ..history },
            Release::Failed(_) | Release::Abandoned if self.settings.backoff.is_off() => history,
            Release::Failed(fault) | Release::RetryAfter(fault, _) => {
                history.with_retries(|retries| {
                    retries.failures = self.lengthened(retries.failures);
                    if let Release::RetryAfter(_, pause) = why {
                        let until = self.clock.exact() + pause;
                        retries.failures = Streak { until, since: Nanos::MAX, ..retries.failures };
                    }
                    retries.abandonments = Streak::default();
                    retries.add_fault(fault);
                })
            }
            Release::Abandoned => {
                history.with_retries(|s| s.abandonments = self.lengthened(s.abandonments))
            }
        }
    }

    fn lengthened(&self, streak: Streak) -> Streak {
        let recovered_at = self.backend_terms().recovered_at;
        // Loads that ran side by side count as one.
        if streak.count > 1 && self.clock.exact() < streak.end(recovered_at) {
            return streak;
        }
        // What an outage did is not held against the key.
        let count = if streak.since < recovered_at { 1 } else { streak.count.saturating_add(1) };
        // The first has no pause, and must not seem to have one by a tick that lags.
        let until = match self.settings.backoff.pause(count) {
            0 => self.clock.now(),
            pause => self.clock.exact() + pause,
        };
        Streak { count, until, since: self.clock.now() }
    }
}
