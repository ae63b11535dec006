//! The thread that feeds the coarse tick. It runs no user code.
//!
//! The thread withdraws the tick and sleeps after every stretch of work. The
//! next reader takes the real time and wakes it, so an idle process pays nothing.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::thread::{self, Thread};
use std::time::Duration;

use super::COARSE;
use super::real::estimated_time;
use crate::runtime::util::lock;

const PERIOD: Duration = Duration::from_millis(1);
const TICKS_IN_A_STRETCH: u32 = 200;

/// Without a thread the tick stays withdrawn, and the clock is merely precise.
static THREAD: Mutex<Option<Thread>> = Mutex::new(None);
/// A reader has asked for this stretch. Relaxed: it only spares the others the asking.
static IS_WANTED: AtomicBool = AtomicBool::new(false);

/// Starts the thread now, so that no read has to.
pub(super) fn start() {
    start_if_missing(&mut lock(&THREAD));
}

fn start_if_missing(ticker: &mut Option<Thread>) {
    if ticker.is_none() {
        let spawned = thread::Builder::new().name("herdless-clock".into()).spawn(run);
        *ticker = spawned.ok().map(|handle| handle.thread().clone());
    }
}

/// Never waits: if another thread has the lock, the next reader asks again.
pub(super) fn wake() {
    if !IS_WANTED.load(Ordering::Relaxed)
        && let Ok(mut ticker) = THREAD.try_lock()
    {
        IS_WANTED.store(true, Ordering::Relaxed);
        start_if_missing(&mut ticker);
        ticker.iter().for_each(Thread::unpark);
    }
}

fn run() {
    loop {
        thread::park();
        for _ in 0..TICKS_IN_A_STRETCH {
            // A reader may have moved the tick on while this thread was held up.
            COARSE.tick.update(|tick| tick.max(Some(estimated_time())));
            thread::sleep(PERIOD);
        }
        COARSE.tick.withdraw();
        IS_WANTED.store(false, Ordering::Relaxed);
    }
}

/// Keeps the thread from being started or woken during a `fork`.
#[cfg_attr(not(unix), allow(dead_code))]
pub(crate) struct PausedTicker(MutexGuard<'static, Option<Thread>>);

#[cfg_attr(not(unix), allow(dead_code))]
impl PausedTicker {
    pub fn new() -> Self {
        Self(lock(&THREAD))
    }

    /// The child has no such thread, so its next reader starts one.
    pub fn reset_in_child(mut self) {
        if self.0.take().is_some() {
            COARSE.tick.withdraw();
        }
        IS_WANTED.store(false, Ordering::Relaxed);
    }
}
