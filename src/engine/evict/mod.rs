//! Keeping to the budget.
//!
//! A writer evicts no more than it added, and only after it has stored its value. Expired entries
//! go first, wherever they are, then those kept only for errors, and then the policy's victims. In a
//! full cache an admission and its eviction cancel out, and the budget is not written at all.

mod admit;
mod expired;
mod fallbacks;
mod residents;
mod settings;
mod shed;

pub(super) use expired::ExpiredSearch;
pub(super) use fallbacks::FallbackSearch;
use residents::{AnyEntries, Entries};
pub(super) use residents::{handle, is_pinned};
pub use settings::EvictionPolicy;
pub(crate) use settings::EvictionSettings;

use super::counters::thread_number;
use super::{Engine, Writer};
use crate::policy::{Era, Turn};
use crate::raw::entry::EntryRef;
use crate::raw::state::Raced;
use crate::raw::table::Found;
use crate::runtime::housekeeper::note_progress;

impl<K, V> Engine<K, V> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn era(&self) -> Era {
        self.policy.era()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn turn(&self) -> Turn<'_> {
        self.policy.turn(thread_number())
    }

    pub(super) fn try_turn(&self) -> Option<Turn<'_>> {
        self.policy.try_turn(thread_number())
    }

    /// Removes a fallback, or else the policy's next victim other than the entry `just_written`.
    /// The caller charges and announces it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn evict<'g, const IS_PLAIN: bool>(
        &self,
        writer: Writer<'g, K, V>,
        turn: &mut Turn<'_>,
        just_written: Option<EntryRef<'g, K, V>>,
    ) -> Option<Found<'g, K, V>> {
        if let Some(fallback) = self.evict_fallback(writer) {
            return Some(fallback);
        }
        let residents = &mut Entries::<_, _, IS_PLAIN>::new(self, *writer);
        let spared_weight = just_written.map_or(0, EntryRef::weight);
        let mut spared = 0;
        let victim = 'search: loop {
            let mut victim = turn.victim(spared_weight, residents);
            if victim.is_none() {
                break None;
            }
            // The policy has let go of the key, so an overwrite cannot save it unless it pins it.
            while let Some(found) = victim {
                if is_pinned(found.entry()) {
                    turn.set_aside(handle(found.entry()));
                    break;
                }
                if just_written.is_some_and(|entry| handle(entry) == handle(found.entry())) {
                    spared += 1;
                    break;
                }
                if self.remove_victim(writer, found).is_ok() {
                    break 'search Some(found);
                }
                victim = found.again();
            }
        };
        if let Some(entry) = just_written {
            // Handles need not be distinct.
            (0..spared).for_each(|_| turn.restore(handle(entry), spared_weight, residents));
        }
        victim
    }

    /// No waker may run during a turn, so a load that this stops learns of it later.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn remove_victim<'g>(
        &self,
        writer: Writer<'g, K, V>,
        found: Found<'g, K, V>,
    ) -> Result<(), Raced> {
        self.before_overtaking(found, None);
        writer.remove(found)
    }

    /// Keeps the totals of pinned entries, as `old` leaves and `new` comes.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn charge_pins(
        &self,
        old: Option<EntryRef<'_, K, V>>,
        new: Option<EntryRef<'_, K, V>>,
    ) {
        if let Some(old) = old.filter(|&old| is_pinned(old)) {
            self.budget.charge_pinned(-i64::from(old.weight()));
        }
        if let Some(new) = new.filter(|&new| is_pinned(new)) {
            self.budget.charge_pinned(new.weight().into());
        }
    }

    pub(super) fn record_capacity(&self, capacity: u64) {
        self.budget.set_capacity(capacity);
        if !self.budget.is_weighted() {
            self.table.set_expected_len(capacity.try_into().unwrap_or(usize::MAX));
        }
        self.table.limit_retired(capacity);
    }

    /// Drops the handles that invalidation and expiry have left in the policy, if they are many.
    pub(super) fn purge_policy(&self) {
        let Some(mut left) = self.policy.begin_purge(self.len() as u64) else { return };
        while left > 0 {
            note_progress();
            let checked = self.table.write(|writer| {
                let mut turn = self.turn();
                let checked = turn.purge_step(&mut AnyEntries::new(self, *writer));
                turn.leave();
                checked
            });
            left = left.saturating_sub(checked.max(1));
        }
    }
}
