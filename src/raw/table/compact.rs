//! Moving entries to new cells, so that chunks which hold only a few can be freed.
//!
//! A key or value may change through a shared reference, so it can move only while no thread has
//! one. Nobody waits for that:
//!
//! 1. The compactor *marks* the entry's link. Whoever meets a marked link takes the mark off, and
//!    the entry then stays where it is.
//! 2. Once the pins that are older than the mark have ended, a link that still has it leads to an
//!    entry that nobody has a reference to. The compactor makes that link *leaving*.
//! 3. Whoever meets a leaving link copies the entry, and tries to link the copy. One copy wins,
//!    and the old cell is only ever read again.

use std::ops::ControlFlow::{Break, Continue};
use std::ptr::NonNull;

use super::generation::{SlotRef, SlotValue};
use super::{Cursor, Found, Reader, Table};
use crate::raw::entry::Entry;
use crate::raw::reclaim::Compaction;
use crate::runtime::housekeeper::note_progress;

/// Few, since an entry that is read between its mark and its move stays behind.
const MARKS_A_STEP: usize = 256;

struct Mark<K, V> {
    hash: u32,
    cell: NonNull<Entry<K, V>>,
}

impl<K, V> Table<K, V> {
    /// What it leaves behind, or leaves marked, is left to the next call.
    pub(super) fn compact(&self, mut compaction: Compaction<'_, K, V>) {
        let (mut cursor, mut marks) = (Cursor::default(), Vec::new());
        while !self.is_scanned(&cursor) {
            marks.extend(self.read(&self.pin()).mark_some(&mut cursor, &compaction));
            // Beside a slow reader it goes on marking, and waits only once, at the end.
            let held = compaction.held_once_pins_end(self.is_scanned(&cursor));
            if let Some(held) = held {
                for mark in marks.drain(..) {
                    if held.binary_search(&mark.cell.addr().get()).is_err() {
                        // SAFETY: those pins have ended for every mark, and this entry is not held.
                        unsafe { self.read(&self.pin()).move_if_marked(&mark, &mut compaction) };
                    }
                }
            }
            note_progress();
        }
    }
}

impl<'g, K, V> Reader<'g, K, V> {
    fn mark_some(self, cursor: &mut Cursor, compaction: &Compaction<'_, K, V>) -> Vec<Mark<K, V>> {
        let mut chosen = Vec::new();
        while chosen.len() < MARKS_A_STEP
            && let Some(entries) = self.scan_step(cursor)
        {
            // A placeholder is about to be written, and will hardly stay.
            let is_movable = |found: &Found<'g, K, V>| {
                !found.is_placeholder() && compaction.should_move(found.entry())
            };
            chosen.extend(entries.into_iter().filter(is_movable));
        }
        let mark = |found: Found<'g, K, V>| {
            let entry = found.entry();
            // SAFETY: it is an entry, and we are compacting.
            let is_marked = unsafe {
                let link = SlotValue::to(entry.cell());
                found.slot.swing(link, link.marked())
            };
            is_marked.then(|| Mark { hash: entry.hash(), cell: entry.cell() })
        };
        chosen.into_iter().filter_map(mark).collect()
    }

    /// # Safety
    /// `compaction` is this table's, and made `mark`. The pins that are older than its last mark
    /// have ended, and none of them left a hold on the cell.
    unsafe fn move_if_marked(self, mark: &Mark<K, V>, compaction: &mut Compaction<'_, K, V>) {
        // SAFETY: it was an entry, so it is aligned.
        let link = unsafe { SlotValue::to(mark.cell) };
        let _ = self.generation(mark.hash).probe(mark.hash, |slot| {
            // SAFETY: the caller's. If the mark is there, nobody has come since it was made.
            if !unsafe { slot.swing(link.marked(), link.leaving()) } {
                return Continue(());
            }
            self.settle_link(slot);
            // SAFETY: a copy has taken its place, and only we made it leave.
            unsafe { compaction.vacate(mark.cell) };
            Break(())
        });
    }

    /// What the slot holds once it is neither marked nor leaving.
    #[cold]
    pub(super) fn settle_link(self, slot: SlotRef<'g, K, V>) -> SlotValue<K, V> {
        loop {
            let link = slot.load();
            let Some(cell) = link.cell().filter(|_| link.is_compacting()) else { return link };
            // SAFETY: it links an entry. One that is leaving is never written again, and its cell
            // is freed only after our pin.
            unsafe {
                if link.is_leaving() {
                    self.table.arena.copy_entry(cell, |copy| slot.swing(link, SlotValue::to(copy)));
                } else {
                    slot.swing(link, SlotValue::to(cell));
                }
            }
        }
    }
}
