//! Makes loom try every thread before every step.
//!
//! Loom 0.7 switches threads only where it sees a race, and it remembers only a
//! word's last access: a thread's own load hides another's from the CAS that
//! follows, and that order is never tried. So each step ends by touching one
//! marker, which to loom is a race with the step before it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use loom::sync::Mutex;

use super::control::current_thread;
use super::search::{Event, History, Search};

thread_local! {
    /// A mutex that stays locked. Trying it is a conflict, but orders no memory.
    static MARKER: RefCell<Option<Rc<Mutex<()>>>> = const { RefCell::new(None) };
    static IS_CUT: Cell<bool> = const { Cell::new(false) };
    /// `None` if loom has steps that the shim does not see.
    pub static SEARCH: RefCell<Option<Search>> = const { RefCell::new(None) };
}

pub fn restart() {
    let marker = Rc::new(Mutex::new(()));
    std::mem::forget(marker.lock());
    MARKER.set(Some(marker));
    IS_CUT.set(false);
    SEARCH.with_borrow_mut(|search| search.as_mut().map(Search::restart));
}

/// Whether the rest of this execution only runs to its end, on plain memory.
pub fn is_cut() -> bool {
    IS_CUT.get()
}

pub fn cut() {
    IS_CUT.set(true);
    loom::skip_branch();
}

/// Lets any thread go next.
pub fn take_turns() {
    let marker = MARKER.with_borrow(Clone::clone).expect("a race has begun");
    assert!(marker.try_lock().is_err());
}

/// Runs `work` as part of the step that has begun.
pub fn without_switching<R>(work: impl FnOnce() -> R) -> R {
    loom::stop_exploring();
    let result = work();
    loom::explore();
    result
}

/// Ends a step. Loom answers the race on the marker with a switch before the step.
pub fn end_step() {
    without_switching(take_turns);
}

/// Returns the name of the thread's history with `event`.
pub fn record(event: Event) -> History {
    let thread = current_thread();
    let (is_new, history) = SEARCH.with_borrow_mut(|search| match search {
        Some(search) if !is_cut() => (search.record(thread, event), search.history(thread)),
        _ => (true, History::default()),
    });
    if !is_new {
        cut();
    }
    history
}

/// Ends the exploring of a thread that found a lock taken. That changes nothing, so
/// the state is explored from before the attempt; but under a bound, a switch is now free.
pub fn refused() {
    if SEARCH.with_borrow(|search| search.as_ref().is_some_and(|search| !search.is_bounded)) {
        cut();
    }
}
