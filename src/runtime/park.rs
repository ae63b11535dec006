//! How a caller waits: a thread spins and then parks, a task returns `Pending`.
//!
//! Everything above this module is written once, as async code. Blocking calls
//! drive it with [`block_on`].

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use crate::runtime::signal::Signal;
use crate::runtime::sync::{Condvar, Mutex, spin_loop};
use crate::runtime::time::{Clock, Nanos};

/// A few microseconds: about what parking and waking would cost.
const SPINS: u32 = if cfg!(herdless_loom) { 1 } else { 100 };

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Caller {
    Thread,
    Task,
}

impl Caller {
    /// Waits for `signal`'s result. `None` once `clock` reaches `deadline`.
    pub async fn wait<'a, T>(
        self,
        signal: &'a Signal<T>,
        clock: &Clock,
        deadline: Nanos,
    ) -> Option<&'a T> {
        if self == Self::Thread {
            for _ in 0..SPINS {
                if let Some(result) = signal.result() {
                    return Some(result);
                }
                spin_loop();
            }
            // A mock clock wakes threads as it wakes tasks, through an alarm.
            if !clock.is_mock() {
                return wait_in_real_time(signal, clock, deadline);
            }
        }
        let mut registered = None;
        poll_fn(|context| {
            if signal.result().is_some() || clock.exact() >= deadline {
                return Poll::Ready(signal.result());
            }
            let Some(seat) = signal.park(context.waker().clone()) else {
                return Poll::Ready(signal.result());
            };
            let alarm =
                (deadline < Nanos::MAX).then(|| clock.alarm(deadline, context.waker().clone()));
            registered.replace((seat, alarm));
            Poll::Pending
        })
        .await
    }

    /// Waits until `clock` reaches `deadline`.
    pub async fn sleep(self, clock: &Clock, deadline: Nanos) {
        self.wait(&Signal::<()>::new(), clock, deadline).await;
    }
}

fn wait_in_real_time<'a, T>(
    signal: &'a Signal<T>,
    clock: &Clock,
    deadline: Nanos,
) -> Option<&'a T> {
    let parker = Arc::new(Parker::default());
    let _seat = signal.park(parker.clone().into());
    loop {
        let left = deadline.saturating_sub(clock.exact());
        if signal.result().is_some() || left == 0 {
            return signal.result();
        }
        parker.park(Duration::from_nanos(left));
    }
}

/// Runs `future` to its end on this thread.
pub(crate) fn block_on<F: Future>(future: F) -> F::Output {
    let mut future = pin!(future);
    // Most calls never return `Pending`, and need no parker.
    if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        return output;
    }
    let parker = Arc::new(Parker::default());
    let waker = Waker::from(parker.clone());
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => parker.park(Duration::MAX),
        }
    }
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
