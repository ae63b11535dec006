//! What one writer has of the queues, so that it seldom needs their lock.
//!
//! A hand holds a few nodes from the front of each queue, the nodes that it has put at their backs,
//! and a copy of the totals. Now and then it *exchanges*: it hands in what it has added and counted,
//! and takes more. For a lone writer that is exactly one FIFO. With several, the order is off by
//! what they hold, which is a small share of the entries however many they are.

use super::cost::TypicalCost;
use super::node::Node;
use super::shared::{Shared, Tally};
use super::{Handle, Order, Turn, thread_mark};
use crate::raw::lock::LockMode;

pub(super) const PROBATION: usize = 0;
pub(super) const MAIN: usize = 1;

/// Both ends of one queue.
#[derive(Default)]
pub(super) struct Ends {
    pub front: Vec<Node>,
    /// How many of `front` are gone.
    pub taken: usize,
    pub back: Vec<Node>,
    /// Nothing lay between the two at the last exchange.
    pub are_adjacent: bool,
}

impl Ends {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn peek(&self, ahead: usize) -> Option<Node> {
        self.front.get(self.taken.wrapping_add(ahead)).copied()
    }

    fn is_empty(&self) -> bool {
        self.peek(0).is_none() && self.back.is_empty()
    }
}

/// What a hand has seen of the new keys.
#[derive(Clone, Copy, Default)]
pub(super) struct Inflow {
    /// Admissions since it last evicted.
    pub since_eviction: u64,
    /// A moving mean of their weights.
    pub weight: f32,
    pub cost: TypicalCost,
}

#[derive(Default)]
#[repr(align(128))]
pub(super) struct Hand {
    pub ends: [Ends; 2],
    /// The totals as of the last exchange, with this hand's changes since.
    pub tally: Tally,
    /// The same without those changes.
    pub base: Tally,
    /// Admissions from the last exchange to the next, and how many of them are still to come.
    pub admissions: u32,
    pub admissions_left: u32,
    pub inflow: Inflow,
    /// What each eviction adds to its queue's clock; see [`ghosts`](super::ghosts).
    pub clock_step: u32,
    pub evictions: u8,
    pub set_aside: Vec<Handle>,
    /// Whether the others know to look here for nodes.
    pub is_holder: bool,
}

impl Hand {
    pub fn is_empty(&self) -> bool {
        self.ends.iter().all(Ends::is_empty)
    }

    /// The length of both queues.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn size(&self) -> u64 {
        self.tally.size()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn push(&mut self, queue: usize, node: Node, is_plain: bool) {
        if !is_plain {
            self.tally.extra_weight[queue] += node.weight() - 1;
        }
        self.tally.len[queue] += 1;
        self.ends[queue].back.push(node);
    }

    /// Removes the `node` that [`Turn::front`] has just returned.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn drop_front(&mut self, queue: usize, node: Node, is_plain: bool) {
        if !is_plain {
            self.tally.extra_weight[queue] -= node.weight() - 1;
        }
        self.tally.len[queue] -= 1;
        self.ends[queue].taken += 1;
    }
}

impl Turn<'_> {
    /// `None` if the queue is empty, or if all its nodes are out of this hand's reach just now.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn front(&mut self, queue: usize) -> Option<Node> {
        let Some(node) = self.hand.ends[queue].peek(0) else {
            std::hint::cold_path();
            return self.refill(queue);
        };
        Some(node)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn pop(&mut self, queue: usize, is_plain: bool) -> Option<Node> {
        self.front(queue).inspect(|&node| self.hand.drop_front(queue, node, is_plain))
    }

    #[inline(never)]
    fn refill(&mut self, queue: usize) -> Option<Node> {
        if !self.hand.ends[queue].are_adjacent {
            self.exchange(|_, _| ());
        }
        let ends = &mut self.hand.ends[queue];
        if ends.peek(0).is_none() {
            ends.front.clear();
            ends.taken = 0;
            std::mem::swap(&mut ends.front, &mut ends.back);
        }
        ends.peek(0)
    }

    /// Runs `between` once the shared state is up to date. `None` if it would mean waiting.
    #[inline]
    pub(super) fn exchange<R>(
        &mut self,
        between: impl FnOnce(&mut Shared, &mut Hand) -> R,
    ) -> Option<R> {
        let mut shared = self.policy.shared.lock(self.mode)?;
        let thread = thread_mark();
        if !self.hand.is_holder {
            self.take_back_former_hand(&mut shared, thread);
        }
        shared.take_in(&mut self.hand);
        let result = between(&mut shared, &mut self.hand);
        shared.deal(&mut self.hand, self.index, thread);
        Some(result)
    }

    /// A thread changes hands when their number changes. Its nodes are not to wait in the old one.
    #[cold]
    fn take_back_former_hand(&self, shared: &mut Shared, thread: usize) {
        if let Some(index) = shared.hand_of(thread)
            && let Some(mut former) = self.policy.hands.get(index).try_lock()
        {
            shared.take_back(&mut former, index);
        }
    }

    /// For a hand that has run out of nodes: takes back what the others hold. False if the queues
    /// are empty, or if it would mean waiting.
    #[cold]
    pub(super) fn gather(&mut self) -> bool {
        if self.policy.order == Order::Adaptive {
            self.recall_scouts();
        }
        let mut has_asked = false;
        while let Some(size) = self.exchange(|shared, _| shared.tally.size()) {
            // Another hand may have taken the nodes again. A turn that can wait then asks again.
            if !self.hand.is_empty() || (has_asked && (size == 0 || self.mode == LockMode::Try)) {
                break;
            }
            self.take_back_others();
            has_asked = true;
        }
        !self.hand.is_empty()
    }

    /// Makes the other hands give back all that they hold.
    fn take_back_others(&mut self) {
        let (policy, mode, own) = (self.policy, self.mode, self.index);
        let Some(shared) = policy.shared.lock(mode) else { return };
        let others: Vec<_> = shared.holders().filter(|&index| index != own).collect();
        drop(shared);
        let take_back = || others.iter().for_each(|&index| policy.take_back(index, mode));
        if mode == LockMode::Wait && !others.is_empty() {
            // No thread waits for a hand while it holds one.
            self.hand.unlocked(take_back);
        } else {
            take_back();
        }
    }
}
