//! The threads and timers of the shared tier. They run in real time, as the server does,
//! whatever clock a cache has.

use std::future::pending;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::runtime::park::Caller;
use crate::runtime::pool::Pool;
use crate::runtime::task::Task;
use crate::runtime::time::{Clock, nanos};

const FIRST_POLL: Duration = Duration::from_millis(4);
const LAST_POLL: Duration = Duration::from_millis(200);

/// Runs `work`, which may block. Each caller bounds how many it starts.
pub(super) fn spawn(work: impl Future<Output = ()> + Send + 'static) {
    static POOL: LazyLock<Arc<Pool>> = LazyLock::new(|| Pool::new(usize::MAX));
    POOL.spawn(Task::new(work));
}

/// Runs `work` until it ends, or gives `None` after `span`.
pub(super) async fn timeout<T>(span: Duration, work: impl Future<Output = T>) -> Option<T> {
    static CLOCK: LazyLock<Clock> = LazyLock::new(Clock::precise);
    Caller::Task.timeout(&CLOCK, CLOCK.exact() + nanos(span), work).await
}

pub(super) async fn sleep(span: Duration) {
    timeout(span, pending::<()>()).await;
}

/// Lets something happen at most once in an interval.
#[derive(Default)]
pub(super) struct Throttle(Mutex<Option<Instant>>);

impl Throttle {
    pub fn allows(&self, interval: Duration) -> bool {
        let mut last = self.0.lock();
        let is_due = last.is_none_or(|last| last.elapsed() >= interval);
        if is_due {
            *last = Some(Instant::now());
        }
        is_due
    }
}

/// From half of `span` to all of it, so that processes do not act in step.
pub(super) fn jittered(span: Duration) -> Duration {
    span.mul_f64(0.5 + fastrand::f64() / 2.0)
}

/// The pause before asking again for a lease that was busy so many times, from 1 on.
pub(super) fn poll_pause(times_busy: u32) -> Duration {
    jittered(FIRST_POLL.saturating_mul(2u32.saturating_pow(times_busy - 1)).min(LAST_POLL))
}
