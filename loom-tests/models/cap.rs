//! The gate that caps running loads.

use std::cell::Cell;

use herdless_shim::race;
use herdless_shim::sync::{AtomicU64, Ordering, PlainMemory};

use crate::Model;
use crate::fixture::{Bell, run_task};
use crate::gate::{Entered, Gate, StripeIndex, Turn};

/// How long a permit is kept for a refresh. The gate only passes it on.
const HOLD: u64 = 1;

pub fn models() -> Vec<Model> {
    vec![
        Model::showing("gate: 2 loads, 1 permit", [2], || crowd(2, 1, 1)),
        Model::showing("gate: 3 loads, 1 permit", [3], || crowd(3, 1, 2)).bounded(2),
        Model::showing("gate: 3 loads, 2 stripes", [3], || crowd(3, 2, 1)).bounded(2),
        Model::showing("gate: 3 loads, 1 permit, a queue of 1", [2, 3], || crowd(3, 1, 1))
            .bounded(2),
        Model::showing("gate: leave either stripe | enter", [0, 1], either_stripe).bounded(2),
        Model::showing("gate: leave | give up the queue", [()], cancelled),
        Model::showing("gate: leave | refresh", [false], refresh),
        Model::showing("gate: leave | ask for a reservation", [false, true], reserving),
        Model::showing("gate: reservation, use | expire", [false, true], expiring),
    ]
}

/// A gate with a stripe for each permit.
fn gate(permits: usize, longest_queue: usize) -> Gate {
    Gate::new(permits, longest_queue, permits)
}

fn queue(gate: &Gate) -> Turn {
    let Entered::Queued(turn) = gate.enter(true, false) else { panic!("the gate is not full") };
    turn
}

/// Enters as a load does, and waits for its turn. `None` if the queue is full.
fn enter(gate: &Gate, home: usize) -> Option<StripeIndex> {
    gate.try_enter(home).or_else(|| match gate.enter(false, false) {
        Entered::Now(stripe) => Some(stripe),
        Entered::QueueFull => None,
        Entered::Queued(turn) => {
            run_task(turn.granted.finished());
            Some(gate.end_turn(&turn).expect("a granted turn has a permit"))
        }
    })
}

fn leave(gate: &Gate, stripe: StripeIndex) {
    assert!(gate.leave(stripe).is_none(), "a permit was kept, and nobody asked");
}

fn give_up(gate: &Gate, turn: &Turn) {
    gate.end_turn(turn).into_iter().for_each(|stripe| leave(gate, stripe));
}

fn assert_has_free(gate: &Gate, permits: usize) {
    assert_eq!(gate.queued(), 0);
    let taken = std::iter::from_fn(|| gate.try_enter(0)).count();
    assert_eq!(taken, permits, "a permit was lost or made");
}

/// Returns how many loads ran.
fn crowd(loads: usize, permits: usize, longest_queue: usize) -> Option<usize> {
    let (gate, running) = (gate(permits, longest_queue), AtomicU64::new(0));
    let ran = race(loads, |thread| {
        let stripe = enter(&gate, thread)?;
        assert!(running.fetch_add(1, Ordering::Relaxed) < permits as u64, "the cap was exceeded");
        running.fetch_sub(1, Ordering::Relaxed);
        leave(&gate, stripe);
        Some(())
    })?;
    assert_has_free(&gate, permits);
    Some(ran.into_iter().flatten().count())
}

/// A caller gets a permit whichever stripe it is freed in, and follows the load that had it.
fn either_stripe() -> Option<StripeIndex> {
    let (gate, backend) = (gate(2, 1), [PlainMemory::new(), PlainMemory::new()]);
    let held = [0, 1].map(|home| gate.try_enter(home).unwrap());
    let stripes = race(3, |thread| {
        let stripe = held.get(thread).copied().unwrap_or_else(|| enter(&gate, 0).unwrap());
        backend[stripe].write();
        if thread < held.len() {
            leave(&gate, stripe);
        }
        stripe
    })?;
    assert_has_free(&gate, 1);
    Some(stripes[2])
}

/// A permit that is handed to a caller just as it gives up goes on to the next.
fn cancelled() -> Option<()> {
    let (gate, (bell, waker)) = (gate(1, 2), Bell::new());
    let running = gate.try_enter(0).unwrap();
    let (first, last) = (queue(&gate), queue(&gate));
    assert!(last.granted.poll(&mut None, &waker).is_none());
    race(2, |thread| if thread == 0 { leave(&gate, running) } else { give_up(&gate, &first) })?;
    assert!(bell.has_rung() && gate.try_enter(0).is_none());
    give_up(&gate, &last);
    assert_has_free(&gate, 1);
    Some(())
}

/// Returns whether a refresh that is not urgent overtook the caller in the queue.
fn refresh() -> Option<bool> {
    let gate = gate(1, 1);
    let (running, queued) = (gate.try_enter(0).unwrap(), queue(&gate));
    let entered = race(2, |thread| match thread {
        0 => gate.try_enter(0).is_some(),
        _ => gate.leave(running).is_some(),
    })?;
    assert!(queued.granted.result().is_some());
    Some(entered[0])
}

/// Returns whether the permit was kept for the refresh. If not, the caller in the queue has it.
fn reserving() -> Option<bool> {
    let (gate, reservation) = (gate(1, 1), Cell::new(None));
    let (running, queued) = (gate.try_enter(0).unwrap(), queue(&gate));
    race(2, |thread| match thread {
        0 => assert!(gate.enter_to_refresh(HOLD).is_none(), "it had not asked before"),
        _ => reservation.set(gate.leave(running)),
    })?;
    let is_kept = reservation.take().is_some();
    assert_eq!(queued.granted.result().is_none(), is_kept);
    if is_kept {
        // The next turn is the queue's, even if another refresh asks.
        let stripe = gate.enter_to_refresh(HOLD).expect("the permit was kept");
        assert!(gate.enter_to_refresh(HOLD).is_none());
        leave(&gate, stripe);
    }
    assert!(gate.end_turn(&queued).is_some() && gate.try_enter(0).is_none());
    Some(is_kept)
}

/// Returns whether the refresh got the permit that was kept. Otherwise the queue does.
fn expiring() -> Option<bool> {
    let gate = gate(1, 1);
    let (running, queued) = (gate.try_enter(0).unwrap(), queue(&gate));
    assert!(gate.enter_to_refresh(HOLD).is_none());
    let serial = gate.leave(running).expect("a reservation").serial;
    let permits = race(2, |thread| match thread {
        0 => gate.enter_to_refresh(HOLD),
        _ => gate.expire(serial).inspect(|&stripe| leave(&gate, stripe)),
    })?;
    assert!(permits[0].xor(permits[1]).is_some(), "a permit was lost or made");
    assert_eq!(queued.granted.result().is_some(), permits[1].is_some());
    Some(permits[0].is_some())
}
