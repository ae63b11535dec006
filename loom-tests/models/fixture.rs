//! A real cache, built through the public API and ready to race on.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use herdless::{Builder, Claim, Lease, MockClock, Waiter};
use herdless_shim::as_thread;
use herdless_shim::sync::{Condvar, Mutex};

use crate::token::Token;

pub type Hasher = BuildHasherDefault<DefaultHasher>;
pub type Cache = herdless::Cache<Token, Token, Hasher>;

const SCRATCH: u32 = 9_900;

pub fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub fn builder(capacity: u64) -> Builder<Token, Token, Hasher> {
    herdless::Cache::builder(capacity).hasher(Hasher::default())
}

/// An empty cache on a mock clock, which each of `threads` has used before.
pub fn warm(builder: Builder<Token, Token, Hasher>, threads: usize) -> (Cache, MockClock) {
    let clock = MockClock::new();
    let cache = builder.clock(clock.clone()).build().unwrap();
    warm_up(&cache, threads);
    (cache, clock)
}

pub fn warm_up(cache: &Cache, threads: usize) {
    for thread in 0..threads {
        as_thread(thread, || drop(cache.claim(&Token::new(SCRATCH))));
    }
}

/// What the table makes of the key.
pub fn hash(key: u32) -> u32 {
    (Hasher::default().hash_one(Token::new(key)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
}

pub fn get(cache: &Cache, key: u32) -> Option<u32> {
    cache.get(&Token::new(key)).map(|value| value.label())
}

pub fn insert(cache: &Cache, key: u32, value: u32) {
    cache.insert(Token::new(key), Token::new(value));
}

pub fn lease(cache: &Cache, key: u32) -> Lease<Token, Token> {
    let Claim::Lease(lease) = cache.claim(&Token::new(key)) else { panic!("no lease") };
    lease
}

pub fn waiter(cache: &Cache, key: u32) -> Waiter<Token> {
    let Claim::Wait(waiter) = cache.claim(&Token::new(key)) else { panic!("no wait") };
    waiter
}

/// An executor for one task, which polls it again only if it is woken.
pub fn run_task<F: Future>(task: F) -> F::Output {
    let executor = Arc::new(Executor::default());
    let (mut task, waker) = (std::pin::pin!(task), Waker::from(executor.clone()));
    loop {
        if let Poll::Ready(output) = task.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        let mut is_woken = executor.is_woken.lock();
        while !std::mem::take(&mut *is_woken) {
            executor.changed.wait_for(&mut is_woken, Duration::MAX);
        }
    }
}

#[derive(Default)]
struct Executor {
    is_woken: Mutex<bool>,
    changed: Condvar,
}

impl Wake for Executor {
    fn wake(self: Arc<Self>) {
        let mut is_woken = self.is_woken.lock();
        *is_woken = true;
        self.changed.notify_one();
    }
}

/// A waker that only records. Loom does not see it, so it orders nothing.
#[derive(Default)]
pub struct Bell(AtomicBool);

impl Bell {
    pub fn new() -> (Arc<Self>, Waker) {
        let bell = Arc::new(Self::default());
        (bell.clone(), bell.into())
    }

    pub fn has_rung(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}
