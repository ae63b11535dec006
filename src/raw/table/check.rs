//! What must hold of the table whenever no call is in progress.

use super::control::{Fingerprint, LANES};
use super::generation::{GROUP, Generation};
use super::{Found, Reader};
use crate::raw::entry::ChainStep;
use crate::runtime::sync::Ordering;
use crate::runtime::time::Nanos;

impl<'g, K, V> Reader<'g, K, V> {
    /// Panics unless the table is sound. Returns each entry with the time at
    /// which a sweep will next look at it.
    pub fn check(self) -> Vec<(Found<'g, K, V>, Nanos)> {
        self.shards().flat_map(|shard| self.check_shard(shard)).collect()
    }

    fn check_shard(self, generation: &'g Generation<K, V>) -> Vec<(Found<'g, K, V>, Nanos)> {
        assert!(!generation.is_resizing(), "a resize was left unfinished");
        // Relaxed: nothing runs beside the check.
        let earliest = self.table.earliest.load(Ordering::Relaxed);
        let mut passed = vec![0; generation.buckets().len()];
        let mut entries = Vec::new();

        for (index, bucket) in generation.buckets().iter().enumerate() {
            let control = bucket.control.load();
            assert!(!control.is_locked(), "a bucket was left locked");
            for (lane, slot) in (0..LANES).zip(generation.slots(index)) {
                let (link, entry) = self.load(slot);
                assert!(!link.is_moved(), "a slot of the current generation has moved");
                assert!(link.cell() == link.unfrozen_cell(), "a slot was left frozen");
                let fingerprint = entry.map(|entry| Fingerprint::of(entry.hash()));
                assert!(
                    control.lane_holds(lane, fingerprint),
                    "a fingerprint does not match its slot"
                );

                let Some(entry) = entry else { continue };
                let ChainStep::Live(live) = entry.step() else {
                    panic!("a dead entry is still linked")
                };
                assert!(std::ptr::eq(self.generation(entry.hash()), generation), "wrong shard");
                let home = generation.home(entry.hash());
                let mut on_the_way = home;
                while on_the_way != index {
                    passed[on_the_way] += 1;
                    on_the_way = generation.after(on_the_way);
                }
                let due = generation.due()[home / GROUP].load(Ordering::Relaxed);
                entries.push((Found { live, slot }, due.max(earliest)));
            }
        }

        for (bucket, passed) in generation.buckets().iter().zip(passed) {
            assert!(bucket.control.load().counts(passed), "an overflow count is not {passed}");
        }
        entries
    }
}
