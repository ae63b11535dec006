//! A cache, its callers and a backend, each moved one step at a time by a test.

mod backend;
mod executor;
#[cfg(feature = "remote")]
#[path = "../../fleet/memory.rs"]
mod memory;
mod rig;
mod tasks;

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

pub use backend::{Down, Query, Reply, Value};
pub use executor::{Call, Executor};
use herdless::{Cache, Claim, Lease, LoadError, MockClock, Waiter};
pub use rig::{Kind, Mode, Rig};
pub use tasks::{Started, Tasks, poll, started};

pub type Numbers = Cache<u32, u32>;
pub type Builder = herdless::Builder<u32, u32>;

pub const KEY: u32 = 7;
pub const NANO: Duration = Duration::from_nanos(1);
pub const TTL: Duration = secs(60);
pub const WINDOW: Duration = secs(20);
pub const DEFAULT_LEASE: Duration = secs(5);

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub const fn millis(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// Makes a module with one test for each mode.
macro_rules! in_modes {
    ($modes:tt; $(fn $name:ident($mode:ident) $body:block)*) => {$(
        fn $name($mode: Mode) $body
        in_modes!(@tests $name $modes);
    )*};
    (@tests $name:ident [$($(#[$cfg:meta])? $test:ident: $executor:ident $kind:ident),*]) => {
        mod $name {$(
            $(#[$cfg])?
            #[test]
            fn $test() {
                use crate::support::{Executor, Kind, Mode};
                super::$name(Mode::new(Executor::$executor, Kind::$kind));
            }
        )*}
    };
}

/// For callers that bring their own loader.
macro_rules! with_callers_loader {
    ($($tests:tt)*) => {
        in_modes! {
            [threads: Threads Own, tokio: Tokio Own, futures: Futures Own];
            $($tests)*
        }
    };
}

/// For a `LoadingCache`.
macro_rules! with_owned_loader {
    ($($tests:tt)*) => {
        in_modes! {
            [owned_threads: Threads Owned, owned_tokio: Tokio Owned, owned_futures: Futures Owned];
            $($tests)*
        }
    };
}

/// For the rules that need a loader of one key, and only this process's clock.
macro_rules! with_either_loader {
    (+ [$($more:tt)*] $($tests:tt)*) => {
        in_modes! {
            [
                threads: Threads Own, tokio: Tokio Own, futures: Futures Own,
                owned_threads: Threads Owned, owned_tokio: Tokio Owned, owned_futures: Futures Owned
                $($more)*
            ];
            $($tests)*
        }
    };
    ($($tests:tt)*) => { with_either_loader! { + [] $($tests)* } };
}

/// For the rules that hold for every load that the cache runs itself.
macro_rules! with_every_loader {
    (+ [$($more:tt)*] $($tests:tt)*) => {
        with_either_loader! {
            + [
                , bulk_threads: Threads Bulk, bulk_tokio: Tokio Bulk,
                batch_threads: Threads Batch, batch_tokio: Tokio Batch, spawned: Tokio Spawned,
                #[cfg(feature = "remote")] fleet_threads: Threads Fleet,
                #[cfg(feature = "remote")] fleet_tokio: Tokio Fleet
                $($more)*
            ]
            $($tests)*
        }
    };
    ($($tests:tt)*) => { with_every_loader! { + [] $($tests)* } };
}

/// For the rules that hold however a load is run, by hand too.
macro_rules! with_every_call {
    ($($tests:tt)*) => {
        with_every_loader! {
            + [, manual_threads: Threads Manual, manual_tokio: Tokio Manual]
            $($tests)*
        }
    };
}

/// A cache of 100 entries on a mock clock.
pub fn mocked(settings: impl FnOnce(Builder) -> Builder) -> (Numbers, MockClock) {
    let clock = MockClock::new();
    (settings(Cache::builder(100)).clock(clock.clone()).build().unwrap(), clock)
}

pub fn serving_stale(builder: Builder) -> Builder {
    builder.ttl(TTL).stale_while_revalidate(WINDOW)
}

pub fn ok<T>(value: T) -> Result<T, Down> {
    Ok(value)
}

pub fn no_load() -> Result<u32, Down> {
    panic!("this call must not load")
}

pub fn failed<T>() -> Result<T, LoadError<Down>> {
    Err(LoadError::Failed(Down.into()))
}

#[track_caller]
pub fn lease(cache: &Numbers, key: u32) -> Lease<u32, u32> {
    match cache.claim(&key) {
        Claim::Lease(lease) => lease,
        other => panic!("expected a lease, not {other:?}"),
    }
}

#[track_caller]
pub fn waiter(cache: &Numbers, key: u32) -> Waiter<u32> {
    match cache.claim(&key) {
        Claim::Wait(waiter) => waiter,
        other => panic!("expected to wait, not {other:?}"),
    }
}

/// Asserts that `KEY` is fresh for exactly `span` from now, without reading it.
#[track_caller]
pub fn lasts(cache: &Numbers, clock: &MockClock, span: Duration) {
    clock.advance(span - NANO);
    cache.maintain();
    assert!(cache.contains_key(&KEY));
    clock.advance(NANO);
    assert!(!cache.contains_key(&KEY));
}

/// Runs `work` on so many threads, which start together.
pub fn race<T: Send>(threads: u32, work: impl Fn(u32) -> T + Sync) -> Vec<T> {
    let (start, work) = (&std::sync::Barrier::new(threads as usize), &work);
    thread::scope(|scope| {
        let run = |number| {
            scope.spawn(move || {
                start.wait();
                work(number)
            })
        };
        let threads: Vec<_> = (0..threads).map(run).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Repeats `attempt`, which may wait as long as it is told, and turns a hang into a failure.
/// It counts attempts and not time, so a process that was suspended does not fail.
#[track_caller]
fn patiently<T>(what: &str, mut attempt: impl FnMut(Duration) -> Option<T>) -> T {
    match (0..5_000).find_map(|n| attempt(Duration::from_micros(50 + n))) {
        Some(result) => result,
        None => panic!("gave up waiting for {what}"),
    }
}

/// Waits for another thread to reach a point that only the statistics show.
#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    patiently(what, |pause| {
        if holds() {
            return Some(());
        }
        thread::sleep(pause);
        None
    });
}

/// The next message, or `None` once every sender has gone.
#[track_caller]
pub fn next<T>(messages: &Receiver<T>) -> Option<T> {
    patiently("a message", |pause| match messages.recv_timeout(pause) {
        Err(RecvTimeoutError::Timeout) => None,
        ended => Some(ended.ok()),
    })
}

/// A panic that prints nothing.
pub fn panic_quietly() -> ! {
    std::panic::resume_unwind(Box::new("a panic that the test asked for"))
}
