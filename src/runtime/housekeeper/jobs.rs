//! The two kinds of job that wait for their time: alarms, and each cache's upkeep.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::task::Waker;

use crate::runtime::time::Nanos;

const UPKEEP_PERIOD: Nanos = 1_000_000_000;

/// An alarm's deadline and serial number.
pub(crate) type AlarmKey = (Nanos, u64);

#[derive(Default)]
pub(crate) struct AlarmList {
    wakers: BTreeMap<AlarmKey, Waker>,
    serial: u64,
}

impl AlarmList {
    pub const fn new() -> Self {
        Self { wakers: BTreeMap::new(), serial: 0 }
    }

    pub fn add(&mut self, deadline: Nanos, waker: Waker) -> AlarmKey {
        self.serial += 1;
        self.wakers.insert((deadline, self.serial), waker);
        (deadline, self.serial)
    }

    pub fn remove(&mut self, key: AlarmKey) -> Option<Waker> {
        self.wakers.remove(&key)
    }

    pub fn take_due(&mut self, now: Nanos) -> Option<Waker> {
        self.wakers.first_entry().filter(|first| first.key().0 <= now).map(|first| first.remove())
    }

    pub fn count_due(&self, now: Nanos, most: usize) -> usize {
        self.wakers.range(..(now + 1, 0)).take(most).count()
    }

    pub fn is_empty(&self) -> bool {
        self.wakers.is_empty()
    }

    pub fn earliest(&self) -> Nanos {
        self.earliest_from(0)
    }

    pub fn earliest_from(&self, time: Nanos) -> Nanos {
        self.wakers.range((time, 0)..).next().map_or(Nanos::MAX, |(key, _)| key.0)
    }
}

pub(super) type Upkeep = Arc<dyn Fn() + Send + Sync>;

pub(super) struct UpkeepList {
    /// Each cache's job, by the order of registration. `None` while a worker has it.
    jobs: BTreeMap<u64, Option<Upkeep>>,
    last_id: u64,
    /// The jobs of this round that no worker has taken yet.
    due: VecDeque<u64>,
    /// When the round began, or a job was last taken.
    moved_at: Nanos,
    next_round: Nanos,
}

impl UpkeepList {
    pub const fn new() -> Self {
        Self { jobs: BTreeMap::new(), last_id: 0, due: VecDeque::new(), moved_at: 0, next_round: 0 }
    }

    pub fn add(&mut self, job: Upkeep, now: Nanos) -> u64 {
        if self.jobs.is_empty() && self.next_round <= now {
            self.next_round = now + UPKEEP_PERIOD;
        }
        self.last_id += 1;
        self.jobs.insert(self.last_id, Some(job));
        self.last_id
    }

    pub fn remove(&mut self, id: u64) -> Option<Upkeep> {
        self.jobs.remove(&id).flatten()
    }

    pub fn next_round(&self) -> Nanos {
        if self.jobs.is_empty() { Nanos::MAX } else { self.next_round }
    }

    /// Begins a round if it is time. One that is late waits for the last to be handed out, so that
    /// every cache has its turn.
    pub fn begin_round(&mut self, now: Nanos) {
        if self.next_round() <= now && self.due.is_empty() {
            self.due.extend(self.jobs.keys());
            (self.moved_at, self.next_round) = (now, now + UPKEEP_PERIOD);
        }
    }

    pub fn count_due(&self) -> usize {
        self.due.len()
    }

    pub fn waiting_since(&self) -> Option<Nanos> {
        (!self.due.is_empty()).then_some(self.moved_at)
    }

    /// A cache whose last upkeep is still running misses this one.
    pub fn take_due(&mut self, now: Nanos) -> Option<(u64, Upkeep)> {
        self.moved_at = now;
        std::iter::from_fn(|| self.due.pop_front())
            .find_map(|id| Some((id, self.jobs.get_mut(&id)?.take()?)))
    }

    /// Does nothing if the cache has gone meanwhile.
    pub fn put_back(&mut self, id: u64, job: &Upkeep) {
        if let Some(place) = self.jobs.get_mut(&id) {
            *place = Some(job.clone());
        }
    }
}
