//! What a miss of an entry would cost, for the order that goes by load time.
//!
//! A cost takes no room of its own. It is the rank in the entry's id, and so in its handle too.

use std::num::NonZero;

use super::Handle;
use super::hand::Hand;
use super::node::Node;
use crate::raw::entry::RANK_SHIFT;
use crate::runtime::time::Nanos;

/// Each step of a cost is this share of a doubling. The first is a microsecond, and the last is
/// over half an hour.
const STEPS_PER_DOUBLING: f32 = 2.0;
const LAST_STEP: f32 = 63.0;
/// About how many admissions the typical cost covers.
const SPAN: u16 = 1024;

/// The logarithm of a load's time.
#[derive(Clone, Copy)]
pub(crate) struct Cost(NonZero<u8>);

impl Cost {
    pub fn of(time: Nanos) -> Self {
        let steps = ((time / 1000).max(1) as f32).log2() * STEPS_PER_DOUBLING;
        Self(NonZero::<u8>::MIN.saturating_add(steps.round().min(LAST_STEP - 1.0) as u8))
    }

    /// A time that has this cost.
    #[cfg(feature = "snapshot")]
    pub fn time(self) -> Nanos {
        (f32::from(self.rank() - 1) / STEPS_PER_DOUBLING).exp2().round() as Nanos * 1000
    }

    pub(super) fn rank(self) -> u8 {
        self.0.get()
    }
}

impl Handle {
    pub(super) fn cost(self) -> Option<Cost> {
        NonZero::new((self.id >> RANK_SHIFT) as u8).map(Cost)
    }
}

/// A moving geometric mean of the costs admitted.
#[derive(Clone, Copy, Default)]
pub(super) struct TypicalCost {
    steps: f32,
    samples: u16,
}

fn steps(node: Node) -> Option<f32> {
    node.handle().cost().map(|cost| cost.rank().into())
}

impl Hand {
    pub(super) fn note_cost(&mut self, node: Node) {
        if let Some(steps) = steps(node) {
            let typical = &mut self.inflow.cost;
            typical.samples = (typical.samples + 1).min(SPAN);
            typical.steps += (steps - typical.steps) / f32::from(typical.samples);
        }
    }

    /// The node's cost as a multiple of the typical one. One that has none counts as typical.
    pub(super) fn dearness(&self, node: Node) -> f32 {
        steps(node)
            .map_or(1.0, |steps| ((steps - self.inflow.cost.steps) / STEPS_PER_DOUBLING).exp2())
    }
}
