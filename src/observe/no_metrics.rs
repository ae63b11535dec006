//! `metrics.rs` without its feature.

use super::Snapshot;
use crate::runtime::time::Nanos;
use crate::value::stats::Stats;

pub(crate) struct Meter;

impl Meter {
    pub fn new(_cache: &str, _counts_hits: bool) -> Self {
        Self
    }

    pub fn export(&self, _snapshot: impl FnOnce() -> Snapshot) {}

    pub fn close(&self, _stats: impl FnOnce() -> Stats) {}

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn load_ended(&self, _load_time: Nanos) {}
}
