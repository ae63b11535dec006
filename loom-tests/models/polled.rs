//! Tasks that a model moves one poll at a time.

use std::sync::Arc;
use std::task::{Context, Poll};

use crate::fixture::{Bell, run_task};

/// A task that a model polls by hand.
pub struct Polled<'f, T> {
    task: std::pin::Pin<Box<dyn Future<Output = T> + 'f>>,
    bell: Arc<Bell>,
}

impl<'f, T> Polled<'f, T> {
    pub fn new(task: impl Future<Output = T> + 'f) -> Self {
        Self { task: Box::pin(task), bell: Arc::default() }
    }

    /// Polls it once, and it must then be waiting.
    pub fn waiting(task: impl Future<Output = T> + 'f) -> Self {
        let mut task = Self::new(task);
        assert!(task.poll().is_pending());
        task
    }

    pub fn poll(&mut self) -> Poll<T> {
        let (bell, waker) = Bell::new();
        self.bell = bell;
        self.task.as_mut().poll(&mut Context::from_waker(&waker))
    }

    /// Whether it has been woken since it was last polled.
    pub fn is_woken(&self) -> bool {
        self.bell.has_rung()
    }

    pub fn finish(self) -> T {
        run_task(self.task)
    }
}

/// Is pending the first time that it is polled, and wakes nobody.
pub async fn second_poll() {
    let mut is_first = true;
    std::future::poll_fn(|_| {
        if std::mem::take(&mut is_first) { Poll::Pending } else { Poll::Ready(()) }
    })
    .await;
}
