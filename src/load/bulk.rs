//! A call for many keys.
//!
//! A round claims its keys, loads those that it won, and only then waits for the rest. No caller
//! waits for another's load while it holds a lease, so batches that overlap cannot deadlock.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::future::poll_fn;
use std::hash::Hash;
use std::mem::take;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};

use super::background::Background;
use super::call::{AcceptedAbsence, Answer, Call, ClaimResult, Runner, Target};
use super::driver::{self, LeasedKey, NotRun};
use super::follow::{Follower, SUCCESSOR_TIMEOUT};
use super::{Core, running};
use crate::engine::{LoadKey, Won};
use crate::runtime::park::Caller;
use crate::runtime::sync::Mutex;
use crate::runtime::time::Nanos;
use crate::value::error::LoadError;
use crate::value::flight::Outcome;
use crate::value::item::Item;

pub(crate) type KeyResult<V, E> = Result<Option<V>, LoadError<E>>;

/// The keys of a call, each of which is to be claimed, is led, is followed or has its answer.
/// Every step costs in proportion to the keys that it concerns.
struct Keys<'k, Q: ?Sized, V, E> {
    keys: Vec<Key<'k, Q, V, E>>,
    to_claim: Vec<usize>,
    unanswered: usize,
    /// When to look at a followed key whose load has not ended. Some are out of date.
    timers: BinaryHeap<Reverse<(Nanos, usize)>>,
    woken: Arc<Mutex<Woken>>,
}

struct Key<'k, Q: ?Sized, V, E> {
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

impl<'k, Q: ?Sized, V: Clone, E: Send + Sync + 'static> Keys<'k, Q, V, E> {
    fn new<K>(call: &Call<'_, K, V>, targets: Vec<Target<'k, Q>>) -> Self
    where
        Q: LoadKey<K>,
    {
        let key = |target| Key {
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

    /// `None` has the key claimed again.
    fn answer(&mut self, index: usize, answer: Option<Answer<V, E>>) {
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
    fn claim<'c, K>(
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

    fn watch<K>(&mut self, call: &mut Call<'_, K, V>, index: usize, follower: Follower<V>) {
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
    async fn follow<K>(&mut self, call: &mut Call<'_, K, V>)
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
        let Key { target, follower: Some(follower), watch: Some((next_look, at)), .. } =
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
        let Key { target, follower: Some(follower), watch: Some((next_look, at)), .. } =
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

    fn into_results(self) -> Vec<KeyResult<V, E>> {
        self.keys.into_iter().filter_map(|key| key.result).collect()
    }
}

impl<'c, K: Hash + Eq, V: Clone> Call<'c, K, V> {
    /// For a loader that the caller runs.
    pub async fn get_or_load_many<Q, E, F, I, T>(
        self,
        targets: Vec<Target<'_, Q>>,
        mut load: impl FnMut(Vec<K>) -> F,
    ) -> Vec<KeyResult<V, E>>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
        F: Future<Output = Result<I, E>>,
        I: IntoIterator<Item = (K, T)>,
        T: Into<Item<V>>,
    {
        let (core, mut call) = (self.core, self.plain(AcceptedAbsence::Any));
        call.runner = Runner::BulkCaller;
        let mut keys = Keys::new(&call, targets);
        while keys.unanswered > 0 {
            let mut leased = Vec::new();
            call.round_id = running::new_id();
            keys.claim(&mut call, |keys, call, index, won| {
                let target = &mut keys.keys[index].target;
                call.count(target, None);
                leased.push(LeasedKey::of(core, target, won, index));
            });
            if let Some(leased) = call.clear_to_load(&mut keys, leased).await {
                call.load_many(&mut keys, leased, &mut load).await;
            }
            call.permit = None;
            keys.follow(&mut call).await;
        }
        keys.into_results()
    }

    /// The leases whose keys have no obstacle. The others are given up for this round, unless
    /// there is nothing else to do but wait for one of them.
    async fn clear_to_load<Q, E>(
        &mut self,
        keys: &mut Keys<'_, Q, V, E>,
        mut leased: Vec<LeasedKey<K, V, &'c Core<K, V>, usize>>,
    ) -> Option<Vec<LeasedKey<K, V, &'c Core<K, V>, usize>>>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        let is_nested = self.is_nested;
        let mut held: Vec<_> = leased
            .extract_if(.., |one| driver::obstacle(&one.holder, is_nested).is_some())
            .collect();
        let mut stopped = Vec::new();
        // A key that has a value to take is served by its next claim.
        let may_wait = leased.is_empty() && held.iter().all(|one| one.servable_as.is_none());
        if let (true, Some(first)) = (may_wait, held.first()) {
            self.permit = None;
            let rules = self.wait_rules(&first.holder);
            self.has_consulted &= !rules.takes_old;
            held.iter().for_each(|one| one.holder.hold_until(rules.until));
            match driver::wait_for_key(&first.holder, rules).await {
                Err(NotRun::Late) => {
                    stopped.extend(held.drain(..).map(|one| one.stop(NotRun::Late)))
                }
                _ => {
                    for one in held
                        .extract_if(.., |one| driver::obstacle(&one.holder, is_nested).is_none())
                    {
                        match self.hand_over(&one.holder) {
                            Some(follower) => {
                                one.holder.release(Outcome::Abandoned);
                                keys.watch(self, one.owner, follower);
                            }
                            None => leased.push(one),
                        }
                    }
                }
            }
        }
        for one in held {
            one.holder.release(Outcome::Abandoned);
            stopped.push((one.owner, NotRun::LookAgain));
        }
        self.answer_stopped(keys, stopped);
        (!leased.is_empty()).then_some(leased)
    }

    fn answer_stopped<Q, E>(
        &mut self,
        keys: &mut Keys<'_, Q, V, E>,
        stopped: Vec<(usize, NotRun<V>)>,
    ) where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        for (index, why) in stopped {
            let answer = self.answer_without_loading(&keys.keys[index].target, why);
            keys.answer(index, answer);
        }
    }

    async fn load_many<Q, E, F, I, T>(
        &mut self,
        keys: &mut Keys<'_, Q, V, E>,
        leased: Vec<LeasedKey<K, V, &'c Core<K, V>, usize>>,
        load: &mut impl FnMut(Vec<K>) -> F,
    ) where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
        F: Future<Output = Result<I, E>>,
        I: IntoIterator<Item = (K, T)>,
        T: Into<Item<V>>,
    {
        // A soft timeout gives the leases up only if each key has an old value to take.
        let neediest = leased
            .iter()
            .min_by_key(|one| one.holder.flight().history.life.map(|life| life.gone_at));
        let (core, mut rules) =
            (self.core, self.wait_rules(&neediest.expect("there is a key to load").holder));
        let (now, mut lives) =
            (core.clock.now(), leased.iter().filter_map(|one| one.holder.flight().history.life));
        rules.goes_first = lives.any(|life| life.may_revalidate(now));
        let (mut run, stopped) = driver::start(&core, leased, self.permit.take(), rules).await;
        self.answer_stopped(keys, stopped);
        if run.leased.is_empty() {
            return;
        }
        let claimed =
            run.leased.iter().map(|one| keys.keys[one.owner].target.key.to_key()).collect();
        let (scope, deadline) = (run.scope(), self.loader_deadline());
        let loader = scope.run(async {
            let rows = load(claimed).await?;
            Ok(in_order(rows, run.leased.iter().map(|one| &one.key)))
        });
        let results = match Caller::Task.timeout(&core.clock, deadline, loader).await {
            Some(result) => {
                let (results, panic) = run.end_leases(result).await;
                if let Some(panic) = panic {
                    resume_unwind(panic);
                }
                results
            }
            None => {
                let results =
                    run.leased.iter().map(|one| (one.owner, Err(self.timed_out()))).collect();
                drop(run);
                results
            }
        };
        for (index, result) in results {
            let answer = self.answer_with(&keys.keys[index].target, result);
            keys.answer(index, Some(answer));
        }
    }
}

/// The item for each of `keys`, which are distinct. Rows for other keys are dropped.
pub(crate) fn in_order<'k, K: Hash + Eq + 'k, V, T: Into<Item<V>>>(
    rows: impl IntoIterator<Item = (K, T)>,
    keys: impl Iterator<Item = &'k K>,
) -> Vec<Option<Item<V>>> {
    let mut rows: HashMap<K, T> = rows.into_iter().collect();
    keys.map(|key| rows.remove(key).map(Into::into)).collect()
}

impl<K, V> Call<'_, K, V>
where
    K: Eq + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    /// For loads that run in the background.
    pub async fn get_many_in_background<Q, E>(
        mut self,
        targets: Vec<Target<'_, Q>>,
        background: &impl Background<K, V, E>,
    ) -> Vec<KeyResult<V, E>>
    where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        (self.runner, self.absence) = (Runner::of(background), AcceptedAbsence::Any);
        let mut keys = Keys::new(&self, targets);
        while keys.unanswered > 0 {
            keys.claim(&mut self, |keys, call, index, won| {
                match call.send_to_background(&mut keys.keys[index].target, won, background) {
                    Ok(follower) => keys.watch(call, index, follower),
                    Err(answer) => keys.answer(index, Some(answer)),
                }
            });
            self.permit = None;
            keys.follow(&mut self).await;
        }
        keys.into_results()
    }
}
