//! Bulk calls with options and items, and what joining many loads costs.

use std::future::{pending, ready};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};

use allocation_counter::measure;
use futures::FutureExt;
use herdless::{Cache, Item, LoadError, LoadOptions, MockClock};

use crate::support::*;

type Rows = Result<Vec<(u32, Item<u32>)>, Down>;

fn rows(keys: Vec<u32>) -> Rows {
    Ok(keys.into_iter().map(|key| (key, Item::new(key * 10))).collect())
}

#[test]
fn each_item_has_its_own_terms() {
    let (cache, clock) = mocked(|cache| cache);
    cache.insert(4, 4);
    let items =
        [Item::new(10).ttl(secs(1)), Item::new(20), Item::new(30).transient(), Item::absent()];
    let results = cache.get_or_load_many_with(&[1, 2, 3, 4], LoadOptions::new().reload(), |keys| {
        ok(keys.into_iter().zip(items.clone()))
    });
    assert_eq!(results, [Ok(Some(10)), Ok(Some(20)), Ok(Some(30)), Ok(None)]);
    assert_eq!([1, 2, 3, 4].map(|key| cache.get(&key)), [Some(10), Some(20), None, None]);
    clock.advance(secs(1));
    assert_eq!([1, 2].map(|key| cache.get(&key)), [None, Some(20)]);
}

#[test]
fn fresh_only_takes_no_stale_value_after_an_error() {
    let (cache, clock) = mocked(serving_stale);
    cache.insert(1, 1);
    clock.advance(TTL);
    let ask = |options| cache.get_or_load_many_with(&[1], options, |_| Rows::Err(Down));
    assert_eq!(ask(LoadOptions::new().fresh_only()), [failed()]);
    assert_eq!(ask(LoadOptions::new()), [Ok(Some(1))]);
}

#[test]
fn one_timeout_covers_the_calls_own_loader_and_the_loads_that_it_joined() {
    let (cache, clock) = mocked(|cache| cache);
    cache.insert(1, 1);
    let (_lease, options) = (lease(&cache, 2), LoadOptions::new().timeout(secs(1)));
    let mut call =
        Box::pin(cache.get_or_load_many_with_async(&[1, 2, 3], options, |_| pending::<Rows>()));
    assert_eq!((&mut call).now_or_never(), None);
    clock.advance(secs(1));
    let timeout = || Err(LoadError::Timeout);
    assert_eq!(call.now_or_never(), Some(vec![Ok(Some(1)), timeout(), timeout()]));
}

#[test]
fn a_soft_timeout_takes_the_stale_values_and_waits_for_the_rest() {
    let (cache, clock) = mocked(serving_stale);
    cache.insert(1, 1);
    clock.advance(TTL);
    let ([_refresh, cold], options) =
        ([1, 2].map(|key| lease(&cache, key)), LoadOptions::new().soft_timeout(secs(1)));
    let mut call =
        Box::pin(cache.get_or_load_many_with_async(&[1, 2], options, |keys| ready(rows(keys))));
    assert_eq!((&mut call).now_or_never(), None);
    clock.advance(secs(1));
    assert_eq!((&mut call).now_or_never(), None);
    cold.publish(2);
    assert_eq!(call.now_or_never(), Some(vec![Ok(Some(1)), Ok(Some(2))]));
}

#[derive(Default)]
struct Wakes(AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Relaxed);
    }
}

/// Looking at a load that is followed makes a waker for it, so allocations count the looks.
#[test]
fn a_call_that_joins_many_loads_does_a_fixed_amount_of_work_for_each() {
    for loads in [500, 2_000] {
        let cache = Cache::builder(10_000).clock(MockClock::new()).build().unwrap();
        let keys: Vec<_> = (0..loads as u32).collect();
        let leases: Vec<_> = keys.iter().map(|&key| lease(&cache, key)).collect();
        let mut call =
            Box::pin(
                cache.get_or_load_many_with_async(&keys, LoadOptions::new(), |_| pending::<Rows>()),
            );
        let (wakes, mut results, mut allocations) = (Arc::new(Wakes::default()), Poll::Pending, 0);
        let waker = Waker::from(wakes.clone());
        let mut poll = || {
            let context = &mut Context::from_waker(&waker);
            allocations += measure(|| results = call.poll_unpin(context)).count_total;
        };
        poll();
        for lease in leases.into_iter().rev() {
            lease.publish(1);
            poll();
        }
        assert_eq!(results, Poll::Ready(keys.iter().map(|_| Ok(Some(1))).collect()));
        assert_eq!(wakes.0.load(Relaxed), loads);
        assert!(allocations <= 10 * loads as u64, "{allocations} allocations for {loads} loads");
    }
}
