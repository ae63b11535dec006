//! Invalidations that the server did not confirm, sent again until it does.

use std::collections::HashMap;
use std::mem;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::marks;
use super::notices::NoticeComposer;
use crate::remote::Error;
use crate::remote::background::{jittered, sleep, spawn};
use crate::remote::telemetry::CacheTelemetry;
use crate::remote::transport::{Batch, Op, Pending, Priority, Request, Transport};

/// More than this many are replaced by one invalidation of the whole namespace.
const MOST_UNCONFIRMED: usize = 100_000;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

type RetryTarget = (Arc<str>, Option<usize>);

/// It outlives its cache, for as long as the fleet lives.
pub(super) struct Retries {
    transport: Weak<Transport>,
    namespace: String,
    notices: NoticeComposer,
    telemetry: Arc<CacheTelemetry>,
    backlog: Mutex<Unconfirmed>,
}

#[derive(Default)]
struct Unconfirmed {
    /// Each with the value of `failures` when it last failed.
    requests: HashMap<RetryTarget, (Op, u64)>,
    failures: u64,
    has_task: bool,
}

impl Unconfirmed {
    fn add(&mut self, Request { name, mut op, server }: Request) {
        self.failures += 1;
        let target = (name, server);
        if let (Op::Raise { mark, .. }, Some((Op::Raise { mark: other, .. }, _))) =
            (&mut op, self.requests.get(&target))
            && other > mark
        {
            mark.clone_from(other);
        }
        self.requests.insert(target, (op, self.failures));
    }
}

impl Retries {
    pub fn new(
        transport: &Arc<Transport>,
        namespace: &str,
        notices: NoticeComposer,
        telemetry: Arc<CacheTelemetry>,
    ) -> Arc<Self> {
        let (transport, namespace) = (Arc::downgrade(transport), namespace.to_owned());
        Arc::new(Self { transport, namespace, notices, telemetry, backlog: Mutex::default() })
    }

    /// Sends a change, and retries it if it fails, whether or not the future is polled. `ended` is
    /// told whether it was confirmed.
    pub fn send<F: FnOnce(bool) + Send + 'static>(
        self: &Arc<Self>,
        batch: &mut Batch,
        request: Request,
        ended: F,
    ) -> impl Future<Output = Result<(), Error>> + use<F> {
        // A late write could replace a newer value, so it is retried as an invalidation.
        let op = match &request.op {
            Op::Write { notice, .. } => Op::Invalidate { notice: notice.clone() },
            op => op.clone(),
        };
        let retry = Arc::new(Request { name: request.name.clone(), op, server: request.server });
        let (unanswered, failures_before) = (Arc::downgrade(&retry), self.backlog.lock().failures);
        let retries = self.clone();
        let pending = batch.add_then(request, Priority::Change, move |outcome| {
            let is_confirmed = matches!(outcome, Some(Ok(_)));
            if is_confirmed {
                retries.confirmed(&(retry.name.clone(), retry.server), failures_before);
            } else {
                retries.failed(Request::clone(&retry));
            }
            ended(is_confirmed);
        });
        let retries = self.clone();
        async move {
            let Err(error) = pending.await else { return Ok(()) };
            retries.telemetry.not_confirmed(&error);
            // The watchdog has given up on a call that may never return to run the callback.
            if let Some(retry) = unanswered.upgrade() {
                retries.failed(Request::clone(&retry));
            }
            Err(error)
        }
    }

    /// A confirmed change also settles an earlier one on the same name, if that had failed before
    /// this one was sent.
    fn confirmed(&self, target: &RetryTarget, failures_before: u64) {
        let requests = &mut self.backlog.lock().requests;
        if requests.get(target).is_some_and(|(_, failure)| *failure <= failures_before) {
            requests.remove(target);
            self.telemetry.set_unconfirmed(requests.len());
        }
    }

    fn failed(self: &Arc<Self>, request: Request) {
        let Some(transport) = self.transport.upgrade() else { return };
        let mut backlog = self.backlog.lock();
        backlog.add(request);
        if backlog.requests.len() > MOST_UNCONFIRMED {
            backlog.requests = HashMap::new();
            let all = marks::raise(&transport, &self.namespace, &self.notices, None);
            all.into_iter().for_each(|request| backlog.add(request));
        }
        self.telemetry.set_unconfirmed(backlog.requests.len());
        if !mem::replace(&mut backlog.has_task, true) {
            drop(backlog);
            spawn(self.clone().run());
        }
    }

    async fn run(self: Arc<Self>) {
        let mut pause = FIRST_PAUSE;
        loop {
            sleep(jittered(pause)).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
            let Some(sent) = self.resend() else { return };
            for (target, failure, pending) in sent {
                if pending.await.is_ok() {
                    self.confirmed(&target, failure);
                }
            }
        }
    }

    fn resend(&self) -> Option<Vec<(RetryTarget, u64, Pending)>> {
        // Declared first, so that it is dropped, and sent, after the lock.
        let mut batch = self.transport.upgrade()?.batch();
        let mut backlog = self.backlog.lock();
        backlog.has_task = !backlog.requests.is_empty();
        let send = |(target, (op, failure)): (&RetryTarget, &(Op, u64))| {
            let request = Request { name: target.0.clone(), op: op.clone(), server: target.1 };
            (target.clone(), *failure, batch.add(request, Priority::Change))
        };
        backlog.has_task.then(|| backlog.requests.iter().map(send).collect())
    }
}
