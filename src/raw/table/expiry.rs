//! Finding expired entries without looking at the others.
//!
//! Each group of buckets has a deadline no later than any of its entries'. A
//! sweep clears a group's deadline, visits its entries, and lowers it again.

use super::generation::{GROUP, Generation};
use super::scan::step_len;
use super::{Found, Locked, Reader, Table, Writer};
use crate::runtime::sync::{Ordering, fence};
use crate::runtime::time::Nanos;

impl<K, V, L> Table<K, V, L> {
    /// Whether anything may be due. If so, the caller must sweep every shard.
    pub fn begin_sweep(&self, now: Nanos) -> bool {
        // Relaxed: a deadline missed here is seen by the next sweep.
        let due = self.earliest.load(Ordering::Relaxed) <= now;
        if due {
            // Acquire: shows the group deadlines behind the value we clear.
            self.earliest.swap(Nanos::MAX, Ordering::Acquire);
        }
        due
    }

    /// No entry ends before this, unless a sweep is under way. Relaxed: a hint.
    #[inline]
    pub fn earliest_deadline(&self) -> Nanos {
        self.earliest.load(Ordering::Relaxed)
    }

    pub(super) fn lower_earliest(&self, due: Nanos) {
        // Release: see `begin_sweep`.
        self.earliest.fetch_min(due, Ordering::Release);
    }
}

impl<K, V, L> Reader<'_, K, V, L> {
    /// The caller holds the shard's lock, or has fenced.
    #[inline]
    pub(super) fn lower_deadline(self, generation: &Generation<K, V>, hash: u32, due: Nanos) {
        let group = &generation.due[generation.home(hash) / GROUP];
        if due < group.load(Ordering::Relaxed) {
            group.fetch_min(due, Ordering::Relaxed);
            self.table.lower_earliest(due);
        }
    }

    /// Records that an entry just written may end sooner than the one it replaced.
    pub fn ends_sooner(self, hash: u32, due: Nanos) {
        // Pairs with the fence in `visit_group`: either that sweep sees the new
        // entry, or we see its generation and its cleared deadline.
        fence(Ordering::SeqCst);
        self.lower_deadline(self.generation(hash), hash, due);
    }
}

impl<'g, K, V, L> Writer<'g, K, V, L> {
    /// Shows `visit` the entries of the next few due groups, from the group
    /// `first` on. It says when each is next due. Returns where to go on.
    pub fn sweep_step(
        self,
        shard: u32,
        first: usize,
        now: Nanos,
        mut visit: impl FnMut(Found<'g, K, V>) -> Nanos,
    ) -> Option<usize> {
        let generation = self.generation(shard);
        let (mut earliest, mut visited, mut resume) = (Nanos::MAX, 0, None);
        for (group, deadline) in generation.due.iter().enumerate().skip(first) {
            if visited == step_len(generation.due.len()) {
                resume = Some(group);
                break;
            }
            let mut due = deadline.load(Ordering::Relaxed);
            if due <= now {
                visited += 1;
                // Under the lock, so that admissions need no fence.
                self.table.inspect(shard, |_| deadline.swap(Nanos::MAX, Ordering::Relaxed));
                due = self.visit_group(generation, group, &mut visit);
            }
            earliest = earliest.min(due);
        }
        self.table.lower_earliest(earliest);
        resume
    }

    /// Visits a group whose deadline the caller has cleared, and sets and returns its next one.
    /// Moved slots are passed over: the next generation starts out due.
    fn visit_group(
        self,
        generation: &'g Generation<K, V>,
        group: usize,
        visit: &mut impl FnMut(Found<'g, K, V>) -> Nanos,
    ) -> Nanos {
        // See `ends_sooner`.
        fence(Ordering::SeqCst);
        let mut due = Nanos::MAX;
        for slot in generation.slots_for(group * GROUP..(group + 1) * GROUP) {
            if let (_, Some(found)) = self.resolve(slot)
                && generation.home(found.entry().hash()) / GROUP == group
            {
                due = due.min(visit(found));
            }
        }
        generation.due[group].fetch_min(due, Ordering::Relaxed);
        due
    }
}

impl<'g, K, V, L> Locked<'g, K, V, L> {
    /// As `sweep_step`, for one due group and without letting go of the lock, so `visit` must
    /// run no user code. `None` if no group from `first` on is due.
    pub fn sweep_group(
        &mut self,
        first: usize,
        now: Nanos,
        mut visit: impl FnMut(Found<'g, K, V>) -> Nanos,
    ) -> Option<usize> {
        let generation = self.writer.generation(self.hash);
        let mut deadlines = generation.due.iter().enumerate().skip(first);
        let (group, deadline) = deadlines.find(|(_, due)| due.load(Ordering::Relaxed) <= now)?;
        deadline.swap(Nanos::MAX, Ordering::Relaxed);
        let due = self.writer.visit_group(generation, group, &mut visit);
        // A sweep may have passed the group while it was cleared.
        self.writer.table.lower_earliest(due);
        Some(group + 1)
    }
}
