//! Loaders that take many callers' keys in one call.

use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::FutureExt;
use futures::channel::oneshot;
use futures::executor::block_on;
use herdless::{Cache, Item, LoadError, Loader, LoadingCache, MockClock};

use crate::support::*;

const DELAY: Duration = millis(2);
const LOAD_TIMEOUT: Duration = secs(1);

type Rows = Result<Vec<(u32, Item<u32>)>, Down>;
type Results = Vec<Result<Option<u32>, LoadError<Down>>>;

/// One call of the loader.
struct Batch {
    keys: Vec<u32>,
    reply: oneshot::Sender<Rows>,
}

impl Batch {
    /// Gives ten times the key for each key but 0. Returns the keys.
    fn answer(self) -> Vec<u32> {
        let rows = self.keys.iter().filter(|key| **key != 0).map(|&key| (key, Item::new(key * 10)));
        assert!(self.reply.send(Ok(rows.collect())).is_ok(), "the load was cancelled");
        self.keys
    }
}

struct Batching {
    cache: LoadingCache<u32, u32, Down>,
    clock: MockClock,
    batches: Receiver<Batch>,
}

impl Batching {
    fn new(mode: Mode, largest: usize, settings: impl FnOnce(Builder) -> Builder) -> Self {
        let (clock, (sender, batches)) = (MockClock::new(), channel());
        let load = move |keys| {
            let (reply, rows) = oneshot::channel();
            drop(sender.send(Batch { keys, reply }));
            rows.map(|rows| rows.unwrap_or(Err(Down)))
        };
        let loader = match mode.has_threads() {
            true => Loader::blocking_batch(largest, DELAY, move |keys| block_on(load(keys))),
            false => {
                Loader::spawned_batch(move |task| mode.executor.spawn(task), largest, DELAY, load)
            }
        };
        let loader = loader.timeout(LOAD_TIMEOUT).on_failure(|_, _| {});
        let builder = settings(Cache::builder(10_000).clock(clock.clone()));
        Self { cache: builder.build_loading(loader).unwrap(), clock, batches }
    }

    /// Returns once the keys are claimed. The closure waits for their results.
    fn ask(&self, keys: &'static [u32]) -> impl FnOnce() -> Results + use<> {
        let cache = self.cache.clone();
        let mut call = Box::pin(async move { cache.get_many_async(keys).await });
        assert_eq!((&mut call).now_or_never(), None);
        || Executor::Futures.start(Vec::new, call).join()
    }

    fn next(&self) -> Batch {
        next(&self.batches).unwrap()
    }
}

with_owned_loader! {
    fn a_thousand_keys_that_expire_together_make_ten_calls(mode) {
        let rig = Batching::new(mode, 100, serving_stale);
        (1..=1000).for_each(|key| rig.cache.cache().insert(key, 1));
        rig.clock.advance(TTL);
        (1..=1000).for_each(|key| assert_eq!(rig.cache.get(&key), Ok(1)));
        (0..10).for_each(|_| assert_eq!(rig.next().answer().len(), 100));
        rig.cache.cache().shut_down();
        (1..=1000).for_each(|key| assert_eq!(rig.cache.cache().get(&key), Some(key * 10)));
        assert!(rig.batches.try_recv().is_err());
    }

    fn a_batch_is_sent_its_delay_after_its_first_key(mode) {
        let rig = Batching::new(mode, 100, |cache| cache);
        let first = rig.ask(&[1]);
        rig.clock.advance(DELAY - NANO);
        let second = rig.ask(&[2, 1, 0]);
        rig.clock.advance(NANO);
        assert_eq!(rig.next().answer(), [1, 2, 0]);
        assert_eq!(first(), [Ok(Some(10))]);
        assert_eq!(second(), [Ok(Some(20)), Ok(Some(10)), Ok(None)]);
    }

    fn a_batch_takes_one_permit_and_fills_while_it_queues(mode) {
        let rig = Batching::new(mode, 3, |cache| cache.max_concurrent_loads(1));
        let (_first, running) = (rig.ask(&[1, 2, 3]), rig.next());
        let _second = rig.ask(&[4]);
        rig.clock.advance(DELAY);
        until("the batch to queue", || rig.cache.cache().stats().loads_queued == 1);
        let third = rig.ask(&[5]);
        running.answer();
        assert_eq!(rig.next().answer(), [4, 5]);
        assert_eq!(third(), [Ok(Some(50))]);
    }

    fn a_batch_that_finds_the_queue_full_is_overloaded(mode) {
        let rig = Batching::new(mode, 2, |cache| cache.max_concurrent_loads(1).max_queued_loads(0));
        let (_first, _running) = (rig.ask(&[1, 2]), rig.next());
        assert_eq!(rig.cache.get_many(&[3, 4]), [Err(LoadError::Overloaded), Err(LoadError::Overloaded)]);
    }

    fn an_error_is_that_of_every_key_and_each_backs_off(mode) {
        let rig = Batching::new(mode, 2, |cache| cache);
        for _ in 0..2 {
            let results = rig.ask(&[1, 2]);
            drop(rig.next());
            assert_eq!(results(), [failed(), failed()]);
        }
        assert_eq!([rig.cache.get(&1), rig.cache.get(&2)], [failed(), failed()]);
    }

    fn a_batch_that_hangs_times_out_for_every_key(mode) {
        let rig = Batching::new(mode, 2, |cache| cache);
        let (results, _hung) = (rig.ask(&[1, 2]), rig.next());
        rig.clock.advance(LOAD_TIMEOUT);
        assert_eq!(results(), [Err(LoadError::Timeout), Err(LoadError::Timeout)]);
    }

    fn a_change_to_one_key_leaves_the_rest_of_its_batch_alone(mode) {
        let rig = Batching::new(mode, 3, |cache| cache);
        let early = rig.ask(&[1, 2]);
        rig.cache.cache().insert(1, 5);
        let (_late, batch) = (rig.ask(&[3]), rig.next());
        rig.cache.cache().invalidate(&3);
        assert_eq!(batch.answer(), [2, 3]);
        assert_eq!(early(), [Ok(Some(5)), Ok(Some(20))]);
        rig.cache.cache().shut_down();
        assert_eq!([1, 2, 3].map(|key| rig.cache.cache().get(&key)), [Some(5), Some(20), None]);
    }

    fn a_shutdown_drops_a_batch_that_is_filling(mode) {
        let rig = Batching::new(mode, 100, |cache| cache);
        let results = rig.ask(&[1]);
        rig.cache.cache().shut_down();
        assert_eq!(results(), [Err(LoadError::ShutDown)]);
    }
}

#[test]
fn a_batch_loader_may_load_other_keys_but_not_its_own() {
    let own = Arc::new(OnceLock::<LoadingCache<u32, u32, Down>>::new());
    let handle = Arc::downgrade(&own);
    let loader = Loader::blocking_batch(2, DELAY, move |keys: Vec<u32>| {
        let cache = handle.upgrade().unwrap().get().unwrap().clone();
        // A key of a larger batch is loaded again by itself, and only that load is at fault.
        let own = cache.get(keys.last().unwrap());
        assert_eq!(own, if keys.len() == 1 { Err(LoadError::Recursive) } else { Ok(102) });
        let parent = if keys == [0] { 100 } else { cache.get(&0).unwrap() };
        ok(keys.into_iter().map(move |key| (key, Item::new(parent + key))))
    });
    let builder = Cache::builder(10).clock(MockClock::new()).max_concurrent_loads(1);
    let cache = own.get_or_init(|| builder.build_loading(loader).unwrap()).clone();
    let call = Executor::Threads.start(move || cache.get_many(&[1, 2]), std::future::pending());
    assert_eq!(call.join(), [Ok(Some(101)), Ok(Some(102))]);
}

#[test]
fn one_key_of_a_batch_can_fail_alone() {
    let (report, reports) = std::sync::mpsc::channel();
    let loader = Loader::blocking_batch(50, DELAY, |keys: Vec<u32>| {
        ok(keys
            .into_iter()
            .map(|key| (key, if key == KEY { Item::failed(Down) } else { key.into() })))
    });
    let loader = loader.on_failure(move |key, _| report.send(*key).unwrap());
    let cache = Cache::builder(100).clock(MockClock::new()).build_loading(loader).unwrap();
    let expected = (0..50).map(|key| if key == KEY { failed() } else { Ok(Some(key)) });
    assert_eq!(cache.get_many(&Vec::from_iter(0..50)), expected.collect::<Vec<_>>());
    assert_eq!((cache.cache().len(), next(&reports)), (49, Some(KEY)));
}

#[test]
#[should_panic = "Item::failed was given a &str, but the loader's error type is u8"]
fn a_failed_item_of_another_error_type_is_the_loaders_panic() {
    let load = |_| Ok::<Item<u32>, u8>(Item::failed("no route"));
    let _ = Cache::new(10).get_or_load_with(&KEY, herdless::LoadOptions::new(), load);
}
