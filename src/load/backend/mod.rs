//! The defence of the backend as a whole.
//!
//! `health` is a model of the backend, fed by how loads begin and end. From it follow how many
//! loads may run (`gate`, `ledger`), which goes next (`queue`), whether old values are served at
//! once (here), and which late loads are taken over (`hedges`).
//!
//! A healthy load takes a permit from `stripes` and puts it back, and only a sample of them reach
//! the gate. Nothing but a load that may have to queue ever waits for the gate's lock: other news
//! is posted, and whoever holds the lock reads it before or just after letting go.

mod gate;
mod health;
mod hedges;
mod ledger;
mod permit;
mod queue;
mod stripes;

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Weak};
use std::task::Wake;

pub(crate) use gate::Ending;
use gate::{Entry, Gate, Hold};
pub(crate) use health::LeaseSetting;
pub(crate) use permit::Permit;
use queue::Turn;
pub(crate) use queue::{Joiner, Request};
use stripes::{Stripes, Taken};

use crate::engine::counters::thread_number;
use crate::runtime::sync::{self, Mutex, MutexGuard, Ordering, fence};
use crate::runtime::time::{Alarm, Clock, Nanos};
use crate::runtime::util::{Padded, contain_panic};
use crate::value::backend::{BackendState, BackendView};

const MILLISECOND: Nanos = 1_000_000;

/// A refresh is urgent once this share of the time for it has passed, or a second.
const URGENT_AFTER: (Nanos, Nanos) = (16, 1_000_000_000);
/// The longest that a permit is kept idle for a refresh.
const LONGEST_HOLD: Nanos = 100_000_000;
/// A cap that has idled enough keeps a permit only for a key that is asked for this often, and
/// whose callers will have to wait this soon.
const HOT_GAP: Nanos = 32 * MILLISECOND;
const PRESSING: Nanos = 500 * MILLISECOND;
/// The pause between early refreshes while the backend is suspiciously silent.
const SUSPECT_PAUSE: Nanos = 500 * MILLISECOND;
const SHORTEST_TAKEOVER_PAUSE: Nanos = 10_000_000;
const RECENT_KEYS: usize = 64;

pub(crate) struct BackendSettings {
    pub cap: Option<usize>,
    pub longest_queue: usize,
    pub controls_congestion: bool,
    /// False for a test's model of single keys, which cannot follow verdicts on the backend.
    pub judges: bool,
    pub lease: LeaseSetting,
    pub cores: usize,
    /// False under loom, where each watched load would add fences that hide weak orderings.
    pub watches: bool,
    pub clock: Clock,
    pub view: Arc<BackendView>,
    pub on_change: Box<dyn Fn(BackendState) + Send + Sync>,
}

/// The right to run a loader, or a place in the queue for it. It must be given to
/// [`Backend::leave`] exactly once.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub(crate) struct Ticket {
    entry: Entry,
    pub taken_at: Nanos,
}

/// A key whose caller could take its old value instead of loading it.
#[derive(Clone, Copy)]
pub(crate) struct Refresh {
    pub hash: u32,
    /// When the refresh became due, unless the key was marked stale.
    pub due_since: Option<Nanos>,
    /// When callers can no longer take the old value at once.
    pub needed_by: Nanos,
}

/// What the cache thinks of its backend.
pub(crate) struct BackendReport {
    pub state: BackendState,
    pub limit: Option<usize>,
    pub queued: usize,
    pub written_off: usize,
}

enum News {
    Left { ticket: Ticket, ending: Ending, at: Nanos },
    CallerLeft { hash: u32, since: Nanos, at: Nanos },
    Joined { joiner: Joiner, at: Nanos },
    Deserted { loader: u64, flight: u64 },
    TimePassed,
}

struct Locked {
    gate: Gate,
    inbox: Receiver<News>,
    state: BackendState,
    /// The serial number of the latest alarm, and when that rings.
    alarm: (u64, Nanos),
}

/// The gate's conclusions, for those who do not take its lock. Relaxed: each is a hint.
#[derive(Default)]
struct Hints {
    watch_from: AtomicU64,
    /// Zero unless the backend is down.
    probe_pause: AtomicU64,
    /// When the backend's silence is long enough to do without early refreshes, unless it answers.
    suspect_from: AtomicU64,
    is_behind: AtomicBool,
    is_in_demand: AtomicBool,
    queued: AtomicUsize,
    written_off: AtomicUsize,
    /// These two are `usize::MAX` for none.
    cap: AtomicUsize,
    limit: AtomicUsize,
    /// How long a probe may keep its caller from an old value. Zero for as long as it takes.
    probe_time: AtomicU64,
}

pub(crate) struct Backend {
    stripes: Stripes,
    hints: Hints,
    clock: Clock,
    this: Weak<Self>,
    lease: Nanos,
    watches: bool,
    judges: bool,
    view: Arc<BackendView>,
    on_change: Box<dyn Fn(BackendState) + Send + Sync>,
    outbox: Sender<News>,
    busy: Padded<Busy>,
}

/// What is written often, apart from what every load reads.
struct Busy {
    locked: Mutex<Locked>,
    /// Set after each posting. The fences beside its uses order it with the lock.
    has_news: sync::AtomicBool,
    alarm: Mutex<(u64, Option<Alarm>)>,
    hedges: hedges::Hedges,
    /// When the next probe is due, for keys that have not failed and for those that have. So the
    /// keys that are themselves at fault cannot keep the others from showing that. Relaxed: paces.
    next_probes: [AtomicU64; 2],
    /// Hashes whose refresh found the cap full, each with the millisecond in its lower half. One
    /// that does so twice is hot. Relaxed: a hint.
    turned_away: [AtomicU64; RECENT_KEYS],
}

fn publish<T: PartialEq>(old: T, new: T, store: impl FnOnce(T)) {
    // A store of the same value would still take the line from every other core.
    if old != new {
        store(new);
    }
}

impl Backend {
    pub fn new(settings: BackendSettings) -> Arc<Self> {
        let BackendSettings { cap, lease, cores, watches, clock, view, on_change, .. } = settings;
        let gate = Gate::new(cap, settings.longest_queue, lease, settings.controls_congestion);
        let (outbox, inbox) = channel();
        let locked = Locked { gate, inbox, state: BackendState::Healthy, alarm: (0, 0) };
        let backend = Arc::new_cyclic(|this| Self {
            stripes: Stripes::new(cores),
            hints: Hints::default(),
            clock,
            this: this.clone(),
            lease: lease.time,
            watches: watches && settings.judges,
            judges: settings.judges,
            view,
            on_change,
            outbox,
            busy: Padded(Busy {
                locked: Mutex::new(locked),
                has_news: sync::AtomicBool::new(false),
                alarm: Mutex::default(),
                hedges: Default::default(),
                next_probes: Default::default(),
                turned_away: [const { AtomicU64::new(0) }; RECENT_KEYS],
            }),
        });
        backend.set_cap(cap);
        backend
    }

    /// Takes a permit, if that needs no waiting of any kind.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn try_enter(&self, now: Nanos) -> Option<Ticket> {
        let taken = self.stripes.take(thread_number())?;
        let entry = if now < self.hints.watch_from.load(Ordering::Relaxed) {
            Entry::Unwatched(taken)
        } else {
            self.watch(taken)
        };
        Some(Ticket { entry, taken_at: now })
    }

    #[cold]
    fn watch(&self, taken: Taken) -> Entry {
        let watched = self.try_with_gate(|gate, now| gate.watch(taken, &self.stripes, now));
        watched.unwrap_or(Entry::Unwatched(taken))
    }

    /// Takes a permit, or a place in the queue. `None` if that is full.
    pub fn enter(self: &Arc<Self>, request: Request) -> Option<Permit<'_>> {
        let taken_at = self.clock.now();
        if let Some(ticket) = self.try_enter(taken_at) {
            return Some(Permit::new(self, ticket, None));
        }
        let (id, turn) = self.with_gate(|gate, now| gate.enter(request, &self.stripes, now))?;
        Some(Permit::new(self, Ticket { entry: Entry::Watched(id), taken_at }, turn))
    }

    /// Takes a permit for a caller that may take an old value instead. Never queues or waits.
    #[inline]
    pub fn enter_to_refresh(self: &Arc<Self>, refresh: Refresh, now: Nanos) -> Option<Permit<'_>> {
        let ticket = self.try_enter(now).or_else(|| self.enter_gate_to_refresh(refresh, now))?;
        Some(Permit::new(self, ticket, None))
    }

    /// Whether to load a key whose caller could take its old value. While the backend is down,
    /// only as a probe. For a value that `is_fresh`, a silence is reason enough. `has_failed` if the
    /// key's last load went wrong.
    #[inline]
    pub fn is_refresh_wanted(&self, is_fresh: bool, has_failed: bool, now: Nanos) -> bool {
        let (pause, has_failed) = match self.hints.probe_pause.load(Ordering::Relaxed) {
            0 if is_fresh && now >= self.hints.suspect_from.load(Ordering::Relaxed) => {
                (SUSPECT_PAUSE, false)
            }
            pause => (pause, has_failed),
        };
        pause == 0 || {
            let pause = if has_failed { 2 * pause } else { pause };
            let postponed = |due| (due <= now).then_some(now + pause);
            let next_probe = &self.busy.next_probes[usize::from(has_failed)];
            next_probe.try_update(Ordering::Relaxed, Ordering::Relaxed, postponed).is_ok()
        }
    }

    #[cold]
    fn enter_gate_to_refresh(&self, refresh: Refresh, now: Nanos) -> Option<Ticket> {
        let hold = self.hold_for(refresh, now);
        if hold.is_none() && self.is_in_demand() {
            return None;
        }
        let id =
            self.try_with_gate(|gate, now| gate.enter_to_refresh(hold, &self.stripes, now))??;
        Some(Ticket { entry: Entry::Watched(id), taken_at: now })
    }

    /// `Some` if the key is hot, and its callers will soon have to wait.
    fn hold_for(
        &self,
        Refresh { hash, due_since, needed_by }: Refresh,
        now: Nanos,
    ) -> Option<Hold> {
        let (share, longest) = URGENT_AFTER;
        let is_early = |due| now < due + (needed_by.saturating_sub(due) / share).min(longest);
        if now >= needed_by || due_since.is_some_and(is_early) {
            return None;
        }
        let recent = &self.busy.turned_away[(hash >> 16) as usize % RECENT_KEYS];
        let last = recent.load(Ordering::Relaxed);
        let this = u64::from(hash) << 32 | u64::from((now / MILLISECOND) as u32);
        publish(last, this, |this| recent.store(this, Ordering::Relaxed));
        let gap = u64::from((this as u32).wrapping_sub(last as u32)) * MILLISECOND;
        let longest = (needed_by - now).min(LONGEST_HOLD);
        let is_pressing = gap <= HOT_GAP && needed_by - now <= PRESSING;
        let shortest = is_pressing.then(|| longest.min(HOT_GAP));
        (last >> 32 == u64::from(hash) && gap <= LONGEST_HOLD).then_some(Hold { longest, shortest })
    }

    /// Ends a load, or its wait in the queue.
    #[inline]
    pub fn leave(&self, ticket: Ticket, ending: Ending) {
        if !(matches!(ending, Ending::Answered | Ending::Unused) && self.try_leave(&ticket)) {
            self.leave_gate(ticket, ending);
        }
    }

    /// As `leave`, for a load that went well. False if it did nothing, since the gate has to know.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn try_leave(&self, ticket: &Ticket) -> bool {
        match ticket.entry {
            Entry::Unwatched(taken) => self.stripes.put_back(taken),
            Entry::Watched(_) => false,
        }
    }

    #[cold]
    fn leave_gate(&self, ticket: Ticket, ending: Ending) {
        let ending = if self.judges { ending } else { Ending::Unused };
        self.post(News::Left { ticket, ending, at: self.clock.exact() });
    }

    /// A call for this key that began at `since` has been dropped or has timed out.
    pub fn caller_left(&self, hash: u32, since: Nanos) {
        if self.judges {
            self.post(News::CallerLeft { hash, since, at: self.clock.exact() });
        }
    }

    /// Another call now waits for a load that has not begun. `revives` if nobody else waits for
    /// its key.
    pub fn caller_joined(&self, joiner: impl FnOnce() -> Joiner, revives: bool) {
        let Hints { queued, is_behind, .. } = &self.hints;
        if is_behind.load(Ordering::Relaxed) || (revives && queued.load(Ordering::Relaxed) > 0) {
            self.post(News::Joined { joiner: joiner(), at: self.clock.exact() });
        }
    }

    /// No call waits for this flight of a background loader any more, and it has not begun.
    pub fn deserted(&self, loader: u64, flight: u64) {
        self.post(News::Deserted { loader, flight });
    }

    /// Whether a caller that would take an old value after an error is to take it at once.
    #[inline]
    pub fn prefers_old_values(&self) -> bool {
        let Hints { probe_pause, is_behind, .. } = &self.hints;
        probe_pause.load(Ordering::Relaxed) > 0 || is_behind.load(Ordering::Relaxed)
    }

    /// While the backend is stuck, how long a caller that has an old value should give its own
    /// loader, so as not to leave with nothing.
    pub fn probe_time(&self) -> Option<Nanos> {
        Some(self.hints.probe_time.load(Ordering::Relaxed)).filter(|time| *time > 0)
    }

    pub fn lease(&self) -> Nanos {
        self.lease - self.view.lease_cut.load(Ordering::Relaxed)
    }

    /// Whether the load that began then, and whose lease has run out, may be taken over.
    pub fn allows_takeover(&self, began: Nanos) -> bool {
        !self.judges || self.busy.hedges.allow(began, self.clock.exact(), self.lease())
    }

    /// When a caller whose takeover was refused should ask again.
    pub fn next_takeover_try(&self) -> Nanos {
        self.clock.exact() + (self.lease() / 32).max(SHORTEST_TAKEOVER_PAUSE)
    }

    /// A load that took another over, and began then, has been answered.
    pub fn takeover_answered(&self, began: Nanos) {
        self.busy.hedges.takeover_answered(began, self.clock.exact(), self.lease());
    }

    pub fn set_cap(&self, cap: Option<usize>) {
        self.with_gate(|gate, now| {
            gate.close(&self.stripes, now);
            gate.cap = cap;
        });
    }

    pub fn cap(&self) -> Option<usize> {
        Some(self.hints.cap.load(Ordering::Relaxed)).filter(|cap| *cap != usize::MAX)
    }

    /// Whether a load could begin at once, as far as that shows without the lock.
    pub fn has_free_permit(&self) -> bool {
        self.hints.limit.load(Ordering::Relaxed) == usize::MAX || self.stripes.free() > 0
    }

    /// Whether a caller waits for a load that waits for a permit.
    pub fn is_in_demand(&self) -> bool {
        self.hints.is_in_demand.load(Ordering::Relaxed)
    }

    /// As of the last load that began or ended.
    pub fn report(&self) -> BackendReport {
        let Hints { probe_pause, limit, queued, written_off, .. } = &self.hints;
        BackendReport {
            state: match self.view.is_ailing.load(Ordering::Relaxed) {
                _ if probe_pause.load(Ordering::Relaxed) > 0 => BackendState::Down,
                true => BackendState::Congested,
                false => BackendState::Healthy,
            },
            limit: Some(limit.load(Ordering::Relaxed)).filter(|limit| *limit != usize::MAX),
            queued: queued.load(Ordering::Relaxed),
            written_off: written_off.load(Ordering::Relaxed),
        }
    }

    fn post(&self, news: News) {
        _ = self.outbox.send(news);
        // Release: whoever clears the flag finds the news.
        self.busy.has_news.swap(true, Ordering::Release);
        self.read_late_news();
    }

    /// Follows each posting and each unlocking.
    fn read_late_news(&self) {
        loop {
            // Either the poster finds the lock free, or its holder finds the flag set.
            fence(Ordering::SeqCst);
            if !self.busy.has_news.load(Ordering::Relaxed) {
                return;
            }
            let Some(locked) = self.busy.locked.try_lock() else { return };
            self.work(locked, |_, _| {});
        }
    }

    fn with_gate<R>(&self, work: impl FnOnce(&mut Gate, Nanos) -> R) -> R {
        let result = self.work(self.busy.locked.lock(), work);
        self.read_late_news();
        result
    }

    fn try_with_gate<R>(&self, work: impl FnOnce(&mut Gate, Nanos) -> R) -> Option<R> {
        let result = self.work(self.busy.locked.try_lock()?, work);
        self.read_late_news();
        Some(result)
    }

    fn work<R>(
        &self,
        mut locked: MutexGuard<'_, Locked>,
        work: impl FnOnce(&mut Gate, Nanos) -> R,
    ) -> R {
        let now = self.read_news(&mut locked);
        let result = work(&mut locked.gate, now);
        self.conclude(locked, now);
        result
    }

    /// Returns the time, which is no earlier than any of the news.
    fn read_news(&self, Locked { gate, inbox, .. }: &mut Locked) -> Nanos {
        // Acquire: see `post`.
        if self.busy.has_news.swap(false, Ordering::Acquire) {
            for news in inbox.try_iter() {
                match news {
                    News::Left { ticket, ending, at } => {
                        let was_stuck = gate.health.is_stuck();
                        if let Some(began) = gate.leave(ticket.entry, ticket.taken_at, ending, at) {
                            self.busy.hedges.answered(began, at, self.lease());
                            // Such a probe shows as much as a takeover would.
                            if was_stuck {
                                self.busy.hedges.takeover_answered(began, at, self.lease());
                            }
                        }
                    }
                    News::CallerLeft { hash, since, at } => {
                        gate.health.caller_left(hash, since, at)
                    }
                    News::Joined { joiner, at } => {
                        let yielded = gate.queue.join(joiner, gate.outlook(at));
                        gate.turns.extend(yielded.map(|waiting| (waiting.turn, false)));
                    }
                    News::Deserted { loader, flight } => _ = gate.queue.desert(loader, flight),
                    News::TimePassed => {}
                }
            }
        }
        self.clock.exact()
    }

    /// Acts on the gate's state and unlocks it. Wakers and subscribers run after that.
    fn conclude(&self, mut locked: MutexGuard<'_, Locked>, now: Nanos) {
        let Locked { gate, state, alarm, .. } = &mut *locked;
        gate.settle(&self.stripes, now);
        self.publish_hints(gate, now);
        let new_state = Some(gate.health.state()).filter(|new| new != state);
        if let Some(new) = new_state {
            *state = new;
            self.view.is_ailing.store(new != BackendState::Healthy, Ordering::Relaxed);
        }
        let next_change = gate.next_change(now).filter(|time| alarm.1 <= now || *time < alarm.1);
        let new_alarm = next_change.map(|time| {
            *alarm = (alarm.0 + 1, time);
            *alarm
        });
        let turns = std::mem::take(&mut gate.turns);
        drop(locked);

        turns.into_iter().for_each(|(turn, is_granted)| _ = turn.finish(is_granted));
        if let Some((serial, time)) = new_alarm {
            let alarm = self.clock.alarm(time, Arc::new(Reminder(self.this.clone())).into());
            let mut latest = self.busy.alarm.lock();
            if latest.0 < serial {
                *latest = (serial, Some(alarm));
            }
        }
        if let Some(state) = new_state {
            contain_panic(|| (self.on_change)(state));
        }
    }

    fn publish_hints(&self, gate: &Gate, now: Nanos) {
        macro_rules! set {
            ($hint:expr, $value:expr) => {
                publish($hint.load(Ordering::Relaxed), $value, |v| {
                    $hint.store(v, Ordering::Relaxed)
                })
            };
        }
        let (hints, Gate { health, queue, .. }) = (&self.hints, gate);
        set!(hints.watch_from, if self.watches { gate.watch_from(now) } else { Nanos::MAX });
        set!(hints.probe_pause, health.probe_pause(now).unwrap_or(0));
        set!(hints.suspect_from, gate.suspect_from().unwrap_or(Nanos::MAX));
        set!(hints.probe_time, health.probe_time(now).unwrap_or(0));
        set!(hints.is_behind, queue.is_behind(gate.outlook(now)));
        set!(hints.is_in_demand, queue.is_awaited());
        set!(hints.queued, queue.len());
        set!(hints.written_off, gate.written_off());
        set!(hints.cap, gate.cap.unwrap_or(usize::MAX));
        set!(hints.limit, gate.limit(now).unwrap_or(usize::MAX));
        set!(self.view.written_off_before, gate.written_off_before());
        set!(self.view.recovered_at, health.recovered_at());
        let (lease, least_age) = (health.lease(now), self.busy.hedges.least_age());
        set!(self.view.lease_cut, self.lease - lease);
        set!(self.view.slow_load_time, if least_age > lease { least_age } else { 0 });
    }
}

struct Reminder(Weak<Backend>);

impl Wake for Reminder {
    fn wake(self: Arc<Self>) {
        if let Some(backend) = self.0.upgrade() {
            backend.post(News::TimePassed);
        }
    }
}
