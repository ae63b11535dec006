//! Invalidations that the server did not confirm, sent again until it does.

use std::collections::HashMap;
use std::mem;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::marks;
use super::notices::Sender;
use crate::remote::background::{jittered, sleep, spawn};
use crate::remote::telemetry::CacheTelemetry;
use crate::remote::transport::{Batch, Op, Pending, Priority, Request, Transport};

/// Beyond so many, one invalidation of the whole namespace stands for them all.
const MOST_UNCONFIRMED: usize = 100_000;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

type RetryTarget = (Arc<str>, Option<usize>);

/// It outlives its cache, for as long as the fleet lives.
pub(super) struct Retries {
    transport: Weak<Transport>,
    namespace: String,
    sender: Sender,
    telemetry: Arc<CacheTelemetry>,
    backlog: Mutex<Unconfirmed>,
}

#[derive(Default)]
struct Unconfirmed {
    /// Each with the count of failures up to its own.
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
        sender: Sender,
        telemetry: Arc<CacheTelemetry>,
    ) -> Arc<Self> {
        let (transport, namespace) = (Arc::downgrade(transport), namespace.to_owned());
        Arc::new(Self { transport, namespace, sender, telemetry, backlog: Mutex::default() })
    }

    /// Sends a change, and retries it if it fails. `ended` is told whether it was confirmed.
    pub fn send(
        self: &Arc<Self>,
        batch: &mut Batch,
        request: Request,
        ended: impl FnOnce(bool) + Send + 'static,
    ) -> Pending {
        // A write that landed late could replace a newer value, so it is retried as an invalidation.
        let op = match &request.op {
            Op::Write { notice, .. } => Op::Invalidate { notice: notice.clone() },
            op => op.clone(),
        };
        let retry = Request { name: request.name.clone(), op, server: request.server };
        let (retries, failures_before) = (self.clone(), self.backlog.lock().failures);
        batch.add_then(request, Priority::Change, move |outcome| {
            let is_confirmed = matches!(outcome, Some(Ok(_)));
            if is_confirmed {
                retries.confirmed(&(retry.name, retry.server), failures_before);
            } else {
                retries.failed(retry);
            }
            ended(is_confirmed);
        })
    }

    /// It stands for any on the same name that had failed before it was sent.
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
            let all = marks::raise(&transport, &self.namespace, &self.sender, None);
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
