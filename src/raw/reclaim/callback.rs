//! Which caches' listeners and destructors are running on this thread.
//!
//! Either may write to its own cache. That write leaves its listener calls and its freeing to
//! the call that is already under way, so the stack does not grow.

use std::cell::Cell;
use std::ptr::{self, NonNull};

use crate::runtime::sync::thread_local;

/// Lies on the stack of `run`.
#[derive(Clone, Copy)]
struct Frame {
    arena: usize,
    /// Where a listener's frame takes further notices.
    queue: Option<NonNull<()>>,
    outer: *const Frame,
}

thread_local! {
    static INNERMOST: Cell<*const Frame> = const { Cell::new(ptr::null()) };
}

/// Runs `callbacks` for the arena at the address `arena`.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) fn run<R>(arena: usize, queue: Option<NonNull<()>>, callbacks: impl FnOnce() -> R) -> R {
    struct Leave(*const Frame);
    impl Drop for Leave {
        #[inline]
        fn drop(&mut self) {
            INNERMOST.set(self.0);
        }
    }
    let frame = Frame { arena, queue, outer: INNERMOST.get() };
    let _leave = Leave(frame.outer);
    INNERMOST.set(&raw const frame);
    callbacks()
}

#[inline]
fn find(matches: impl Fn(&Frame) -> bool) -> Option<Frame> {
    // SAFETY: a frame is listed only while its `run` is on this thread's stack.
    let read = |frame: *const Frame| unsafe { frame.as_ref() }.copied();
    std::iter::successors(read(INNERMOST.get()), |frame| read(frame.outer)).find(matches)
}

/// Whether the caller is inside a listener or destructor of `arena`.
#[inline]
pub(super) fn is_inside(arena: usize) -> bool {
    find(|frame| frame.arena == arena).is_some()
}

/// The queue of the listener of `arena` that the caller is inside.
pub(super) fn queue(arena: usize) -> Option<NonNull<()>> {
    find(|frame| frame.arena == arena && frame.queue.is_some())?.queue
}
