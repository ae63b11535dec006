//! The words of one flight that settle who may run its loader, and who lists it.

use std::sync::Arc;

use herdless_shim::race;
use herdless_shim::sync::{AtomicU64, Ordering};

use crate::Model;
use crate::flight::{Flight, Grant, Work};

const LEASE_END: u64 = 10;

pub fn models() -> Vec<Model> {
    vec![
        Model::showing("flight: spare | begin", [false, true], sparing),
        Model::showing("flight: stop | begin", [false, true], || {
            one_wins(Flight::revoke_if_queued)
        }),
        Model::showing("flight: take over | renew", [false, true], || {
            one_wins(|flight| flight.revoke(LEASE_END))
        }),
        Model::showing("flight: list | list | end", [false, true], listing),
    ]
}

fn queued() -> Arc<Flight<()>> {
    let (work, lease_end) = (Work::Loader, LEASE_END);
    Flight::new(None, Grant { id: 1, work, is_queued: true, takeovers: 0, lease_end })
}

/// Returns whether the load was spared. If so, its loader sees what the invalidation was for.
fn sparing() -> Option<bool> {
    let (flight, row) = (queued(), AtomicU64::new(0));
    let answers = race(2, |thread| {
        if thread == 0 {
            row.store(1, Ordering::Relaxed);
            return flight.spare();
        }
        assert!(flight.renew(LEASE_END, false));
        row.load(Ordering::Relaxed) == 1
    })?;
    assert!(!answers[0] || answers[1], "a spared load read the old row");
    Some(answers[0])
}

/// Returns whether the loader began. It does exactly if it was not stopped.
fn one_wins(stop: fn(&Flight<()>) -> bool) -> Option<bool> {
    let flight = queued();
    let answers =
        race(
            2,
            |thread| if thread == 0 { flight.renew(2 * LEASE_END, false) } else { stop(&flight) },
        )?;
    assert_ne!(answers[0], answers[1]);
    Some(answers[0])
}

/// Returns whether it was listed. Then one caller did that, and the loader's end sees its work.
fn listing() -> Option<bool> {
    let (flight, prepared) = (queued(), AtomicU64::new(0));
    let answers = race(3, |thread| {
        if thread == 0 {
            let is_listed = flight.end();
            assert!(
                !is_listed || prepared.load(Ordering::Relaxed) > 0,
                "the list is not there yet"
            );
            return is_listed;
        }
        prepared.fetch_add(1, Ordering::Relaxed);
        flight.mark_listed()
    })?;
    assert_eq!(u8::from(answers[0]), u8::from(answers[1]) + u8::from(answers[2]));
    Some(answers[0])
}
