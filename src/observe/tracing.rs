//! A span around each load, and events for what goes wrong.

use std::sync::Arc;

use tracing::subscriber::NoSubscriber;
use tracing::{Id, Instrument, Span, debug, debug_span, dispatcher, warn};

use crate::value::flight::Fault;

const TARGET: &str = "herdless";

/// A cache has one, and each lease a copy that keeps its load's span.
#[derive(Clone)]
pub(crate) struct Tracer {
    cache: Arc<str>,
    span: Span,
    is_background: bool,
}

impl Tracer {
    pub fn new(cache: &str) -> Self {
        Self { cache: cache.into(), span: Span::none(), is_background: false }
    }

    /// Another crate may have turned the feature on in a program that has none.
    pub fn has_subscriber() -> bool {
        dispatcher::get_default(|current| !current.is::<NoSubscriber>())
    }

    fn open(&self, parent: Option<Id>, keys: usize) -> Span {
        debug_span!(target: TARGET, parent: parent, "load", cache = &*self.cache, keys)
    }

    /// Opens the span of a load that is about to leave its caller's task. One that
    /// is not awaited only follows from the caller's span, which a child would hold open.
    pub fn send_to_background(&mut self, is_awaited: bool) {
        let caller = Span::current();
        self.is_background = true;
        if is_awaited {
            self.span = self.open(caller.id(), 1);
        } else {
            self.span = self.open(None, 1);
            self.span.follows_from(&caller);
        }
    }

    /// Runs a loader of so many keys inside the load's span.
    pub fn around<F: Future>(&mut self, keys: usize, load: F) -> impl Future<Output = F::Output> {
        if !self.is_background {
            self.span = self.open(Span::current().id(), keys);
        }
        load.instrument(self.span.clone())
    }

    /// Warns if there may be no caller who sees the failure.
    pub fn failed(&self, fault: &Fault, had_value: bool) {
        let cause = match fault {
            Fault::Error(_) => "error",
            Fault::Panicked => "panic",
            Fault::Timeout => "timeout",
        };
        let (cache, _entered) = (&*self.cache, self.span.enter());
        if had_value {
            warn!(target: TARGET, cache, cause, "refresh failed");
        } else if self.is_background {
            warn!(target: TARGET, cache, cause, "load failed");
        } else {
            debug!(target: TARGET, cache, cause, "load failed");
        }
    }

    pub fn took_over(&self, in_a_row: u32) {
        warn!(target: TARGET, cache = &*self.cache, in_a_row, "lease taken over");
    }

    pub fn fenced(&self) {
        let _entered = self.span.enter();
        debug!(target: TARGET, cache = &*self.cache, "result fenced");
    }

    pub fn timed_out(&self) {
        debug!(target: TARGET, cache = &*self.cache, "call timed out");
    }

    pub fn overloaded(&self) {
        debug!(target: TARGET, cache = &*self.cache, "load queue full");
    }
}
