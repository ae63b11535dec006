//! Timers for tasks that need no runtime.
//!
//! The housekeeper rings the alarms that are in real time. Any other clock has a list of its own.

use std::sync::Arc;
use std::task::{Wake, Waker};

use super::external::ExternalTime;
use super::{Nanos, system_time};
use crate::runtime::housekeeper::{self, AlarmKey, AlarmList, RealAlarm};
use crate::runtime::sync::Mutex;
use crate::runtime::util::contain_panic;

/// The least and the most real time between two looks at an external clock that has alarms.
/// Paused time may stand just short of an alarm, which must not make the looks spin.
const SOONEST_LOOK: Nanos = 1_000_000;
const LATEST_LOOK: Nanos = 1_000_000_000;

/// The alarms of a clock that does not follow real time.
#[derive(Default)]
pub(super) struct Alarms(Mutex<Pending>);

#[derive(Default)]
struct Pending {
    list: AlarmList,
    /// The next look at an external clock, and the deadline that it was planned for.
    next_look: Option<(Nanos, RealAlarm)>,
}

/// Cancels its alarm when dropped.
pub(crate) struct Alarm {
    _real: Option<RealAlarm>,
    listed: Option<(Arc<Alarms>, AlarmKey)>,
    #[cfg(feature = "tokio")]
    pub(super) timer: Option<super::external::RuntimeTimer>,
}

impl Alarm {
    fn new(real: Option<RealAlarm>, listed: Option<(Arc<Alarms>, AlarmKey)>) -> Self {
        Self {
            _real: real,
            listed,
            #[cfg(feature = "tokio")]
            timer: None,
        }
    }

    pub(super) fn in_real_time(deadline: Nanos, waker: Waker) -> Self {
        Self::new(Some(housekeeper::set_alarm(deadline, waker)), None)
    }
}

impl Alarms {
    pub fn set(self: &Arc<Self>, deadline: Nanos, waker: Waker) -> Alarm {
        let key = self.0.lock().list.add(deadline, waker);
        Alarm::new(None, Some((self.clone(), key)))
    }

    /// Wakes everything due at `now`, outside the lock. It takes one waker at a time, so that
    /// another thread can take the rest if one blocks.
    pub fn ring(&self, now: Nanos) {
        let mut has_more = true;
        while has_more {
            let mut pending = self.0.lock();
            let Some(waker) = pending.list.take_due(now) else { return };
            has_more = pending.list.earliest() <= now;
            drop(pending);
            contain_panic(|| waker.wake());
        }
    }

    /// Makes sure that the housekeeper will look at `time` soon enough for the earliest alarm.
    pub fn keep_watch(self: &Arc<Self>, time: &Arc<ExternalTime>) {
        let mut pending = self.0.lock();
        let earliest = pending.list.earliest();
        if pending.next_look.as_ref().is_none_or(|(planned_for, _)| earliest < *planned_for) {
            let look = Arc::new(Look { alarms: self.clone(), time: time.clone() });
            pending.next_look = Some((earliest, look.at(system_time())));
        }
    }
}

/// A look at an external clock. It plans the next one for as long as the clock has alarms.
struct Look {
    alarms: Arc<Alarms>,
    time: Arc<ExternalTime>,
}

impl Look {
    fn at(self: &Arc<Self>, real_time: Nanos) -> RealAlarm {
        housekeeper::set_alarm(real_time, self.clone().into())
    }
}

impl Wake for Look {
    fn wake(self: Arc<Self>) {
        // Outside the lock, as it may run the user's code.
        let now = self.time.now();
        let mut pending = self.alarms.0.lock();
        let earliest = pending.list.earliest();
        let left = if self.time.may_jump_unseen() { 0 } else { earliest.saturating_sub(now) };
        let next = system_time() + left.clamp(SOONEST_LOOK, LATEST_LOOK);
        // Planned before the ringing, so that it takes over from a waker that blocks.
        pending.next_look = (!pending.list.is_empty()).then(|| (earliest, self.at(next)));
        drop(pending);
        self.alarms.ring(now);
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        if let Some((alarms, key)) = &self.listed {
            // Bound to a name so that the waker is dropped after the lock.
            let _waker = alarms.0.lock().list.remove(*key);
        }
    }
}
