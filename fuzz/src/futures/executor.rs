//! One future, polled by hand.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake};

use super::backend::PlannedPanic;
use super::record::Origin;

pub type Boxed<T> = Pin<Box<dyn Future<Output = T> + Send>>;

pub struct Job {
    future: Boxed<()>,
    woken: Arc<Flag>,
    /// `Some` for a task that the cache spawned.
    pub spawned: Option<Origin>,
}

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl Job {
    pub fn new(future: impl Future<Output = ()> + Send + 'static, spawned: Option<Origin>) -> Self {
        Self { future: Box::pin(future), woken: Arc::new(Flag(true.into())), spawned }
    }

    pub fn is_woken(&self) -> bool {
        self.woken.0.load(Ordering::Relaxed)
    }

    /// True if the future has ended. Each poll has a new waker, and the older ones do nothing.
    pub fn poll(&mut self) -> bool {
        self.woken = Arc::new(Flag(false.into()));
        let waker = self.woken.clone().into();
        let poll = || self.future.as_mut().poll(&mut Context::from_waker(&waker)).is_ready();
        catch_unwind(AssertUnwindSafe(poll)).unwrap_or_else(|panic| {
            if panic.is::<PlannedPanic>() && self.spawned.is_none() {
                return true;
            }
            resume_unwind(panic)
        })
    }
}
