//! What the cache knows of its backend: whether loads succeed, how long they take with how many
//! running, and how long callers stay. It reads no clock and takes no lock.

use crate::runtime::time::Nanos;
use crate::value::backend::{BackendState, SHORTEST_LEASE};

const MILLISECOND: Nanos = 1_000_000;
const SECOND: Nanos = 1_000 * MILLISECOND;

/// How many different keys must go wrong, with no answer in between, for the backend to be blamed.
const FEWEST_DOUBTS: f64 = 5.0;
/// Where some keys go wrong all the time, it takes so many times their usual number.
const DOUBTS_FACTOR: f64 = 12.0;
/// Errors come at once, so they must also go on for this long, and far longer than is usual.
const SHORTEST_OUTAGE: Nanos = 400 * MILLISECOND;
/// While no caller leaves, a load that takes less is never called slow.
const SLOW: Nanos = 250 * MILLISECOND;
/// How long a caller's leaving, or a verdict that no call has tested, says anything.
const MEMORY: Nanos = 60 * SECOND;
/// Load times are compared each time that the number of loads has changed by this power of two.
const STEP: f64 = 0.5;
/// In so many steps in a row they must have grown with that number, to show congestion unaided.
const STEPS: u8 = 3;
/// So many loads may always run, so that one slow key does not stop the others.
const LEAST_LIMIT: usize = 2;
/// A load that is younger is never taken for lost, since its thread may just have been held up.
const SOONEST_LOST: Nanos = 15 * MILLISECOND;
/// After so many lost loads, each within `LOSING` of the last, more are expected for that long.
const FEWEST_LOST: u32 = 3;
const LOSING: Nanos = 5 * SECOND;
/// Every load is watched until so many have been answered, since a cold start is often a flood.
const FIRST_ANSWERS: u32 = 32;
const RECENT_KEYS: usize = 64;

/// A load time in nanoseconds, and the number of loads that were running.
#[derive(Clone, Copy)]
struct Level {
    time: f64,
    crowd: f64,
}

/// What has gone wrong since the backend last answered, counting each key once.
struct Doubts {
    since: Option<Nanos>,
    keys: usize,
    /// Those that may say more of the backend than of the key.
    errors: usize,
    unanswered: usize,
    hashes: [Option<u32>; RECENT_KEYS],
}

impl Doubts {
    const NONE: Self =
        Self { since: None, keys: 0, errors: 0, unanswered: 0, hashes: [None; RECENT_KEYS] };

    /// False if the key has been counted.
    fn add(&mut self, hash: u32, now: Nanos) -> bool {
        self.since.get_or_insert(now);
        let is_new = self.hashes[hash as usize % RECENT_KEYS].replace(hash) != Some(hash);
        self.keys += usize::from(is_new);
        is_new
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Outage {
    /// Loads end in errors.
    Failing,
    /// Loads do not end, or not before their callers leave.
    Stuck,
}

/// The lease that the cache was built with.
#[derive(Clone, Copy)]
pub(crate) struct LeaseSetting {
    pub time: Nanos,
    /// The user chose it, so it is never cut short.
    pub is_fixed: bool,
}

pub(super) struct Health {
    lease: LeaseSetting,
    controls_congestion: bool,
    /// Means over about the last half round of loads. `None` until one has been timed.
    recent: Option<Level>,
    /// The load time without congestion.
    usual: f64,
    /// The least that `usual` has been.
    fastest: f64,
    /// About the longest time among the last few dozen answers.
    slowest: Nanos,
    /// How many loads have been lost lately though the backend answers others, and when the last was.
    lost: (u32, Nanos),
    /// `recent`, as it was when its time or its crowd last changed by a [`STEP`].
    anchor: Level,
    /// How often in a row the two have done so together.
    steps: u8,
    /// At the last step of the crowd, the time stayed as it was.
    was_flat: bool,
    answers: u32,
    answered_at: Nanos,
    /// When the newest load that has been answered began.
    newest_answered: Option<Nanos>,
    /// The same, among those that took about the usual time.
    newest_prompt: Nanos,
    /// How long the callers that left had stayed, and when the last one left.
    patience: Option<(f64, Nanos)>,
    /// The recent share of callers that left, among those and the answers.
    leaving: f64,
    doubts: Doubts,
    /// The mean number of doubts between two answers.
    usual_doubts: f64,
    /// The mean time for which things go wrong between two answers.
    usual_spell: f64,
    recovered_at: Nanos,
    outage: Option<(Outage, Nanos)>,
    /// `Some` while loads are held back: the last time that this was needed.
    congested_at: Option<Nanos>,
    /// When they were first held back.
    congested_since: Nanos,
}

fn blend(mean: &mut f64, sample: f64, weight: f64) {
    *mean += (sample - *mean) * weight;
}

impl Health {
    pub fn new(lease: LeaseSetting, controls_congestion: bool) -> Self {
        Self {
            lease,
            controls_congestion,
            recent: None,
            usual: 0.0,
            fastest: f64::MAX,
            slowest: 0,
            lost: (0, 0),
            anchor: Level { time: 1.0, crowd: 1.0 },
            steps: 0,
            was_flat: false,
            answers: 0,
            answered_at: 0,
            newest_answered: None,
            newest_prompt: 0,
            patience: None,
            leaving: 0.0,
            doubts: Doubts::NONE,
            usual_doubts: 0.0,
            usual_spell: 0.0,
            recovered_at: 0,
            outage: None,
            congested_at: None,
            congested_since: 0,
        }
    }

    /// Comes before [`answered`](Self::answered), and before asking which loads that overtook.
    pub fn note_load_time(&mut self, began: Nanos, now: Nanos) {
        let time = now.saturating_sub(began);
        self.slowest = time.max(self.slowest - self.slowest / 32);
        // A backend in trouble that answers promptly is back, and its last slow answers say nothing.
        let is_quicker = self.congested_at.is_some() && 4 * time <= self.load_time();
        if is_quicker || (self.is_stuck() && time as f64 <= 2.0 * self.usual) {
            let time = (time.max(MILLISECOND) as f64).max(self.usual);
            (self.slowest, self.newest_prompt) = (time as Nanos, self.newest_prompt.max(began));
            if let Some(recent) = self.recent.as_mut().filter(|recent| recent.time > time) {
                *recent = Level { time, crowd: (recent.crowd * time / recent.time).max(1.0) };
            }
        }
    }

    /// The load that began then has no answer, and a later one has.
    pub fn overtaken(&mut self, began: Nanos, now: Nanos) {
        if now.saturating_sub(began) >= self.plainly_late() {
            let (count, at) = self.lost;
            self.lost = (if now < at + LOSING { count.saturating_add(1) } else { 1 }, now);
        }
    }

    fn plainly_late(&self) -> Nanos {
        (2 * self.slowest).max(SOONEST_LOST)
    }

    pub fn is_losing_loads(&self, now: Nanos) -> bool {
        let (count, at) = self.lost;
        count >= FEWEST_LOST && now < at + LOSING
    }

    /// The age past which a load's permit may go to another. While loads are being lost, waiting
    /// until each is overdue would fill the cap with them.
    pub fn lost_after(&self, now: Nanos) -> Nanos {
        let is_early = self.is_losing_loads(now) && !self.lease.is_fixed;
        self.overdue_after(now).min(if is_early { self.plainly_late() } else { Nanos::MAX })
    }

    /// A load was answered. `crowd` counts those that ran as it began, itself included.
    pub fn answered(&mut self, began: Nanos, crowd: Option<usize>, now: Nanos) {
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.answered_at, now));
        self.answers = self.answers.saturating_add(1);
        self.newest_answered = self.newest_answered.max(Some(began));
        let doubts = std::mem::replace(&mut self.doubts, Doubts::NONE);
        // One outage must not make the next one much harder to see.
        let count = ((doubts.errors + doubts.unanswered) as f64).min(self.doubts_needed() as f64);
        // Nor must congestion, in which callers leave whatever their keys.
        let is_congested = self.state() == BackendState::Congested;
        let count = if is_congested { count.min(self.usual_doubts) } else { count };
        blend(&mut self.usual_doubts, count, 1.0 / 8.0);
        let spell = doubts.since.map_or(0, |since| now.saturating_sub(since)) as f64;
        let long_spell = self.long_spell() as f64;
        if doubts.keys > 1 && spell >= long_spell {
            self.recovered_at = now;
        }
        blend(&mut self.usual_spell, spell.min(long_spell), 1.0 / 8.0);
        blend(&mut self.leaving, 0.0, 1.0 / 16.0);
        self.outage = None;

        let time = now.saturating_sub(began).max(MILLISECOND) as f64;
        if time <= 2.0 * self.usual {
            self.newest_prompt = self.newest_prompt.max(began);
        } else if time > 4.0 * self.usual && self.newest_prompt > began {
            // It was overtaken, so it was slow for reasons of its own.
            return;
        }
        if self.patience(now).is_some_and(|patience| time > patience) {
            self.overran(began, now);
        }
        let Some(crowd) = crowd else { return };
        let sample = Level { time, crowd: crowd as f64 };
        let Some(mut recent) = self.recent else {
            (self.recent, self.anchor, self.usual) = (Some(sample), sample, time);
            return;
        };
        let weight = 1.0 / (recent.crowd / 2.0).min(sample.crowd).clamp(2.0, 32.0);
        blend(&mut recent.time, sample.time, weight);
        blend(&mut recent.crowd, sample.crowd, weight);
        self.recent = Some(recent);
        self.learn_usual_time(recent, weight, elapsed);
    }

    /// Tells a backend that is slow from one that is slow because of how much it is sent.
    fn learn_usual_time(&mut self, recent: Level, weight: f64, elapsed: Nanos) {
        let time_step = (recent.time / self.anchor.time).log2();
        let crowd_step = (recent.crowd / self.anchor.crowd).log2();
        if crowd_step.abs() >= STEP {
            let dependence = time_step / crowd_step;
            let is_flat = dependence.abs() <= 0.3;
            let was_flat = std::mem::replace(&mut self.was_flat, is_flat);
            if dependence >= 0.6 {
                self.steps = self.steps.saturating_add(1);
            } else if is_flat {
                self.steps = 0;
                // One such step may be chance, unless there is no room for another.
                if self.congested_at.is_some() && (was_flat || recent.crowd < 3.0) {
                    self.usual = recent.time;
                }
            }
            self.anchor = recent;
        } else if time_step.abs() >= STEP && crowd_step / time_step <= 0.3 {
            (self.anchor, self.steps) = (recent, 0);
        }

        let weight = if recent.time < self.usual || recent.crowd < 1.5 {
            weight / 2.0
        } else if self.congested_at.is_none() && self.steps == 0 {
            (elapsed as f64 / MEMORY as f64).min(weight)
        } else {
            0.0
        };
        blend(&mut self.usual, recent.time, weight);
        // It may have been measured behind other loads. So the limit sinks slowly, until a step
        // shows that fewer loads are no faster.
        if self.congested_at.is_some() {
            self.usual = (self.usual * (1.0 - 1.0 / (16.0 * recent.crowd)))
                .max(self.fastest.min(self.usual));
        }
        self.fastest = self.fastest.min(self.usual);
    }

    /// A load ended in an error. Only the first error of a key that has loaded before says anything
    /// of the backend: any other may be the key's own.
    pub fn failed(&mut self, hash: u32, is_news: bool, now: Nanos) {
        self.doubts.errors += usize::from(self.doubts.add(hash, now) && is_news);
    }

    /// A load outlasted its caller. If the limit let that happen, the usual time may have been
    /// measured behind other loads, so a lower one is tried.
    pub fn overran(&mut self, began: Nanos, now: Nanos) {
        let is_steered = self.state() == BackendState::Congested && began > self.congested_since;
        if let Some(recent) = self.recent.filter(|_| is_steered)
            && now.saturating_sub(began) as f64 > self.usual
        {
            self.usual *= 1.0 - 1.0 / recent.crowd.max(16.0);
        }
    }

    /// Whether an error after so long is probably a timeout in the backend's client.
    pub fn is_timeout(&self, took: Nanos) -> bool {
        self.recent.is_some() && took >= SLOW && took as f64 > 4.0 * self.usual
    }

    /// A caller that came at `since` has left with no answer.
    pub fn caller_left(&mut self, hash: u32, since: Nanos, now: Nanos) {
        let stayed = now.saturating_sub(since) as f64;
        // No load could have served it.
        if stayed < self.usual.max(MILLISECOND as f64) {
            return;
        }
        let mut patience = self.patience(now).unwrap_or(stayed);
        blend(&mut patience, stayed, 1.0 / 8.0);
        self.patience = Some((patience, now));
        blend(&mut self.leaving, 1.0, 1.0 / 16.0);
        if !self.has_answered_since(since) {
            self.doubts.unanswered += usize::from(self.doubts.add(hash, now));
        }
    }

    /// Draws the verdict. `overdue` loads began since the last answer, and `is_blocked` if nothing
    /// else can begin for overdue loads. `is_holding` if loads wait for the [limit](Self::limit).
    pub fn review(&mut self, overdue: usize, is_blocked: bool, is_holding: bool, now: Nanos) {
        let (needed, doubts) = (self.doubts_needed(), &self.doubts);
        let has_lasted = doubts.since.is_some_and(|since| now >= since + self.long_spell());
        let outage = if doubts.unanswered.max(overdue) >= needed || (is_blocked && overdue > 0) {
            Some(Outage::Stuck)
        } else {
            (doubts.errors >= needed && has_lasted).then_some(Outage::Failing)
        };
        if let Some(outage) = outage {
            self.outage = Some((outage, self.outage.map_or(now, |(_, since)| since)));
        }

        let is_slow = self.recent.is_some_and(|recent| {
            // One step is lost as the gate goes from a sample of the loads to all of them.
            let steps = self.steps.saturating_add(u8::from(recent.time > 4.0 * self.usual));
            let is_crowded = steps >= STEPS && recent.crowd >= 8.0;
            let is_harmful = self.leaving > 1.0 / 5.0 && recent.time > 1.5 * self.usual;
            recent.time > self.target(now) && (is_crowded || is_harmful)
        });
        let calm_after = SECOND.max(2 * self.load_time());
        // Loads that their callers wait for may be meant to take long, unless the user has said how
        // long a load may take.
        let is_hung = self.is_stuck() && (self.doubts.unanswered >= needed || self.lease.is_fixed);
        if is_slow || is_hung || (is_holding && self.congested_at.is_some()) {
            if self.congested_at.is_none() {
                self.congested_since = now;
            }
            self.congested_at = self.controls_congestion.then_some(now);
        } else if self.congested_at.is_some_and(|at| now >= at + calm_after) {
            self.congested_at = None;
        }
    }

    /// Drops a verdict that nothing has tested since `last_load`.
    pub fn forget_if_idle(&mut self, last_load: Nanos, now: Nanos) {
        if now >= last_load + MEMORY {
            (self.doubts, self.outage, self.congested_at) = (Doubts::NONE, None, None);
            (self.leaving, self.steps) = (0.0, 0);
        }
    }

    /// How long nothing but failures must come for that to be an outage.
    fn long_spell(&self) -> Nanos {
        SHORTEST_OUTAGE + (6.0 * self.usual_spell) as Nanos
    }

    /// When an outage last ended.
    pub fn recovered_at(&self) -> Nanos {
        self.recovered_at
    }

    pub fn doubts_needed(&self) -> usize {
        (FEWEST_DOUBTS + DOUBTS_FACTOR * self.usual_doubts) as usize
    }

    pub fn state(&self) -> BackendState {
        match (self.outage, self.congested_at) {
            (Some(_), _) => BackendState::Down,
            (None, Some(_)) => BackendState::Congested,
            (None, None) => BackendState::Healthy,
        }
    }

    pub fn is_stuck(&self) -> bool {
        matches!(self.outage, Some((Outage::Stuck, _)))
    }

    /// Whether a sample of the loads is too little to go by.
    pub fn needs_every_load(&self) -> bool {
        let is_slower = |recent: Level| recent.time > 1.5 * self.usual + (SLOW / 16) as f64;
        self.state() != BackendState::Healthy
            || self.doubts.since.is_some()
            || self.answers < FIRST_ANSWERS
            || self.recent.is_none_or(is_slower)
    }

    /// The age past which a load is worth a closer look at the others.
    pub fn suspect_after(&self) -> Nanos {
        2 * self.load_time() + SLOW / 8
    }

    /// How many loads may run, while the backend is congested.
    pub fn limit(&self, now: Nanos) -> Option<usize> {
        self.congested_at.map(|_| self.safe_crowd(now))
    }

    /// By Little's law, so many loads take the target time at most, even if the backend can do no
    /// more than it does now.
    pub fn safe_crowd(&self, now: Nanos) -> usize {
        let of = |recent: Level| (recent.crowd * self.target(now) / recent.time).round() as usize;
        self.recent.map_or(0, of).max(LEAST_LIMIT)
    }

    /// A load time that keeps the backend busy, and leaves callers time to wait in the queue.
    fn target(&self, now: Nanos) -> f64 {
        let busy = 2.0 * self.usual;
        match self.patience(now).filter(|patience| *patience > self.usual) {
            Some(patience) => busy.max(patience / 4.0).min((self.usual + patience) / 2.0),
            None => busy.max(SLOW as f64),
        }
    }

    /// How long a load is likely to take. Zero if that is not known.
    pub fn load_time(&self) -> Nanos {
        self.recent.map_or(0, |recent| recent.time as Nanos)
    }

    /// How long callers stay, if any has left lately.
    pub fn patience(&self, now: Nanos) -> Option<f64> {
        self.patience.filter(|(_, left_at)| now < left_at + MEMORY).map(|(patience, _)| patience)
    }

    /// The lease, unless a load may well be lost by then: it has outlasted both its callers and a
    /// quick backend's loads. Where loads are slower, `hedges` holds takeovers back.
    pub fn lease(&self, now: Nanos) -> Nanos {
        let patience = self.patience(now).filter(|_| !self.lease.is_fixed);
        let lost = |patience| match self.recent {
            Some(_) => {
                (patience as Nanos).max((8 * self.usual as Nanos).clamp(SHORTEST_LEASE, 2 * SLOW))
            }
            None => patience as Nanos + SLOW,
        };
        patience.map_or(Nanos::MAX, lost).min(self.lease.time)
    }

    /// The age past which a load is overdue: its lease, unless the backend is known to be slower.
    pub fn overdue_after(&self, now: Nanos) -> Nanos {
        let usual = (8 * self.usual as Nanos).min(self.lease.time);
        self.lease(now).max(usual).max(2 * self.load_time())
    }

    /// How long a congested backend that is still working may go without an answer.
    pub fn long_silence(&self, now: Nanos) -> Nanos {
        (2 * self.target(now) as Nanos).min(SECOND).max(self.load_time() / 4)
    }

    /// Loads that began well before one that was answered promptly are in nobody's way.
    pub fn in_the_way_since(&self) -> Nanos {
        self.newest_prompt.saturating_sub(2 * self.usual as Nanos)
    }

    pub fn answered_at(&self) -> Nanos {
        self.answered_at
    }

    /// Whether a load that began after `time` has been answered.
    pub fn has_answered_since(&self, time: Nanos) -> bool {
        self.newest_answered > Some(time)
    }

    /// While the backend is stuck, how long a probe may run in a caller that has an old value.
    pub fn probe_time(&self, now: Nanos) -> Option<Nanos> {
        let time = self.patience(now).map(|patience| 0.75 * patience);
        time.filter(|time| self.is_stuck() && *time > self.usual).map(|time| time as Nanos)
    }

    /// While the backend is down, the pause between the loads of keys that have an old value.
    pub fn probe_pause(&self, now: Nanos) -> Option<Nanos> {
        self.outage.map(|(outage, since)| match outage {
            Outage::Failing => 100 * MILLISECOND,
            // Such a probe may cost its caller the old value.
            Outage::Stuck => (now.saturating_sub(since) / 2).clamp(SECOND / 2, 5 * SECOND),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Feeds answers one millisecond apart, each of `(crowd, milliseconds)`.
    fn after(loads: impl IntoIterator<Item = (usize, u64)>) -> (Health, Nanos) {
        let mut health = Health::new(LeaseSetting { time: 5 * SECOND, is_fixed: false }, true);
        let mut now = 100 * SECOND;
        for (crowd, time) in std::iter::repeat_n((4, 100), 20).chain(loads) {
            now += MILLISECOND;
            health.answered(now - time * MILLISECOND, Some(crowd), now);
            health.review(0, false, false, now);
            // The next load begins after this one, so none is overtaken.
            now += time * MILLISECOND / crowd as u64;
        }
        (health, now)
    }

    #[test]
    fn load_times_that_grow_with_the_crowd_are_congestion() {
        let (health, now) = after((4..100).map(|crowd| (crowd, 25 * crowd as u64)));
        assert_eq!(health.state(), BackendState::Congested);
        // Four workers and a little to spare.
        assert!((5..=12).contains(&health.limit(now).unwrap()), "{:?}", health.limit(now));
    }

    #[test]
    fn a_crowd_that_grows_at_one_load_time_is_not() {
        let (health, now) = after((4..1_000).map(|crowd| (crowd, 100)));
        assert_eq!((health.state(), health.limit(now)), (BackendState::Healthy, None));
    }

    #[test]
    fn the_default_lease_is_cut_short_only_while_callers_leave() {
        let (mut health, now) = after([]);
        assert_eq!(health.lease(now), 5 * SECOND);
        health.caller_left(1, now - SECOND, now);
        assert_eq!([now, now + MEMORY].map(|now| health.lease(now)), [SECOND, 5 * SECOND]);
    }

    #[test]
    fn one_key_is_never_an_outage_and_an_untested_verdict_is_forgotten() {
        let (mut health, start) = after([]);
        let now = start + SECOND;
        (0..100).for_each(|_| health.caller_left(1, start, now));
        health.review(0, false, false, now);
        assert_eq!(health.state(), BackendState::Healthy);

        (2..6).for_each(|hash| health.caller_left(hash, start, now));
        health.review(0, false, false, now);
        assert_eq!(health.state(), BackendState::Down);
        health.forget_if_idle(now, now + MEMORY);
        assert_eq!(health.state(), BackendState::Healthy);
    }
}
