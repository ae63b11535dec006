//! Writes that depend on the key's present value.

mod lease;
mod queues;

pub(crate) use lease::UpdateClaim;
pub(crate) use queues::UpdateQueues;

use super::write::{WriteAttempt, supersede};
use super::{Engine, RemovalCause, Writer, find};
use crate::raw::table::Found;
use crate::value::item::{Item, StoreMode};
use crate::value::lifetime::{Overrides, Stamp};

/// What [`Cache::update`](crate::Cache::update) is to do with a key.
///
/// If the key has no fresh value, `Set` and `SetKeepingDeadline` store theirs as
/// [`insert`](crate::Cache::insert) does.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Update<V> {
    /// Change nothing.
    Keep,
    /// Store this value, and start its TTL again. If the old value was stored as an [`Item`], the
    /// new one gets the same TTL, stale windows and tags, and is [pinned](Item::pinned) if that
    /// was.
    Set(V),
    /// Invalidate the key.
    Remove,
    /// As `Set`, but the new value expires when the old one would have, and has its age.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use herdless::{Cache, Item, MockClock, Update};
    /// # let clock = MockClock::new();
    /// # let requests = Cache::builder(10).clock(clock.clone()).build()?;
    /// // A rate limiter, whose window starts with a client's first request.
    /// let count = |client| {
    ///     requests.update(client, |count| match count {
    ///         Some(count) => Update::SetKeepingDeadline(count + 1),
    ///         None => Update::SetItem(Item::new(1).ttl(Duration::from_secs(60))),
    ///     })
    /// };
    /// assert_eq!(count("ann"), Some(1));
    /// clock.advance(Duration::from_secs(59));
    /// assert_eq!(count("ann"), Some(2));
    /// clock.advance(Duration::from_secs(1));
    /// assert_eq!(count("ann"), Some(1));
    /// # Ok::<(), herdless::BuildError>(())
    /// ```
    SetKeepingDeadline(V),
    /// Store this item as [`insert_item`](crate::Cache::insert_item) does. Nothing of the old
    /// entry is kept.
    SetItem(Item<V>),
}

/// A value to store, and how.
struct Replacement<V> {
    value: V,
    stamp: Stamp,
    is_transient: bool,
}

impl<K: Eq, V> Engine<K, V> {
    /// Stores the pair unless the key has a fresh value, which it shows to `present`.
    pub fn insert_if_absent<R>(
        &self,
        hash: u32,
        mut pair: (K, V),
        present: impl FnOnce(&V) -> R,
    ) -> Option<R> {
        let stamp = self.stamp_for(hash, &pair.0, &pair.1, Overrides::default(), 0);
        let mut attempt = WriteAttempt::new(hash, StoreMode::Store);
        // The unused pair leaves the closure, so that it is dropped under no pin.
        let lost = self.table.write(|writer| {
            loop {
                let found = find(*writer, hash, &pair.0);
                if let Some(value) = found.and_then(|found| self.use_fresh(found)) {
                    return Some((present(value), pair));
                }
                match self.store(writer, found, pair, &stamp, &mut attempt) {
                    Ok(()) => break supersede(found),
                    Err(back) => pair = back,
                }
            }
            None
        });
        lost.map(|(result, _unused)| result)
    }

    /// Applies `decide`'s answer if the key has not changed since, or asks again.
    pub fn update(
        &self,
        hash: u32,
        mut key: K,
        mut decide: impl FnMut(Option<&V>) -> Update<V>,
    ) -> Option<V>
    where
        V: Clone,
    {
        let [mut storing, mut passing] =
            [StoreMode::Store, StoreMode::Transient].map(|mode| WriteAttempt::new(hash, mode));
        self.table.write(|writer| {
            loop {
                let found = find(*writer, hash, &key);
                let current = found.and_then(|found| self.fresh_value(found.live()));
                let fresh = found.filter(|_| current.is_some());
                let update = decide(current);
                if matches!(update, Update::Keep) {
                    fresh.inspect(|found| self.record_use(*found));
                    return current.cloned();
                }
                let Some(new) = self.replacement(hash, &key, fresh, update) else {
                    if self.remove_found(writer, found) {
                        return None;
                    }
                    continue;
                };
                let attempt = if new.is_transient { &mut passing } else { &mut storing };
                match self.store(writer, found, (key, new.value.clone()), &new.stamp, attempt) {
                    Ok(()) => {
                        supersede(found);
                        return Some(new.value);
                    }
                    Err(back) => key = back.0,
                }
            }
        })
    }

    /// False if the key has changed since it was `found`.
    fn remove_found<'g>(&self, writer: Writer<'g, K, V>, found: Option<Found<'g, K, V>>) -> bool {
        found.is_none_or(|found| self.discard(writer, found, RemovalCause::Invalidated).is_ok())
    }

    /// What `update` stores in place of the `fresh` entry, if anything.
    fn replacement(
        &self,
        hash: u32,
        key: &K,
        fresh: Option<Found<'_, K, V>>,
        update: Update<V>,
    ) -> Option<Replacement<V>> {
        let inherited = || {
            let entry = fresh.map(|found| found.entry());
            entry.map_or_else(Overrides::default, |old| {
                Overrides::of_entry(old.detail(), old.extras())
            })
        };
        let keeps_deadline = matches!(update, Update::SetKeepingDeadline(_));
        let (value, overrides, mode) = match update {
            Update::Keep | Update::Remove => return None,
            Update::Set(value) | Update::SetKeepingDeadline(value) => {
                (Some(value), inherited(), StoreMode::Store)
            }
            Update::SetItem(item) => item.into_parts(),
        };
        let value = value?;
        let mut stamp = self.stamp_for(hash, key, &value, overrides, 0);
        if let Some(old) = fresh.filter(|_| keeps_deadline)
            && let Some(life) = self.stamped_life(old.live())
        {
            let is_plain = old.entry().detail().is_none();
            self.settings.expiry.keep_deadline(&mut stamp, &life, is_plain);
        }
        Some(Replacement { value, stamp, is_transient: mode == StoreMode::Transient })
    }
}
