//! What the heap does over time. Each test has a short form, and a full one that is ignored:
//!
//! `cargo test --release --test heap -- --ignored --nocapture`

mod bursts;
mod failing_keys;
mod long_pin;
mod mixed_load;
mod shrinking;

use std::alloc::System;
use std::sync::{Mutex, MutexGuard, PoisonError};

use cap::Cap;

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

const MEBIBYTE: usize = 1 << 20;

/// The heap is the process's, so one test measures at a time.
struct Gauge {
    at_start: usize,
    _turn: MutexGuard<'static, ()>,
}

impl Gauge {
    fn new() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        Self { at_start: HEAP.allocated(), _turn }
    }

    fn bytes(&self) -> usize {
        HEAP.allocated().saturating_sub(self.at_start)
    }
}
