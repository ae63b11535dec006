//! Time that somebody else keeps: the user's function, or a tokio runtime.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::{END_OF_TIME, Nanos, START, nanos};
use crate::runtime::util::contain_panic;

pub(super) struct ExternalTime {
    read: Box<dyn Fn() -> Duration + Send + Sync>,
    /// The first reading. Time since 1970 would use up most of a clock's 73 years.
    origin: Duration,
    /// Keeps the time from going back. Relaxed: a time publishes nothing else.
    latest: AtomicU64,
    #[cfg(feature = "tokio")]
    runtime: Option<(tokio::runtime::Handle, tokio::time::Instant)>,
}

impl ExternalTime {
    pub fn new(read: impl Fn() -> Duration + Send + Sync + 'static) -> Self {
        Self {
            origin: read(),
            read: Box::new(read),
            latest: AtomicU64::new(0),
            #[cfg(feature = "tokio")]
            runtime: None,
        }
    }

    pub fn now(&self) -> Nanos {
        let mut now = 0;
        // The cache reads the time in the middle of steps that must be finished.
        contain_panic(|| now = nanos((self.read)().saturating_sub(self.origin)));
        let now = (START + now).min(END_OF_TIME);
        match self.latest.load(Ordering::Relaxed) {
            latest if latest >= now => latest,
            _ => self.latest.fetch_max(now, Ordering::Relaxed).max(now),
        }
    }

    #[cfg(feature = "snapshot")]
    pub fn origin(&self) -> u64 {
        self.origin.as_nanos().try_into().unwrap_or(u64::MAX)
    }

    /// Whether only frequent looks can tell that an alarm has come due.
    pub fn may_jump_unseen(&self) -> bool {
        // When tokio's time jumps, its own timer rings the alarm.
        #[cfg(feature = "tokio")]
        if self.runtime.is_some() {
            return false;
        }
        true
    }
}

#[cfg(feature = "tokio")]
impl ExternalTime {
    pub fn of_current_runtime() -> Self {
        let (runtime, start) = (tokio::runtime::Handle::current(), tokio::time::Instant::now());
        // Panics now, and not at the first wait, if the runtime has no timer.
        drop(tokio::time::sleep_until(start));
        let handle = runtime.clone();
        let time = Self::new(move || {
            // Paused time is visible only inside its runtime, and the cache has threads outside.
            let _inside = handle.enter();
            start.elapsed()
        });
        Self { origin: Duration::ZERO, runtime: Some((runtime, start)), ..time }
    }

    /// Has the runtime call `ring` at `deadline`, so that paused time skips ahead to it.
    pub fn set_timer(
        &self,
        deadline: Nanos,
        ring: impl FnOnce() + Send + 'static,
    ) -> Option<RuntimeTimer> {
        // Paused time must not skip to the end of a wait that has no limit.
        let (runtime, start) = self.runtime.as_ref().filter(|_| deadline <= END_OF_TIME)?;
        let deadline = start.checked_add(Duration::from_nanos(deadline.saturating_sub(START)))?;
        let timer = runtime.spawn(async move {
            tokio::time::sleep_until(deadline).await;
            ring();
        });
        Some(RuntimeTimer(timer.abort_handle()))
    }
}

/// Cancels its timer when dropped.
#[cfg(feature = "tokio")]
pub(super) struct RuntimeTimer(tokio::task::AbortHandle);

#[cfg(feature = "tokio")]
impl Drop for RuntimeTimer {
    fn drop(&mut self) {
        self.0.abort();
    }
}
