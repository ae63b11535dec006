//! The one trait by which a tier that other processes share plugs into loading.
//!
//! The driver consults the tier before a loader runs, and reports to it before the result is
//! stored. The tier sees keys and values, and nothing of the local leases.

use std::any::Any;
use std::hash::Hasher;
use std::sync::Arc;
use std::time::Duration;

use super::backend::Backend;
use crate::runtime::task::Boxed;
use crate::runtime::time::Nanos;
use crate::value::item::Item;
use crate::value::lifetime::{Limit, Overrides};

/// No method waits. The futures may be dropped at any point, and polled on any executor.
pub(crate) trait SharedTier<K, V>: Send + Sync {
    /// One piece of advice for each key, in order.
    fn consult(&self, keys: &[Inquiry<'_, K>], round: Round) -> Boxed<Vec<Advice<V>>>;

    /// Shares what loaders brought, and frees their shared leases. One answer for each, in order.
    fn report(&self, reports: Vec<Report<'_, V>>) -> Boxed<Vec<Keep>>;

    /// Keeps the tier from undoing a local change by handing an older value back.
    fn before_change(&self, change: Change<'_>);

    /// Removes the key's shared value in the background. The other processes keep their copies.
    fn remove(&self, key: &K);

    /// The same, for a key that can only be hashed and compared.
    fn remove_borrowed(&self, hash: &dyn Fn(&mut dyn Hasher), equals: &dyn Fn(&K) -> bool);

    /// The key's bytes, or an error of the tier's own type.
    fn encode_key(&self, key: &K) -> Result<Vec<u8>, Box<dyn Any + Send>>;

    /// As [`encode_key`](Self::encode_key), for a value.
    fn encode_value(&self, value: &V) -> Result<Vec<u8>, Box<dyn Any + Send>>;

    /// The part of the tier that is the same for all keys and values, for the tier's own calls.
    fn untyped(&self) -> &dyn Any;
}

pub(crate) struct Inquiry<'a, K> {
    pub key: &'a K,
    pub hash: u32,
    pub need: Need,
}

/// How much use an old value still is, least first.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Staleness {
    Gone,
    IfError,
    Stale,
}

/// Which shared values are of use to a load.
#[derive(Clone, Copy)]
pub(crate) enum Need {
    /// Any fresh value, or an old one that is of more use than this.
    Value(Staleness),
    /// The local copy is fresh but due, so only a value that is not yet due itself.
    Refresh,
}

#[derive(Clone, Copy)]
pub(crate) struct Round {
    /// How often these keys were busy already. From 1 on the tier pauses before it asks.
    pub number: u32,
    /// The longest that pause may be.
    pub time_left: Duration,
    /// False to read only. The advice for a key without a useful value is then to load.
    pub claims: bool,
}

pub(crate) enum Advice<V> {
    Fresh(Item<V>),
    /// For the local cache, whose rules then decide who may take it.
    Old(Item<V>),
    /// Another process is loading the key.
    Busy,
    /// This process is to load. It has no shared lease if the store has failed.
    Load(Option<SharedLease>),
    /// The same, beside another process's load that is overdue.
    TakeOver(Option<SharedLease>),
}

/// The rules by which a cache takes its own loads over, for a tier to apply to the others'.
pub(crate) struct TakeoverRules(pub(super) Arc<Backend>);

impl TakeoverRules {
    pub fn lease(&self) -> Nanos {
        self.0.lease()
    }

    /// Whether an overdue load that began then may be taken over. If so, that is paid for.
    pub fn allow(&self, began: Nanos) -> bool {
        self.0.allows_takeover(began)
    }
}

/// Dropping it frees the shared lease in the background.
pub(crate) struct SharedLease(pub Box<dyn Any + Send + Sync>);

pub(crate) struct Report<'a, V> {
    pub lease: Option<SharedLease>,
    pub result: Loaded<'a, V>,
}

/// What a loader made of one key.
pub(crate) enum Loaded<'a, V> {
    Value(&'a V, Overrides),
    /// The key has no value, or none that may be stored.
    Nothing,
    /// The load failed, or a local change has superseded it.
    Failure,
}

/// What the local cache is to do with a reported result.
pub(crate) enum Keep {
    /// Store it on these terms.
    Yes(Overrides),
    /// Store it on its own terms, with this [limit](Overrides::limit).
    Limited(Option<Limit>),
    /// An invalidation may have superseded it.
    No,
}

/// A local write or invalidation that is about to happen.
#[derive(Clone, Copy)]
pub(crate) enum Change<'a> {
    /// The key takes no shared value whose load began more than `grace` ago.
    Key { hash: u32, grace: Nanos },
    /// The shared values with the tag go too, in the background.
    Tag(&'a str),
    /// Any key may be concerned, so all shared values go.
    All,
}
