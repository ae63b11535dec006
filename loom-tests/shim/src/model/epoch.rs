//! crossbeam-epoch's interface, over the collector that a model chooses.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use super::control::is_racing;
use crate::mutex::Mutex;

/// What a pin is during the race.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pins {
    /// Nothing. No memory is reused, and no pin's fence hides a weak ordering.
    Off,
    /// The contract at its strictest: a grace period ends with the last pin that it waits for.
    Eager,
    /// The real crossbeam-epoch.
    Crossbeam,
}

thread_local! {
    pub(super) static PINS: Cell<Pins> = const { Cell::new(Pins::Off) };
}

pub fn frees_memory() -> bool {
    !is_racing() || PINS.get() != Pins::Off
}

#[derive(Default)]
pub struct Registry {
    last_pin: u64,
    pinned: Vec<u64>,
    /// Each waits for the pins up to its number.
    deferred: Vec<(u64, Box<dyn FnOnce() + Send>)>,
}

pub enum Collector {
    Simple(Arc<Mutex<Registry>>),
    Crossbeam(crossbeam_epoch::Collector),
}

pub enum LocalHandle {
    /// Each of its guards has a count of the `Rc`.
    Simple(Arc<Mutex<Registry>>, Rc<()>),
    Crossbeam(crossbeam_epoch::LocalHandle),
}

pub enum Guard {
    Off,
    Eager { shared: Arc<Mutex<Registry>>, number: u64, _handle: Rc<()> },
    Crossbeam(crossbeam_epoch::Guard),
}

impl Collector {
    #[expect(clippy::new_without_default)]
    pub fn new() -> Self {
        match PINS.get() {
            Pins::Off | Pins::Eager => Self::Simple(Arc::default()),
            Pins::Crossbeam => Self::Crossbeam(crossbeam_epoch::Collector::new()),
        }
    }

    pub fn register(&self) -> LocalHandle {
        match self {
            Self::Simple(registry) => LocalHandle::Simple(registry.clone(), Rc::default()),
            Self::Crossbeam(collector) => LocalHandle::Crossbeam(collector.register()),
        }
    }
}

impl LocalHandle {
    pub fn is_pinned(&self) -> bool {
        match self {
            Self::Simple(_, guards) => Rc::strong_count(guards) > 1,
            Self::Crossbeam(handle) => handle.is_pinned(),
        }
    }

    pub fn pin(&self) -> Guard {
        match self {
            Self::Simple(..) if !frees_memory() => Guard::Off,
            Self::Simple(shared, handle) => {
                let mut registry = shared.lock();
                let number = registry.last_pin + 1;
                registry.last_pin = number;
                registry.pinned.push(number);
                Guard::Eager { shared: shared.clone(), number, _handle: handle.clone() }
            }
            Self::Crossbeam(handle) => Guard::Crossbeam(handle.pin()),
        }
    }
}

impl Guard {
    pub fn defer<R>(&self, work: impl FnOnce() -> R + Send + 'static) {
        match self {
            Self::Off => {}
            Self::Eager { shared, .. } => {
                let mut registry = shared.lock();
                let last_pin = registry.last_pin;
                registry.deferred.push((last_pin, Box::new(|| drop(work()))));
            }
            Self::Crossbeam(guard) => guard.defer(work),
        }
    }

    pub fn flush(&self) {
        if let Self::Crossbeam(guard) = self {
            guard.flush();
        }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let Self::Eager { shared, number, .. } = self else { return };
        let mut registry = shared.lock();
        registry.pinned.retain(|pinned| pinned != number);
        let oldest = registry.pinned.first().copied().unwrap_or(u64::MAX);
        let due: Vec<_> = registry.deferred.extract_if(.., |(last, _)| *last < oldest).collect();
        drop(registry);
        due.into_iter().for_each(|(_, work)| work());
    }
}
