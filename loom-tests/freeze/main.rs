//! Freezes a real thread before each step of a write, and makes other calls meanwhile.
//!
//! The shim reports every atomic access and every use of a lock. A call that would
//! wait for the frozen thread says so through its hook, so nothing here is timed.

mod calls;
mod costs;
mod frozen;

use calls::{Probe, Scene, WRITES, Write};
use frozen::{Conduct, beside_frozen};

/// Makes `probe`'s call beside `write`, frozen at each of its steps in turn.
fn at_every_step(write: &Write, probe: &Probe) -> Vec<Conduct> {
    let mut seen = Vec::new();
    for step in 0.. {
        let (scene, lease) = Scene::new(probe.phase, write.fills_the_cache);
        let conduct = beside_frozen(step, || (write.call)(&scene), || (probe.call)(&scene, lease));
        scene.check();
        let Some(conduct) = conduct else { break };
        seen.push(conduct);
    }
    assert!(!seen.is_empty(), "{} has no steps", write.name);
    seen
}

fn assert_never(probes: &[Probe], is_forbidden: fn(&Conduct) -> bool) {
    for probe in probes {
        let mut freezes = 0;
        for write in WRITES {
            let seen = at_every_step(write, probe);
            if let Some(step) = seen.iter().position(is_forbidden) {
                panic!("{}, with {} frozen at {step}: {:?}", probe.name, write.name, seen[step]);
            }
            freezes += seen.len();
        }
        println!("{freezes:>5} freezes  {}", probe.name);
    }
}

#[test]
fn reads_take_no_lock_and_drop_nothing() {
    assert_never(calls::READS, |conduct| {
        conduct.used_a_lock || conduct.waited || conduct.dropped_a_stored_value
    });
}

#[test]
fn changes_to_a_present_key_never_wait() {
    assert_never(calls::CHANGES, |conduct| conduct.waited);
}

#[test]
fn try_insert_never_waits() {
    assert_never(&[calls::TRY_INSERT], |conduct| conduct.waited);
}

/// Shows that the freezes reach inside the locks, and that a wait is noticed.
#[test]
fn admitting_a_key_does_wait_for_a_thread_frozen_in_the_lock() {
    for write in WRITES.iter().filter(|write| write.takes_the_lock) {
        let seen = at_every_step(write, &calls::ADMIT);
        assert!(seen.iter().any(|conduct| conduct.waited), "{}", write.name);
        assert!(seen.iter().any(|conduct| !conduct.waited), "{}", write.name);
    }
}
