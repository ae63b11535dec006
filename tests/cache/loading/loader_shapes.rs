//! Loaders that find nothing, that cannot fail, or that outlive their caller.

use std::future::{pending, ready};
use std::panic::catch_unwind;
use std::sync::Arc;
use std::sync::mpsc::channel;
use std::task::Poll;
use std::thread;

use futures::channel::oneshot;
use futures::executor::block_on;
use herdless::{Cache, Claim, Item, LoadError, LoadOptions, Loader, Source};

use crate::support::*;

type Optional = Result<Option<u32>, LoadError<Down>>;

const OPTIONAL: [fn(&Numbers, Option<u32>) -> Optional; 2] = [
    |cache, row| cache.entry(KEY).get_or_load_optional(|| ok(row)),
    |cache, row| block_on(cache.entry(KEY).get_or_load_optional_async(|| ready(ok(row)))),
];

const CERTAIN: [fn(&Numbers, u32) -> u32; 2] = [
    |cache, value| cache.entry(KEY).get_or_insert_with(|| value),
    |cache, value| block_on(cache.entry(KEY).get_or_insert_with_async(|| ready(value))),
];

#[test]
fn a_row_that_was_not_found_is_seen_as_soon_as_it_is_created() {
    for call in OPTIONAL {
        let (cache, _) = mocked(|cache| cache);
        (0..5).for_each(|_| assert_eq!(call(&cache, None), Ok(None)));
        assert_eq!((cache.len(), cache.stats().load_failures), (0, 0));
        assert_eq!((call(&cache, Some(1)), call(&cache, None)), (Ok(Some(1)), Ok(Some(1))));
    }
}

#[test]
fn a_row_that_was_deleted_is_not_served_stale() {
    for call in OPTIONAL {
        let (cache, clock) = mocked(|cache| cache.ttl(TTL).stale_if_error(TTL));
        cache.insert(KEY, 1);
        clock.advance(TTL);
        assert_eq!(cache.entry(KEY).get_or_load_optional(|| Err(Down)), Ok(Some(1)));
        assert_eq!((call(&cache, None), cache.len()), (Ok(None), 0));
    }
}

#[test]
fn waiters_share_a_none_unless_they_need_a_value() {
    let (cache, _) = mocked(|cache| cache);
    let (answer, row) = oneshot::channel();
    let load = || async { ok(row.await.unwrap()) };
    let mut leader = started(cache.entry(KEY).get_or_load_optional_async(load));
    let mut sharing = started(cache.entry(KEY).get_or_load_optional_async(|| ready(ok(Some(1)))));
    let mut needing = started(cache.entry(KEY).get_or_load_async(|| ready(ok(2))));
    answer.send(None).unwrap();
    assert_eq!([poll(&mut leader), poll(&mut sharing)], [const { Poll::Ready(Ok(None)) }; 2]);
    assert_eq!(poll(&mut needing), Poll::Ready(Ok(2)));
}

#[test]
fn a_loader_that_cannot_fail_outwaits_the_timeout_and_shares_the_value() {
    for call in CERTAIN {
        let (cache, clock) = mocked(|cache| cache.lease(secs(3_600)).wait_timeout(secs(1)));
        let slow = lease(&cache, KEY);
        thread::scope(|scope| {
            let waiter = scope.spawn(|| call(&cache, 2));
            until("the caller to wait", || cache.stats().coalesced == 1);
            clock.advance(secs(3_000));
            assert!(slow.publish(1));
            assert_eq!(waiter.join().unwrap(), 1);
        });
    }
}

#[test]
fn a_loader_that_cannot_fail_runs_after_a_failure_a_panic_or_a_hang() {
    for call in CERTAIN {
        for ending in ["fails", "panics", "hangs"] {
            let (cache, clock) = mocked(|cache| cache);
            lease(&cache, KEY).fail(());
            let (go, wait) = oneshot::channel();
            let mut leader = started(cache.entry(KEY).get_or_load_async(|| async {
                wait.await.unwrap();
                if ending == "panics" { panic_quietly() } else { Err(()) }
            }));
            thread::scope(|scope| {
                let waiter = scope.spawn(|| call(&cache, 2));
                until("the caller to wait", || cache.stats().coalesced == 1);
                if ending == "hangs" {
                    clock.advance(secs(5));
                } else {
                    go.send(()).unwrap();
                    _ = catch_unwind(std::panic::AssertUnwindSafe(|| poll(&mut leader)));
                }
                assert_eq!(waiter.join().unwrap(), 2, "the other load {ending}");
            });
        }
    }
}

#[test]
fn a_loader_that_cannot_fail_queues_at_a_full_cap() {
    let (cache, _) = mocked(|cache| cache.max_concurrent_loads(1).max_queued_loads(0));
    let running = started(cache.entry(0).get_or_insert_with_async(pending));
    assert_eq!(cache.entry(1).get_or_load(|| ok(1)), Err(LoadError::Overloaded));
    let mut queued = started(cache.entry(KEY).get_or_insert_with_async(|| ready(2)));
    drop(running);
    assert_eq!(poll(&mut queued), Poll::Ready(2));
}

#[test]
#[should_panic = "its own key"]
fn a_loader_that_cannot_fail_panics_if_it_needs_itself() {
    let cache = Numbers::new(10);
    cache.entry(KEY).get_or_insert_with(|| cache.entry(KEY).get_or_insert_with(|| 1));
}

#[test]
fn options_apply_to_every_shape_of_loader() {
    let (cache, clock) = mocked(|cache| cache.ttl(TTL).stale_if_error(TTL));
    let entry = || cache.entry(KEY).options(LoadOptions::new().reload());
    cache.insert(KEY, 0);
    assert_eq!(entry().get_or_load(|| ok(1)), Ok(1));
    assert_eq!(block_on(entry().get_or_load_async(|| ready(ok(2)))), Ok(2));
    assert_eq!(entry().get_or_load_optional(|| ok(Some(3))), Ok(Some(3)));
    assert_eq!(entry().get_or_insert_with(|| 4), 4);
    let next = |old: Option<herdless::Previous<u32>>| ok(Item::new(old.unwrap().into_value() + 1));
    assert_eq!(entry().get_or_load_with(next).unwrap().value, 5);
    assert_eq!(block_on(entry().get_or_load_with_async(|old| ready(next(old)))).unwrap().value, 6);

    clock.advance(TTL);
    let strict = cache.entry(KEY).options(LoadOptions::new().fresh_only());
    assert!(strict.get_or_load_optional(|| Err(())).is_err());
}

#[test]
fn a_spawned_load_outlives_its_caller() {
    let cache = Cache::<(String, u32), u32>::new(10);
    let (spawner, tasks) = channel();
    let spawn = |task| spawner.send(task).unwrap();
    drop(started(cache.entry(("ann", 7)).get_or_spawn(spawn, |_| ready(ok(Item::new(1))))));
    tasks.try_iter().for_each(block_on);
    assert_eq!(cache.get(&("ann".into(), 7)), Some(1));
}

#[test]
fn keys_that_are_not_clone_load_in_every_way() {
    #[derive(Hash, PartialEq, Eq)]
    struct Name(String);
    impl std::borrow::Borrow<str> for Name {
        fn borrow(&self) -> &str {
            &self.0
        }
    }
    impl From<String> for Name {
        fn from(name: String) -> Self {
            Self(name)
        }
    }
    let cache = Cache::<Name, u32>::new(10);
    assert_eq!(cache.entry("a").get_or_load(|| ok(1)), Ok(1));
    assert_eq!(block_on(cache.entry("b").get_or_insert_with_async(|| ready(2))), 2);
    let spawn = |task| drop(thread::spawn(|| block_on(task)));
    let spawned = cache.entry("c").get_or_spawn(spawn, |_| ready(ok(Item::new(3))));
    assert_eq!(block_on(spawned).unwrap().value, 3);
    let Claim::Lease(lease) = cache.entry("d").claim() else { panic!() };
    assert!(lease.key().0 == "d" && lease.publish(4));
    assert_eq!(cache.get_many(["a", "b", "c", "d"]), [1, 2, 3, 4].map(Some));
}

#[test]
fn a_loading_caches_entry_loads_reloads_and_refreshes() {
    let loader = Loader::blocking(|(name, _): &(Arc<str>, u32), old| {
        ok(Item::new(old.map_or(name.len(), |old| old.into_value() + 1)))
    });
    let cache = Cache::builder(10).build_loading(loader).unwrap();
    let entry = || cache.entry(("ann", 7));
    assert_eq!((entry().get(), block_on(entry().get_async())), (Ok(3), Ok(3)));
    assert_eq!(entry().get_served().unwrap().source, Source::Fresh);
    let reloading = || entry().options(LoadOptions::new().reload());
    assert_eq!((reloading().get(), block_on(reloading().get_async())), (Ok(4), Ok(5)));
    assert_eq!(block_on(reloading().get_served_async()).unwrap().source, Source::Loaded);
    entry().refresh();
    until("the refresh", || entry().get() == Ok(7));
}
