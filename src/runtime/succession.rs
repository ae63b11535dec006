//! The order in which waiters may go on with a load that was given up.
//!
//! The one with the latest deadline goes first, and the newest among equals. The others stay
//! until it has claimed the key, so the order holds however an executor polls them.

use std::collections::BTreeMap;
use std::task::Waker;

use super::sync::Mutex;
use super::util::contain_panic;

/// A waiter's deadline, and its number in the order of arrival.
pub(crate) type Rank = (u64, u64);

#[derive(Default)]
pub(crate) struct Succession(Mutex<Successors>);

#[derive(Default)]
struct Successors {
    /// Those that were told to stay have left a waker.
    ranked: BTreeMap<Rank, Option<Waker>>,
    arrivals: u64,
    is_settled: bool,
}

impl Succession {
    pub fn enter(&self, deadline: u64) -> Rank {
        let mut successors = self.0.lock();
        successors.arrivals += 1;
        let rank = (deadline, successors.arrivals);
        successors.ranked.insert(rank, None);
        rank
    }

    /// Whether there have been waiters, and all have left.
    pub fn is_deserted(&self) -> bool {
        let successors = self.0.lock();
        successors.arrivals > 0 && successors.ranked.is_empty()
    }

    pub fn has_later_than(&self, deadline: u64) -> bool {
        self.0.lock().ranked.last_key_value().is_some_and(|(rank, _)| rank.0 > deadline)
    }

    /// Whether this waiter may claim the key now. If not, `waker` is woken when it may.
    pub fn has_turn(&self, rank: Rank, waker: &Waker) -> bool {
        let waker = waker.clone();
        let mut successors = self.0.lock();
        let is_first = successors.ranked.last_key_value().is_none_or(|(first, _)| *first == rank);
        if is_first || successors.is_settled {
            return true;
        }
        let older = successors.ranked.insert(rank, Some(waker));
        // A waker's destructor is user code.
        drop(successors);
        drop(older);
        false
    }

    /// A waiter that `has_claimed` lets all the others go on. Any other passes its turn to one.
    pub fn leave(&self, rank: Rank, has_claimed: bool) {
        let mut successors = self.0.lock();
        let _own = successors.ranked.remove(&rank);
        successors.is_settled |= has_claimed;
        let wakers: Vec<_> = if has_claimed {
            std::mem::take(&mut successors.ranked).into_values().flatten().collect()
        } else {
            successors
                .ranked
                .last_entry()
                .and_then(|mut next| next.get_mut().take())
                .into_iter()
                .collect()
        };
        drop(successors);
        wakers.into_iter().for_each(|waker| contain_panic(|| waker.wake()));
    }
}
