//! One cache's part in a fleet.
//!
//! A load goes through `consult` before its loader and `report` after it. A change goes through
//! `everywhere` and `changes`, and reaches the other processes as one of the `notices`. A shared
//! value is used only on the `evidence` that nothing has invalidated it.

mod changes;
mod consult;
mod copies;
mod cutoffs;
mod deadlines;
mod everywhere;
mod evidence;
mod holders;
mod notices;
mod report;

use std::any::{Any, TypeId, type_name};
use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::changes::{Changes, Reach};
use self::consult::{Consultation, Wanted};
use self::copies::{CacheCopies, Copies};
use self::cutoffs::Cutoffs;
use self::everywhere::WritesInFlight;
use self::evidence::Names;
use self::holders::Holders;
use self::notices::{NoticeComposer, Reception, Subscription};
use super::envelope::{UnixNanos, unix_now};
use super::error::catch_panic;
use super::telemetry::{CacheTelemetry, Counted};
use super::{Codec, Error, ErrorKind, Fleet, MessagePack, codec, name};
use crate::api::cache::Cache;
use crate::codec::unhash::OpaqueKey;
use crate::load::tier::{Advice, Change, Inquiry, Keep, Report, Round, SharedTier};
use crate::runtime::pool::Pool;
use crate::runtime::task::Boxed;
use crate::runtime::time::{Nanos, nanos};
use crate::value::lifetime::{Expiry, Limit};

const LOCAL_TTL_WITHOUT_NOTICES: Duration = Duration::from_secs(10);

type Encode<T> = Box<dyn Fn(&T) -> Result<Vec<u8>, Error> + Send + Sync>;
type Decode<T> = Arc<dyn Fn(&[u8]) -> Result<T, Error> + Send + Sync>;

struct Tier<K, V> {
    namespace: Arc<Namespace>,
    encode_key: Encode<K>,
    keys: Arc<dyn Codec<K>>,
    encode: Encode<V>,
    decode: Decode<V>,
    _types: Arc<TypeName>,
}

/// The part of a tier that knows keys and values only as bytes.
struct Namespace {
    fleet: Fleet,
    names: Arc<Names>,
    expiry: Expiry,
    copies: Arc<dyn Copies>,
    cutoffs: Arc<Cutoffs>,
    /// When the cache was shared.
    joined: UnixNanos,
    holders: Holders,
    /// The number of keys that are waiting to ask again for a busy lease.
    polling: AtomicUsize,
    subscription: Arc<Subscription>,
    changes: Arc<Changes>,
    writes: WritesInFlight,
    /// A thread, started on need, that ends the changes whose callers have gone.
    cleanup: Arc<Pool>,
    telemetry: Arc<CacheTelemetry>,
}

/// The key and value types of each namespace that one fleet's caches share.
#[derive(Default)]
pub(super) struct SharedTypes(Mutex<HashMap<String, Weak<TypeName>>>);

type TypeName = (TypeId, &'static str);

impl SharedTypes {
    /// The namespace has these types for as long as the result lives.
    fn reserve<T: 'static>(&self, namespace: &str) -> Result<Arc<TypeName>, Error> {
        let (mut all, wanted) = (self.0.lock(), (TypeId::of::<T>(), type_name::<T>()));
        all.retain(|_, types| types.strong_count() > 0);
        let types = all.get(namespace).and_then(Weak::upgrade).unwrap_or_else(|| wanted.into());
        if types.0 != wanted.0 {
            let (has, wanted) = (types.1, wanted.1);
            let cause =
                format!("the namespace {namespace:?} has keys and values {has}, not {wanted}");
            return Err(Error::config(cause));
        }
        all.insert(namespace.to_owned(), Arc::downgrade(&types));
        Ok(types)
    }
}

impl Fleet {
    /// Makes `cache` load each key once for all the processes that share `namespace`. Call it
    /// before the first load. For a `LoadingCache`, pass [its cache](crate::LoadingCache::cache).
    ///
    /// - **Every call that would run a loader** first asks the store for the value, or for the
    ///   right to load it. That goes for blocking, async, bulk and background loads alike.
    /// - **[`Cache::invalidate_everywhere`]** and the other calls named `…_everywhere` change the
    ///   whole fleet.
    /// - **`invalidate` and the other removals** also remove the shared value, in the background.
    ///   The other processes keep their copies.
    /// - **`insert` and the other writes change this process only.** Afterwards it ignores a shared
    ///   value whose load began before the call.
    /// - **`get` and `claim`** never reach the store.
    ///
    /// Keys and values are stored as [`MessagePack`].
    ///
    /// # Errors
    /// If the cache is shared already, if this fleet shares other key or value types under
    /// `namespace`, or if no thread can be started. The server need not be up.
    pub fn share<K, V, S>(&self, cache: &Cache<K, V, S>, namespace: &str) -> Result<(), Error>
    where
        K: Serialize + DeserializeOwned + Hash + Eq + Send + Sync + 'static,
        V: Serialize + DeserializeOwned + Send + Sync + 'static,
        S: BuildHasher + Clone + Send + Sync + 'static,
    {
        self.share_with(cache, namespace, MessagePack, MessagePack)
    }

    /// As [`share`](Self::share), with the given codecs for keys and for values.
    pub fn share_with<K, V, S>(
        &self,
        cache: &Cache<K, V, S>,
        namespace: &str,
        keys: impl Codec<K>,
        values: impl Codec<V>,
    ) -> Result<(), Error>
    where
        K: Hash + Eq + Send + Sync + 'static,
        V: Send + Sync + 'static,
        S: BuildHasher + Clone + Send + Sync + 'static,
    {
        let already_shared = || Error::config("the cache is shared already");
        let core = cache.core();
        if core.tier.get().is_some() {
            return Err(already_shared());
        }
        let types = self.types.reserve::<(K, V)>(namespace)?;
        let (keys, encoder) = (Arc::new(keys), Arc::new(values));
        let decoder = encoder.clone();
        let hasher = cache.hasher().clone();
        let copies = Arc::new(CacheCopies { engine: core.visitor(), hasher, keys: keys.clone() });
        let expiry = core.engine.settings.expiry.clone();
        let holders = Holders::new(core.engine.clock.clone(), core.takeover_rules());
        let tier = Tier {
            namespace: Arc::new(Namespace::new(self, namespace, expiry, holders, copies)?),
            _types: types,
            keys: keys.clone(),
            encode_key: Box::new(move |key| codec::encode_key(&*keys, key)),
            encode: Box::new(move |value| codec::encode(&*encoder, value)),
            decode: Arc::new(move |bytes| codec::decode_foreign(&*decoder, bytes)),
        };
        core.tier.set(Arc::new(tier)).map_err(|_| already_shared())
    }
}

impl Namespace {
    fn new(
        fleet: &Fleet,
        name: &str,
        expiry: Expiry,
        holders: Holders,
        copies: Arc<dyn Copies>,
    ) -> Result<Self, Error> {
        let notices = NoticeComposer::new(name, fleet.transport.driver.database())?;
        let (names, telemetry) = (Arc::new(Names::new(name)), Arc::new(CacheTelemetry::new(name)));
        let values_keep = Duration::from_nanos(expiry.ttl + expiry.revalidate.max(expiry.if_error));
        let cutoffs = Arc::new(Cutoffs::new());
        Ok(Self {
            fleet: fleet.clone(),
            expiry,
            cutoffs: cutoffs.clone(),
            joined: unix_now(),
            holders,
            polling: AtomicUsize::new(0),
            subscription: Subscription::start(
                fleet,
                notices.clone(),
                copies.clone(),
                telemetry.clone(),
            )?,
            changes: Changes::new(
                &fleet.transport,
                names.clone(),
                notices,
                cutoffs,
                values_keep,
                telemetry.clone(),
            ),
            writes: WritesInFlight::default(),
            cleanup: Pool::new(1),
            names,
            copies,
            telemetry,
        })
    }

    /// The longest that a copy made now may be fresh.
    fn local_ttl(&self, store_answers: bool) -> Nanos {
        let Fleet { settings, transport, .. } = &self.fleet;
        nanos(settings.local_ttl.unwrap_or(match self.subscription.reception() {
            // Its nodes can lose a notice among themselves, with no sign.
            Reception::Listening if transport.driver.is_cluster() => settings.unverified_ttl,
            Reception::Listening => Duration::MAX,
            // While the store is down a short TTL would only multiply the loads.
            Reception::Starting | Reception::Interrupted if !store_answers => {
                settings.unverified_ttl
            }
            _ => LOCAL_TTL_WITHOUT_NOTICES,
        }))
    }

    fn local_limit(&self, store_answers: bool) -> Option<Limit> {
        Limit::new(self.local_ttl(store_answers))
    }

    fn warn(&self, event: Counted, cause: &Error) {
        self.fleet.transport.note(cause);
        self.telemetry.warn(event, cause);
    }
}

impl<K: 'static, V: Send + 'static> SharedTier<K, V> for Tier<K, V> {
    fn consult(&self, keys: &[Inquiry<'_, K>], round: Round) -> Boxed<Vec<Advice<V>>> {
        self.namespace.writes.note_loads(keys.iter().map(|inquiry| inquiry.hash));
        let want = |&Inquiry { key, hash, need }: &Inquiry<'_, K>| {
            let name =
                name::entry(&self.namespace.names.namespace, &(self.encode_key)(key)?).into();
            Ok(Wanted { name, hash, need })
        };
        let (namespace, decode) = (self.namespace.clone(), self.decode.clone());
        Box::pin(Consultation { namespace, decode, round }.run(keys.iter().map(want).collect()))
    }

    fn report(&self, reports: Vec<Report<'_, V>>) -> Boxed<Vec<Keep>> {
        Box::pin(self.namespace.clone().report(&self.encode, reports))
    }

    fn before_change(&self, change: Change<'_>) {
        let Namespace { cutoffs, changes, .. } = &*self.namespace;
        match change {
            Change::Key { hash, grace } => cutoffs.record(hash, grace),
            Change::Tag(tag) => _ = changes.of_tag(Some(tag), Reach::StoreOnly),
            Change::All => _ = changes.of_tag(None, Reach::StoreOnly),
        }
    }

    fn remove(&self, key: &K) {
        // A key that cannot be encoded has never been shared.
        if let Ok(key) = (self.encode_key)(key) {
            self.namespace.changes.of_key(&key, None, Reach::StoreOnly, drop);
        }
    }

    fn remove_borrowed(&self, hash: &dyn Fn(&mut dyn Hasher), equals: &dyn Fn(&K) -> bool) {
        let own = || Ok(self.keys.own_key(&OpaqueKey { hash, equals }));
        if let Ok(Some(key)) = catch_panic(ErrorKind::Codec, "decoding", own) {
            return self.remove(&key);
        }
        let Namespace { fleet, changes, .. } = &*self.namespace;
        fleet.transport.note(&Error::codec(
            "a key that this process lacks was invalidated and could not be encoded, so all shared \
             values were: use invalidate_everywhere",
        ));
        changes.of_unknown_key(fleet.settings.recheck_window);
    }

    fn encode_key(&self, key: &K) -> Result<Vec<u8>, Box<dyn Any + Send>> {
        (self.encode_key)(key).map_err(|error| Box::new(error) as _)
    }

    fn encode_value(&self, value: &V) -> Result<Vec<u8>, Box<dyn Any + Send>> {
        (self.encode)(value).map_err(|error| Box::new(error) as _)
    }

    fn untyped(&self) -> &dyn Any {
        &self.namespace
    }
}

fn namespace_of<K, V>(tier: &dyn SharedTier<K, V>) -> &Arc<Namespace> {
    tier.untyped().downcast_ref().expect("there is one kind of tier")
}

fn own_error(error: Box<dyn Any + Send>) -> Error {
    *error.downcast().expect("there is one kind of tier")
}
