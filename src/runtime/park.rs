//! How a caller waits: a thread spins and then parks, a task returns `Pending`.
//!
//! Everything above this module is written once, as async code. Blocking calls
//! drive it with [`block_on`].

use std::future::{pending, poll_fn};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use crate::runtime::signal::Signal;
use crate::runtime::sync::{Condvar, Mutex, spin_loop};
use crate::runtime::time::{Alarm, Clock, Nanos, nanos};

/// A few microseconds: about what parking and waking would cost.
const SPINS: u32 = if cfg!(herdless_loom) { 1 } else { 100 };

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Caller {
    Thread,
    Task,
}

impl Caller {
    /// Looks for a result for a few microseconds, if the caller has a thread to spend on it.
    pub fn spin_for<T>(self, signal: &Signal<T>) {
        let mut spins = if self == Self::Thread { SPINS } else { 0 };
        while spins > 0 && signal.result().is_none() {
            spin_loop();
            spins -= 1;
        }
    }

    /// Runs `work` until it ends, or gives `None` once `clock` reaches `deadline`.
    pub async fn timeout<F: Future>(
        self,
        clock: &Clock,
        deadline: Nanos,
        work: F,
    ) -> Option<F::Output> {
        let mut work = pin!(work);
        // A mock clock wakes threads as it wakes tasks, through an alarm.
        if self == Self::Thread && !clock.is_mock() {
            return park_until(work, || {
                Duration::from_nanos(deadline.saturating_sub(clock.exact()))
            });
        }
        let mut alarm = TaskAlarm::default();
        poll_fn(|context| match work.as_mut().poll(context) {
            Poll::Pending if alarm.has_rung(clock, deadline, context) => Poll::Ready(None),
            polled => polled.map(Some),
        })
        .await
    }

    /// Waits for `signal`'s result. `None` once `clock` reaches `deadline`.
    pub async fn wait<'a, T>(
        self,
        signal: &'a Signal<T>,
        clock: &Clock,
        deadline: Nanos,
    ) -> Option<&'a T> {
        self.spin_for(signal);
        self.timeout(clock, deadline, signal.finished()).await
    }

    /// Waits until `clock` reaches `deadline`.
    pub async fn sleep(self, clock: &Clock, deadline: Nanos) {
        self.timeout(clock, deadline, pending::<()>()).await;
    }

    /// Lets other threads run for `span` of real time, whatever clock the cache has.
    pub async fn pause(self, span: Duration) {
        let clock = Clock::precise();
        self.sleep(&clock, clock.exact() + nanos(span)).await;
    }
}

/// An alarm that is set only once a task has to wait, and follows the task's waker.
#[derive(Default)]
struct TaskAlarm(Option<(Waker, Alarm)>);

impl TaskAlarm {
    fn has_rung(&mut self, clock: &Clock, deadline: Nanos, context: &Context<'_>) -> bool {
        if deadline == Nanos::MAX {
            return false;
        }
        let (has_rung, waker) = (clock.exact() >= deadline, context.waker());
        if !has_rung && !self.0.as_ref().is_some_and(|(known, _)| known.will_wake(waker)) {
            self.0 = Some((waker.clone(), clock.alarm(deadline, waker.clone())));
        }
        has_rung
    }
}

/// A deadline for a task that polls by hand.
pub(crate) struct Timer {
    clock: Clock,
    deadline: Nanos,
    alarm: TaskAlarm,
}

impl Timer {
    pub fn new(clock: Clock, deadline: Nanos) -> Self {
        Self { clock, deadline, alarm: TaskAlarm::default() }
    }

    /// If not, the task is woken when it has.
    pub fn has_rung(&mut self, context: &Context<'_>) -> bool {
        self.alarm.has_rung(&self.clock, self.deadline, context)
    }
}

/// Runs `future` on this thread while there is `time_left`.
fn park_until<F: Future>(
    mut future: Pin<&mut F>,
    time_left: impl Fn() -> Duration,
) -> Option<F::Output> {
    let parker = Arc::new(Parker::default());
    let waker = Waker::from(parker.clone());
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(output);
        }
        parker.park(Some(time_left()).filter(|left| !left.is_zero())?);
    }
}

/// Runs `future` to its end on this thread.
pub(crate) fn block_on<F: Future>(future: F) -> F::Output {
    let mut future = pin!(future);
    // Most calls never return `Pending`, and need no parker.
    if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        return output;
    }
    park_until(future, || Duration::MAX).expect("there is always time left")
}

/// Runs `work` until it ends, or gives `None` if `stop` ends first.
pub(crate) async fn unless<T>(stop: impl Future, work: impl Future<Output = T>) -> Option<T> {
    let (mut stop, mut work) = (pin!(stop), pin!(work));
    poll_fn(|context| match work.as_mut().poll(context) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending => stop.as_mut().poll(context).map(|_| None),
    })
    .await
}

/// Lets the executor poll something else first.
pub(crate) async fn yield_now() {
    let mut has_yielded = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// Waits until any of `signals` is finished.
pub(crate) async fn any_of(signals: &[Arc<Signal<()>>]) {
    let mut all: Vec<_> = signals.iter().map(|signal| signal.finished()).collect();
    poll_fn(|context| {
        let is_ready = all.iter_mut().any(|one| Pin::new(one).poll(context).is_ready());
        if is_ready { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}

#[derive(Default)]
struct Parker {
    woken: Mutex<bool>,
    changed: Condvar,
}

impl Parker {
    fn park(&self, at_most: Duration) {
        let mut woken = self.woken.lock();
        if !*woken {
            self.changed.wait_for(&mut woken, at_most);
        }
        *woken = false;
    }
}

impl Wake for Parker {
    fn wake(self: Arc<Self>) {
        *self.woken.lock() = true;
        self.changed.notify_one();
    }
}
