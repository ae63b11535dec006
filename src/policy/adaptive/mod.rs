//! The default order. Its layout is that of S3-FIFO (Yang et al., SOSP 2023): two FIFO queues and
//! a memory of evicted keys. The policy knows no capacity, so sizes are shares of what it holds now.
//!
//! - **Probation** takes new keys, and supplies the victims while it holds its target share of the
//!   weight. An entry leaves it for main only if it was hit some time after it came: hits that
//!   follow the miss at once are one burst, and say little about the future.
//! - **Main** is a clock. The hand turns an entry's hits into as many laps of credit, and one more
//!   if it has proved itself before. Credit is kept in the queue, so a busy entry is seldom looked
//!   up. With neither hits nor credit it is evicted.
//! - **Weight** scales the credit: a hit buys one lap for an entry of the mean weight, more for a
//!   lighter one and less for a heavier one; see [`worth`]. A [cost](super::cost) scales it likewise.
//! - **Ghosts** remember when evicted keys were last used. A key that returns enters main only if
//!   it was used more recently than the entry it would push out. In a loop larger than the cache
//!   it never was, so the resident part of the loop stays and hits.
//! - **The target** follows the ghosts and the [scouts](super::scouts); see [`learning`].
//! - **While the cache has room**, probation overflows into main.

mod learning;
mod usual;
mod worth;

use super::hand::{Hand, MAIN, PROBATION};
use super::node::Node;
use super::{Residents, Turn, ghosts};
#[cfg(test)]
pub(super) use learning::RIVAL_STEPS;
#[cfg(feature = "snapshot")]
pub(super) use learning::TARGET_UNIT;
pub(super) use learning::clamp_target;

/// Steps after which a search for a victim stops sparing entries for their hits. After twice as
/// many it stops sparing those that are loading.
pub(super) const SPARING_STEPS: u32 = if cfg!(herdless_loom) { 1 } else { 64 };
/// About how many admissions the mean of incoming weights covers.
const INCOMING_SPAN: f32 = 64.0;
/// Bounds the ghosts that are kept for entries yet to come, at about 20 bytes each.
const MAX_EXTRA_GHOSTS: u64 = 4096;
/// How far down a queue entries are prefetched.
const LOOKAHEAD: usize = 2;

impl Turn<'_> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn adaptive_admit<R: Residents>(&mut self, node: Node, residents: &mut R) {
        let (hand, now) = (&mut *self.hand, self.policy.era());
        if !R::IS_PLAIN {
            hand.inflow.weight += (node.weight() as f32 - hand.inflow.weight) / INCOMING_SPAN;
            if self.policy.has_costs {
                hand.note_cost(node);
            }
        }
        if let Some(set) = residents.ghosts(node.hash)
            && ghosts::find(set, node.hash).is_some()
        {
            self.readmit(node, now, residents);
        } else {
            hand.push(PROBATION, node.with_stamp(now.number()), R::IS_PLAIN);
        }
        if self.hand.inflow.since_eviction == 0 {
            self.hand.inflow.since_eviction = 1;
        } else {
            std::hint::cold_path();
            self.admit_without_eviction();
        }
    }

    #[inline(never)]
    fn admit_without_eviction(&mut self) {
        if self.hand.has_room()
            && self.hand.tally.len[PROBATION] > self.hand.target()
            && let Some(node) = self.pop(PROBATION, false)
        {
            // A dear entry starts with credit, as after a restore it has had no time to earn any.
            let merit = self.policy.has_costs.then(|| self.merit(node)).flatten();
            let credit = self.credit_on_return(merit, false);
            self.hand.push(MAIN, node.with_stamp(credit), false);
        }
        self.hand.inflow.since_eviction = self.hand.inflow.since_eviction.saturating_add(1);
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn adaptive_victim<R: Residents>(
        &mut self,
        just_written: u32,
        residents: &mut R,
    ) -> Option<R::Entry> {
        // A new hand has to learn the lengths before it can choose a queue.
        self.check_in();
        self.hand.inflow.since_eviction = 0;
        let mut steps = 0;
        loop {
            let spares_hits = steps < SPARING_STEPS;
            // When all of main seems busy, an unproven entry is the smaller loss.
            let is_short = if spares_hits {
                self.hand.is_probation_short(just_written, R::IS_PLAIN)
            } else {
                self.hand.tally.len[PROBATION] <= u64::from(just_written > 0)
            };
            let (node, from_main) = if is_short && let Some(node) = self.pop_main(residents) {
                (node, true)
            } else if let Some(node) = self.pop(PROBATION, R::IS_PLAIN) {
                self.hand.prefetch_probation(residents);
                (node, false)
            } else if let Some(node) = self.pop_main(residents) {
                (node, true)
            } else {
                self.gather().then_some(())?;
                continue;
            };

            let survivor = if from_main && spares_hits && node.stamp() > 0 {
                node.with_stamp(node.stamp() - 1)
            } else {
                let Some(entry) = residents.find(node.handle()) else {
                    continue;
                };
                let (access, now) = (residents.access(entry), self.policy.era());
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
                    let ghosts = (residents.ghosts_for(entry), node.hash);
                    let (idle, veteran) = (access.idle(now), node.is_veteran());
                    self.hand.record_ghost(ghosts, now, idle, from_main, veteran);
                    return Some(entry);
                }
            };
            self.hand.push(MAIN, survivor, R::IS_PLAIN);
            steps += 1;
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn pop_main<R: Residents>(&mut self, residents: &R) -> Option<Node> {
        // An entry with credit is passed without a lookup.
        if let Some(soon) = self.hand.ends[MAIN].peek(LOOKAHEAD)
            && soon.stamp() == 0
        {
            residents.prefetch(soon.handle());
        }
        self.pop(MAIN, R::IS_PLAIN)
    }

    /// The length that the cache would have if new keys, where they are lighter, took all the room.
    /// There must be ghosts for that many, or such keys would be forgotten before they came back.
    pub(crate) fn future_size(&self) -> u64 {
        let (hand, size) = (&*self.hand, self.hand.size());
        let if_all_were_new = (hand.total_weight() as f32 / hand.inflow.weight.max(1.0)) as u64;
        // Half of it is enough, and keeps the moving mean's noise from growing the table.
        (if_all_were_new / 2).clamp(size, size + MAX_EXTRA_GHOSTS)
    }
}

impl Hand {
    /// With weights, a full cache too admits a few entries in a row without evicting.
    fn has_room(&self) -> bool {
        self.inflow.since_eviction > self.size() / 32 + 8
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn is_probation_short(&self, just_written: u32, is_plain: bool) -> bool {
        if is_plain {
            return self.tally.len[PROBATION] < self.target();
        }
        // The newcomer's room is not to come from probation alone.
        let without = |weight: u64| weight.saturating_sub(just_written.into());
        let weight = without(self.weight(PROBATION));
        weight == 0 || weight < self.target_weight(without(self.total_weight()))
    }

    /// Probation's share of `total`.
    fn target_weight(&self, total: u64) -> u64 {
        (total as f64 * self.target() as f64 / self.size().max(1) as f64) as u64
    }

    fn weight(&self, queue: usize) -> u64 {
        self.tally.len[queue] + self.tally.extra_weight[queue]
    }

    fn total_weight(&self) -> u64 {
        self.weight(PROBATION) + self.weight(MAIN)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn prefetch_probation(&self, residents: &impl Residents) {
        if let Some(soon) = self.ends[PROBATION].peek(LOOKAHEAD) {
            residents.prefetch_victim(soon.handle());
        }
    }
}
