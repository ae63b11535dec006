//! The shared tier. Tests that need a server are ignored by default; `.ci/fleet` runs them all.
//!
//! Leases run out by the server's clock, which no mock can move, so these tests use real time.
//! They wait for conditions, and sleep only to show that something does not happen.
#![cfg(unix)]

use std::thread;
use std::time::{Duration, Instant};

/// Makes each function of a `Backend` a test on each of the named backends.
macro_rules! on_backends {
    ($backends:tt: $($test:ident),+ $(,)?) => { $(on_backends!(@module $backends $test);)+ };
    (@module [$($backend:ident),+] $test:ident) => {
        mod $test { $(on_backends!(@test $backend $test);)+ }
    };
    (@test memory $test:ident) => {
        #[test]
        fn memory() { super::$test(crate::servers::Backend::memory()) }
    };
    (@test $backend:ident $test:ident) => {
        #[test]
        #[ignore = "needs a server: run .ci/fleet"]
        fn $backend() { crate::peer::serve_if_asked(); super::$test(crate::servers::Backend::$backend()) }
    };
}

mod answers;
mod cluster;
mod cold_start;
mod conformance;
mod deadlines;
mod everywhere;
mod evidence;
mod invalidation;
mod loads;
mod locks;
mod lost_leases;
mod manual;
mod memory;
mod outages;
mod partial_outages;
mod peer;
mod processes;
mod races;
mod relay;
mod released;
mod replica;
mod seeded;
mod sentinel;
mod servers;
mod takeovers;
#[cfg(all(feature = "metrics", feature = "tracing"))]
mod telemetry;
mod urls;
mod values;
mod wrapped;

/// How long a test waits for something that must happen.
const PATIENCE: Duration = Duration::from_secs(20);

#[track_caller]
fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(20));
    }
}
