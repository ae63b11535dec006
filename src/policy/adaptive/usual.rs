//! The usual admission to a full cache whose weights are all 1: a key that has no ghost takes the
//! place of probation's first, which was never hit. These are the steps that
//! [`victim`](Turn::victim) and [`admit`](Turn::admit) would take, for a caller that evicts by itself.

use crate::policy::hand::PROBATION;
use crate::policy::node::Node;
use crate::policy::{Access, Handle, Residents, Turn, ghosts};
use crate::raw::table::GhostSet;
use crate::runtime::util::unusual;

/// Probation's first node.
#[derive(Clone, Copy)]
pub(crate) struct First(Node);

impl First {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn handle(self) -> Handle {
        self.0.handle()
    }
}

impl Turn<'_> {
    /// The next victim, unless its entry has been hit, is pinned or is loading.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn first_in_full_probation(&mut self) -> Option<First> {
        if self.hand.is_probation_short(0, true) {
            return unusual();
        }
        self.front(PROBATION).map(First)
    }

    /// The caller has evicted that entry, whose ghost is to go in `set`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn note_evicted(
        &mut self,
        First(node): First,
        access: Access,
        set: &GhostSet,
        residents: &impl Residents,
    ) {
        let (hand, now) = (&mut *self.hand, self.policy.era());
        hand.inflow.since_eviction = 0;
        hand.drop_front(PROBATION, node, true);
        hand.prefetch_probation(residents);
        hand.record_ghost((set, node.hash), now, access.idle(now), false, node.is_veteran());
    }

    /// Admits a key in that one's place. False, with nothing changed, if it may have a ghost in
    /// `set` or if it is time for an exchange.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn admit_new_key(&mut self, handle: Handle, set: Option<&GhostSet>) -> bool {
        let hand = &mut *self.hand;
        if hand.admissions_left == 0
            || matches!(set, Some(set) if ghosts::find(set, handle.hash).is_some())
        {
            return false;
        }
        hand.admissions_left -= 1;
        hand.inflow.since_eviction = 1;
        hand.push(PROBATION, Node::new(handle).with_stamp(self.policy.era().number()), true);
        true
    }
}
