//! What the holder of one local lease does at the server: read, compete, and publish.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::envelope::{Deadlines, Envelope, UnixNanos};
use super::hold::{Hold, LAST_POLL};
use super::link::Priority;
use super::{Error, ErrorKind, Tier, name, terms};
use crate::runtime::time::{Nanos, nanos};
use crate::value::item::Item;
use crate::value::lifetime::Terms;

/// How much use an old value still is, least first.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Standing {
    Gone,
    IfError,
    Stale,
}

/// Which shared values are of use to a lease.
#[derive(Clone, Copy)]
pub(crate) enum Need {
    /// Any fresh value, or an old one that stands better than this.
    Value(Standing),
    /// The local copy is fresh but due, so only a value that is not yet due itself.
    Refresh,
}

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

    /// About the longest that one [`ask`](Self::ask) and the pause after it can take.
    pub fn longest_round(&self) -> Nanos {
        nanos(self.tier.fleet.link.timeout * 4 + LAST_POLL)
    }

    /// How long the shared lease can last, if this errand has just won it.
    pub fn longest_hold(&self) -> Option<Nanos> {
        let settings = &self.tier.fleet.settings;
        let span = nanos(settings.renewal_limit.saturating_add(settings.lease));
        self.state.lock().hold.is_some().then_some(span)
    }

    /// Takes a value that meets `need`, or else tries once for the shared lease.
    pub async fn ask(&self, key: &K, need: Need) -> Found<V> {
        self.try_ask(key, need).await.unwrap_or_else(|_| {
            self.tier.stats.lock().fallbacks += 1;
            Found::Load
        })
    }

    async fn try_ask(&self, key: &K, need: Need) -> Result<Found<V>, Error> {
        let Tier { fleet, namespace, notices, stats, encode_key, .. } = &*self.tier;
        let key = encode_key(key).inspect_err(|error| fleet.link.note(error))?;
        let name: Arc<str> = name::entry(namespace, &key).into();
        notices.first_attempt(fleet.link.timeout).await;
        if let Some(found) = self.read(&name, need).await? {
            return Ok(found);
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
            Need::Value(local) if now < stale_until => local < Standing::Stale,
            Need::Value(local) => now < gone_at && local < Standing::IfError,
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
    pub async fn publish(&self, value: Option<(&V, Terms)>) -> bool {
        let Tier { fleet, stats, expiry, .. } = &*self.tier;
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

    /// Frees the shared lease in the background, as dropping the errand does.
    pub fn abandon(&self) {
        let _hold = self.state.lock().hold.take();
    }
}
