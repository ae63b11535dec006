//! The circuit breaker: stop paying timeouts to a server that does not answer.

use std::time::{Duration, Instant};

const FAILURES_TO_OPEN: u32 = 3;
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Breaker {
    failures_in_a_row: u32,
    /// `Some` while open.
    next_probe: Option<Instant>,
}

impl Breaker {
    /// Whether a request may go out. An open breaker lets one through each interval, and does
    /// not wait for its outcome, so a cancelled probe cannot keep it open.
    pub(super) fn admit(&mut self, now: Instant) -> bool {
        match &mut self.next_probe {
            None => true,
            Some(probe) if now < *probe => false,
            Some(probe) => {
                *probe = now + PROBE_INTERVAL;
                true
            }
        }
    }

    pub(super) fn is_open(&self) -> bool {
        self.next_probe.is_some()
    }

    pub(super) fn answered(&mut self) {
        *self = Self::default();
    }

    pub(super) fn failed(&mut self, now: Instant) {
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
        if self.failures_in_a_row >= FAILURES_TO_OPEN {
            self.next_probe = Some(now + PROBE_INTERVAL);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_failures_in_a_row_open_it() {
        let (mut breaker, now) = (Breaker::default(), Instant::now());
        for _ in 0..3 {
            breaker.answered();
            breaker.failed(now);
            breaker.failed(now);
            assert!(breaker.admit(now));
        }
        breaker.failed(now);
        assert!(!breaker.admit(now));
    }

    #[test]
    fn one_probe_an_interval_until_the_server_answers() {
        let (mut breaker, mut now) = (Breaker::default(), Instant::now());
        (0..FAILURES_TO_OPEN).for_each(|_| breaker.failed(now));
        for _ in 0..3 {
            assert!(!breaker.admit(now + PROBE_INTERVAL / 2));
            now += PROBE_INTERVAL;
            assert!(breaker.admit(now));
            assert!(!breaker.admit(now));
        }
        breaker.answered();
        assert!(breaker.admit(now) && breaker.admit(now));
    }
}
