//! Counting the background loads, so that a shutdown can wait for them.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::runtime::signal::Signal;

const CLOSED: usize = 1 << (usize::BITS - 1);

pub(crate) struct Shutdown {
    /// How many background tasks there are, and whether the shutdown has begun. AcqRel: whoever
    /// ends the count shows the waiter what every task did.
    tasks: AtomicUsize,
    pub begun: Signal<()>,
    done: Signal<()>,
}

impl Default for Shutdown {
    fn default() -> Self {
        Self { tasks: AtomicUsize::new(0), begun: Signal::new(), done: Signal::new() }
    }
}

impl Shutdown {
    /// False once the shutdown has begun, except for a load that a running loader needs.
    pub(super) fn start_task(&self, is_nested: bool) -> bool {
        let more =
            |tasks: usize| (tasks < CLOSED || is_nested && tasks > CLOSED).then(|| tasks + 1);
        self.tasks.try_update(Ordering::AcqRel, Ordering::Relaxed, more).is_ok()
    }

    pub(super) fn end_task(&self) {
        if self.tasks.fetch_sub(1, Ordering::AcqRel) == CLOSED + 1 {
            self.done.finish(());
        }
    }

    /// The signal is finished when the last background task has ended.
    pub fn begin(&self) -> &Signal<()> {
        if self.tasks.fetch_or(CLOSED, Ordering::AcqRel) == 0 {
            self.done.finish(());
        }
        self.begun.finish(());
        &self.done
    }
}
