//! The cap on running loads, and the queue behind it.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::runtime::signal::Signal;
use crate::runtime::sync::{AtomicBool, Mutex, Ordering};

pub(crate) struct Gate {
    /// Relaxed: a hint that spares callers with a stale value the lock.
    is_full: AtomicBool,
    longest_queue: usize,
    line: Mutex<Line>,
}

struct Line {
    /// Zero whenever anybody is waiting.
    free: usize,
    waiting: BTreeMap<u64, Arc<Signal<()>>>,
    serial: u64,
}

/// The right to run a load, or a place in the queue for it. Dropping it passes it on.
pub(crate) struct Place {
    gate: Arc<Gate>,
    queued: Option<(u64, Arc<Signal<()>>)>,
}

impl Gate {
    pub fn new(loads: usize, longest_queue: usize) -> Arc<Self> {
        let line = Mutex::new(Line { free: loads, waiting: BTreeMap::new(), serial: 0 });
        Arc::new(Self { is_full: AtomicBool::new(false), longest_queue, line })
    }

    pub fn is_full(&self) -> bool {
        self.is_full.load(Ordering::Relaxed)
    }

    pub fn queued(&self) -> usize {
        if self.is_full() { self.line.lock().waiting.len() } else { 0 }
    }

    /// `None` if there is no room to run, and no wish or room to queue.
    pub fn enter(self: &Arc<Self>, would_queue: bool) -> Option<Place> {
        let mut line = self.line.lock();
        let queued = if line.free > 0 {
            line.free -= 1;
            self.is_full.store(line.free == 0, Ordering::Relaxed);
            None
        } else if would_queue && line.waiting.len() < self.longest_queue {
            line.serial += 1;
            let (serial, turn) = (line.serial, Arc::new(Signal::new()));
            line.waiting.insert(serial, turn.clone());
            Some((serial, turn))
        } else {
            return None;
        };
        Some(Place { gate: self.clone(), queued })
    }
}

impl Place {
    /// What to wait for before running, if anything.
    pub fn turn(&self) -> Option<&Signal<()>> {
        self.queued.as_ref().map(|(_, turn)| &**turn)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut line = self.gate.line.lock();
        if self.queued.as_ref().is_some_and(|(serial, _)| line.waiting.remove(serial).is_some()) {
            return;
        }
        if let Some((_, next)) = line.waiting.pop_first() {
            drop(line);
            next.finish(());
        } else {
            line.free += 1;
            self.gate.is_full.store(false, Ordering::Relaxed);
        }
    }
}
