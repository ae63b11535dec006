//! Wakers that panic, block or call the cache.

use std::panic::resume_unwind;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, RwLock};
use std::task::{Context, Poll, Wake};
use std::time::{Duration, Instant};

use herdless::{Cache, Claim, Clock, Lease, LoadError, MockClock};

use super::assert_sound;

const WAITERS: usize = 3;

struct Unruly {
    cache: Cache<usize, usize>,
    clock: MockClock,
    wakes: Arc<AtomicUsize>,
}

impl Wake for Unruly {
    fn wake(self: Arc<Self>) {
        // These take the shard's lock and the timers' lock.
        self.cache.insert(100 + self.wakes.fetch_add(1, Ordering::Relaxed), 0);
        self.clock.advance(Duration::ZERO);
        resume_unwind(Box::new("a waker's panic"));
    }
}

#[test]
fn every_waiter_is_woken_though_each_waker_calls_the_cache_and_panics() {
    type Ending = fn(Lease<usize, usize>, &Cache<usize, usize>, &MockClock);
    let endings: [(Ending, _); 5] = [
        (|lease, _, _| assert!(lease.publish(7)), Some(7)),
        (|lease, _, _| lease.fail("down"), None),
        (|lease, _, _| drop(lease), None),
        (|_lease, cache, _| cache.insert(1, 8), None),
        (|_lease, _, clock| clock.advance(Duration::from_secs(5)), None),
    ];
    for (end, expected) in endings {
        let (clock, wakes) = (MockClock::new(), Arc::<AtomicUsize>::default());
        let cache = Cache::builder(10).clock(clock.clone()).build().unwrap();
        let Claim::Lease(lease) = cache.claim(&1) else { panic!("the key is cold") };
        let Claim::Wait(waiter) = cache.claim(&1) else { panic!("the key is leased") };
        let unruly = Unruly { cache: cache.clone(), clock: clock.clone(), wakes: wakes.clone() };
        let waker = Arc::new(unruly).into();
        let mut waits = [(); WAITERS].map(|()| Box::pin(waiter.wait_async()));
        let mut poll_all =
            || waits.each_mut().map(|wait| wait.as_mut().poll(&mut Context::from_waker(&waker)));

        assert_eq!(poll_all(), [Poll::Pending; WAITERS]);
        end(lease, &cache, &clock);
        assert!(wakes.load(Ordering::Relaxed) >= WAITERS);
        assert_eq!(poll_all(), [Poll::Ready(expected); WAITERS]);
        assert_sound(&cache);
    }
}

/// Counts itself, and then blocks until the test lets go of the lock.
struct Blocking(Arc<(AtomicUsize, RwLock<()>)>);

impl Wake for Blocking {
    fn wake(self: Arc<Self>) {
        self.0.0.fetch_add(1, Ordering::Relaxed);
        drop(self.0.1.read());
    }
}

#[test]
fn wakers_that_block_delay_no_other_timeout() {
    const BLOCKED: usize = 10;
    let start = Instant::now();
    for clock in [Clock::coarse(), Clock::from_fn(move || start.elapsed())] {
        let build = |timeout| {
            let builder = Cache::<u32, u32>::builder(10).clock(clock.clone());
            builder.lease(Duration::MAX).wait_timeout(timeout).build().unwrap()
        };
        let (cache, other) = (build(Duration::from_millis(200)), build(Duration::from_millis(10)));
        let _leases = (cache.claim(&1), other.claim(&1));
        let gate = Arc::<(AtomicUsize, RwLock<()>)>::default();
        let (_closed, waker) = (gate.1.write(), Arc::new(Blocking(gate.clone())).into());
        let mut calls =
            [(); BLOCKED].map(|()| Box::pin(cache.get_or_load_async(&1, async || Err(()))));
        for call in &mut calls {
            assert!(call.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        }
        let mut looks = (0..60_000).inspect(|_| std::thread::sleep(Duration::from_millis(1)));
        assert!(looks.any(|_| gate.0.load(Ordering::Relaxed) >= BLOCKED), "an alarm never rang");
        let call = other.get_or_load_async(&1, async || Err(()));
        assert_eq!(futures::executor::block_on(call), Err(LoadError::Timeout));
    }
}
