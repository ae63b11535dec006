//! When this process last wrote or invalidated each key and tag, so that the store cannot undo
//! that by handing an older value back.
//!
//! A local write knows only a key's hash, and must stay lock-free. So keys share slots, which can
//! cost a neighbour one load but never lets an old value through.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::load::tier::Change;
use crate::remote::envelope::{UnixNanos, unix_now};

const KEY_SLOTS: usize = 16_384;
const MOST_TAGS: usize = 65_536;

/// Relaxed throughout: a load that must see a cutoff starts after the invalidation has returned,
/// or claims the state word that the invalidation changed afterwards.
pub(super) struct Cutoffs {
    of_all: AtomicU64,
    of_keys: Box<[AtomicU64]>,
    of_tags: Mutex<TagCutoffs>,
}

#[derive(Default)]
struct TagCutoffs {
    /// By a hash of the tag.
    recent: HashMap<u64, UnixNanos>,
    /// The latest of those that were dropped for room, which now stands for every tag.
    floor: UnixNanos,
}

impl TagCutoffs {
    fn set(&mut self, tag: &str, at: UnixNanos) {
        if self.recent.len() >= MOST_TAGS {
            let mut times: Vec<_> = self.recent.values().copied().collect();
            let floor = self.floor.max(*times.select_nth_unstable(MOST_TAGS / 2).1);
            self.recent.retain(|_, at| *at > floor);
            self.floor = floor;
        }
        let latest = self.get(tag).max(at);
        self.recent.insert(self.hash(tag), latest);
    }

    fn get(&self, tag: &str) -> UnixNanos {
        self.recent.get(&self.hash(tag)).copied().unwrap_or(self.floor)
    }

    fn hash(&self, tag: &str) -> u64 {
        std::hash::BuildHasher::hash_one(self.recent.hasher(), tag)
    }
}

impl Cutoffs {
    pub fn new() -> Self {
        let of_keys = (0..KEY_SLOTS).map(|_| 0.into()).collect();
        Self { of_all: 0.into(), of_keys, of_tags: Mutex::default() }
    }

    pub fn record(&self, change: Change<'_>) {
        let now = unix_now();
        match change {
            Change::Key { hash, grace } => {
                self.slot(hash).fetch_max(now.saturating_sub(grace), Ordering::Relaxed);
            }
            Change::Tag(tag) => self.of_tags.lock().set(tag, now),
            Change::All => _ = self.of_all.fetch_max(now, Ordering::Relaxed),
        }
    }

    pub fn admit(&self, hash: u32, tags: &[&str], load_began: UnixNanos) -> bool {
        [&self.of_all, self.slot(hash)].iter().all(|at| at.load(Ordering::Relaxed) < load_began)
            && tags.iter().all(|tag| self.of_tags.lock().get(tag) < load_began)
    }

    fn slot(&self, hash: u32) -> &AtomicU64 {
        &self.of_keys[hash as usize % KEY_SLOTS]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tags_that_are_dropped_for_room_still_cut_off() {
        let mut tags = TagCutoffs::default();
        let times = 1..=MOST_TAGS as u64 + 10;
        times.clone().for_each(|at| tags.set(&at.to_string(), at));
        assert!(tags.recent.len() < MOST_TAGS && tags.get("other") <= MOST_TAGS as u64 / 2 + 1);
        assert!(times.into_iter().all(|at| tags.get(&at.to_string()) >= at));
    }
}
