//! The last resort for a failed background refresh: a line on standard error.
//!
//! Its callers got the old value, so without this nobody might learn of an outage.

use std::io::{Write, stderr};
use std::time::Duration;

use parking_lot::Mutex;

use super::Tracer;
use crate::runtime::time::{Clock, Nanos, nanos};
use crate::value::error::LoadError;

const QUIET_PERIOD: Duration = Duration::from_secs(60);

pub(crate) struct RefreshWarning {
    cache: String,
    clock: Clock,
    tally: Mutex<Tally>,
}

#[derive(Default)]
struct Tally {
    failures: u64,
    quiet_until: Nanos,
}

impl RefreshWarning {
    pub fn new(cache: String, clock: Clock) -> Self {
        Self { cache, clock, tally: Mutex::default() }
    }

    pub fn refresh_failed<E>(&self, error: &LoadError<E>) {
        if Tracer::has_subscriber() {
            return;
        }
        let Some(failures) = self.count() else { return };
        let how = match error {
            LoadError::Panicked => "panicked",
            LoadError::Timeout => "timed out",
            _ => "failed",
        };
        let line = format!(
            "herdless: a background refresh of cache {:?} {how} (failures so far: {failures}). \
             A LoadingCache can give the key and the error to Loader::on_failure instead.\n",
            self.cache
        );
        // Not `eprint!`, which panics if standard error is a closed pipe.
        let _ = stderr().write_all(line.as_bytes());
    }

    /// The failures so far, if a line is due.
    fn count(&self) -> Option<u64> {
        let (now, mut tally) = (self.clock.exact(), self.tally.lock());
        tally.failures += 1;
        (now >= tally.quiet_until).then(|| {
            tally.quiet_until = now + nanos(QUIET_PERIOD);
            tally.failures
        })
    }
}
