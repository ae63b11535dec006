//! `tracing.rs` without its feature.

use crate::value::flight::Fault;

#[derive(Clone)]
pub(crate) struct Tracer;

impl Tracer {
    pub fn new(_cache: &str) -> Self {
        Self
    }

    pub fn has_subscriber() -> bool {
        false
    }

    pub fn send_to_background(&mut self, _is_awaited: bool) {}

    pub fn around<F: Future>(&mut self, _keys: usize, load: F) -> F {
        load
    }

    pub fn failed(&self, _fault: &Fault, _had_value: bool) {}

    pub fn took_over(&self, _in_a_row: u32) {}

    pub fn fenced(&self) {}

    pub fn timed_out(&self) {}

    pub fn overloaded(&self) {}
}
