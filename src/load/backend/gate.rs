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

/// While all is well, the first so many loads of each such period are watched.
const SAMPLE: (u32, Nanos) = (4, SECOND / 20);
/// With no sign that the backend has got past it, one more load is written off after this share of
/// the time that the backend has been silent, or after this long at most.
const ABANDONED_PACE: (Nanos, Nanos) = (8, SECOND);
const RUNNING_PACE: (Nanos, Nanos) = (4, 30 * SECOND);
/// With so many loaders running beyond the cap, more are written off only at the slowest pace.
const MOST_WRITTEN_OFF: usize = 1024;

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
    Until(Nanos),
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
    /// When the oldest load of the backend's present silence began, and the last write-off in it.
    silence: Option<(Nanos, Nanos)>,
    kept: Kept,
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
        let unwatched = match (taken, &mut self.lent) {
            (Taken::Unlimited, _) => 0,
            (Taken::One { generation, .. }, Lent::Permits(lent))
                if generation == self.generation =>
            {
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
            self.turns.push((self.queue.remove_oldest_deserted()?.turn, false));
        }
        let turn = Turn::new(Signal::new());
        self.queue.push(Waiting { id, request, turn: turn.clone() });
        Some((id, Some(turn)))
    }

    /// Takes a permit for a caller that will not queue. If there is none and the refresh is urgent,
    /// the next free one is kept for `hold`.
    pub fn enter_to_refresh(
        &mut self,
        hold: Option<Nanos>,
        stripes: &Stripes,
        now: Nanos,
    ) -> Option<LoadId> {
        self.note_demand(now);
        self.close(stripes, now);
        self.serve_queue(now);
        if hold.is_some() && matches!(self.kept, Kept::Until(_)) {
            self.kept = Kept::No;
        }
        if !self.make_room(now) {
            self.kept = hold.map_or(self.kept, Kept::Wanted);
            return None;
        }
        let id = self.new_id();
        self.begin(id, 0, now);
        Some(id)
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
        if goes_on && counts && !self.health.has_answered_since(began) {
            let id = self.new_id();
            self.ledger.abandon(id, began);
        }
        (ending == Ending::Answered).then_some(began)
    }

    /// Returns the load's stand-in, if it has one.
    fn take_back(&mut self, taken: Taken) -> Option<LoadId> {
        let Taken::One { generation, .. } = taken else { return None };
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
        while self.ledger.oldest_abandoned().is_some_and(|oldest| oldest <= began) {
            self.ledger.write_off_oldest_abandoned();
        }
        let before = began.min(now.saturating_sub(self.health.overdue_after(now)));
        let running = self.ledger.running();
        while self.ledger.oldest_running().is_some_and(|oldest| oldest < before)
            && (self.ledger.written_off() < MOST_WRITTEN_OFF || self.cap.is_none())
        {
            self.ledger.write_off_oldest_running();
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
        let kept = usize::from(matches!(self.kept, Kept::Until(_)));
        self.limit(now).is_none_or(|limit| self.ledger.len() + kept < limit)
    }

    /// Whether one load may begin, if need be in place of an overdue one.
    fn make_room(&mut self, now: Nanos) -> bool {
        if self.has_room(now) {
            return true;
        }
        let Some((due, silent_since)) = self.next_write_off(now) else { return false };
        if now < due {
            return false;
        }
        self.silence = Some((silent_since, now));
        match self.ledger.oldest_abandoned() {
            Some(_) => self.ledger.write_off_oldest_abandoned(),
            None => self.ledger.write_off_oldest_running(),
        }
        self.cap.is_none_or(|cap| self.ledger.len() < cap)
    }

    /// When a load may be written off with no sign from the backend, and since when that is silent.
    fn next_write_off(&self, now: Nanos) -> Option<(Nanos, Nanos)> {
        let (oldest, overdue_at, (share, longest)) = match self.ledger.oldest_abandoned() {
            Some(began) => (began, began, ABANDONED_PACE),
            None => {
                let began = self.ledger.oldest_running()?;
                // Only the user's cap is worth so much care.
                let is_capped = self.cap.is_some_and(|cap| self.ledger.len() >= cap);
                let pace = if is_capped { RUNNING_PACE } else { ABANDONED_PACE };
                (began, began + self.health.overdue_after(now) + 1, pace)
            }
        };
        let paced = match self.silence {
            Some((_, last)) if self.ledger.written_off() >= MOST_WRITTEN_OFF => last + longest,
            Some((since, last)) => last + (last.saturating_sub(since) / share).min(longest),
            None => 0,
        };
        // A congested backend that still answers is working off what it has.
        let quiet = match self.health.state() {
            BackendState::Congested => self.health.answered_at() + self.health.load_time(),
            _ => 0,
        };
        Some((overdue_at.max(paced).max(quiet), self.silence.map_or(oldest, |(since, _)| since)))
    }

    pub fn outlook(&self, now: Nanos) -> Outlook {
        let patience = self.health.patience(now).map(|patience| patience as Nanos);
        Outlook { now, load_time: self.health.load_time(), patience }
    }

    fn serve_queue(&mut self, now: Nanos) {
        while self.ledger.oldest_abandoned().is_some_and(|began| now >= began + self.lease) {
            self.ledger.write_off_oldest_abandoned();
        }
        self.judge(now);
        if matches!(self.kept, Kept::Until(end) if now >= end) {
            self.kept = Kept::No;
        }
        loop {
            if let Kept::Wanted(hold) = self.kept
                && (!self.was_last_for_refresh || !self.queue.is_awaited())
                && self.has_room(now)
            {
                (self.kept, self.was_last_for_refresh) = (Kept::Until(now + hold), true);
            }
            let has_spare_room = self.ledger.len()
                < self.health.safe_crowd(now).min(self.cap.unwrap_or(usize::MAX)) / 2;
            let next = self.queue.next(self.outlook(now), has_spare_room, self.ledger.len() == 0);
            // With no room at all, whichever goes next is a probe.
            let probe = || self.queue.next(self.outlook(now), true, true);
            let next = next.or_else(|| probe().filter(|_| self.health.is_stuck()));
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
        let oldest = self.ledger.running_since(self.health.answered_at()).next();
        let is_late = oldest.is_some_and(|began| self.health.is_suspect(now.saturating_sub(began)));
        let (end, count) = self.sample;
        if count < SAMPLE.0 || is_late || self.health.needs_every_load() { 0 } else { end }
    }

    /// When the queue may move though no load begins or ends.
    pub fn next_change(&self, now: Nanos) -> Option<Nanos> {
        if self.queue.is_empty() {
            return None;
        }
        let kept = if let Kept::Until(end) = self.kept { Some(end) } else { None };
        let write_off = self.next_write_off(now).map(|(due, _)| due);
        let room = match write_off {
            Some(due) if due > now && !self.has_room(now) => Some(due),
            None if !self.has_room(now) => None,
            // Those that wait are expected to leave. Any that does not is worth starting after all.
            _ => Some(now + self.health.load_time().max(SAMPLE.1)),
        };
        let expiry = self.ledger.oldest_abandoned().map(|began| began + self.lease);
        [kept, room, expiry].into_iter().flatten().min()
    }

    pub fn written_off(&self) -> usize {
        self.ledger.written_off()
    }
}
