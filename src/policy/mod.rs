//! The order of eviction for one group of shards. It runs under a shard's lock and sees entries
//! only through [`Handle`]s. A hit touches nothing here: it updates the [`Access`] in the entry.
//!
//! Time is counted in [`Era`]s, a fixed number for each *turnover*: as many admissions as the
//! policy has entries. The order itself is [`adaptive`] or [`recency`].

mod access;
mod adaptive;
mod ghosts;
mod node;
mod queue;
mod recency;
mod regroup;
mod scouts;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

pub(crate) use access::{Access, Era};
use adaptive::Adaptive;
use node::Node;
use recency::Recency;
pub(crate) use regroup::regroup;

use crate::runtime::time::Nanos;

const ERAS_PER_TURNOVER: u32 = 64;
/// The recency order has nothing but eras to go by, so it has more of them.
const RECENCY_ERAS_PER_TURNOVER: u32 = 256;

/// Names an entry without pointing to it, so it may outlive the entry.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub(crate) struct Handle {
    pub hash: u32,
    pub id: u16,
}

/// The policy's view of the cache's entries.
pub(crate) trait Residents {
    /// An entry that has been looked up.
    type Entry: Copy;

    /// Promises that the order is adaptive and that every weight is 1. The code for anything else
    /// is then left out.
    const IS_PLAIN: bool;

    /// Looks up an entry. `None` means that it is gone, and the policy forgets the handle.
    fn find(&mut self, handle: Handle) -> Option<Self::Entry>;

    /// As `find`, but quicker. It misses every entry that is loading, and a few others.
    fn find_fresh(&mut self, handle: Handle) -> Option<Self::Entry>;

    fn access(&self, entry: Self::Entry) -> Access;

    fn set_access(&mut self, entry: Self::Entry, access: Access);

    fn weight(&self, entry: Self::Entry) -> u32;

    /// Whether a reload is in flight, which makes the entry a victim of last resort.
    fn is_loading(&self, entry: Self::Entry) -> bool;

    fn is_pinned(&self, entry: Self::Entry) -> bool;

    /// When the entry will have gone by itself, if nobody uses it.
    fn expires_at(&self, entry: Self::Entry) -> Nanos;

    fn now(&self) -> Nanos;

    /// Hints that `handle` will soon be looked up.
    fn prefetch(&self, handle: Handle);
}

/// Decides which entry goes next.
// What every eviction writes comes first, so that it shares a line with the lock.
#[repr(C)]
pub(crate) struct Policy {
    admissions_left_in_era: u32,
    era: Era,
    /// Empty if there is a `recency` order.
    adaptive: Adaptive,
    recency: Option<Box<Recency>>,
    /// Handles that are in neither order, mostly those of pinned entries.
    set_aside: VecDeque<Handle>,
}

impl Policy {
    /// An empty policy with the adaptive order. Allocates nothing.
    pub(crate) fn adaptive() -> Policy {
        Policy {
            admissions_left_in_era: 0,
            era: Era::FIRST,
            adaptive: Adaptive::new(),
            recency: None,
            set_aside: VecDeque::new(),
        }
    }

    /// An empty policy that evicts the least recently used entry.
    pub(crate) fn recency() -> Policy {
        Policy { recency: Some(Box::default()), ..Policy::adaptive() }
    }

    /// The current era. An admission may begin the next.
    #[inline]
    pub(crate) fn era(&self) -> Era {
        self.era
    }

    /// Handles held, dead ones included.
    pub(crate) fn len(&self) -> usize {
        self.candidates(false) + self.adaptive.scouts() + self.set_aside.len()
    }

    /// Handles that wait their turn for eviction. `is_plain` is as [`Residents::IS_PLAIN`].
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn candidates(&self, is_plain: bool) -> usize {
        match &self.recency {
            Some(recency) if !is_plain => recency.len(),
            _ => self.adaptive.size() as usize,
        }
    }

    /// The weight that probation holds beyond its target, if that is a large part of the whole.
    pub(crate) fn surplus(&self) -> u64 {
        self.adaptive.surplus()
    }

    #[cfg(feature = "internals")]
    pub(crate) fn handles(&self) -> impl Iterator<Item = Handle> {
        let by_recency = self.recency.iter().flat_map(|recency| recency.handles());
        self.adaptive.handles().chain(by_recency).chain(self.set_aside.iter().copied())
    }

    /// Starts to fetch what admitting `hash` will write, and names the likely victim.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn prefetch_for(&self, hash: u32) -> Option<Handle> {
        self.adaptive.prefetch_for(hash)
    }

    /// Takes charge of a new entry. If the cache is full, evict first. True if a new era began.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn admit<R: Residents>(
        &mut self,
        handle: Handle,
        weight: u32,
        residents: &mut R,
    ) -> bool {
        let Some(left) = self.admissions_left_in_era.checked_sub(1) else {
            self.admit_in_new_era(handle, weight, residents);
            return true;
        };
        self.admissions_left_in_era = left;
        self.enqueue(handle, weight, residents);
        false
    }

    /// Chooses an entry to evict and forgets its handle. `None` only if no live handle is left but
    /// those set aside. `just_written` is the weight of an entry that the caller will not evict.
    ///
    /// It passes over a bounded number of live entries, whatever readers do meanwhile.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn victim<R: Residents>(
        &mut self,
        just_written: u32,
        residents: &mut R,
    ) -> Option<R::Entry> {
        match &mut self.recency {
            Some(recency) if !R::IS_PLAIN => recency.victim(self.era, residents),
            _ => self.adaptive.victim(just_written, self.era, residents),
        }
    }

    /// As [`victim`](Self::victim), if the case is the usual one. The entry has no pin.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn usual_victim<R: Residents>(&mut self, residents: &mut R) -> Option<R::Entry> {
        if R::IS_PLAIN { self.adaptive.usual_victim(self.era, residents) } else { None }
    }

    /// Takes back a victim that was not evicted, as if it had just been admitted.
    #[cold]
    pub(crate) fn restore(&mut self, handle: Handle, weight: u32) {
        match &mut self.recency {
            Some(recency) => recency.push(handle, 0),
            None => self.adaptive.restore(Node::new(handle).with_weight(weight), self.era),
        }
    }

    /// Keeps a handle out of the order of eviction, until its entry is seen to have no pin.
    #[cold]
    pub(crate) fn set_aside(&mut self, handle: Handle) {
        self.set_aside.push_back(handle);
    }

    /// Gives up the handle that has been set aside for longest.
    #[inline]
    pub(crate) fn take_set_aside(&mut self) -> Option<Handle> {
        self.set_aside.pop_front()
    }

    /// Restores the first entry set aside that has no pin. False if there is none.
    pub(crate) fn restore_unpinned(&mut self, residents: &mut impl Residents) -> bool {
        (0..self.set_aside.len()).any(|_| self.review_set_aside(residents))
    }

    /// Drops dead handles and gives back spare memory. Looks up every handle.
    pub(crate) fn purge(&mut self, residents: &mut impl Residents) {
        self.adaptive.purge(residents);
        if let Some(recency) = &mut self.recency {
            recency.purge(residents);
        }
        self.set_aside.retain(|&handle| residents.find(handle).is_some());
        self.set_aside.shrink_to_fit();
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn enqueue<R: Residents>(&mut self, handle: Handle, weight: u32, residents: &mut R) {
        match &mut self.recency {
            Some(recency) if !R::IS_PLAIN => recency.push(handle, 0),
            _ => self.adaptive.admit(Node::new(handle).with_weight(weight), self.era, residents),
        }
    }

    #[cold]
    fn admit_in_new_era(&mut self, handle: Handle, weight: u32, residents: &mut impl Residents) {
        // Before the entry is stamped, or an immediate hit could seem to come an era later.
        self.era = self.era.next();
        let mut eras = ERAS_PER_TURNOVER;
        if let Some(recency) = &mut self.recency {
            recency.begin_era();
            eras = RECENCY_ERAS_PER_TURNOVER;
        }
        self.admissions_left_in_era = self.candidates(false) as u32 / eras;
        self.enqueue(handle, weight, residents);

        let admissions = self.admissions_left_in_era + 1;
        self.adaptive.begin_era(self.era, admissions, residents);
        // An overwrite takes no lock, so it cannot tell us that it removed a pin.
        for _ in 0..self.set_aside.len().min(admissions as usize) {
            self.review_set_aside(residents);
        }
    }

    /// Looks at the next handle set aside. True if it had no pin, and was restored.
    fn review_set_aside(&mut self, residents: &mut impl Residents) -> bool {
        let Some(handle) = self.set_aside.pop_front() else { return false };
        let Some(entry) = residents.find(handle) else { return false };
        let is_pinned = residents.is_pinned(entry);
        if is_pinned {
            self.set_aside.push_back(handle);
        } else {
            self.restore(handle, residents.weight(entry));
        }
        !is_pinned
    }
}
