//! The threads that all caches share, for alarms and for each cache's upkeep.
//!
//! Both kinds of job run user code: wakers, listeners and destructors. So the *timer* thread runs
//! no job. It hands each kind to a *crew* of workers, and adds workers while those are stuck. A
//! crew keeps one idle worker, and all the threads end when there are no jobs.
//!
//! The locks are the standard library's, since parking_lot's global table of sleeping threads
//! does not survive a `fork`.

mod jobs;

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::thread;
use std::time::Duration;

use jobs::UpkeepList;
pub(crate) use jobs::{AlarmKey, AlarmList};

use crate::runtime::time::{Nanos, system_time};
use crate::runtime::util::{contain_panic, lock};

const MILLISECOND: Nanos = 1_000_000;
/// The longest that the timer thread sleeps, so that it ends soon after the last job.
const LONGEST_SLEEP: Nanos = 1_000 * MILLISECOND;
/// A `fork` waits for the running jobs until the latest of them is this old.
const FORK_PATIENCE: Nanos = 1_000 * MILLISECOND;

struct Schedule {
    alarms: AlarmList,
    upkeeps: UpkeepList,
    staff: [Staff; 2],
    /// When the timer thread will look next, if there is one.
    next_look: Option<Nanos>,
    /// Threads that wait to fork. No job starts meanwhile.
    forks: usize,
}

static SCHEDULE: Mutex<Schedule> = Mutex::new(Schedule {
    alarms: AlarmList::new(),
    upkeeps: UpkeepList::new(),
    staff: [Staff::NONE; 2],
    next_look: None,
    forks: 0,
});
static LOOK_SOONER: Condvar = Condvar::new();
/// Set in the child of a `fork` until it has a timer thread. Relaxed: the lock orders the rest.
static LOST_THREADS: AtomicBool = AtomicBool::new(false);

type Locked = MutexGuard<'static, Schedule>;

/// The workers for one kind of job.
struct Crew {
    index: usize,
    thread_name: &'static str,
    /// If jobs wait and no worker has made progress for this long, the crew doubles.
    stuck_after: Nanos,
    /// If jobs have waited for this long, the crew gains one worker, progress or not.
    late_after: Nanos,
    /// Relaxed: it publishes nothing else.
    progress_at: AtomicU64,
    has_work: Condvar,
    /// Since when jobs have been waiting, if any are due at the given time.
    waiting_since: fn(&Schedule, Nanos) -> Option<Nanos>,
    /// How many jobs are due at the given time, up to the given number.
    count_due: fn(&Schedule, Nanos, usize) -> usize,
    /// Runs one due job, outside the lock.
    run_one: fn(Locked, Nanos) -> Locked,
}

static ALARM_CREW: Crew = Crew {
    index: 0,
    thread_name: "herdless-alarm",
    stuck_after: 5 * MILLISECOND,
    late_after: 20 * MILLISECOND,
    progress_at: AtomicU64::new(0),
    has_work: Condvar::new(),
    waiting_since: |schedule, now| Some(schedule.alarms.earliest()).filter(|at| *at <= now),
    count_due: |schedule, now, most| schedule.alarms.count_due(now, most),
    run_one: |mut schedule, now| {
        let Some(waker) = schedule.alarms.take_due(now) else { return schedule };
        drop(schedule);
        contain_panic(|| waker.wake());
        lock(&SCHEDULE)
    },
};

static UPKEEP_CREW: Crew = Crew {
    index: 1,
    thread_name: "herdless-upkeep",
    stuck_after: 100 * MILLISECOND,
    late_after: 1_000 * MILLISECOND,
    progress_at: AtomicU64::new(0),
    has_work: Condvar::new(),
    waiting_since: |schedule, _| schedule.upkeeps.waiting_since(),
    count_due: |schedule, _, most| schedule.upkeeps.count_due().min(most),
    run_one: |mut schedule, now| {
        let Some((id, job)) = schedule.upkeeps.take_due(now) else { return schedule };
        drop(schedule);
        contain_panic(|| job());
        lock(&SCHEDULE).upkeeps.put_back(id, &job);
        contain_panic(|| drop(job));
        lock(&SCHEDULE)
    },
};

static CREWS: [&Crew; 2] = [&ALARM_CREW, &UPKEEP_CREW];

/// What a crew's workers are doing.
struct Staff {
    starting: usize,
    busy: usize,
    has_idle: bool,
    hired_at: Nanos,
    /// When a worker last took a job.
    began_at: Nanos,
}

impl Staff {
    const NONE: Self = Self { starting: 0, busy: 0, has_idle: false, hired_at: 0, began_at: 0 };
}

thread_local! {
    static OWN_CREW: Cell<Option<&'static Crew>> = const { Cell::new(None) };
}

/// Ends its job's turns when dropped.
pub(crate) struct Registration(u64);

/// Has `job` run once a second.
pub(crate) fn register(job: impl Fn() + Send + Sync + 'static) -> Registration {
    // A model schedules all of its threads itself.
    if cfg!(herdless_loom) {
        return Registration(0);
    }
    let mut schedule = lock(&SCHEDULE);
    let id = schedule.upkeeps.add(Arc::new(job), system_time());
    let next_round = schedule.upkeeps.next_round();
    schedule.look_by(next_round);
    Registration(id)
}

impl Drop for Registration {
    fn drop(&mut self) {
        // Bound to a name so that the job is dropped after the lock.
        let _job = lock(&SCHEDULE).upkeeps.remove(self.0);
    }
}

/// Cancels its alarm when dropped.
pub(crate) struct RealAlarm(AlarmKey);

/// Wakes `waker` once the system's time is `deadline`.
pub(crate) fn set_alarm(deadline: Nanos, waker: Waker) -> RealAlarm {
    let mut schedule = lock(&SCHEDULE);
    schedule.look_by(deadline);
    RealAlarm(schedule.alarms.add(deadline, waker))
}

impl Drop for RealAlarm {
    fn drop(&mut self) {
        // Bound to a name so that the waker is dropped after the lock.
        let _waker = lock(&SCHEDULE).alarms.remove(self.0);
    }
}

/// A long job calls this between its steps, so that it is not taken to be stuck.
pub(crate) fn note_progress() {
    if let Some(crew) = OWN_CREW.get() {
        crew.progress_at.store(system_time(), Ordering::Relaxed);
    }
}

/// Starts the threads again in the child of a `fork`. Never waits.
#[inline]
pub(crate) fn restart_after_fork() {
    if LOST_THREADS.load(Ordering::Relaxed)
        && let Ok(mut schedule) = SCHEDULE.try_lock()
    {
        LOST_THREADS.store(false, Ordering::Relaxed);
        schedule.look_by(0);
    }
}

impl Schedule {
    fn look_by(&mut self, time: Nanos) {
        match self.next_look {
            Some(look) if look <= time => {}
            Some(_) => {
                self.next_look = Some(time);
                LOOK_SOONER.notify_one();
            }
            // If no thread can start, the next job tries again.
            None => self.next_look = spawn("herdless-timer", keep_time).then_some(0),
        }
    }
}

fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> bool {
    thread::Builder::new().name(name.into()).spawn(run).is_ok()
}

fn keep_time() {
    let mut schedule = lock(&SCHEDULE);
    while !schedule.alarms.is_empty() || schedule.upkeeps.next_round() != Nanos::MAX {
        let now = system_time();
        schedule.upkeeps.begin_round(now);
        let planned = [schedule.alarms.earliest_from(now + 1), schedule.upkeeps.next_round()];
        let planned = planned.into_iter().filter(|time| *time > now);
        let checks = CREWS.iter().filter_map(|crew| crew.attend(&mut schedule, now));
        let look = planned.chain(checks).fold(now + LONGEST_SLEEP, Nanos::min);
        schedule.next_look = Some(look);
        let woken = LOOK_SOONER.wait_timeout(schedule, Duration::from_nanos(look - now));
        schedule = woken.unwrap_or_else(PoisonError::into_inner).0;
    }
    schedule.next_look = None;
    CREWS.iter().for_each(|crew| crew.has_work.notify_one());
}

impl Crew {
    /// Finds a worker for the jobs that are due, if any are, and says when to check on them.
    fn attend(&'static self, schedule: &mut Schedule, now: Nanos) -> Option<Nanos> {
        let waiting_since = (self.waiting_since)(schedule, now)?;
        let staff = &schedule.staff[self.index];
        // A worker that has yet to get a processor is not stuck.
        if staff.has_idle || staff.starting > 0 || schedule.forks > 0 {
            self.has_work.notify_one();
            return Some(now + self.stuck_after);
        }
        let wanted = if now >= self.progress_at.load(Ordering::Relaxed) + self.stuck_after {
            // Doubling gets past any number of blocked jobs in a few steps.
            (self.count_due)(schedule, now, staff.busy.max(1))
        } else {
            let is_late = now >= waiting_since.max(staff.hired_at) + self.late_after;
            usize::from(is_late || staff.busy == 0)
        };
        let staff = &mut schedule.staff[self.index];
        for _ in 0..wanted {
            // One that cannot start is tried again at the next check.
            staff.starting += usize::from(spawn(self.thread_name, || self.work()));
            staff.hired_at = now;
        }
        Some(now + self.stuck_after)
    }

    fn work(&'static self) {
        OWN_CREW.set(Some(self));
        let mut schedule = lock(&SCHEDULE);
        schedule.staff[self.index].starting -= 1;
        loop {
            let now = system_time();
            if schedule.forks == 0 && (self.waiting_since)(&schedule, now).is_some() {
                self.progress_at.store(now, Ordering::Relaxed);
                schedule.staff[self.index].began_at = now;
                schedule.staff[self.index].busy += 1;
                schedule = (self.run_one)(schedule, now);
                schedule.staff[self.index].busy -= 1;
            } else if schedule.staff[self.index].has_idle || schedule.next_look.is_none() {
                return;
            } else {
                schedule.staff[self.index].has_idle = true;
                schedule = self.has_work.wait(schedule).unwrap_or_else(PoisonError::into_inner);
                schedule.staff[self.index].has_idle = false;
            }
        }
    }
}

/// Keeps the threads out of every cache during a `fork`, since the child would inherit the locks
/// that they held.
#[cfg_attr(not(unix), allow(dead_code))]
pub(crate) struct PausedHousekeeper(Locked);

#[cfg_attr(not(unix), allow(dead_code))]
impl PausedHousekeeper {
    /// Waits for the running jobs, but not for long, and not if one of them is what forks.
    pub fn new() -> Self {
        let is_working =
            |staff: &Staff| staff.busy > 0 && system_time() < staff.began_at + FORK_PATIENCE;
        let mut schedule = lock(&SCHEDULE);
        schedule.forks += 1;
        while OWN_CREW.get().is_none() && schedule.staff.iter().any(is_working) {
            drop(schedule);
            thread::sleep(Duration::from_micros(100));
            schedule = lock(&SCHEDULE);
        }
        schedule.forks -= 1;
        Self(schedule)
    }

    /// Starts nothing, since most children only go on to run another program.
    pub fn reset_in_child(mut self) {
        (self.0.staff, self.0.next_look, self.0.forks) = ([Staff::NONE; 2], None, 0);
        if let Some(crew) = OWN_CREW.get() {
            self.0.staff[crew.index].busy = 1;
        }
        LOST_THREADS.store(true, Ordering::Relaxed);
    }
}
