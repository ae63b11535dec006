//! How a state word owns one count of its record's `Arc`.

use std::ptr;
use std::sync::Arc;

use crate::raw::state::{RECORD_ALIGN, Word};
use crate::value::flight::{Flight, Grant};
use crate::value::history::History;

pub(in crate::raw) enum Record<V> {
    History(Arc<History<V>>),
    Flight(Arc<Flight<V>>),
}

/// Both counts of a flight that nobody else can reach: one for a holder, and one for its word.
pub(in crate::raw) struct UnseenFlight<V>(Arc<Flight<V>>, Arc<Flight<V>>);

/// The second of those.
pub(crate) struct UnseenCount<V>(pub(super) Arc<Flight<V>>);

impl<V> UnseenFlight<V> {
    #[cold]
    pub fn new(spare: Option<Arc<Flight<V>>>, grant: Grant) -> Self {
        let mut flight = Flight::new(spare, grant);
        assert!(Arc::get_mut(&mut flight).is_some(), "a new flight is shared");
        Self(flight.clone(), flight)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn restarted(self, grant: Grant) -> Self {
        // SAFETY: we have the only two counts, and there is no reference to it.
        unsafe { &mut *Arc::as_ptr(&self.0).cast_mut() }.restart(grant);
        self
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn split(self) -> (Arc<Flight<V>>, UnseenCount<V>) {
        (self.0, UnseenCount(self.1))
    }

    /// # Safety
    /// `of_holder` came from `split`, and has not been used. The caller displaced `word`, which had
    /// the other count and was still unseen.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub unsafe fn join(of_holder: Arc<Flight<V>>, word: Word) -> Self {
        // SAFETY: the caller's. The address came from `into_record`.
        Self(of_holder, unsafe { Arc::from_raw(ptr::with_exposed_provenance(word.record())) })
    }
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
