//! The calls of a cache that change it in every process.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use parking_lot::Mutex;

use super::changes::{Reach, outcome_of};
use super::report::Draft;
use super::{Namespace, deadlines, namespace_of, own_error};
use crate::api::cache::Cache;
use crate::api::hash::short_hash;
use crate::remote::envelope::unix_now;
use crate::remote::{Error, FleetStats};
use crate::runtime::park::block_on;
use crate::runtime::task::Task;
use crate::value::item::{Item, StoreMode};
use crate::value::lifetime::Overrides;

/// Calls that change a cache in every process that [shares](crate::remote::Fleet::share) it. On a
/// cache that is not shared, they change only this process.
///
/// On Redis the other processes drop their copies as the notice reaches them. On memcached they
/// keep them until their [local TTL](crate::remote::FleetBuilder::local_ttl) ends. A process that
/// starts later does not take an invalidated value from the store.
///
/// **An error** means that the server did not confirm the change, or that the codec failed. This
/// process has still made the change locally. An unconfirmed change is retried in the background
/// until it is confirmed, the server has refused it for good, or the fleet and its caches are dropped.
///
/// Once an `_async` call has been polled, its request goes out even if the future is dropped.
impl<K: Hash + Eq, V, S: BuildHasher> Cache<K, V, S> {
    /// Removes the key here and from the shared store, and stops a load that is running in any
    /// process from storing its result.
    pub fn invalidate_everywhere<Q>(&self, key: &Q) -> Result<(), Error>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        block_on(self.invalidate_everywhere_async(key))
    }

    /// As [`invalidate_everywhere`](Self::invalidate_everywhere), for a task.
    pub async fn invalidate_everywhere_async<Q>(&self, key: &Q) -> Result<(), Error>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        let Some(tier) = self.core().tier.get() else {
            self.invalidate(key);
            return Ok(());
        };
        let encoded = tier.encode_key(&key.to_owned()).map_err(own_error);
        let encoded = encoded.inspect_err(|_| _ = self.invalidate(key))?;
        let change =
            KeyChange::begin(namespace_of(&**tier), short_hash(self.hasher(), key), encoded, false);
        change.send(None).await
    }

    /// As [`invalidate_tag`](Self::invalidate_tag), in every process and in the shared store.
    ///
    /// It covers each value with the tag whose load began before this call.
    pub fn invalidate_tag_everywhere(&self, tag: &str) -> Result<(), Error> {
        block_on(self.invalidate_tag_everywhere_async(tag))
    }

    /// As [`invalidate_tag_everywhere`](Self::invalidate_tag_everywhere), for a task.
    pub async fn invalidate_tag_everywhere_async(&self, tag: &str) -> Result<(), Error> {
        self.invalidate_tagged_everywhere(Some(tag)).await
    }

    /// As [`invalidate_tag_everywhere`](Self::invalidate_tag_everywhere), for every key of the
    /// namespace.
    pub fn invalidate_all_everywhere(&self) -> Result<(), Error> {
        block_on(self.invalidate_all_everywhere_async())
    }

    /// As [`invalidate_all_everywhere`](Self::invalidate_all_everywhere), for a task.
    pub async fn invalidate_all_everywhere_async(&self) -> Result<(), Error> {
        self.invalidate_tagged_everywhere(None).await
    }

    async fn invalidate_tagged_everywhere(&self, tag: Option<&str>) -> Result<(), Error> {
        let Some(tier) = self.core().tier.get() else {
            tag.map_or_else(|| self.invalidate_all(), |tag| self.invalidate_tag(tag));
            return Ok(());
        };
        let Namespace { changes, copies, .. } = &**namespace_of(&**tier);
        // First, so that the store cannot hand an old value back once the copies are gone.
        let sent = changes.of_tag(tag, Reach::Everywhere);
        copies.remove_tagged(tag);
        outcome_of(&sent).await
    }

    /// Stores a value, or an [`Item`], here and in the shared store. The other processes drop
    /// their copies, and their next loading call takes this value. A load that is running in any
    /// process does not replace it.
    ///
    /// If the value cannot be encoded or the store refuses it, this returns an error. The value is
    /// then kept in this process only, and the key is invalidated everywhere else.
    pub fn insert_everywhere(&self, key: K, value: impl Into<Item<V>>) -> Result<(), Error> {
        block_on(self.insert_everywhere_async(key, value))
    }

    /// As [`insert_everywhere`](Self::insert_everywhere), for a task.
    pub async fn insert_everywhere_async(
        &self,
        key: K,
        value: impl Into<Item<V>>,
    ) -> Result<(), Error> {
        let mut item = value.into();
        self.core().engine.wait_for_memory_async().await;
        let Some(tier) = self.core().tier.get() else {
            self.put_item(key, item);
            return Ok(());
        };
        let (namespace, hash) = (namespace_of(&**tier), short_hash(self.hasher(), &key));
        let change = match tier.encode_key(&key).map_err(own_error) {
            Ok(encoded) => KeyChange::begin(namespace, hash, encoded, true),
            Err(error) => {
                self.put_item(key, item);
                return Err(error);
            }
        };
        let value = item.value.as_ref();
        let ttl_of = self.core().engine.settings.ttl_of.as_ref();
        item.overrides.ttl = item.overrides.ttl.or_else(|| ttl_of?(&key, value?));
        let (tags, ttl_source) =
            (item.overrides.tags.clone(), deadlines::ttl_source(&item.overrides));
        let spans = deadlines::deadlines(&namespace.expiry, &item.overrides, 0..0);
        let is_stored = item.mode < StoreMode::Transient && spans.gone_at > 0;
        let encoded =
            value.filter(|_| is_stored).map(|value| tier.encode_value(value).map_err(own_error));
        let encoded = encoded.transpose();
        item.overrides = match item.value {
            Some(_) => deadlines::local(item.overrides, spans.expires, namespace.local_ttl(true)),
            None => Overrides { limit: namespace.local_limit(true), ..item.overrides },
        };
        // Locally first: were it second, it could undo the notice of a later write.
        self.put_item(key, item);

        // After the insert's own cutoff, so that this process too may take the value back.
        let now = unix_now() + 1;
        let deadlines = spans.shifted(now);
        let draft = |value| Draft { value, tags, ttl_source, deadlines, load_ended: now };
        match encoded {
            Ok(value) => change.send(value.map(draft)).await,
            Err(error) => change.send(None).await.and(Err(error)),
        }
    }

    /// Counts of this cache's use of the shared store. All are zero if it is not shared.
    pub fn fleet_stats(&self) -> FleetStats {
        let tier = self.core().tier.get();
        tier.map(|tier| namespace_of(&**tier).telemetry.stats()).unwrap_or_default()
    }
}

/// The keys, by hash, that this process is writing to the store.
#[derive(Default)]
pub(super) struct WritesInFlight(Mutex<HashMap<u32, Writes>>);

#[derive(Default)]
struct Writes {
    count: usize,
    /// A load or another write overlapped, so the local copy may not be what the server ends with.
    are_overlapped: bool,
}

impl WritesInFlight {
    pub fn note_loads(&self, hashes: impl Iterator<Item = u32>) {
        let mut all = self.0.lock();
        for hash in hashes {
            all.entry(hash).and_modify(|writes| writes.are_overlapped = true);
        }
    }

    fn begin(&self, hash: u32) {
        let mut all = self.0.lock();
        let writes = all.entry(hash).or_default();
        writes.are_overlapped |= writes.count > 0;
        writes.count += 1;
    }

    /// Says whether the write was overlapped.
    fn end(&self, hash: u32) -> bool {
        let mut all = self.0.lock();
        let writes = all.get_mut(&hash).expect("the write began");
        writes.count -= 1;
        let are_overlapped = writes.are_overlapped;
        if writes.count == 0 {
            all.remove(&hash);
        }
        are_overlapped
    }
}

/// A write or an invalidation of one key, shared by the request and its caller. Dropping it removes
/// a local copy that may be wrong. That must wait for the server's answer, since until then a load
/// could bring the old value back.
///
/// The removal runs the user's listener, which may block, so it is never done on a thread that
/// sends requests. The caller does it, or [`Namespace::cleanup`] if the caller has gone.
struct KeyChange {
    namespace: Arc<Namespace>,
    hash: u32,
    key: Vec<u8>,
    is_write: bool,
}

impl KeyChange {
    fn begin(namespace: &Arc<Namespace>, hash: u32, key: Vec<u8>, is_write: bool) -> Arc<Self> {
        if is_write {
            namespace.writes.begin(hash);
        }
        Arc::new(Self { namespace: namespace.clone(), hash, key, is_write })
    }

    async fn send(self: Arc<Self>, value: Option<Draft>) -> Result<(), Error> {
        let own = self.clone();
        let ended = move |is_confirmed: bool| {
            // It also covers a change that the server goes on to refuse for good.
            if !is_confirmed {
                own.namespace.cutoffs.record(own.hash, 0);
            }
            if let Some(last) = Arc::into_inner(own) {
                last.namespace.cleanup.clone().spawn(Task::new(async move { drop(last) }));
            }
        };
        outcome_of(&[self.namespace.changes.of_key(&self.key, value, Reach::Everywhere, ended)])
            .await
    }
}

impl Drop for KeyChange {
    fn drop(&mut self) {
        if !self.is_write || self.namespace.writes.end(self.hash) {
            self.namespace.copies.remove(&self.key);
        }
    }
}
