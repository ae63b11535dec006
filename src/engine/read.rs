//! Reads. They take no lock, and a repeated hit writes nothing shared.

use std::cmp::Reverse;
use std::hint::cold_path;

use equivalent::Equivalent;

use super::scan::Cursor;
use super::{Engine, Reader, find};
use crate::engine::counters::Count;
use crate::policy::Access;
use crate::raw::entry::{EntryRef, Live};
use crate::raw::reclaim::{BriefPin, Pin, ViewPin, prefetch};
use crate::raw::table::{Candidate, Found, QuickLookup};
use crate::value::lifetime::Lifetime;

impl<K, V> Engine<K, V> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn pin(&self) -> BriefPin<'_> {
        self.table.pin()
    }

    #[inline]
    pub fn pin_view(&self) -> ViewPin<'_> {
        self.table.pin_view()
    }

    /// The key's value, if it is fresh.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn get<'g, Q>(&'g self, pin: &'g Pin, hash: u32, key: &Q) -> Option<&'g V>
    where
        Q: Equivalent<K> + ?Sized,
    {
        let reader = self.table.read(pin);
        match reader.home(hash).quick_lookup() {
            QuickLookup::Candidate(likely) if let Some(value) = self.hit_on(&likely, key) => {
                self.count_hit(hash);
                Some(value)
            }
            QuickLookup::Absent => self.miss(),
            _ => self.get_by_search(reader, hash, key),
        }
    }

    /// The caller must then [count the hit](Self::count_hit).
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn hit_on<'g, Q>(&self, likely: &Candidate<'g, K, V>, key: &Q) -> Option<&'g V>
    where
        Q: Equivalent<K> + ?Sized,
    {
        let entry = likely.entry();
        if !key.equivalent(entry.key()) {
            return None;
        }
        let value = entry.fresh_at_tick(&self.clock)?;
        self.note_access(entry);
        Some(value)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn count_hit(&self, hash: u32) {
        self.popularity.note_hit(|| hash);
        self.count_read(Count::Hits);
    }

    #[inline(never)]
    fn get_by_search<'g, Q>(&self, reader: Reader<'g, K, V>, hash: u32, key: &Q) -> Option<&'g V>
    where
        Q: Equivalent<K> + ?Sized,
    {
        let Some(found) = find(reader, hash, key) else { return self.miss() };
        let Some(value) = self.use_fresh(found) else { return self.miss() };
        self.count_read(Count::Hits);
        Some(value)
    }

    /// The entry's value, if it is fresh, for a call that gives it to the user.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn use_fresh<'g>(&self, found: Found<'g, K, V>) -> Option<&'g V> {
        self.fresh_value(found.live()).inspect(|_| self.record_use(found))
    }

    /// Tells the eviction policy and time-to-idle that the user was given this value.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn record_use(&self, found: Found<'_, K, V>) {
        self.note_use(found.entry());
        self.postpone_idleness(found.entry());
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn note_use(&self, entry: EntryRef<'_, K, V>) {
        self.note_access(entry);
        self.popularity.note_hit(|| entry.hash());
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn note_access(&self, entry: EntryRef<'_, K, V>) {
        if let Some(access) = Access(entry.access()).after_hit(self.era()) {
            cold_path();
            entry.set_access(access.0);
        }
    }

    /// As `get`, but leaves no trace.
    pub fn peek<'g, Q>(&'g self, pin: &'g Pin, hash: u32, key: &Q) -> Option<&'g V>
    where
        Q: Equivalent<K> + ?Sized,
    {
        self.fresh_value(find(self.table.read(pin), hash, key)?.live())
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn fresh_value<'g>(&self, live: Live<'g, K, V>) -> Option<&'g V> {
        let is_fresh = |life: Lifetime| life.is_fresh(self.clock.now_for(life.expires));
        if live.word().is_fresh_at(self.clock.horizon()) || is_fresh(self.life(live)?) {
            live.value()
        } else {
            None
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn postpone_idleness(&self, entry: EntryRef<'_, K, V>) {
        if self.settings.expiry.idle.is_some() {
            entry.use_at(self.clock.now());
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn count_read(&self, count: Count) {
        if self.settings.counts_hits {
            cold_path();
            self.counters.bump(count);
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn miss<T>(&self) -> Option<T> {
        self.count_read(Count::Misses);
        None
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn prefetch_bucket(&self, pin: &Pin, hash: u32) {
        self.table.read(pin).home(hash).prefetch();
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn prefetch_entry(&self, pin: &Pin, hash: u32) {
        if let QuickLookup::Candidate(likely) = self.table.read(pin).home(hash).quick_lookup() {
            prefetch(likely.entry().cell().as_ptr());
        }
    }

    /// Shows `visit` the next few fresh entries. False if the scan was over.
    pub fn scan_fresh(&self, cursor: &mut Cursor, mut visit: impl FnMut(&K, &V)) -> bool {
        self.scan_step(cursor, |found| {
            if let Some(value) = self.fresh_value(found.live()) {
                visit(found.entry().key(), value);
            }
        })
    }

    /// Up to `limit` keys with a value to serve, hottest first.
    pub fn hottest(&self, limit: usize) -> Vec<K>
    where
        K: Clone,
    {
        let samples = self.popularity.counts();
        let (mut cursor, mut ranked, mut to_beat) = (Cursor::default(), Vec::new(), None);
        loop {
            let has_more = self.scan_step(&mut cursor, |found| {
                let sampled = samples.get(&found.entry().hash()).copied().unwrap_or(0);
                let heat = Some((sampled, Access(found.entry().access()).heat(self.era())));
                if heat > to_beat && !self.is_gone(found.live()) {
                    ranked.push((heat, found.entry().key().clone()));
                }
            });
            if !has_more || ranked.len() / 2 > limit {
                ranked.sort_by_key(|(heat, _)| Reverse(*heat));
                ranked.truncate(limit);
                to_beat = ranked.last().and_then(|(heat, _)| *heat);
            }
            if !has_more {
                return ranked.into_iter().map(|(_, key)| key).collect();
            }
        }
    }

    /// The mean number of buckets that a hit visits, and that a miss does.
    #[cfg(feature = "internals")]
    pub fn probe_lengths(&self, pin: &Pin) -> (f64, f64) {
        self.table.read(pin).probe_lengths()
    }
}
