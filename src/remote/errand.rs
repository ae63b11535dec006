//! What the holder of one local lease does at the server: read, compete, and publish.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::envelope::{Deadlines, Envelope, UnixNanos};
use super::hold::Hold;
use super::link::Priority;
use super::{Backoff, Error, ErrorKind, Tier, name, terms};
use crate::load::tier::{
    self, Advice, Change, Inquiry, Keep, Loaded, Need, Report, Round, SharedLease, Staleness,
};
use crate::runtime::task::Boxed;
use crate::runtime::time::{Nanos, nanos};
use crate::value::item::Item;
use crate::value::lifetime::Terms;
use futures_util::future::join_all;
use std::any::Any;

pub(crate) enum Found<V> {
    Fresh(Item<V>),
    Old(Item<V>),
    /// Another process holds the shared lease.
    Busy,
    /// This process is to load: it has the shared lease, or the store has failed.
    Load,
}

pub(crate) struct Errand<K, V> {
    tier: Arc<Tier<K, V>>,
    hash: u32,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    hold: Option<Hold>,
    load_began: UnixNanos,
    /// The TTL for the local copy of what was published.
    local_ttl: Option<Nanos>,
    /// Each of these is counted once, however often the errand asks.
    was_busy: bool,
    was_unreadable: bool,
}

impl<K, V> Errand<K, V> {
    pub fn new(tier: &Arc<Tier<K, V>>, hash: u32) -> Arc<Self> {
        Arc::new(Self { tier: tier.clone(), hash, state: Mutex::default() })
    }

    /// How long the shared lease can last, if this errand has just won it.
    pub fn longest_hold(&self) -> Option<Nanos> {
        let settings = &self.tier.fleet.settings;
        let span = nanos(settings.renewal_limit.saturating_add(settings.lease));
        self.state.lock().hold.is_some().then_some(span)
    }

    /// Takes a value that meets `need`, or else tries once for the shared lease.
    pub async fn ask(&self, key: Result<Vec<u8>, Error>, need: Need, claims: bool) -> Found<V> {
        self.try_ask(key, need, claims).await.unwrap_or_else(|_| {
            self.tier.stats.lock().fallbacks += 1;
            Found::Load
        })
    }

    async fn try_ask(
        &self,
        key: Result<Vec<u8>, Error>,
        need: Need,
        claims: bool,
    ) -> Result<Found<V>, Error> {
        let super::tier::Untyped { fleet, namespace, notices, stats, .. } = &self.tier.untyped;
        let key = key.inspect_err(|error| fleet.link.note(error))?;
        let name: Arc<str> = name::entry(namespace, &key).into();
        notices.first_attempt(fleet.link.timeout).await;
        if let Some(found) = self.read(&name, need).await? {
            return Ok(found);
        }
        if !claims {
            return Ok(Found::Load);
        }
        let Some(mut hold) = Hold::acquire(&fleet.link, &name, fleet.settings.lease).await? else {
            let is_first = !mem::replace(&mut self.state.lock().was_busy, true);
            stats.lock().contended += u64::from(is_first);
            return Ok(Found::Busy);
        };
        hold.keep_renewed(fleet.settings.renewal_limit);
        // The last holder may have published between the read and the lease.
        if let Some(found) = self.read(&name, need).await? {
            let _ = hold.release().await;
            return Ok(found);
        }
        stats.lock().leases += 1;
        let mut state = self.state.lock();
        (state.hold, state.load_began) = (Some(hold), terms::unix_now());
        Ok(Found::Load)
    }

    async fn read(&self, name: &Arc<str>, need: Need) -> Result<Option<Found<V>>, Error> {
        let (link, name) = (&self.tier.fleet.link, name.clone());
        let stored = link.call(Priority::Optional, move |store| store.get(&name)).await?;
        let Some(bytes) = stored else { return Ok(None) };
        Ok(self.open(&bytes, need).unwrap_or_else(|error| {
            link.note(&error);
            let is_first = !mem::replace(&mut self.state.lock().was_unreadable, true);
            self.tier.stats.lock().unreadable += u64::from(is_first);
            None
        }))
    }

    fn open(&self, bytes: &[u8], need: Need) -> Result<Option<Found<V>>, Error> {
        let envelope = Envelope::parse(bytes)
            .ok_or_else(|| Error::codec("a stored value is not in an envelope of version 1"))?;
        let Deadlines { load_began, refresh_at, expires, stale_until, gone_at } =
            envelope.deadlines;
        // A clock behind the writer's must not make a copy outlast the value's whole life.
        let now = terms::unix_now().max(load_began);
        let is_fresh = now < expires;
        let is_of_use = match need {
            Need::Value(_) if is_fresh => true,
            Need::Value(local) if now < stale_until => local < Staleness::Stale,
            Need::Value(local) => now < gone_at && local < Staleness::IfError,
            Need::Refresh => now < refresh_at,
        };
        if !(is_of_use && self.tier.cutoffs.admit(self.hash, load_began)) {
            return Ok(None);
        }
        let mut item = Item::new((self.tier.decode)(envelope.value)?);
        item.terms = terms::remaining(&self.tier.expiry, &envelope, now);
        item.terms.ttl = item.terms.ttl.map(|ttl| ttl.min(self.tier.local_ttl(true)));
        self.tier.stats.lock().hits += 1;
        Ok(Some(if is_fresh { Found::Fresh(item) } else { Found::Old(item) }))
    }

    /// Shares a load's value, or with `None` takes the old one away. False if the shared lease
    /// was lost, and so the result must not be stored here either.
    pub fn publish(&self, value: Option<(&V, Terms)>) -> impl Future<Output = bool> + use<K, V> {
        let super::tier::Untyped { expiry, .. } = &self.tier.untyped;
        let (hold, load_began) = {
            let mut state = self.state.lock();
            (state.hold.take(), state.load_began)
        };
        let mut sealed = Ok(None);
        if let Some((value, terms)) = value {
            let now = terms::unix_now().max(load_began);
            let deadlines = terms::deadlines(expiry, &terms, load_began..now);
            let local_ttl = self.tier.local_ttl(hold.is_some()).min(deadlines.expires - now);
            self.state.lock().local_ttl = Some(local_ttl);
            if hold.is_some() && deadlines.gone_at > now {
                let keep = Duration::from_nanos(deadlines.gone_at - now);
                sealed = self.seal(value, &terms, deadlines).map(|bytes| Some((bytes, keep)));
            }
        }
        let tier = self.tier.clone();
        async move {
            let super::tier::Untyped { fleet, stats, .. } = &tier.untyped;
            let Some(hold) = hold else { return true };
            let is_encoded = sealed.as_ref().inspect_err(|error| fleet.link.note(error)).is_ok();
            let long_gone = || (Envelope::default().to_bytes(), Duration::from_millis(1));
            let (bytes, keep) = sealed.ok().flatten().unwrap_or_else(long_gone);
            let published = hold.publish(bytes, keep).await;
            stats.lock().unshared += u64::from(!is_encoded || published.is_err());
            let took = terms::unix_now().saturating_sub(load_began);
            if matches!(published, Ok(false)) && took > nanos(fleet.settings.renewal_limit) {
                let cause = "a load took longer than renewal_limit, and had lost its lease";
                fleet.link.note(&Error::new(ErrorKind::Refused, cause));
            }
            published.unwrap_or(true)
        }
    }

    fn seal(&self, value: &V, terms: &Terms, deadlines: Deadlines) -> Result<Vec<u8>, Error> {
        let tags = terms.tags.iter().flat_map(|tags| tags.iter().map(|tag| &**tag)).collect();
        let value = &(self.tier.encode)(value)?;
        Ok(Envelope { deadlines, tags, value }.to_bytes())
    }

    /// `Some` once a value has been through [`publish`](Self::publish).
    pub fn local_ttl(&self) -> Option<Nanos> {
        self.state.lock().local_ttl
    }

    /// Frees the shared lease before the caller goes on, and maybe exits.
    pub async fn release(&self) {
        let hold = self.state.lock().hold.take();
        if let Some(hold) = hold {
            let _ = hold.release().await;
        }
    }
}

impl<K: 'static, V: Send + 'static> tier::SharedTier<K, V> for Arc<Tier<K, V>> {
    fn consult(&self, keys: &[Inquiry<'_, K>], round: Round) -> Boxed<Vec<Advice<V>>> {
        let ask = |inquiry: &Inquiry<'_, K>| {
            let (errand, need) = (Errand::new(self, inquiry.hash), inquiry.need);
            let key = (self.encode_key)(inquiry.key);
            let mut state = errand.state.lock();
            (state.was_busy, state.was_unreadable) = (round.number > 0, round.number > 0);
            drop(state);
            async move {
                match errand.ask(key, need, round.claims).await {
                    Found::Fresh(item) => Advice::Fresh(item),
                    Found::Old(item) => Advice::Old(item),
                    Found::Busy => Advice::Busy,
                    Found::Load => Advice::Load(errand.longest_hold().map(|longest_hold| {
                        SharedLease { handle: Box::new(errand), longest_hold }
                    })),
                }
            }
        };
        let all: Vec<_> = keys.iter().map(ask).collect();
        Box::pin(async move {
            if round.number > 0 {
                let mut backoff = Backoff::new(Duration::MAX);
                for _ in 1..round.number.min(16) {
                    backoff.pause_at_most(Duration::ZERO).await;
                }
                backoff.pause_at_most(round.time_left).await;
            }
            join_all(all).await
        })
    }

    fn report(&self, reports: Vec<Report<'_, K, V>>) -> Boxed<Vec<Keep>> {
        let report = |Report { lease, result, .. }: Report<'_, K, V>| {
            let held = lease.and_then(|lease| lease.handle.downcast::<Arc<Errand<K, V>>>().ok());
            let errand = held.map_or_else(|| Errand::new(self, 0), |errand| *errand);
            let publishing = match result {
                Loaded::Value(value, terms) => Some(errand.publish(Some((value, terms)))),
                Loaded::Nothing => Some(errand.publish(None)),
                Loaded::Failure => None,
            };
            async move {
                match publishing {
                    Some(publishing) => {
                        if !publishing.await {
                            return Keep::No;
                        }
                    }
                    None => errand.release().await,
                }
                Keep::Yes(errand.local_ttl())
            }
        };
        Box::pin(join_all(reports.into_iter().map(report).collect::<Vec<_>>()))
    }

    fn before_change(&self, change: Change<'_>) {
        match change {
            Change::Key { hash, grace } => self.cutoffs.set(hash, grace),
            Change::Tag(_tag) => self.cutoffs.set_all(),
            Change::All => self.cutoffs.set_all(),
        }
    }

    fn encode_key(&self, key: &K) -> Result<Vec<u8>, Box<dyn Any + Send>> {
        (self.encode_key)(key).map_err(|error| Box::new(error) as _)
    }

    fn untyped(&self) -> &dyn Any {
        &self.untyped
    }
}
