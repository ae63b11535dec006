//! One server's queue, workers and health.
//!
//! A worker takes whatever has queued up, sends it as one batch and waits for the answers. So an
//! idle server gets each request at once, and a busy one gets larger batches. Time in the queue
//! is never held against a request or the server.

use std::mem;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::Transport;
use super::breaker::Breaker;
use super::queue::{Priority, QueuedRequest, RequestQueue};
use super::request::{Reply, RequestResult, Watch};
use crate::remote::background::{sleep, spawn};
use crate::remote::error::catch_panic;
use crate::remote::telemetry::ServerTelemetry;
use crate::remote::{Error, ErrorKind};

/// Small enough that a batch of reads fits a socket's buffers while the server is busy answering.
const BATCH_REQUESTS: usize = 512;
/// Workers beyond the fleet's `threads`, so that no backlog of reads can cost a lease.
const RESERVE_WORKERS: usize = 2;

pub(super) struct Server {
    index: usize,
    telemetry: ServerTelemetry,
    state: Mutex<ServerState>,
}

#[derive(Default)]
struct ServerState {
    queue: RequestQueue,
    breaker: Breaker,
    /// Workers that are about to take a batch.
    starting: usize,
    /// One for each other worker.
    in_flight: Vec<Arc<Exchange>>,
    /// Those of `in_flight` that the watchdog has given up on.
    stuck: Vec<Arc<Exchange>>,
    has_watchdog: bool,
}

/// A batch that is with the driver.
struct Exchange {
    jobs: Vec<Arc<QueuedRequest>>,
    watch: Watch,
}

fn remove(exchanges: &mut Vec<Arc<Exchange>>, exchange: &Arc<Exchange>) -> bool {
    exchanges.extract_if(.., |other| Arc::ptr_eq(other, exchange)).count() > 0
}

fn refuse(jobs: Vec<Arc<QueuedRequest>>, error: &Error) {
    jobs.into_iter().for_each(|job| job.finish(Err(error.clone()), false));
}

impl Server {
    pub fn new(index: usize, address: String) -> Arc<Self> {
        Arc::new(Self { index, telemetry: ServerTelemetry::new(address), state: Mutex::default() })
    }

    pub fn submit(self: &Arc<Self>, transport: &Arc<Transport>, mut jobs: Vec<Arc<QueuedRequest>>) {
        let mut state = self.state.lock();
        let mut refused = Vec::new();
        if jobs.iter().any(|job| job.is_optional()) && !state.breaker.admit(Instant::now()) {
            (refused, jobs) = jobs.into_iter().partition(|job| job.is_optional());
        }
        jobs.into_iter().for_each(|job| state.queue.push(job));

        let room = |limit: usize, least| {
            let batches = state.queue.len(least).div_ceil(batch_size(transport));
            batches.min(limit.saturating_sub(state.in_flight.len())).saturating_sub(state.starting)
        };
        let workers = room(transport.threads, Priority::New)
            .max(room(transport.threads + RESERVE_WORKERS, Priority::Change));
        state.starting += workers;
        let needs_watchdog = workers > 0 && !mem::replace(&mut state.has_watchdog, true);
        drop(state);

        for _ in 0..workers {
            let worker = Worker { server: self.clone(), transport: transport.clone(), ran: false };
            spawn(async move { worker.run() });
        }
        if needs_watchdog {
            spawn(self.clone().watchdog(Arc::downgrade(transport), transport.timeout));
        }
        if !refused.is_empty() {
            refuse(refused, &Error::unavailable("the circuit breaker is open"));
        }
    }

    fn exchange(&self, transport: &Arc<Transport>, exchange: &Arc<Exchange>) {
        let requests: Vec<_> = exchange.jobs.iter().map(|job| &job.request).collect();
        let run = || transport.driver.run(self.index, &requests, &exchange.watch);
        let answers = catch_panic(ErrorKind::Unavailable, "the store", run);
        // A panic leaves the watch running.
        exchange.watch.stop();

        let mut state = self.state.lock();
        // The watchdog has counted a stuck batch against the breaker already.
        let is_counted = remove(&mut state.stuck, exchange);
        let outcomes = match answers {
            Ok(outcomes) => {
                let was_open = state.breaker.is_open();
                state.breaker.answered();
                self.telemetry.set_breaker(false);
                drop(state);
                if was_open {
                    self.telemetry.breaker_closed();
                }
                outcomes
            }
            Err(error) => {
                if is_counted {
                    drop(state);
                } else {
                    self.failed(transport, state, &error);
                }
                vec![Err(error); requests.len()]
            }
        };
        self.deliver(transport, &exchange.jobs, outcomes);
    }

    fn deliver(
        &self,
        transport: &Arc<Transport>,
        jobs: &[Arc<QueuedRequest>],
        outcomes: Vec<RequestResult>,
    ) {
        if let Some(error) = outcomes.iter().find_map(|outcome| outcome.as_ref().err()) {
            transport.note(error);
            self.telemetry.request_failed(error);
        }
        let mut moved = Vec::new();
        for (job, outcome) in jobs.iter().zip(outcomes) {
            match outcome {
                Ok(Reply::Moved) if job.may_move() => moved.push(job.clone()),
                Ok(Reply::Moved) => job.finish(Err(Error::endless_redirection()), false),
                outcome => {
                    self.telemetry.request_ended(job.created.elapsed(), outcome.is_ok());
                    job.finish(outcome, true);
                }
            }
        }
        transport.submit(moved);
    }

    /// Counts one unanswered batch. Once the breaker is open, the queue would wait in vain.
    fn failed(&self, transport: &Transport, mut state: MutexGuard<'_, ServerState>, error: &Error) {
        let was_open = state.breaker.is_open();
        state.breaker.failed(Instant::now());
        let is_open = state.breaker.is_open();
        self.telemetry.set_breaker(is_open);
        let queued = if is_open { state.queue.take_all() } else { Vec::new() };
        drop(state);
        transport.note(error);
        if is_open && !was_open {
            self.telemetry.breaker_opened(error);
        }
        refuse(queued, error);
    }

    /// Fails the requests of workers that are stuck in a user's store or in a DNS lookup, so that
    /// their callers need not wait.
    async fn watchdog(self: Arc<Self>, transport: Weak<Transport>, timeout: Duration) {
        loop {
            sleep(timeout / 8).await;
            let Some(transport) = transport.upgrade() else { return };
            let error = Error::unavailable(format!("no answer within {timeout:?}"));
            while let Some(exchange) = self.give_up_on_one(&transport, &error) {
                exchange.jobs.iter().for_each(|job| job.tell_waiters(Err(error.clone())));
            }
            let mut state = self.state.lock();
            if state.in_flight.is_empty() && state.starting == 0 {
                state.has_watchdog = false;
                return;
            }
            if state.starting == 0 && state.stuck.len() == state.in_flight.len() {
                let queued = state.queue.take_all();
                drop(state);
                refuse(queued, &error);
            }
        }
    }

    fn give_up_on_one(&self, transport: &Transport, error: &Error) -> Option<Arc<Exchange>> {
        let mut state = self.state.lock();
        let is_newly_stuck = |exchange: &&Arc<Exchange>| {
            exchange.watch.is_overdue(transport.timeout)
                && !state.stuck.iter().any(|other| Arc::ptr_eq(other, exchange))
        };
        let exchange = state.in_flight.iter().find(is_newly_stuck)?.clone();
        state.stuck.push(exchange.clone());
        self.failed(transport, state, error);
        Some(exchange)
    }
}

fn batch_size(transport: &Transport) -> usize {
    if transport.driver.is_pipelined() { BATCH_REQUESTS } else { 1 }
}

/// Counted in `starting` whenever it has no batch in flight.
struct Worker {
    server: Arc<Server>,
    transport: Arc<Transport>,
    ran: bool,
}

impl Worker {
    fn run(mut self) {
        self.ran = true;
        let Self { server, transport, .. } = &self;
        loop {
            let mut state = server.state.lock();
            let is_reserve = state.in_flight.len() >= transport.threads;
            let least = if is_reserve { Priority::Change } else { Priority::New };
            let mut jobs = state.queue.take(batch_size(transport), least);
            let abandoned: Vec<_> = jobs.extract_if(.., |job| job.is_abandoned()).collect();
            if jobs.is_empty() && !abandoned.is_empty() {
                drop(state);
                continue;
            }
            state.starting -= 1;
            if jobs.is_empty() {
                return;
            }
            let exchange = Arc::new(Exchange { jobs, watch: Watch::default() });
            state.in_flight.push(exchange.clone());
            drop(state);
            drop(abandoned);
            server.exchange(transport, &exchange);
            let mut state = server.state.lock();
            remove(&mut state.in_flight, &exchange);
            state.starting += 1;
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if !self.ran {
            let mut state = self.server.state.lock();
            state.starting -= 1;
            let queued = state.queue.take_all();
            drop(state);
            refuse(queued, &Error::unavailable("no thread could be started"));
        }
    }
}
