//! Real time, and the thread that feeds the coarse tick. It runs no user code.
//!
//! The thread withdraws the tick and sleeps after every stretch of work. The
//! next reader takes the exact time and wakes it, so an idle process pays nothing.

use std::sync::LazyLock;
use std::thread::{self, Thread};
use std::time::Duration;

use super::{COARSE, NO_TICK, Nanos};

const PERIOD: Duration = Duration::from_millis(1);
const TICKS_IN_A_STRETCH: u32 = 200;

static ORIGIN: LazyLock<(quanta::Clock, u64)> = LazyLock::new(|| {
    let clock = quanta::Clock::new();
    let origin = clock.raw();
    (clock, origin)
});

/// Without a thread the tick stays withdrawn, and the clock is merely precise.
static TICKER: LazyLock<Option<Thread>> = LazyLock::new(|| {
    let spawned = thread::Builder::new().name("herdless-clock".into()).spawn(run);
    spawned.ok().map(|handle| handle.thread().clone())
});

/// Pays for quanta's calibration now, so that no read does.
pub(super) fn calibrate() {
    LazyLock::force(&ORIGIN);
}

pub(super) fn start() {
    calibrate();
    LazyLock::force(&TICKER);
}

pub(super) fn wake() {
    if let Some(ticker) = &*TICKER {
        ticker.unpark();
    }
}

pub(super) fn real_time() -> Nanos {
    let (clock, origin) = &*ORIGIN;
    clock.delta_as_nanos(*origin, clock.raw())
}

fn run() {
    loop {
        thread::park();
        for _ in 0..TICKS_IN_A_STRETCH {
            COARSE.tick.set(real_time());
            thread::sleep(PERIOD);
        }
        // Spend the wake-ups of readers that came as this stretch began.
        thread::park_timeout(Duration::ZERO);
        COARSE.tick.set(NO_TICK);
    }
}
