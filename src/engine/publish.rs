//! Ending a lease with what its loader brought.

use super::counters::Count;
use super::evict::{LockMode, prefetch_for_admission};
use super::leased::{leased, leased_at_once};
use super::tags::stamp_tags;
use super::write::{WriteAttempt, access_after_load};
use super::{Engine, RemovalCause};
use crate::policy::Access;
use crate::raw::table::Found;
use crate::runtime::time::Nanos;
use crate::value::flight::Flight;
use crate::value::item::StoreMode;
use crate::value::lifetime::Overrides;

/// A loaded value, and what is known of its load.
pub(crate) struct Publication<V> {
    pub value: V,
    pub overrides: Overrides,
    pub mode: StoreMode,
    pub load_time: Nanos,
    /// The tag generation when the loader began.
    pub tag_generation: u64,
    /// Whether a caller is given the value. A refresh that nobody waits for is no use of the key.
    pub is_use: bool,
}

impl<K, V> Engine<K, V> {
    /// The usual end of a key's first load: a value with no overrides goes into its
    /// placeholder. Gives it back if that will not do, for [`publish`](Self::publish).
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn publish_in_place(&self, hash: u32, flight: &Flight<V>, value: V) -> Result<(), V> {
        let (Some(plain), true) = (&self.plain, self.publishes_in_place) else { return Err(value) };
        let stamp = plain.stamp(self.clock.now(), hash);
        if !self.can_hold(&stamp) {
            return Err(value);
        }
        self.table.write(
            #[cfg_attr(not(debug_assertions), inline(always))]
            |writer| {
                let Some(found) = leased_at_once(*writer, hash, flight) else { return Err(value) };
                let mut locked = writer.lock(hash);
                prefetch_for_admission(*writer, &mut locked, hash);
                let access = Access::new(locked.extra().policy.era());
                found.entry().set_access(access.0);
                locked.fill(found, value, stamp.until, stamp.gone_at)?;
                self.add_to_policy(writer, locked, found.entry(), 1, LockMode::Wait);
                Ok(())
            },
        )
    }

    /// The usual end of a refresh: one plain entry takes the place of another, so the budget does
    /// not have to know. Gives the pair back if that will not do, for [`publish`](Self::publish).
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn publish_over_plain(
        &self,
        hash: u32,
        flight: &Flight<V>,
        pair: (K, V),
        is_use: bool,
    ) -> Result<(), (K, V)> {
        let (Some(plain), true) = (&self.plain, self.publishes_in_place) else { return Err(pair) };
        let stamp = plain.stamp(self.clock.now(), hash);
        self.table.write(
            #[cfg_attr(not(debug_assertions), inline(always))]
            |writer| {
                let is_plain = |found: &Found<'_, K, V>| {
                    !found.is_placeholder() && found.entry().detail().is_none()
                };
                let Some(found) = leased_at_once(*writer, hash, flight).filter(is_plain) else {
                    return Err(pair);
                };
                writer.replace(found, pair, &stamp, access_after_load(found, is_use))?;
                // A sweep passes over a key that is loading, so have it look again.
                writer.ends_sooner(hash, stamp.gone_at);
                self.announce_removal(writer, found, RemovalCause::Replaced);
                Ok(())
            },
        )
    }

    /// Stores a load's result. Returns whether it did, and the last tag generation whose
    /// callers may take the value.
    #[inline(never)]
    pub fn publish(
        &self,
        hash: u32,
        flight: &Flight<V>,
        key: K,
        new: Publication<V>,
    ) -> (bool, u64) {
        let mut stamp = self.stamp_for(hash, &key, &new.value, new.overrides, new.load_time);
        if !new.is_use && self.settings.expiry.idle.is_some() {
            let last_used = leased(self.table.read(&self.table.pin()), hash, flight)
                .and_then(|old| old.entry().last_used());
            last_used.inspect(|&at| self.settings.expiry.keep_last_use(&mut stamp, at));
        }
        let (mut pair, mut attempt) = ((key, new.value), WriteAttempt::new(hash, new.mode));
        attempt.is_use = new.is_use;
        let is_outdated = || {
            stamp_tags(&stamp)
                .is_some_and(|tags| self.tags.invalidated_since(tags, new.tag_generation))
        };
        // Indexed first: either an invalidation finds this load there, or the load finds it below.
        self.index_tags(&stamp, flight.id, &mut attempt);
        let is_stored = if is_outdated() {
            self.release(hash, flight);
            false
        } else {
            self.table.write(|writer| {
                while let Some(found) = leased(*writer, hash, flight) {
                    match self.store(writer, Some(found), pair, &stamp, &mut attempt) {
                        Ok(()) => return true,
                        Err(back) => pair = back,
                    }
                }
                self.drop_after_write(writer, pair);
                false
            })
        };
        if !is_stored {
            self.counters.bump(Count::Superseded);
        }
        // Asked again now that nobody can join, for those who joined after an invalidation.
        (is_stored, if is_outdated() { new.tag_generation } else { u64::MAX })
    }

    /// Ends a lease whose load found that the key has no value. False if it was superseded.
    pub fn publish_absence(&self, hash: u32, flight: &Flight<V>) -> bool {
        self.table.write(|writer| {
            while let Some(found) = leased(*writer, hash, flight) {
                if self.discard(writer, found, RemovalCause::Invalidated).is_ok() {
                    return true;
                }
            }
            false
        })
    }
}
