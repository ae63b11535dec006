//! The loads that the gate knows one by one, and which of them count against the limit.
//!
//! A load counts until it ends or is written off. An abandoned load never ends as far as the cache
//! can see, since its query goes on, so it is always written off.

use std::collections::{BTreeMap, BTreeSet};

use crate::runtime::time::Nanos;

/// Names a load, from the moment that it asks for a permit.
pub(super) type LoadId = u64;

#[derive(Clone, Copy)]
pub(super) struct Run {
    pub began: Nanos,
    /// How many loads were running as it began, itself included, if that is known.
    pub crowd: Option<usize>,
}

#[derive(Default)]
pub(super) struct Ledger {
    /// The loaders that are running, whether they count or not.
    runs: BTreeMap<LoadId, Run>,
    /// Those that count, by when they began.
    counted: BTreeSet<(Nanos, LoadId)>,
    abandoned: BTreeSet<(Nanos, LoadId)>,
    /// No running loader that began before then counts.
    pub written_off_before: Nanos,
}

impl Ledger {
    pub fn begin(&mut self, id: LoadId, run: Run) {
        self.runs.insert(id, run);
        self.counted.insert((run.began, id));
    }

    pub fn end(&mut self, id: LoadId) -> Option<Run> {
        self.runs.remove(&id).inspect(|run| _ = self.counted.remove(&(run.began, id)))
    }

    pub fn counts(&self, id: LoadId) -> bool {
        self.runs.get(&id).is_some_and(|run| self.counted.contains(&(run.began, id)))
    }

    pub fn abandon(&mut self, id: LoadId, began: Nanos) {
        self.abandoned.insert((began, id));
    }

    /// The loads that count against the limit.
    pub fn len(&self) -> usize {
        self.counted.len() + self.abandoned.len()
    }

    /// Whether at least `count` of them began at `time` or later.
    pub fn has_since(&self, time: Nanos, count: usize) -> bool {
        let sets = [&self.counted, &self.abandoned];
        let has_older = sets.iter().filter_map(|set| set.first()).any(|(began, _)| *began < time);
        let newer = sets.into_iter().flat_map(|set| set.range((time, 0)..));
        self.len() >= count && (!has_older || newer.take(count).count() == count)
    }

    /// When the first of those that began at `time` or later did so.
    pub fn oldest_since(&self, time: Nanos) -> Option<Nanos> {
        let sets = [&self.counted, &self.abandoned].into_iter();
        sets.filter_map(|set| set.range((time, 0)..).next()).map(|(began, _)| *began).min()
    }

    /// Those of them whose loader is running.
    pub fn running(&self) -> usize {
        self.counted.len()
    }

    /// The loaders that are running and no longer count.
    pub fn written_off(&self) -> usize {
        self.runs.len() - self.counted.len()
    }

    pub fn oldest_running(&self) -> Option<Nanos> {
        self.counted.first().map(|(began, _)| *began)
    }

    pub fn oldest_abandoned(&self) -> Option<Nanos> {
        self.abandoned.first().map(|(began, _)| *began)
    }

    /// When the running loads that count began, from `time` on and oldest first.
    pub fn running_since(&self, time: Nanos) -> impl DoubleEndedIterator<Item = Nanos> {
        self.counted.range((time, 0)..).map(|(began, _)| *began)
    }

    pub fn write_off_oldest_running(&mut self, now: Nanos) {
        self.counted.pop_first();
        self.written_off_before = self.oldest_running().unwrap_or(now);
    }

    pub fn write_off_oldest_abandoned(&mut self) {
        self.abandoned.pop_first();
    }
}
