//! Visiting every entry.

use super::{Engine, Writer};
use crate::raw::state::Raced;
use crate::raw::table::Found;

impl<K, V> Engine<K, V> {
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
