//! A key or value whose every use loom checks against its creation and its drop.

use std::cell::RefCell;
use std::hash::{Hash, Hasher};

use herdless_shim::{UnsafeCell, is_watching};

/// Tokens whose labels are in the same hundred have the same hash.
pub struct Token {
    label: u32,
    serial: usize,
    is_copy: bool,
}

/// Kept apart from the token, so that it outlasts the token's memory.
struct Record {
    label: u32,
    uses: UnsafeCell<()>,
    is_dropped: bool,
}

thread_local! {
    static RECORDS: RefCell<Vec<Record>> = const { RefCell::new(Vec::new()) };
}

impl Token {
    pub fn new(label: u32) -> Self {
        Self::make(label, false)
    }

    fn make(label: u32, is_copy: bool) -> Self {
        RECORDS.with_borrow_mut(|records| {
            records.push(Record { label, uses: UnsafeCell::new(()), is_dropped: false });
            Self { label, serial: records.len() - 1, is_copy }
        })
    }

    pub fn label(&self) -> u32 {
        RECORDS.with_borrow(|records| {
            assert!(!records[self.serial].is_dropped, "{} was used after its drop", self.label);
            if is_watching() {
                records[self.serial].uses.with(|_| ());
            }
            self.label
        })
    }
}

impl Clone for Token {
    fn clone(&self) -> Self {
        Self::make(self.label(), true)
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        RECORDS.with_borrow_mut(|records| {
            let record = &mut records[self.serial];
            assert!(!record.is_dropped, "{} was dropped twice", self.label);
            record.is_dropped = true;
            // A copy may be in a standard `Arc`, whose ordering loom cannot see.
            if is_watching() && !self.is_copy {
                record.uses.with_mut(|_| ());
            }
        });
    }
}

impl PartialEq for Token {
    fn eq(&self, other: &Self) -> bool {
        self.label() == other.label()
    }
}

impl Eq for Token {}

impl Hash for Token {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_u32(self.label() / 100);
    }
}

/// Whether the first token that was made with `label` has been dropped.
pub fn is_dropped(label: u32) -> bool {
    RECORDS.with_borrow(|records| records.iter().find(|it| it.label == label).unwrap().is_dropped)
}

/// Ends an execution.
pub fn assert_all_dropped() {
    assert!(RECORDS.take().iter().all(|record| record.is_dropped), "a key or value leaked");
}
