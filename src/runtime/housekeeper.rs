//! Every cache's upkeep, once a second, while there are caches.
//!
//! Upkeep runs listeners and destructors, which may block. So the thread that keeps the time
//! runs none: it hands the jobs to a worker, and starts more workers while those are stuck.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::runtime::util::contain_panic;

const PERIOD: Duration = Duration::from_secs(1);
/// Workers that take no job for this long are stuck.
const STUCK_AFTER: Duration = Duration::from_millis(10);

type UpkeepJob = Arc<dyn Fn() + Send + Sync>;

struct UpkeepSchedule {
    /// Each cache's job, by the order of registration. `None` while a worker has it.
    jobs: BTreeMap<u64, Option<UpkeepJob>>,
    last_id: u64,
    /// The jobs of this second that no worker has taken yet.
    due: VecDeque<u64>,
    has_timekeeper: bool,
    has_idle_worker: bool,
}

static SCHEDULE: Mutex<UpkeepSchedule> = Mutex::new(UpkeepSchedule {
    jobs: BTreeMap::new(),
    last_id: 0,
    due: VecDeque::new(),
    has_timekeeper: false,
    has_idle_worker: false,
});
static HAS_WORK: Condvar = Condvar::new();

/// Ends its job's turns when dropped.
pub(crate) struct Registration(u64);

pub(crate) fn register(job: impl Fn() + Send + Sync + 'static) -> Registration {
    let mut schedule = SCHEDULE.lock();
    schedule.last_id += 1;
    let id = schedule.last_id;
    schedule.jobs.insert(id, Some(Arc::new(job)));
    // A model schedules all of its threads itself.
    if !schedule.has_timekeeper && !cfg!(herdless_loom) {
        // If no thread can start, the next cache tries again.
        schedule.has_timekeeper = spawn(keep_time);
    }
    Registration(id)
}

fn spawn(run: fn()) -> bool {
    thread::Builder::new().name("herdless-upkeep".into()).spawn(run).is_ok()
}

fn keep_time() {
    loop {
        thread::sleep(PERIOD);
        let mut schedule = SCHEDULE.lock();
        if schedule.jobs.is_empty() {
            schedule.has_timekeeper = false;
            HAS_WORK.notify_all();
            return;
        }
        schedule.due = schedule.jobs.keys().copied().collect();
        let mut workers_to_add = usize::from(!HAS_WORK.notify_one());
        while let waiting @ 1.. = schedule.due.len() {
            MutexGuard::unlocked(&mut schedule, || {
                // One that cannot start is tried again after the pause.
                (0..workers_to_add.min(waiting)).for_each(|_| _ = spawn(work));
                thread::sleep(STUCK_AFTER);
            });
            // Doubling gets past any number of blocked caches in a few steps.
            let is_stuck = schedule.due.len() == waiting;
            workers_to_add = if is_stuck { (2 * workers_to_add).clamp(1, waiting) } else { 0 };
        }
    }
}

fn work() {
    let mut schedule = SCHEDULE.lock();
    loop {
        while let Some(id) = schedule.due.pop_front() {
            // A cache whose last upkeep is still running misses this one.
            let Some(job) = schedule.jobs.get_mut(&id).and_then(Option::take) else { continue };
            MutexGuard::unlocked(&mut schedule, || contain_panic(|| job()));
            match schedule.jobs.get_mut(&id) {
                Some(place) => *place = Some(job),
                None => MutexGuard::unlocked(&mut schedule, || drop(job)),
            }
        }
        if schedule.has_idle_worker || !schedule.has_timekeeper {
            return;
        }
        schedule.has_idle_worker = true;
        HAS_WORK.wait(&mut schedule);
        schedule.has_idle_worker = false;
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // Bound to a name so that the job is dropped after the lock.
        let _job = SCHEDULE.lock().jobs.remove(&self.0);
    }
}
