//! Waiting for removed values to be dropped, which keeps memory within its bound.
//!
//! No write waits for that by itself. Only a call that adds a value has to, and it does so apart
//! from its write: a thread by sleeping, and a task by returning `Pending`.

use std::time::Duration;

use super::Engine;
pub(crate) use crate::raw::reclaim::MemoryWait;
use crate::runtime::park::Caller;
use crate::runtime::sync::sleep;

impl<K, V> Engine<K, V> {
    /// One load, of a line that seldom changes.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn is_over_memory_limit(&self) -> bool {
        self.table.is_over_memory_limit()
    }

    /// How long to pause before asking again. `None` if the call may go on.
    pub fn next_pause(&self, wait: &mut MemoryWait) -> Option<Duration> {
        self.table.next_pause(wait)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn wait_for_memory(&self) {
        if self.is_over_memory_limit() {
            self.sleep_for_memory();
        }
    }

    #[cold]
    fn sleep_for_memory(&self) {
        let mut wait = MemoryWait::default();
        while let Some(pause) = self.next_pause(&mut wait) {
            sleep(pause);
        }
    }

    pub async fn wait_for_memory_async(&self) {
        let mut wait = MemoryWait::default();
        while self.is_over_memory_limit()
            && let Some(pause) = self.next_pause(&mut wait)
        {
            Box::pin(Caller::Task.pause(pause)).await;
        }
    }
}
