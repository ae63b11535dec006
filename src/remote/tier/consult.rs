//! Before a loader runs: take a shared value that is of use, or else compete for the lease.
//!
//! All keys of a call go through each step together, so a bulk call takes as many round trips as
//! one key does.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use super::marks::{MarkIds, Marks};
use super::report::HeldLease;
use super::{Decode, Namespace, deadlines};
use crate::load::tier::{Advice, Need, Round, SharedLease, Staleness};
use crate::remote::Error;
use crate::remote::background::{jittered, poll_pause, sleep};
use crate::remote::envelope::{Deadlines, Envelope, UnixNanos, head, unix_now};
use crate::remote::lease::ServerLease;
use crate::remote::telemetry::Counted;
use crate::remote::transport::{Batch, Op, Pending, Priority, Reply, Request, RequestResult};
use crate::runtime::time::nanos;
use crate::value::item::Item;

/// A key whose value was replaced this often by one of no use counts as busy.
const MAX_ATTEMPTS: usize = 4;

/// However many keys wait for other processes, a cache polls for about 10,000 a second at most.
const PAUSE_FOR_EACH_KEY: Duration = Duration::from_micros(130);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Counts keys in [`Namespace::polling`] for as long as it lives. Relaxed: it is only an estimate.
struct Polling<'a>(&'a AtomicUsize, usize);

impl Drop for Polling<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Ordering::Relaxed);
    }
}

pub(super) struct Wanted {
    pub name: Arc<str>,
    pub hash: u32,
    pub need: Need,
}

/// One key that has no advice yet.
struct KeyInquiry {
    index: usize,
    wanted: Wanted,
    lease: Arc<ServerLease>,
    /// The head of a stored value that is of no use.
    seen: Vec<u8>,
}

pub(super) struct Consultation<V> {
    pub namespace: Arc<Namespace>,
    pub decode: Decode<V>,
    pub round: Round,
}

impl<V> Consultation<V> {
    pub async fn run(self, keys: Vec<Result<Wanted, Error>>) -> Vec<Advice<V>> {
        let (namespace, fleet) = (&*self.namespace, &self.namespace.fleet);
        if self.round.number > 0 {
            self.pause(keys.len()).await;
        }
        namespace.subscription.first_attempt(fleet.transport.timeout).await;

        let mut advice: Vec<_> = keys.iter().map(|_| Advice::Busy).collect();
        let mut attempts = Vec::new();
        for (index, wanted) in keys.into_iter().enumerate() {
            let attempt = wanted.and_then(|wanted| {
                let lease =
                    ServerLease::new(&fleet.transport, wanted.name.clone(), fleet.settings.lease)?;
                Ok(KeyInquiry { index, wanted, lease, seen: Vec::new() })
            });
            match attempt.inspect_err(|error| fleet.transport.note(error)) {
                Ok(attempt) => attempts.push(attempt),
                Err(error) => advice[index] = self.fall_back(&error),
            }
        }
        let mut marks = Marks::default();
        for _ in 0..MAX_ATTEMPTS {
            if attempts.is_empty() {
                break;
            }
            attempts = self.attempt(attempts, &mut marks, &mut advice).await;
            if !self.round.claims {
                attempts.drain(..).for_each(|attempt| advice[attempt.index] = Advice::Load(None));
            }
        }
        advice
    }

    async fn pause(&self, keys: usize) {
        let polling = Polling(&self.namespace.polling, keys);
        let all = polling.0.fetch_add(keys, Ordering::Relaxed) + keys;
        let share = jittered(PAUSE_FOR_EACH_KEY.mul_f64(all as f64).min(LONGEST_PAUSE));
        sleep(poll_pause(self.round.number).max(share).min(self.round.time_left)).await;
    }

    /// Fills in what advice it can, and gives back the keys whose stored value is of no use.
    async fn attempt(
        &self,
        attempts: Vec<KeyInquiry>,
        marks: &mut Marks,
        advice: &mut [Advice<V>],
    ) -> Vec<KeyInquiry> {
        let (namespace, transport) = (&*self.namespace, &self.namespace.fleet.transport);
        let mut batch = transport.batch();
        let ask = |attempt| (self.ask(&attempt, &mut batch, marks), attempt);
        let asked: Vec<_> = attempts.into_iter().map(ask).collect();
        drop(batch);

        let mut found = Vec::new();
        for (pending, attempt) in asked {
            match pending.await {
                Ok(Reply::Value(Some(stored))) => found.push((attempt, stored)),
                outcome => advice[attempt.index] = self.without_value(attempt.lease, outcome),
            }
        }

        let mut batch = transport.batch();
        let mut screen =
            |(attempt, stored): &(KeyInquiry, Vec<u8>)| -> Option<(MarkIds, UnixNanos)> {
                let envelope = self.readable(parse(stored))?;
                self.is_of_use(&attempt.wanted, &envelope, now_for(&envelope)).then(|| {
                    let ids =
                        marks.request(namespace, &mut batch, &attempt.wanted.name, envelope.tags);
                    (ids, envelope.deadlines.load_began)
                })
            };
        let screened: Vec<_> = found.iter().map(&mut screen).collect();
        drop(batch);

        let mut again = Vec::new();
        for ((attempt, stored), screened) in found.into_iter().zip(screened) {
            let taken = match screened {
                Some((ids, load_began)) => match marks.latest(namespace, &ids).await {
                    Ok(mark) if mark < load_began => self.take(&attempt.wanted, &stored),
                    Ok(_) => None,
                    Err(error) => Some(self.fall_back(&error)),
                },
                None => None,
            };
            match taken {
                Some(taken) => advice[attempt.index] = taken,
                None => again.push(KeyInquiry { seen: head(&stored).to_vec(), ..attempt }),
            }
        }
        again
    }

    fn ask(&self, attempt: &KeyInquiry, batch: &mut Batch, marks: &mut Marks) -> Pending {
        let (KeyInquiry { wanted, lease, seen, .. }, fleet) = (attempt, &self.namespace.fleet);
        // In a pipeline it costs no time, and saves a hit its second round trip.
        if fleet.transport.driver.is_pipelined() {
            marks.request(&self.namespace, batch, &wanted.name, []);
        }
        if self.round.claims {
            lease.claim(batch, seen.clone(), &fleet.renewer)
        } else {
            batch.add(Request::new(&wanted.name, Op::Get), Priority::New)
        }
    }

    fn without_value(&self, lease: Arc<ServerLease>, outcome: RequestResult) -> Advice<V> {
        let Namespace { fleet, telemetry, .. } = &*self.namespace;
        match outcome {
            Ok(Reply::Won { witness }) => {
                telemetry.count(Counted::Lease);
                let hold = fleet.settings.renewal_limit.saturating_add(fleet.settings.lease);
                let handle = Box::new(HeldLease { lease, witness, load_began: unix_now() });
                Advice::Load(Some(SharedLease { handle, longest_hold: nanos(hold) }))
            }
            Ok(_) if !self.round.claims => Advice::Load(None),
            Ok(_) => {
                if self.round.number == 0 {
                    telemetry.count(Counted::Contended);
                }
                Advice::Busy
            }
            Err(error) => self.fall_back(&error),
        }
    }

    /// A round that only reads is followed by one that claims, which does the counting.
    fn fall_back(&self, cause: &Error) -> Advice<V> {
        if self.round.claims {
            self.namespace.telemetry.warn(Counted::Fallback, cause);
        }
        Advice::Load(None)
    }

    fn readable<T>(&self, read: Result<T, Error>) -> Option<T> {
        let report = |error: &Error| {
            self.namespace.fleet.transport.note(error);
            if self.round.claims && self.round.number == 0 {
                self.namespace.telemetry.warn(Counted::Unreadable, error);
            }
        };
        read.inspect_err(report).ok()
    }

    fn is_of_use(&self, wanted: &Wanted, envelope: &Envelope<'_>, now: UnixNanos) -> bool {
        let Deadlines { load_began, refresh_at, expires, stale_until, gone_at } =
            envelope.deadlines;
        let is_recent_enough = match wanted.need {
            Need::Value(_) if now < expires => true,
            Need::Value(local) if now < stale_until => local < Staleness::Stale,
            Need::Value(local) => now < gone_at && local < Staleness::IfError,
            Need::Refresh => now < refresh_at,
        };
        is_recent_enough && self.namespace.cutoffs.admit(wanted.hash, &envelope.tags, load_began)
    }

    fn take(&self, wanted: &Wanted, stored: &[u8]) -> Option<Advice<V>> {
        let envelope = Envelope::parse(stored)?;
        let now = now_for(&envelope);
        // Time has passed while the marks were read.
        if !self.is_of_use(wanted, &envelope, now) {
            return None;
        }
        let mut item = Item::new(self.readable((self.decode)(envelope.value))?);
        item.overrides = deadlines::remaining(&self.namespace.expiry, &envelope, now);
        item.overrides.ttl = item.overrides.ttl.map(|ttl| ttl.min(self.namespace.local_ttl(true)));
        self.namespace.telemetry.count(Counted::Hit);
        Some(if now < envelope.deadlines.expires { Advice::Fresh(item) } else { Advice::Old(item) })
    }
}

fn parse(stored: &[u8]) -> Result<Envelope<'_>, Error> {
    Envelope::parse(stored)
        .ok_or_else(|| Error::codec("a stored value is not in an envelope of version 1"))
}

/// A clock behind the writer's must not make a copy outlast the value's whole life.
fn now_for(envelope: &Envelope<'_>) -> UnixNanos {
    unix_now().max(envelope.deadlines.load_began)
}
