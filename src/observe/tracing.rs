//! A span around each load, and events for what goes wrong.

use tracing::subscriber::NoSubscriber;
use tracing::{Span, debug, debug_span, dispatcher, info, warn};

use crate::value::backend::BackendState;
use crate::value::flight::Fault;

const TARGET: &str = "herdless";

pub(crate) struct Tracer {
    cache: Box<str>,
}

/// The span that a loader runs in.
#[derive(Clone)]
pub(crate) struct LoadSpan(Span);

impl Default for LoadSpan {
    fn default() -> Self {
        Self(Span::none())
    }
}

impl LoadSpan {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn in_scope<R>(&self, work: impl FnOnce() -> R) -> R {
        self.0.in_scope(work)
    }
}

impl Tracer {
    pub fn new(cache: &str) -> Self {
        Self { cache: cache.into() }
    }

    /// Another crate may have turned the feature on in a program that has none.
    pub fn has_subscriber() -> bool {
        dispatcher::get_default(|current| !current.is::<NoSubscriber>())
    }

    /// For a loader of so many keys that its caller runs.
    #[inline]
    pub fn span(&self, keys: usize) -> LoadSpan {
        LoadSpan(debug_span!(target: TARGET, "load", cache = &*self.cache, keys))
    }

    /// For a load that is about to leave its caller's task. One that is not awaited only follows
    /// from the caller's span, which a child would hold open. Where a filter hides the load's
    /// own span, it runs in the caller's.
    pub fn background_span(&self, is_awaited: bool) -> LoadSpan {
        let caller = Span::current();
        let parent = caller.id().filter(|_| is_awaited);
        let span =
            debug_span!(target: TARGET, parent: parent, "load", cache = &*self.cache, keys = 1);
        if span.is_disabled() {
            return LoadSpan(caller);
        }
        if !is_awaited {
            span.follows_from(&caller);
        }
        LoadSpan(span)
    }

    /// Warns if there may be no caller who sees the failure.
    pub fn failed(&self, span: &LoadSpan, fault: &Fault, had_value: bool, is_background: bool) {
        let cause = match fault {
            Fault::Error(_) => "error",
            Fault::Panicked => "panic",
            Fault::Timeout => "timeout",
        };
        let (cache, _entered) = (&*self.cache, span.0.enter());
        if had_value {
            warn!(target: TARGET, cache, cause, "refresh failed");
        } else if is_background {
            warn!(target: TARGET, cache, cause, "load failed");
        } else {
            debug!(target: TARGET, cache, cause, "load failed");
        }
    }

    pub fn backend_changed(&self, state: BackendState) {
        let cache = &*self.cache;
        match state {
            BackendState::Healthy => info!(target: TARGET, cache, "backend healthy"),
            BackendState::Congested => warn!(target: TARGET, cache, "backend congested"),
            BackendState::Down => warn!(target: TARGET, cache, "backend down"),
        }
    }

    pub fn took_over(&self, in_a_row: u32) {
        warn!(target: TARGET, cache = &*self.cache, in_a_row, "lease taken over");
    }

    pub fn superseded(&self, span: &LoadSpan) {
        span.in_scope(|| debug!(target: TARGET, cache = &*self.cache, "result fenced"));
    }

    pub fn abandoned(&self, span: &LoadSpan) {
        span.in_scope(|| debug!(target: TARGET, cache = &*self.cache, "load abandoned"));
    }

    pub fn dropped(&self, span: &LoadSpan) {
        span.in_scope(|| warn!(target: TARGET, cache = &*self.cache, "background load dropped"));
    }

    pub fn timed_out(&self) {
        debug!(target: TARGET, cache = &*self.cache, "call timed out");
    }

    pub fn overloaded(&self) {
        debug!(target: TARGET, cache = &*self.cache, "load queue full");
    }
}
