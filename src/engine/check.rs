//! The invariant checker, for fuzzers and stress tests.

use super::{Engine, Reader};
use crate::policy::Handle;
use crate::raw::entry::{Live, State};

impl<K: Eq, V> Engine<K, V> {
    /// Runs `work` while no other thread can do the upkeep.
    pub fn without_upkeep<R>(&self, work: impl FnOnce() -> R) -> R {
        let _turn = self.upkeep.lock();
        work()
    }

    /// Panics unless the table, the policy and the budget agree. Shows `visit`
    /// every entry. No other call may be in progress.
    pub fn check(&self, mut visit: impl FnMut(&K, Option<&V>)) {
        self.without_upkeep(|| {
            let (mut entries, mut weight) = (0, 0);
            self.check_table(self.table.read(&self.table.pin()), |live| {
                let entry = live.entry();
                if !live.is_placeholder() {
                    entries += 1;
                    weight += i64::from(entry.weight());
                }
                visit(entry.key(), live.value());
            });
            assert_eq!(self.budget.entries(), entries, "the entries booked");
            assert_eq!(self.budget.weight(), weight, "the weight booked");
        });
    }

    fn check_table<'g>(&self, reader: Reader<'g, K, V>, mut visit: impl FnMut(Live<'g, K, V>)) {
        let (mut values, mut errors) = (Vec::new(), Vec::new());
        for (found, swept_at) in reader.check() {
            let entry = found.entry();
            let by_key = super::find(reader, entry.hash(), entry.key());
            let by_key = by_key.map(|found| found.entry().cell());
            assert!(by_key == Some(entry.cell()), "a key is there twice, or cannot be found");
            assert!(swept_at <= self.end_of(found.live()), "a sweep would come too late");

            let history = self.history(found.live());
            assert_eq!(history.life.is_none(), found.is_placeholder(), "a value and its deadlines");
            let mut flights = found.live().flights();
            assert!(!flights.any(|it| it.outcome.is_closed()), "a load that ended is still there");
            assert!(
                !found.is_placeholder() || found.live().is_loading() || history.retries.is_some(),
                "a placeholder has no load and nothing to remember"
            );
            let is_needed = found.live().is_loading()
                || history.retries.is_some()
                || history.life.is_some_and(|life| life.is_marked());
            let is_history = matches!(found.state(), State::History(_));
            assert!(is_needed || !is_history, "a history with nothing in it slows the key's hits");
            let handle = Handle { hash: entry.hash(), id: entry.id() };
            if !found.is_placeholder() {
                values.push(handle);
            } else if history.retries.is_some() {
                errors.push(handle);
            }
            visit(found.live());
        }

        let in_policy = self.policy.handles();
        let remembered = self.failed.handles();
        assert!(covers(in_policy, values), "a value is unknown to the policy");
        assert!(covers(remembered, errors), "an error is not counted towards the bound");
    }
}

/// Whether each of `needed` has a handle of its own in `held`. Handles need not be distinct.
fn covers(mut held: Vec<Handle>, mut needed: Vec<Handle>) -> bool {
    held.sort_unstable_by_key(|handle| (handle.hash, handle.id));
    needed.sort_unstable_by_key(|handle| (handle.hash, handle.id));
    let mut held = held.into_iter();
    needed.into_iter().all(|needed| held.any(|handle| handle == needed))
}
