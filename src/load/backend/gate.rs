//! Who may run a loader now: the cap, the queue and the backend's health, under one lock.
//!
//! While nothing waits and the backend is not congested, the free permits are lent to the
//! [`Stripes`], and the gate sees only a sample of the loads. Otherwise it sees them all.

use std::collections::BTreeMap;

use super::health::{Health, LeaseSetting};
use super::ledger::{Ledger, LoadId, Run};
use super::queue::{Outlook, Queue, Request, Turn, Waiting};
use super::stripes::{Generation, MOST_PERMITS, Stripes, Taken};
use crate::runtime::signal::Signal;
use crate::runtime::time::Nanos;
use crate::value::backend::BackendState;

const SECOND: Nanos = 1_000_000_000;

/// While all is well, the first so many loads of each such period are watched. They come in a row,
/// since it is in a burst that load times show how they depend on the crowd.
const SAMPLE: (u32, Nanos) = (16, SECOND / 5);
/// The shortest pause between looks at a queue whose loads are not worth starting.
const SHORTEST_LOOK: Nanos = SECOND / 20;
/// The longest pause between probes of a silent backend, and the same for a probe that makes more
/// loaders run than the cap.
const LONGEST_PAUSE: Nanos = SECOND;
const LONGEST_PAUSE_OVER_CAP: Nanos = 30 * SECOND;
/// While some loads are being lost, so many in a row may be chance, and are replaced with no pause.
const LOST_BY_CHANCE: u32 = 16;
/// Permits that are kept for refreshes may idle for one part in so many of the cap's time, and may
/// use the share of this much time in advance.
const IDLE_SHARE: Nanos = 32;
const IDLE_CREDIT: Nanos = SECOND / 4;

/// How the gate knows a load.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Entry {
    Unwatched(Taken),
    /// It is in the queue or the ledger.
    Watched(LoadId),
}

/// How a load ended, as far as the backend goes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Ending {
    /// With a value, or with an error that the backend is not to be blamed for.
    Answered,
    /// With an error. `is_news` if the key has a value, and had not failed since that was stored.
    Failed { hash: u32, is_news: bool },
    /// The loader was dropped, and its query may go on.
    Abandoned,
    /// The loader never ran, or it panicked.
    Unused,
}

/// Hot keys' callers never queue, so at a full cap they ask for a permit to be kept for a refresh.
#[derive(Clone, Copy, Default, PartialEq)]
enum Kept {
    #[default]
    No,
    /// The next free permit is to be kept for so long.
    Wanted(Nanos),
    Idle {
        since: Nanos,
        until: Nanos,
    },
}

/// How long a free permit is to be kept for a refresh.
#[derive(Clone, Copy)]
pub(super) struct Hold {
    pub longest: Nanos,
    /// For a cap that has idled enough lately. `None` if the key can do without.
    pub shortest: Option<Nanos>,
}

/// A stretch in which the backend has had loads, and has answered none.
#[derive(Clone, Copy)]
struct Silence {
    /// When the oldest of them began.
    since: Nanos,
    last_probe: Nanos,
    probes: u32,
}

impl Silence {
    /// Short at first, since most trouble is. It then grows with the square of the silence, so that
    /// a long hang adds few probes: to 1 s after 10 s, and 9 s after 30 s.
    fn pause(self) -> Nanos {
        let length = self.last_probe.saturating_sub(self.since);
        let early = (length / 8).min(SECOND / 10);
        early.max(length.saturating_mul(length / (SECOND / 10)) / 1_000)
    }
}

/// What is in the stripes.
#[derive(Clone, Copy, PartialEq)]
enum Lent {
    Nothing,
    Unlimited,
    /// So many permits, less those of the loads that have taken one.
    Permits(usize),
}

pub(super) struct Gate {
    pub cap: Option<usize>,
    longest_queue: usize,
    lease: Nanos,
    pub health: Health,
    ledger: Ledger,
    pub queue: Queue,
    last_id: LoadId,
    last_load: Nanos,
    lent: Lent,
    generation: Generation,
    /// The ledger's stand-ins for the loads that were running unwatched as the stripes closed.
    stand_ins: BTreeMap<Generation, Vec<LoadId>>,
    /// When the period of sampling ends, and how many loads it has had.
    sample: (Nanos, u32),
    silence: Option<Silence>,
    kept: Kept,
    /// When the idling of kept permits so far is within its share.
    idling_paid_at: Nanos,
    /// Refreshes and the queue take turns.
    was_last_for_refresh: bool,
    /// For the holder of the lock to finish, once it has let go.
    pub turns: Vec<(Turn, bool)>,
}

impl Gate {
    pub fn new(
        cap: Option<usize>,
        longest_queue: usize,
        lease: LeaseSetting,
        controls_congestion: bool,
    ) -> Self {
        Self {
            cap,
            longest_queue,
            lease: lease.time,
            health: Health::new(lease, controls_congestion),
            ledger: Ledger::default(),
            queue: Queue::default(),
            last_id: 0,
            last_load: 0,
            lent: Lent::Nothing,
            generation: 0,
            stand_ins: BTreeMap::new(),
            sample: (0, 0),
            silence: None,
            kept: Kept::No,
            idling_paid_at: 0,
            was_last_for_refresh: false,
            turns: Vec::new(),
        }
    }

    fn new_id(&mut self) -> LoadId {
        self.last_id += 1;
        self.last_id
    }

    fn begin(&mut self, id: LoadId, unwatched: usize, now: Nanos) {
        let crowd = Some(self.ledger.running() + unwatched + 1);
        self.ledger.begin(id, Run { began: now, crowd });
    }

    /// A call wants a load.
    fn note_demand(&mut self, now: Nanos) {
        if self.ledger.running() == 0 {
            self.health.forget_if_idle(self.last_load, now);
        }
        self.last_load = now;
    }

    /// Moves a load that has just taken from the stripes into the ledger.
    pub fn watch(&mut self, taken: Taken, stripes: &Stripes, now: Nanos) -> Entry {
        let unwatched = match (taken.generation(), &mut self.lent) {
            (None, _) => 0,
            (Some(generation), Lent::Permits(lent)) if generation == self.generation => {
                *lent -= 1;
                lent.saturating_sub(stripes.free())
            }
            // It has a stand-in.
            _ => return Entry::Unwatched(taken),
        };
        self.note_demand(now);
        let (end, count) = self.sample;
        self.sample = if now < end { (end, count.saturating_add(1)) } else { (now + SAMPLE.1, 1) };
        let id = self.new_id();
        self.begin(id, unwatched, now);
        Entry::Watched(id)
    }

    /// Takes a permit, or a place in the queue and the signal to wait for. `None` if that is full.
    pub fn enter(
        &mut self,
        request: Request,
        stripes: &Stripes,
        now: Nanos,
    ) -> Option<(LoadId, Option<Turn>)> {
        self.note_demand(now);
        self.close(stripes, now);
        self.serve_queue(now);
        let id = self.new_id();
        // With room to spare, nothing in the queue is worth starting.
        if self.make_room(now) {
            self.queue.note_started(request);
            self.begin(id, 0, now);
            return Some((id, None));
        }
        if self.queue.len() >= self.longest_queue && !request.always_queues {
            self.turns.push((self.queue.give_way_to(request, self.outlook(now))?.turn, false));
        }
        let turn = Turn::new(Signal::new());
        self.queue.push(Waiting::new(id, request, turn.clone()));
        Some((id, Some(turn)))
    }

    /// Takes a permit for a caller that will not queue. If there is none and the refresh is urgent,
    /// the next free one is kept for `hold`.
    pub fn enter_to_refresh(
        &mut self,
        hold: Option<Hold>,
        stripes: &Stripes,
        now: Nanos,
    ) -> Option<LoadId> {
        self.note_demand(now);
        self.close(stripes, now);
        self.serve_queue(now);
        if hold.is_some() {
            self.stop_keeping(now);
        }
        if !self.make_room(now) {
            let can_idle = self.idling_paid_at <= now + IDLE_CREDIT;
            let hold = hold.and_then(|hold| can_idle.then_some(hold.longest).or(hold.shortest));
            self.kept = hold.map_or(self.kept, Kept::Wanted);
            return None;
        }
        let id = self.new_id();
        self.begin(id, 0, now);
        Some(id)
    }

    fn stop_keeping(&mut self, now: Nanos) {
        if let Kept::Idle { since, until } = self.kept {
            let idled = now.min(until).saturating_sub(since);
            let cost = idled * IDLE_SHARE / self.limit(now).unwrap_or(usize::MAX) as Nanos;
            (self.kept, self.idling_paid_at) = (Kept::No, self.idling_paid_at.max(now) + cost);
        }
    }

    /// Ends a load or its wait. Its permit has not been put back in the stripes. Returns when it
    /// began, if it was answered.
    pub fn leave(
        &mut self,
        entry: Entry,
        began: Nanos,
        ending: Ending,
        now: Nanos,
    ) -> Option<Nanos> {
        let id = match entry {
            Entry::Watched(id) if self.queue.remove(id).is_some() => return None,
            Entry::Watched(id) => Some(id),
            Entry::Unwatched(taken) => self.take_back(taken),
        };
        let counts = id.is_none_or(|id| self.ledger.counts(id));
        let run = id.and_then(|id| self.ledger.end(id));
        let Run { began, crowd } = match (entry, run) {
            (Entry::Watched(_), Some(run)) => run,
            _ => Run { began, crowd: None },
        };
        let goes_on = match ending {
            Ending::Answered => {
                // The loads that it overtook were not in its way.
                self.health.note_load_time(began, now);
                let lost = self.write_off_overtaken(began, now);
                let crowd = crowd.map(|crowd| crowd.saturating_sub(lost).max(1));
                self.health.answered(began, crowd, now);
                self.silence = None;
                false
            }
            Ending::Failed { hash, .. } if self.health.is_timeout(now.saturating_sub(began)) => {
                self.health.caller_left(hash, began, now);
                true
            }
            Ending::Failed { hash, is_news } => {
                self.health.failed(hash, is_news, now);
                false
            }
            Ending::Abandoned => {
                self.health.overran(began, now);
                true
            }
            Ending::Unused => false,
        };
        if goes_on && self.health.has_answered_since(began) {
            self.health.overtaken(began, now);
        } else if goes_on && counts {
            let id = self.new_id();
            self.ledger.abandon(id, began);
        }
        (ending == Ending::Answered).then_some(began)
    }

    /// Returns the load's stand-in, if it has one.
    fn take_back(&mut self, taken: Taken) -> Option<LoadId> {
        let generation = taken.generation()?;
        if let Lent::Permits(lent) = &mut self.lent
            && generation == self.generation
        {
            *lent -= 1;
            return None;
        }
        let stand_ins = self.stand_ins.get_mut(&generation)?;
        let id = stand_ins.pop();
        if stand_ins.is_empty() {
            self.stand_ins.remove(&generation);
        }
        id
    }

    /// The backend has answered a load that began at `began`, so it has got past the abandoned and
    /// overdue ones before that, or lost them. Returns how many of those were running.
    fn write_off_overtaken(&mut self, began: Nanos, now: Nanos) -> usize {
        while let Some(oldest) = self.ledger.oldest_abandoned().filter(|oldest| *oldest <= began) {
            self.health.overtaken(oldest, now);
            self.ledger.write_off_oldest_abandoned();
        }
        let running = self.ledger.running();
        while let Some(oldest) = self.ledger.oldest_running()
            && oldest < began.min(now.saturating_sub(self.health.lost_after(now)))
        {
            self.health.overtaken(oldest, now);
            self.ledger.write_off_oldest_running(now);
        }
        running - self.ledger.running()
    }

    /// Empties the stripes, so that the ledger has every load that holds a permit.
    pub fn close(&mut self, stripes: &Stripes, now: Nanos) {
        let lent = match std::mem::replace(&mut self.lent, Lent::Nothing) {
            Lent::Nothing => return,
            Lent::Unlimited => 0,
            Lent::Permits(lent) => lent,
        };
        let old = self.generation;
        self.generation = old.wrapping_add(1);
        for _ in stripes.close(self.generation)..lent {
            let id = self.new_id();
            self.ledger.begin(id, Run { began: now, crowd: None });
            self.stand_ins.entry(old).or_default().push(id);
        }
    }

    /// The cap, or the lower limit of a congested backend.
    pub fn limit(&self, now: Nanos) -> Option<usize> {
        self.cap.into_iter().chain(self.health.limit(now)).min()
    }

    fn has_room(&self, now: Nanos) -> bool {
        let kept = usize::from(matches!(self.kept, Kept::Idle { .. }));
        let is_full = |limit| self.ledger.has_since(self.health.in_the_way_since(), limit - kept);
        self.cap.is_none_or(|cap| self.ledger.len() + kept < cap)
            && !self.health.limit(now).is_some_and(is_full)
    }

    fn is_capped(&self) -> bool {
        self.cap.is_some_and(|cap| self.ledger.len() >= cap)
    }

    /// Whether one load may begin, if need be as a probe in place of an overdue one.
    fn make_room(&mut self, now: Nanos) -> bool {
        if self.has_room(now) {
            return true;
        }
        let Some((_, since)) = self.next_probe(now).filter(|(due, _)| *due <= now) else {
            return false;
        };
        let probes = self.silence.map_or(1, |silence| silence.probes.saturating_add(1));
        self.silence = Some(Silence { since, last_probe: now, probes });
        match self.ledger.oldest_abandoned() {
            Some(_) => self.ledger.write_off_oldest_abandoned(),
            None if self.is_capped() => self.ledger.write_off_oldest_running(now),
            None => {}
        }
        !self.is_capped()
    }

    /// When a load may begin with no room and no sign from the backend, and since when that has
    /// been silent.
    fn next_probe(&self, now: Nanos) -> Option<(Nanos, Nanos)> {
        let (health, ledger) = (&self.health, &self.ledger);
        let (lost_after, pause) = (health.lost_after(now), self.silence.map_or(0, Silence::pause));
        let oldest = ledger.oldest_abandoned().or_else(|| ledger.oldest_running())?;
        let (wait, pause) = match self.cap {
            _ if ledger.oldest_abandoned().is_some() => (0, pause.min(LONGEST_PAUSE)),
            // Evenly, since each probe then has to be overdue itself before it is replaced.
            Some(cap) if self.is_capped() => {
                (lost_after + 1, pause.max(lost_after / cap as Nanos).min(LONGEST_PAUSE_OVER_CAP))
            }
            _ => (health.long_silence(now), pause.min(LONGEST_PAUSE)),
        };
        // A congested backend that still answers is working off what it has.
        let quiet = match health.state() {
            BackendState::Congested if !self.is_capped() => {
                health.answered_at() + health.long_silence(now)
            }
            _ => 0,
        };
        let paced = self.silence.map_or(0, |silence| silence.last_probe + pause);
        let mut due = (oldest + wait).max(paced).max(quiet);
        if self.is_capped() && self.may_be_chance(now) {
            due = due.min(oldest + lost_after + 1);
        }
        Some((due, self.silence.map_or(oldest, |silence| silence.since)))
    }

    /// Whether the backend may be silent only because it has lost every load that is running.
    fn may_be_chance(&self, now: Nanos) -> bool {
        self.health.is_losing_loads(now) && self.silence.is_none_or(|it| it.probes < LOST_BY_CHANCE)
    }

    /// When the oldest abandoned load stops counting. A stuck backend may well have it still.
    fn next_expiry(&self) -> Option<Nanos> {
        let oldest = self.ledger.oldest_abandoned().filter(|_| !self.health.is_stuck());
        oldest.map(|began| began + self.lease)
    }

    pub fn outlook(&self, now: Nanos) -> Outlook {
        let patience = self.health.patience(now).map(|patience| patience as Nanos);
        Outlook { now, load_time: self.health.load_time(), patience }
    }

    fn serve_queue(&mut self, now: Nanos) {
        while self.next_expiry().is_some_and(|expiry| now >= expiry) {
            self.ledger.write_off_oldest_abandoned();
        }
        self.judge(now);
        if matches!(self.kept, Kept::Idle { until, .. } if now >= until) {
            self.stop_keeping(now);
        }
        loop {
            if let Kept::Wanted(hold) = self.kept
                && (!self.was_last_for_refresh || !self.queue.is_awaited())
                && self.has_room(now)
            {
                self.kept = Kept::Idle { since: now, until: now + hold };
                self.was_last_for_refresh = true;
            }
            let has_spare_room = self.ledger.len()
                < self.health.safe_crowd(now).min(self.cap.unwrap_or(usize::MAX)) / 2;
            // Only a new load can show that the backend has become quicker.
            let is_idle =
                !self.ledger.has_since(now.saturating_sub(self.health.long_silence(now)), 1);
            let next = self.queue.next(self.outlook(now), has_spare_room, is_idle);
            // A stuck backend is probed with any caller's load, since none looks likely to succeed.
            let needs_probe = self.health.is_stuck() && self.queue.is_awaited();
            let probe = || self.queue.next(self.outlook(now), true, true);
            let next = next.or_else(|| probe().filter(|_| needs_probe));
            let next = next.filter(|_| self.make_room(now)).and_then(|id| self.queue.start(id));
            let Some(Waiting { id, turn, .. }) = next else { return };
            self.was_last_for_refresh = false;
            self.begin(id, 0, now);
            self.turns.push((turn, true));
        }
    }

    fn judge(&mut self, now: Nanos) {
        let after = self.health.overdue_after(now);
        let is_overdue = |began: &Nanos| now > began + after;
        let unanswered = self.ledger.running_since(self.health.answered_at());
        let overdue = unanswered.take_while(is_overdue).take(self.health.doubts_needed()).count();
        let is_blocked = self.cap.is_some_and(|cap| self.ledger.running() >= cap)
            && self.ledger.running_since(0).next_back().is_some_and(|began| is_overdue(&began));
        let is_holding = self.queue.is_awaited()
            && self.health.limit(now).is_some_and(|limit| self.cap.is_none_or(|cap| limit < cap));
        self.health.review(overdue, is_blocked, is_holding, now);
    }

    /// Starts what may start, and lends the stripes whatever nobody waits for.
    pub fn settle(&mut self, stripes: &Stripes, now: Nanos) {
        self.serve_queue(now);
        let spare = self.cap.map(|cap| cap.min(MOST_PERMITS).checked_sub(self.ledger.len()));
        let is_calm =
            self.queue.is_empty() && self.kept == Kept::No && self.health.limit(now).is_none();
        match (self.lent, spare) {
            _ if !is_calm => self.close(stripes, now),
            (Lent::Unlimited, None) => {}
            (Lent::Nothing, None) => {
                stripes.open_unlimited(self.generation);
                self.lent = Lent::Unlimited;
            }
            (Lent::Nothing, Some(Some(spare))) => {
                stripes.add(spare);
                self.lent = Lent::Permits(spare);
            }
            (Lent::Permits(lent), Some(Some(spare))) if lent <= spare => {
                stripes.add(spare - lent);
                self.lent = Lent::Permits(spare);
            }
            _ => self.close(stripes, now),
        }
    }

    /// Loads that begin from then on are to be watched.
    pub fn watch_from(&self, now: Nanos) -> Nanos {
        let is_late = self.suspect_from().is_some_and(|time| now > time);
        let (end, count) = self.sample;
        if count < SAMPLE.0 || is_late || self.health.needs_every_load() { 0 } else { end }
    }

    /// When a load that began since the last answer will have taken suspiciously long.
    pub fn suspect_from(&self) -> Option<Nanos> {
        let oldest = self.ledger.oldest_since(self.health.answered_at())?;
        Some(oldest + self.health.suspect_after())
    }

    /// When the queue may move though no load begins or ends.
    pub fn next_change(&self, now: Nanos) -> Option<Nanos> {
        if self.queue.is_empty() {
            return None;
        }
        let kept = if let Kept::Idle { until, .. } = self.kept { Some(until) } else { None };
        let probe = self.next_probe(now).map(|(due, _)| due);
        let room = match probe {
            Some(due) if due > now && !self.has_room(now) => Some(due),
            None if !self.has_room(now) => None,
            // Those that wait are expected to leave. Any that does not is worth starting after all.
            _ => Some(now + self.health.load_time().max(SHORTEST_LOOK)),
        };
        [kept, room, self.next_expiry()].into_iter().flatten().min()
    }

    /// The running loaders that began before then hold no permit.
    pub fn written_off_before(&self) -> Nanos {
        self.ledger.written_off_before
    }

    pub fn written_off(&self) -> usize {
        self.ledger.written_off()
    }
}
