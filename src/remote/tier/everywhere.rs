//! The calls of a cache that change it in every process.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::report::seal;
use super::{Namespace, deadlines, marks, namespace_of, own_error};
use crate::api::cache::Cache;
use crate::api::hash::short_hash;
use crate::load::tier::Change;
use crate::remote::envelope::unix_now;
use crate::remote::transport::{Op, Request};
use crate::remote::{Error, FleetStats, name};
use crate::runtime::park::block_on;
use crate::runtime::task::Task;
use crate::value::item::{Item, StoreMode};

/// Calls that change a cache in every process that [shares](crate::remote::Fleet::share) it. On a
/// cache that is not shared, they change only this process.
///
/// On Redis the other processes drop their copies as the notice reaches them. On memcached they
/// keep them until their [local TTL](crate::remote::FleetBuilder::local_ttl) ends. A process that
/// starts later does not take an invalidated value from the store.
///
/// **An error** means that the server did not confirm the change, or that the codec failed. This
/// process has still made the change locally. An unconfirmed change is retried in the background
/// until it is confirmed, or the fleet and its caches are dropped.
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
    /// It covers each value with the tag whose load began before this call. That compares this
    /// process's wall clock with the loading process's, so keep the fleet's clocks in step.
    pub fn invalidate_tag_everywhere(&self, tag: &str) -> Result<(), Error> {
        block_on(self.invalidate_tag_everywhere_async(tag))
    }

    /// As [`invalidate_tag_everywhere`](Self::invalidate_tag_everywhere), for a task.
    pub async fn invalidate_tag_everywhere_async(&self, tag: &str) -> Result<(), Error> {
        self.raise_mark(Some(tag)).await
    }

    /// As [`invalidate_tag_everywhere`](Self::invalidate_tag_everywhere), for every key of the
    /// namespace.
    pub fn invalidate_all_everywhere(&self) -> Result<(), Error> {
        block_on(self.invalidate_all_everywhere_async())
    }

    /// As [`invalidate_all_everywhere`](Self::invalidate_all_everywhere), for a task.
    pub async fn invalidate_all_everywhere_async(&self) -> Result<(), Error> {
        self.raise_mark(None).await
    }

    async fn raise_mark(&self, tag: Option<&str>) -> Result<(), Error> {
        // The local cutoff keeps old values out until the mark has arrived.
        match tag {
            Some(tag) => self.invalidate_tag(tag),
            None => self.invalidate_all(),
        }
        let Some(tier) = self.core().tier.get() else { return Ok(()) };
        let Namespace { fleet, name, notices, retries, .. } = &**namespace_of(&**tier);
        let mut batch = fleet.transport.batch();
        let requests = marks::raise(&fleet.transport, name, notices, tag).into_iter();
        let sent: Vec<_> =
            requests.map(|request| retries.send(&mut batch, request, |_| ())).collect();
        drop(batch);
        let mut result = Ok(());
        for confirmed in sent {
            result = result.and(confirmed.await);
        }
        result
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
        let (overrides, spans) = (
            item.overrides.clone(),
            deadlines::deadlines(&namespace.expiry, &item.overrides, 0..0),
        );
        let is_stored = item.mode != StoreMode::Transient && spans.gone_at > 0;
        let encoded =
            value.filter(|_| is_stored).map(|value| tier.encode_value(value).map_err(own_error));
        let encoded = encoded.transpose();
        item.overrides.ttl = Some(spans.expires.min(namespace.local_ttl(true)));
        // Locally first: were it second, it could undo the notice of a later write.
        self.put_item(key, item);

        // After the insert's own cutoff, so that this process too may take the value back.
        let now = unix_now() + 1;
        let value = encoded.as_ref().ok().and_then(Option::as_ref);
        change.send(value.map(|value| seal(value, &overrides, spans.shifted(now), now))).await?;
        encoded.map(drop)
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

    async fn send(self: Arc<Self>, sealed: Option<(Vec<u8>, Duration)>) -> Result<(), Error> {
        let Namespace { fleet, name, notices, retries, cutoffs, .. } = &*self.namespace;
        let notice = notices.about_key(&self.key);
        let op = match sealed {
            Some((value, keep)) => Op::Write { value, keep, notice },
            None => Op::Invalidate { notice },
        };
        let request = Request::new(&name::entry(name, &self.key).into(), op);
        let (own, cutoff) = (self.clone(), Change::Key { hash: self.hash, grace: 0 });
        let confirmed = retries.send(&mut fleet.transport.batch(), request, move |is_confirmed| {
            if !is_confirmed {
                own.namespace.cutoffs.record(cutoff);
            }
            if let Some(last) = Arc::into_inner(own) {
                last.namespace.cleanup.clone().spawn(Task::new(async move { drop(last) }));
            }
        });
        let result = confirmed.await;
        // The request may be stuck in the store, and still hold its share of this.
        if result.is_err() && !self.is_write {
            cutoffs.record(cutoff);
            self.namespace.copies.remove(&self.key);
        }
        result
    }
}

impl Drop for KeyChange {
    fn drop(&mut self) {
        if !self.is_write || self.namespace.writes.end(self.hash) {
            self.namespace.copies.remove(&self.key);
        }
    }
}
