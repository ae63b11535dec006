//! The permits of the load cap: the stripes, the gate's queue, and the news that is posted to it.

use std::cell::Cell;
use std::sync::Arc;

use herdless_shim::race;
use herdless_shim::sync::{AtomicU64, Ordering, PlainMemory};

use crate::Model;
use crate::fixture::{Bell, run_task};
use crate::gate::{Backend, BackendSettings, LeaseSetting, Permit, Refresh, Request};

pub fn models() -> Vec<Model> {
    vec![
        Model::showing("gate: 2 loads, 1 permit", [2], || crowd(2, 1, false)),
        Model::showing("gate: 2 watched loads, 1 permit", [2], || crowd(2, 1, true)).bounded(3),
        Model::showing("gate: 3 loads, 1 permit, a queue of 1", [2, 3], || crowd(3, 1, false))
            .bounded(2),
        Model::showing("gate: 3 loads, 2 stripes", [3], || crowd(3, 2, false)).bounded(2),
        Model::showing("gate: a load follows the one that it replaces", [()], in_order),
        Model::showing("gate: leave | give up the queue", [()], cancelled),
        Model::showing("gate: leave | lower the cap", [()], lowered),
        Model::showing("gate: leave | ask for a permit to be kept", [false, true], keeping),
    ]
}

/// It has a stripe for each permit, and room for one load in its queue.
fn backend(permits: usize, watches: bool) -> Arc<Backend> {
    Backend::new(BackendSettings {
        cap: Some(permits),
        longest_queue: 1,
        controls_congestion: true,
        judges: true,
        lease: LeaseSetting { time: 1_000, is_fixed: true },
        cores: permits,
        watches,
        clock: Default::default(),
        view: Default::default(),
        on_change: Box::new(|_| {}),
    })
}

fn request(always_queues: bool) -> Request {
    Request { deadline: u64::MAX, always_queues, ..Request::default() }
}

fn queue(backend: &Arc<Backend>) -> Permit<'_> {
    backend.enter(request(true)).filter(|permit| permit.turn().is_some()).expect("the cap is full")
}

/// Enters as a load does, and waits for its turn. `None` if the queue is full.
fn enter(backend: &Arc<Backend>) -> Option<Permit<'_>> {
    let permit = backend.enter(request(false))?;
    assert!(permit.turn().is_none_or(|turn| *run_task(turn.finished())));
    Some(permit)
}

fn is_granted(permit: &Permit<'_>) -> bool {
    permit.turn().is_none_or(|turn| turn.result().is_some())
}

fn assert_has_free(backend: &Backend, permits: usize) {
    assert_eq!(backend.report().queued, 0);
    let taken = std::iter::from_fn(|| backend.try_enter(0)).take(permits + 1).count();
    assert_eq!(taken, permits, "a permit was lost or made");
}

/// Returns how many loads ran.
fn crowd(loads: usize, permits: usize, watches: bool) -> Option<usize> {
    let (backend, running) = (backend(permits, watches), AtomicU64::new(0));
    let ran = race(loads, |_| {
        let _permit = enter(&backend)?;
        assert!(running.fetch_add(1, Ordering::Relaxed) < permits as u64, "the cap was exceeded");
        running.fetch_sub(1, Ordering::Relaxed);
        Some(())
    })?;
    assert_has_free(&backend, permits);
    Some(ran.into_iter().flatten().count())
}

fn in_order() -> Option<()> {
    let (backend, connection) = (backend(1, false), PlainMemory::new());
    race(2, |_| enter(&backend).map(|_permit| connection.write()).expect("the queue has room"))?;
    Some(())
}

/// A permit that is handed to a caller just as it gives up goes on to the next.
fn cancelled() -> Option<()> {
    let (backend, (bell, waker)) = (backend(1, false), Bell::new());
    let leaving = [enter(&backend), Some(queue(&backend))].map(Cell::new);
    let last = queue(&backend);
    assert!(last.turn()?.poll(&mut None, &waker).is_none());
    race(2, |thread| drop(leaving[thread].take()))?;
    assert!(bell.has_rung() && backend.try_enter(0).is_none());
    drop(last);
    assert_has_free(&backend, 1);
    Some(())
}

/// A permit of the old cap does not come back on top of the new one.
fn lowered() -> Option<()> {
    let backend = backend(2, false);
    let (running, staying) = (Cell::new(enter(&backend)), enter(&backend));
    race(2, |thread| if thread == 0 { drop(running.take()) } else { backend.set_cap(Some(1)) })?;
    assert_has_free(&backend, 0);
    drop(staying);
    assert_has_free(&backend, 1);
    Some(())
}

/// Returns whether the permit was kept for the refresh. If not, the caller in the queue has it.
fn keeping() -> Option<bool> {
    let backend = backend(1, false);
    let (running, queued) = (Cell::new(enter(&backend)), queue(&backend));
    let refresh =
        || backend.enter_to_refresh(Refresh { hash: 1, due_since: None, needed_by: 9 }, 0);
    assert!(refresh().is_none(), "the key is not known to be hot");
    race(2, |thread| match thread {
        0 => assert!(refresh().is_none(), "it had not asked before"),
        _ => drop(running.take()),
    })?;
    let is_kept = !is_granted(&queued);
    if is_kept {
        let permit = refresh().expect("the permit was kept");
        // The next turn is the queue's, even if another refresh asks.
        assert!(refresh().is_none());
        drop(permit);
    }
    assert!(is_granted(&queued) && backend.try_enter(0).is_none());
    Some(is_kept)
}
