//! Visiting every entry, and asking a user's predicate. A pin lasts for a few buckets, and no
//! predicate runs under one.

use equivalent::Equivalent;

use super::{Engine, Reader, Writer, find};
use crate::raw::state::Raced;
pub(crate) use crate::raw::table::Cursor;
use crate::raw::table::{Found, HeldEntries, HeldEntry};

/// Which keys to visit.
#[derive(Clone, Copy)]
pub(super) enum Keys<'h> {
    All,
    WithHashes(&'h [u32]),
}

/// What is left of a visit.
struct Visit<'h> {
    keys: Keys<'h>,
    cursor: Cursor,
    /// Some hash had no entry.
    has_missed: bool,
}

impl<'h> Visit<'h> {
    fn of(keys: Keys<'h>) -> Self {
        Self { keys, cursor: Cursor::default(), has_missed: false }
    }

    /// The next few entries, or `None` at the end.
    fn step<'g, K, V>(&mut self, reader: Reader<'g, K, V>) -> Option<Vec<Found<'g, K, V>>> {
        let Keys::WithHashes(hashes) = &mut self.keys else {
            return reader.scan_step(&mut self.cursor);
        };
        let (hash, mut entries) = (*hashes.split_off_first()?, Vec::<Found<'g, K, V>>::new());
        while let Some(found) = reader.find(hash, |live| {
            entries.iter().all(|seen| seen.entry().cell() != live.entry().cell())
        }) {
            entries.push(found);
        }
        self.has_missed |= entries.is_empty();
        Some(entries)
    }
}

impl<K, V> Engine<K, V> {
    /// Shows `visit` the next few entries, under a pin of its own. False if the scan was over.
    pub fn scan_step(&self, cursor: &mut Cursor, visit: impl FnMut(Found<'_, K, V>)) -> bool {
        let pin = self.table.pin();
        let Some(entries) = self.table.read(&pin).scan_step(cursor) else { return false };
        entries.into_iter().for_each(visit);
        true
    }

    /// Applies `change` to each of the keys, again as long as it loses a race.
    pub(super) fn for_each(
        &self,
        keys: Keys<'_>,
        mut change: impl for<'g> FnMut(Writer<'g, K, V>, Found<'g, K, V>) -> Result<(), Raced>,
    ) {
        let mut visit = Visit::of(keys);
        let mut step = |writer: Writer<'_, K, V>| {
            for found in visit.step(*writer)? {
                let mut current = Some(found);
                while let Some(found) = current
                    && change(writer, found).is_err()
                {
                    current = found.again();
                }
            }
            Some(())
        };
        while self.table.write(&mut step).is_some() {}
    }

    /// Asks `matches` about each of the keys, under no pin. Applies `change`, with the answer, to each
    /// entry that matched, is loading or has no value. If such a key has another value by then,
    /// it asks again. Returns false if one of the hashes had no entry.
    pub(super) fn for_each_matching(
        &self,
        keys: Keys<'_>,
        mut matches: impl FnMut(&K, Option<&V>) -> bool,
        mut change: impl for<'g> FnMut(Writer<'g, K, V>, Found<'g, K, V>, bool) -> Result<(), Raced>,
    ) -> bool {
        let mut visit = Visit::of(keys);
        while let Some(mut held) = self.hold_step(&mut visit) {
            loop {
                let answers =
                    held.entries().iter().map(|entry| (entry, matches(entry.key(), entry.value())));
                let to_change: Vec<_> = answers
                    .filter(|(entry, answer)| {
                        *answer || entry.was_loading() || entry.value().is_none()
                    })
                    .collect();
                if to_change.is_empty() {
                    break;
                }
                held = self.table.write(|writer| {
                    let mut successors = Vec::new();
                    for (entry, answer) in to_change {
                        let change = |found| change(writer, found, answer);
                        if change_unchanged(writer, entry, change).is_none() {
                            writer.find_successor(entry, &mut successors);
                        }
                    }
                    self.table.hold(&successors)
                });
            }
        }
        !visit.has_missed
    }

    fn hold_step(&self, visit: &mut Visit<'_>) -> Option<HeldEntries<'_, K, V>> {
        Some(self.table.hold(&visit.step(self.table.read(&self.table.pin()))?))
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
        loop {
            let held = self.table.hold(&[find(self.table.read(&self.table.pin()), hash, key)?]);
            let entry = held.entries().first().filter(|it| it.value().is_some_and(&mut matches))?;
            let result = self
                .table
                .write(|writer| change_unchanged(writer, entry, |found| change(writer, found)));
            if result.is_some() {
                return result;
            }
        }
    }
}

/// Applies `change` until it wins. `None` once the key has another value than `entry` had.
fn change_unchanged<'g, K, V, R>(
    writer: Writer<'g, K, V>,
    entry: &HeldEntry<K, V>,
    mut change: impl FnMut(Found<'g, K, V>) -> Result<R, Raced>,
) -> Option<R> {
    loop {
        if let Ok(result) = change(writer.find_unchanged(entry)?) {
            return Some(result);
        }
    }
}
