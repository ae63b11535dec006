//! Before a loader runs: take a shared value that is of use, or else compete for the lease.
//!
//! All keys of a call go through each step together, so a bulk call takes as many round trips as
//! one key does.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use super::evidence::{Evidence, Home, RecordId, Records, Validity};
use super::report::HeldLease;
use super::{Decode, Namespace, deadlines};
use crate::load::tier::{Advice, Need, Round, SharedLease, Staleness};
use crate::remote::Error;
use crate::remote::background::{jittered, poll_pause, sleep};
use crate::remote::envelope::{Deadlines, Envelope, head, unix_now};
use crate::remote::lease::ServerLease;
use crate::remote::telemetry::Counted;
use crate::remote::transport::{Batch, Found, Incarnation, Op, Pending, Priority, Reply, Request};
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
    home: Home,
    /// The head of a stored value that is of no use, and its tags.
    seen: Vec<u8>,
    tags: Vec<Box<str>>,
    /// A holder from whom the lease may be taken, and whether that is another process.
    oust: Option<u128>,
    is_takeover: bool,
}

/// What the store's answer leaves to do for a key, once some records have been read.
enum NextStep {
    Load {
        witness: Vec<u8>,
        incarnation: Option<Incarnation>,
    },
    /// With the generations that the value names, unless it is of no use anyway.
    Judge {
        stored: Vec<u8>,
        incarnation: Option<Incarnation>,
        ids: Option<Vec<RecordId>>,
    },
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
        let entries = keys.iter().flatten().map(|wanted| &wanted.name);
        namespace.changes.arrived(entries, fleet.transport.timeout).await;
        namespace.names.locate(&fleet.transport).await;

        let mut advice: Vec<_> = keys.iter().map(|_| Advice::Busy).collect();
        let mut open = Vec::new();
        for (index, wanted) in keys.into_iter().enumerate() {
            let key = wanted.and_then(|wanted| self.inquiry(index, wanted));
            match key.inspect_err(|error| fleet.transport.note(error)) {
                Ok(key) => open.push(key),
                Err(error) => advice[index] = self.fall_back(&error),
            }
        }
        for _ in 0..MAX_ATTEMPTS {
            if open.is_empty() {
                break;
            }
            open = self.attempt(open, &mut advice).await;
            if !self.round.claims {
                open.drain(..).for_each(|key| advice[key.index] = Advice::Load(None));
            }
        }
        advice
    }

    fn inquiry(&self, index: usize, wanted: Wanted) -> Result<KeyInquiry, Error> {
        let Namespace { fleet, names, holders, .. } = &*self.namespace;
        Ok(KeyInquiry {
            index,
            lease: ServerLease::new(&fleet.transport, wanted.name.clone(), fleet.settings.lease)?,
            home: names.home(&fleet.transport, &wanted.name),
            seen: Vec::new(),
            tags: Vec::new(),
            oust: self.round.claims.then(|| holders.pass_on(&wanted.name)).flatten(),
            is_takeover: false,
            wanted,
        })
    }

    async fn pause(&self, keys: usize) {
        let polling = Polling(&self.namespace.polling, keys);
        let all = polling.0.fetch_add(keys, Ordering::Relaxed) + keys;
        let share = jittered(PAUSE_FOR_EACH_KEY.mul_f64(all as f64).min(LONGEST_PAUSE));
        sleep(poll_pause(self.round.number).max(share).min(self.round.time_left)).await;
    }

    /// Fills in what advice it can, and gives back the keys that are to ask again.
    async fn attempt(&self, keys: Vec<KeyInquiry>, advice: &mut [Advice<V>]) -> Vec<KeyInquiry> {
        let transport = &self.namespace.fleet.transport;
        let (mut batch, mut records) = (transport.batch(), Records::default());
        let ask = |key| (self.is_changing(&key), self.ask(&key, &mut batch, &mut records), key);
        let asked: Vec<_> = keys.into_iter().map(ask).collect();
        drop(batch);

        let (mut batch, mut steps, mut again) = (transport.batch(), Vec::new(), Vec::new());
        let mut may_take_over = false;
        for (is_changing, pending, mut key) in asked {
            match pending.await {
                Ok(Reply::Won { witness, incarnation }) => {
                    records.request(&mut batch, &self.basis(&key), Priority::FollowUp);
                    steps.push((key, NextStep::Load { witness, incarnation }));
                }
                Ok(Reply::Value(Found { bytes: Some(stored), incarnation })) => {
                    let ids = self.screen(&key, &stored).filter(|_| !is_changing);
                    records.request(&mut batch, ids.iter().flatten(), Priority::FollowUp);
                    steps.push((key, NextStep::Judge { stored, incarnation, ids }));
                }
                Ok(Reply::Busy { holder }) => match self.busy(&mut key, holder, &mut may_take_over)
                {
                    Some(given) => advice[key.index] = given,
                    None => again.push(key),
                },
                Ok(_) => advice[key.index] = Advice::Load(None),
                Err(error) => advice[key.index] = self.fall_back(&error),
            }
        }
        drop(batch);

        for (mut key, step) in steps {
            let given = match step {
                NextStep::Load { witness, incarnation } => {
                    self.hold(&key, witness, incarnation, &mut records).await.map(Some)
                }
                NextStep::Judge { stored, incarnation, ids } => {
                    self.judge(&mut key, &stored, incarnation, ids, &mut records).await
                }
            };
            match given.unwrap_or_else(|error| Some(self.fall_back(&error))) {
                Some(given) => advice[key.index] = given,
                None => again.push(key),
            }
        }
        again
    }

    /// Whether this process has changed what the next requests read, and the store has yet to follow.
    fn is_changing(&self, key: &KeyInquiry) -> bool {
        let Namespace { changes, names, .. } = &*self.namespace;
        changes.is_open(&(key.wanted.name.clone(), None))
            || changes.is_open(&(names.generations[0].clone(), key.home.server))
            || key.tags.iter().any(|tag| changes.is_open(&names.of_tag(key.home, tag).place))
    }

    /// The records to read before a load begins: the log, and the generations known so far.
    fn basis(&self, key: &KeyInquiry) -> Vec<RecordId> {
        let names = &self.namespace.names;
        let mut ids = names.of_value(key.home, key.tags.iter().map(|tag| &**tag));
        ids.extend(key.home.spare.map(|copy| names.of_namespace(key.home.with_copy(copy))));
        ids.push(names.of_log(key.home));
        ids
    }

    fn ask(&self, key: &KeyInquiry, batch: &mut Batch, records: &mut Records) -> Pending {
        let (KeyInquiry { wanted, lease, seen, oust, .. }, fleet) = (key, &self.namespace.fleet);
        // In a pipeline they cost no time, and save a hit or a load its second round trip.
        if fleet.transport.driver.is_pipelined() {
            records.request(batch, &self.basis(key), Priority::FollowUp);
        }
        if self.round.claims {
            lease.claim(batch, seen.clone(), *oust, &fleet.renewer)
        } else {
            batch.add(Request::new(&wanted.name, Op::Get), Priority::New)
        }
    }

    /// `None` to ask again, and take the lease from `holder`. The keys of one call are one query, so
    /// it `may_take_over` all or none.
    fn busy(
        &self,
        key: &mut KeyInquiry,
        holder: Option<u128>,
        may_take_over: &mut bool,
    ) -> Option<Advice<V>> {
        let Namespace { holders, telemetry, .. } = &*self.namespace;
        let is_overdue = holders.overdue_since(&key.wanted.name, holder).is_some_and(|began| {
            *may_take_over = *may_take_over || holders.rules.allow(began);
            *may_take_over
        });
        if !is_overdue {
            if self.round.number == 0 {
                telemetry.count(Counted::Contended);
            }
            return Some(Advice::Busy);
        }
        (key.oust, key.is_takeover) = (holder, true);
        // A store that does not name the holder cannot pass its lease on.
        holder.is_none().then(|| {
            telemetry.count(Counted::Takeover);
            Advice::TakeOver(None)
        })
    }

    async fn hold(
        &self,
        key: &KeyInquiry,
        witness: Vec<u8>,
        incarnation: Option<Incarnation>,
        records: &mut Records,
    ) -> Result<Advice<V>, Error> {
        let (Namespace { names, holders, telemetry, .. }, mut home) = (&*self.namespace, key.home);
        let log = records.get(&names.of_log(home)).await.ok();
        let mut spare = None;
        if let Some(copy) = home.spare {
            spare = records.get(&names.of_namespace(home.with_copy(copy))).await.ok();
            if records.get(&names.of_namespace(home)).await.is_err() {
                home = home.with_copy(copy);
            }
        }
        let mut generations = Vec::new();
        for id in names.of_value(home, key.tags.iter().map(|tag| &**tag)) {
            match records.get(&id).await {
                Ok(record) => generations.push((id, record)),
                Err(error) if generations.is_empty() => return Err(error),
                // The new value may not have this tag.
                Err(_) => {}
            }
        }
        telemetry.count(Counted::Lease);
        if key.is_takeover {
            telemetry.count(Counted::Takeover);
        }
        let (lease, load_began) = (key.lease.clone(), unix_now());
        let hold = holders.won(&lease.name, lease.owner);
        let held = HeldLease {
            lease,
            hold,
            witness,
            incarnation,
            home,
            generations,
            spare,
            log,
            load_began,
        };
        let held = Some(SharedLease(Box::new(held)));
        Ok(if key.is_takeover { Advice::TakeOver(held) } else { Advice::Load(held) })
    }

    /// The generations that a stored value names, if it is of use apart from them.
    fn screen(&self, key: &KeyInquiry, stored: &[u8]) -> Option<Vec<RecordId>> {
        let (Namespace { names, changes, expiry, .. }, home) = (&*self.namespace, key.home);
        let envelope = self.readable(parse(stored))?;
        if !self.is_of_use(&key.wanted, deadlines::for_reader(expiry, &envelope)) {
            return None;
        }
        let home = envelope.stamp.map_or(home, |stamp| home.with_copy(stamp.proof.copy));
        let ids = names.of_value(home, envelope.tags.into_iter());
        (!ids.iter().any(|id| changes.is_open(&id.place))).then_some(ids)
    }

    /// `None` to ask again, since the value is of no use.
    async fn judge(
        &self,
        key: &mut KeyInquiry,
        stored: &[u8],
        incarnation: Option<Incarnation>,
        ids: Option<Vec<RecordId>>,
        records: &mut Records,
    ) -> Result<Option<Advice<V>>, Error> {
        let envelope = Envelope::parse(stored).unwrap_or_default();
        if let Some(ids) = ids {
            let validity = self.validity(key.home, &envelope, incarnation, ids, records).await?;
            if let Some(taken) = self.take(&key.wanted, &envelope, validity) {
                return Ok(Some(taken));
            }
        }
        key.seen = head(stored).to_vec();
        key.tags = envelope.tags.into_iter().map(Box::from).collect();
        Ok(None)
    }

    /// If the first proof fails, the spare one decides.
    async fn validity(
        &self,
        home: Home,
        envelope: &Envelope<'_>,
        incarnation: Option<Incarnation>,
        mut ids: Vec<RecordId>,
        records: &mut Records,
    ) -> Result<Validity, Error> {
        let (Namespace { fleet, names, .. }, stamp) = (&*self.namespace, envelope.stamp);
        let judge =
            |generations, proof| Evidence { generations, incarnation }.judge(envelope, proof);
        let first = records.get_all(&ids).await.map(|all| judge(all, stamp.map(|it| it.proof)));
        let spare = stamp.and_then(|stamp| stamp.spare);
        let copy = if stamp.is_some() { spare.map(|proof| proof.copy) } else { home.spare };
        match (&first, copy) {
            (Err(_), Some(copy)) => ids[0] = names.of_namespace(home.with_copy(copy)),
            (Ok(Validity::Invalid), Some(copy)) if spare.is_some() => {
                ids[0] = names.of_namespace(home.with_copy(copy));
            }
            _ => return first,
        }
        records.request(&mut fleet.transport.batch(), &ids, Priority::FollowUp);
        records.get_all(&ids).await.map(|all| judge(all, spare)).or(first)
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

    fn is_of_use(&self, wanted: &Wanted, deadlines: Deadlines) -> bool {
        let Deadlines { load_began, refresh_at, expires, stale_until, gone_at } = deadlines;
        let now = deadlines::now_for(deadlines);
        let is_recent_enough = match wanted.need {
            Need::Value(_) if now < expires => true,
            Need::Value(local) if now < stale_until => local < Staleness::Stale,
            Need::Value(local) => now < gone_at && local < Staleness::IfError,
            Need::Refresh => now < refresh_at,
        };
        is_recent_enough && self.namespace.cutoffs.admit(wanted.hash, load_began)
    }

    fn take(
        &self,
        wanted: &Wanted,
        envelope: &Envelope<'_>,
        validity: Validity,
    ) -> Option<Advice<V>> {
        let Namespace { fleet, expiry, cutoffs, joined, holders, telemetry, .. } = &*self.namespace;
        let own = deadlines::for_reader(expiry, envelope);
        let deadlines = match validity {
            Validity::Unverified => {
                let ttl = nanos(fleet.settings.unverified_ttl);
                deadlines::unverified(own, envelope, ttl, (*joined, wanted.hash))
            }
            _ => own,
        };
        // Time has passed while the generations were read.
        if validity == Validity::Invalid || !self.is_of_use(wanted, deadlines) {
            return None;
        }
        let mut item = Item::new(self.readable((self.decode)(envelope.value))?);
        let now = deadlines::now_for(deadlines);
        let mut limit = self.namespace.local_ttl(true);
        if deadlines != own {
            limit = limit.min(deadlines.expires.saturating_sub(now));
        }
        item.overrides = deadlines::of_copy(expiry, envelope, own, (now, limit));
        cutoffs.note_taken(wanted.hash, deadlines.load_began);
        telemetry.count(Counted::Hit);
        if now >= deadlines.expires {
            return Some(Advice::Old(item));
        }
        holders.answered(&wanted.name);
        Some(Advice::Fresh(item))
    }
}

fn parse(stored: &[u8]) -> Result<Envelope<'_>, Error> {
    Envelope::parse(stored)
        .ok_or_else(|| Error::codec("a stored value is not in an envelope of version 1"))
}
