//! Moving the boundary between probation and main.
//!
//! A key that returns soon after its eviction shows that its queue was too short. So does a scout
//! that is read. Where only recency counts, probation grows to most of the cache. It shrinks again
//! when all of main is in use.

use std::sync::atomic::Ordering;

use super::worth::hits_after_burst;
use crate::policy::ghosts::FULL_DEPTH;
use crate::policy::hand::{Hand, MAIN, PROBATION};
use crate::policy::node::Node;
use crate::policy::scouts::{Scout, Scouts};
use crate::policy::{Era, Residents, Turn};

/// Steps that main's hand may move in search of a returning key's rival.
pub(in crate::policy) const RIVAL_STEPS: u64 = 8;

/// The target is kept in eighths of an entry.
pub(in crate::policy) const TARGET_UNIT: u64 = 8;
/// A ghost no deeper than this was a near miss, and moves the target by three entries, or by a
/// 64th of a small cache.
const NEAR_DEPTH: u32 = FULL_DEPTH / 16;
const NEAR_STEP: u64 = 3 * TARGET_UNIT;
/// A ghost no deeper than this moves it a little, so that reuse far beyond the target is found too.
const FAR_DEPTH: u32 = FULL_DEPTH * 3 / 4;
const FAR_STEP_UP: u64 = 2;
const FAR_STEP_DOWN: u64 = 3;
/// What probation yields when a ghost finds no idle entry in main.
const BUSY_MAIN_STEP: u64 = TARGET_UNIT;
/// A smaller cache has no room for a scout.
const MIN_SIZE_FOR_SCOUTS: u64 = 8;

/// A target is from a 256th of the entries to 90% of them, and one entry at least.
#[inline]
pub(in crate::policy) fn clamp_target(target: u64, size: u64) -> u64 {
    target.min((size - size / 10) * TARGET_UNIT).max((size / 256).max(1) * TARGET_UNIT)
}

impl Hand {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn target(&self) -> u64 {
        self.tally.target / TARGET_UNIT
    }

    fn move_target(&mut self, up: u64, down: u64) {
        self.tally.target =
            clamp_target((self.tally.target + up).saturating_sub(down), self.size());
    }
}

impl Turn<'_> {
    /// Sends and recalls scouts, at the start of an era that will last for so many `admissions`.
    pub(in crate::policy) fn begin_era(&mut self, admissions: u64, residents: &mut impl Residents) {
        let (policy, now) = (self.policy, self.policy.era());
        let Some(mut scouts) = policy.scouts.try_lock() else { return };
        while let Some(oldest) = scouts.kept.front()
            && u64::from(oldest.node.stay(now)) * admissions >= self.hand.size()
        {
            if !self.recall_if_done(&mut scouts, 0, admissions, residents)
                && let Some(unread) = scouts.kept.pop_front()
            {
                self.hand.push(PROBATION, unread.node.with_stamp(now.number()), false);
            }
        }
        if scouts.is_due(admissions, self.hand.size(), self.hand.tally.returns) {
            policy.notices.return_rate.store(scouts.return_rate().to_bits(), Ordering::Relaxed);
            // Each is looked at as its age doubles, which finds early reads soon at little cost.
            for age in [1, 2, 4, 8] {
                if let Some(index) = scouts.kept.len().checked_sub(age) {
                    self.recall_if_done(&mut scouts, index, admissions, residents);
                }
            }
            if self.hand.size() >= MIN_SIZE_FOR_SCOUTS && !self.hand.has_room() {
                scouts.kept.extend(self.new_scout(now, residents));
            }
        }
    }

    /// Puts every scout back in probation, for want of other victims.
    pub(in crate::policy) fn recall_scouts(&mut self) {
        if let Some(mut scouts) = self.policy.scouts.lock(self.mode) {
            scouts.kept.drain(..).for_each(|scout| self.hand.push(PROBATION, scout.node, false));
        }
    }

    /// Admits a key that was evicted not long ago, and learns from that mistake.
    #[inline(never)]
    pub(super) fn readmit<R: Residents>(&mut self, node: Node, now: Era, residents: &mut R) {
        let set = residents.ghosts(node.hash);
        let Some(ghost) = set.and_then(|set| self.hand.take_ghost(set, node.hash, now)) else {
            return self.hand.push(PROBATION, node.with_stamp(now.number()), R::IS_PLAIN);
        };
        let rival_idle = self.rival_idle(residents);
        // A lighter or dearer entry may be idle for longer and still be the better use of the room.
        let merit = if R::IS_PLAIN { None } else { self.merit(node) };
        let idle = merit.map_or(ghost.idle, |by| (f32::from(ghost.idle) / by).round() as u16);
        let clearly_fresher = idle.saturating_add(idle / 2) < rival_idle;
        // A first return is weak evidence, so it must win by a margin.
        let wins = clearly_fresher || (ghost.veteran && idle < rival_idle);
        // Probation outgrows its target when entries of main are invalidated or expire.
        let main_has_room = self.hand.tally.len[PROBATION]
            > self.hand.target() + self.hand.size() / 64
            && !self.hand.is_probation_short(0, R::IS_PLAIN);
        if wins || main_has_room {
            let credit = self.credit_on_return(merit, ghost.veteran);
            self.hand.push(MAIN, node.into_veteran().with_stamp(credit), R::IS_PLAIN);
        } else {
            self.hand.push(PROBATION, node.into_veteran().with_stamp(now.number()), R::IS_PLAIN);
        }

        if !ghost.from_main && ghost.depth <= FULL_DEPTH {
            self.hand.tally.returns = self.hand.tally.returns.wrapping_add(1);
        }
        let near_step = NEAR_STEP.min(self.hand.size() / (64 / TARGET_UNIT) + 1);
        let near = if ghost.depth <= NEAR_DEPTH { near_step } else { 0 };
        let within_reach = ghost.depth <= FAR_DEPTH;
        let (up, down) = match (ghost.from_main, within_reach) {
            // Main has nothing to give up, as in a loop. It then evicts nothing, so no ghost of
            // its own would ever win space back from probation.
            (false, _) if rival_idle == 0 => (0, BUSY_MAIN_STEP),
            (false, true) if clearly_fresher => (near + FAR_STEP_UP, 0),
            (false, true) => (near, 0),
            (true, true) => (0, near + FAR_STEP_DOWN),
            (_, false) => return,
        };
        self.hand.move_target(up, down);
    }

    /// Moves main's hand to its next victim and returns that entry's idle time in eras, or 0 if
    /// there is none nearby.
    fn rival_idle<R: Residents>(&mut self, residents: &mut R) -> u16 {
        // In a small main the hand would go round so fast that it wore out every entry's credit.
        for _ in 0..RIVAL_STEPS.min(self.hand.size() / 32 + 2) {
            let Some(node) = self.front(MAIN) else {
                break;
            };
            let survivor = if node.stamp() > 0 {
                Some(node.with_stamp(node.stamp() - 1))
            } else if let Some(entry) = residents.find(node.handle()) {
                let (access, now) = (residents.access(entry), self.policy.era());
                let Some(node) = self.reprieve(node, access, true, now, R::IS_PLAIN) else {
                    return access.idle(now);
                };
                residents.set_access(entry, access.with_count(0));
                Some(node)
            } else {
                None
            };
            self.pop_main(residents);
            if let Some(node) = survivor {
                self.hand.push(MAIN, node, R::IS_PLAIN);
            }
        }
        0
    }

    /// Makes a scout of probation's next victim.
    fn new_scout(&mut self, now: Era, residents: &mut impl Residents) -> Option<Scout> {
        let node = self.front(PROBATION)?;
        let entry = residents.find(node.handle())?;
        let access = residents.access(entry);
        if node.weight() > 2 * self.hand.total_weight() / self.hand.size()
            || hits_after_burst(node, access, now) > 0
        {
            return None;
        }
        residents.set_access(entry, access.with_count(0));
        self.hand.drop_front(PROBATION, node, false);
        Some(Scout { node: node.with_stamp(now.number()), expires_at: residents.expires_at(entry) })
    }

    /// Ends the time of the scout at `index` if it has been read or is gone, and says whether so.
    fn recall_if_done(
        &mut self,
        scouts: &mut Scouts,
        index: usize,
        era_length: u64,
        residents: &mut impl Residents,
    ) -> bool {
        let Scout { node, expires_at } = scouts.kept[index];
        let access = residents.find(node.handle()).map(|entry| residents.access(entry));
        if access.is_some_and(|access| access.count() == 0) {
            return false;
        }
        scouts.kept.remove(index);
        // A value that went before its time was removed, so a caller has found it.
        if (access.is_some() || residents.now() < expires_at) && scouts.note_read() {
            let now = self.policy.era();
            let eras = node.stay(now).saturating_sub(access.map_or(0, |access| access.idle(now)));
            // Makes room for reads that came this many admissions too late.
            let overtime = ((u64::from(eras) + 1) * era_length).min(self.hand.size() / 4 + 1);
            self.hand.move_target(overtime * TARGET_UNIT, 0);
        }
        if access.is_some() {
            self.hand.push(MAIN, node.with_stamp(0), false);
        }
        true
    }
}
