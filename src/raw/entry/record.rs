//! How a state word owns one count of its record's `Arc`.

use std::ptr;
use std::sync::Arc;

use crate::raw::state::{RECORD_ALIGN, Word};
use crate::value::flight::Flight;
use crate::value::history::History;

pub(in crate::raw) enum Record<V> {
    History(Arc<History<V>>),
    Flight(Arc<Flight<V>>),
}

/// The address by which a state word owns this count of a history or flight.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(in crate::raw) fn into_record<T>(record: Arc<T>) -> usize {
    const { assert!(align_of::<T>() >= RECORD_ALIGN) };
    Arc::into_raw(record).expose_provenance()
}

/// The count that `word` owned. Pinned readers may still be using the record.
///
/// # Safety
/// `word` names a record, and came from an entry with values `V`. The caller displaced it,
/// or is dropping its table, and calls this once.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(in crate::raw) unsafe fn take_record<V>(word: Word) -> Record<V> {
    // SAFETY: the caller's. The address came from `into_record`.
    unsafe {
        if word.names_a_flight() {
            Record::Flight(Arc::from_raw(ptr::with_exposed_provenance(word.record())))
        } else {
            Record::History(Arc::from_raw(ptr::with_exposed_provenance(word.record())))
        }
    }
}
