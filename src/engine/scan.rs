//! Visiting every entry.

use equivalent::Equivalent;

use super::{Engine, Writer, find};
use crate::raw::entry::State;
use crate::raw::reclaim::pin;
use crate::raw::state::Raced;
use crate::raw::table::Found;

/// How far a scan has come.
#[derive(Default)]
pub(crate) struct Cursor(u32);

#[allow(dead_code)]
impl<K, V> Engine<K, V> {
    /// Shows `visit` the next few entries, under a pin of its own. False if the scan was over.
    pub fn scan_step(&self, cursor: &mut Cursor, visit: impl FnMut(Found<'_, K, V>)) -> bool {
        if !self.shards().contains(&cursor.0) {
            return false;
        }
        let pin = pin();
        self.table.read(&pin).scan(cursor.0).into_iter().filter_map(Found::again).for_each(visit);
        cursor.0 += 1;
        true
    }

    /// Asks `matches` about every value, under no pin. Applies `change`, with the answer, to
    /// each entry that matched, is loading or has no value.
    pub(super) fn for_each_matching(
        &self,
        mut matches: impl FnMut(&K, Option<&V>) -> bool,
        mut change: impl for<'g> FnMut(Writer<'g, K, V>, Found<'g, K, V>, bool) -> Result<(), Raced>,
    ) {
        self.for_each(|writer, found| {
            let answer = matches(found.entry().key(), found.value());
            if !answer && !found.is_placeholder() && !matches!(found.state(), State::Loading(_)) {
                return Ok(());
            }
            change(writer, found, answer)
        });
    }

    /// Asks `matches` about the key's value, under no pin, and applies `change` to exactly that
    /// value if it matched. Asks again if the key has another value by then.
    pub(super) fn change_if<Q: Equivalent<K> + ?Sized, R>(
        &self,
        hash: u32,
        key: &Q,
        mut matches: impl FnMut(&V) -> bool,
        mut change: impl for<'g> FnMut(Writer<'g, K, V>, Found<'g, K, V>) -> Result<R, Raced>,
    ) -> Option<R> {
        self.table.write(|writer| {
            loop {
                let found = find(*writer, hash, key)?;
                found.value().filter(|value| matches(value))?;
                if let Ok(result) = change(writer, found) {
                    return Some(result);
                }
            }
        })
    }

    /// Applies `change` to every key, again as long as it loses a race.
    pub(super) fn for_each(
        &self,
        mut change: impl for<'g> FnMut(Writer<'g, K, V>, Found<'g, K, V>) -> Result<(), Raced>,
    ) {
        for shard in self.shards() {
            self.table.write(|writer| {
                for found in writer.scan(shard) {
                    let mut current = found.again();
                    while let Some(found) = current
                        && change(writer, found).is_err()
                    {
                        current = found.again();
                    }
                }
            });
        }
    }
}
