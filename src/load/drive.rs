//! Moves the keys of a call along until each has its answer, on a thread or a task. A single call
//! is a bulk call of one key, and every step costs in proportion to the keys that it concerns.
//!
//! The leases that a call wins go to its runner before it waits for anybody's load. So no caller
//! waits while it holds a lease, and calls whose keys overlap cannot deadlock.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::future::poll_fn;
use std::mem::take;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use super::call::{Call, Key, Lead, Progress, Target};
use super::key_call::{Action, Answer, Joined, KeyCall};
use super::waits::Wait;
use crate::engine::{Accept, LoadKey};
use crate::runtime::park::{Caller, yield_now};
use crate::runtime::signal::Signal;
use crate::runtime::sync::Mutex;
use crate::runtime::time::Nanos;
use crate::value::error::LoadError;
use crate::value::flight::Flight;

pub(super) type KeyResult<V, E> = Result<Option<V>, LoadError<E>>;

/// A call with its keys.
pub(super) struct Driver<'c, 'k, K, V, Q: ?Sized, E> {
    pub call: Call<'c, K, V>,
    keys: Vec<Key<'k, Q, V, E>>,
    unanswered: usize,
    /// The leases that the runner has yet to take.
    pub leads: Vec<Lead<'c, K, V>>,
    /// Finished when the call is about to wait, to send the batches that it has added to.
    pub before_waiting: Vec<Arc<Signal<()>>>,
    /// Keys that wait, but for which no waker may be set.
    to_poll: Vec<usize>,
    /// Some are out of date.
    timers: BinaryHeap<Reverse<(Nanos, usize)>>,
    /// Only a call of many keys has to be told which are woken.
    woken: Option<Arc<Mutex<Woken>>>,
}

impl<K, V, Q: ?Sized, E> Drop for Driver<'_, '_, K, V, Q, E> {
    fn drop(&mut self) {
        if self.unanswered > 0 && !std::thread::panicking() {
            let unanswered = self.keys.iter_mut().filter(|key| key.answer.is_none());
            unanswered.for_each(|key| self.call.leave(key));
        }
    }
}

#[derive(Default)]
struct Woken {
    keys: Vec<usize>,
    call: Option<Waker>,
}

/// Wakes the call, and says for which key.
struct KeyWaker(Arc<Mutex<Woken>>, usize);

impl Wake for KeyWaker {
    fn wake(self: Arc<Self>) {
        let mut woken = self.0.lock();
        woken.keys.push(self.1);
        let call = woken.call.take();
        drop(woken);
        if let Some(call) = call {
            call.wake();
        }
    }
}

impl<'c, 'k, K, V: Clone, Q, E> Driver<'c, 'k, K, V, Q, E>
where
    Q: LoadKey<K> + ?Sized,
    E: Send + Sync + 'static,
{
    fn new(call: Call<'c, K, V>, keys: Vec<Key<'k, Q, V, E>>) -> Self {
        let (unanswered, woken) = (keys.len(), (keys.len() > 1).then(Arc::default));
        let (leads, before_waiting, to_poll, timers) = Default::default();
        Self { call, keys, unanswered, leads, before_waiting, to_poll, timers, woken }
    }

    /// For a key that has [begun](Call::begin), and has no answer yet.
    #[inline(never)]
    pub fn of_one(
        mut call: Call<'c, K, V>,
        mut key: Key<'k, Q, V, E>,
        progress: Progress<'c, K, V, E>,
    ) -> Self {
        let progress = match progress {
            Progress::Absent => call.advance(&mut key, Action::Claim),
            progress => progress,
        };
        let mut driver = Self::new(call, vec![key]);
        driver.record(0, progress);
        driver
    }

    pub fn of_many(call: Call<'c, K, V>, targets: Vec<Target<'k, Q>>) -> Self {
        let mut driver = Self::new(call, targets.into_iter().map(Key::new).collect());
        for index in 0..driver.keys.len() {
            let progress = driver.call.begin(&mut driver.keys[index], true);
            driver.record(index, progress);
        }
        driver
    }

    fn record(&mut self, index: usize, progress: Progress<'c, K, V, E>) {
        self.keys[index].timer = None;
        match progress {
            Progress::Answered(answer) => self.answer(index, answer),
            Progress::Waits(until) => {
                self.keys[index].timer = Some(until);
                self.timers.push(Reverse((until, index)));
                self.to_poll.push(index);
            }
            Progress::Leads(mut lead, served) => {
                lead.job.owner = index;
                self.leads.push(*lead);
                if let Some(served) = served {
                    self.answer(index, Ok(served));
                }
            }
            Progress::Absent => unreachable!("a driver's claims add the key"),
        }
        if self.leads.is_empty() {
            // Taken for a refresh that another caller has won.
            self.call.permit = None;
        }
    }

    fn answer(&mut self, index: usize, answer: Answer<V, E>) {
        let key = &mut self.keys[index];
        (key.answer, key.state) = (Some(answer), KeyCall::default());
        self.unanswered -= 1;
    }

    /// The caller's timeout has cancelled its own load of this key. `None` if the key has its answer.
    pub fn time_out(&mut self, index: usize) -> Option<LoadError<E>> {
        self.keys[index].answer.is_none().then(|| {
            self.call.leave(&mut self.keys[index]);
            self.call.timed_out()
        })
    }

    /// Answers all of these keys with their old values, or none if one has lost its own.
    pub fn fall_back(&mut self, indices: &[usize]) -> bool {
        let old = indices.iter().map(|&index| self.call.old_value(&self.keys[index].target, true));
        let Some(values) = old.collect::<Option<Vec<_>>>() else { return false };
        indices.iter().zip(values).for_each(|(&index, served)| self.answer(index, Ok(served)));
        true
    }

    /// Answers a key whose load the caller has run.
    pub fn conclude(&mut self, index: usize, result: Answer<V, E>) {
        let answer = match result {
            Ok(_) | Err(LoadError::NotFound) => result,
            Err(error) => self.call.old_value(&self.keys[index].target, true).ok_or(error),
        };
        self.answer(index, answer);
    }

    /// Has a key that has no answer wait for the load that the call has won for it, wherever that
    /// runs. Returns whether it does.
    pub fn follow_own(&mut self, index: usize, flights: Vec<Arc<Flight<V>>>) -> bool {
        let key = &mut self.keys[index];
        if key.answer.is_some() {
            return false;
        }
        let own = &flights[flights.len() - 1];
        // Its loader has not begun, or has ended, and so waits for nothing.
        let wait = Wait::begin(own.id).unwrap_or_default();
        let next_look = self.call.core.engine.next_look(own);
        self.call.join(key, Joined { flights, is_own: true, wait, next_look });
        self.record(index, Progress::Waits(0));
        true
    }

    pub fn key(&self, index: usize) -> &'k Q {
        self.keys[index].target.key
    }

    /// Whether the key will take its old value once the call's soft deadline has passed.
    pub fn may_take_old_value(&self, index: usize) -> bool {
        self.call.options.accept == Accept::Stale && !self.keys[index].state.lacks_old_value
    }

    pub fn is_done(&self) -> bool {
        self.unanswered == 0
    }

    /// Waits until there are leads for the runner. False once every key has its answer instead.
    pub async fn has_leads(&mut self) -> bool {
        let (caller, clock) = (self.call.caller, &self.call.core.services.clock);
        if caller == Caller::Task && !self.before_waiting.is_empty() {
            // Calls that are polled together with this one may add their keys first.
            yield_now().await;
        }
        self.before_waiting.drain(..).for_each(|batch| _ = batch.finish(()));
        while self.leads.is_empty() && !self.is_done() {
            let until = self.timers.peek().map_or(Nanos::MAX, |timer| timer.0.0);
            let mut due = Vec::new();
            if until > clock.exact() {
                if let [key] = &self.keys[..] {
                    key.state.awaited().inspect(|flight| caller.spin_for(&flight.outcome));
                }
                let woken = poll_fn(|context| self.poll(context));
                due = caller.timeout(clock, until, woken).await.unwrap_or_default();
            }
            let now = clock.exact();
            while let Some(&Reverse((at, index))) = self.timers.peek().filter(|it| it.0.0 <= now) {
                self.timers.pop();
                due.extend(Some(index).filter(|_| self.keys[index].timer == Some(at)));
            }
            due.sort_unstable();
            due.dedup();
            for index in due {
                let action = self.call.step(&mut self.keys[index]);
                let progress = self.call.advance(&mut self.keys[index], action);
                self.record(index, progress);
            }
        }
        !self.leads.is_empty()
    }

    /// The keys that a load's end has woken.
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Vec<usize>> {
        let (mut keys, mut waker) = (take(&mut self.to_poll), Some(context.waker().clone()));
        match &self.woken {
            Some(woken) => {
                let mut woken = woken.lock();
                keys.append(&mut woken.keys);
                // The old waker is user code, and is dropped after the lock.
                std::mem::swap(&mut woken.call, &mut waker);
            }
            None => keys = vec![0],
        }
        keys.retain(|&index| {
            let own = self.woken.clone().map(|woken| Arc::new(KeyWaker(woken, index)).into());
            let key = &mut self.keys[index];
            key.timer.is_some() && key.state.is_woken(own.as_ref().unwrap_or(context.waker()))
        });
        if keys.is_empty() { Poll::Pending } else { Poll::Ready(keys) }
    }

    pub fn take_answer(&mut self) -> Answer<V, E> {
        self.keys[0].answer.take().expect("the call is done")
    }

    pub fn into_results(mut self) -> Vec<KeyResult<V, E>> {
        let result = |answer: Answer<V, E>| match answer {
            Err(LoadError::NotFound) => Ok(None),
            answer => answer.map(|served| Some(served.value)),
        };
        take(&mut self.keys).into_iter().filter_map(|key| key.answer).map(result).collect()
    }
}
