//! Finding expired entries without looking at the others.
//!
//! Each group of buckets has a deadline no later than any of its entries'. A
//! sweep clears a group's deadline, visits its entries, and lowers it again.
//!
//! A sweep fences between clearing and visiting. A writer makes its change, by a sequentially
//! consistent step or with a fence after it, and then reads the deadline. So either the sweep sees
//! the change, or the writer sees the cleared deadline. A resize leaves every group due.

use super::generation::{GROUP, Generation};
use super::scan::step_len;
use super::{Found, Home, Reader, Table};
use crate::runtime::sync::{Ordering, fence};
use crate::runtime::time::Nanos;

impl<K, V> Table<K, V> {
    /// Whether anything may be due. If so, the caller must sweep the whole table.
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

impl<'g, K, V> Reader<'g, K, V> {
    /// The caller has ordered its change before this, as the module says.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn lower_deadline(self, home: Home<'g, K, V>, due: Nanos) {
        let group = home.due();
        if due < group.load(Ordering::SeqCst) {
            group.fetch_min(due, Ordering::Relaxed);
            self.table.lower_earliest(due);
        }
    }

    /// Records that an entry just written may end sooner than the one it replaced.
    pub fn ends_sooner(self, hash: u32, due: Nanos) {
        // Pairs with the fence in `visit_group`: either that sweep sees the new
        // entry, or we see its generation and its cleared deadline.
        fence(Ordering::SeqCst);
        self.lower_deadline(self.home(hash), due);
    }

    /// Shows `visit` the entries of up to `groups` due groups of one shard, from the hash `from`
    /// on. It says when each is next due. Returns the hash at which to go on.
    pub fn sweep_step(
        self,
        from: u32,
        groups: usize,
        now: Nanos,
        mut visit: impl FnMut(Found<'g, K, V>) -> Nanos,
    ) -> Option<u32> {
        let generation = self.generation(from);
        let (mut earliest, mut left) = (Nanos::MAX, groups.min(step_len(generation.due().len())));
        let mut group = generation.home(from) / GROUP;
        while left > 0
            && let Some(deadline) = generation.due().get(group)
        {
            let mut due = deadline.load(Ordering::Relaxed);
            if due <= now {
                left -= 1;
                deadline.swap(Nanos::MAX, Ordering::Relaxed);
                due = self.visit_group(generation, group, &mut visit);
            }
            (earliest, group) = (earliest.min(due), group + 1);
        }
        self.table.lower_earliest(earliest);
        generation.first_hash_of((group * GROUP).min(generation.buckets().len()))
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
            match self.resolve(slot) {
                (_, Some(found)) if generation.home(found.entry().hash()) / GROUP == group => {
                    due = due.min(visit(found));
                }
                // A key is being added, and may have read the deadline before we cleared it.
                (link, None) if link.is_empty() => due = 0,
                _ => {}
            }
        }
        generation.due()[group].fetch_min(due, Ordering::Relaxed);
        due
    }
}
