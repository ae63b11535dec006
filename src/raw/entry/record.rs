//! How a state word owns one count of its record's `Arc`.

use std::marker::PhantomData;
use std::mem::{ManuallyDrop, forget};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use crate::raw::state::{RECORD_ALIGN, Word};
use crate::value::flight::{Flight, Grant, Work};
use crate::value::history::History;

pub(in crate::raw) enum Record<V> {
    History(Arc<History<V>>),
    Flight(Arc<Flight<V>>),
}

/// Both counts of a flight that nobody else can reach: one for a holder, and one for its word.
pub(in crate::raw) struct UnseenFlight<V>(NonNull<Flight<V>>, PhantomData<Arc<Flight<V>>>);

/// The second of those. It leaks unless it is given to a word.
pub(crate) struct UnseenCount<V>(NonNull<Flight<V>>);

impl<V> UnseenFlight<V> {
    #[cold]
    pub fn new(spare: Option<Arc<Flight<V>>>) -> Self {
        let grant =
            Grant { id: 0, work: Work::Loader, is_queued: false, takeovers: 0, lease_end: 0 };
        let mut flight = Flight::new(spare, grant);
        assert!(Arc::get_mut(&mut flight).is_some(), "a new flight is shared");
        forget(flight.clone());
        // SAFETY: it has just two counts, and we have both.
        unsafe { Self::join(flight) }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn restarted(mut self, grant: Grant) -> Self {
        // SAFETY: we have the only two counts, and there is no reference to it.
        unsafe { self.0.as_mut() }.restart(grant);
        self
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn split(self) -> (Arc<Flight<V>>, UnseenCount<V>) {
        let flight = ManuallyDrop::new(self).0;
        // SAFETY: it came from `into_raw`, and this is one of its counts.
        (unsafe { Arc::from_raw(flight.as_ptr()) }, UnseenCount(flight))
    }

    /// # Safety
    /// The flight has one other count, which is the caller's to give. Nobody else has reached it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub unsafe fn join(flight: Arc<Flight<V>>) -> Self {
        // SAFETY: no `Arc` is at null.
        Self(unsafe { NonNull::new_unchecked(Arc::into_raw(flight).cast_mut()) }, PhantomData)
    }
}

impl<V> Drop for UnseenFlight<V> {
    #[inline]
    fn drop(&mut self) {
        /// # Safety
        /// The caller gives up two counts of it.
        #[cold]
        unsafe fn free<V>(flight: *const Flight<V>) {
            // SAFETY: the caller's.
            drop(unsafe { [Arc::from_raw(flight), Arc::from_raw(flight)] });
        }
        // SAFETY: we have both.
        unsafe { free(self.0.as_ptr()) };
    }
}

impl<V> UnseenCount<V> {
    /// As [`into_record`].
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn into_record(self) -> usize {
        // SAFETY: it came from `into_raw`, and this is one of its counts.
        into_record(unsafe { Arc::from_raw(self.0.as_ptr()) })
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
