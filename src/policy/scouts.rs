//! Finding reads that come too late and leave no other trace.
//!
//! A ghost shows that probation was too short only if its key is inserted again. A session or an
//! idempotency key never is: the read misses, and that is all. So a few of probation's victims are
//! kept for one more turnover, as *scouts*. If they are read more often than ghosts return, the
//! evicted entries are being missed.

use std::collections::VecDeque;

use super::node::Node;
use crate::runtime::time::Nanos;

/// The least number of admissions between two scouts, which bounds their share of the room.
const MIN_INTERVAL: u64 = 64;
/// The most scouts that are sent in one turnover.
const MAX_SCOUTS: u64 = 16;
/// While ghosts explain all reads, the interval is this many times as long.
const CALM_SLOWDOWN: u64 = 4;
/// Unexplained reads of scouts that are needed to rule out chance.
const PROOF: f32 = 3.0;
/// Returning ghosts are taken to explain this many reads each, since the sample is small.
const GHOST_MARGIN: f32 = 2.0;
/// What each scout takes from the evidence, so that chance reads do not add up.
const DOUBT: f32 = 0.1;

#[derive(Clone, Copy)]
pub(super) struct Scout {
    /// Stamped with the era in which it would have been evicted.
    pub(super) node: Node,
    pub(super) expires_at: Nanos,
}

#[derive(Default)]
pub(super) struct Scouts {
    /// Oldest first.
    pub(super) kept: VecDeque<Scout>,
    /// The count of returning ghosts when the last scout was sent.
    returns: u32,
    /// Since then.
    admissions: u64,
    /// Scouts that were read, less those that the ghosts explain.
    evidence: f32,
    /// The recent share of admissions that were returning ghosts.
    return_rate: f32,
}

impl Scouts {
    pub(super) fn return_rate(&self) -> f32 {
        self.return_rate
    }

    /// Counts `admissions` in a cache of `size` entries, whose count of returning ghosts is now
    /// `returns`. True if it is time for the next scout.
    pub(super) fn is_due(&mut self, admissions: u64, size: u64, returns: u32) -> bool {
        // Another hand's count may have been a little ahead.
        let returned = (returns.wrapping_sub(self.returns) as i32).max(0) as u64;
        self.admissions = self.admissions.saturating_add(admissions);
        let is_calm = returned > self.admissions / 64 && self.evidence <= 0.0;
        let interval = (size / MAX_SCOUTS).max(MIN_INTERVAL);
        if self.admissions < interval * if is_calm { CALM_SLOWDOWN } else { 1 } {
            return false;
        }
        let rate = returned as f32 / self.admissions as f32;
        self.evidence = (self.evidence - rate * GHOST_MARGIN - DOUBT).max(0.0);
        self.return_rate += (rate - self.return_rate) / 4.0;
        (self.returns, self.admissions) = (returns, 0);
        true
    }

    /// Counts a scout that was read. True if the evidence is now strong enough to act on.
    pub(super) fn note_read(&mut self) -> bool {
        self.evidence = (self.evidence + 1.0).min(PROOF + 1.0);
        self.evidence >= PROOF
    }
}
