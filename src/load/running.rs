//! Which loaders the current thread is inside of.
//!
//! A task's loaders count only while it is being polled, so tasks that share a
//! thread are not taken for one another.

use std::cell::{Cell, RefCell};
use std::ops::RangeInclusive;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use crate::runtime::sync::thread_local;

/// A thread takes so many ids at once, so that a load writes no shared line for its own.
const IDS_PER_BLOCK: u64 = 1 << 16;

/// A loader of the cache at this address, by the id of its flights. No flight has the id 0.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LoaderId {
    pub cache: usize,
    pub id: u64,
}

impl LoaderId {
    pub fn all_of(cache: usize) -> RangeInclusive<Self> {
        Self { cache, id: 0 }..=Self { cache, id: u64::MAX }
    }
}

thread_local! {
    static NEXT_ID: Cell<u64> = const { Cell::new(0) };
    /// The outermost loader, which is mostly the only one.
    static FIRST: Cell<LoaderId> = const { Cell::new(LoaderId { cache: 0, id: 0 }) };
    static OTHERS: RefCell<Vec<LoaderId>> = const { RefCell::new(Vec::new()) };
}

#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) fn new_id() -> u64 {
    static NEXT_BLOCK: AtomicU64 = AtomicU64::new(IDS_PER_BLOCK);
    let mut id = NEXT_ID.get();
    if id.is_multiple_of(IDS_PER_BLOCK) {
        // Relaxed: only uniqueness matters.
        id = NEXT_BLOCK.fetch_add(IDS_PER_BLOCK, Ordering::Relaxed);
    }
    NEXT_ID.set(id + 1);
    id
}

/// An exiting thread may have lost the others, and then knows only its outermost loader.
fn with_others<R: Default>(look: impl FnOnce(&mut Vec<LoaderId>) -> R) -> R {
    OTHERS.try_with(|others| look(&mut others.borrow_mut())).unwrap_or_default()
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn any(matches: impl Fn(&LoaderId) -> bool) -> bool {
    let first = FIRST.get();
    first.id != 0 && (matches(&first) || with_others(|others| others.iter().any(matches)))
}

#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) fn is_running(id: u64) -> bool {
    any(|loader| loader.id == id)
}

#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) fn is_loading_for(cache: usize) -> bool {
    any(|loader| loader.cache == cache)
}

pub(super) fn is_loading() -> bool {
    any(|_| true)
}

pub(super) fn loaders() -> Vec<LoaderId> {
    if !is_loading() {
        return Vec::new();
    }
    let mut loaders = with_others(|others| others.clone());
    loaders.push(FIRST.get());
    loaders
}

/// Runs `work` as this loader, and catches its panic.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) fn inside<T>(loader: LoaderId, work: impl FnOnce() -> T) -> thread::Result<T> {
    let is_outermost = FIRST.get().id == 0;
    if is_outermost {
        FIRST.set(loader);
    } else {
        push(loader);
    }
    let result = catch_unwind(AssertUnwindSafe(work));
    if is_outermost {
        FIRST.set(LoaderId { id: 0, ..loader });
    } else {
        pop();
    }
    result
}

#[cold]
fn push(loader: LoaderId) {
    with_others(|others| others.push(loader));
}

#[cold]
fn pop() {
    with_others(Vec::pop);
}
