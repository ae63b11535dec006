//! `metrics.rs` without its feature.

use std::sync::Arc;

use crate::engine::Engine;
use crate::load::Gate;
use crate::runtime::time::Nanos;

#[derive(Clone)]
pub(crate) struct Meter;

impl Meter {
    pub fn new<K, V>(_cache: &str, _engine: &Engine<K, V>, _gate: Option<&Arc<Gate>>) -> Self {
        Self
    }

    pub fn export<K, V>(&self, _engine: &Engine<K, V>) {}

    pub fn close<K, V>(&self, _engine: &Engine<K, V>) {}

    pub fn load_ended(&self, _load_time: Nanos) {}
}
