//! Who holds the shared leases that this cache wants, and when it may load beside them.
//!
//! A fleet hedges as a lone cache does. Once another process has loaded for as long as the cache's
//! lease, one waiter takes the shared lease from it if the cache's budget for takeovers allows, and
//! each takeover doubles the wait. The first load goes on, and may still store its value.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::load::tier::TakeoverRules;
use crate::runtime::time::{Clock, FOREVER, Nanos};

/// The maps are swept when they have doubled, and hold at least this much.
const FIRST_SWEEP: usize = 1024;

/// A load of this cache that has won a shared lease.
pub(super) struct OwnHold {
    owner: u128,
    /// Relaxed: it is set before the request that takes the lease, and read after an answer.
    is_passed_on: AtomicBool,
}

impl OwnHold {
    /// Whether a later load of this cache has taken the lease.
    pub fn is_passed_on(&self) -> bool {
        self.is_passed_on.load(Ordering::Relaxed)
    }
}

/// Another's load, for which this cache has been waiting.
struct Wait {
    holder: Option<u128>,
    since: Nanos,
    takeovers: u32,
    last_seen: Nanos,
}

impl Wait {
    fn patience(&self, lease: Nanos) -> Nanos {
        lease.saturating_mul(2u64.saturating_pow(self.takeovers)).min(FOREVER)
    }

    fn is_unbroken(&self, now: Nanos, lease: Nanos) -> bool {
        now.saturating_sub(self.last_seen) <= self.patience(lease)
    }
}

pub(super) struct Holders {
    clock: Clock,
    pub rules: TakeoverRules,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    own: HashMap<Arc<str>, Weak<OwnHold>>,
    waits: HashMap<Arc<str>, Wait>,
    pace: Pace,
    after_sweep: usize,
}

/// The longest wait that another process has answered lately. While it works off a backlog, its
/// loads are late and not lost, so one that has taken less than twice this is left to it.
#[derive(Default)]
struct Pace {
    wait: Nanos,
    until: Nanos,
}

impl Pace {
    fn wait(&self, now: Nanos) -> Nanos {
        if now < self.until { self.wait } else { 0 }
    }
}

impl Holders {
    pub fn new(clock: Clock, rules: TakeoverRules) -> Self {
        Self { clock, rules, state: Mutex::default() }
    }

    /// The owner of a lease that an earlier load of this cache holds. The cache has chosen to
    /// start another, so that one takes the lease and does not wait.
    pub fn pass_on(&self, name: &str) -> Option<u128> {
        let hold = self.state.lock().own.get(name)?.upgrade()?;
        hold.is_passed_on.store(true, Ordering::Relaxed);
        Some(hold.owner)
    }

    pub fn won(&self, name: &Arc<str>, owner: u128) -> Arc<OwnHold> {
        let hold = Arc::new(OwnHold { owner, is_passed_on: false.into() });
        let mut state = self.state.lock();
        state.waits.remove(name);
        state.own.insert(name.clone(), Arc::downgrade(&hold));
        self.sweep(&mut state);
        hold
    }

    /// Notes that the key's wait is over.
    pub fn answered(&self, name: &str) {
        let mut state = self.state.lock();
        let Some(wait) = state.waits.remove(name) else { return };
        let (now, lease) = (self.clock.exact(), self.rules.lease());
        let took = now.saturating_sub(wait.since);
        if wait.is_unbroken(now, lease) && took >= state.pace.wait(now) {
            state.pace = Pace { wait: took, until: now + lease / 4 };
        }
    }

    /// Notes that `holder` has the lease. If it has had it for too long, says since when.
    pub fn overdue_since(&self, name: &Arc<str>, holder: Option<u128>) -> Option<Nanos> {
        let (now, lease, mut state) = (self.clock.exact(), self.rules.lease(), self.state.lock());
        self.sweep(&mut state);
        let usual = state.pace.wait(now).saturating_mul(2);
        let new = |takeovers| Wait { holder, since: now, takeovers, last_seen: now };
        let wait = state.waits.entry(name.clone()).or_insert_with(|| new(0));
        let is_unbroken = wait.is_unbroken(now, lease);
        match (wait.holder == holder, is_unbroken) {
            (true, _) if is_unbroken || holder.is_some() => wait.last_seen = now,
            (false, true) if now.saturating_sub(wait.since) >= wait.patience(lease) / 2 => {
                *wait = new(wait.takeovers + 1);
            }
            // The last holder gave up early, or this is another load altogether.
            (false, true) => *wait = new(wait.takeovers),
            _ => *wait = new(0),
        }
        (now.saturating_sub(wait.since) >= wait.patience(lease).max(usual)).then_some(wait.since)
    }

    fn sweep(&self, state: &mut State) {
        let State { own, waits, after_sweep, .. } = state;
        if own.len() + waits.len() > FIRST_SWEEP.max(*after_sweep * 2) {
            let now = self.clock.exact();
            own.retain(|_, hold| hold.strong_count() > 0);
            waits.retain(|_, wait| wait.is_unbroken(now, self.rules.lease()));
            *after_sweep = own.len() + waits.len();
        }
    }
}
