//! Blocking store calls as futures that work on any executor, with timeouts and a breaker.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::{Arc, LazyLock, Once, OnceLock};
use std::time::{Duration, Instant};

use futures_channel::oneshot;
use futures_util::future::{Either, select};
use parking_lot::Mutex;
use scheduled_thread_pool::{JobHandle, ScheduledThreadPool};

use super::breaker::Breaker;
use super::{Error, ErrorKind, Store};
use crate::runtime::park::Caller;
use crate::runtime::time::{Clock, nanos};

/// How many timeouts a request may spend queued behind requests that are being answered.
const QUEUE_TIMEOUTS: u32 = 10;
const UPKEEP_THREADS: usize = 2;

/// Sleeps in real time, as the server does, whatever clock a cache has.
pub(super) async fn sleep(span: Duration) {
    static CLOCK: LazyLock<Clock> = LazyLock::new(Clock::precise);
    Caller::Task.sleep(&CLOCK, CLOCK.exact() + nanos(span)).await;
}

/// How a request is treated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Priority {
    /// Its caller has a fallback: refused by an open breaker, and dropped with its future.
    Optional,
    /// Tried even while the breaker is open, and even if its future is dropped.
    Required,
    /// As `Required`, on threads of its own, so that no backlog of reads can cost a lease.
    Upkeep,
}

#[derive(Default)]
struct Health {
    breaker: Breaker,
    last_answer: Option<Instant>,
    last_error: Option<Error>,
}

/// What a request's thread and its caller know of each other.
struct Progress {
    started: OnceLock<Instant>,
    /// Either may tell the breaker: the caller may be gone, and the thread may be stuck.
    recorded: Once,
}

pub(super) struct Link {
    pub(super) store: Arc<dyn Store>,
    pub(super) timeout: Duration,
    requests: ScheduledThreadPool,
    upkeep: ScheduledThreadPool,
    health: Mutex<Health>,
}

impl Link {
    pub(super) fn new(store: Arc<dyn Store>, timeout: Duration, threads: usize) -> Self {
        let pool = |name, threads| {
            let builder = ScheduledThreadPool::builder().num_threads(threads);
            builder.thread_name_pattern(name).build()
        };
        Self {
            store,
            timeout,
            requests: pool("herdless-io", threads),
            upkeep: pool("herdless-lease", UPKEEP_THREADS),
            health: Mutex::default(),
        }
    }

    /// Runs `request` on the pool. A result that nobody waits for any more is dropped.
    pub(super) async fn call<T: Send + 'static>(
        self: &Arc<Self>,
        priority: Priority,
        request: impl FnOnce(&dyn Store) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let queued = Instant::now();
        if priority == Priority::Optional && !self.health.lock().breaker.admit(queued) {
            return Err(Error::unavailable("the circuit breaker is open"));
        }
        let (reply, answer) = oneshot::channel();
        let progress = Arc::new(Progress { started: OnceLock::new(), recorded: Once::new() });
        let job = {
            let (link, progress) = (self.clone(), progress.clone());
            move || {
                let is_overdue = queued.elapsed() > link.timeout * QUEUE_TIMEOUTS;
                if !(reply.is_canceled() && (priority == Priority::Optional || is_overdue)) {
                    progress.started.get_or_init(Instant::now);
                    let result = link.attempt(request);
                    progress.recorded.call_once(|| link.record(&result));
                    drop(reply.send(result));
                }
            }
        };
        match priority {
            Priority::Upkeep => self.upkeep.execute(job),
            _ => self.requests.execute(job),
        };
        let result = match select(answer, pin!(self.give_up(queued, &progress.started))).await {
            Either::Left((answer, _)) => {
                answer.unwrap_or_else(|lost| Err(Error::unavailable(lost)))
            }
            Either::Right((timed_out, _)) => Err(timed_out),
        };
        progress.recorded.call_once(|| self.record(&result));
        result
    }

    /// Runs `request` on this thread, which is one of the link's own.
    pub(super) fn run<T>(
        &self,
        request: impl FnOnce(&dyn Store) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let result = self.attempt(request);
        self.record(&result);
        result
    }

    fn attempt<T>(&self, request: impl FnOnce(&dyn Store) -> Result<T, Error>) -> Result<T, Error> {
        catch_unwind(AssertUnwindSafe(|| request(&*self.store)))
            .unwrap_or_else(|_| Err(Error::unavailable("the store panicked")))
    }

    /// Ends when a request has run for the timeout. Time in the queue is forgiven while other
    /// requests get answers: a burst of misses is no reason to declare the server down.
    async fn give_up(&self, queued: Instant, started: &OnceLock<Instant>) -> Error {
        let mut wait = self.timeout;
        while !wait.is_zero() {
            sleep(wait).await;
            let last_answer = self.health.lock().last_answer;
            wait = match started.get() {
                Some(started) => self.timeout.saturating_sub(started.elapsed()),
                None if queued.elapsed() > self.timeout * QUEUE_TIMEOUTS => {
                    return Error::unavailable("too many requests are queued");
                }
                None => last_answer
                    .map_or(Duration::ZERO, |answer| self.timeout.saturating_sub(answer.elapsed())),
            };
        }
        Error::unavailable(format!("no answer within {:?}", self.timeout))
    }

    /// Runs `job` on an upkeep thread after `delay`, and again after each delay that it returns.
    pub(super) fn schedule(
        &self,
        delay: Duration,
        job: impl FnMut() -> Option<Duration> + Send + 'static,
    ) -> JobHandle {
        self.upkeep.execute_with_dynamic_delay(delay, job)
    }

    fn record<T>(&self, result: &Result<T, Error>) {
        let (mut health, now) = (self.health.lock(), Instant::now());
        match result {
            Err(error) if error.kind() == ErrorKind::Unavailable => health.breaker.failed(now),
            _ => {
                health.breaker.answered();
                health.last_answer = Some(now);
            }
        }
        if let Err(error) = result {
            health.last_error = Some(error.clone());
        }
    }

    /// Keeps an error for [`Self::last_error`] without telling the breaker.
    pub(super) fn note(&self, error: &Error) {
        self.health.lock().last_error = Some(error.clone());
    }

    pub(super) fn last_error(&self) -> Option<Error> {
        self.health.lock().last_error.clone()
    }
}
