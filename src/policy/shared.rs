//! The queues of the whole cache, which [hands](super::hand) take from and add to under one lock.

use std::collections::{BTreeMap, VecDeque};

use super::adaptive::clamp_target;
use super::hand::{Hand, Inflow, MAIN, PROBATION};
use super::node::Node;
use super::queue::Queue;
use super::{Era, Handle, Order, ghosts};

/// The most nodes that a hand takes from a queue, and admissions that it makes, between exchanges.
const LARGEST_CHUNK: u64 = 64;
const SHORT: usize = 16;
/// The chunks that other hands keep from a hand are at most this share of the entries together.
const CHUNKS_PER_TURNOVER: u64 = 32;
/// A hand that has not exchanged for this share of a turnover is idle.
const IDLE_SHARE: u64 = 8;

/// What the policy counts. Each hand changes a copy, and adds its changes at an exchange.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    pub len: [u64; 2],
    /// By how much each queue's weight exceeds its length. Always 0 without a weigher.
    pub extra_weight: [u64; 2],
    /// How many entries of the mean weight probation should hold, in eighths.
    pub target: u64,
    /// Evictions from each queue; see [`ghosts`].
    pub clocks: [u32; 2],
    /// Ghosts of probation that came back within a scout's time. It wraps.
    pub returns: u32,
}

impl Tally {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn size(&self) -> u64 {
        self.len[PROBATION] + self.len[MAIN]
    }

    /// Adds the changes that led from `old` to `new`.
    fn add(&mut self, old: &Self, new: &Self) {
        for queue in [PROBATION, MAIN] {
            self.len[queue] = self.len[queue] + new.len[queue] - old.len[queue];
            self.extra_weight[queue] += new.extra_weight[queue];
            self.extra_weight[queue] -= old.extra_weight[queue];
            let ticks = new.clocks[queue].wrapping_sub(old.clocks[queue]);
            self.clocks[queue] = self.clocks[queue].wrapping_add(ticks);
        }
        self.returns = self.returns.wrapping_add(new.returns.wrapping_sub(old.returns));
        self.target = (self.target + new.target).saturating_sub(old.target);
    }
}

/// A hand that may hold nodes.
struct Holder {
    index: usize,
    /// When it last exchanged, in eras, and on which thread.
    seen: u64,
    thread: usize,
}

pub(super) struct Shared {
    pub tally: Tally,
    /// That of the last hand to exchange, for a new one to start from.
    inflow: Inflow,
    order: Order,
    /// Eras so far. Unlike an [`Era`], it does not wrap.
    eras: u64,
    admissions_left_in_era: u64,
    /// Those of the adaptive order.
    queues: [Queue; 2],
    /// Those of the recency order, by the era of the last use that the policy knows of.
    by_era: BTreeMap<u64, Queue>,
    holders: Vec<Holder>,
    /// Handles that are in no queue, mostly those of pinned entries.
    pub set_aside: VecDeque<Handle>,
    /// The queue that a purge has reached: an index, or an era.
    purging: u64,
}

impl Shared {
    pub fn new(order: Order) -> Self {
        Self {
            tally: Tally::default(),
            inflow: Inflow { since_eviction: u64::MAX, ..Inflow::default() },
            order,
            // So that no last use comes before era 0.
            eras: 1 << 14,
            admissions_left_in_era: 0,
            queues: Default::default(),
            by_era: BTreeMap::new(),
            holders: Vec::new(),
            set_aside: VecDeque::new(),
            purging: 0,
        }
    }

    pub fn era(&self) -> Era {
        Era::numbered(self.eras as u16)
    }

    pub fn holders(&self) -> impl Iterator<Item = usize> {
        self.holders.iter().map(|holder| holder.index)
    }

    pub fn hand_of(&self, thread: usize) -> Option<usize> {
        self.holders.iter().find(|holder| holder.thread == thread).map(|holder| holder.index)
    }

    pub fn idle_holders(&self) -> Vec<usize> {
        let patience = self.order.eras_per_turnover() / IDLE_SHARE;
        let idle = self.holders.iter().filter(|holder| self.eras - holder.seen > patience);
        idle.map(|holder| holder.index).collect()
    }

    /// Takes what the hand has added and counted.
    pub fn take_in(&mut self, hand: &mut Hand) {
        self.take_changes(hand, self.holders.len() == 1);
    }

    fn take_changes(&mut self, hand: &mut Hand, is_alone: bool) {
        self.tally.add(&hand.base, &hand.tally);
        if hand.is_holder {
            self.inflow = hand.inflow;
        }
        for queue in [PROBATION, MAIN] {
            let back = &mut hand.ends[queue].back;
            match self.order {
                // A lone hand keeps a short queue to itself.
                Order::Adaptive
                    if is_alone && back.len() < SHORT && self.queues[queue].is_empty() =>
                {
                    continue;
                }
                Order::Adaptive => self.queues[queue].push(back),
                Order::Recency => self.file_by_last_use(back),
            }
            back.clear();
        }
        if !hand.set_aside.is_empty() {
            self.set_aside.extend(std::mem::take(&mut hand.set_aside));
        }
    }

    fn file_by_last_use(&mut self, nodes: &[Node]) {
        for run in nodes.chunk_by(|a, b| a.last_use() == b.last_use()) {
            let era = self.eras - u64::from(self.era().since(run[0].last_use()));
            self.by_era.entry(era).or_default().push(run);
        }
    }

    /// Takes all that the hand has. It then starts as a new one does.
    pub fn take_back(&mut self, hand: &mut Hand, index: usize) {
        self.take_changes(hand, false);
        for (queue, ends) in hand.ends.iter().enumerate() {
            let front = &ends.front[ends.taken..];
            match self.order {
                Order::Adaptive => self.queues[queue].put_back(front),
                Order::Recency => self.file_by_last_use(front),
            }
        }
        *hand = Hand::default();
        self.holders.retain(|holder| holder.index != index);
    }

    /// Gives the hand its share of each queue's front, and the totals.
    pub fn deal(&mut self, hand: &mut Hand, index: usize, thread: usize) {
        let now = Holder { index, seen: self.eras, thread };
        match self.holders.iter_mut().find(|holder| holder.index == index) {
            Some(holder) => *holder = now,
            None => self.holders.push(now),
        }
        let (chunk, hands) = (self.chunk(), self.holders.len() as u64);
        for (queue, ends) in hand.ends.iter_mut().enumerate() {
            let held = (ends.front.len() - ends.taken) as u64;
            // A short probation is shared out evenly, or one hand's newcomers would go at once.
            let share = chunk.min(self.tally.len[queue] / hands + 1);
            let wanted = share.saturating_sub(held) as usize;
            if wanted > 0 {
                ends.front.drain(..std::mem::take(&mut ends.taken));
                match self.order {
                    Order::Adaptive => self.queues[queue].take(wanted, &mut ends.front),
                    Order::Recency => self.take_oldest(wanted, queue, &mut ends.front),
                }
            }
            ends.are_adjacent = self.order == Order::Adaptive && self.queues[queue].is_empty();
        }
        self.tally.target = clamp_target(self.tally.target, self.tally.size());
        if !std::mem::replace(&mut hand.is_holder, true) {
            hand.inflow = self.inflow;
        }
        hand.clock_step = ghosts::clock_step(self.tally.size());
        (hand.tally, hand.base) = (self.tally, self.tally);
    }

    fn take_oldest(&mut self, count: usize, queue: usize, out: &mut Vec<Node>) {
        let full = out.len() + count;
        while queue == PROBATION
            && out.len() < full
            && let Some(mut oldest) = self.by_era.first_entry()
        {
            oldest.get_mut().take(full - out.len(), out);
            if oldest.get().is_empty() {
                oldest.remove();
            }
        }
    }

    fn chunk(&self) -> u64 {
        let chunks = CHUNKS_PER_TURNOVER * (self.holders.len().max(2) - 1) as u64;
        let chunks = match self.order {
            Order::Adaptive => chunks,
            // Its order is by era, so a chunk must not span many.
            Order::Recency => chunks.max(self.order.eras_per_turnover()),
        };
        (self.tally.size() / chunks).clamp(1, LARGEST_CHUNK)
    }

    /// Counts the hand's admissions and allows it more. If that ends an era, it returns how many
    /// admissions the next will last.
    pub fn renew_admissions(&mut self, hand: &mut Hand) -> Option<u64> {
        let left = self.admissions_left_in_era.saturating_sub(hand.admissions.into());
        let length = (left == 0).then(|| self.tally.size() / self.order.eras_per_turnover() + 1);
        self.eras += u64::from(length.is_some());
        self.admissions_left_in_era = length.unwrap_or(left);
        // A lone writer ends each era on time.
        let most = if self.holders.len() > 1 { u64::MAX } else { self.admissions_left_in_era };
        hand.admissions = self.chunk().min(most) as u32;
        hand.admissions_left = hand.admissions - 1;
        length
    }

    /// Takes the next nodes for a purge, and names their queue.
    pub fn take_unchecked(&mut self, count: usize, out: &mut Vec<Node>) -> Option<u64> {
        let name = match self.order {
            Order::Adaptive => self.purging % 2,
            Order::Recency => *self.by_era.range(self.purging..).chain(&self.by_era).next()?.0,
        };
        self.named(name).take_unchecked(count, out);
        Some(name)
    }

    /// Ends what `take_unchecked` began. If it gave fewer nodes than `asked`, the next queue is due.
    pub fn end_check(&mut self, name: u64, asked: usize, live: &[Node], dead: &[Node]) {
        let is_last = live.len() + dead.len() < asked;
        let queue = self.named(name);
        queue.push_checked(live);
        if is_last {
            queue.restart_purge();
        }
        if queue.is_empty() {
            self.by_era.remove(&name);
        }
        self.purging = name + u64::from(is_last);
        match self.order {
            Order::Adaptive => {
                let queue = name as usize;
                self.tally.len[queue] -= dead.len() as u64;
                self.tally.extra_weight[queue] -=
                    dead.iter().map(|it| it.weight() - 1).sum::<u64>();
            }
            Order::Recency => self.tally.len[PROBATION] -= dead.len() as u64,
        }
    }

    fn named(&mut self, name: u64) -> &mut Queue {
        match self.order {
            Order::Adaptive => &mut self.queues[name as usize],
            Order::Recency => self.by_era.entry(name).or_default(),
        }
    }

    #[cfg(any(test, feature = "internals"))]
    pub fn queues(&self) -> impl Iterator<Item = &Queue> {
        self.queues.iter().chain(self.by_era.values())
    }
}
