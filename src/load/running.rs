//! Which loaders the current thread is inside of, and which loaders wait for which.
//!
//! A task's loaders count only while it is being polled, so tasks that share a
//! thread are not taken for one another.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use parking_lot::Mutex;

use crate::runtime::sync::thread_local;

/// A thread takes so many ids at once, so that a load writes no shared line for its own.
const IDS_PER_BLOCK: u64 = 1 << 16;

/// A loader of the cache at this address, by the id of its flights. No flight has the id 0.
#[derive(Clone, Copy)]
struct LoaderId {
    cache: usize,
    id: u64,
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

/// Runs `work` as the loader of the flight with this id, and catches its panic.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) fn inside_one<T>(cache: usize, id: u64, work: impl FnOnce() -> T) -> thread::Result<T> {
    let is_outermost = FIRST.get().id == 0;
    if is_outermost {
        FIRST.set(LoaderId { cache, id });
    } else {
        push(cache, &[id]);
    }
    let result = catch_unwind(AssertUnwindSafe(work));
    if is_outermost {
        FIRST.set(LoaderId { cache, id: 0 });
    } else {
        pop(1);
    }
    result
}

/// As [`inside_one`], for the flights with these ids, of which there is one at least.
pub(super) fn inside<T>(cache: usize, ids: &[u64], work: impl FnOnce() -> T) -> thread::Result<T> {
    push(cache, &ids[1..]);
    let result = inside_one(cache, ids[0], work);
    pop(ids.len() - 1);
    result
}

#[cold]
fn push(cache: usize, ids: &[u64]) {
    with_others(|others| others.extend(ids.iter().map(|&id| LoaderId { cache, id })));
}

#[cold]
fn pop(count: usize) {
    with_others(|others| others.truncate(others.len().saturating_sub(count)));
}

/// How many waits there are of the first loader for the second. Only loaders that wait come here.
static WAITS: Mutex<BTreeMap<(u64, u64), usize>> = Mutex::new(BTreeMap::new());

/// While this lives, the loaders that its thread was inside of wait for another.
#[derive(Default)]
pub(super) struct WaitEdges(Vec<(u64, u64)>);

impl WaitEdges {
    /// `None` if the loader `awaited` waits for one of this thread's, directly or through others.
    pub fn begin(awaited: u64) -> Option<Self> {
        let first = FIRST.get();
        if first.id == 0 {
            return Some(Self::default());
        }
        let mut own: BTreeSet<_> =
            with_others(|others| others.iter().map(|loader| loader.id).collect());
        own.insert(first.id);

        let mut waits = WAITS.lock();
        let (mut seen, mut to_visit) = (BTreeSet::from([awaited]), vec![awaited]);
        while let Some(id) = to_visit.pop() {
            if own.contains(&id) {
                return None;
            }
            let next = waits.range((id, 0)..=(id, u64::MAX)).map(|(&(_, next), _)| next);
            to_visit.extend(next.filter(|&next| seen.insert(next)));
        }
        let edges: Vec<_> = own.into_iter().map(|id| (id, awaited)).collect();
        edges.iter().for_each(|&edge| *waits.entry(edge).or_default() += 1);
        Some(Self(edges))
    }
}

impl Drop for WaitEdges {
    fn drop(&mut self) {
        for edge in &self.0 {
            let mut waits = WAITS.lock();
            if let Some(count @ 2..) = waits.remove(edge) {
                waits.insert(*edge, count - 1);
            }
        }
    }
}
