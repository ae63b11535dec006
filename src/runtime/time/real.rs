//! Real time, from the operating system's monotonic clock.
//!
//! The processor's counter is quicker to read, but it can jump, stop or start again. So it only
//! ever measures the first millisecond after a thread has read the system's clock.

use std::cell::Cell;
use std::sync::{Once, OnceLock};
use std::thread;

use super::{Nanos, START};

/// How long a thread goes by the counter before it reads the system's clock again.
const COUNTER_TRUSTED_FOR: Nanos = 1_000_000;
/// A reading of the system's clock that took longer than this says too little about the counter.
const SLOWEST_READING: Nanos = 10_000;

static COUNTER: OnceLock<quanta::Clock> = OnceLock::new();

thread_local! {
    static ESTIMATOR: Cell<Estimator> = const { Cell::new(Estimator::NEW) };
}

/// All threads agree on this time, and it never goes back.
pub(crate) fn system_time() -> Nanos {
    START + system::monotonic()
}

/// Real time in the quickest way, which may lag by some milliseconds. Unlike the tick, it needs
/// none of this process's threads to have run.
#[inline]
pub(super) fn rough_time() -> Nanos {
    system::coarse().map_or_else(estimated_time, |time| START + time)
}

#[cfg(all(target_os = "linux", not(miri)))]
mod system {
    use rustix::time::{ClockId, clock_gettime};

    use super::Nanos;

    #[inline]
    fn read(clock: ClockId) -> Nanos {
        let time = clock_gettime(clock);
        time.tv_sec as Nanos * 1_000_000_000 + time.tv_nsec as Nanos
    }

    pub fn monotonic() -> Nanos {
        read(ClockId::Monotonic)
    }

    #[inline]
    pub fn coarse() -> Option<Nanos> {
        Some(read(ClockId::MonotonicCoarse))
    }
}

#[cfg(not(all(target_os = "linux", not(miri))))]
mod system {
    use std::sync::LazyLock;
    #[cfg(not(target_family = "wasm"))]
    use std::time::Instant;

    // The standard library has no clock in a browser. quanta reads the host's.
    #[cfg(target_family = "wasm")]
    use quanta::Instant;

    use crate::runtime::time::{Nanos, nanos};

    pub fn monotonic() -> Nanos {
        static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
        nanos(ORIGIN.elapsed())
    }

    pub fn coarse() -> Option<Nanos> {
        None
    }
}

/// [`system_time`] to within a few microseconds, and quicker once the counter is calibrated.
pub(super) fn estimated_time() -> Nanos {
    let Some(counter) = COUNTER.get() else { return system_time() };
    let mut estimator = ESTIMATOR.get();
    let now = estimator.read(|| counter.delta_as_nanos(0, counter.raw()), system_time);
    ESTIMATOR.set(estimator);
    now
}

/// Calibration takes 10 to 200 ms, so it has a thread of its own and nobody waits for it.
pub(super) fn start_calibration() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        // The first reading sets things up, which no hit should have to.
        system_time();
        let thread = thread::Builder::new().name("herdless-clock".into());
        // Without the thread, every reading is the system's. Miri has no counter.
        if !cfg!(miri) {
            _ = thread.spawn(|| _ = COUNTER.set(quanta::Clock::new()));
        }
    });
}

#[derive(Clone, Copy)]
struct Estimator {
    /// The counter as last read, and the time that it stood for.
    count: Nanos,
    time: Nanos,
    /// The greatest time so far. A counter that ran fast must not make the time go back.
    latest: Nanos,
    /// The count from which the system's clock has to be read again.
    trusted_until: Nanos,
}

impl Estimator {
    const NEW: Self = Self { count: 0, time: 0, latest: 0, trusted_until: 0 };

    fn read(&mut self, counter: impl Fn() -> Nanos, system: impl Fn() -> Nanos) -> Nanos {
        let count = counter();
        if self.count < count && count < self.trusted_until {
            (self.time, self.count) = (self.time + (count - self.count), count);
        } else {
            (self.time, self.count) = (system(), counter());
            let was_quick = self.count.wrapping_sub(count) < SLOWEST_READING;
            self.trusted_until =
                if was_quick { count.saturating_add(COUNTER_TRUSTED_FOR) } else { 0 };
        }
        self.latest = self.latest.max(self.time);
        self.latest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Nanos = 50_000;
    const FAULT_AT: Nanos = 10_000_000 + 7 * STEP;

    /// The worst error over 100 ms, and how often the system's clock was read.
    fn run(count_after_fault: fn(Nanos) -> Nanos) -> (Nanos, usize) {
        let (mut estimator, readings) = (Estimator::NEW, Cell::new(0));
        let (mut worst, mut latest) = (0, 0);
        for now in (0..100_000_000).step_by(STEP as usize) {
            let counter = || if now < FAULT_AT { now + (1 << 40) } else { count_after_fault(now) };
            let estimate = estimator.read(counter, || {
                readings.set(readings.get() + 1);
                now
            });
            assert!(estimate >= latest, "the time went back at {now}");
            (worst, latest) = (worst.max(estimate.abs_diff(now)), estimate);
        }
        (worst, readings.get())
    }

    #[test]
    fn a_sound_counter_spares_all_but_one_reading_a_millisecond() {
        assert_eq!(run(|now| now + (1 << 40)), (0, 100));
    }

    #[test]
    fn a_counter_that_starts_again_jumps_or_stops_does_no_harm() {
        assert_eq!(run(|now| now - FAULT_AT).0, 0);
        assert_eq!(run(|now| now + (1 << 50)).0, 0);
        assert_eq!(run(|_| Nanos::MAX).0, 0);
        assert_eq!(run(|_| FAULT_AT + (1 << 40)).0, 0);
    }

    #[test]
    fn a_counter_that_runs_fast_is_never_a_millisecond_ahead() {
        assert!(run(|now| 2 * now + (1 << 40)).0 < COUNTER_TRUSTED_FOR);
    }
}
