//! A call for many keys.
//!
//! A round claims its keys, loads those that it won, and only then waits for the rest. No caller
//! waits for another's load while it holds a lease, so batches that overlap cannot deadlock.

use std::collections::HashMap;
use std::hash::Hash;
use std::panic::resume_unwind;

use super::background::Background;
use super::bulk_keys::{BulkKeys, KeyResult};
use super::call::{AcceptedAbsence, Call, Runner, Target};
use super::driver::{self, LeasedKey, NotRun};
use super::{Core, running};
use crate::engine::LoadKey;
use crate::runtime::park::Caller;
use crate::value::flight::Outcome;
use crate::value::item::Item;

/// A leased key, with its index among the call's keys.
type IndexedKey<'c, K, V> = LeasedKey<K, V, &'c Core<K, V>, usize>;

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
        let mut keys = BulkKeys::new(&call, targets);
        while !keys.are_answered() {
            let mut leased = Vec::new();
            call.round_id = running::new_id();
            keys.claim(&mut call, |keys, call, index, won| {
                let target = keys.target(index);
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
        keys: &mut BulkKeys<'_, Q, V, E>,
        mut leased: Vec<IndexedKey<'c, K, V>>,
    ) -> Option<Vec<IndexedKey<'c, K, V>>>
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
        keys: &mut BulkKeys<'_, Q, V, E>,
        stopped: Vec<(usize, NotRun<V>)>,
    ) where
        Q: LoadKey<K> + ?Sized,
        E: Send + Sync + 'static,
    {
        for (index, why) in stopped {
            let answer = self.answer_without_loading(keys.target(index), why);
            keys.answer(index, answer);
        }
    }

    async fn load_many<Q, E, F, I, T>(
        &mut self,
        keys: &mut BulkKeys<'_, Q, V, E>,
        leased: Vec<IndexedKey<'c, K, V>>,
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
        let claimed = run.leased.iter().map(|one| keys.target(one.owner).key.to_key()).collect();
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
            let answer = self.answer_with(keys.target(index), result);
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
        let mut keys = BulkKeys::new(&self, targets);
        while !keys.are_answered() {
            keys.claim(&mut self, |keys, call, index, won| {
                match call.send_to_background(keys.target(index), won, background) {
                    Some(Ok(follower)) => keys.watch(call, index, follower),
                    Some(Err(answer)) => keys.answer(index, Some(answer)),
                    None => keys.answer(index, None),
                }
            });
            self.permit = None;
            keys.follow(&mut self).await;
        }
        keys.into_results()
    }
}
