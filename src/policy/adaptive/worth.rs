//! How many laps of main an entry's hits are worth, for its weight and its cost.

use std::sync::atomic::Ordering;

use crate::policy::access::MAX_COUNT;
use crate::policy::node::Node;
use crate::policy::{Access, Era, Turn};

/// Hits within this many eras of admission are a burst, unless probation is shorter than twice that.
const BURST_ERAS: u16 = 4;
/// The most laps that a light entry's hits can buy.
const MAX_LAPS: f32 = 24.0;
/// The same where costs count, which differ more than weights.
const MAX_LAPS_BY_COST: f32 = 63.0;
/// An entry stays if it is worth this share of a lap. So one that is hit once stays unless it has
/// over four times the mean weight.
const LEAST_WORTH: f32 = 0.25;
/// The laps that an entry with no hit is worth, by the share of evicted keys that come back, and at
/// most. So it stays only if it has half the mean weight or less, and never in a scan.
const PROMISE_PER_RETURN: f32 = 3.0;
const MAX_PROMISE: f32 = 0.125;
/// Where costs count it is worth this much more, so a very slow key stays though no key has come back.
const PROMISE_BY_COST: f32 = 0.045;

impl Turn<'_> {
    /// The node as it goes to the back of main, if its hits are worth its weight.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn reprieve(
        &self,
        node: Node,
        access: Access,
        in_main: bool,
        now: Era,
        is_plain: bool,
    ) -> Option<Node> {
        let hits = if in_main { access.count() } else { hits_after_burst(node, access, now) };
        let mut laps = match hits {
            0 => 0,
            _ if in_main => hits + u16::from(node.is_veteran()),
            _ => 1,
        };
        if !is_plain && let Some(merit) = self.merit(node) {
            // An entry that has not been hit yet may be, as often as evicted keys come back.
            let return_rate =
                f32::from_bits(self.policy.notices.return_rate.load(Ordering::Relaxed));
            let has_costs = self.policy.has_costs;
            let (least_promise, most_laps) =
                if has_costs { (PROMISE_BY_COST, MAX_LAPS_BY_COST) } else { (0.0, MAX_LAPS) };
            let promise = (least_promise + return_rate * PROMISE_PER_RETURN).min(MAX_PROMISE);
            let worth = f32::from(laps).max(if in_main { 0.0 } else { promise }) * merit;
            laps = (worth + 1.0 - LEAST_WORTH).min(most_laps) as u16;
            // The count stops here, so the entry may be worth any weight. Cheap ones are too many
            // to be given that benefit.
            laps = laps.max(u16::from(hits == MAX_COUNT && !has_costs));
        }
        // The first lap starts now.
        let node = node.with_stamp(laps.checked_sub(1)?);
        Some(if in_main { node.into_veteran() } else { node })
    }

    /// The laps of credit with which a key that has come back enters main.
    #[inline]
    pub(super) fn credit_on_return(&self, merit: Option<f32>, is_veteran: bool) -> u16 {
        match merit.filter(|_| self.policy.has_costs) {
            Some(merit) => {
                (merit * f32::from(1 + u8::from(is_veteran)) - 0.5).min(MAX_LAPS_BY_COST) as u16
            }
            None => is_veteran.into(),
        }
    }

    /// What a hit of this node saves for its room, as a multiple of the usual. `None` if all are alike.
    pub(super) fn merit(&self, node: Node) -> Option<f32> {
        let lightness = self.lightness(node);
        match self.policy.has_costs {
            true => Some(lightness.unwrap_or(1.0) * self.hand.dearness(node)),
            false => lightness,
        }
    }

    /// The mean weight divided by this node's, or `None` if every weight is 1.
    fn lightness(&self, node: Node) -> Option<f32> {
        let if_all_were_alike = self.hand.size() as f32 * node.weight() as f32;
        (self.hand.tally.extra_weight != [0; 2])
            .then(|| self.hand.total_weight() as f32 / if_all_were_alike)
    }
}

/// The hits of an entry that leaves probation, or 0 if the last came soon after its admission.
#[inline]
pub(super) fn hits_after_burst(node: Node, access: Access, now: Era) -> u16 {
    let stay = node.stay(now);
    let last_hit = stay.saturating_sub(access.idle(now));
    if last_hit >= (stay / 2).clamp(1, BURST_ERAS) { access.count() } else { 0 }
}
