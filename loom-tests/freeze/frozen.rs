//! Holds one thread still while another makes a call.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use herdless_shim::{Step, with_hook};

use crate::calls::stored_values_dropped_here;

/// A call that takes more steps than this is spinning.
const MOST_STEPS: usize = 100_000;
/// Only a wait that goes round the shim lasts this long.
const WATCHDOG: Duration = Duration::from_secs(120);

/// What a call did while the other thread was frozen.
#[derive(Clone, Copy, Debug, Default)]
pub struct Conduct {
    pub used_a_lock: bool,
    pub waited: bool,
    pub dropped_a_stored_value: bool,
}

/// Runs `call` while `write` is frozen before its step `step`. `None` if it has no such step.
pub fn beside_frozen(
    step: usize,
    write: impl FnOnce() + Send,
    call: impl FnOnce(),
) -> Option<Conduct> {
    let ((frozen, on_frozen), (thaw, on_thaw)) = (mpsc::channel(), mpsc::channel::<()>());
    let mut steps = 0..;
    let freeze = move |_| {
        if steps.next() == Some(step) {
            frozen.send(()).unwrap();
            assert_eq!(on_thaw.recv_timeout(WATCHDOG), Err(RecvTimeoutError::Disconnected));
        }
    };
    thread::scope(|scope| {
        let writer = scope.spawn(|| with_hook(freeze, write));
        let conduct = on_frozen.recv().ok().map(|()| watch(call, thaw));
        // Unlike the scope, this waits for the thread's locals to be dropped.
        writer.join().unwrap();
        conduct
    })
}

/// Drops `thaw` when `call` ends, or as soon as it waits.
fn watch(call: impl FnOnce(), thaw: mpsc::Sender<()>) -> Conduct {
    let conduct = Rc::new(Cell::new(Conduct::default()));
    let (noted, mut thaw, mut steps) = (conduct.clone(), Some(thaw), 0);
    let note = move |step| {
        steps += 1;
        let mut conduct = noted.get();
        conduct.used_a_lock |= matches!(step, Step::Lock | Step::TryLock);
        conduct.waited |= step == Step::Wait || steps > MOST_STEPS;
        thaw.take_if(|_| conduct.waited);
        noted.set(conduct);
    };
    let dropped_before = stored_values_dropped_here();
    with_hook(note, call);
    let conduct = conduct.get();
    Conduct { dropped_a_stored_value: stored_values_dropped_here() > dropped_before, ..conduct }
}
