//! Counting the background loads, so that a shutdown can wait for them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::Services;
use crate::runtime::signal::Signal;

const CLOSED: usize = 1 << (usize::BITS - 1);

pub(super) struct Shutdown {
    /// How many background tasks there are, and whether the shutdown has begun. AcqRel: whoever
    /// ends the count shows the waiter what every task did.
    tasks: AtomicUsize,
    begun: Signal<()>,
    done: Signal<()>,
}

impl Default for Shutdown {
    fn default() -> Self {
        Self { tasks: AtomicUsize::new(0), begun: Signal::new(), done: Signal::new() }
    }
}

/// Keeps a shutdown waiting while it lives.
pub(super) struct InProgress<K, V>(Arc<Services<K, V>>);

impl<K, V> Services<K, V> {
    /// `None` once the shutdown has begun, except for a load that a running loader needs.
    pub(super) fn start_task(self: &Arc<Self>, is_nested: bool) -> Option<InProgress<K, V>> {
        let more =
            |tasks: usize| (tasks < CLOSED || is_nested && tasks > CLOSED).then(|| tasks + 1);
        self.shutdown.tasks.try_update(Ordering::AcqRel, Ordering::Relaxed, more).ok()?;
        Some(InProgress(self.clone()))
    }

    pub fn is_shutting_down(&self) -> bool {
        self.shutdown.begun.is_closed()
    }

    /// Is finished when the shutdown begins.
    pub fn shutdown_begun(&self) -> &Signal<()> {
        &self.shutdown.begun
    }

    /// Begins the shutdown. The signal is finished when the last background task has ended.
    pub fn shut_down(&self) -> &Signal<()> {
        if self.shutdown.tasks.fetch_or(CLOSED, Ordering::AcqRel) == 0 {
            self.shutdown.done.finish(());
        }
        self.shutdown.begun.finish(());
        &self.shutdown.done
    }
}

impl<K, V> Drop for InProgress<K, V> {
    fn drop(&mut self) {
        if self.0.shutdown.tasks.fetch_sub(1, Ordering::AcqRel) == CLOSED + 1 {
            self.0.shutdown.done.finish(());
        }
    }
}
