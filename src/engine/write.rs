//! Storing a value: lock-free over a present key, under the shard's lock for a new one.

use std::mem::ManuallyDrop;
use std::sync::{Arc, Weak};

use super::evict::{LockMode, prefetch_for_admission};
use super::{Engine, RemovalCause, Writer, find};
use crate::policy::{Access, Era};
use crate::raw::entry::{Content, EntryRef};
use crate::raw::table::{Absence, Found};
use crate::runtime::time::Nanos;
use crate::value::flight::Flight;
use crate::value::history::History;
use crate::value::item::{Item, StoreMode};
use crate::value::lifetime::{Overrides, Stamp, Tags};

/// One write, across its retries.
pub(super) struct WriteAttempt<V> {
    pub hash: u32,
    /// The tags that have been indexed for it.
    pub indexed: Weak<Tags>,
    /// False for the cache's own work, such as a refresh that nobody waits for.
    pub is_use: bool,
    /// What the new entry starts with, if it is not simply fresh. Only a load's result has one.
    pub history: Option<History<V>>,
    lock_mode: LockMode,
    pub mode: StoreMode,
    absence: Absence,
    /// The shard's lock was taken, and there was no patience to wait.
    gave_up: bool,
}

impl<V> WriteAttempt<V> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn new(hash: u32, mode: StoreMode) -> Self {
        let absence = Absence::default();
        Self {
            hash,
            indexed: Weak::new(),
            is_use: true,
            history: None,
            lock_mode: LockMode::Wait,
            mode,
            absence,
            gave_up: false,
        }
    }
}

impl<K: Eq, V> Engine<K, V> {
    #[inline(never)]
    pub fn insert_item(&self, hash: u32, key: K, item: Item<V>) {
        let (Some(value), overrides, mode) = item.into_parts() else {
            self.invalidate(hash, &key);
            return;
        };
        let stamp = self.stamp_for(hash, &key, &value, overrides, 0);
        // Only a lease can know that the value it replaces is the same.
        let mode = if mode == StoreMode::Transient { mode } else { StoreMode::Store };
        let attempt = WriteAttempt::new(hash, mode);
        let _ = self.table.write(|writer| self.put(writer, (key, value), &stamp, attempt));
    }

    /// Makes room first, since a debt could not be paid without waiting.
    pub fn try_insert(&self, hash: u32, key: K, value: V) -> Result<(), (K, V)> {
        let stamp = self.stamp_for(hash, &key, &value, Overrides::default(), 0);
        self.table.write(|writer| {
            let old = find(*writer, hash, &key).filter(|found| !found.is_placeholder());
            let growth = i64::from(stamp.weight) - old.map_or(0, |f| f.entry().weight().into());
            // A value that pinned ones leave no room for is stored and evicted, as by `insert`.
            let needs_room = growth > 0 && i64::from(stamp.weight) <= self.budget.unpinned_room();
            if needs_room && !self.evict_until_fits(writer, hash, growth, i64::MAX, LockMode::Try) {
                return Err((key, value));
            }
            let attempt = WriteAttempt {
                lock_mode: LockMode::Try,
                ..WriteAttempt::new(hash, StoreMode::Store)
            };
            self.put(writer, (key, value), &stamp, attempt)
        })
    }

    /// Fails only without patience.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn put(
        &self,
        writer: Writer<'_, K, V>,
        mut pair: (K, V),
        stamp: &Stamp,
        mut attempt: WriteAttempt<V>,
    ) -> Result<(), (K, V)> {
        loop {
            let found = find(*writer, attempt.hash, &pair.0);
            match self.store(writer, found, pair, stamp, &mut attempt) {
                Ok(()) => {
                    supersede(found);
                    return Ok(());
                }
                Err(back) if attempt.gave_up => return Err(back),
                Err(back) => pair = back,
            }
        }
    }
}

impl<K, V> Engine<K, V> {
    /// Runs the user's weigher and TTL function.
    pub(super) fn stamp_for(
        &self,
        hash: u32,
        key: &K,
        value: &V,
        mut overrides: Overrides,
        load_time: Nanos,
    ) -> Stamp {
        let settings = &self.settings;
        // Weightless entries would be unbounded in number.
        let weight = settings.eviction.weigher.as_ref().map_or(1, |weigh| weigh(key, value).max(1));
        overrides.ttl = overrides.ttl.or_else(|| settings.ttl_of.as_ref()?(key, value));
        // The index of tags tells entries apart by this allocation.
        overrides.tags = overrides.tags.map(|tags| Arc::new(Arc::unwrap_or_clone(tags)));
        match &self.plain {
            Some(plain) if settings.expiry.is_usual(&overrides, weight, load_time) => {
                ManuallyDrop::into_inner(plain.stamp(self.clock.now(), hash))
            }
            _ => settings.expiry.stamp(self.clock.now(), overrides, weight, load_time),
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn can_hold(&self, stamp: &Stamp) -> bool {
        u64::from(stamp.weight) <= self.budget.capacity()
    }

    /// Puts the pair in place of exactly what was `found`, or gives it back.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn store<'g>(
        &self,
        writer: Writer<'g, K, V>,
        found: Option<Found<'g, K, V>>,
        pair: (K, V),
        stamp: &Stamp,
        attempt: &mut WriteAttempt<V>,
    ) -> Result<(), (K, V)> {
        if attempt.mode == StoreMode::Transient || !self.can_hold(stamp) {
            return self.turn_away(writer, found, pair, attempt.mode);
        }
        self.index_tags(stamp, 0, attempt);
        // Whoever calls this tells the waiters, with `supersede` or with its own result.
        found.inspect(|found| self.before_overtaking(*found, attempt.history.as_ref()));
        match found {
            Some(found) if !found.is_placeholder() => {
                self.overwrite(writer, found, pair, stamp, attempt)
            }
            placeholder => self.admit_any(writer, placeholder, pair, stamp, attempt),
        }
    }

    /// A value that is not kept still outdates the old one.
    #[cold]
    fn turn_away<'g>(
        &self,
        writer: Writer<'g, K, V>,
        found: Option<Found<'g, K, V>>,
        pair: (K, V),
        mode: StoreMode,
    ) -> Result<(), (K, V)> {
        // An unchanged value is reported once, as the pair.
        let cause = (mode != StoreMode::Unchanged).then_some(RemovalCause::Replaced);
        if found.is_some_and(|found| self.remove_entry(writer, found, cause).is_err()) {
            return Err(pair);
        }
        match mode {
            StoreMode::Transient => self.drop_after_write(writer, pair),
            _ => self.announce_rejection(writer, pair),
        }
        Ok(())
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn overwrite<'g>(
        &self,
        writer: Writer<'g, K, V>,
        found: Found<'g, K, V>,
        pair: (K, V),
        stamp: &Stamp,
        attempt: &WriteAttempt<V>,
    ) -> Result<(), (K, V)> {
        let access = access_after_load(found, attempt.is_use);
        let new = writer.replace(found, pair, stamp, access, attempt.history.as_ref())?;

        if !only_postpones(found, stamp) || self.budget.is_weighted() || self.has_listener() {
            self.charge_pins(Some(found.entry()), Some(new));
            self.after_overwrite(writer, found, (stamp.weight, stamp.gone_at), attempt);
        }
        Ok(())
    }

    #[inline(never)]
    fn after_overwrite<'g>(
        &self,
        writer: Writer<'g, K, V>,
        old: Found<'g, K, V>,
        (weight, gone_at): (u32, Nanos),
        attempt: &WriteAttempt<V>,
    ) {
        writer.ends_sooner(attempt.hash, gone_at);
        let excess = self.budget.charge(i64::from(weight) - i64::from(old.entry().weight()), 0);
        self.evict_excess(writer, attempt.hash, excess, attempt.lock_mode);
        if attempt.mode != StoreMode::Unchanged {
            self.announce_removal(writer, old, RemovalCause::Replaced);
        }
    }

    #[inline(never)]
    fn admit_any<'g>(
        &self,
        writer: Writer<'g, K, V>,
        placeholder: Option<Found<'g, K, V>>,
        pair: (K, V),
        stamp: &Stamp,
        attempt: &mut WriteAttempt<V>,
    ) -> Result<(), (K, V)> {
        self.admit(writer, placeholder, pair, stamp, attempt)
    }

    /// Gives a value to a key that has none, and hands it to the policy.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn admit<'g>(
        &self,
        writer: Writer<'g, K, V>,
        placeholder: Option<Found<'g, K, V>>,
        pair: (K, V),
        stamp: &Stamp,
        attempt: &mut WriteAttempt<V>,
    ) -> Result<(), (K, V)> {
        let hash = attempt.hash;
        self.table.prefetch_lock(hash);
        let Some(mut locked) = attempt.lock_mode.lock(writer, hash) else {
            attempt.gave_up = true;
            return Err(pair);
        };
        prefetch_for_admission(*writer, &mut locked, hash);
        let access = Access::new(locked.extra().policy.era()).0;
        let entry = match placeholder {
            Some(found) => {
                let entry = writer.replace(found, pair, stamp, access, attempt.history.as_ref())?;
                writer.ends_sooner(hash, stamp.gone_at);
                entry
            }
            None if locked.confirm(&mut attempt.absence) => {
                locked.admit(pair.0, Content::Value(pair.1, stamp), access, stamp.gone_at)
            }
            None => return Err(pair),
        };
        self.add_to_policy(writer, locked, entry, stamp.weight, attempt.lock_mode);
        Ok(())
    }
}

/// Whether a plain, fresh entry gives way to a plain one that ends no sooner.
#[cfg_attr(not(debug_assertions), inline(always))]
fn only_postpones<K, V>(old: Found<'_, K, V>, stamp: &Stamp) -> bool {
    let word = old.live().word();
    word.is_fresh_at(stamp.born)
        && !word.is_fresh_at(stamp.until)
        && !old.entry().has_tail()
        && stamp.tail.is_none()
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn access_after_load<K, V>(old: Found<'_, K, V>, is_use: bool) -> u16 {
    if is_use { access_after_overwrite(old.entry(), old.era()) } else { old.entry().access() }
}

/// An overwrite counts as a use.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) fn access_after_overwrite<K, V>(old: EntryRef<'_, K, V>, era: u16) -> u16 {
    let access = Access(old.access());
    access.after_hit(Era(era)).unwrap_or(access).0
}

/// Sends the waiters of the loads that a write has superseded to the written value.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) fn supersede<K, V>(found: Option<Found<'_, K, V>>) {
    found.inspect(|found| found.live().flights().for_each(Flight::dismiss_waiters));
}
