//! Event counts, kept for each thread so that counting shares no cache line.

use std::cell::Cell;
use std::time::Duration;

use crate::raw::reclaim::LazyArray;
use crate::runtime::sync::{AtomicBool, AtomicU64, LazyLock, Ordering, thread_local};
use crate::runtime::util::Padded;
use crate::value::stats::Stats;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Count {
    Hits,
    StaleHits,
    Misses,
    Fallbacks,
    Evictions,
    Expiries,
    LoadsBegun,
    LoadsEnded,
    LoadMicros,
    Failures,
    RefreshFailures,
    Coalesced,
    Timeouts,
    Takeovers,
    Abandoned,
    Superseded,
}

const COUNTS: usize = Count::Superseded as usize + 1;

/// Relaxed throughout: a count publishes nothing.
type Row = Padded<[AtomicU64; COUNTS]>;

#[derive(Default)]
pub(crate) struct Counters {
    /// Each is written only by the thread that has its number.
    rows: LazyArray<Row>,
    /// For threads that are exiting and have given up their number.
    shared: Row,
}

impl Counters {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn bump(&self, count: Count) {
        self.add(count, 1);
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn add(&self, count: Count, amount: u64) {
        match self.rows.get_near(NUMBER.get()) {
            Some(row) => add_alone(&row[count as usize], amount),
            None => self.add_far(count, amount),
        }
    }

    #[cold]
    fn add_far(&self, count: Count, amount: u64) {
        match HELD.try_with(|held| held.0) {
            Ok(number) => add_alone(&self.rows.get(number)[count as usize], amount),
            Err(_) => drop(self.shared[count as usize].fetch_add(amount, Ordering::Relaxed)),
        }
    }

    pub fn snapshot(&self) -> Stats {
        let total = |count| self.total(count);
        let (ended, loads) = (total(Count::LoadsEnded), total(Count::LoadsBegun));
        Stats {
            hits: total(Count::Hits),
            stale_hits: total(Count::StaleHits),
            misses: total(Count::Misses),
            fallbacks: total(Count::Fallbacks),
            loads,
            loads_in_flight: loads.saturating_sub(ended),
            abandoned_loads: total(Count::Abandoned),
            load_time: Duration::from_micros(total(Count::LoadMicros)),
            load_failures: total(Count::Failures),
            refresh_failures: total(Count::RefreshFailures),
            coalesced: total(Count::Coalesced),
            timeouts: total(Count::Timeouts),
            takeovers: total(Count::Takeovers),
            fenced: total(Count::Superseded),
            evictions: total(Count::Evictions),
            expiries: total(Count::Expiries),
            // The loading layer knows the rest.
            ..Stats::default()
        }
    }

    pub fn total(&self, count: Count) -> u64 {
        let rows = self.rows.iter().chain([&self.shared]);
        rows.map(|row| row[count as usize].load(Ordering::Relaxed)).fold(0, u64::wrapping_add)
    }
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn add_alone(cell: &AtomicU64, amount: u64) {
    cell.store(cell.load(Ordering::Relaxed).wrapping_add(amount), Ordering::Relaxed);
}

/// A small number that no other living thread has, once this one has counted anything.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) fn thread_number() -> usize {
    NUMBER.get()
}

const NO_NUMBER: usize = usize::MAX;

static TAKEN: LazyLock<LazyArray<AtomicBool>> = LazyLock::new(LazyArray::default);

thread_local! {
    /// A copy of `HELD` that needs no check for initialisation.
    static NUMBER: Cell<usize> = const { Cell::new(NO_NUMBER) };
    static HELD: ThreadNumber = ThreadNumber::take();
}

/// The lowest number that no other living thread has.
struct ThreadNumber(usize);

impl ThreadNumber {
    fn take() -> Self {
        let mut number = 0;
        // Acquire: we go on from the counts of the number's last holder.
        while TAKEN.get(number).swap(true, Ordering::Acquire) {
            number += 1;
        }
        NUMBER.set(number);
        Self(number)
    }
}

impl Drop for ThreadNumber {
    fn drop(&mut self) {
        NUMBER.set(NO_NUMBER);
        // Release: see `take`.
        TAKEN.get(self.0).store(false, Ordering::Release);
    }
}
