//! What these tests share.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use herdless::{Cache, Claim, Lease, MockClock};

pub type Numbers = Cache<u32, u32>;
pub type Builder = herdless::Builder<u32, u32>;

pub const KEY: u32 = 7;
pub const NANO: Duration = Duration::from_nanos(1);
pub const TTL: Duration = secs(60);

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// A cache of 100 entries on a mock clock.
pub fn mocked(settings: impl FnOnce(Builder) -> Builder) -> (Numbers, MockClock) {
    let clock = MockClock::new();
    (settings(Cache::builder(100)).clock(clock.clone()).build().unwrap(), clock)
}

pub fn ok<T>(value: T) -> Result<T, &'static str> {
    Ok(value)
}

#[track_caller]
pub fn lease(cache: &Numbers, key: u32) -> Lease<u32, u32> {
    match cache.claim(&key) {
        Claim::Lease(lease) => lease,
        other => panic!("expected a lease, not {other:?}"),
    }
}

/// Waits for another thread to reach a point that only the statistics show.
#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    for attempt in 0..5_000 {
        if holds() {
            return;
        }
        std::thread::sleep(Duration::from_micros(50 + attempt));
    }
    panic!("gave up waiting for {what}");
}

pub type Started<'a, T> = Pin<Box<dyn Future<Output = T> + 'a>>;

/// A call that has been polled once, and has to wait.
#[track_caller]
pub fn started<'a, T>(call: impl Future<Output = T> + 'a) -> Started<'a, T> {
    let mut call: Started<T> = Box::pin(call);
    assert!(poll(&mut call).is_pending(), "the call did not wait");
    call
}

pub fn poll<T>(call: &mut Started<T>) -> Poll<T> {
    call.as_mut().poll(&mut Context::from_waker(Waker::noop()))
}

/// A panic that prints nothing.
pub fn panic_quietly() -> ! {
    std::panic::resume_unwind(Box::new("a panic that the test asked for"))
}
