//! Moving the boundary between probation and main.
//!
//! A key that returns soon after its eviction shows that its queue was too short. So does a scout
//! that is read. Where only recency counts, probation grows to most of the policy. It shrinks again
//! when all of main is in use.

use super::worth::hits_after_burst;
use super::{Adaptive, MAIN, PROBATION};
use crate::policy::ghosts::FULL_DEPTH;
use crate::policy::node::Node;
use crate::policy::scouts::Scout;
use crate::policy::{Era, Residents};

/// Steps that main's hand may move in search of a returning key's rival.
pub(in crate::policy) const RIVAL_STEPS: u32 = 8;

/// The target is kept in eighths of an entry.
pub(super) const TARGET_UNIT: u32 = 8;
/// A ghost no deeper than this was a near miss, and moves the target by three entries, or by a
/// 64th of a small policy.
const NEAR_DEPTH: u32 = FULL_DEPTH / 16;
const NEAR_STEP: u32 = 3 * TARGET_UNIT;
/// A ghost no deeper than this moves it a little, so that reuse far beyond the target is found too.
const FAR_DEPTH: u32 = FULL_DEPTH * 3 / 4;
const FAR_STEP_UP: u32 = 2;
const FAR_STEP_DOWN: u32 = 3;
/// What probation yields when a ghost finds no idle entry in main.
const BUSY_MAIN_STEP: u32 = TARGET_UNIT;
/// A smaller policy has no room for a scout.
const MIN_SIZE_FOR_SCOUTS: u32 = 8;

impl Adaptive {
    #[inline]
    pub(super) fn target(&self) -> u32 {
        self.target / TARGET_UNIT
    }

    /// Sets the target, from a 256th of the entries to 90% of them, and to one entry at least.
    pub(super) fn set_target(&mut self, target: u32) {
        let size = self.size();
        let least = (size / 256).max(1).saturating_mul(TARGET_UNIT);
        let most = (size - size / 10).saturating_mul(TARGET_UNIT);
        self.target = target.min(most).max(least);
    }

    pub(in crate::policy) fn target_share(&self) -> f32 {
        self.target as f32 / self.size().max(1) as f32
    }

    pub(in crate::policy) fn set_target_share(&mut self, share: f32) {
        self.set_target((share * self.size() as f32) as u32);
    }

    /// Starts an era that will last for so many `admissions`.
    pub(in crate::policy) fn begin_era(
        &mut self,
        now: Era,
        admissions: u32,
        residents: &mut impl Residents,
    ) {
        self.set_target(self.target);
        if !self.has_room() {
            self.fit_size();
        }
        while let Some(oldest) = self.scouts.kept.front()
            && u32::from(oldest.node.stay(now)).saturating_mul(admissions) >= self.size()
        {
            if !self.recall_if_done(0, now, admissions, residents)
                && let Some(unread) = self.scouts.kept.pop_front()
            {
                self.push(PROBATION, unread.node.with_stamp(now.number()), false);
            }
        }
        if self.scouts.is_due(admissions, self.size()) {
            // Each is looked at as its age doubles, which finds early reads soon at little cost.
            for age in [1, 2, 4, 8] {
                if let Some(index) = self.scouts.kept.len().checked_sub(age) {
                    self.recall_if_done(index, now, admissions, residents);
                }
            }
            if self.size() >= MIN_SIZE_FOR_SCOUTS && !self.has_room() {
                self.send_scout(now, residents);
            }
        }
    }

    /// Admits a key that was evicted not long ago, and learns from that mistake.
    #[inline(never)]
    pub(super) fn readmit<R: Residents>(&mut self, node: Node, now: Era, residents: &mut R) {
        let Some(ghost) = self.ghosts.take(node.hash, now) else {
            return self.push(PROBATION, node.with_stamp(now.number()), R::IS_PLAIN);
        };
        let rival_idle = self.rival_idle(now, residents);
        // A lighter entry may be idle for longer and still be the better use of the room.
        let lightness = if R::IS_PLAIN { None } else { self.lightness(node) };
        let idle = lightness.map_or(ghost.idle, |by| (f32::from(ghost.idle) / by).round() as u16);
        let clearly_fresher = idle.saturating_add(idle / 2) < rival_idle;
        // A first return is weak evidence, so it must win by a margin.
        let wins = clearly_fresher || (ghost.veteran && idle < rival_idle);
        // Probation outgrows its target when entries of main are invalidated or expire.
        let main_has_room = self.len(PROBATION) > self.target() + self.size() / 64
            && !self.is_probation_short(0, R::IS_PLAIN);
        if wins || main_has_room {
            self.push(MAIN, node.into_veteran().with_stamp(ghost.veteran.into()), R::IS_PLAIN);
        } else {
            self.push(PROBATION, node.into_veteran().with_stamp(now.number()), R::IS_PLAIN);
        }

        if !ghost.from_main && ghost.depth <= FULL_DEPTH {
            self.scouts.note_return();
        }
        let near_step = NEAR_STEP.min(self.size() / (64 / TARGET_UNIT) + 1);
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
        self.set_target(self.target.saturating_add(up).saturating_sub(down));
    }

    /// Moves main's hand to its next victim and returns that entry's idle time in eras, or 0 if
    /// there is none nearby.
    fn rival_idle<R: Residents>(&mut self, now: Era, residents: &mut R) -> u16 {
        // In a small main the hand would go round so fast that it wore out every entry's credit.
        for _ in 0..RIVAL_STEPS.min(self.size() / 32 + 2) {
            let Some(node) = self.queues[MAIN].front(&self.chunks) else {
                break;
            };
            let survivor = if node.stamp() > 0 {
                Some(node.with_stamp(node.stamp() - 1))
            } else if let Some(entry) = residents.find(node.handle()) {
                let access = residents.access(entry);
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
                self.push(MAIN, node, R::IS_PLAIN);
            }
        }
        0
    }

    /// Makes a scout of probation's next victim.
    fn send_scout(&mut self, now: Era, residents: &mut impl Residents) {
        if let Some(node) = self.queues[PROBATION].front(&self.chunks)
            && node.weight() <= 2 * self.total_weight() / u64::from(self.size())
            && let Some(entry) = residents.find(node.handle())
            && let access = residents.access(entry)
            && hits_after_burst(node, access, now) == 0
        {
            residents.set_access(entry, access.with_count(0));
            self.pop(PROBATION, false);
            let (node, expires_at) = (node.with_stamp(now.number()), residents.expires_at(entry));
            self.scouts.kept.push_back(Scout { node, expires_at });
        }
    }

    /// Ends the time of the scout at `index` if it has been read or is gone, and says whether so.
    fn recall_if_done(
        &mut self,
        index: usize,
        now: Era,
        era_length: u32,
        residents: &mut impl Residents,
    ) -> bool {
        let Scout { node, expires_at } = self.scouts.kept[index];
        let access = residents.find(node.handle()).map(|entry| residents.access(entry));
        if access.is_some_and(|access| access.count() == 0) {
            return false;
        }
        self.scouts.kept.remove(index);
        // A value that went before its time was removed, so a caller has found it.
        if (access.is_some() || residents.now() < expires_at) && self.scouts.note_read() {
            let eras = node.stay(now).saturating_sub(access.map_or(0, |access| access.idle(now)));
            self.lengthen_probation((u32::from(eras) + 1).saturating_mul(era_length));
        }
        if access.is_some() {
            self.push(MAIN, node.with_stamp(0), false);
        }
        true
    }

    /// Makes room for reads that came `overtime` admissions too late.
    fn lengthen_probation(&mut self, overtime: u32) {
        let step = overtime.min(self.size() / 4 + 1);
        self.set_target(self.target.saturating_add(step.saturating_mul(TARGET_UNIT)));
    }
}
