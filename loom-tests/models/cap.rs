//! The gate that caps running loads.

use std::cell::Cell;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use herdless_shim::race;
use herdless_shim::sync::{AtomicU64, Ordering};

use crate::Model;
use crate::fixture::{Bell, run_task};
use crate::gate::{Gate, Place};

pub fn models() -> Vec<Model> {
    vec![
        Model::showing("gate: 2 loads, 1 place", [2], || crowd(2, 1, 1)),
        Model::showing("gate: 3 loads, 1 place", [3], || crowd(3, 1, 2)).bounded(3),
        Model::showing("gate: 3 loads, 2 places", [3], || crowd(3, 2, 1)).bounded(3),
        Model::showing("gate: 3 loads, 1 place, a queue of 1", [2, 3], || crowd(3, 1, 1)),
        Model::showing("gate: leave | give up the queue", [()], cancelled),
        Model::showing("gate: leave | refresh", [false], refresh),
    ]
}

fn await_turn(place: &Place) {
    let Some(turn) = place.turn() else { return };
    let mut seat = None;
    run_task(poll_fn(|context| {
        seat = turn.result().is_none().then(|| turn.park(context.waker().clone())).flatten();
        if seat.is_some() { Poll::Pending } else { Poll::Ready(()) }
    }));
}

fn assert_has_free(gate: &Arc<Gate>, places: usize) {
    assert!(!gate.is_full());
    let taken: Vec<_> = std::iter::from_fn(|| gate.enter(false)).collect();
    assert_eq!(taken.len(), places, "a place was lost or made");
}

/// Returns how many loads ran.
fn crowd(loads: usize, places: usize, longest_queue: usize) -> Option<usize> {
    let (gate, running) = (Gate::new(places, longest_queue), AtomicU64::new(0));
    let ran = race(loads, |_| {
        let place = gate.enter(true)?;
        await_turn(&place);
        assert!(running.fetch_add(1, Ordering::Relaxed) < places as u64, "the cap was exceeded");
        Some(running.fetch_sub(1, Ordering::Relaxed))
    })?;
    assert_has_free(&gate, places);
    Some(ran.into_iter().flatten().count())
}

/// A place that is handed to a caller just as it gives up goes on to the next.
fn cancelled() -> Option<()> {
    let (gate, (bell, waker)) = (Gate::new(1, 2), Bell::new());
    let leaving = [(); 2].map(|()| Cell::new(gate.enter(true)));
    let last = gate.enter(true).unwrap();
    let seat = last.turn().unwrap().park(waker);
    race(2, |thread| drop(leaving[thread].take()))?;
    assert!(bell.has_rung() && gate.is_full());
    drop(seat);
    drop(last);
    assert_has_free(&gate, 1);
    Some(())
}

/// Returns whether a refresh overtook the caller in the queue.
fn refresh() -> Option<bool> {
    let gate = Gate::new(1, 1);
    let (running, queued) = (Cell::new(gate.enter(true)), gate.enter(true).unwrap());
    let entered =
        race(
            2,
            |thread| {
                if thread == 0 { gate.enter(false).is_some() } else { running.take().is_none() }
            },
        )?;
    assert!(queued.turn().unwrap().result().is_some());
    Some(entered[0])
}
