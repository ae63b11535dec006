//! One cache's part in a fleet: joining it, invalidating across it, and its counts.

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::link::Priority;
use super::notices::{Copies, Notices};
use super::{Codec, Cutoffs, Error, Fleet, MessagePack, codec, name};
use crate::api::cache::Cache;
use crate::api::hash::short_hash;
use crate::engine::Engine;
use crate::load::EngineHandle;
use crate::runtime::park::block_on;
use crate::runtime::time::{FOREVER, Nanos, nanos};
use crate::value::lifetime::Expiry;

const LOCAL_TTL_WITHOUT_NOTICES: Duration = Duration::from_secs(10);

type Encode<T> = Box<dyn Fn(&T) -> Result<Vec<u8>, Error> + Send + Sync>;
type Decode<T> = Box<dyn Fn(&[u8]) -> Result<T, Error> + Send + Sync>;

pub(super) struct Tier<K, V> {
    pub(super) encode_key: Encode<K>,
    pub(super) encode: Encode<V>,
    pub(super) decode: Decode<V>,
    pub(super) untyped: Untyped,
}

pub(super) struct Untyped {
    pub(super) fleet: Fleet,
    pub(super) namespace: String,
    pub(super) expiry: Expiry,
    pub(super) notices: Arc<Notices>,
    pub(super) cutoffs: Cutoffs,
    pub(super) stats: Mutex<FleetStats>,
    copies: Arc<dyn Copies>,
}

impl<K, V> std::ops::Deref for Tier<K, V> {
    type Target = Untyped;

    fn deref(&self) -> &Untyped {
        &self.untyped
    }
}

fn untyped<K, V>(tier: &dyn crate::load::tier::SharedTier<K, V>) -> &Untyped {
    tier.untyped().downcast_ref().expect("there is one kind of tier")
}

/// What came of one cache's trips to the shared store. See [`Cache::fleet_stats`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct FleetStats {
    /// Values taken from the store, fresh or stale.
    pub hits: u64,
    /// Shared leases won for a load.
    pub leases: u64,
    /// Times that another process held the shared lease.
    pub contended: u64,
    /// Loads that ran with no shared lease, because the store or the key's codec failed.
    pub fallbacks: u64,
    /// Stored values that were a miss because they could not be read.
    pub unreadable: u64,
    /// Loaded values that the codec or the store did not take, and that stayed in this process.
    pub unshared: u64,
}

impl Fleet {
    /// Makes `cache` load each key once for all the processes that share `namespace`. Call it
    /// before the first load. For a `LoadingCache`, pass [its cache](crate::LoadingCache::cache).
    ///
    /// - **Every call that runs a loader** goes through the store when it wins the key's local
    ///   lease: blocking, async, bulk and background loads alike.
    /// - **[`Cache::invalidate_everywhere`]** is the one invalidation that reaches the fleet.
    /// - **`insert`, `invalidate` and their kin change this process only.** It takes no shared
    ///   value whose load began before the call, but the other processes keep theirs.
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

    /// As [`share`](Self::share), with codecs of your own.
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
        let copies: Arc<dyn Copies> = Arc::new(LocalCopies {
            engine: core.visitor(),
            hasher: cache.hasher().clone(),
            keys: keys.clone(),
        });
        let notices = Notices::new(name::channel(namespace))?;
        notices.clone().start(self.link.clone(), copies.clone())?;
        let tier = Tier {
            encode_key: Box::new(move |key| codec::encode_key(&*keys, key)),
            encode: Box::new(move |value| codec::encode(&*encoder, value)),
            decode: Box::new(move |bytes| codec::decode_foreign(&*decoder, bytes)),
            untyped: Untyped {
                fleet: self.clone(),
                namespace: namespace.to_owned(),
                expiry: core.engine.settings.expiry.clone(),
                notices,
                cutoffs: Cutoffs::new(),
                stats: Mutex::default(),
                copies,
            },
        };
        core.tier.set(Arc::new(Arc::new(tier))).map_err(|_| already_shared())
    }
}

/// The calls of a cache that is [shared](Fleet::share) with a fleet.
impl<K: Hash + Eq, V, S: BuildHasher> Cache<K, V, S> {
    /// Removes the key here and from the shared store, and fences its load in any process.
    ///
    /// On Redis the other processes drop their copies as the notice reaches them. On memcached
    /// they keep them until their [local TTL](super::FleetBuilder::local_ttl) ends. On a cache
    /// that is not shared, this is [`invalidate`](Self::invalidate).
    ///
    /// # Errors
    /// If the server did not confirm it. The local copy is gone all the same, but the shared
    /// value may not be: call again.
    pub fn invalidate_everywhere<Q>(&self, key: &Q) -> Result<(), Error>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        block_on(self.invalidate_everywhere_async(key))
    }

    /// As [`invalidate_everywhere`](Self::invalidate_everywhere), for a task. Once polled, the
    /// request goes out even if the future is dropped.
    pub async fn invalidate_everywhere_async<Q>(&self, key: &Q) -> Result<(), Error>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        let Some(tier) = self.core().tier.get() else {
            self.invalidate(key);
            return Ok(());
        };
        let encoded = tier
            .encode_key(&key.to_owned())
            .map_err(|error| *error.downcast::<Error>().expect("its own"));
        untyped(&**tier).invalidate(encoded).await.inspect_err(|_| _ = self.invalidate(key))
    }

    /// The counts of this cache's trips to the shared store. All zero if it is not shared.
    pub fn fleet_stats(&self) -> FleetStats {
        self.core().tier.get().map(|tier| *untyped(&**tier).stats.lock()).unwrap_or_default()
    }
}

impl Untyped {
    /// An outage silences notices too, but a short TTL would then only multiply the loads.
    pub(super) fn local_ttl(&self, store_answers: bool) -> Nanos {
        let is_limited =
            if store_answers { !self.notices.are_heard() } else { self.notices.are_absent() };
        let default = is_limited.then_some(LOCAL_TTL_WITHOUT_NOTICES);
        self.fleet.settings.local_ttl.or(default).map_or(FOREVER, nanos)
    }

    async fn invalidate(&self, key: Result<Vec<u8>, Error>) -> Result<(), Error> {
        let key = key?;
        let name = name::entry(&self.namespace, &key);
        let (channel, notice) = (self.notices.channel.clone(), self.notices.compose(&key));
        let copy = Arc::new(DoomedCopy { copies: self.copies.clone(), key });
        let until_answered = copy.clone();
        let request = self.fleet.link.call(Priority::Required, move |store| {
            let _copy = until_answered;
            store.invalidate(&name, &channel, &notice)
        });
        request.await
    }
}

/// Drops a local copy once both the request and its caller are done with it. Before the server
/// has answered, a load could bring the old value back. A caller that still waits is the last,
/// which keeps its removal listener off the threads that requests need.
struct DoomedCopy {
    copies: Arc<dyn Copies>,
    key: Vec<u8>,
}

impl Drop for DoomedCopy {
    fn drop(&mut self) {
        self.copies.invalidate(&self.key);
    }
}

struct LocalCopies<K, V, S> {
    engine: EngineHandle<K, V>,
    hasher: S,
    keys: Arc<dyn Codec<K>>,
}

impl<K, V, S> Copies for LocalCopies<K, V, S>
where
    K: Hash + Eq + Send + Sync + 'static,
    V: Send + Sync + 'static,
    S: BuildHasher + Send + Sync + 'static,
{
    fn is_dropped(&self) -> bool {
        self.engine.visit(|_| ()).is_none()
    }

    fn invalidate(&self, key: &[u8]) -> bool {
        let Ok(key) = codec::decode_foreign(&*self.keys, key) else { return false };
        self.engine.visit(|engine| engine.invalidate(short_hash(&self.hasher, &key), &key));
        true
    }

    fn mark_all_stale(&self) {
        self.engine.visit(Engine::mark_all_stale);
    }
}
