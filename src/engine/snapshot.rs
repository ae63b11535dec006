//! Entries on their way into a snapshot and back. All that snapshots need of the engine is here.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashSet};
use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::evict::handle;
use super::restores::Restoring;
use super::scan::Cursor;
use super::write::WriteAttempt;
use super::{Engine, Reader, find};

use crate::policy::{Access, Cost};
use crate::raw::table::Found;
use crate::runtime::time::{FOREVER, Nanos};
use crate::value::item::StoreMode;
use crate::value::lifetime::{Overrides, Stamp, Tags};

/// How long eviction would keep a value goes from 0 to 15, and a pinned one comes above that.
pub(crate) const PINNED: u8 = 16;
/// So many of the hottest values come first, in order. To order them all would take memory in
/// proportion to the cache.
const ORDERED_VALUES: usize = 1 << 15;
const LOOKUPS_PER_PIN: usize = 32;
const STORES_PER_LESSON: usize = 64;

/// The total weight of the values of each standing.
pub(crate) type Weights = [u64; PINNED as usize + 1];

/// All that is kept of an entry beside its key and value.
#[derive(Debug)]
pub(crate) struct Saved {
    pub standing: u8,
    pub weight: u32,
    /// When the value was stored and last used. Either is negative if that was before the save
    /// began.
    pub born: i64,
    pub last_used: i64,
    pub ttl: Nanos,
    pub has_own_ttl: bool,
    pub is_marked_stale: bool,
    /// The stale windows and the time kept after them, where they are not the cache's.
    pub revalidate: Option<Nanos>,
    pub if_error: Option<Nanos>,
    pub kept: Option<Nanos>,
    pub load_time: Nanos,
    /// What eviction by load time goes by.
    pub cost: Option<Nanos>,
    pub tags: Option<Arc<Tags>>,
}

/// What a snapshot keeps of the cache as a whole.
#[derive(Clone, Copy)]
pub(crate) struct Profile {
    pub ttl: Nanos,
    pub recency_share: u16,
    pub weights: Weights,
}

/// What a first pass over the cache has found.
pub(crate) struct Survey {
    pub profile: Profile,
    /// Hashes, hottest first.
    hottest: Vec<u32>,
}

impl<K, V> Engine<K, V> {
    fn saved_standing(&self, found: Found<'_, K, V>) -> u8 {
        let is_pinned = found.entry().extras().is_some_and(|extras| extras.is_pinned);
        if is_pinned { PINNED } else { Access(found.entry().access()).standing(self.era()) }
    }

    pub fn survey(&self) -> Survey {
        let (mut weights, mut hottest) = (Weights::default(), BinaryHeap::new());
        let mut cursor = Cursor::default();
        let mut count = |found: Found<'_, K, V>| {
            let standing = self.saved_standing(found);
            weights[usize::from(standing)] += u64::from(found.entry().weight());
            let rank = Reverse((standing, found.entry().hash()));
            if hottest.len() < ORDERED_VALUES {
                hottest.push(rank);
            } else if let Some(mut coldest) = hottest.peek_mut().filter(|it| it.0.0 < standing) {
                *coldest = rank;
            }
        };
        while self.scan_step(&mut cursor, |found| _ = found.value().map(|_| count(found))) {}
        let (ttl, recency_share) = (self.settings.expiry.ttl, self.policy.recency_share());
        let hottest = hottest.into_sorted_vec().iter().map(|rank| rank.0.1).collect();
        Survey { profile: Profile { ttl, recency_share, weights }, hottest }
    }

    /// Shows `visit` every value that can still be served, under no pin, with its times counted
    /// from `began`. A key that is there throughout is shown exactly once.
    pub fn export<E>(
        &self,
        survey: &Survey,
        began: Nanos,
        mut visit: impl FnMut(&K, &V, &Saved) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut shown = HashSet::<u32, ahash::RandomState>::default();
        for hashes in survey.hottest.chunks(LOOKUPS_PER_PIN) {
            self.export_step(began, &mut visit, |reader| {
                let mut entries = Vec::new();
                for &hash in hashes.iter().filter(|hash| shown.insert(**hash)) {
                    add_all_with_hash(reader, hash, &mut entries);
                }
                entries
            })?;
        }
        let mut cursor = Cursor::default();
        while !self.table.is_scanned(&cursor) {
            self.export_step(began, &mut visit, |reader| {
                let mut entries = reader.scan_step(&mut cursor).unwrap_or_default();
                entries.retain(|found| !shown.contains(&found.entry().hash()));
                entries
            })?;
        }
        Ok(())
    }

    fn export_step<E>(
        &self,
        began: Nanos,
        visit: &mut impl FnMut(&K, &V, &Saved) -> Result<(), E>,
        choose: impl for<'g> FnOnce(Reader<'g, K, V>) -> Vec<Found<'g, K, V>>,
    ) -> Result<(), E> {
        let (held, described) = {
            let pin = self.table.pin();
            let (mut entries, mut described) = (choose(self.table.read(&pin)), Vec::new());
            entries.retain(|found| {
                self.describe(*found, began).map(|it| described.push(it)).is_some()
            });
            (self.table.hold(&entries), described)
        };
        held.entries().iter().zip(&described).try_for_each(|(entry, saved)| {
            entry.value().map_or(Ok(()), |value| visit(entry.key(), value, saved))
        })
    }

    /// `None` if the entry has no value that can be served.
    fn describe(&self, found: Found<'_, K, V>, began: Nanos) -> Option<Saved> {
        let (entry, expiry) = (found.entry(), &self.settings.expiry);
        let life = self.stamped_life(found.live())?;
        if self.unless_used(found.live(), life).is_gone(began) {
            return None;
        }
        let own = Overrides::of_entry(entry.detail(), entry.extras());
        // A mark has overwritten `expires`, but the windows still count from the TTL's end.
        let ttl_end = life.stale_until - own.revalidate.unwrap_or(expiry.revalidate);
        let last_used = entry.last_used().filter(|_| expiry.idle.is_some()).unwrap_or(began);
        Some(Saved {
            standing: self.saved_standing(found),
            weight: entry.weight(),
            born: life.born as i64 - began as i64,
            last_used: last_used as i64 - began as i64,
            ttl: ttl_end.saturating_sub(life.born),
            has_own_ttl: own.has_own_ttl,
            is_marked_stale: life.is_marked(),
            revalidate: own.revalidate.filter(|window| *window != expiry.revalidate),
            if_error: own.if_error.filter(|window| *window != expiry.if_error),
            kept: own.kept.filter(|span| *span != expiry.kept),
            load_time: entry.detail().map_or(0, |detail| detail.load_time()),
            cost: self.policy.cost(handle(entry)).map(Cost::time),
            tags: own.tags,
        })
    }
}

fn add_all_with_hash<'g, K, V>(
    reader: Reader<'g, K, V>,
    hash: u32,
    entries: &mut Vec<Found<'g, K, V>>,
) {
    let mut met: Vec<Found<'g, K, V>> = Vec::new();
    while let Some(found) =
        reader.find(hash, |live| met.iter().all(|seen| seen.entry().cell() != live.entry().cell()))
    {
        met.push(found);
    }
    // A key that was overwritten meanwhile may have been met twice, and both lead to one entry now.
    let first = entries.len();
    for found in met.into_iter().filter_map(Found::again) {
        if entries[first..].iter().all(|seen| seen.entry().cell() != found.entry().cell()) {
            entries.push(found);
        }
    }
}

/// Stores a snapshot's values in a cache.
pub(crate) struct Importer<'a, K, V> {
    engine: &'a Engine<K, V>,
    restoring: Restoring<'a>,
    /// When the save began, on this cache's clock.
    began: i128,
    /// Its weights are those of the values that are still to come.
    profile: Profile,
    stored: usize,
    /// The saved weight of the values so far, and the weight here of those that can be served.
    /// Their ratio allows for another weigher, and for what has expired.
    seen: (u64, u64),
}

impl<'a, K: Eq, V> Importer<'a, K, V> {
    /// For a snapshot that was begun `since` ago.
    pub fn new(
        engine: &'a Engine<K, V>,
        restoring: Restoring<'a>,
        since: Nanos,
        profile: Profile,
    ) -> Self {
        let began = i128::from(engine.clock.exact()) - i128::from(since);
        Self { engine, restoring, began, profile, stored: 0, seen: (0, 0) }
    }

    /// Returns how many values were stored.
    pub fn finish(self) -> usize {
        self.teach_policy();
        self.stored
    }

    /// A cache that has mostly its own values has learnt more from those.
    fn teach_policy(&self) {
        if self.stored > self.engine.len() / 2 {
            self.engine.policy.set_recency_share(self.profile.recency_share);
        }
    }

    pub fn import(&mut self, hash: u32, pair: (K, V), saved: Saved) {
        // All along, so that the queues fill in their old proportions.
        if self.stored.is_multiple_of(STORES_PER_LESSON) {
            self.teach_policy();
        }
        let (engine, standing) = (self.engine, saved.standing.min(PINNED));
        let to_come = &mut self.profile.weights[usize::from(standing)];
        *to_come = to_come.saturating_sub(saved.weight.into());
        self.seen.0 = self.seen.0.saturating_add(saved.weight.into());
        let (tags, cost) = (saved.tags.clone(), engine.cost(saved.cost));
        let Some(stamp) = self.stamp(hash, &pair, saved) else { return };
        self.seen.1 = self.seen.1.saturating_add(stamp.weight.into());
        if !engine.can_hold(&stamp) || standing < PINNED && !self.has_room(&stamp, standing) {
            return;
        }
        let (mut unstored, mut attempt) = (Some(pair), WriteAttempt::new(hash, StoreMode::Store));
        attempt.cost = cost;
        engine.wait_for_memory();
        engine.table.write(|writer| {
            self.restoring.unless_changed(hash, tags.as_deref().map_or(&[], |tags| tags), || {
                // Whatever the key has by now is newer, even if that is only a running load.
                while let Some(pair) = unstored.take_if(|it| find(*writer, hash, &it.0).is_none()) {
                    unstored = engine.store(writer, None, pair, &stamp, &mut attempt).err();
                }
            });
            if let Some(found) = writer.find(hash, |_| unstored.is_none()) {
                // It may be another key's, which costs a little accuracy.
                found.entry().set_access(Access::restored(engine.era(), standing).0);
            }
        });
        self.stored += usize::from(unstored.is_none());
    }

    /// Whether the value fits with nothing evicted, and leaves room for the hotter ones to come.
    fn has_room(&self, stamp: &Stamp, standing: u8) -> bool {
        let hotter =
            self.profile.weights[usize::from(standing) + 1..].iter().map(|weight| *weight as f64);
        let reserved = hotter.sum::<f64>() * (self.seen.1 as f64 / self.seen.0.max(1) as f64);
        let room = self.engine.capacity().saturating_sub(self.engine.weight());
        u64::from(stamp.weight).saturating_add(reserved as u64) <= room
    }

    /// `None` if the value cannot be served any more. Runs the user's weigher and TTL function.
    fn stamp(&self, hash: u32, (key, value): &(K, V), saved: Saved) -> Option<Stamp> {
        let (settings, now) = (&self.engine.settings, self.engine.clock.checked());
        let expiry = &settings.expiry;
        let ttl_of = settings.ttl_of.as_ref().filter(|_| !saved.has_own_ttl);
        let longest = match ttl_of.and_then(|ttl_of| ttl_of(key, value)) {
            Some(ttl) => ttl,
            // Downwards only, and so that values of one age do not all expire at once.
            None if expiry.ttl < self.profile.ttl => expiry.jittered(expiry.ttl, -fastrand::f64()),
            None => FOREVER,
        };
        let true_born = (self.began + i128::from(saved.born)).min(now.into());
        let born = true_born.max(1) as Nanos;
        let ttl = match saved.ttl.min(longest) {
            FOREVER => FOREVER,
            // A value that is older than the clock keeps its deadlines, if not its age.
            ttl => Nanos::try_from(i128::from(ttl) + true_born - i128::from(born)).ok()?,
        };
        let weight = settings.eviction.weigher.as_ref().map_or(1, |weigh| weigh(key, value).max(1));
        let mut overrides = Overrides {
            ttl: saved.has_own_ttl.then_some(ttl),
            has_own_ttl: saved.has_own_ttl,
            is_jittered: true,
            revalidate: saved.revalidate.map(|window| window.min(FOREVER)),
            if_error: saved.if_error.map(|window| window.min(FOREVER)),
            kept: saved.kept.map(|span| span.min(FOREVER)),
            tags: saved.tags,
            is_pinned: saved.standing >= PINNED,
            ..Overrides::default()
        };
        if let Some(plain) = &self.engine.plain
            && !saved.is_marked_stale
            && expiry.is_usual(&overrides, weight, saved.load_time)
        {
            let stamp = ManuallyDrop::into_inner(plain.stamp(born, hash));
            let life = plain.lifetime(expiry, stamp.until, hash);
            if life.expires == born + ttl {
                return (!life.is_gone(now)).then_some(stamp);
            }
        }
        overrides.ttl = Some(ttl);
        let stamp = expiry.stamp(born, overrides, weight, saved.load_time);
        let last_used = (self.began + i128::from(saved.last_used)).clamp(0, now.into()) as Nanos;
        let stamp = expiry.restamp(stamp, last_used, saved.is_marked_stale);
        (stamp.gone_at > now).then_some(stamp)
    }
}
