//! Which loads the current thread is inside of.
//!
//! A task's loads count only while it is being polled, so tasks that share a
//! thread are not taken for one another.

use std::cell::RefCell;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::task::Poll;
use std::thread;

use crate::runtime::sync::thread_local;

#[derive(Clone, Copy)]
pub(crate) struct Running {
    pub(super) cache: usize,
    pub(super) flight: u64,
}

thread_local! {
    static STACK: RefCell<Vec<Running>> = const { RefCell::new(Vec::new()) };
}

/// An exiting thread may have lost its stack, and then counts as outside every load.
fn with_stack<R: Default>(look: impl FnOnce(&mut Vec<Running>) -> R) -> R {
    STACK.try_with(|stack| look(&mut stack.borrow_mut())).unwrap_or_default()
}

pub(super) fn is_running(flight: u64) -> bool {
    with_stack(|stack| stack.iter().any(|load| load.flight == flight))
}

pub(super) fn is_loading_for(cache: usize) -> bool {
    with_stack(|stack| stack.iter().any(|load| load.cache == cache))
}

pub(crate) fn running_here() -> Vec<Running> {
    with_stack(|stack| stack.clone())
}

/// Runs `loader` inside `loads`, and catches its panic.
pub(super) async fn inside<T>(
    loads: &[Running],
    loader: impl Future<Output = T>,
) -> thread::Result<T> {
    let mut loader = pin!(loader);
    poll_fn(|context| {
        let depth = with_stack(|stack| {
            stack.extend_from_slice(loads);
            stack.len() - loads.len()
        });
        // The future is not polled again after a panic.
        let polled = catch_unwind(AssertUnwindSafe(|| loader.as_mut().poll(context)));
        with_stack(|stack| stack.truncate(depth));
        polled.map_or_else(|panic| Poll::Ready(Err(panic)), |polled| polled.map(Ok))
    })
    .await
}
