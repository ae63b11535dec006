//! The order of eviction. It sees entries only through [`Handle`]s. A hit touches nothing here: it
//! updates the [`Access`] in the entry.
//!
//! The queues are [`shared`] by the whole cache, and a writer works on them through a [`hand`].
//! The order itself is [`adaptive`] or [`recency`]. Time is counted in [`Era`]s, a fixed number for
//! each *turnover*: as many admissions as the cache has entries.
//!
//! Locks are taken in this order: one hand, the scouts, the shared queues.

mod access;
mod adaptive;
mod cost;
mod ghosts;
mod hand;
mod node;
mod queue;
mod recency;
mod scouts;
mod shared;
#[cfg(test)]
mod tests;

use std::cell::Cell;
// Outside the shim, and Relaxed: these are hints, and an old one costs only accuracy.
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicUsize, Ordering};

pub(crate) use access::{Access, Era};
pub(crate) use cost::Cost;
use hand::Hand;
use node::Node;
use scouts::Scouts;
use shared::Shared;

use crate::raw::lock::{LockMode, SpinGuard, SpinLock};
use crate::raw::reclaim::LazyArray;
use crate::raw::table::GhostSet;
use crate::runtime::sync::thread_local;
use crate::runtime::time::Nanos;
use crate::runtime::util::Padded;

/// A cache with more entries than this has a second hand, and so on. Writers that share one take turns.
const ENTRIES_PER_HAND: u64 = if cfg!(herdless_loom) { 3 } else { 128 };
/// How many handles a purge looks up for each admission, and at most in one step.
const PURGE_PACE: usize = 8;
const PURGE_STEP: usize = 512;

thread_local! {
    /// Moves this thread away from others whose numbers give the same hand.
    static HAND_OFFSET: Cell<usize> = const { Cell::new(0) };
}

/// Differs between threads, and between those that a test plays on one.
fn thread_mark() -> usize {
    HAND_OFFSET.with(|offset| std::ptr::from_ref(offset).addr().wrapping_add(offset.get()))
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Order {
    Adaptive,
    Recency,
}

impl Order {
    fn eras_per_turnover(self) -> u64 {
        match self {
            Self::Adaptive => 64,
            // It has nothing but eras to go by.
            Self::Recency => 256,
        }
    }
}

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

    fn access(&self, entry: Self::Entry) -> Access;

    fn set_access(&mut self, entry: Self::Entry, access: Access);

    fn weight(&self, entry: Self::Entry) -> u32;

    /// Whether a reload is in flight, which makes the entry a victim of last resort.
    fn is_loading(&self, entry: Self::Entry) -> bool;

    fn is_pinned(&self, entry: Self::Entry) -> bool;

    /// When the entry will have gone by itself, if nobody uses it.
    fn expires_at(&self, entry: Self::Entry) -> Nanos;

    fn now(&self) -> Nanos;

    /// How many there are.
    fn len(&self) -> u64;

    /// The ghosts among which that of `hash` would be.
    fn ghosts(&self, hash: u32) -> Option<&GhostSet>;

    /// Where the entry's own ghost is to go.
    fn ghosts_for(&self, entry: Self::Entry) -> &GhostSet;

    /// Hints that `handle` will soon be looked up.
    fn prefetch(&self, handle: Handle);

    /// Hints that `handle` will probably soon be evicted.
    fn prefetch_victim(&self, handle: Handle);
}

/// Decides which entry goes next.
pub(crate) struct Policy {
    /// Every hit reads the era, so it shares a line only with what changes no more often.
    notices: Padded<Notices>,
    order: Order,
    /// Whether handles carry a [`cost`].
    has_costs: bool,
    /// A power of two.
    most_hands: usize,
    hands: LazyArray<SpinLock<Hand>>,
    scouts: SpinLock<Scouts>,
    shared: Padded<SpinLock<Shared>>,
}

/// What the hand that begins an era tells all threads.
struct Notices {
    era: AtomicU16,
    /// One less than the number of hands in use, which is a power of two.
    hand_mask: AtomicUsize,
    /// The bits of [`Scouts::return_rate`].
    return_rate: AtomicU32,
}

/// The use of one hand. Others may be waiting for it, so run no user code meanwhile.
pub(crate) struct Turn<'p> {
    policy: &'p Policy,
    hand: SpinGuard<'p, Hand>,
    index: usize,
    mode: LockMode,
}

impl Policy {
    /// An empty policy. Allocates nothing.
    pub(crate) fn new(order: Order, cores: usize) -> Policy {
        let shared = Shared::new(order);
        let (era, hand_mask, return_rate) = (shared.era().0.into(), 0.into(), 0.into());
        Policy {
            notices: Padded(Notices { era, hand_mask, return_rate }),
            order,
            has_costs: false,
            // With spares for those whose threads have lost their core.
            most_hands: (cores.clamp(2, 512) * 2).next_power_of_two(),
            hands: LazyArray::default(),
            scouts: SpinLock::default(),
            shared: Padded(SpinLock::new(shared)),
        }
    }

    pub(crate) fn with_costs(self, has_costs: bool) -> Policy {
        Policy { has_costs, ..self }
    }

    /// What the id of an entry with this cost must hold, if anything.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn rank(&self, cost: Option<Cost>) -> Option<u8> {
        self.has_costs.then(|| cost.map_or(0, Cost::rank))
    }

    /// The cost of an entry, if it has one and the order goes by it.
    #[cfg(feature = "snapshot")]
    pub(crate) fn cost(&self, handle: Handle) -> Option<Cost> {
        handle.cost().filter(|_| self.has_costs)
    }

    /// The current era. An admission may begin the next.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn era(&self) -> Era {
        Era(self.notices.era.load(Ordering::Relaxed))
    }

    /// Takes a free hand, if it can the one that the thread with this number had last.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn turn(&self, thread: usize) -> Turn<'_> {
        let mask = self.notices.hand_mask.load(Ordering::Relaxed);
        let index = thread.wrapping_add(HAND_OFFSET.get()) & mask;
        let (hand, index) = match self.hands.get(index).try_lock() {
            Some(hand) => (hand, index),
            None => self.another_hand(thread, LockMode::Wait).expect("it may wait"),
        };
        Turn { policy: self, hand, index, mode: LockMode::Wait }
    }

    /// A turn that never waits. `None` unless it has nodes to evict, where there are any.
    pub(crate) fn try_turn(&self, thread: usize) -> Option<Turn<'_>> {
        let (hand, index) = self.another_hand(thread, LockMode::Try)?;
        let mut turn = Turn { policy: self, hand, index, mode: LockMode::Try };
        if turn.hand.is_empty() {
            turn.exchange(|_, _| ())?;
        }
        (!turn.hand.is_empty() || turn.hand.size() == 0 || turn.gather()).then_some(turn)
    }

    #[cold]
    fn another_hand(&self, thread: usize, mode: LockMode) -> Option<(SpinGuard<'_, Hand>, usize)> {
        let mask = self.notices.hand_mask.load(Ordering::Relaxed);
        let usual = thread.wrapping_add(HAND_OFFSET.get());
        for step in 0..=mask {
            let index = usual.wrapping_add(step) & mask;
            if let Some(hand) = self.hands.get(index).try_lock() {
                HAND_OFFSET.set(HAND_OFFSET.get().wrapping_add(step));
                return Some((hand, index));
            }
        }
        Some((self.hands.get(usual & mask).lock(mode)?, usual & mask))
    }

    /// What the policy has learnt of the traffic: probation's target, in thousandths of the entries.
    #[cfg(feature = "snapshot")]
    pub(crate) fn recency_share(&self) -> u16 {
        let Some(shared) = self.shared.lock(LockMode::Wait) else { return 0 };
        (shared.tally.target * 1000 / adaptive::TARGET_UNIT / shared.tally.size().max(1)) as u16
    }

    #[cfg(feature = "snapshot")]
    pub(crate) fn set_recency_share(&self, share: u16) {
        if let Some(mut shared) = self.shared.lock(LockMode::Wait) {
            let size = shared.tally.size();
            let target = size * adaptive::TARGET_UNIT * u64::from(share) / 1000;
            shared.tally.target = adaptive::clamp_target(target, size);
        }
    }

    /// Makes a hand give back all that it holds. The caller holds no lock, or may not wait.
    fn take_back(&self, index: usize, mode: LockMode) {
        if let Some(mut hand) = self.hands.get(index).lock(mode)
            && let Some(mut shared) = self.shared.lock(mode)
        {
            shared.take_back(&mut hand, index);
        }
    }

    /// If a fifth of the handles or more are dead beside so many `live` entries, takes back what
    /// the hands hold, and returns how many there are for a [purge](Turn::purge_step) to look at.
    pub(crate) fn begin_purge(&self, live: u64) -> Option<u64> {
        let shared = self.shared.lock(LockMode::Wait)?;
        let handles = shared.tally.size() + shared.set_aside.len() as u64;
        let holders: Vec<_> = needs_purge(handles, live).then(|| shared.holders().collect())?;
        drop(shared);
        holders.into_iter().for_each(|index| self.take_back(index, LockMode::Wait));
        Some(handles)
    }

    /// Every handle, dead ones included. No other call may be in progress.
    #[cfg(any(test, feature = "internals"))]
    pub(crate) fn handles(&self) -> Vec<Handle> {
        const AT_REST: &str = "a lock of the policy was left held";
        let shared = self.shared.try_lock().expect(AT_REST);
        let mut nodes: Vec<_> = shared.queues().flat_map(queue::Queue::iter).collect();
        let mut handles = Vec::from(shared.set_aside.clone());
        let mut counted = shared.tally.size();
        for hand in shared.holders().map(|index| self.hands.get(index).try_lock().expect(AT_REST)) {
            for ends in &hand.ends {
                nodes.extend(ends.front[ends.taken..].iter().chain(&ends.back));
            }
            handles.extend(&hand.set_aside);
            counted = counted + hand.size() - hand.base.size();
        }
        assert_eq!(counted, nodes.len() as u64, "the length of the queues");
        nodes.extend(self.scouts.try_lock().expect(AT_REST).kept.iter().map(|scout| scout.node));
        handles.extend(nodes.into_iter().map(Node::handle));
        handles
    }
}

/// Invalidation and expiry leave their handles in the queues.
fn needs_purge(handles: u64, live: u64) -> bool {
    handles > live + live / 4 + if cfg!(herdless_loom) { 2 } else { 32 }
}

impl Turn<'_> {
    pub(crate) fn mode(&self) -> LockMode {
        self.mode
    }

    /// Takes charge of a new entry. If the cache is full, evict first. Returns the era if it began
    /// one, so that the caller can stamp the entry with it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn admit<R: Residents>(
        &mut self,
        handle: Handle,
        weight: u32,
        residents: &mut R,
    ) -> Option<Era> {
        let Some(left) = self.hand.admissions_left.checked_sub(1) else {
            std::hint::cold_path();
            return self.exchange_and_admit(handle, weight, residents);
        };
        self.hand.admissions_left = left;
        self.enqueue(handle, weight, residents);
        None
    }

    /// Chooses an entry to evict and forgets its handle. `None` only if no live handle is left but
    /// those set aside, or if it would mean waiting. `just_written` is the weight of an entry that
    /// the caller will not evict.
    ///
    /// It passes over a bounded number of live entries, whatever readers do meanwhile.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn victim<R: Residents>(
        &mut self,
        just_written: u32,
        residents: &mut R,
    ) -> Option<R::Entry> {
        if !R::IS_PLAIN && self.policy.order == Order::Recency {
            self.least_recent(residents)
        } else {
            self.adaptive_victim(just_written, residents)
        }
    }

    /// Takes back a victim that was not evicted, as if it had just been admitted.
    #[cold]
    pub(crate) fn restore(&mut self, handle: Handle, weight: u32, residents: &impl Residents) {
        let now = self.policy.era();
        match self.policy.order {
            Order::Recency => self.push_used(handle, now),
            Order::Adaptive => {
                // It was recorded as evicted.
                residents
                    .ghosts(handle.hash)
                    .map(|set| self.hand.take_ghost(set, handle.hash, now));
                let node = Node::new(handle).with_weight(weight).with_stamp(now.number());
                self.hand.push(hand::PROBATION, node, false);
            }
        }
        self.check_in();
    }

    /// Keeps a handle out of the order of eviction, until its entry is seen to have no pin.
    #[cold]
    pub(crate) fn set_aside(&mut self, handle: Handle) {
        self.hand.set_aside.push(handle);
        self.check_in();
    }

    /// A hand that holds anything must be known as a holder. One that cannot wait already is.
    #[inline]
    fn check_in(&mut self) {
        if !self.hand.is_holder {
            self.exchange(|_, _| ());
        }
    }

    /// Restores the first entry set aside that has no pin. False if there is none.
    pub(crate) fn restore_unpinned(&mut self, residents: &mut impl Residents) -> bool {
        let count = self.exchange(|shared, _| shared.set_aside.len()).unwrap_or(0);
        (0..count).any(|_| self.review_set_aside(1, residents))
    }

    /// Looks up the next few handles, both in the queues and set aside, and drops the dead ones.
    /// Returns the larger of the two numbers.
    pub(crate) fn purge_step(&mut self, residents: &mut impl Residents) -> u64 {
        let set_aside =
            self.exchange(|shared, _| shared.set_aside.len()).unwrap_or(0).min(PURGE_STEP);
        self.review_set_aside(set_aside, residents);
        self.purge(PURGE_STEP, residents).max(set_aside as u64)
    }

    /// Gives back all that the hand holds, for a thread that will not be back soon.
    pub(crate) fn leave(mut self) {
        if let Some(mut shared) = self.policy.shared.lock(self.mode) {
            shared.take_back(&mut self.hand, self.index);
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn enqueue<R: Residents>(&mut self, handle: Handle, weight: u32, residents: &mut R) {
        if !R::IS_PLAIN && self.policy.order == Order::Recency {
            self.push_used(handle, self.policy.era());
        } else {
            self.adaptive_admit(Node::new(handle).with_weight(weight), residents);
        }
    }

    #[inline(never)]
    fn exchange_and_admit(
        &mut self,
        handle: Handle,
        weight: u32,
        residents: &mut impl Residents,
    ) -> Option<Era> {
        let policy = self.policy;
        let news = self.exchange(|shared, hand| {
            let new_era = shared.renew_admissions(hand).map(|length| {
                // Before the entry is stamped, or an immediate hit could seem to come an era later.
                policy.notices.era.store(shared.era().0, Ordering::Relaxed);
                (length, shared.idle_holders())
            });
            (new_era, shared.set_aside.len())
        });
        self.enqueue(handle, weight, residents);
        let (new_era, set_aside) = news?;

        let admissions = self.hand.admissions as usize;
        if set_aside > 0 {
            // An overwrite takes no lock, so it cannot tell us that it removed a pin.
            self.review_set_aside(admissions, residents);
        }
        if needs_purge(self.hand.size(), residents.len()) {
            self.purge(admissions * PURGE_PACE, residents);
        }
        let (length, idle) = new_era?;
        let hands = self.hand.size().div_ceil(ENTRIES_PER_HAND).clamp(1, policy.most_hands as u64);
        policy.notices.hand_mask.store((1 << hands.ilog2()) - 1, Ordering::Relaxed);
        idle.into_iter().for_each(|index| policy.take_back(index, LockMode::Try));
        if policy.order == Order::Adaptive {
            self.begin_era(length, residents);
        }
        Some(policy.era())
    }

    /// Looks at the next few handles set aside. True if one had no pin, and was restored.
    fn review_set_aside(&mut self, count: usize, residents: &mut impl Residents) -> bool {
        let take = |shared: &mut Shared, _: &mut Hand| -> Vec<_> {
            let taken = shared.set_aside.drain(..count.min(shared.set_aside.len())).collect();
            shared.set_aside.shrink_to(4 * shared.set_aside.len().next_power_of_two());
            taken
        };
        let mut has_restored = false;
        for handle in self.exchange(take).unwrap_or_default() {
            let Some(entry) = residents.find(handle) else { continue };
            if residents.is_pinned(entry) {
                self.set_aside(handle);
            } else {
                self.restore(handle, residents.weight(entry), residents);
                has_restored = true;
            }
        }
        has_restored
    }

    /// Looks at about `count` nodes, from as many queues as that takes, and returns how many.
    #[cold]
    fn purge(&mut self, count: usize, residents: &mut impl Residents) -> u64 {
        let (count, mut checked, mut empty_queues) = (count.min(self.hand.size() as usize), 0, 0);
        // A turn that cannot wait might not be able to put the nodes back.
        while checked < count && empty_queues < 3 && self.mode == LockMode::Wait {
            let nodes = self.purge_one_queue(count - checked, residents);
            (checked, empty_queues) =
                (checked + nodes, if nodes == 0 { empty_queues + 1 } else { 0 });
        }
        checked as u64
    }

    fn purge_one_queue(&mut self, count: usize, residents: &mut impl Residents) -> usize {
        /// Lookups follow each other closely here, so the hint must run far ahead.
        const LOOKAHEAD: usize = 8;
        let mut nodes = Vec::new();
        let queue = self.exchange(|shared, _| shared.take_unchecked(count, &mut nodes));
        let Some(queue) = queue.flatten() else { return 0 };
        let (mut live, mut dead) = (Vec::with_capacity(nodes.len()), Vec::new());
        for (index, &node) in nodes.iter().enumerate() {
            nodes.get(index + LOOKAHEAD).inspect(|soon| residents.prefetch(soon.handle()));
            if residents.find(node.handle()).is_some() { live.push(node) } else { dead.push(node) }
        }
        self.exchange(|shared, _| shared.end_check(queue, count, &live, &dead));
        nodes.len()
    }
}
