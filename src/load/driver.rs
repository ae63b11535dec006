//! The steps of one loader's run, for one key or many, in its caller or in the background.
//!
//! [`start`] waits for whatever holds the loader up: the key's pause and earlier loaders, the cap,
//! and other processes. A [`LoaderScope`] runs the loader, and [`LoaderRun::end_leases`] follows.

use std::any::Any;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;
use std::thread;

use super::consult::{self, SharedLeaseSlot};
use super::holder::Holder;
use super::limiter::Permit;
use super::{Host, Services, Target, running};
use crate::engine::counters::Count;
use crate::engine::{LoadKey, Obstacle, Won};
use crate::observe::LoadSpan;
use crate::runtime::park::{Caller, any_of, unless};
use crate::runtime::time::Nanos;
use crate::value::error::LoadError;
use crate::value::flight::{Fault, Outcome};
use crate::value::item::{Item, Previous, Source};

pub(super) type Panic = Box<dyn Any + Send>;

/// One key that a loader is to load. `T` is whatever its leader needs at the end.
pub(super) struct LeasedKey<K, V, H: Host<K, V>, T> {
    pub holder: Holder<K, V, H>,
    pub key: K,
    pub previous: Option<Previous<V>>,
    /// `Some` if its leader could take the old value instead.
    pub servable_as: Option<Source>,
    pub shared_lease: SharedLeaseSlot,
    pub owner: T,
}

/// How a leader waits for its loader to begin.
#[derive(Clone, Copy)]
pub(super) struct WaitRules {
    pub caller: Caller,
    pub until: Nanos,
    /// When to give up even a request to the shared tier that is under way.
    pub cut_off: Nanos,
    /// It is a loader's own load, and uses that loader's permit.
    pub is_nested: bool,
    pub always_queues: bool,
    /// Other callers are taking the key's old value, and count on this load to replace it in time.
    pub goes_first: bool,
    /// True for a call's first lease only: a cache that does not keep an old shared value would loop.
    pub takes_old: bool,
}

/// Why a key's loader did not run. Its lease has ended.
pub(super) enum NotRun<V> {
    /// The shared tier had the value.
    Taken(V),
    /// Storing that value panicked.
    Panicked(Panic),
    LookAgain,
    Late,
    Overloaded,
}

/// Keys whose loader may begin.
pub(super) struct LoaderRun<'c, K, V, H: Host<K, V>, T> {
    /// First, so that an abandoned load's successor finds its permit free.
    permit: Option<Permit<'c>>,
    pub leased: Vec<LeasedKey<K, V, H, T>>,
}

impl<K, V, H: Host<K, V>, T> LeasedKey<K, V, H, T> {
    pub fn new(
        holder: Holder<K, V, H>,
        key: K,
        previous: Option<Previous<V>>,
        servable_as: Option<Source>,
        owner: T,
    ) -> Self {
        Self { holder, key, previous, servable_as, shared_lease: SharedLeaseSlot::default(), owner }
    }

    pub fn of<Q: LoadKey<K> + ?Sized>(
        host: H,
        target: &Target<'_, Q>,
        won: Won<V>,
        owner: T,
    ) -> Self {
        // The holder first, so that a panic in making the key ends the lease.
        let holder = Holder::new(host, target.hash, won.flight);
        Self::new(holder, target.key.to_key(), won.previous, won.servable_as, owner)
    }

    /// Ends the lease before its loader has run.
    pub fn stop(self, why: NotRun<V>) -> (T, NotRun<V>) {
        self.holder.release(match why {
            NotRun::Overloaded => Outcome::Overloaded,
            // The waiters may have more time, and the one with most goes on.
            NotRun::Late => Outcome::Abandoned,
            _ => Outcome::Superseded,
        });
        (self.owner, why)
    }
}

/// Why a key's loader may not begin yet, whatever the cap says.
pub(super) fn obstacle<K, V, H: Host<K, V>>(
    holder: &Holder<K, V, H>,
    is_nested: bool,
) -> Option<Obstacle> {
    let (lease, services) = (&holder.lease, holder.lease.host.services());
    let pause_end = lease.flight.history.retries.as_ref().map_or(0, |s| s.abandonments.until);
    if pause_end > 0 && services.clock.exact() < pause_end {
        return Some(Obstacle::Loaders { ends: Vec::new(), until: pause_end });
    }
    let permits = services.permits_per_key(is_nested);
    lease.host.engine(|engine| engine.obstacle(lease.hash, Some(&lease.flight), permits))?
}

/// Counts a load among the queued ones while it lives.
struct CountedAsQueued<'a>(&'a AtomicU64);

impl Drop for CountedAsQueued<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Waits until the key has no [`obstacle`].
pub(super) async fn wait_for_key<K, V, H: Host<K, V>>(
    holder: &Holder<K, V, H>,
    rules: WaitRules,
) -> Result<(), NotRun<V>> {
    let Services { clock, held_loads, .. } = holder.lease.host.services();
    let (outcome, mut held) = (&holder.flight().outcome, None);
    while let Some(obstacle) = obstacle(holder, rules.is_nested) {
        let (Obstacle::Loaders { ends, until }, true) = (obstacle, outcome.join()) else {
            return Err(NotRun::LookAgain);
        };
        if clock.exact() >= rules.until {
            return Err(NotRun::Late);
        }
        holder.hold_until(rules.until);
        held.get_or_insert_with(|| {
            held_loads.fetch_add(1, Ordering::Relaxed);
            CountedAsQueued(held_loads)
        });
        let change = unless(outcome.finished(), any_of(&ends));
        rules.caller.timeout(clock, until.min(rules.until), change).await;
    }
    Ok(())
}

/// Takes a permit, or a position in its queue. The error means that the queue is full.
pub(super) fn enter<'c, K: 'c, V: 'c, H: Host<K, V>>(
    host: &'c H,
    rules: WaitRules,
) -> Result<Option<Permit<'c>>, ()> {
    let services = host.services();
    let Some(limiter) = services.limiter.as_ref().filter(|_| !rules.is_nested) else {
        return Ok(None);
    };
    limiter.enter(rules.always_queues, rules.goes_first).map(Some).ok_or_else(|| {
        host.engine(|engine| engine.counters.bump(Count::Overloads));
        services.tracer.overloaded();
    })
}

/// Brings leases whose keys have no obstacle to the point where their loader begins, or ends
/// them. Returns the run, which may have no keys, and what became of the others.
pub(super) async fn start<'c, K: 'c, V: Clone + 'c, H: Host<K, V>, T>(
    host: &'c H,
    mut leased: Vec<LeasedKey<K, V, H, T>>,
    permit: Option<Permit<'c>>,
    rules: WaitRules,
) -> (LoaderRun<'c, K, V, H, T>, Vec<(T, NotRun<V>)>) {
    let (services, mut not_run) = (host.services(), Vec::new());
    let permit = match permit {
        None if !leased.is_empty() => {
            leased.iter().for_each(|one| one.holder.hold_until(rules.until));
            enter(host, rules)
        }
        given => Ok(given),
    };
    let Ok(permit) = permit else {
        not_run.extend(leased.drain(..).map(|one| one.stop(NotRun::Overloaded)));
        return (LoaderRun { permit: None, leased }, not_run);
    };
    let mut run = LoaderRun { permit, leased };
    if let Some(turn) =
        run.permit.as_ref().and_then(Permit::turn).filter(|turn| turn.result().is_none())
    {
        // What other processes have loaded needs no permit.
        consult::read(services, &mut run.leased, rules, &mut not_run).await;
        let has_turn = match &run.leased[..] {
            [] => false,
            // A lone lease that is revoked while it queues need not wait for its turn to learn that.
            [one] if one.holder.flight().outcome.join() => {
                let turn = unless(one.holder.flight().outcome.finished(), turn.finished());
                rules.caller.timeout(&services.clock, rules.until, turn).await.is_some()
            }
            [_] => true,
            _ => rules.caller.wait(turn, &services.clock, rules.until).await.is_some(),
        };
        if !has_turn {
            not_run.extend(run.leased.drain(..).map(|one| one.stop(NotRun::Late)));
        }
    }
    // A background load whose callers have all left gives its permit to those who still wait.
    if run.permit.as_ref().is_some_and(Permit::is_in_demand) {
        let is_deserted = |one: &mut LeasedKey<K, V, H, T>| {
            one.holder.lease.is_background && one.holder.flight().succession.is_deserted()
        };
        not_run
            .extend(run.leased.extract_if(.., is_deserted).map(|one| one.stop(NotRun::LookAgain)));
    }
    consult::claim(services, &mut run.leased, rules, &mut not_run).await;
    let is_revoked =
        |one: &mut LeasedKey<K, V, H, T>| !one.holder.leave_queue(one.shared_lease.longest_hold());
    not_run.extend(run.leased.extract_if(.., is_revoked).map(|one| one.stop(NotRun::LookAgain)));
    run.leased.iter_mut().for_each(|one| one.holder.begin());
    if run.leased.is_empty() {
        run.permit = None;
    }
    (run, not_run)
}

impl<K: Eq, V: Clone, H: Host<K, V>, T> LoaderRun<'_, K, V, H, T> {
    /// Prepares to run the loader. A run in its caller gets one span for all its keys.
    pub fn scope(&mut self) -> LoaderScope {
        let first = &self.leased[0].holder.lease;
        let (services, is_background) = (first.host.services(), first.is_background);
        let span = if is_background {
            first.span.clone()
        } else {
            services.tracer.span(self.leased.len())
        };
        let mut ids: Vec<_> = self.leased.iter().map(|one| one.holder.flight().id).collect();
        ids.dedup();
        let scope = LoaderScope { cache: services.address(), ids, span };
        if !is_background {
            self.leased.iter_mut().for_each(|one| one.holder.lease.span = scope.span.clone());
        }
        if let Some(permit) = &mut self.permit {
            permit.is_running = true;
        }
        scope
    }

    /// Frees the run's permit, and lets its keys' next loaders begin.
    pub fn loader_returned(&mut self) {
        if let Some(mut permit) = self.permit.take() {
            permit.is_running = false;
        }
        self.leased.iter_mut().for_each(|one| _ = one.holder.loader_returned());
    }

    /// Ends each lease with its item, or all with the error or the panic. An item of `None` was
    /// left out by a caller's bulk loader. Returns each key's result, and a panic to resume.
    pub async fn end_leases<E: Send + Sync + 'static>(
        mut self,
        result: thread::Result<Result<Vec<Option<Item<V>>>, E>>,
    ) -> (Vec<(T, Result<V, LoadError<E>>)>, Option<Panic>) {
        self.loader_returned();
        let (mut items, error, mut panic) = match result {
            Ok(Ok(items)) => (items, None, None),
            Ok(Err(error)) => (Vec::new(), Some(Arc::new(error)), None),
            Err(panic) => (Vec::new(), None, Some(panic)),
        };
        consult::report(&self.leased, &mut items).await;
        let mut items = items.into_iter();
        let end_one = |LeasedKey { holder, key, owner, .. }: LeasedKey<K, V, H, T>| {
            let result = match (items.next(), &error) {
                (Some(item), _) => {
                    match catch_unwind(AssertUnwindSafe(|| complete(holder, || key, item))) {
                        Ok(value) => value.ok_or(LoadError::NotFound),
                        Err(own) => {
                            panic.get_or_insert(own);
                            Err(LoadError::Panicked)
                        }
                    }
                }
                (None, Some(error)) => {
                    holder.fail_for(|| key, Fault::Error(error.clone()));
                    Err(LoadError::Failed(error.clone()))
                }
                // A cache's own loader would panic again, but the next caller brings another.
                (None, None) => {
                    let backs_off = holder.lease.is_background;
                    holder.fail(Fault::Panicked, backs_off);
                    Err(LoadError::Panicked)
                }
            };
            (owner, result)
        };
        (self.leased.into_iter().map(end_one).collect(), panic)
    }
}

/// Ends a lease with what its loader brought, and returns the value if there is one.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) fn complete<K, V: Clone, H: Host<K, V>>(
    holder: Holder<K, V, H>,
    key: impl FnOnce() -> K,
    item: Option<Item<V>>,
) -> Option<V> {
    let outcome = match item.map(Item::into_parts) {
        Some((Some(value), overrides, mode)) => {
            return Some(holder.complete(key, value, overrides, mode).0);
        }
        Some((None, ..)) => Outcome::Absent,
        None => Outcome::Omitted,
    };
    holder.complete_without_value(outcome);
    None
}

/// What a loader runs inside of.
pub(super) struct LoaderScope {
    cache: usize,
    ids: Vec<u64>,
    span: LoadSpan,
}

impl LoaderScope {
    /// Polls `loader` inside, and catches its panic. It is not polled again after that.
    pub async fn run<F: Future>(self, loader: F) -> thread::Result<F::Output> {
        let mut loader = pin!(loader);
        poll_fn(|context| {
            let poll = || self.span.in_scope(|| loader.as_mut().poll(context));
            running::inside(self.cache, &self.ids, poll)
                .map_or_else(|panic| Poll::Ready(Err(panic)), |polled| polled.map(Ok))
        })
        .await
    }
}
