//! What a pin is in a model.

use std::cell::Cell;

use super::control::is_racing;

/// What a pin is during the race.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pins {
    /// It only takes a slot. No memory is reused, and no pin's fence hides a weak ordering.
    Off,
    /// The real thing.
    On,
    /// As `On`, in a model that opens views. Their crossbeam-epoch runs on loom's own atomics.
    Crossbeam,
}

thread_local! {
    pub(super) static PINS: Cell<Pins> = const { Cell::new(Pins::Off) };
}

pub fn frees_memory() -> bool {
    !is_racing() || PINS.get() != Pins::Off
}
