//! The requests that wait for one server, and the order in which they go out.

use std::collections::{HashMap, VecDeque};
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use futures_channel::oneshot;
use parking_lot::Mutex;

use super::request::{MAX_MOVES, Op, Request, RequestResult};
use crate::runtime::util::contain_panic;

/// A larger value goes alone, so that a server that hangs up on it fails no other request.
pub(in crate::remote) const BATCH_BYTES: usize = 1 << 20;

/// Most urgent first, so that work in progress goes before new work.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(in crate::remote) enum Priority {
    Renewal,
    /// Ends a load or changes a value.
    Change,
    /// A later step of a call. From here on the caller has a fallback, so an open breaker refuses
    /// the request, and it is dropped if nobody waits for it.
    FollowUp,
    New,
}

/// Runs when the request has ended, before its waiters are told. It is given `None` if the request
/// was never sent, and is dropped without running if an optional request is abandoned.
pub(super) type Callback = Box<dyn FnOnce(Option<&RequestResult>) + Send>;

type MergeKey = (Arc<str>, Option<(Duration, bool)>);

pub(super) struct QueuedRequest {
    pub request: Request,
    pub priority: Priority,
    pub created: Instant,
    moves: AtomicU32,
    waiters: Mutex<Vec<oneshot::Sender<RequestResult>>>,
    callback: Mutex<Option<Callback>>,
}

impl QueuedRequest {
    pub fn new(
        request: Request,
        priority: Priority,
        waiter: oneshot::Sender<RequestResult>,
        callback: Option<Callback>,
    ) -> Arc<Self> {
        let (waiters, callback) = (Mutex::new(vec![waiter]), Mutex::new(callback));
        let (created, moves) = (Instant::now(), AtomicU32::new(0));
        Arc::new(Self { request, priority, created, moves, waiters, callback })
    }

    pub fn is_optional(&self) -> bool {
        self.priority >= Priority::FollowUp
    }

    pub fn is_abandoned(&self) -> bool {
        self.is_optional() && self.waiters.lock().iter().all(oneshot::Sender::is_canceled)
    }

    pub fn may_move(&self) -> bool {
        // Relaxed: a job passes between threads only through a queue's lock.
        self.moves.fetch_add(1, Ordering::Relaxed) < MAX_MOVES
    }

    /// Many calls read the same record, so such reads are merged while they wait.
    fn merge_key(&self) -> Option<MergeKey> {
        let terms = match self.request.op {
            _ if self.priority != Priority::FollowUp => return None,
            Op::Get => None,
            Op::Ensure { keep, extends, .. } => Some((keep, extends)),
            _ => return None,
        };
        Some((self.request.name.clone(), terms))
    }

    /// Like [`tell_waiters`](Self::tell_waiters), it runs foreign code: hold no lock.
    pub fn finish(&self, outcome: RequestResult, was_sent: bool) {
        let callback = self.callback.lock().take();
        if let Some(callback) = callback {
            contain_panic(|| callback(was_sent.then_some(&outcome)));
        }
        self.tell_waiters(outcome);
    }

    pub fn tell_waiters(&self, outcome: RequestResult) {
        let waiters = mem::take(&mut *self.waiters.lock());
        let outcomes = std::iter::repeat_n(outcome, waiters.len());
        for (waiter, outcome) in waiters.into_iter().zip(outcomes) {
            contain_panic(|| drop(waiter.send(outcome)));
        }
    }
}

#[derive(Default)]
pub(super) struct RequestQueue {
    by_priority: [VecDeque<Arc<QueuedRequest>>; 4],
    mergeable: HashMap<MergeKey, Arc<QueuedRequest>>,
    batches_taken: u32,
}

impl RequestQueue {
    pub fn push(&mut self, job: Arc<QueuedRequest>) {
        if let Some(key) = job.merge_key() {
            if let Some(earlier) = self.mergeable.get(&key) {
                return earlier.waiters.lock().append(&mut job.waiters.lock());
            }
            self.mergeable.insert(key, job.clone());
        }
        self.by_priority[job.priority as usize].push_back(job);
    }

    /// The number of jobs that are at least as urgent as `least`.
    pub fn len(&self, least: Priority) -> usize {
        self.by_priority[..=least as usize].iter().map(VecDeque::len).sum()
    }

    /// Takes up to `most` jobs that are at least as urgent as `least`.
    pub fn take(&mut self, most: usize, least: Priority) -> Vec<Arc<QueuedRequest>> {
        // Every 4th batch starts one priority lower and every 16th two, or a store that can only
        // just keep its leases renewed would never get to anything else.
        self.batches_taken = self.batches_taken.wrapping_add(1);
        let first = (self.batches_taken.trailing_zeros() as usize / 2).min(2);
        let priorities = least as usize + 1;
        let (mut batch, mut bytes) = (Vec::new(), 0);
        for priority in (first..first + priorities).map(|turn| turn % priorities) {
            let jobs = &mut self.by_priority[priority];
            while let Some(job) = jobs.front() {
                bytes += job.request.bytes();
                if !batch.is_empty() && (batch.len() == most || bytes > BATCH_BYTES) {
                    return batch;
                }
                if let Some(key) = job.merge_key() {
                    self.mergeable.remove(&key);
                }
                batch.extend(jobs.pop_front());
            }
        }
        batch
    }

    pub fn take_all(&mut self) -> Vec<Arc<QueuedRequest>> {
        mem::take(self).by_priority.into_iter().flatten().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn push(queue: &mut RequestQueue, name: &str, priority: Priority, op: Op) {
        queue.push(QueuedRequest::new(
            Request::new(&name.into(), op),
            priority,
            oneshot::channel().0,
            None,
        ));
    }

    fn take(queue: &mut RequestQueue, most: usize) -> String {
        queue.take(most, Priority::New).iter().map(|job| &*job.request.name).collect()
    }

    #[test]
    fn work_in_progress_goes_first_but_starves_nothing() {
        let mut queue = RequestQueue::default();
        push(&mut queue, "n", Priority::New, Op::Get);
        push(&mut queue, "c", Priority::Change, Op::Get);
        (0..7).for_each(|_| push(&mut queue, "r", Priority::Renewal, Op::Get));
        assert_eq!((0..9).map(|_| take(&mut queue, 1)).collect::<String>(), "rrrcrrrnr");
    }

    #[test]
    fn reads_of_a_record_merge_only_until_one_is_sent() {
        let mut queue = RequestQueue::default();
        for _ in 0..2 {
            (0..3).for_each(|_| push(&mut queue, "m", Priority::FollowUp, Op::Get));
            let batch = queue.take(10, Priority::New);
            assert_eq!((batch.len(), batch[0].waiters.lock().len()), (1, 3));
        }
    }

    #[test]
    fn a_huge_value_goes_alone() {
        let mut queue = RequestQueue::default();
        for (name, size) in [("a", 1), ("b", 1), ("H", BATCH_BYTES + 1), ("c", 0)] {
            let (value, keep) = (vec![0; size], Duration::MAX);
            let op = Op::Publish { owner: 1, value, keep, witness: Vec::new() };
            push(&mut queue, name, Priority::Change, op);
        }
        assert_eq!([(); 3].map(|()| take(&mut queue, 10)), ["ab", "H", "c"]);
    }
}
