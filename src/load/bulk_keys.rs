//! Where each key of a bulk call stands, and following many loads at once.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::future::poll_fn;
use std::mem::take;
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};

use super::call::{Answer, Call, ClaimResult, Target};
use super::follow::{Follower, SUCCESSOR_TIMEOUT};
use crate::engine::{LoadKey, Won};
use crate::runtime::sync::Mutex;
use crate::runtime::time::Nanos;
use crate::value::error::LoadError;

pub(crate) type KeyResult<V, E> = Result<Option<V>, LoadError<E>>;

/// The keys of a call, each of which is to be claimed, is led, is followed or has its answer.
/// Every step costs in proportion to the keys that it concerns.
pub(super) struct BulkKeys<'k, Q: ?Sized, V, E> {
    keys: Vec<BulkKey<'k, Q, V, E>>,
    to_claim: Vec<usize>,
    unanswered: usize,
    /// When to look at a followed key whose load has not ended. Some are out of date.
    timers: BinaryHeap<Reverse<(Nanos, usize)>>,
    woken: Arc<Mutex<Woken>>,
}

struct BulkKey<'k, Q: ?Sized, V, E> {
    target: Target<'k, Q>,
    result: Option<KeyResult<V, E>>,
    /// Kept until the key has been claimed again.
    follower: Option<Follower<V>>,
    /// While it is followed: the lease's end as last seen, and the time of its timer.
    watch: Option<(Nanos, Nanos)>,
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

impl<'k, Q: ?Sized, V: Clone, E: Send + Sync + 'static> BulkKeys<'k, Q, V, E> {
    pub(super) fn new<K>(call: &Call<'_, K, V>, targets: Vec<Target<'k, Q>>) -> Self
    where
        Q: LoadKey<K>,
    {
        let key = |target| BulkKey {
            result: call.prepare(&target).err().map(Err),
            target,
            follower: None,
            watch: None,
        };
        let keys: Vec<_> = targets.into_iter().map(key).collect();
        let to_claim: Vec<_> =
            (0..keys.len()).filter(|&index| keys[index].result.is_none()).collect();
        Self {
            keys,
            unanswered: to_claim.len(),
            to_claim,
            timers: BinaryHeap::new(),
            woken: Arc::default(),
        }
    }

    pub(super) fn are_answered(&self) -> bool {
        self.unanswered == 0
    }

    pub(super) fn target(&mut self, index: usize) -> &mut Target<'k, Q> {
        &mut self.keys[index].target
    }

    /// `None` has the key claimed again.
    pub(super) fn answer(&mut self, index: usize, answer: Option<Answer<V, E>>) {
        let key = &mut self.keys[index];
        key.watch = None;
        key.result = Some(match answer {
            None => return self.to_claim.push(index),
            Some(Ok(served)) => Ok(Some(served.value)),
            Some(Err(LoadError::NotFound)) => Ok(None),
            Some(Err(error)) => Err(error),
        });
        key.follower = None;
        self.unanswered -= 1;
    }

    /// Claims the keys that need it, and gives `lead` those that it wins.
    pub(super) fn claim<'c, K>(
        &mut self,
        call: &mut Call<'c, K, V>,
        mut lead: impl FnMut(&mut Self, &mut Call<'c, K, V>, usize, Won<V>),
    ) where
        Q: LoadKey<K>,
    {
        let mut indices = take(&mut self.to_claim);
        indices.sort_unstable();
        for index in indices {
            let step = call.claim(&mut self.keys[index].target);
            if let Some(follower) = self.keys[index].follower.take() {
                follower.moved_on();
            }
            match step {
                ClaimResult::Done(answer) => self.answer(index, Some(answer)),
                ClaimResult::Follow(follower) => self.watch(call, index, follower),
                ClaimResult::Lead(won) => lead(self, call, index, won),
            }
        }
    }

    pub(super) fn watch<K>(
        &mut self,
        call: &mut Call<'_, K, V>,
        index: usize,
        follower: Follower<V>,
    ) {
        let next_look = call.next_look(&follower);
        let now = call.core.clock.exact();
        let soft_deadline = call.soft_deadline().map_or(Nanos::MAX, |soft| soft.max(now));
        self.keys[index].follower = Some(follower);
        self.set_timer(index, next_look, call.deadline().min(next_look).min(soft_deadline));
        self.woken.lock().keys.push(index);
    }

    fn set_timer(&mut self, index: usize, next_look: Nanos, at: Nanos) {
        self.keys[index].watch = Some((next_look, at));
        self.timers.push(Reverse((at, index)));
    }

    /// Waits until every key has its answer, or one has to be claimed again.
    pub(super) async fn follow<K>(&mut self, call: &mut Call<'_, K, V>)
    where
        Q: LoadKey<K>,
    {
        let clock = &call.core.engine.clock;
        loop {
            let woken = take(&mut self.woken.lock().keys);
            woken.into_iter().for_each(|index| self.look_at(call, index));
            let now = clock.exact();
            while let Some(&Reverse((at, index))) =
                self.timers.peek().filter(|timer| timer.0.0 <= now)
            {
                self.timers.pop();
                self.time_is_up(call, index, at);
            }
            if self.unanswered == 0 || !self.to_claim.is_empty() {
                return;
            }
            let any_woken = poll_fn(|context| {
                let mut waker = Some(context.waker().clone());
                let mut woken = self.woken.lock();
                std::mem::swap(&mut woken.call, &mut waker);
                if woken.keys.is_empty() { Poll::Pending } else { Poll::Ready(()) }
            });
            let until = self.timers.peek().map_or(Nanos::MAX, |timer| timer.0.0);
            call.caller.timeout(clock, until, any_woken).await;
        }
    }

    fn look_at<K>(&mut self, call: &mut Call<'_, K, V>, index: usize)
    where
        Q: LoadKey<K>,
    {
        let BulkKey { target, follower: Some(follower), watch: Some((next_look, at)), .. } =
            &mut self.keys[index]
        else {
            return;
        };
        let (next_look, at) = (*next_look, *at);
        let waker = Waker::from(Arc::new(KeyWaker(self.woken.clone(), index)));
        if !follower.has_outcome(&waker) {
            return;
        }
        if follower.has_turn(&waker) {
            let answer = call.conclude(target, follower, next_look);
            self.answer(index, answer);
        } else {
            self.set_timer(index, next_look, at.min(call.core.clock.exact() + SUCCESSOR_TIMEOUT));
        }
    }

    fn time_is_up<K>(&mut self, call: &mut Call<'_, K, V>, index: usize, timer: Nanos)
    where
        Q: LoadKey<K>,
    {
        let BulkKey { target, follower: Some(follower), watch: Some((next_look, at)), .. } =
            &self.keys[index]
        else {
            return;
        };
        let (next_look, until) = (*next_look, call.deadline().min(*next_look));
        if *at != timer {
            return;
        }
        if timer >= until || follower.flight.outcome.result().is_some() {
            return match call.conclude(target, follower, next_look) {
                None if call.waits_out(follower) => {
                    self.set_timer(index, Nanos::MAX, call.deadline())
                }
                answer => self.answer(index, answer),
            };
        }
        // Only the soft timeout has passed.
        match call.old_value(target) {
            Some(served) => self.answer(index, Some(Ok(served))),
            None => self.set_timer(index, next_look, until),
        }
    }

    pub(super) fn into_results(self) -> Vec<KeyResult<V, E>> {
        self.keys.into_iter().filter_map(|key| key.result).collect()
    }
}
