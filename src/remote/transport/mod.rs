//! Requests as futures that work on any executor, merged into batches for each server.

mod breaker;
mod queue;
mod request;
mod server;
mod unbatched;

use std::collections::{BTreeMap, HashMap};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_channel::oneshot;
use parking_lot::Mutex;

pub(super) use self::queue::Priority;
use self::queue::{Callback, QueuedRequest};
pub(super) use self::request::{
    Claim, Driver, Found, Incarnation, Notice, Op, Reply, Request, RequestResult,
};
#[cfg(any(feature = "redis", feature = "memcached"))]
pub(super) use self::request::{MAX_MOVES, OnEvent, Watch};
use self::server::Server;
use self::unbatched::Unbatched;
#[cfg(feature = "redis")]
pub(super) use self::{queue::BATCH_BYTES, request::claim_in_steps};
use super::{Error, Store};

const PIPELINED_THREADS: usize = 4;
const UNBATCHED_THREADS: usize = 8;

pub(super) struct Transport {
    pub timeout: Duration,
    pub driver: Arc<dyn Driver>,
    /// For each server.
    threads: usize,
    servers: Mutex<HashMap<usize, Arc<Server>>>,
    last_error: Mutex<Option<Error>>,
}

impl Transport {
    pub fn new(store: Arc<dyn Store>, timeout: Duration, threads: Option<usize>) -> Arc<Self> {
        let (driver, usual_threads): (Arc<dyn Driver>, _) = match store.built_in_driver() {
            Some(built_in) => (built_in.0, PIPELINED_THREADS),
            None => (Arc::new(Unbatched { store, timeout }), UNBATCHED_THREADS),
        };
        let threads = threads.unwrap_or(usual_threads);
        let (servers, last_error) = Default::default();
        Arc::new(Self { timeout, driver, threads, servers, last_error })
    }

    pub fn batch(self: &Arc<Self>) -> Batch {
        Batch { transport: self.clone(), jobs: Vec::new() }
    }

    /// The [`Request::server`] from which to read a record that concerns the entry `name`.
    pub fn record_server(&self, name: &str) -> Option<usize> {
        self.driver.independent_servers().map(|_| self.driver.server_of(name))
    }

    /// Each [`Request::server`] to which a record must be written.
    pub fn record_servers(&self) -> Vec<Option<usize>> {
        self.driver.independent_servers().map_or(vec![None], |all| (0..all).map(Some).collect())
    }

    fn submit(self: &Arc<Self>, jobs: Vec<Arc<QueuedRequest>>) {
        let mut by_server = BTreeMap::<_, Vec<_>>::new();
        for job in jobs {
            let Request { name, server, .. } = &job.request;
            let index = server.unwrap_or_else(|| self.driver.server_of(name));
            by_server.entry(index).or_default().push(job);
        }
        for (index, jobs) in by_server {
            let new = || Server::new(index, self.driver.address(index));
            let server = self.servers.lock().entry(index).or_insert_with(new).clone();
            server.submit(self, jobs);
        }
    }

    /// Keeps an error for [`Self::last_error`].
    pub fn note(&self, error: &Error) {
        *self.last_error.lock() = Some(error.clone());
    }

    pub fn last_error(&self) -> Option<Error> {
        self.last_error.lock().clone()
    }
}

/// Requests that are queued together when this is dropped.
pub(super) struct Batch {
    transport: Arc<Transport>,
    jobs: Vec<Arc<QueuedRequest>>,
}

impl Batch {
    pub fn add(&mut self, request: Request, priority: Priority) -> Pending {
        self.push(request, priority, None)
    }

    pub fn add_then(
        &mut self,
        request: Request,
        priority: Priority,
        callback: impl FnOnce(Option<&RequestResult>) + Send + 'static,
    ) -> Pending {
        self.push(request, priority, Some(Box::new(callback)))
    }

    fn push(&mut self, request: Request, priority: Priority, then: Option<Callback>) -> Pending {
        let (waiter, outcome) = oneshot::channel();
        self.jobs.push(QueuedRequest::new(request, priority, waiter, then));
        Pending(outcome)
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.transport.submit(std::mem::take(&mut self.jobs));
    }
}

/// The outcome of a request, which goes out whether or not this is polled.
pub(super) struct Pending(oneshot::Receiver<RequestResult>);

impl Future for Pending {
    type Output = RequestResult;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<RequestResult> {
        let outcome = Pin::new(&mut self.0).poll(context);
        outcome.map(|outcome| outcome.unwrap_or_else(|lost| Err(Error::unavailable(lost))))
    }
}
