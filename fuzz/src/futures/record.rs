//! What the loaders and the writes have done, by which results are judged.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Waker;

use herdless::{Item, LoadError, Source};

use super::backend::Order;
use super::calls::Options;
use super::executor::Job;
use super::{Loading, Setup};
use crate::{Key, Mint, Value};

/// Counts steps and polls.
pub type Turn = u64;
/// An error names the keys of its load.
pub type Error = Vec<Key>;

pub const TAG: &str = "red";

/// Who wanted a load.
#[derive(Clone, Copy, Default)]
pub struct Origin {
    /// Its claim came no sooner.
    pub turn: Turn,
    pub is_background: bool,
    /// It is the closure of an async update, and no loader.
    pub is_update: bool,
}

pub struct Load {
    pub keys: Vec<Key>,
    origin: Origin,
    began: u64,
    began_in: Turn,
    pub superseded: BTreeMap<Key, Turn>,
    marked: BTreeMap<Key, Turn>,
    tag_invalidated: Option<Turn>,
    /// It has asked for another key, and so may have lent its permit.
    pub has_nested: bool,
    pub has_returned: bool,
    pub order: Option<Order>,
    pub waker: Option<Waker>,
}

struct Provenance {
    key: Key,
    turn: Turn,
    /// When its load began.
    began_in: Turn,
    born: u64,
    is_tagged: bool,
    /// No call that starts later may see the value.
    outdated: Option<Turn>,
    /// A call that starts later may see it only as stale.
    marked: Option<Turn>,
}

pub struct Record {
    pub setup: Setup,
    pub cache: Option<Loading>,
    pub mint: Mint,
    pub turn: Turn,
    /// In milliseconds.
    pub now: u64,
    /// Changes whenever a loader or a call gets anywhere.
    pub progress: u64,
    pub running: BTreeMap<u64, Load>,
    pub spawned: Vec<Job>,
    /// Of the task being polled.
    pub task_origin: Origin,
    /// For loads that have no order of their own.
    pub standing_order: Option<Order>,
    /// A schedule reloads keys without telling the record.
    pub had_schedule: bool,
    /// The cap, or that of a congested backend.
    pub had_load_limit: bool,
    pub cancelled_a_loader: bool,
    pub dropped_a_task: bool,
    pub has_begun_shutdown: bool,
    pub has_shut_down: bool,
    values: BTreeMap<u32, Provenance>,
    /// When something last happened that may have superseded the key's load.
    last_change: BTreeMap<Key, Turn>,
    /// Keys that a loader has said have no value.
    pub absent: BTreeSet<Key>,
    pub panicked: BTreeSet<Key>,
}

impl Record {
    pub fn new(setup: Setup) -> Self {
        let (cache, mint, turn, now, progress, running, spawned, task_origin) = Default::default();
        let (standing_order, had_schedule, dropped_a_task) = Default::default();
        let (has_begun_shutdown, has_shut_down, values, last_change, absent, panicked) =
            Default::default();
        Self {
            setup,
            cache,
            mint,
            turn,
            now,
            progress,
            running,
            spawned,
            task_origin,
            standing_order,
            had_schedule,
            had_load_limit: setup.cap().is_some(),
            cancelled_a_loader: false,
            dropped_a_task,
            has_begun_shutdown,
            has_shut_down,
            values,
            last_change,
            absent,
            panicked,
        }
    }

    /// That of a call that starts now.
    pub fn origin(&self) -> Origin {
        Origin { turn: self.turn, ..Origin::default() }
    }

    pub fn value(&mut self, key: Key, outdated: Option<Turn>) -> Value {
        let value = self.mint.value(1);
        let (turn, born) = (self.turn, self.now);
        let (began_in, is_tagged, marked) = (turn, false, None);
        let known = Provenance { key, turn, began_in, born, is_tagged, outdated, marked };
        self.values.insert(value.id, known);
        value
    }

    /// Notes that another load of the key may begin beside those that are running.
    pub fn overtake(&mut self, key: Key) {
        self.last_change.insert(key, self.turn);
    }

    pub fn mark_stale(&mut self, key: Key) {
        self.overtake(key);
        for load in self.running.values_mut() {
            load.marked.entry(key).or_insert(self.turn);
        }
    }

    /// Notes that the key's running loads are superseded.
    pub fn supersede(&mut self, key: Key) {
        self.overtake(key);
        for load in self.running.values_mut() {
            load.superseded.entry(key).or_insert(self.turn);
        }
    }

    /// Notes that the key's values are gone too.
    pub fn outdate(&mut self, key: Key) {
        self.supersede(key);
        for value in self.values.values_mut().filter(|value| value.key == key) {
            value.outdated.get_or_insert(self.turn);
        }
    }

    /// A running load is concerned only if its old value or its result has the tag.
    pub fn invalidate_tag(&mut self) {
        for value in self.values.values_mut().filter(|value| value.is_tagged) {
            value.outdated.get_or_insert(self.turn);
            self.last_change.insert(value.key, self.turn);
        }
        for load in self.running.values_mut() {
            load.tag_invalidated.get_or_insert(self.turn);
        }
    }

    /// Whether a lease that was claimed in `turn`, and no later than `began`, may have been lost.
    pub fn may_have_lost_lease(&self, key: Key, turn: Turn, began: u64) -> bool {
        self.last_change.get(&key).is_some_and(|change| *change >= turn)
            || self.may_have_run_out(began)
            || self.setup.capacity.is_some()
            || self.had_schedule
    }

    fn may_have_run_out(&self, began: u64) -> bool {
        self.now - began >= self.setup.lease.millis().min(self.setup.load_timeout.millis())
    }

    pub fn has_load_limit(&self) -> bool {
        self.cache.as_ref().is_some_and(|cache| cache.cache().stats().load_limit.is_some())
    }

    pub fn has_background_loads(&self) -> bool {
        self.running.values().any(|load| load.origin.is_background)
    }

    pub fn order(&mut self, which: usize, order: Option<Order>) {
        if let Some(load) = self.running.values_mut().nth(which) {
            load.order = order;
            load.waker.take().into_iter().for_each(Waker::wake);
        }
    }

    pub fn begin(&mut self, keys: Vec<Key>, origin: Origin) -> u64 {
        for key in &keys {
            let others = || self.running.values().filter(|other| other.keys.contains(key));
            for other in others() {
                assert!(!(origin.is_update && other.origin.is_update), "two updates of key {key}");
                let since = origin.turn.min(other.origin.turn);
                assert!(
                    self.may_have_lost_lease(*key, since, other.began),
                    "two loads of key {key}"
                );
            }
            // One that has asked for other keys may be waiting for this very load.
            let counts = |load: &&Load| {
                !load.origin.is_update && !load.has_nested && !self.may_have_run_out(load.began)
            };
            let has_room = origin.is_update || others().filter(counts).count() < 2;
            assert!(has_room, "three loaders of key {key}");
        }
        assert!(!(origin.is_background && self.has_shut_down), "a load began after the shutdown");
        let (superseded, marked, tag_invalidated, has_nested, order, waker) = Default::default();
        self.progress += 1;
        let (began, began_in) = (self.now, self.turn);
        let load = Load {
            keys,
            origin,
            began,
            began_in,
            superseded,
            marked,
            tag_invalidated,
            has_nested,
            has_returned: false,
            order,
            waker,
        };
        self.running.insert(self.progress, load);
        // An overdue loader may lose its permit.
        let is_capped = |load: &&Load| {
            !load.has_nested && !load.origin.is_update && !self.may_have_run_out(load.began)
        };
        let capped = self.running.values().filter(is_capped).count();
        // So may one whose task was given its permit, and then not polled for a lease.
        let stats = self.cache.as_ref().map(|cache| cache.cache().stats());
        let written_off = stats.map_or(u64::MAX, |stats| stats.loads_written_off);
        let excess = capped.saturating_sub(self.setup.cap().unwrap_or(usize::MAX)) as u64;
        let is_excused = excess <= written_off && self.may_have_run_out(0);
        assert!(excess == 0 || is_excused, "the load cap is broken");
        self.progress
    }

    /// A panic may also be that of a loader inside this one.
    pub fn end(&mut self, serial: u64, has_panicked: bool) {
        self.progress += 1;
        self.cancelled_a_loader |= !has_panicked && !self.running[&serial].has_returned;
        for key in self.running.remove(&serial).into_iter().flat_map(|load| load.keys) {
            self.panicked.extend(has_panicked.then_some(key));
            // A late result supersedes the update that took its lease over.
            if self.running.values().any(|it| it.origin.is_update && it.keys.contains(&key)) {
                self.overtake(key);
            }
        }
    }

    /// What the load with this serial number answers for one of its keys.
    pub fn item(&mut self, serial: u64, key: Key, order: Order) -> Item<Value> {
        if matches!(order, Order::Absent) {
            self.absent.insert(key);
            return Item::absent();
        }
        let (load, is_tagged) = (&self.running[&serial], matches!(order, Order::Tagged));
        let by_tag = load.tag_invalidated.filter(|_| is_tagged);
        let (began_in, marked) = (load.began_in, load.marked.get(&key).copied());
        let value =
            self.value(key, load.superseded.get(&key).copied().into_iter().chain(by_tag).min());
        self.values.entry(value.id).and_modify(|known| {
            (known.is_tagged, known.began_in, known.marked) = (is_tagged, began_in, marked);
        });
        if by_tag.is_some() {
            self.last_change.insert(key, self.turn);
        }
        match order {
            Order::Transient => Item::new(value).transient(),
            Order::Tagged => Item::new(value).tag(TAG),
            _ => Item::new(value),
        }
    }

    /// Judges the value of a call that started in `turn`.
    pub fn check_value(&self, key: Key, turn: Turn, value: &Value) {
        let known = &self.values[&value.id];
        assert_eq!(known.key, key, "another key's value");
        assert!(known.outdated.is_none_or(|since| since >= turn), "{value:?} was outdated before");
    }

    pub fn check_source(&self, turn: Turn, options: Options, value: &Value, source: Source) {
        let (known, Setup { ttl, revalidate, if_error, .. }) =
            (&self.values[&value.id], self.setup);
        let age = self.now - known.born;
        match source {
            Source::Fresh => assert!(age < ttl.millis(), "{value:?} is not fresh"),
            Source::Stale => {
                assert!(!options.fresh_only && !options.reloads(), "a stale value was not wanted");
                let window = revalidate.millis().max(if_error.millis());
                assert!(age < ttl.millis() + window, "{value:?} is past every window");
            }
            _ => assert!(known.turn >= turn, "{value:?} was loaded before the call"),
        }
        let is_unmarked = known.marked.is_none_or(|since| since >= turn);
        assert!(source == Source::Stale || is_unmarked, "{value:?} was marked stale before");
        assert!(!options.reloads() || known.began_in >= turn, "{value:?} was not reloaded");
    }

    /// Judges the error of a call whose own deadline is `deadline`.
    pub fn check_error(
        &self,
        key: Key,
        deadline: u64,
        may_recurse: bool,
        error: &LoadError<Error>,
    ) {
        let has_cause = match error {
            LoadError::Failed(keys) => keys.contains(&key),
            LoadError::Panicked => self.panicked.contains(&key),
            LoadError::Timeout => self.now >= deadline.min(self.setup.load_timeout.millis()),
            LoadError::Overloaded => self.had_load_limit || self.has_load_limit(),
            LoadError::ShutDown => self.dropped_a_task || self.has_begun_shutdown,
            LoadError::NotFound => self.absent.contains(&key),
            LoadError::Recursive => may_recurse,
            _ => false,
        };
        assert!(has_cause, "{error:?} for key {key} has no cause");
    }
}
