//! The default order. Its layout is that of S3-FIFO (Yang et al., SOSP 2023): two FIFO queues and
//! a memory of evicted keys. The budget belongs to the whole cache, so sizes are shares of what
//! this policy holds now.
//!
//! - **Probation** takes new keys, and supplies the victims while it holds its target share of the
//!   weight. An entry leaves it for main only if it was hit some time after it came: hits that
//!   follow the miss at once are one burst, and say little about the future.
//! - **Main** is a clock. The hand turns an entry's hits into as many laps of credit, and one more
//!   if it has proved itself before. Credit is kept in the queue, so a busy entry is seldom looked
//!   up. With neither hits nor credit it is evicted.
//! - **Weight** scales the credit: a hit buys one lap for an entry of the mean weight, more for a
//!   lighter one and less for a heavier one; see [`worth`].
//! - **Ghosts** remember when evicted keys were last used. A key that returns enters main only if
//!   it was used more recently than the entry it would push out. In a loop larger than the cache
//!   it never was, so the resident part of the loop stays and hits.
//! - **The target** follows the ghosts and the [scouts](super::scouts); see [`learning`].
//! - **While the cache has room**, probation overflows into main.

mod learning;
mod worth;

use super::ghosts::Ghosts;
use super::node::Node;
use super::queue::{Chunks, Queue};
use super::scouts::Scouts;
use super::{Era, Handle, Residents};
#[cfg(test)]
pub(super) use learning::RIVAL_STEPS;
use learning::TARGET_UNIT;

/// Steps after which a search for a victim stops sparing entries for their hits. After twice as
/// many it stops sparing those that are loading.
pub(super) const SPARING_STEPS: u32 = if cfg!(herdless_loom) { 1 } else { 64 };
/// About how many admissions the mean of incoming weights covers.
const INCOMING_SPAN: f32 = 64.0;
/// Bounds the ghosts that are kept for entries yet to come, at 10 bytes each.
const MAX_EXTRA_GHOSTS: u32 = 4096;
/// How far down a queue entries are prefetched.
const LOOKAHEAD: u32 = 2;
/// A smaller policy's entries are likely to be in the processor's caches already.
const LARGE_MAIN: u32 = 4096;

const PROBATION: usize = 0;
const MAIN: usize = 1;

#[repr(C)]
pub(super) struct Adaptive {
    queues: [Queue; 2],
    /// How many entries of the mean weight probation should hold, in `TARGET_UNIT`s.
    target: u32,
    admissions_since_eviction: u32,
    ghosts: Ghosts,
    chunks: Chunks,
    /// By how much each queue's weight exceeds its length. Always 0 without a weigher.
    extra_weight: [u64; 2],
    /// A moving mean of the weights admitted.
    incoming_weight: f32,
    scouts: Scouts,
}

impl Adaptive {
    pub(super) fn new() -> Adaptive {
        Adaptive {
            queues: [Queue::new(), Queue::new()],
            target: TARGET_UNIT,
            admissions_since_eviction: u32::MAX,
            ghosts: Ghosts::none(),
            chunks: Chunks::new(),
            extra_weight: [0; 2],
            incoming_weight: 0.0,
            scouts: Scouts::default(),
        }
    }

    /// The length of both queues.
    #[inline]
    pub(super) fn size(&self) -> u32 {
        self.len(PROBATION) + self.len(MAIN)
    }

    pub(super) fn scouts(&self) -> usize {
        self.scouts.kept.len()
    }

    pub(super) fn surplus(&self) -> u64 {
        let surplus =
            self.weight(PROBATION).saturating_sub(self.target_weight(self.total_weight()));
        if surplus > self.total_weight() / 16 { surplus } else { 0 }
    }

    #[cfg(feature = "internals")]
    pub(super) fn handles(&self) -> impl Iterator<Item = Handle> {
        let queued = self.queues.iter().flat_map(|queue| queue.iter(&self.chunks));
        queued.chain(self.scouts.kept.iter().map(|scout| scout.node)).map(Node::handle)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn prefetch_for(&self, hash: u32) -> Option<Handle> {
        self.ghosts.prefetch(hash);
        let victim = self.queues[PROBATION].front(&self.chunks)?.handle();
        self.ghosts.prefetch(victim.hash);
        Some(victim)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn admit<R: Residents>(&mut self, node: Node, now: Era, residents: &mut R) {
        if !R::IS_PLAIN {
            self.incoming_weight += (node.weight() as f32 - self.incoming_weight) / INCOMING_SPAN;
        }
        if self.ghosts.may_hold(node.hash) {
            self.readmit(node, now, residents);
        } else {
            self.push(PROBATION, node.with_stamp(now.number()), R::IS_PLAIN);
        }
        if self.admissions_since_eviction == 0 {
            self.admissions_since_eviction = 1;
        } else {
            self.admit_without_eviction();
        }
    }

    #[inline(never)]
    fn admit_without_eviction(&mut self) {
        if self.has_room()
            && self.len(PROBATION) > self.target()
            && let Some(node) = self.pop(PROBATION, false)
        {
            self.push(MAIN, node.with_stamp(0), false);
        }
        self.admissions_since_eviction = self.admissions_since_eviction.saturating_add(1);
    }

    /// With weights, a full cache too admits a few entries in a row without evicting.
    fn has_room(&self) -> bool {
        self.admissions_since_eviction > self.size() / 32 + 8
    }

    /// The usual [`victim`](Self::victim) where every weight is 1: the front of a full probation,
    /// never hit. In any other case it changes nothing.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn usual_victim<R: Residents>(
        &mut self,
        now: Era,
        residents: &mut R,
    ) -> Option<R::Entry> {
        if self.admissions_since_eviction != 1 || self.is_probation_short(0, true) {
            return None;
        }
        let node = self.queues[PROBATION].front(&self.chunks)?;
        let entry = residents.find_fresh(node.handle())?;
        let access = residents.access(entry);
        if access.count() > 0 || residents.is_pinned(entry) {
            return None;
        }
        self.admissions_since_eviction = 0;
        self.ghosts.record(node.hash, now, access.idle(now), false, node.is_veteran());
        self.prefetch_probation(residents);
        self.queues[PROBATION].drop_front(&mut self.chunks);
        Some(entry)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn victim<R: Residents>(
        &mut self,
        just_written: u32,
        now: Era,
        residents: &mut R,
    ) -> Option<R::Entry> {
        // While admissions and evictions alternate, the length stands still.
        if self.admissions_since_eviction != 1 {
            self.fit_size();
        }
        self.admissions_since_eviction = 0;

        let mut steps = 0;
        loop {
            let spares_hits = steps < SPARING_STEPS;
            // When all of main seems busy, an unproven entry is the smaller loss.
            let is_short = if spares_hits {
                self.is_probation_short(just_written, R::IS_PLAIN)
            } else {
                self.len(PROBATION) <= u32::from(just_written > 0)
            };
            let from_main = is_short && self.len(MAIN) > 0;
            let node = if from_main {
                self.pop_main(residents)?
            } else {
                self.prefetch_probation(residents);
                self.pop(PROBATION, R::IS_PLAIN)
                    .or_else(|| Some(self.scouts.kept.pop_front()?.node))?
            };

            let survivor = if from_main && spares_hits && node.stamp() > 0 {
                node.with_stamp(node.stamp() - 1)
            } else {
                let Some(entry) = residents.find(node.handle()) else {
                    continue;
                };
                let access = residents.access(entry);
                // An overwrite may have changed it.
                let node =
                    if R::IS_PLAIN { node } else { node.with_weight(residents.weight(entry)) };
                if spares_hits
                    && (access.count() > 0 || !R::IS_PLAIN)
                    && let Some(node) = self.reprieve(node, access, from_main, now, R::IS_PLAIN)
                {
                    residents.set_access(entry, access.with_count(0));
                    node
                } else if residents.is_loading(entry) && steps < 2 * SPARING_STEPS {
                    node.with_stamp(0)
                } else {
                    let idle = access.idle(now);
                    self.ghosts.record(node.hash, now, idle, from_main, node.is_veteran());
                    return Some(entry);
                }
            };
            self.push(MAIN, survivor, R::IS_PLAIN);
            steps += 1;
        }
    }

    pub(super) fn restore(&mut self, node: Node, now: Era) {
        // It was recorded as evicted.
        self.ghosts.take(node.hash, now);
        self.push(PROBATION, node.with_stamp(now.number()), false);
    }

    pub(super) fn purge(&mut self, residents: &mut impl Residents) {
        for queue in [PROBATION, MAIN] {
            for _ in 0..self.len(queue) {
                // Lookups follow each other closely here, so the hint must run further ahead.
                if let Some(soon) = self.queues[queue].peek(&self.chunks, 4 * LOOKAHEAD) {
                    residents.prefetch(soon.handle());
                }
                if let Some(node) = self.pop(queue, false)
                    && residents.find(node.handle()).is_some()
                {
                    self.push(queue, node, false);
                }
            }
        }
        self.scouts.kept.retain(|scout| residents.find(scout.node.handle()).is_some());
        self.scouts.kept.shrink_to_fit();
        self.chunks.shrink(self.queues.each_mut());
        if self.size() == 0 || !self.ghosts.suit(self.future_size()) {
            self.ghosts = Ghosts::none();
            // The next eviction makes new ones.
            self.admissions_since_eviction = self.admissions_since_eviction.max(2);
        }
    }

    /// Probation, with the scouts in front, and main.
    pub(super) fn into_queues(mut self) -> [Vec<Node>; 2] {
        let mut nodes = [self.scouts.kept.iter().map(|scout| scout.node).collect(), Vec::new()];
        for queue in [PROBATION, MAIN] {
            nodes[queue].extend(std::iter::from_fn(|| self.pop(queue, false)));
        }
        nodes
    }

    /// Takes a node from [`into_queues`](Self::into_queues).
    pub(super) fn adopt(&mut self, node: Node, in_main: bool) {
        self.push(if in_main { MAIN } else { PROBATION }, node, false);
    }

    /// Follows a large change in the length.
    #[inline(never)]
    fn fit_size(&mut self) {
        if !self.ghosts.suit(self.future_size()) && self.size() > 0 {
            self.ghosts.resize(self.future_size());
            self.chunks.shrink(self.queues.each_mut());
            self.set_target(self.target);
        }
    }

    /// The length that it would have if new keys, where they are lighter, took all the room. There
    /// must be ghosts for that many, or such keys would be forgotten before they came back.
    fn future_size(&self) -> u32 {
        let size = self.size();
        if self.extra_weight == [0; 2] {
            return size;
        }
        let if_all_were_new = (self.total_weight() as f32 / self.incoming_weight.max(1.0)) as u32;
        // Half of it is enough, and keeps the moving mean's noise from resizing the ghosts.
        (if_all_were_new / 2).clamp(size, size.saturating_add(MAX_EXTRA_GHOSTS))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn is_probation_short(&self, just_written: u32, is_plain: bool) -> bool {
        if is_plain {
            return self.len(PROBATION) < self.target();
        }
        // The newcomer's room is not to come from probation alone.
        let without = |weight: u64| weight.saturating_sub(just_written.into());
        let weight = without(self.weight(PROBATION));
        weight == 0 || weight < self.target_weight(without(self.total_weight()))
    }

    /// Probation's share of `total`.
    fn target_weight(&self, total: u64) -> u64 {
        (total as f64 * f64::from(self.target()) / f64::from(self.size().max(1))) as u64
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn len(&self, queue: usize) -> u32 {
        self.queues[queue].len()
    }

    fn weight(&self, queue: usize) -> u64 {
        u64::from(self.len(queue)) + self.extra_weight[queue]
    }

    fn total_weight(&self) -> u64 {
        self.weight(PROBATION) + self.weight(MAIN)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn push(&mut self, queue: usize, node: Node, is_plain: bool) {
        if !is_plain {
            self.extra_weight[queue] += node.weight() - 1;
        }
        self.queues[queue].push(&mut self.chunks, node);
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn pop(&mut self, queue: usize, is_plain: bool) -> Option<Node> {
        let node = self.queues[queue].pop(&mut self.chunks)?;
        if !is_plain {
            self.extra_weight[queue] -= node.weight() - 1;
        }
        Some(node)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn prefetch_probation(&self, residents: &impl Residents) {
        if self.len(MAIN) >= LARGE_MAIN
            && let Some(soon) = self.queues[PROBATION].peek(&self.chunks, LOOKAHEAD)
        {
            residents.prefetch(soon.handle());
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn pop_main<R: Residents>(&mut self, residents: &R) -> Option<Node> {
        // An entry with credit is passed without a lookup.
        if let Some(soon) = self.queues[MAIN].peek(&self.chunks, LOOKAHEAD)
            && soon.stamp() == 0
        {
            residents.prefetch(soon.handle());
        }
        self.pop(MAIN, R::IS_PLAIN)
    }

    /// Of the queues, and of the ghosts.
    #[cfg(test)]
    pub(super) fn heap_bytes(&self) -> [usize; 2] {
        [self.chunks.heap_bytes(), self.ghosts.heap_bytes()]
    }
}
