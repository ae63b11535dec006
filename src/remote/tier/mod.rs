//! One cache's part in a fleet.
//!
//! A load goes through `consult` before its loader and `report` after it. A change goes through
//! `everywhere`, and reaches the other processes as one of the `notices`. Two kinds of time keep an
//! old shared value out: this process's own `cutoffs`, and the fleet's `marks` in the store.

mod consult;
mod copies;
mod cutoffs;
mod deadlines;
mod everywhere;
mod marks;
mod notices;
mod report;
mod retries;

use std::any::Any;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use self::consult::{Consultation, Wanted};
use self::copies::{CacheCopies, Copies};
use self::cutoffs::Cutoffs;
use self::everywhere::WritesInFlight;
use self::notices::{NoticeComposer, Reception, Subscription};
use self::retries::Retries;
use super::telemetry::{CacheTelemetry, Counted};
use super::{Codec, Error, Fleet, MessagePack, codec, name};
use crate::api::cache::Cache;
use crate::load::tier::{Advice, Change, Inquiry, Keep, Report, Round, SharedTier};
use crate::runtime::pool::Pool;
use crate::runtime::task::Boxed;
use crate::runtime::time::{FOREVER, Nanos, nanos};
use crate::value::lifetime::Expiry;

const LOCAL_TTL_WITHOUT_NOTICES: Duration = Duration::from_secs(10);

type Encode<T> = Box<dyn Fn(&T) -> Result<Vec<u8>, Error> + Send + Sync>;
type Decode<T> = Arc<dyn Fn(&[u8]) -> Result<T, Error> + Send + Sync>;

struct Tier<K, V> {
    namespace: Arc<Namespace>,
    encode_key: Encode<K>,
    encode: Encode<V>,
    decode: Decode<V>,
}

/// The part of a tier that knows keys and values only as bytes.
struct Namespace {
    fleet: Fleet,
    name: String,
    expiry: Expiry,
    copies: Arc<dyn Copies>,
    cutoffs: Cutoffs,
    /// The name of the whole namespace's mark.
    mark_name: Arc<str>,
    /// The number of keys that are waiting to ask again for a busy lease.
    polling: AtomicUsize,
    notices: NoticeComposer,
    subscription: Arc<Subscription>,
    retries: Arc<Retries>,
    writes: WritesInFlight,
    /// A thread, started on need, that ends the changes whose callers have gone.
    cleanup: Arc<Pool>,
    telemetry: Arc<CacheTelemetry>,
}

impl Fleet {
    /// Makes `cache` load each key once for all the processes that share `namespace`. Call it
    /// before the first load. For a `LoadingCache`, pass [its cache](crate::LoadingCache::cache).
    ///
    /// - **Every call that would run a loader** first asks the store for the value, or for the
    ///   right to load it. That goes for blocking, async, bulk and background loads alike.
    /// - **[`Cache::invalidate_everywhere`]** and the other calls named `…_everywhere` change the
    ///   whole fleet.
    /// - **`insert`, `invalidate` and the other writes change this process only.** Afterwards it
    ///   ignores a shared value whose load began before the call. The other processes keep their
    ///   copies, and one that starts later takes the old value from the store.
    /// - **`get` and `claim`** never reach the store.
    ///
    /// Keys and values are stored as [`MessagePack`].
    ///
    /// # Errors
    /// If the cache is shared already, or no thread can be started. The server need not be up.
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
        let (keys, encoder) = (Arc::new(keys), Arc::new(values));
        let decoder = encoder.clone();
        let hasher = cache.hasher().clone();
        let copies = Arc::new(CacheCopies { engine: core.visitor(), hasher, keys: keys.clone() });
        let expiry = core.engine.settings.expiry.clone();
        let tier = Tier {
            namespace: Arc::new(Namespace::new(self, namespace, expiry, copies)?),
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
        copies: Arc<dyn Copies>,
    ) -> Result<Self, Error> {
        let (notices, telemetry) =
            (NoticeComposer::new(name)?, Arc::new(CacheTelemetry::new(name)));
        Ok(Self {
            fleet: fleet.clone(),
            name: name.to_owned(),
            expiry,
            cutoffs: Cutoffs::new(),
            mark_name: name::mark(name, None).into(),
            polling: AtomicUsize::new(0),
            subscription: Subscription::start(
                fleet,
                notices.clone(),
                copies.clone(),
                telemetry.clone(),
            )?,
            retries: Retries::new(&fleet.transport, name, notices.clone(), telemetry.clone()),
            writes: WritesInFlight::default(),
            cleanup: Pool::new(1),
            copies,
            notices,
            telemetry,
        })
    }

    /// The longest that a copy made now may be fresh. While the store is down there are no notices
    /// either, but a short TTL would then only multiply the loads.
    fn local_ttl(&self, store_answers: bool) -> Nanos {
        let is_limited = match self.subscription.reception() {
            Reception::Listening => false,
            Reception::Starting | Reception::Interrupted => store_answers,
            Reception::Absent => true,
        };
        let default = is_limited.then_some(LOCAL_TTL_WITHOUT_NOTICES);
        self.fleet.settings.local_ttl.or(default).map_or(FOREVER, nanos)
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
            let name = name::entry(&self.namespace.name, &(self.encode_key)(key)?).into();
            Ok(Wanted { name, hash, need })
        };
        let (namespace, decode) = (self.namespace.clone(), self.decode.clone());
        Box::pin(Consultation { namespace, decode, round }.run(keys.iter().map(want).collect()))
    }

    fn report(&self, reports: Vec<Report<'_, V>>) -> Boxed<Vec<Keep>> {
        Box::pin(self.namespace.clone().report(&self.encode, reports))
    }

    fn before_change(&self, change: Change<'_>) {
        self.namespace.cutoffs.record(change);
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
