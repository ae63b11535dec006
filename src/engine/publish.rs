//! Ending a load with its loader's answer.
//!
//! One rule holds for every answer. It is stored if its load is still in the key's history. That
//! ends the loads that began before it, and leaves those that began after it to replace it.

use std::ops::Range;
use std::sync::Arc;

use super::counters::Count;
use super::decide::Wish;
use super::leased::{is_first_load, leased};
use super::release::Release;
use super::tags::stamp_tags;
use super::write::WriteAttempt;
use super::{Engine, RemovalCause, Writer};
use crate::policy::Access;
use crate::raw::table::{FirstLease, Found, QuickLookup};
use crate::runtime::time::Nanos;
use crate::runtime::util::unusual;
use crate::value::flight::{Flight, Work};
use crate::value::history::{Finding, FindingKind, History, Load, Mark};
use crate::value::item::StoreMode;
use crate::value::lifetime::{Lifetime, Overrides, Stamp};

/// How long callers expect private answers after one that has no TTL.
const PRIVATE_FOR: Nanos = 120_000_000_000;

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

/// What became of an answer.
pub(crate) struct Published<V> {
    pub is_stored: bool,
    /// When the value is fresh, from now on. Empty if it was not kept.
    pub fresh: Range<Nanos>,
    /// The last tag generation whose callers may take it.
    pub good_through: u64,
    /// The key's other loads that it has ended. Their waiters are to get it too.
    pub ended: Vec<Arc<Flight<V>>>,
}

impl<V> Published<V> {
    /// It was stored if there is a list of the loads that it has `ended`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn new(ended: Option<Vec<Arc<Flight<V>>>>) -> Self {
        let is_stored = ended.is_some();
        Self { is_stored, fresh: 0..0, good_through: u64::MAX, ended: ended.unwrap_or_default() }
    }
}

/// The key's other loads, as one load's answer divides them.
struct OtherLoads<V> {
    ended: Vec<Arc<Flight<V>>>,
    going_on: Vec<Load<V>>,
    /// That of the load which answers.
    mark: Mark,
    missed_value: bool,
}

impl<V> OtherLoads<V> {
    /// `None` if the answer is void.
    fn of(history: &History<V>, flight: &Flight<V>) -> Option<Self> {
        let own = history.loads.iter().position(|load| load.is(flight))?;
        let mark = Some(history.loads[own].mark).filter(|mark| *mark != Mark::Void)?;
        let mut ended = Vec::from_iter(history.loads[..own].iter().map(|it| it.flight.clone()));
        let mut going_on = Vec::new();
        for later in &history.loads[own + 1..] {
            if mark == Mark::None && later.flight.revoke_if_queued() {
                ended.push(later.flight.clone());
            } else if later.flight.work == Work::Update {
                going_on.push(Load { mark: Mark::Void, ..later.clone() });
            } else {
                going_on.push(later.clone());
            }
        }
        Some(Self { ended, going_on, mark, missed_value: history.loads[own].missed_value })
    }
}

impl<K: Eq, V> Engine<K, V> {
    /// An invalidation, and then a load with this `id` that finds nothing. If another call adds the
    /// key between the two, that is the later word.
    pub fn insert_absence(&self, hash: u32, key: K, overrides: Overrides, id: u64) {
        self.invalidate(hash, &key);
        let (wish, tag_generation) = (Wish::manual(id, Work::Manual), self.tag_generation());
        let Some(won) = self.table.write(|writer| self.grant_first(writer, hash, key, &wish))
        else {
            return;
        };
        let finding = self.finding(FindingKind::Absent, overrides);
        let ended = self.publish_absence(hash, &won.flight, finding, tag_generation).ended;
        ended.iter().chain([&won.flight]).for_each(|flight| flight.dismiss_waiters());
    }
}

impl<K, V> Engine<K, V> {
    /// The usual end of a miss: a copy of a value with no overrides goes into a placeholder that no
    /// other caller has seen. Takes the lease, and returns for how long the entry's word is fresh.
    /// `None` if that will not do.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn publish_unseen(
        &self,
        hash: u32,
        lease: &mut Option<FirstLease<V>>,
        value: &V,
        now: Nanos,
    ) -> Option<Nanos>
    where
        V: Clone,
    {
        let (Some(plain), true) = (&self.plain, self.publishes_in_place) else { return unusual() };
        let (until, gone_at) = plain.deadlines(now, hash);
        if self.budget.capacity() == 0 {
            return unusual();
        }
        let value = value.clone();
        let filled = self.table.write(
            #[cfg_attr(not(debug_assertions), inline(always))]
            move |writer| {
                let access = Access::new(self.era()).0;
                let added = writer.fill_unseen(hash, (lease, value), access, (until, gone_at))?;
                self.add_plain_to_policy(writer, added, now);
                Ok::<_, V>(())
            },
        );
        if filled.is_ok() { Some(until - now) } else { unusual() }
    }

    /// The TTL of a plain entry whose word is fresh for `quiet_for` from its birth.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn plain_ttl(&self, quiet_for: Nanos) -> Nanos {
        self.plain.as_ref().map_or(0, |plain| plain.ttl(&self.settings.expiry, quiet_for))
    }

    /// The usual end of any other first load: a value with no overrides goes into its placeholder.
    /// Returns when it is fresh. Gives it back if that will not do, for [`publish`](Self::publish).
    #[inline(never)]
    pub fn publish_in_place(
        &self,
        hash: u32,
        flight: &Flight<V>,
        value: V,
    ) -> Result<Range<Nanos>, V> {
        let (Some(plain), true) = (&self.plain, self.publishes_in_place) else { return Err(value) };
        let stamp = plain.stamp(self.clock.now(), hash);
        if !self.can_hold(&stamp) {
            return Err(value);
        }
        self.table.write(
            #[cfg_attr(not(debug_assertions), inline(always))]
            |writer| {
                let is_own = |found: &Found<'_, K, V>| is_first_load(found.live(), flight);
                let likely = match writer.home(hash).quick_lookup() {
                    QuickLookup::Candidate(likely) => likely.resolve().filter(is_own),
                    _ => None,
                };
                let found = likely.or_else(|| leased(*writer, hash, flight).filter(is_own));
                let Some(found) = found else { return Err(value) };
                self.fill_placeholder(writer, found, value, &stamp)
            },
        )?;
        Ok(stamp.born..plain.lifetime(&self.settings.expiry, stamp.until, hash).expires)
    }

    #[inline(never)]
    pub fn publish(
        &self,
        hash: u32,
        flight: &Flight<V>,
        key: K,
        new: Publication<V>,
    ) -> Published<V> {
        let cost = self.cost(new.overrides.cost.or(Some(new.load_time)));
        let mut stamp = self.stamp_for(hash, &key, &new.value, new.overrides, new.load_time);
        if !new.is_use && self.settings.expiry.idle.is_some() {
            let last_used = leased(self.table.read(&self.table.pin()), hash, flight)
                .and_then(|old| old.entry().last_used());
            last_used.inspect(|&at| self.settings.expiry.keep_last_use(&mut stamp, at));
        }
        let (pair, mut attempt) = ((key, new.value), WriteAttempt::new(hash, new.mode));
        (attempt.is_use, attempt.cost) = (new.is_use, cost);
        let is_outdated = || {
            stamp_tags(&stamp)
                .is_some_and(|tags| self.tags.invalidated_since(tags, new.tag_generation))
        };
        // Indexed first: either an invalidation finds this load there, or the load finds it below.
        self.index_tags(&stamp, flight.id, &mut attempt);
        let published = match is_outdated() {
            true => Published::new(None),
            false => self.table.write(|writer| self.land(writer, flight, pair, &stamp, attempt)),
        };
        if !published.is_stored {
            self.release(hash, flight, Release::Answered);
            self.counters.bump(Count::Superseded);
        }
        // Asked again now that nobody can join, for those who joined after an invalidation.
        let good_through = if is_outdated() { new.tag_generation } else { u64::MAX };
        Published { good_through, ..published }
    }

    fn land(
        &self,
        writer: Writer<'_, K, V>,
        flight: &Flight<V>,
        mut pair: (K, V),
        stamp: &Stamp,
        mut attempt: WriteAttempt<V>,
    ) -> Published<V> {
        let hash = attempt.hash;
        let is_kept = attempt.mode != StoreMode::Transient && self.can_hold(stamp);
        while let Some(found) = leased(*writer, hash, flight)
            && let Some(others) = OtherLoads::of(&self.history(found.live()), flight)
        {
            let OtherLoads { ended, mut going_on, mark, missed_value } = others;
            if !is_kept && !going_on.is_empty() {
                if self.rewrite(writer, found, self.without_value(found, going_on)).is_err() {
                    continue;
                }
                self.drop_after_write(writer, pair);
                return Published::new(Some(ended));
            }
            if missed_value && attempt.mode == StoreMode::Unchanged {
                attempt.mode = StoreMode::Store;
            }
            going_on.iter_mut().for_each(|it| it.missed_value |= attempt.mode == StoreMode::Store);
            let life = self.life_of_stamp(stamp, hash).map(|life| mark.apply(life));
            let has_history = mark != Mark::None || !going_on.is_empty();
            attempt.history =
                has_history.then(|| History { life, retries: None, loads: going_on.into() });
            if let Err(back) = self.store(writer, Some(found), pair, stamp, &mut attempt) {
                pair = back;
                continue;
            }
            life.filter(|_| has_history).inspect(|life| writer.ends_sooner(hash, life.gone_at));
            let fresh = life.filter(|_| is_kept).map_or(0..0, |life| life.born..life.expires);
            return Published { fresh, ..Published::new(Some(ended)) };
        }
        self.drop_after_write(writer, pair);
        Published::new(None)
    }

    /// Ends a load that has no value for the key, and has the key remember a `finding`. The loader
    /// began at `tag_generation`.
    pub fn publish_absence(
        &self,
        hash: u32,
        flight: &Flight<V>,
        finding: Option<Finding>,
        tag_generation: u64,
    ) -> Published<V> {
        let tags = finding.as_ref().and_then(|finding| finding.tags.as_ref());
        let is_outdated =
            || tags.is_some_and(|tags| self.tags.invalidated_since(tags, tag_generation));
        // Indexed first, as in `publish`.
        tags.inspect(|tags| self.tags.add(hash, flight.id, tags));
        let end = |writer: Writer<'_, K, V>| loop {
            let found = leased(*writer, hash, flight)?;
            let OtherLoads { ended, going_on, mark, .. } =
                OtherLoads::of(&self.history(found.live()), flight)?;
            let mut next = self.without_value(found, going_on);
            // After a mark the key may have a value by now.
            let is_sure = |it: &&Finding| mark == Mark::None || it.kind == FindingKind::Private;
            if let Some(finding) = finding.as_ref().filter(is_sure) {
                next = next.with_retries(|s| s.finding = Some(Box::new(finding.clone())));
            }
            let removal = match next.loads.is_empty() && next.retries.is_none() {
                true => self.remove_entry(writer, found, Some(RemovalCause::Invalidated)),
                false => self.rewrite(writer, found, next),
            };
            if removal.is_ok() {
                break Some(ended);
            }
        };
        let ended = if is_outdated() { None } else { self.table.write(end) };
        if ended.is_none() {
            self.release(hash, flight, Release::Quietly);
        }
        let good_through = if is_outdated() { tag_generation } else { u64::MAX };
        Published { good_through, ..Published::new(ended) }
    }

    /// What an item without a value to store has the key remember. `None` if nothing.
    pub fn finding(&self, kind: FindingKind, overrides: Overrides) -> Option<Finding> {
        let ttl = overrides.ttl.or((kind == FindingKind::Private).then_some(PRIVATE_FOR));
        let (at, ttl) = (self.clock.now(), ttl.filter(|ttl| *ttl > 0)?);
        let limit =
            overrides.limit.filter(|_| kind == FindingKind::Absent).map_or(ttl, |it| it.get());
        Some(Finding { kind, at, until: at + ttl.min(limit), tags: overrides.tags })
    }

    /// The history of a key that has lost its value, but whose entry is still needed.
    fn without_value(&self, found: Found<'_, K, V>, loads: Vec<Load<V>>) -> History<V> {
        let life = self.stamped_life(found.live()).map(Lifetime::withdrawn);
        History { life, retries: None, loads: loads.into() }
    }

    fn life_of_stamp(&self, stamp: &Stamp, hash: u32) -> Option<Lifetime> {
        let expiry = &self.settings.expiry;
        match &stamp.tail {
            Some((detail, extras)) => Some(expiry.lifetime(detail, extras.as_ref())),
            None => self.plain.map(|plain| plain.lifetime(expiry, stamp.until, hash)),
        }
    }
}
