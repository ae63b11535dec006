//! One key that a loader is to load, from its claim to its end.

use super::host::{Core, Detached, Host};
use super::lease::{Ending, LeaseGuard};
use super::tier::SharedLease;
use crate::engine::Obstacle;
use crate::runtime::park::Caller;
use crate::runtime::time::Nanos;
use crate::value::history::Streak;
use crate::value::item::{Previous, Source};
use crate::value::lifetime::Lifetime;

/// `T` is whatever its runner needs at the end.
pub(super) struct Job<K, V, H: Host<K, V>, T> {
    pub lease: LeaseGuard<K, V, H>,
    pub key: K,
    pub previous: Option<Previous<V>>,
    pub facts: JobFacts,
    pub shared_lease: Option<SharedLease>,
    pub owner: T,
}

/// What the claim found, and who made it.
#[derive(Clone, Copy)]
pub(super) struct JobFacts {
    /// The old value's deadlines.
    pub life: Option<Lifetime>,
    /// `Some` if its caller could take the old value instead.
    pub servable_as: Option<Source>,
    /// The key's last load went wrong.
    pub has_failed: bool,
    /// It runs beside an overdue load, of this process or another.
    pub is_takeover: bool,
    /// Its loader may not begin before this has ended.
    pub pause: Streak,
    /// How many permits the key's loaders may hold.
    pub permits_per_key: usize,
    /// It breaks a cycle or is private, so it can neither wait for the key's other loaders nor join a batch.
    pub runs_alongside: bool,
    /// Its answer is likely to be private, so it waits for no other process and holds none up.
    pub expects_private: bool,
    /// Whether an old value from the shared tier will do. Only once for a call and a key, since a
    /// cache that does not keep that value would ask for ever.
    pub takes_old: bool,
}

/// How a runner waits for its loader to begin.
#[derive(Clone, Copy)]
pub(super) struct Patience {
    pub caller: Caller,
    /// When its call began.
    pub since: Nanos,
    pub until: Nanos,
    /// When to give up even a request to the shared tier that is under way.
    pub cut_off: Nanos,
    /// A task that had to wait for its key leaves the load to any waiter whose deadline is later.
    pub yields_after: Nanos,
    /// A loader waits for this load.
    pub is_nested: bool,
    pub always_queues: bool,
}

impl<K, V, H: Host<K, V>, T> Job<K, V, H, T> {
    /// Ends the lease before its loader has run.
    pub fn stop(mut self, ending: Ending) {
        self.lease.end(ending);
    }

    /// Why its loader may not begin yet, whatever the cap says.
    pub fn obstacle(&self) -> Option<Obstacle> {
        let JobFacts { pause, permits_per_key, runs_alongside, .. } = self.facts;
        self.lease.host.engine(|engine| {
            let loaders = || engine.obstacle(self.lease.hash, permits_per_key);
            engine.pause_as_obstacle(pause).or_else(|| loaders().filter(|_| !runs_alongside))
        })?
    }

    /// Whether other callers are taking the key's old value meanwhile.
    pub fn is_served_stale(&self) -> bool {
        let now = self.lease.host.services().clock.now();
        self.facts.life.is_some_and(|life| life.may_revalidate(now))
    }
}

impl<K, V, T> Job<K, V, &Core<K, V>, T> {
    pub fn detach<U>(self, owner: U) -> Job<K, V, Detached<K, V>, U> {
        let Self { lease, key, previous, facts, shared_lease, .. } = self;
        Job { lease: lease.detach(), key, previous, facts, shared_lease, owner }
    }
}

/// Ends the leases of those `jobs` for which `ending` gives a reason.
pub(super) fn stop_some<K, V, H: Host<K, V>, T>(
    jobs: &mut Vec<Job<K, V, H, T>>,
    mut ending: impl FnMut(&mut Job<K, V, H, T>) -> Option<Ending>,
) {
    jobs.retain_mut(|job| ending(job).map(|ending| job.lease.end(ending)).is_none());
}
