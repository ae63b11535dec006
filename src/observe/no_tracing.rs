//! `tracing.rs` without its feature.

use crate::value::backend::BackendState;
use crate::value::flight::Fault;

pub(crate) struct Tracer;

#[derive(Clone, Default)]
pub(crate) struct LoadSpan {}

impl LoadSpan {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn in_scope<R>(&self, work: impl FnOnce() -> R) -> R {
        work()
    }
}

impl Tracer {
    pub fn new(_cache: &str) -> Self {
        Self
    }

    pub fn has_subscriber() -> bool {
        false
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn span(&self, _keys: usize) -> LoadSpan {
        LoadSpan {}
    }

    pub fn background_span(&self, _is_awaited: bool) -> LoadSpan {
        LoadSpan {}
    }

    pub fn failed(&self, _span: &LoadSpan, _fault: &Fault, _had_value: bool, _is_background: bool) {
    }

    pub fn superseded(&self, _span: &LoadSpan) {}

    pub fn abandoned(&self, _span: &LoadSpan) {}

    pub fn dropped(&self, _span: &LoadSpan) {}

    pub fn backend_changed(&self, _state: BackendState) {}

    pub fn took_over(&self, _in_a_row: u32) {}

    pub fn timed_out(&self) {}

    pub fn overloaded(&self) {}
}
