//! Keeping a few entries allocated without a pin, for user code that may take any time.
//!
//! A hold is taken under a pin that protects the entry. So whoever sees the entry's grace period
//! end also sees the hold, and puts off destroying that one entry.

use super::LazyArray;
use super::backlog::cost;
use crate::raw::entry::EntryRef;
use crate::runtime::sync::{AtomicU64, Mutex, Ordering};

/// One arena's holds.
#[derive(Default)]
pub(super) struct Holds(LazyArray<HoldList>);

#[derive(Default)]
#[repr(align(128))]
struct HoldList {
    /// What its entries cost. Zero if the list is free, whatever `addresses` has.
    cost: AtomicU64,
    /// Only ever tried, so that nobody waits.
    addresses: Mutex<Vec<usize>>,
}

impl HoldList {
    fn cost(&self) -> u64 {
        // Acquire: pairs with `release`, so a holder's reads are done.
        self.cost.load(Ordering::Acquire)
    }

    /// False if the list is busy, or is another's and not `ours`.
    fn try_add<'g, K: 'g, V: 'g>(
        &self,
        is_ours: bool,
        entries: impl Iterator<Item = EntryRef<'g, K, V>>,
    ) -> bool {
        let Some(mut addresses) = self.addresses.try_lock() else { return false };
        let mut total = self.cost();
        if total == 0 {
            addresses.clear();
        } else if !is_ours {
            return false;
        }
        for entry in entries {
            addresses.push(entry.cell().addr().get());
            total += cost::<K, V>(entry.weight());
        }
        // Release: passes on the release of the list's last holder.
        self.cost.store(total, Ordering::Release);
        true
    }

    fn release(&self) {
        // Release: see `cost`.
        self.cost.store(0, Ordering::Release);
    }
}

impl Holds {
    /// The addresses of all held entries, in order. `None` if a list is busy just now.
    pub fn addresses(&self) -> Option<Vec<usize>> {
        let mut all = Vec::new();
        for list in self.0.iter().filter(|list| list.cost() > 0) {
            all.extend_from_slice(&list.addresses.try_lock()?);
        }
        all.sort_unstable();
        Some(all)
    }

    pub fn cost(&self) -> u64 {
        self.0.iter().map(HoldList::cost).sum()
    }

    /// Gives back the buffers of the free lists.
    pub fn shrink(&self) {
        for list in self.0.iter() {
            if let Some(mut addresses) = list.addresses.try_lock()
                && list.cost() == 0
            {
                *addresses = Vec::new();
            }
        }
    }
}

/// While this lives, the arena does not destroy the entries that were added to it.
pub(in crate::raw) struct EntryHold<'a> {
    holds: &'a Holds,
    /// The list to try first. Threads that start from different ones share no cache line.
    first_choice: usize,
    newest: Option<&'a HoldList>,
    older: Vec<&'a HoldList>,
}

impl<'a> EntryHold<'a> {
    pub(super) fn new(holds: &'a Holds, first_choice: usize) -> Self {
        Self { holds, first_choice, newest: None, older: Vec::new() }
    }

    /// Has no effect on entries of another arena.
    pub fn add<'g, K: 'g, V: 'g>(
        &mut self,
        entries: impl Iterator<Item = EntryRef<'g, K, V>> + Clone,
    ) {
        // A list with no entries would read as free.
        if entries.clone().next().is_none()
            || self.newest.is_some_and(|list| list.try_add(true, entries.clone()))
        {
            return;
        }
        let mut lists = (self.first_choice..).map(|index| self.holds.0.get(index));
        let taken = lists.find(|list| list.try_add(false, entries.clone()));
        self.older.extend(std::mem::replace(&mut self.newest, taken));
    }
}

impl Drop for EntryHold<'_> {
    fn drop(&mut self) {
        self.newest.iter().chain(&self.older).for_each(|list| list.release());
    }
}
