//! Timers for tasks that need no runtime.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Waker;
use std::thread;
use std::time::Duration;

use super::Nanos;
use super::external::ExternalTime;
use super::ticker::real_time;
use crate::runtime::sync::{Condvar, Mutex, MutexGuard};
use crate::runtime::util::contain_panic;

/// How long the timer thread of an external clock waits for another alarm before it ends.
const LINGER: Duration = Duration::from_secs(1);
const SHORTEST_SLEEP: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Alarms {
    pending: Mutex<AlarmList>,
    changed: Condvar,
}

#[derive(Default)]
struct AlarmList {
    wakers: BTreeMap<(Nanos, u64), Waker>,
    serial: u64,
    /// When the thread will look next, if there is a thread.
    next_look: Option<Nanos>,
}

impl AlarmList {
    fn earliest(&self) -> Nanos {
        self.wakers.first_key_value().map_or(Nanos::MAX, |(key, _)| key.0)
    }
}

/// Cancels its alarm when dropped.
pub(crate) struct Alarm {
    alarms: Arc<Alarms>,
    key: (Nanos, u64),
    #[cfg(feature = "tokio")]
    pub(super) timer: Option<super::external::RuntimeTimer>,
}

impl Alarms {
    pub fn set(self: &Arc<Self>, deadline: Nanos, waker: Waker) -> Alarm {
        let mut pending = self.pending.lock();
        pending.serial += 1;
        let key = (deadline, pending.serial);
        pending.wakers.insert(key, waker);
        Alarm {
            alarms: self.clone(),
            key,
            #[cfg(feature = "tokio")]
            timer: None,
        }
    }

    /// Wakes everything due at `now`, outside the lock.
    pub fn ring(&self, now: Nanos) {
        let due = {
            let mut pending = self.pending.lock();
            let later = pending.wakers.split_off(&(now + 1, 0));
            std::mem::replace(&mut pending.wakers, later)
        };
        for waker in due.into_values() {
            contain_panic(|| waker.wake());
        }
    }

    /// Makes sure that a thread will be awake for the earliest alarm, which is in real
    /// time unless the time is `external`.
    pub fn keep_watch(self: &Arc<Self>, external: Option<&Arc<ExternalTime>>) {
        let mut pending = self.pending.lock();
        match pending.next_look {
            Some(look) if look <= pending.earliest() => {}
            Some(_) => drop(self.changed.notify_one()),
            None => {
                let (alarms, external) = (self.clone(), external.cloned());
                let thread = thread::Builder::new().name("herdless-timer".into());
                let run = move || match external {
                    Some(time) => alarms.watch_external_time(&time),
                    None => alarms.watch_real_time(),
                };
                // If no thread can start, the next alarm tries again.
                pending.next_look = thread.spawn(run).ok().map(|_| 0);
            }
        }
    }

    fn watch_real_time(&self) {
        let mut pending = self.pending.lock();
        loop {
            let (earliest, now) = (pending.earliest(), real_time());
            pending.next_look = Some(earliest);
            if earliest <= now {
                MutexGuard::unlocked(&mut pending, || self.ring(now));
            } else {
                self.changed.wait_for(&mut pending, Duration::from_nanos(earliest - now));
            }
        }
    }

    /// Ends once it is idle, since a process may make any number of external clocks.
    fn watch_external_time(&self, time: &ExternalTime) {
        loop {
            // Outside the lock, as it may run the user's code.
            let now = time.now();
            self.ring(now);
            let mut pending = self.pending.lock();
            let (earliest, serial) = (pending.earliest(), pending.serial);
            pending.next_look = Some(earliest);
            if pending.wakers.is_empty() {
                self.changed.wait_for(&mut pending, LINGER);
                if pending.serial == serial {
                    pending.next_look = None;
                    return;
                }
            } else {
                // Paused time may stand just short of an alarm, which must not make this spin.
                let left = Duration::from_nanos(earliest.saturating_sub(now));
                let sleep = left.clamp(SHORTEST_SLEEP, LINGER).min(time.poll_period());
                self.changed.wait_for(&mut pending, sleep);
            }
        }
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        // Bound to a name so that the waker is dropped after the lock.
        let _waker = self.alarms.pending.lock().wakers.remove(&self.key);
    }
}
