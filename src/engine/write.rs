//! Storing a value: lock-free over a present key, and with a turn of the policy for a new one.

use std::mem::ManuallyDrop;
use std::sync::{Arc, Weak};

use super::evict::is_pinned;
use super::{Engine, RemovalCause, Writer, find};
use crate::policy::{Access, Cost, Era, Turn};
use crate::raw::entry::{Content, EntryRef};
use crate::raw::lock::LockMode;
use crate::raw::table::{Found, Refusal};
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
    /// What a miss of the key costs, if that is known and the policy goes by it.
    pub cost: Option<Cost>,
    /// What the new entry starts with, if it is not simply fresh. Only a load's result has one.
    pub history: Option<History<V>>,
    lock_mode: LockMode,
    pub mode: StoreMode,
    /// It would have had to wait, and `lock_mode` forbids that.
    gave_up: bool,
}

impl<V> WriteAttempt<V> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn new(hash: u32, mode: StoreMode) -> Self {
        Self {
            hash,
            indexed: Weak::new(),
            is_use: true,
            cost: None,
            history: None,
            lock_mode: LockMode::Wait,
            mode,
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
        let cost = self.cost(overrides.cost);
        let stamp = self.stamp_for(hash, &key, &value, overrides, 0);
        // Only a lease can know that the value it replaces is the same.
        let mode = if mode == StoreMode::Transient { mode } else { StoreMode::Store };
        let attempt = WriteAttempt { cost, ..WriteAttempt::new(hash, mode) };
        let _ = self.table.write(|writer| self.put(writer, (key, value), &stamp, attempt));
    }

    /// It gives up, if at all, before it has changed anything.
    pub fn try_insert(&self, hash: u32, key: K, value: V) -> Result<(), (K, V)> {
        let stamp = self.stamp_for(hash, &key, &value, Overrides::default(), 0);
        self.table.write(|writer| {
            let attempt = WriteAttempt {
                lock_mode: LockMode::Try,
                ..WriteAttempt::new(hash, StoreMode::Store)
            };
            self.put(writer, (key, value), &stamp, attempt)
        })
    }

    /// Fails only if the attempt refuses to wait.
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
    pub(super) fn cost(&self, time: Option<Nanos>) -> Option<Cost> {
        time.filter(|_| self.settings.eviction.goes_by_cost()).map(Cost::of)
    }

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

    /// False for a value that is too heavy, or that could never be served.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn can_hold(&self, stamp: &Stamp) -> bool {
        u64::from(stamp.weight) <= self.budget.capacity() && stamp.born < stamp.gone_at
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
            return self.turn_away(writer, found, pair, stamp, attempt.mode);
        }
        if let Some((_, Some(extras))) = &stamp.tail {
            self.budget.fallbacks.note_windows(extras.revalidate, extras.if_error, extras.kept);
        }
        self.index_tags(stamp, 0, attempt);
        // Whoever calls this tells the waiters, with `supersede` or with its own result.
        found.inspect(|found| self.before_overtaking(*found, attempt.history.as_ref()));
        match found {
            Some(found) if !found.is_placeholder() => {
                self.overwrite(writer, found, pair, stamp, attempt)
            }
            placeholder => self.admit(writer, placeholder, pair, stamp, attempt),
        }
    }

    /// A value that is not kept still outdates the old one.
    #[cold]
    fn turn_away<'g>(
        &self,
        writer: Writer<'g, K, V>,
        found: Option<Found<'g, K, V>>,
        pair: (K, V),
        stamp: &Stamp,
        mode: StoreMode,
    ) -> Result<(), (K, V)> {
        // An unchanged value is reported once, as the pair.
        let cause = (mode != StoreMode::Unchanged).then_some(RemovalCause::Replaced);
        if found.is_some_and(|found| self.remove_entry(writer, found, cause).is_err()) {
            return Err(pair);
        }
        match mode {
            StoreMode::Transient => self.drop_after_write(writer, pair),
            _ if stamp.gone_at <= stamp.born => {
                self.announce_rejection(writer, pair, RemovalCause::Expired)
            }
            _ => self.announce_rejection(writer, pair, RemovalCause::Evicted),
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
        attempt: &mut WriteAttempt<V>,
    ) -> Result<(), (K, V)> {
        let may_evict = stamp.weight > found.entry().weight() || is_pinned(found.entry());
        let Ok(turn) = self.early_turn(may_evict, attempt) else { return Err(pair) };
        let access = self.access_after_load(found, attempt.is_use);
        let new = writer.replace(found, pair, stamp, access, attempt.history.as_ref())?;

        if !only_postpones(found, stamp) || self.budget.is_weighted() || self.has_listener() {
            self.charge_pins(Some(found.entry()), Some(new));
            self.after_overwrite(writer, turn, (found, new), stamp.gone_at, attempt);
        }
        Ok(())
    }

    /// A write that cannot wait takes its turn before it changes anything, if it `may_evict`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn early_turn(
        &self,
        may_evict: bool,
        attempt: &mut WriteAttempt<V>,
    ) -> Result<Option<Turn<'_>>, Refusal> {
        if attempt.lock_mode == LockMode::Wait || !may_evict {
            return Ok(None);
        }
        let turn = self.try_turn();
        attempt.gave_up = turn.is_none();
        turn.map(Some).ok_or(Refusal::Busy)
    }

    #[inline(never)]
    fn after_overwrite<'g>(
        &self,
        writer: Writer<'g, K, V>,
        turn: Option<Turn<'_>>,
        (old, new): (Found<'g, K, V>, EntryRef<'g, K, V>),
        gone_at: Nanos,
        attempt: &WriteAttempt<V>,
    ) {
        writer.ends_sooner(new.hash(), gone_at);
        let excess =
            self.budget.charge(i64::from(new.weight()) - i64::from(old.entry().weight()), 0);
        let late_turn = || (attempt.lock_mode == LockMode::Wait).then(|| self.turn());
        if self.must_evict(excess)
            && (excess > 0 || is_pinned(old.entry()))
            && let Some(mut turn) = turn.or_else(late_turn)
        {
            self.evict_excess(writer, &mut turn, new, excess);
        }
        if attempt.mode != StoreMode::Unchanged {
            self.announce_removal(writer, old, RemovalCause::Replaced);
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn access_after_load(&self, old: Found<'_, K, V>, is_use: bool) -> u16 {
        if is_use { access_after_overwrite(old.entry(), self.era()) } else { old.entry().access() }
    }

    /// Gives a value to a key that has none, and hands it to the policy.
    #[inline(never)]
    fn admit<'g>(
        &self,
        writer: Writer<'g, K, V>,
        placeholder: Option<Found<'g, K, V>>,
        pair: (K, V),
        stamp: &Stamp,
        attempt: &mut WriteAttempt<V>,
    ) -> Result<(), (K, V)> {
        let (hash, access) = (attempt.hash, Access::new(self.era()).0);
        let rank = self.policy.rank(attempt.cost);
        let (entry, turn) = match placeholder {
            Some(found) => {
                let Ok(turn) = self.early_turn(true, attempt) else { return Err(pair) };
                let history = attempt.history.as_ref();
                let entry = writer.replace_ranked(found, pair, stamp, (access, rank), history)?;
                writer.ends_sooner(hash, stamp.gone_at);
                (entry, turn)
            }
            None => {
                let vacancy = match writer.vacancy(hash, &pair.0, attempt.lock_mode) {
                    Ok(vacancy) => vacancy.ranked(rank),
                    Err(refusal) => {
                        attempt.gave_up = refusal == Refusal::Busy;
                        return Err(pair);
                    }
                };
                let Ok(turn) = self.early_turn(true, attempt) else { return Err(pair) };
                let content = Content::Value(pair.1, stamp);
                (vacancy.fill(pair.0, content, access, stamp.gone_at).entry, turn)
            }
        };
        self.add_to_policy(writer, turn.unwrap_or_else(|| self.turn()), entry, stamp.weight);
        Ok(())
    }

    /// Writes a key's first value, whose stamp has no tail, into its placeholder. Gives it back if
    /// the word has changed.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn fill_placeholder<'g>(
        &self,
        writer: Writer<'g, K, V>,
        found: Found<'g, K, V>,
        value: V,
        stamp: &Stamp,
    ) -> Result<(), V> {
        found.entry().set_access(Access::new(self.era()).0);
        writer.fill(found, value, stamp.until, stamp.gone_at)?;
        self.add_to_policy(writer, self.turn(), found.entry(), 1);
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

/// An overwrite counts as a use.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) fn access_after_overwrite<K, V>(old: EntryRef<'_, K, V>, era: Era) -> u16 {
    let access = Access(old.access());
    access.after_hit(era).unwrap_or(access).0
}

/// Sends the waiters of the loads that a write has superseded to the written value.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) fn supersede<K, V>(found: Option<Found<'_, K, V>>) {
    found.inspect(|found| found.live().flights().for_each(Flight::dismiss_waiters));
}
